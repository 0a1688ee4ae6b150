"""Reads a cache's records into a block without TensorFlow, and checks their checksums."""

from collections.abc import Iterator, Mapping
from typing import IO, Any

import numpy as np

from seqio_vocabs.cache.store.examples import BYTES_LIST, lengths_key
from seqio_vocabs.core import ragged
from seqio_vocabs.core.compiling import compiled, inlined
from seqio_vocabs.core.ragged import Block, Column
from seqio_vocabs.core.tfrecord import FRAME_BYTES

_HEAD_BYTES = 12


class DamagedRecordError(ValueError):
    def __init__(self, index: int) -> None:
        super().__init__("a record's checksum is wrong")
        self.index = index


def _crc_tables() -> np.ndarray:
    """The tables of CRC-32C, for a byte at each of eight places."""
    tables = np.zeros((8, 256), np.int64)
    tables[0] = np.arange(256)
    for _ in range(8):
        tables[0] = tables[0] >> 1 ^ (tables[0] & 1) * 0x82F63B78
    for place in range(1, 8):
        tables[place] = tables[place - 1] >> 8 ^ tables[0][tables[place - 1] & 0xFF]
    return tables.astype(np.uint32)


_CRC = _crc_tables()


@inlined
def _word(data: np.ndarray, at: int) -> np.int64:
    return (
        np.int64(data[at]) | np.int64(data[at + 1]) << 8 | np.int64(data[at + 2]) << 16 | np.int64(data[at + 3]) << 24
    )


@compiled
def checksum(data: np.ndarray) -> np.int64:
    """CRC-32C, masked as TFRecord does it."""
    crc = np.int64(0xFFFFFFFF)
    for step in range(len(data) // 8):
        at = 8 * step
        crc ^= _word(data, at)
        low = _CRC[7, crc & 0xFF] ^ _CRC[6, crc >> 8 & 0xFF] ^ _CRC[5, crc >> 16 & 0xFF] ^ _CRC[4, crc >> 24 & 0xFF]
        crc = np.int64(
            low ^ _CRC[3, data[at + 4]] ^ _CRC[2, data[at + 5]] ^ _CRC[1, data[at + 6]] ^ _CRC[0, data[at + 7]]
        )
    for at in range(len(data) // 8 * 8, len(data)):
        crc = crc >> 8 ^ np.int64(_CRC[0, (crc ^ data[at]) & 0xFF])
    crc ^= 0xFFFFFFFF
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF


@compiled
def is_intact(record: np.ndarray) -> bool:
    """Whether a framed record has both its checksums."""
    if len(record) < FRAME_BYTES or checksum(record[:8]) != _word(record, 8):
        return False
    return checksum(record[_HEAD_BYTES:-4]) == _word(record, len(record) - 4)


@compiled
def _frame_splits(data: np.ndarray) -> tuple[np.ndarray, int]:
    """Where whole records begin and the last one ends; and the bytes that the next needs, or -1 if it is damaged."""
    splits, count, at = np.zeros(len(data) // FRAME_BYTES + 1, np.int64), 0, 0
    while at + _HEAD_BYTES <= len(data):
        if checksum(data[at : at + 8]) != _word(data, at + 8) or _word(data, at + 4):
            return splits[: count + 1], -1
        size = FRAME_BYTES + _word(data, at)
        if at + size > len(data):
            return splits[: count + 1], size
        at, count = at + size, count + 1
        splits[count] = at
    return splits[: count + 1], 0


def read_frames(stream: IO[bytes], size: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """About `size` bytes of whole records at a time, and where each begins and the last one ends."""
    left, wanted = b"", 0
    while more := stream.read(max(size, wanted - len(left))):
        data = np.frombuffer(left + more, np.uint8)
        splits, wanted = _frame_splits(data)
        if wanted < 0:
            raise DamagedRecordError(len(splits) - 1)
        left = data[splits[-1] :].tobytes()
        if len(splits) > 1:
            yield data[: splits[-1]], splits
    if left:
        raise DamagedRecordError(0)


@inlined
def _field(data: np.ndarray, at: int, end: int) -> tuple[Any, Any, Any]:
    """A protobuf field that has a length: its number, or 0 if it is no such field, and its body's start and end."""
    if at + 2 > end or data[at] & 0x87 != 2:
        return 0, end, end
    size, shift, place = np.int64(0), 0, at + 1
    while place < end and shift < 35:
        size |= np.int64(data[place] & 0x7F) << shift
        shift, place = shift + 7, place + 1
        if data[place - 1] < 0x80:
            break
    return (np.int64(data[at] >> 3), place, place + size) if place + size <= end else (0, end, end)


@compiled
def _locate(
    data: np.ndarray, starts: np.ndarray, ends: np.ndarray, keys: np.ndarray, key_splits: np.ndarray, checks: bool
) -> tuple:
    """[keys, 2, records]: where each list's values begin and end. Also gives the first damaged record, or -1."""
    spans = np.zeros((len(key_splits) - 1, 2, len(starts)), np.int64)
    for record in range(len(starts)):
        start, end = starts[record] + _HEAD_BYTES, ends[record] - 4
        if start > end or end + 4 > len(data) or _word(data, start - _HEAD_BYTES) != end - start:
            return spans, record
        if checksum(data[start - _HEAD_BYTES : start - 4]) != _word(data, start - 4):
            return spans, record
        if checks and checksum(data[start:end]) != _word(data, end):
            return spans, record
        _, at, end = _field(data, start, end)
        while at < end:
            number, entry, at = _field(data, at, end)
            _, key, key_end = _field(data, entry, at)
            _, feature, feature_end = _field(data, key_end, at)
            kind, low, high = _field(data, feature, feature_end)
            if kind != BYTES_LIST and low < high:
                number, low, last = _field(data, low, high)
                number = number if last == high else 0  # Numbers are one packed field.
            if not number:
                return spans, record
            for index in range(len(spans)):
                is_it = key_splits[index + 1] - key_splits[index] == key_end - key
                for place in range(key_end - key if is_it else 0):
                    is_it &= keys[key_splits[index] + place] == data[key + place]
                if is_it:
                    spans[index, 0, record], spans[index, 1, record] = low, high
    return spans, -1


@compiled
def varints(data: np.ndarray, starts: np.ndarray, ends: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Decodes each span into `values`, which is as long as the bytes are. Returns how many values each span holds."""
    counts, done = np.zeros(len(starts), np.int64), np.uint64(0)
    for span in range(len(starts)):
        value, shift, first = np.uint64(0), np.uint64(0), done
        # Without a branch, since the lengths of ids follow no pattern that a processor could guess.
        for byte in data[starts[span] : ends[span]]:
            value |= np.uint64(byte & 0x7F) << (shift & np.uint64(63))
            values[done] = value
            goes_on = np.uint64(byte >> 7)
            done += np.uint64(1) - goes_on
            value, shift = value * goes_on, (shift + np.uint64(7)) * goes_on
        counts[span] = done - first
    return counts


@compiled
def _items(data: np.ndarray, starts: np.ndarray, ends: np.ndarray) -> tuple:
    """Where the strings in each span begin and end, and how many it holds."""
    counts, bounds = np.zeros(len(starts), np.int64), []
    for span in range(len(starts)):
        at = starts[span]
        while at < ends[span]:
            _, low, at = _field(data, at, ends[span])
            bounds.append((low, at))
            counts[span] += 1
    return bounds, counts


def integers(data: np.ndarray, starts: np.ndarray, ends: np.ndarray, dtype: str) -> tuple[np.ndarray, np.ndarray]:
    values = np.empty(int((ends - starts).sum()), np.int32 if dtype == "int32" else np.int64)
    counts = varints(data, starts, ends, values)
    return values[: counts.sum()].astype(dtype, copy=False), counts


def _values(data: np.ndarray, starts: np.ndarray, ends: np.ndarray, dtype: str) -> tuple[np.ndarray, np.ndarray]:
    if dtype == "float32":
        return ragged.slices(data, starts, ends - starts).view("<f4"), (ends - starts) // 4
    if dtype != "string":
        return integers(data, starts, ends, dtype)
    bounds, counts = _items(data, starts, ends)
    return np.array([data[low:high].tobytes() for low, high in bounds], object), counts


def locate(
    data: np.ndarray, starts: np.ndarray, ends: np.ndarray, keys: list[str], checks: bool = True
) -> dict[str, np.ndarray]:
    """By key, where its values begin and end in each of the framed records that lie between `starts` and `ends`."""
    encoded = [key.encode() for key in keys]
    key_splits = ragged.offsets(np.array(list(map(len, encoded)), np.int64))
    spans, damaged = _locate(data, starts, ends, np.frombuffer(b"".join(encoded), np.uint8), key_splits, checks)
    if damaged >= 0:
        raise DamagedRecordError(damaged)
    return dict(zip(keys, spans, strict=True))


def parse(data: np.ndarray, starts: np.ndarray, ends: np.ndarray, columns: Mapping[str, Column]) -> Block:
    inner = {name: [lengths_key(name, axis) for axis in range(rank - 1)] for name, (_, rank) in columns.items()}
    spans, block = locate(data, starts, ends, [*columns, *(key for keys in inner.values() for key in keys)]), {}
    for name, (dtype, rank) in columns.items():
        values, counts = _values(data, spans[name][0], spans[name][1], dtype)
        axes = [integers(data, spans[key][0], spans[key][1], "int64") for key in inner[name]]
        block[name] = [values, axes[0][1] if axes else counts, *(lengths for lengths, _ in axes)][: rank + 1]
    return block
