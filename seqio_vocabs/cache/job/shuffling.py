"""Shuffles the records of a hand-written Task's shard, through a temporary file."""

import os
import tempfile
from collections.abc import Iterable, Iterator

import numpy as np

from seqio_vocabs.cache.store.manifest import Shard
from seqio_vocabs.core import hashing, ragged, storage, tfrecord

# SeqIO's reader shuffles so many records at a time, so a shard that has no more stays in order.
_READERS_BUFFER = 1000
_BATCH_BYTES = 1 << 20
_HELD_BYTES = 256 << 20


def order_of(shard_name: str, count: int) -> np.ndarray:
    """For each place in a shuffled shard, its record's number in the source's order. This is a stored format."""
    return hashing.order(hashing.key_of(shard_name), count) if count > _READERS_BUFFER else np.arange(count)


def shuffled(shard_name: str, batches: Iterable[tuple[bytes, np.ndarray]]) -> Iterator[tuple[bytes, np.ndarray]]:
    """Takes and gives batches of framed records, each with the records' sizes."""
    with storage.in_temporary_folder(), tempfile.TemporaryFile(prefix="seqio_vocabs") as file:
        all_sizes = [np.zeros(0, np.int64)]
        for data, sizes in batches:
            file.write(data)
            all_sizes.append(sizes.astype(np.int64))
        file.flush()
        sizes = np.concatenate(all_sizes)
        starts, order = ragged.offsets(sizes), order_of(shard_name, len(sizes))
        batch_numbers = ragged.offsets(sizes[order])[:-1] // _BATCH_BYTES
        for numbers in np.split(order, np.flatnonzero(np.diff(batch_numbers)) + 1):
            places = zip(sizes[numbers].tolist(), starts[numbers].tolist(), strict=True)
            yield b"".join([os.pread(file.fileno(), size, start) for size, start in places]), sizes[numbers]


def in_source_order(folder: str, shard: Shard) -> Iterator[bytes]:
    """The records of a shard, as the source gave them. It ends early at a damaged one."""
    path = os.path.join(folder, shard.name)
    if not shard.is_shuffled:
        yield from _records(path)
        return
    # The shard is read once for each part that fits in memory. Most callers want only the first.
    order = order_of(shard.name, shard.examples).tolist()
    count = max(shard.examples * _HELD_BYTES // max(shard.bytes, 1), 1)
    for first in range(0, shard.examples, count):
        wanted = range(first, min(first + count, shard.examples))
        found = {number: record for number, record in zip(order, _records(path), strict=False) if number in wanted}
        if len(found) < len(wanted):
            return
        yield from (found[number] for number in wanted)


def _records(path: str) -> Iterator[bytes]:
    with storage.open_file(path) as stream:
        try:
            yield from tfrecord.read(stream)
        except EOFError:  # A damaged record is no more the right one than a missing one is.
            return
