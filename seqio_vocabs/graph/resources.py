"""Constants, tables and kernels, made outside any graph so that every graph shares them."""

import uuid
from collections.abc import Mapping
from typing import Any

import numpy as np
import tensorflow as tf
import tensorflow_text as tf_text

from seqio_vocabs.formats.sentencepiece import serialize_quietly

# A dataset holds only a resource's handle, so the resource must outlive whoever made it.
_RESOURCES: list[Any] = []


def constant(values: Any, dtype: tf.DType = tf.int32) -> tf.Tensor:
    with tf.init_scope():
        return tf.constant(np.asarray(values, dtype.as_numpy_dtype), dtype)


def table(
    entries: Mapping[Any, int], key_dtype: tf.DType = tf.string, dtype: tf.DType = tf.int32, default: int = -1
) -> Any:
    return table_of(list(entries), list(entries.values()), key_dtype, dtype, default)


def table_of(keys: Any, values: Any, key_dtype: tf.DType, dtype: tf.DType, default: int) -> Any:
    if not len(keys):  # TensorFlow refuses an empty table.
        keys, values = [b"" if key_dtype == tf.string else -1], [default]
    with tf.init_scope():
        entries = tf.lookup.KeyValueTensorInitializer(constant(keys, key_dtype), constant(values, dtype))
        _RESOURCES.append(made := tf.lookup.StaticHashTable(entries, default))
    return made


def variable(shape: list[int]) -> tf.Tensor:
    """The handle of int32 zeros. A `tf.Variable` would be mirrored or moved by a distribution strategy."""
    with tf.init_scope(), tf.device("cpu"):
        name = f"seqio_vocabs_{uuid.uuid4().hex}"
        # Only out of a function does a handle come with its shape.
        make = tf.function(
            lambda: tf.raw_ops.VarHandleOp(dtype=tf.int32, shape=shape, shared_name=name), autograph=False
        )
        handle = make.get_concrete_function()()
        tf.raw_ops.AssignVariableOp(resource=handle, value=tf.zeros(shape, tf.int32))
    return handle


def sentencepiece_kernel(proto: Any, out_type: tf.DType = tf.int32) -> tf_text.SentencepieceTokenizer:
    # A loaded SavedModel shares kernels by name, so of two with the default name one would run as both.
    name = f"sentencepiece_{len(_RESOURCES)}"
    with tf.init_scope():
        kernel = tf_text.SentencepieceTokenizer(serialize_quietly(proto), out_type=out_type, name=name)
    _RESOURCES.append(kernel._model_resource)
    return kernel


def used_by(*functions: Any) -> list[Any]:
    """The resources that concrete functions capture, which a SavedModel must track."""
    captured = {id(tensor) for function in functions for tensor in function.captured_inputs}
    return [resource for resource in _RESOURCES if id(resource.resource_handle) in captured]
