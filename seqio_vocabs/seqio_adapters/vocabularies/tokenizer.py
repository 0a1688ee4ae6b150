"""A vocabulary that is a tokenizer, a layout and an engine."""

import abc
import copy
import dataclasses
import functools
import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal, Self

import numpy as np
import seqio
import tensorflow as tf

from seqio_vocabs.core.errors import UnsupportedError, VocabularyError
from seqio_vocabs.core.layout import LayoutOptions
from seqio_vocabs.core.once import lazy
from seqio_vocabs.graph.engine import GraphEngine, decode_by_callback, encode_by_callback
from seqio_vocabs.graph.id_filter import filter_ids
from seqio_vocabs.graph.plan.support import choose_engine
from seqio_vocabs.graph.resources import keeping_captures
from seqio_vocabs.graph.rows import Rows
from seqio_vocabs.graph.strings import repair, within_limits
from seqio_vocabs.seqio_adapters.vocabularies import export
from seqio_vocabs.seqio_adapters.vocabularies.base import Vocabulary
from seqio_vocabs.seqio_adapters.vocabularies.shapes import map_ids, map_rows, map_strings
from seqio_vocabs.tokenizer.formats.config import check_conflict
from seqio_vocabs.tokenizer.formats.files import TokenizerFiles
from seqio_vocabs.tokenizer.origin import FileOrigin, ObjectOrigin
from seqio_vocabs.tokenizer.streaming import StreamDecoder
from seqio_vocabs.tokenizer.tokenizer import Tokenizer

EngineName = Literal["auto", "graph", "python"]
OPTION_NAMES = (*(field.name for field in dataclasses.fields(LayoutOptions)), "engine", "max_document_bytes")

# The methods here run while tf.data traces a function, and have no Python control flow on tensors to convert.
_no_autograph = tf.autograph.experimental.do_not_convert


def pick_options(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """The shared options among a constructor's `locals()`. Each spells them out, for Gin and for `help`."""
    return {name: arguments[name] for name in OPTION_NAMES}


def every_option(layout: LayoutOptions, engine: str, max_document_bytes: int) -> dict[str, Any]:
    """Spells out every option, since Gin would fill a missing one with the user's binding for another vocabulary."""
    return dataclasses.asdict(layout) | {"engine": engine, "max_document_bytes": max_document_bytes}


class TokenizerVocabulary(Vocabulary):
    """What `load` returns: the base class of every vocabulary that wraps a tokenizer.

    It has the members of `Vocabulary` too. `load` describes the options.
    """

    _remembers_words = True
    # A stored pickle opens whatever its config says, so only a new vocabulary sets this.
    _checks_config = False

    def __init__(self, name: str, *, engine: EngineName, max_document_bytes: int, **layout: Any) -> None:
        if engine not in ("auto", "graph", "python"):
            raise VocabularyError(f"There is no engine {engine!r}.", "Pass 'auto', 'graph' or 'python'.")
        self._name, self._checks_config = name, True
        self._options = LayoutOptions(**layout)
        self._engine: str = engine
        self._max_document_bytes = max_document_bytes

    @abc.abstractmethod
    def _origin(self) -> FileOrigin | ObjectOrigin: ...

    @lazy
    def _core(self) -> Tokenizer:
        origin = self._origin()
        if self._checks_config and isinstance(origin, FileOrigin):
            check_conflict(origin.read(), origin.files)
        tokenizer = Tokenizer(origin, self._options, self._max_document_bytes)
        # The ids are the same, and the graph has neither the libraries' limits nor their versions.
        tokenizer.fallback = GraphEngine
        if self._engine == "python" and not tokenizer._tables.library.refusal:
            return tokenizer._running_on(tokenizer._tables.library)
        return tokenizer

    @property
    def _graph(self) -> GraphEngine:
        return self._core._tables.shared(GraphEngine)

    def as_tokenizer(self) -> Tokenizer:
        """Returns a `Tokenizer` with the same ids, whose pickle opens in a process without TensorFlow or SeqIO."""
        return self._core

    def _rebuilt(self, files: TokenizerFiles) -> "TokenizerVocabulary":
        """Returns a vocabulary for the tokenizer in `files`, with this one's engine and size limit."""
        raise UnsupportedError(f"{self} has no files to edit.", "Load the tokenizer's files with load().")

    def _options_for_rebuilding(self) -> dict[str, Any]:
        return every_option(LayoutOptions(), self._engine, self._max_document_bytes)

    def _choose_engine(self) -> None:
        self._engine = choose_engine(self._core._tables, self._engine, self._name)

    def _on_engine(self, engine: EngineName) -> Self:
        clone = copy.copy(self)
        clone._engine = engine
        clone._choose_engine()
        return clone

    @property
    def engine_in_python(self) -> str:
        """The engine that encodes where Python reads the data anyway, as in a Task over files.

        It is "compiled", "python" or "graph". Under `engine="auto"` it is the fastest one: the compiled engine for a
        SentencePiece model, tokenizers 1.0 for a tokenizer.json, and otherwise the graph.
        """
        return self._core._tables.engine_in_python(self._engine)

    def _on_faster_engine(self) -> Self:
        """Returns this vocabulary with `encode_tf` running on `engine_in_python`."""
        # The copy shares this one's Tokenizer, and so calls that Tokenizer's engine.
        return self if self.engine_in_python == self.engine else self._on_engine("python")

    def _fastest_tokenizer(self) -> Tokenizer:
        """Like `as_tokenizer`, but it encodes in the graph where that is faster, or was asked for."""
        return self._core._running_on(self._graph) if self.engine_in_python == "graph" else self._core

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_core"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)

    def __copy__(self) -> Self:
        clone = object.__new__(type(self))
        clone.__dict__.update(vars(self))
        return clone

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return copy.copy(self)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self._name!r}{self._options.as_arguments()})"

    def __str__(self) -> str:
        return repr(self)

    @property
    def fingerprint(self) -> str:
        return self._core.fingerprint

    @property
    def engine(self) -> str:
        return "python" if self._engine == "python" else "graph"

    @property
    def pad_id(self) -> int | None:
        """The id of padding. Without a pad token it is 0 for a SentencePiece model, and otherwise `eos_id`."""
        return self._core.pad_id

    @property
    def bos_id(self) -> int | None:
        return self._core.bos_id

    @property
    def eos_id(self) -> int | None:
        """The id of the token that ends a text (EOS), or None if there is none."""
        return self._core.eos_id

    @property
    def unk_id(self) -> int | None:
        """The id of the token for unknown text (UNK), or None if there is none."""
        return self._core.unk_id

    @property
    def vocab_size(self) -> int:
        """The number of ids, with the sentinels and the extra tokens. Every id is below it."""
        return self._core.vocab_size

    @property
    def _base_vocab_size(self) -> int:
        return self.vocab_size

    @property
    def embedding_size(self) -> int:
        return self._core.embedding_size

    @property
    def extra_ids(self) -> int:
        """The number of sentinels, including those that the tokenizer's files already have."""
        return self._core.extra_ids

    @property
    def num_extra_tokens(self) -> int:
        return len(self._core._spec.extra_tokens)

    @property
    def adds_space(self) -> bool:
        return self._core.adds_space

    def sentinel_id(self, index: int) -> int:
        return self._core.sentinel_id(index)

    def token_to_id(self, token: str) -> int | None:
        """Returns the id of `token`, spelled as in the tokenizer's files (`▁the`, `Ġthe`), or None if it has none."""
        return self._core.token_to_id(token)

    def id_to_token(self, id: int) -> str | None:
        """Returns the token with this `id`, spelled as in the tokenizer's files, or None if there is none."""
        return self._core.id_to_token(id)

    def to_source_ids(self, ids: Any) -> Any:
        return _translate(ids, self._core._id_map.to_source) if tf.is_tensor(ids) else self._core.to_source_ids(ids)

    def from_source_ids(self, ids: Any) -> Any:
        return _translate(ids, self._core._id_map.from_source) if tf.is_tensor(ids) else self._core.from_source_ids(ids)

    def encode(self, s: str | bytes, parse_special_tokens: bool = True) -> list[int]:
        """Encodes one text. It runs no TensorFlow op, so it also works in a forked worker.

        Args:
            s: The text. Invalid UTF-8 becomes U+FFFD.
            parse_special_tokens: If False, the spelling of a special token in the text is encoded as ordinary text.

        Returns:
            The ids, without BOS or EOS.

        Raises:
            VocabularyError: The text is longer than `max_document_bytes`.
        """
        if self._is_overridden("_encode"):
            return list(self._encode(s))
        return self._core.encode(s, parse_special_tokens)

    def _is_overridden(self, method: str) -> bool:
        """Whether a subclass has its own version of one of SeqIO's private methods. The public one then calls it."""
        return getattr(type(self), method) is not getattr(TokenizerVocabulary, method)

    def _encode(self, s: Any) -> Sequence[int]:
        return self._core.encode(s, True)

    def _encode_many(self, texts: Sequence[Any], parse_special_tokens: bool) -> list[list[int]]:
        if self._is_overridden("_encode"):
            return super()._encode_many(texts, parse_special_tokens)
        return self._core.encode_many(texts, parse_special_tokens)

    @_no_autograph
    def encode_tf(self, s: Any, parse_special_tokens: bool = True) -> tf.Tensor | tf.RaggedTensor:
        """Encodes a tensor of texts, eagerly or inside tf.data. It gives the same ids as `encode`.

        Args:
            s: Scalar, dense or ragged strings of any rank.
            parse_special_tokens: As for `encode`.

        Returns:
            The ids as int32, with one more dimension than `s`. That dimension is ragged unless `s` is a scalar.

        Examples:
            >>> vocabulary = sv.load(sv.tasks.DEMO_TOKENIZER)
            >>> ids = vocabulary.encode_tf(["the shore crab", "kelp"])
            >>> ids.to_list()[1] == vocabulary.encode("kelp")
            True
            >>> vocabulary.decode_tf(ids).numpy().tolist()
            [b'the shore crab', b'kelp']
        """
        return (
            self._encode_tf(s) if self._is_overridden("_encode_tf") else self._encode_strings(s, parse_special_tokens)
        )

    @_no_autograph
    def _encode_tf(self, s: Any) -> tf.Tensor | tf.RaggedTensor:
        return self._encode_strings(s, True)

    def _encode_strings(self, s: Any, parse_special_tokens: bool) -> tf.Tensor | tf.RaggedTensor:
        def encode(strings: tf.Tensor) -> Rows:
            strings = within_limits(strings, self._max_document_bytes)
            if self.engine == "graph":
                return self._graph.encoder(parse_special_tokens, self._remembers_words)(strings)
            return encode_by_callback(self._core, strings, parse_special_tokens)

        # An eager call has no use for a second graph, which takes a while to trace.
        is_one_text = tf.inside_function() and tf.is_symbolic_tensor(s) and (s.dtype, s.shape.rank) == (tf.string, 0)
        if is_one_text and self.engine == "graph":
            of_one = self._graph.encoder_of_one(parse_special_tokens, self._remembers_words, self._max_document_bytes)
            return keeping_captures(of_one)(s)
        return map_strings(keeping_captures(encode), s)

    def decode(self, ids: Iterable[int], truncate_at_eos: bool = True, skip_special_tokens: bool = False) -> str:
        """Decodes one row of ids.

        Padding, BOS, EOS and negative ids give no text, and sentinels give their names. An id of `vocab_size` or more
        counts as UNK.

        Args:
            ids: A list or a one-dimensional array.
            truncate_at_eos: Stop at the first EOS. Where BOS and EOS are the same token, one at the very start doesn't
                end the text.
            skip_special_tokens: Leave the other special tokens out too. By default they give their names.

        Returns:
            The text.

        Raises:
            VocabularyError: `ids` isn't one row of integers.
        """
        if self._is_overridden("_decode"):
            return seqio.Vocabulary.decode(self, ids) if truncate_at_eos else self._decode(list(ids))
        return self._core.decode(ids, truncate_at_eos, skip_special_tokens)

    def _decode(self, ids: Sequence[int]) -> str:
        """As in SeqIO, this goes on through EOS."""
        return self._core.decode(ids, False, False)

    @_no_autograph
    def decode_tf(self, ids: Any, truncate_at_eos: bool = True, skip_special_tokens: bool = False) -> Any:
        """Decodes a tensor of ids, eagerly or inside tf.data. It gives the same text as `decode`.

        Args:
            ids: Dense or ragged ids. Each row of the last dimension is one text.
            truncate_at_eos: As for `decode`.
            skip_special_tokens: As for `decode`.

        Returns:
            Strings, with one dimension fewer than `ids`.
        """
        if self._is_overridden("_decode_tf"):
            return seqio.Vocabulary.decode_tf(self, ids) if truncate_at_eos else self._decode_tf(ids)
        return self._decode_rows(ids, truncate_at_eos, skip_special_tokens)

    @_no_autograph
    def _decode_tf(self, ids: Any) -> Any:
        return self._decode_rows(ids, False, False)

    def _decode_rows(self, ids: Any, truncate_at_eos: bool, skip_special_tokens: bool) -> Any:
        id_filter = self._core._tables.id_filter(skip_special_tokens)
        decode = self._graph.ops.decode if self.engine == "graph" else functools.partial(decode_by_callback, self._core)
        return map_rows(keeping_captures(lambda rows: decode(filter_ids(id_filter, rows, truncate_at_eos))), ids)

    @_no_autograph
    def words_tf(self, strings: Any) -> tf.Tensor | tf.RaggedTensor:
        """Splits `strings` into the pre-tokenizer's words, and returns them with one more dimension.

        Words are spelled as tokens are (`Ġkelp`), so the two can be lined up. A special token is one word. This always
        runs on the graph engine.
        """
        words = keeping_captures(functools.partial(self._graph.ops.words, spellings=self._graph.spellings))
        return map_strings(lambda texts: words(repair(within_limits(texts, self._max_document_bytes))), strings)

    @_no_autograph
    def tokens_tf(self, ids: Any) -> tf.Tensor | tf.RaggedTensor:
        """Returns the token of each of `ids` as a tensor of strings, with an empty string where there is no token."""
        size, spellings = self.vocab_size, self._graph.spellings
        return map_ids(lambda flat: tf.gather(spellings, tf.where((flat >= 0) & (flat < size), flat, size)), ids)

    def stream_decoder(self, truncate_at_eos: bool = True, skip_special_tokens: bool = False) -> StreamDecoder:
        """Returns a `StreamDecoder`, which turns ids into text one at a time, as a model generates them.

        Use one decoder for each text. `truncate_at_eos` and `skip_special_tokens` are as for `decode`.

        Examples:
            >>> vocabulary = sv.load(sv.tasks.DEMO_TOKENIZER)
            >>> stream = vocabulary.stream_decoder()
            >>> "".join(stream.step(id) for id in vocabulary.encode("the shore crab")) + stream.flush()
            'the shore crab'
        """
        return self._core.stream_decoder(truncate_at_eos, skip_special_tokens)

    def save(self, folder: str | os.PathLike[str], overwrite: bool = False) -> list[str]:
        """Writes the vocabulary to a folder, from which `load` reads an equal one and transformers reads a tokenizer.

        The folder gets tokenizer.json and tokenizer_config.json, for `transformers.AutoTokenizer`; tokenizer.model and
        tokenizer.vocab, if this is a SentencePiece model; and seqio_vocabs.json, with what those files can't hold. A
        new folder appears whole or not at all.

        Args:
            folder: A local folder, or one in a bucket.
            overwrite: Replace a tokenizer that the folder already holds. Other files are always left alone.

        Returns:
            A sentence for each way in which transformers can give other ids from these files. Each is also a warning.

        Raises:
            VocabularyError: The folder holds a tokenizer and `overwrite` is False, or this is a `PythonVocabulary`,
                which has no files and is pickled instead.

        Examples:
            >>> vocabulary = sv.load(sv.tasks.DEMO_TOKENIZER, extra_ids=100)
            >>> differences = vocabulary.save("saved")
            >>> sv.load("saved") == vocabulary
            True
        """
        return self._core.save(folder, overwrite)

    def export_saved_model(
        self, folder: str | os.PathLike[str], template: bool = False, overwrite: bool = False
    ) -> None:
        """Writes the vocabulary as a SavedModel, which loads with only TensorFlow and TensorFlow Text.

        The model has the signatures below. Texts are strings of shape `[texts]`, ids and masks are int32, and
        `row_splits` is int64.

        - `encode(text)` gives `ids` and `row_splits`, the parts of a ragged tensor. It also gives `input_ids`, padded
          on the right, and `attention_mask`, both of shape `[texts, width]`.
        - `encode_pair(text, pair)` gives the same for two texts in one row. It exists only with `template=True`.
        - `decode(ids)` takes ids of shape `[texts, width]` and gives `text`. Padding and negative ids give no text, and
          EOS ends a text.
        - `words(text)` gives `words` and `row_splits`, as `words_tf` does.
        - `tokens(ids)` gives `tokens`, one string for each id, as `tokens_tf` does.

        Args:
            folder: Where to write the model.
            template: Add the tokens of the tokenizer's template, as in BERT's `[CLS] a [SEP] b [SEP]`, and give
                `token_type_ids` too. A SentencePiece model or a rank file has no template, and adds no tokens.
            overwrite: Write to a folder that isn't empty.

        Raises:
            UnsupportedError: The graph engine can't run this tokenizer.
            VocabularyError: The folder isn't empty and `overwrite` is False.
        """
        if refusal := self._graph.refusal:
            raise UnsupportedError(
                f"{self._name}: a SavedModel needs the graph engine, which can't run {refusal}.",
                "Use save() to write the tokenizer's files instead.",
            )
        clone = self._on_engine("graph")
        # An exported model must hold no state, and so no cache of the words that it has seen.
        clone._remembers_words = False
        export.export(clone, self._core._spec, folder, template, overwrite)


def _translate(ids: tf.Tensor | tf.RaggedTensor, table: np.ndarray) -> Any:
    """Ids outside the vocabulary stay as they are."""
    last, moved = len(table) - 1, tf.cast(table, ids.dtype)
    return map_ids(lambda x: tf.where((x >= 0) & (x <= last), tf.gather(moved, tf.clip_by_value(x, 0, last)), x), ids)
