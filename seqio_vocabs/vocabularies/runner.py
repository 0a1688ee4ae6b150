"""A laid-out tokenizer with its two engines. Vocabularies are light handles that share one of these per process."""

from collections.abc import Callable, Sequence

import numpy as np
import tensorflow as tf

from seqio_vocabs.callbacks import call_python
from seqio_vocabs.engines.graph import GraphEngine, graph_engine
from seqio_vocabs.engines.graph.resources import constant
from seqio_vocabs.engines.graph.strings import repair, within_limits
from seqio_vocabs.engines.plan.support import check_support
from seqio_vocabs.engines.plan.surfaces import Surfaces, plan_decoding
from seqio_vocabs.engines.python import PythonEngine, python_engine
from seqio_vocabs.engines.python.base import Encoded
from seqio_vocabs.errors import LibraryError, UnsupportedError, VocabularyError
from seqio_vocabs.fingerprint import fingerprint
from seqio_vocabs.formats import sentencepiece
from seqio_vocabs.layout import Layout, LayoutOptions
from seqio_vocabs.once import lazy, once
from seqio_vocabs.rows import Rows
from seqio_vocabs.spec import SentencePiece, Spec
from seqio_vocabs.vocabularies.id_filter import IdFilter

_STRINGS = tf.TensorSpec([None], tf.string)


class Runner:
    def __init__(self, source: Spec, options: LayoutOptions) -> None:
        self.layout = Layout(source, options)
        self.spec = sentencepiece.laid_out(self.layout) if isinstance(source.model, SentencePiece) else self.layout.spec
        self.id_filter = once(self._build_id_filter)
        self._graph_encoder = once(self._trace_encoder)

    @lazy
    def fingerprint(self) -> str:
        return fingerprint(self.spec, self.layout.roles)

    @lazy
    def refusal(self) -> str | None:
        """The part that the graph engine can't run exactly."""
        try:
            check_support(self.spec)
        except UnsupportedError as error:
            return str(error)
        except (LookupError, TypeError, AttributeError) as error:
            raise VocabularyError(
                f"A component of the tokenizer lacks a setting or has a wrong one ({error!r}). Download it again."
            ) from None
        return None

    @lazy
    def python(self) -> PythonEngine:
        return python_engine(self.spec)

    @lazy
    def graph(self) -> GraphEngine:
        if self.refusal:
            raise UnsupportedError(f"This needs the graph engine, which can't run {self.refusal} exactly.")
        return graph_engine(self.spec)

    @lazy
    def surfaces(self) -> Surfaces | None:
        try:
            return plan_decoding(self.spec)
        except UnsupportedError:
            return None

    @lazy
    def spellings(self) -> tf.Tensor:
        """Each id's token, and last an empty string."""
        return constant([token or "" for token in (*self.spec.tokens, "")], tf.string)

    def encode(self, texts: Sequence[str], parse_special_tokens: bool) -> Encoded:
        try:
            return self.python.encode(texts, parse_special_tokens)
        except LibraryError:
            # The ids are the same, and the graph has neither the libraries' limits nor their versions.
            if self.refusal:
                raise
        rows = self._graph_encoder(parse_special_tokens, True)(tf.constant(np.array(texts, object), tf.string))
        return rows.values.numpy(), rows.lengths.numpy()

    def encode_in_graph(self, strings: tf.Tensor, parse_special_tokens: bool, max_bytes: int, remember: bool) -> Rows:
        return self._graph_encoder(parse_special_tokens, remember)(within_limits(strings, max_bytes))

    def encode_by_callback(self, strings: tf.Tensor, parse_special_tokens: bool, max_bytes: int) -> Rows:
        # Loads the library now, so that its errors are plain ones and no thread of tf.data waits for it.
        self.python.encode([], parse_special_tokens)

        def encode(batch: np.ndarray) -> Encoded:
            return self.python.encode(
                [text.decode("utf-8", "replace") for text in batch.tolist()], parse_special_tokens
            )

        return Rows.from_lengths(*call_python(encode, [within_limits(strings, max_bytes)], [tf.int32, tf.int32]))

    def decode_by_callback(self, ids: Rows) -> tf.Tensor:
        self.python.decode([])

        def decode(values: np.ndarray, splits: np.ndarray) -> np.ndarray:
            rows = np.split(values, splits[1:])[:-1]
            return np.array([self.python.decode(row.tolist()).encode() for row in rows], object)

        return call_python(decode, list(ids), [tf.string])[0]

    def _trace_encoder(self, parse_special_tokens: bool, remember: bool) -> Callable[[tf.Tensor], Rows]:
        """Traced once, so a Mixture of many Tasks starts as fast as one."""
        function = tf.function(
            lambda strings: self.graph.encode(repair(strings), parse_special_tokens, remember), autograph=False
        )
        # Traced for this executor, a `tf.cond` stays one op. Otherwise each call visits all ops of both branches.
        with tf.init_scope(), tf.experimental.function_executor_type("SINGLE_THREADED_EXECUTOR"):
            return function.get_concrete_function(_STRINGS)

    def _build_id_filter(self, skip_special_tokens: bool) -> IdFilter:
        roles = self.layout.roles
        special = {roles.unk, *(token.id for token in self.spec.added if token.special)}
        return IdFilter(self.spec.tokens, roles, special - set(self.layout.sentinel_ids) if skip_special_tokens else ())


@once
def shared_runner(source: Spec, options: LayoutOptions) -> Runner:
    return Runner(source, options)
