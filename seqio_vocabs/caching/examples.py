"""Serializes a batch as `tf.train.Example`s, equal to those of `seqio.dict_to_tfexample`.

Building messages costs more for each id than a fast tokenizer does, and holds the GIL. So NumPy encodes a whole
batch's ids at once, and only the framing is written for each example.
"""

import functools
import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np
import seqio
import tensorflow as tf

from seqio_vocabs.data.batches import Batch

# The field numbers in tf.train.Feature.
_BYTES_LIST, _INT64_LIST = 1, 3


def describe_features(batch: Batch) -> dict[str, dict[str, Any]]:
    """The "features" of SeqIO's info file."""
    return {name: {"shape": [None] * (x.shape.rank - 1), "dtype": x.dtype.name} for name, x in batch.items()}


def serialize(batch: Batch) -> list[bytes]:
    """The features are strings, or integers that aren't negative."""
    columns = [
        (_strings if values.dtype == object else _integers)(key.encode(), values, splits)
        for name in sorted(batch)
        for key, values, splits in _lists(name, batch[name])
    ]
    return [_field(1, b"".join(entries)) for entries in zip(*columns, strict=True)]


def _lists(name: str, feature: tf.Tensor | tf.RaggedTensor) -> Iterator[tuple[str, np.ndarray, np.ndarray]]:
    """Each list that stores `feature`: its key, the values of all examples, and where each example's begin."""
    if not isinstance(feature, tf.RaggedTensor):
        yield name, feature.numpy(), np.arange(len(feature) + 1)
        return
    splits, *inner = (axis.numpy() for axis in feature.nested_row_splits)
    for axis, row_splits in enumerate(inner):
        yield seqio.utils.tfexample_ragged_length_key(name, axis), np.diff(row_splits), splits
        splits = row_splits[splits]
    yield name, feature.flat_values.numpy(), splits


def _strings(key: bytes, values: np.ndarray, splits: np.ndarray) -> list[bytes]:
    fields = [_field(1, value) for value in values]
    lists = (b"".join(fields[start:end]) for start, end in itertools.pairwise(splits.tolist()))
    return [_entry_head(key, _BYTES_LIST, len(body)) + body for body in lists]


def _integers(key: bytes, values: np.ndarray, splits: np.ndarray) -> list[bytes]:
    data, offsets = _varints(values)
    return [
        _packed_head(key, end - start) + data[start:end] for start, end in itertools.pairwise(offsets[splits].tolist())
    ]


def _varints(values: np.ndarray) -> tuple[bytes, np.ndarray]:
    """Protobuf's varints, seven bits to a byte, and the offset of each and of their end."""
    width = len(_varint(int(values.max(initial=0))))
    digits = np.empty((len(values), width), np.uint8)
    is_used = np.empty((len(values), width), bool)
    sizes = np.zeros(len(values) + 1, np.uint8)
    goes_on = np.ones(len(values), bool)
    for place in range(width):
        is_used[:, place] = goes_on
        sizes[1:] += goes_on
        goes_on = values > 0x7F
        digits[:, place] = values.astype(np.uint8) | (goes_on.view(np.uint8) << 7)
        values = values >> 7
    return np.compress(is_used.ravel(), digits.ravel()).tobytes(), np.cumsum(sizes, dtype=np.int64)


def _varint(number: int) -> bytes:
    return bytes([number]) if number < 0x80 else bytes([number & 0x7F | 0x80]) + _varint(number >> 7)


@functools.lru_cache(1 << 14)
def _head(field: int, size: int) -> bytes:
    """What comes before a field of `size` bytes."""
    return bytes([field << 3 | 2]) + _varint(size)


def _field(field: int, body: bytes) -> bytes:
    return _head(field, len(body)) + body


@functools.lru_cache(1 << 14)
def _entry_head(key: bytes, kind: int, size: int) -> bytes:
    """What comes before a list of `size` bytes in the map of features."""
    feature = _head(kind, size)
    entry = _field(1, key) + _head(2, len(feature) + size) + feature
    return _head(1, len(entry) + size) + entry


@functools.lru_cache(1 << 14)
def _packed_head(key: bytes, size: int) -> bytes:
    packed = _head(1, size) if size else b""
    return _entry_head(key, _INT64_LIST, len(packed) + size) + packed
