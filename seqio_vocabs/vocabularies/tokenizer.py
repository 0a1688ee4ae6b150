"""A vocabulary that is a tokenizer, a layout and an engine."""

import abc
import copy
import dataclasses
import functools
import operator
import os
import warnings
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal, Self

import numpy as np
import tensorflow as tf

from seqio_vocabs.engines.graph.strings import repair, within_limits
from seqio_vocabs.errors import UnsupportedError, VocabularyError
from seqio_vocabs.formats.sentencepiece import Piece
from seqio_vocabs.layout import LayoutOptions
from seqio_vocabs.once import lazy
from seqio_vocabs.spec import Foreign, SentencePiece, Spec
from seqio_vocabs.text import clean
from seqio_vocabs.vocabularies import export, saving
from seqio_vocabs.vocabularies.base import Vocabulary
from seqio_vocabs.vocabularies.id_filter import as_list
from seqio_vocabs.vocabularies.runner import Runner, shared_runner
from seqio_vocabs.vocabularies.shapes import map_ids, map_rows, map_strings
from seqio_vocabs.vocabularies.streaming import StreamDecoder, TableStream, WindowStream

Engine = Literal["auto", "graph", "python"]
MAX_DOCUMENT_BYTES = 32 << 20
OPTION_NAMES = (*(field.name for field in dataclasses.fields(LayoutOptions)), "engine", "max_document_bytes")

# The methods here run while tf.data traces a function, and have no Python control flow on tensors to convert.
_plain = tf.autograph.experimental.do_not_convert


def pick_options(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """The shared options among a constructor's `locals()`. Each spells them out, for Gin and for `help`."""
    return {name: arguments[name] for name in OPTION_NAMES}


class TokenizerVocabulary(Vocabulary):
    """The base of the vocabularies that have a layout. docs/vocabularies.md describes the options."""

    _remembers_words = True

    def __init__(self, name: str, *, engine: Engine, max_document_bytes: int, **layout: Any) -> None:
        if engine not in ("auto", "graph", "python"):
            raise VocabularyError(f"There is no engine {engine!r}. Pass 'auto', 'graph' or 'python'.")
        self._name = name
        self._options = LayoutOptions(**layout)
        self._engine = engine
        self._max_document_bytes = max_document_bytes

    @abc.abstractmethod
    def _read(self) -> Spec: ...

    @lazy
    def _runner(self) -> Runner:
        return shared_runner(self._read(), self._options)

    def _choose_engine(self) -> None:
        refusal = None if self._engine == "python" and self._runner else self._runner.refusal
        if refusal and self._engine == "graph":
            raise UnsupportedError(f"{self._name}: the graph engine can't run {refusal} exactly. Pass engine='python'.")
        if refusal:
            warnings.warn(
                f"{self._name}: the graph engine can't run {refusal} exactly, so the python engine runs it, which "
                "works in neither tf.data service nor a SavedModel. Pass engine='python' to say that this is fine.",
                stacklevel=4,
            )
            self._engine = "python"

    def _on_engine(self, engine: Engine) -> Self:
        twin = copy.copy(self)
        twin._engine = engine
        twin._choose_engine()
        return twin

    def _can_give(self, id: int, parse_special_tokens: bool) -> bool:
        """Whether some text encodes to `id`."""
        spec = self._runner.spec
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

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_runner"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)

    def __copy__(self) -> Self:
        twin = object.__new__(type(self))
        twin.__dict__.update(vars(self))
        return twin

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return copy.copy(self)

    def __repr__(self) -> str:
        changed = [
            f", {field.name}={value!r}"
            for field in dataclasses.fields(self._options)
            if (value := getattr(self._options, field.name)) != field.default
        ]
        return f"{type(self).__name__}({self._name!r}{''.join(changed)})"

    def __str__(self) -> str:
        return repr(self)

    @property
    def fingerprint(self) -> str:
        return self._runner.fingerprint

    @property
    def engine(self) -> str:
        return "python" if self._engine == "python" else "graph"

    @property
    def pad_id(self) -> int | None:
        return self._runner.layout.roles.pad

    @property
    def bos_id(self) -> int | None:
        return self._runner.layout.roles.bos

    @property
    def eos_id(self) -> int | None:
        return self._runner.layout.roles.eos

    @property
    def unk_id(self) -> int | None:
        return self._runner.layout.roles.unk

    @property
    def vocab_size(self) -> int:
        return self._runner.layout.size

    @property
    def _base_vocab_size(self) -> int:
        return self.vocab_size

    @property
    def embedding_size(self) -> int:
        return self._runner.layout.embedding_size

    @property
    def extra_ids(self) -> int:
        """The number of sentinels, with those that the tokenizer's files have."""
        return len(self._runner.layout.sentinel_ids)

    @property
    def num_extra_tokens(self) -> int:
        return len(self._runner.spec.extra_tokens)

    @property
    def adds_space(self) -> bool:
        spec = self._runner.spec
        if isinstance(spec.model, SentencePiece):
            return spec.model.proto.normalizer_spec.add_dummy_prefix
        return any(
            step.kind in ("Prepend", "PrefixSpace") or step.settings.get("prepend_scheme") in ("always", "first")
            for step in spec.normalizers + spec.splitters
        )

    def sentinel_id(self, index: int) -> int:
        sentinels = self._runner.layout.sentinel_ids
        return sentinels[index] if 0 <= index < len(sentinels) else super().sentinel_id(index)

    def token_to_id(self, token: str) -> int | None:
        """The id of a token as the tokenizer's files spell it, such as `▁the` or `Ġthe`; None if there is none."""
        return self._runner.spec.ids.get(token)

    def id_to_token(self, id: int) -> str | None:
        return self._runner.spec.tokens[id] if 0 <= id < self.vocab_size else None

    def to_source_ids(self, ids: Any) -> Any:
        return _translate(ids, self._runner.layout.to_source)

    def from_source_ids(self, ids: Any) -> Any:
        return _translate(ids, self._runner.layout.from_source)

    def encode(self, s: str | bytes, parse_special_tokens: bool = True) -> list[int]:
        """The ids of one text, without BOS or EOS. `parse_special_tokens=False` makes their spellings plain text."""
        return self._encode_many([s], parse_special_tokens)[0]

    def _encode_many(self, texts: Sequence[Any], parse_special_tokens: bool) -> list[list[int]]:
        cleaned = [clean(text, self._max_document_bytes) for text in texts]
        ids, lengths = self._runner.encode(cleaned, parse_special_tokens)
        return [row.tolist() for row in np.split(ids, np.cumsum(lengths))[:-1]]

    @_plain
    def encode_tf(self, s: Any, parse_special_tokens: bool = True) -> tf.Tensor | tf.RaggedTensor:
        """`encode` for scalar, dense or ragged strings of any rank. The result is int32, with one more dimension."""
        in_graph = functools.partial(self._runner.encode_in_graph, remember=self._remembers_words)
        encode = in_graph if self.engine == "graph" else self._runner.encode_by_callback
        return map_strings(lambda strings: encode(strings, parse_special_tokens, self._max_document_bytes), s)

    def decode(self, ids: Iterable[int], truncate_at_eos: bool = True, skip_special_tokens: bool = False) -> str:
        """The text of `ids`.

        Pad, BOS, EOS and negative ids give nothing, and sentinels their names. An id from `vocab_size` up counts as
        UNK. Other special tokens give their names unless `skip_special_tokens`.
        """
        try:
            numbers = list(map(operator.index, as_list(ids)))
        except TypeError:
            raise VocabularyError("decode takes one row of integer ids. For several, use decode_batch.") from None
        return self._runner.python.decode(self._runner.id_filter(skip_special_tokens)(numbers, truncate_at_eos))

    @_plain
    def decode_tf(self, ids: Any, truncate_at_eos: bool = True, skip_special_tokens: bool = False) -> Any:
        """`decode` over the last dimension of dense or ragged ids."""
        id_filter = self._runner.id_filter(skip_special_tokens)
        decode = self._runner.graph.decode if self.engine == "graph" else self._runner.decode_by_callback
        return map_rows(lambda rows: decode(id_filter.in_graph(rows, truncate_at_eos)), ids)

    @_plain
    def words_tf(self, strings: Any) -> tf.Tensor | tf.RaggedTensor:
        """The pre-tokenizer's words, spelled as tokens are. A special token is a word. Always runs in the graph."""
        words = functools.partial(self._runner.graph.words, spellings=self._runner.spellings)
        return map_strings(lambda texts: words(repair(within_limits(texts, self._max_document_bytes))), strings)

    @_plain
    def tokens_tf(self, ids: Any) -> tf.Tensor | tf.RaggedTensor:
        """`id_to_token` for each id, and an empty string where there is no token."""
        size, spellings = self.vocab_size, self._runner.spellings
        return map_ids(lambda flat: tf.gather(spellings, tf.where((flat >= 0) & (flat < size), flat, size)), ids)

    def stream_decoder(self, truncate_at_eos: bool = True, skip_special_tokens: bool = False) -> StreamDecoder:
        """An object whose `step(id)` gives the text that the id completes, and whose `flush()` gives the rest."""
        runner = self._runner
        if runner.surfaces is None:
            return WindowStream(runner.python.decode, runner.id_filter(skip_special_tokens), truncate_at_eos)
        return TableStream(runner.surfaces, runner.id_filter(skip_special_tokens), truncate_at_eos)

    def save(self, folder: str | os.PathLike[str], overwrite: bool = False) -> list[str]:
        """Writes files that `load` reads back equal, and that transformers reads.

        Returns, and warns of, each way in which tokenizer.json can't give this vocabulary's ids.
        """
        return saving.save(self._runner, folder, overwrite)

    def export_saved_model(
        self, folder: str | os.PathLike[str], template: bool = False, overwrite: bool = False
    ) -> None:
        """Writes a SavedModel that needs only TensorFlow and TensorFlow Text. docs/serving.md lists its signatures.

        With `template`, `encode` adds the tokens of the file's template, such as `[CLS]` and `[SEP]`.
        """
        if refusal := self._runner.refusal:
            raise UnsupportedError(f"{self._name}: a SavedModel needs the graph engine, which can't run {refusal}.")
        twin = self._on_engine("graph")
        # A model that is handed on holds no state, and nothing of any text.
        twin._remembers_words = False
        export.export(twin, self._runner.spec, folder, template, overwrite)


def _translate(ids: Any, table: np.ndarray) -> Any:
    """Ids outside the vocabulary stay as they are."""
    last = len(table) - 1
    if isinstance(ids, tf.Tensor | tf.RaggedTensor):
        moved = tf.cast(table, ids.dtype)
        return map_ids(
            lambda x: tf.where((x >= 0) & (x <= last), tf.gather(moved, tf.clip_by_value(x, 0, last)), x), ids
        )
    if isinstance(ids, list | tuple) and ids and not np.isscalar(ids[0]):
        return [_translate(row, table) for row in ids]
    array = np.asarray(ids, np.int64)
    result = np.where((array >= 0) & (array <= last), table[np.clip(array, 0, last)], array)
    return result.astype(np.int32) if hasattr(ids, "shape") else result.tolist()
