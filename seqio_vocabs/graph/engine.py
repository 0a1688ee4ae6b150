"""A tokenizer's ops: the graph engine, and callbacks to the library for what that can't run."""

from collections.abc import Callable, Sequence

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
from seqio_vocabs.graph.strings import repair
from seqio_vocabs.tokenizer.engines.base import Encoded, Engine
from seqio_vocabs.tokenizer.tables import Tables
from seqio_vocabs.tokenizer.tokenizer import Tokenizer

_STRINGS = tf.TensorSpec([None], tf.string)


class GraphEngine(Engine):
    """Get it with `tables.shared(GraphEngine)`. Its ops are built when they are first needed."""

    def __init__(self, tables: Tables) -> None:
        super().__init__(tables.spec)
        self._tables = tables
        self.encoder = once(self._trace_encoder)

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
        function = tf.function(
            lambda strings: self.ops.encode(repair(strings), parse_special_tokens, remember), autograph=False
        )
        # Traced for this executor, a `tf.cond` stays one op. Otherwise each call visits all ops of both branches.
        with tf.init_scope(), tf.experimental.function_executor_type("SINGLE_THREADED_EXECUTOR"):
            return function.get_concrete_function(_STRINGS)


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
