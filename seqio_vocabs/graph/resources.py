"""Constants, tables and kernels, made outside any graph so that every graph shares them.

TensorFlow keeps a table, a variable or a SentencePiece model until it is told to destroy it. Here that happens when
the resource's handle is garbage-collected, unless `keeping_captures` has found the handle in a user's graph.
"""

import hashlib
import os
import uuid
import weakref
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import numpy as np
import tensorflow as tf
import tensorflow_text as tf_text
from tensorflow_text.python.ops.sentencepiece_tokenizer import gen_sentencepiece_tokenizer

from seqio_vocabs.tokenizer.formats.sentencepiece import serialize_quietly

T = TypeVar("T")
R = TypeVar("R")

# These three are by the id() of a handle: all of ours, the objects that a SavedModel tracks, and those kept for good.
_handles = weakref.WeakValueDictionary[int, tf.Tensor]()
_trackables = weakref.WeakValueDictionary[int, Any]()
_kept: dict[int, tf.Tensor] = {}
# The SentencePiece models in use by their digests, since several layouts of a tokenizer often need the same one.
_models = weakref.WeakValueDictionary[str, Any]()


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
        made = tf.lookup.StaticHashTable(entries, default)
        _destroy_with(made.resource_handle)
    _trackables[id(made.resource_handle)] = made
    return made


def variable(shape: list[int]) -> tf.Tensor:
    """The handle of int32 zeros. A `tf.Variable` would be mirrored or moved by a distribution strategy."""
    handle = _create(tf.raw_ops.VarHandleOp, dtype=tf.int32, shape=shape)
    with tf.init_scope(), tf.device("cpu"):
        tf.raw_ops.AssignVariableOp(resource=handle, value=tf.zeros(shape, tf.int32))
    return handle


def sentencepiece_kernel(proto: Any, out_type: tf.DType = tf.int32, **options: Any) -> tf_text.SentencepieceTokenizer:
    model = serialize_quietly(proto)
    digest = hashlib.sha256(model).hexdigest()
    # A loaded SavedModel shares kernels by name, so of two with the default name one would run as both.
    options |= {"out_type": out_type, "name": f"sentencepiece_{digest[:16]}"}
    with tf.init_scope():
        if not tf.executing_eagerly():  # A graph of TensorFlow 1 owns its resources, and can share none.
            return tf_text.SentencepieceTokenizer(model, **options)
    # Run eagerly, the constructor would load the model into a resource that it shares with any other equal tokenizer.
    with tf.Graph().as_default():
        kernel = tf_text.SentencepieceTokenizer(model, **options)
    if (resource := _models.get(digest)) is None:
        resource = kernel._model_resource
        resource._resource_handle = _create(gen_sentencepiece_tokenizer.sentencepiece_op, model=model)
        _models[digest] = _trackables[id(resource.resource_handle)] = resource
    kernel._model_resource = resource
    return kernel


def used_by(*functions: Any) -> list[Any]:
    """The resources that concrete functions capture, which a SavedModel must track."""
    captured = dict.fromkeys(id(tensor) for function in functions for tensor in function.captured_inputs)
    return [_trackables[handle] for handle in captured if handle in _trackables]


def keeping_captures(function: Callable[[T], R]) -> Callable[[T], R]:
    """Wraps a function that users may trace, so that the resources in their graph stay until the process ends.

    A dataset can outlive every Python object that made it, as when a `tf.function` returns it, and nothing says when
    it is gone.
    """

    def wrapped(argument: T) -> R:
        result = function(argument)
        if tf.inside_function():
            # The graph of a TensorFlow 1 `Defun` has no such list.
            captured = getattr(tf.compat.v1.get_default_graph(), "external_captures", ())
            _kept.update((id(tensor), tensor) for tensor in captured if id(tensor) in _handles)
        return result

    return wrapped


def _create(op: Callable[..., tf.Tensor], **attributes: Any) -> tf.Tensor:
    """Runs the op in a function. Run eagerly, it would give a handle with no shape, and its kernel would be kept."""
    name = f"seqio_vocabs_{uuid.uuid4().hex}"
    with tf.init_scope(), tf.device("cpu"):
        handle = tf.function(lambda: op(shared_name=name, **attributes), autograph=False).get_concrete_function()()
        _destroy_with(handle)
    return handle


def _destroy_with(handle: tf.Tensor) -> None:
    if tf.executing_eagerly():
        _handles[id(handle)] = handle
        weakref.finalize(handle, _destroy, tf.identity(handle), os.getpid()).atexit = False


def _destroy(handle: tf.Tensor, process: int) -> None:
    """The collector may call this while any graph is being built, or in a forked child, where an op can hang."""
    if process == os.getpid():
        with tf.__internal__.eager_context.eager_mode():
            tf.raw_ops.DestroyResourceOp(resource=handle)
