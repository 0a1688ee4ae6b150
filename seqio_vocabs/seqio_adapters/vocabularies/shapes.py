"""Lets a function of a vector, or of rows, take scalar, dense and ragged tensors of any rank."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from seqio_vocabs.core.errors import VocabularyError
from seqio_vocabs.graph.rows import Rows


def _as_tensor(value: Any, dtype: tf.DType) -> tf.Tensor | tf.RaggedTensor:
    if isinstance(value, tf.RaggedTensor):
        return value
    tensor = tf.convert_to_tensor(value, dtype_hint=dtype)
    if tensor.shape.rank is None:
        raise VocabularyError("The tensor's rank isn't known.", "Set it with tf.ensure_shape.")
    return tensor


def map_strings(function: Callable[[tf.Tensor], Rows], strings: Any) -> tf.Tensor | tf.RaggedTensor:
    """Each string becomes its row, so the result has one more dimension."""
    strings = _as_tensor(strings, tf.string)
    if strings.dtype != tf.string:
        raise VocabularyError(f"Expected strings, got {strings.dtype.name}.", "For ids, use PassThroughVocabulary.")
    if isinstance(strings, tf.RaggedTensor):
        return strings.with_row_splits_dtype(tf.int64).with_values(map_strings(function, strings.values))
    rows = function(tf.reshape(strings, [-1]))
    if strings.shape.rank == 0:
        return rows.values
    result = rows.ragged()
    shape = tf.shape(strings, tf.int64)
    for axis in range(strings.shape.rank - 1, 0, -1):
        result = tf.RaggedTensor.from_uniform_row_length(result, shape[axis], tf.reduce_prod(shape[:axis]), False)
    return result


def map_rows(function: Callable[[Rows], tf.Tensor], ids: Any) -> tf.Tensor | tf.RaggedTensor:
    """Each innermost row becomes one value, so the result has one dimension less."""
    ids = _as_tensor(ids, tf.int32)
    if isinstance(ids, tf.RaggedTensor):
        if ids.shape.rank == 2:
            return function(Rows.of(ids))
        return ids.with_values(map_rows(function, ids.values))
    shape = tf.shape(ids if ids.shape.rank else ids[None])
    rows = Rows(tf.reshape(ids, [-1]), tf.range(tf.reduce_prod(shape[:-1]) + 1) * shape[-1])
    return tf.ensure_shape(tf.reshape(function(rows), shape[:-1]), ids.shape[:-1])


def map_ids(function: Callable[[tf.Tensor], tf.Tensor], ids: Any) -> tf.Tensor | tf.RaggedTensor:
    """Each id becomes one value, so the result has the same shape."""
    return tf.ragged.map_flat_values(function, _as_tensor(ids, tf.int32))
