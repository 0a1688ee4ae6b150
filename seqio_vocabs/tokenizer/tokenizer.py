"""A tokenizer with its layout, without TensorFlow."""

import copy
import dataclasses
import operator
import os
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any, Self

import numpy as np

from seqio_vocabs.core.errors import LibraryError, VocabularyError
from seqio_vocabs.core.framing import Framing
from seqio_vocabs.core.layout import IdMap, LayoutOptions, embedding_size
from seqio_vocabs.core.once import lazy
from seqio_vocabs.core.spec import Foreign, SentencePiece, Spec
from seqio_vocabs.core.text import clean
from seqio_vocabs.tokenizer import saving
from seqio_vocabs.tokenizer.engines.base import Encoded, Engine
from seqio_vocabs.tokenizer.formats.config import check_conflict
from seqio_vocabs.tokenizer.formats.files import TokenizerFiles
from seqio_vocabs.tokenizer.formats.sentencepiece import Piece
from seqio_vocabs.tokenizer.id_filter import as_list
from seqio_vocabs.tokenizer.markers import SpecialTokens, matched_tokens
from seqio_vocabs.tokenizer.origin import FileOrigin, ObjectOrigin, encoding_for, files_of
from seqio_vocabs.tokenizer.padding import PaddedBatches
from seqio_vocabs.tokenizer.streaming import StreamDecoder, TableStream, WindowStream
from seqio_vocabs.tokenizer.tables import Tables, shared_tables

MAX_DOCUMENT_BYTES = 32 << 20


@dataclasses.dataclass(frozen=True)
class Extension:
    """What `extend` made of each word. It is the `extension` of the vocabulary that `extend` returns.

    Attributes:
        added: Each word that is now one token, with the ids of its forms that weren't one token before. A word has up
            to two forms: bare, and after a space.
        present: The words that were one token already.
        unreachable: Each word that can't be one token, with the reason: it holds a special token, the normalizer
            deletes it, the pre-tokenizer cuts it, or it has over 100 characters. Nothing is added for it.
        yielding: Added words, of a script without spaces, that aren't matched where other tokens take their characters
            first.
        steps: New intermediate tokens. They aren't among the words, but BPE's merges need them on the way to one.
    """

    added: Mapping[str, tuple[int, ...]]
    present: tuple[str, ...]
    unreachable: Mapping[str, str]
    yielding: tuple[str, ...]
    steps: tuple[str, ...]


class Tokenizer(PaddedBatches):
    """Encodes and decodes text without TensorFlow or SeqIO, with the same ids as the vocabulary from `load`.

    Get one from `Tokenizer.load` or `vocabulary.as_tokenizer()`, and don't call the constructor. The methods of an
    `Objective` are given one too. Its pickle is small.

    Attributes:
        embedding_size: The number of rows in the model's embedding matrix.
        extension: On the result of `extend`, an `Extension` that says what became of each word. Otherwise None.

    Examples:
        >>> tokenizer = sv.Tokenizer.load(sv.tasks.DEMO_TOKENIZER)
        >>> tokenizer.decode(tokenizer.encode("the shore crab"))
        'the shore crab'
    """

    extension: Extension | None = None
    # What `encode` does unless it is told. An objective gets a tokenizer with its Task's setting.
    parses_special_tokens = True
    # Where that is False, the special tokens that a text still gets by spelling them.
    kept_markers: frozenset[str] = frozenset()
    # Makes the engine that takes over where the library gives up on a text. A pickle leaves it out.
    fallback: Callable[[Tables], Engine] | None = None
    _engine: Engine | None = None

    def __init__(
        self, origin: FileOrigin | ObjectOrigin, options: LayoutOptions, max_document_bytes: int = MAX_DOCUMENT_BYTES
    ) -> None:
        self.origin, self.options, self.max_document_bytes = origin, options, max_document_bytes
        self.embedding_size = embedding_size(self.vocab_size, options.embedding_size, self._spec.embedding_size)

    @classmethod
    def load(
        cls,
        source: Any,
        *,
        encoding: str | None = None,
        pattern: str | None = None,
        special_tokens: Mapping[str, int] | None = None,
        max_document_bytes: int = MAX_DOCUMENT_BYTES,
        **layout: Any,
    ) -> Self:
        """Loads a tokenizer as `seqio_vocabs.load` does, but without importing TensorFlow.

        `source`, `encoding`, `pattern`, `special_tokens` and `max_document_bytes` are as for that function.

        Args:
            **layout: Its other options, such as `extra_ids` and `t5_start_tokens`, except `engine`.

        Raises:
            VocabularyError: The files are missing or damaged, or an option is wrong.
        """
        files = files_of(source)
        origin = FileOrigin(files, encoding_for(files, encoding, pattern, special_tokens))
        check_conflict(origin.read(), files)
        return cls(origin, LayoutOptions(**layout), max_document_bytes)

    @lazy
    def _tables(self) -> Tables:
        """The lookup tables and engines, which equal tokenizers share."""
        # A user's object isn't shared: that would keep each one alive, and no two are known to be the same.
        build = Tables if isinstance(self.origin, ObjectOrigin) else shared_tables
        return build(self.origin.read(), dataclasses.replace(self.options, embedding_size=None))

    def as_tokenizer(self) -> "Tokenizer":
        """Returns this tokenizer, so that a function can take a tokenizer or a vocabulary alike."""
        return self

    def _rebuilt(self, files: TokenizerFiles) -> "Tokenizer":
        """Returns the tokenizer in `files`, with this one's size limit."""
        return Tokenizer(FileOrigin(files), LayoutOptions(), self.max_document_bytes)

    def parsing(self, special_tokens: bool | Collection[str]) -> Self:
        """Returns the same tokenizer, with another default for `parse_special_tokens`.

        Args:
            special_tokens: True, False, or a list of the special tokens that a text gets by spelling them.

        Raises:
            VocabularyError: The list names something that isn't a special or added token.
        """
        clone = copy.copy(self)
        if not isinstance(special_tokens, Collection):
            clone.parses_special_tokens, clone.kept_markers = special_tokens, frozenset()
            return clone
        names = frozenset([special_tokens] if isinstance(special_tokens, str) else special_tokens)
        if unknown := sorted(map(str, names - matched_tokens(self._spec).keys())):
            raise VocabularyError(
                f"parse_special_tokens names {unknown[0]!r}, which isn't a special or added token of {self}.",
                "Check its spelling, or add it with extra_tokens.",
            )
        clone.parses_special_tokens, clone.kept_markers = False, names
        return clone

    def _running_on(self, engine: Engine) -> Self:
        """Returns the same tokenizer with this engine in place of the fastest. A pickle leaves that out."""
        clone = copy.copy(self)
        clone._engine = engine
        return clone

    def __copy__(self) -> Self:
        clone = object.__new__(type(self))
        vars(clone).update(vars(self))
        return clone

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in ("_tables", "fallback", "_engine")}

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Tokenizer) and self.fingerprint == other.fingerprint

    def __hash__(self) -> int:
        return hash(self.fingerprint)

    def __repr__(self) -> str:
        origin = self.origin
        name = origin.files.location or origin.files.path if isinstance(origin, FileOrigin) else origin.tokenizer
        return f"Tokenizer({name!r}{self.options.as_arguments()})"

    @property
    def _spec(self) -> Spec:
        """The description of the tokenizer, after renumbering and adding tokens."""
        return self._tables.spec

    @property
    def _id_map(self) -> IdMap:
        """The map between the ids of the tokenizer's files and those of the model."""
        return self._tables.id_map

    @property
    def _framing(self) -> Framing:
        """The ids that the tokenizer's model expects around a text."""
        return self._tables.framing

    @property
    def fingerprint(self) -> str:
        """A digest of everything that decides the ids. It doesn't depend on a path, an engine or a library version."""
        return self._tables.fingerprint

    @property
    def vocab_size(self) -> int:
        """The number of ids, with the sentinels and the extra tokens. Every id is below it."""
        return self._id_map.size

    @property
    def pad_id(self) -> int | None:
        """The id of padding. Without a pad token it is 0 for a SentencePiece model, and otherwise `eos_id`."""
        return self._id_map.roles.pad

    @property
    def bos_id(self) -> int | None:
        """The id of the token that begins a text (BOS), or None if there is none."""
        return self._id_map.roles.bos

    @property
    def eos_id(self) -> int | None:
        """The id of the token that ends a text (EOS), or None if there is none."""
        return self._id_map.roles.eos

    @property
    def unk_id(self) -> int | None:
        """The id of the token for unknown text (UNK), or None if there is none."""
        return self._id_map.roles.unk

    @property
    def extra_ids(self) -> int:
        """The number of sentinels, including those that the tokenizer's files already have."""
        return len(self._id_map.sentinel_ids)

    @property
    def sentinel_ids(self) -> Sequence[int]:
        """The ids of the sentinels `<extra_id_0>`, `<extra_id_1>` and so on, in that order."""
        return self._id_map.sentinel_ids

    @property
    def adds_space(self) -> bool:
        """Whether the first word is encoded as if a space came before it."""
        spec = self._spec
        if isinstance(spec.model, SentencePiece):
            return spec.model.proto.normalizer_spec.add_dummy_prefix
        return any(
            step.kind in ("Prepend", "PrefixSpace") or step.settings.get("prepend_scheme") in ("always", "first")
            for step in spec.normalizers + spec.splitters
        )

    def sentinel_id(self, index: int) -> int:
        """Returns the id of the sentinel `<extra_id_N>`, where N is `index`.

        Raises:
            VocabularyError: The tokenizer has no such sentinel.
        """
        if not 0 <= index < self.extra_ids:
            raise VocabularyError(
                f"There is no sentinel {index}: the vocabulary has {self.extra_ids}.",
                "Load the vocabulary with a larger extra_ids.",
            )
        return self._id_map.sentinel_ids[index]

    def token_to_id(self, token: str) -> int | None:
        """Returns the id of `token`, spelled as in the tokenizer's files (`▁the`, `Ġthe`), or None if it has none."""
        return self._spec.ids.get(token)

    def id_to_token(self, id: int) -> str | None:
        """Returns the token with this `id`, spelled as in the tokenizer's files, or None if there is none."""
        return self._spec.tokens[id] if 0 <= id < self.vocab_size else None

    def to_source_ids(self, ids: Any) -> Any:
        """Translates `ids`, a list or an array, to those of the tokenizer's own files, undoing any renumbering."""
        return _translate(ids, self._id_map.to_source)

    def from_source_ids(self, ids: Any) -> Any:
        """Translates `ids` of the tokenizer's own files to this tokenizer's. It undoes `to_source_ids`."""
        return _translate(ids, self._id_map.from_source)

    def _can_give(self, id: int, parse_special_tokens: bool) -> bool:
        """Whether some text encodes to `id`."""
        spec = self._spec
        model, added = spec.model, next((token for token in spec.added if token.id == id), None)
        if added and (parse_special_tokens or added.ordinary or not added.special):
            return True
        if isinstance(model, SentencePiece):
            kind = model.proto.pieces[id].type
            is_given = not model.proto.trainer_spec.byte_fallback if kind == Piece.UNKNOWN else kind != Piece.CONTROL
            return is_given and id not in spec.hidden_ids - {spec.roles.unk}
        if isinstance(model, Foreign):
            return id not in (spec.roles.pad, spec.roles.bos)
        if model.unk_token is not None and model.unk_token == spec.tokens[id]:
            return not getattr(model, "byte_fallback", False)
        return added is None and spec.tokens[id] is not None

    def _uses_id_zero(self, parse_special_tokens: bool) -> bool:
        """Whether a Task's examples could hold id 0, which SeqIO and T5X take for padding."""
        return 0 in (self.eos_id, *self._id_map.sentinel_ids) or self._can_give(0, parse_special_tokens)

    def encode(self, text: str | bytes, parse_special_tokens: bool | None = None) -> list[int]:
        """Encodes one text.

        Args:
            text: The text. Invalid UTF-8 becomes U+FFFD.
            parse_special_tokens: If False, the spelling of a special token in the text is encoded as ordinary text. The
                default is True, but the tokenizer that an objective is given follows its Task's setting.

        Returns:
            The ids, without BOS or EOS.

        Raises:
            VocabularyError: The text is longer than `max_document_bytes`.
        """
        return self.encode_flat([text], parse_special_tokens)[0].tolist()

    def encode_many(self, texts: Sequence[Any], parse_special_tokens: bool | None = None) -> list[list[int]]:
        """Returns a list of ids for each of `texts`, in one call. `parse_special_tokens` is as for `encode`."""
        ids, lengths = self.encode_flat(texts, parse_special_tokens)
        return [row.tolist() for row in np.split(ids, np.cumsum(lengths))[:-1]]

    _encode_many = encode_many

    def encode_flat(self, texts: Sequence[Any], parse_special_tokens: bool | None = None) -> Encoded:
        """Encodes `texts` in the fastest way. `parse_special_tokens` is as for `encode`.

        Returns:
            The ids of all the texts in one int32 array, and an array with the number of ids in each text.
        """
        if parse_special_tokens is None and self.kept_markers:
            special = self._tables.shared(SpecialTokens)
            split = special.among(self.kept_markers).split
            return special.encode([split(clean(text, self.max_document_bytes)) for text in texts], self.encode_flat)
        parse = self.parses_special_tokens if parse_special_tokens is None else parse_special_tokens
        try:
            return (self._engine or self._tables.fastest).encode_any(texts, parse, self.max_document_bytes)
        except LibraryError:
            if self.fallback is None or (engine := self._tables.shared(self.fallback)).refusal:
                raise
        return engine.encode_any(texts, parse, self.max_document_bytes)

    def decode(self, ids: Iterable[int], truncate_at_eos: bool = True, skip_special_tokens: bool = False) -> str:
        """Returns the text of one row of `ids`.

        It works as `TokenizerVocabulary.decode` does, which describes `truncate_at_eos` and `skip_special_tokens`.
        """
        try:
            numbers = list(map(operator.index, as_list(ids)))
        except TypeError:
            raise VocabularyError(
                "decode takes one row of integer ids.", "For several rows, use decode_batch."
            ) from None
        return self._tables.library.decode(self._tables.id_filter(skip_special_tokens)(numbers, truncate_at_eos))

    def stream_decoder(self, truncate_at_eos: bool = True, skip_special_tokens: bool = False) -> StreamDecoder:
        """Returns a `StreamDecoder` for one text. `truncate_at_eos` and `skip_special_tokens` are as for `decode`."""
        tables = self._tables
        if tables.token_bytes is None:
            return WindowStream(tables.library.decode, tables.id_filter(skip_special_tokens), truncate_at_eos)
        return TableStream(tables.token_bytes, tables.id_filter(skip_special_tokens), truncate_at_eos)

    def _portable_spec(self) -> Spec:
        """Returns the Spec from which a saved or extended tokenizer is made, with its source's ids."""
        to_source = self._id_map.to_source
        moved = np.flatnonzero(to_source != np.arange(self.vocab_size)).tolist()
        source_ids = dict(zip(moved, to_source[moved].tolist(), strict=True))
        return dataclasses.replace(self._spec, embedding_size=self.embedding_size, source_ids=source_ids)

    def save(self, folder: str | os.PathLike[str], overwrite: bool = False) -> list[str]:
        """Writes the tokenizer to `folder`, from which `load` reads an equal one and transformers reads a tokenizer.

        It works as `TokenizerVocabulary.save` does, which describes the files, `overwrite` and the result.
        """
        return saving.save(self._portable_spec(), self.parsing(True).encode, folder, overwrite)


def _translate(ids: Any, table: np.ndarray) -> Any:
    """Ids outside the vocabulary stay as they are."""
    if isinstance(ids, list | tuple) and ids and not np.isscalar(ids[0]):
        return [_translate(row, table) for row in ids]
    array, last = np.asarray(ids, np.int64), len(table) - 1
    result = np.where((array >= 0) & (array <= last), table[np.clip(array, 0, last)], array)
    return result.astype(np.int32) if hasattr(ids, "shape") else result.tolist()
