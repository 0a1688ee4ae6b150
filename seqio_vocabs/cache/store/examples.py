"""Serializes a batch as `tf.train.Example`s, equal to those of `seqio.dict_to_tfexample`.

Building messages costs more for each id than a fast tokenizer does, and holds the GIL. So NumPy encodes a whole
batch's ids at once, and only the framing is written for each example.
"""

import functools
import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np

from seqio_vocabs.core import ragged
from seqio_vocabs.core.compiling import in_place
from seqio_vocabs.core.ragged import Block, Flat

# The field numbers in tf.train.Feature.
BYTES_LIST, FLOAT_LIST, INT64_LIST = 1, 2, 3


def lengths_key(name: str, axis: int) -> str:
    """Where SeqIO stores the lengths of a ragged feature's inner lists."""
    return f"_rl:{axis}:{name}"


def describe_features(block: Block) -> dict[str, dict[str, Any]]:
    """The "features" of SeqIO's info file."""
    return {name: {"shape": [None] * rank, "dtype": dtype} for name, (dtype, rank) in ragged.columns_of(block).items()}


def serialize(block: Block) -> list[bytes]:
    columns = [
        {"O": _strings, "f": _floats}.get(values.dtype.kind, _integers)(key.encode(), values, splits)
        for name in sorted(block)
        for key, values, splits in _lists(name, block[name])
    ]
    return [_field(1, b"".join(entries)) for entries in zip(*columns, strict=True)]


def _lists(name: str, feature: Flat) -> Iterator[tuple[str, np.ndarray, np.ndarray]]:
    """Each list that stores `feature`: its key, the values of all examples, and where each example's begin."""
    values, *lengths = feature
    splits = ragged.offsets(lengths[0]) if lengths else np.arange(len(values) + 1)
    for axis, inner in enumerate(lengths[1:]):
        yield lengths_key(name, axis), inner, splits
        splits = ragged.offsets(inner)[splits]
    yield name, values, splits


def _strings(key: bytes, values: np.ndarray, splits: np.ndarray) -> list[bytes]:
    fields = [_field(1, value) for value in values]
    lists = (b"".join(fields[start:end]) for start, end in itertools.pairwise(splits.tolist()))
    return [_entry_head(key, BYTES_LIST, len(body)) + body for body in lists]


def _integers(key: bytes, values: np.ndarray, splits: np.ndarray) -> list[bytes]:
    # A negative number takes all of its 64 bits.
    width = 10 if values.min(initial=0) < 0 else len(_varint(int(values.max(initial=0))))
    data, offsets = np.empty(width * len(values) + 4, np.uint8), np.empty(len(splits), np.int64)
    if width <= 3:
        word_at = np.ndarray(len(data) - 3, "<u4", data, strides=(1,))  # The four bytes from each place on.
        _write_short_varints(values.astype(np.uint32), splits.astype(np.int64), word_at, offsets)
    else:
        _write_varints(values.astype(np.int64), splits.astype(np.int64), data, offsets)
    return _packed(key, INT64_LIST, data, offsets)


def _floats(key: bytes, values: np.ndarray, splits: np.ndarray) -> list[bytes]:
    return _packed(key, FLOAT_LIST, values.astype("<f4").view(np.uint8), 4 * splits)


def _packed(key: bytes, kind: int, data: np.ndarray, offsets: np.ndarray) -> list[bytes]:
    view = data.data  # Slicing this copies nothing.
    return [
        _packed_head(key, kind, end - start) + view[start:end] for start, end in itertools.pairwise(offsets.tolist())
    ]


@in_place
def _write_varints(values: np.ndarray, splits: np.ndarray, data: np.ndarray, offsets: np.ndarray) -> None:
    """Protobuf's varints, seven bits to a byte, and the offset in `data` of each of `splits`."""
    size = offsets[0] = 0
    for row in range(len(splits) - 1):
        for number in values[splits[row] : splits[row + 1]]:
            value = np.uint64(number)
            while value >= np.uint64(0x80):
                data[size] = value | np.uint64(0x80)
                value, size = value >> np.uint64(7), size + 1
            data[size], size = value, size + 1
        offsets[row + 1] = size


@in_place
def _write_short_varints(values: np.ndarray, splits: np.ndarray, word_at: np.ndarray, offsets: np.ndarray) -> None:
    """The same for values of up to three bytes, as all ids are, and four times as fast. It overwrites `values`.

    Short and long ids come in no order, so neither loop has a branch.
    """
    for at in range(len(values)):
        value = values[at]
        has_two, has_three = np.uint32(value >= 1 << 7), np.uint32(value >= 1 << 14)
        spread = value & 0x7F | (value >> 7 & 0x7F) << 8 | value >> 14 << 16
        # The varint's bytes, and in the fourth its length.
        values[at] = spread | has_two << 7 | has_three << 15 | (1 + has_two + has_three) << 24
    size = offsets[0] = np.uint64(0)  # An index without a sign needs no check for counting from the end.
    for row in range(len(splits) - 1):
        for word in values[splits[row] : splits[row + 1]]:
            word_at[size] = word
            size += np.uint64(word >> 24)
        offsets[row + 1] = size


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
def _packed_head(key: bytes, kind: int, size: int) -> bytes:
    packed = _head(1, size) if size else b""
    return _entry_head(key, kind, len(packed) + size) + packed
