"""A tokenizer's ops: the graph engine, and callbacks to the library for what that can't run."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from seqio_vocabs.core.errors import UnsupportedError
from seqio_vocabs.core.once import lazy, once
from seqio_vocabs.core.spec import SentencePiece
from seqio_vocabs.graph.callbacks import call_python
from seqio_vocabs.graph.plan.support import refusal_of
from seqio_vocabs.graph.renumbering import Renumbering
from seqio_vocabs.graph.resources import constant
from seqio_vocabs.graph.rows import Rows
from seqio_vocabs.graph.sentencepiece import SentencePieceGraph
from seqio_vocabs.graph.stages import StageGraph
from seqio_vocabs.graph.strings import repair, within_limits
from seqio_vocabs.tokenizer.engines.base import Encoded, Engine
from seqio_vocabs.tokenizer.tables import Tables
from seqio_vocabs.tokenizer.tokenizer import Tokenizer

_STRINGS = tf.TensorSpec([None], tf.string)


class GraphEngine(Engine):
    """Get it with `tables.shared(GraphEngine)`. Its ops are built when they are first needed."""

    def __init__(self, tables: Tables) -> None:
        super().__init__(tables.spec)
        self._tables = tables
        self.encoder, self.encoder_of_one = once(self._trace_encoder), once(self._trace_encoder_of_one)

    @property
    def refusal(self) -> str | None:
        return self._tables.shared(refusal_of)

    @lazy
    def ops(self) -> StageGraph | SentencePieceGraph:
        if self.refusal:
            raise UnsupportedError(
                f"This needs the graph engine, which can't run {self.refusal} exactly.",
                "Use encode and decode, which work with every engine.",
            )
        kind = SentencePieceGraph if isinstance(self.spec.model, SentencePiece) else StageGraph
        return kind(self.spec, Renumbering(self._tables.id_map))

    @lazy
    def spellings(self) -> tf.Tensor:
        """Each id's token, and last an empty string."""
        return constant([token or "" for token in (*self.spec.tokens, "")], tf.string)

    def encode(self, texts: Sequence[str], parse_special_tokens: bool) -> Encoded:
        rows = self.encoder(parse_special_tokens, True)(tf.constant(np.array(texts, object), tf.string))
        return rows.values.numpy(), rows.lengths.numpy()

    def _trace_encoder(self, parse_special_tokens: bool, remember: bool) -> Callable[[tf.Tensor], Rows]:
        """Traced once, so a Mixture of many Tasks starts as fast as one."""
        return _traced(lambda strings: self.ops.encode(repair(strings), parse_special_tokens, remember), _STRINGS)

    def _trace_encoder_of_one(self, parse_special_tokens: bool, remember: bool, max_bytes: int) -> Any:
        """From one text to its ids."""
        cut = self.ops.short_cut(parse_special_tokens)

        def encode(text: tf.Tensor) -> tf.Tensor:
            texts = tf.reshape(text, [1])

            def in_general() -> tf.Tensor:
                return self.ops.encode(repair(within_limits(texts, max_bytes)), parse_special_tokens, remember).values

            if cut is None:
                return in_general()
            applies = (tf.strings.length(text) <= min(cut.max_bytes, max_bytes)) & cut.applies(texts)
            if cut.is_always_certain:
                return tf.cond(applies, lambda: cut.encode(texts)[0], in_general)
            ids, is_certain = tf.cond(applies, lambda: cut.encode(texts), lambda: (tf.zeros([0], tf.int32), False))
            return tf.cond(is_certain, lambda: ids, in_general)

        return _traced(lambda text: tf.ensure_shape(encode(text), [None]), tf.TensorSpec([], tf.string))


def _traced(function: Callable[[tf.Tensor], Any], argument: tf.TensorSpec) -> Any:
    # Traced for this executor, a `tf.cond` stays one op. Otherwise each call visits all ops of both branches.
    with tf.init_scope(), tf.experimental.function_executor_type("SINGLE_THREADED_EXECUTOR"):
        return tf.function(function, autograph=False).get_concrete_function(argument)


def encode_by_callback(tokenizer: Tokenizer, strings: tf.Tensor, parse_special_tokens: bool) -> Rows:
    # Loads the library now, so that its errors are plain ones and no thread of tf.data waits for it.
    with tf.init_scope():
        tokenizer.encode_flat([], parse_special_tokens)

    def encode(batch: np.ndarray) -> Encoded:
        return tokenizer.encode_flat(batch.tolist(), parse_special_tokens)

    return Rows.from_lengths(*call_python(encode, [strings], [tf.int32, tf.int32]))


def decode_by_callback(tokenizer: Tokenizer, ids: Rows) -> tf.Tensor:
    library = tokenizer._tables.library
    library.decode([])

    def decode(values: np.ndarray, splits: np.ndarray) -> np.ndarray:
        rows = np.split(values, splits[1:])[:-1]
        return np.array([library.decode(row.tolist()).encode() for row in rows], object)

    return call_python(decode, list(ids), [tf.string])[0]
