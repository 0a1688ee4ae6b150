"""Reads some of a long document's loss weights without the rest of its record."""

import numpy as np

from seqio_vocabs.cache.store.documents import CachedDocuments
from seqio_vocabs.cache.store.index import SIZE
from seqio_vocabs.core import ragged
from seqio_vocabs.objectives.base import LOSS_MASK

# A record below this size is read whole, since finding the mask in it would take longer.
_LARGE_BYTES = 32 << 10
_FRAME_HEAD_BYTES, _FRAME_TAIL_BYTES = 12, 4
# Enough for all that comes before the mask's values in its entry.
_ENTRY_HEAD_BYTES = 48


def read(documents: CachedDocuments, numbers: np.ndarray, starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """`loss_mask[start : start + length]` of each document, joined."""
    column = documents.columns[LOSS_MASK]
    width, counts = 4 if column.dtype == "float32" else 1, documents.lengths(LOSS_MASK)[numbers].astype(np.int64)
    places = np.zeros((2, len(numbers)), np.int64)
    is_large = documents.arrays[SIZE][numbers] > _LARGE_BYTES
    places[:, is_large] = _find_values(documents, numbers[is_large])
    # Whole numbers take one byte each only while they are below 128.
    is_direct = is_large & (places[1] - places[0] == width * counts)
    values, owners = np.empty(int(lengths.sum()), column.dtype), np.repeat(is_direct, lengths)
    if is_direct.any():
        low = (places[0] + width * starts)[is_direct]
        data = np.frombuffer(
            b"".join(documents.read_bytes(numbers[is_direct], low, low + width * lengths[is_direct])), np.uint8
        )
        values[owners] = data.view("<f4") if width == 4 else data
    if not is_direct.all():
        whole, mask_lengths = documents.read(numbers[~is_direct], {LOSS_MASK: column})[LOSS_MASK]
        values[~owners] = ragged.slices(
            whole, ragged.offsets(mask_lengths)[:-1] + starts[~is_direct], lengths[~is_direct]
        )
    return values


def _find_values(documents: CachedDocuments, numbers: np.ndarray) -> np.ndarray:
    """[2, records]: where the mask's values begin and end. It steps from each feature's head to the next one's."""
    found = np.zeros((2, len(numbers)), np.int64)
    ends = documents.arrays[SIZE][numbers].astype(np.int64) - _FRAME_TAIL_BYTES
    at, pending, is_first = np.full(len(numbers), _FRAME_HEAD_BYTES), np.arange(len(numbers)), True
    while len(pending):
        heads = documents.read_bytes(numbers[pending], at[pending], np.minimum(at + _ENTRY_HEAD_BYTES, ends)[pending])
        for record, head in zip(pending.tolist(), heads, strict=True):
            # One field around all the features comes first.
            entry, end = _field(head, _field(head, 0)[0] if is_first else 0)
            key, key_end = _field(head, entry)
            if head[key:key_end] == LOSS_MASK.encode():
                feature, _ = _field(head, key_end)
                found[:, record] = at[record] + np.array(_field(head, _field(head, feature)[0]))
            at[record] += end
        pending, is_first = pending[(found[1, pending] == 0) & (at[pending] < ends[pending])], False
    return found


def _field(data: bytes, at: int) -> tuple[int, int]:
    """Where the body of the protobuf field at `at` begins and ends."""
    size = 0
    for count, byte in enumerate(data[at + 1 : at + 6]):
        size |= (byte & 0x7F) << 7 * count
        if byte < 0x80:
            return at + count + 2, at + count + 2 + size
    return len(data), len(data)
