"""A cached split's documents by their numbers, through its index."""

import dataclasses
import functools
import os
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from seqio_vocabs.cache.store import index, parsing, scratch
from seqio_vocabs.cache.store.cache import CachedSplit, read_stamp
from seqio_vocabs.cache.store.held import HeldBlocks, ShardRange
from seqio_vocabs.cache.store.index import LONG_BYTES, SIZE, STRETCH_BYTES, TARGETS_AT, Index, SplitIndex
from seqio_vocabs.cache.store.manifest import Manifest
from seqio_vocabs.cache.store.parsing import checksum, is_intact
from seqio_vocabs.core import ragged, storage
from seqio_vocabs.core.compiling import compiled
from seqio_vocabs.core.errors import CacheError
from seqio_vocabs.core.identity.comparing import digest
from seqio_vocabs.core.once import lazy
from seqio_vocabs.core.ragged import Block, Column

# Ranges that lie closer than this are fetched in one request, when they are read by blocks.
_GAP_BYTES = 64 << 10
# Each range's shard, start and end.
_Ranges = tuple[np.ndarray, np.ndarray, np.ndarray]


def current_index(cache: CachedSplit) -> Index | None:
    """The cache's index, or None if it has none for this split, or one that was made for other shards."""
    found = Index.read(cache.folder)
    if found is None or cache.split not in found.splits:
        return None
    return found if found.stamp == read_stamp(cache.folder) else None


def open_documents(cache: CachedSplit) -> "CachedDocuments | None":
    """Opens a split's documents, or returns None if the cache has no index."""
    return CachedDocuments(cache, found) if (found := current_index(cache)) else None


class CachedDocuments:
    """A cached split's documents. Its pickle holds only the cache's location and a digest."""

    # Where the index files lie, if not in the cache.
    _index_folder: str | None = None

    def __init__(self, cache: CachedSplit, found: Index, index_folder: str | None = None) -> None:
        self._index_folder = index_folder
        self.cache = dataclasses.replace(cache, manifest=None)
        self._stamp, self.digest = found.stamp, _digest_of(found, cache.split)
        self.columns = cache.columns()
        vars(self)["_index"] = found.splits[cache.split]
        self.count = sum(shard.examples for shard in self._index.shards)

    def __getstate__(self) -> dict[str, Any]:
        return {name: vars(self)[name] for name in ("cache", "_stamp", "digest", "columns", "count")}

    @lazy
    def _index(self) -> SplitIndex:
        found = Index.read(self.cache.folder)
        if found is None or self.cache.split not in found.splits or _digest_of(found, self.cache.split) != self.digest:
            raise self.cache.replaced()
        return found.splits[self.cache.split]

    @lazy
    def arrays(self) -> scratch.Arrays:
        """The index's columns over all the shards; each record's "offset" in its shard; and the "stretches"."""
        shelf = scratch.Shelf(self.digest, self.count)
        return shelf.keep(["index", index.FORMAT_VERSION], self._join_files)

    def _index_files(self) -> Iterator[tuple[dict[str, np.ndarray], np.ndarray]]:
        return index.read_files(self._index_folder or self.cache.folder, self._index, self.cache.index_hint)

    def _join_files(self) -> Iterator[scratch.Arrays]:
        yield {"first_stretch": np.zeros(1, np.int64)}
        stretch_count = 0
        for first, (columns, stretches) in zip(self.firsts, self._index_files(), strict=False):
            long = np.flatnonzero(columns[SIZE] > LONG_BYTES)
            yield columns | {
                "offset": ragged.offsets(columns[SIZE])[:-1],
                "stretches": stretches,
                "long": first + long,
                "first_stretch": stretch_count + index.count_stretches(columns[SIZE][long]).cumsum(),
            }
            stretch_count += len(stretches)

    @property
    def total_bytes(self) -> int:
        return sum(shard.bytes for shard in self._index.shards)

    @lazy
    def firsts(self) -> np.ndarray:
        """The number of each shard's first document."""
        return ragged.offsets(np.array([shard.examples for shard in self._index.shards], np.int64))

    @lazy
    def _files(self) -> list[storage.FileInfo]:
        """Reads are tied to these versions, which were seen while the cache was still the one that was opened."""
        files = storage.stat_all([self.cache.path(shard.name) for shard in self._index.shards])
        self._check_stamp()
        for file, shard in zip(files, self._index.shards, strict=True):
            if file is None or file.size != shard.bytes:
                raise self.cache.error(f"{self.cache.path(shard.name)} is {'short or altered' if file else 'missing'}")
            if self._stamp:
                storage.remember(file, functools.partial(_checksum_of, self.cache, self._stamp, file))
            else:  # SeqIO's own job writes no manifest, and an empty stamp.
                storage.take_checksums(file)
        return files  # type: ignore[return-value]

    def _check_stamp(self) -> None:
        try:
            if read_stamp(self.cache.folder) != self._stamp:
                raise self.cache.replaced()
        except FileNotFoundError:
            raise self.cache.replaced() from None

    def lengths(self, feature: str) -> np.ndarray:
        return self.arrays[index.length_column(feature)]

    def read(self, numbers: np.ndarray, columns: Mapping[str, Column] | None = None) -> Block:
        sizes = self.arrays[SIZE][numbers].astype(np.int64)
        data, starts = self._fetch(numbers, np.zeros_like(sizes), sizes)
        try:
            return parsing.parse(data, starts, starts + sizes, self.columns if columns is None else columns)
        except parsing.DamagedRecordError as error:
            raise self._damaged(numbers[error.index]) from None

    def read_targets(self, numbers: np.ndarray, starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
        """`targets[start : start + length]` of each document, joined. Of a long one, little more than that is read."""
        arrays = self.arrays
        sizes = arrays[SIZE][numbers].astype(np.int64)
        first_stretches = np.where(
            sizes > LONG_BYTES, arrays["first_stretch"][arrays["long"].searchsorted(numbers)], -1
        )
        is_last = starts + lengths == self.lengths("targets")[numbers]
        low, high = _byte_ranges(arrays["stretches"], first_stretches, sizes, starts, starts + lengths, is_last)
        data, at = self._fetch(numbers, low, high)
        targets_at = arrays[TARGETS_AT][numbers].astype(np.int64)
        ids, damaged = _decode(data, at, low, high, arrays["stretches"], first_stretches, targets_at, starts, lengths)
        if damaged >= 0:
            raise self._damaged(numbers[damaged])
        return ids

    def read_bytes(self, numbers: np.ndarray, low: np.ndarray, high: np.ndarray) -> list[bytes]:
        """The bytes from `low` to `high` of each record, checked. The records are long ones, which have stretches."""
        arrays, firsts = self.arrays, low // STRETCH_BYTES
        starts = firsts * STRETCH_BYTES
        ends = np.minimum(-(-high // STRETCH_BYTES) * STRETCH_BYTES, arrays[SIZE][numbers])
        data, at = self._fetch(numbers, starts, ends)
        first_stretches = arrays["first_stretch"][arrays["long"].searchsorted(numbers)] + firsts
        for number, start, size, table in zip(numbers, at, ends - starts, first_stretches, strict=True):
            if not _has_checksums(data[start : start + size], arrays["stretches"], table):
                raise self._damaged(number)
        return [data[start:end].tobytes() for start, end in zip(at + low - starts, at + high - starts, strict=True)]

    def _damaged(self, number: int) -> CacheError:
        shard = self.firsts.searchsorted(number, "right") - 1
        return self.cache.error(f"{self._files[shard].path} is damaged, in record {number - self.firsts[shard] + 1:,}")

    def _ranges(self, numbers: np.ndarray, low: np.ndarray, high: np.ndarray) -> _Ranges:
        offsets = self.arrays["offset"][numbers]
        return self.firsts.searchsorted(numbers, "right") - 1, offsets + low, offsets + high

    def _fetch(self, numbers: np.ndarray, low: np.ndarray, high: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The bytes from `low` to `high` of each record, and where they lie in the result."""
        runs, run_of, starts = _joined(*self._ranges(numbers, low, high), gap=0)
        parts = [self._held.find(*run) for run in runs] if self._held else [None] * len(runs)
        fetched = iter(self._read_runs([run for run, part in zip(runs, parts, strict=True) if part is None]))
        data = b"".join([next(fetched) if part is None else part for part in parts])
        places = ragged.offsets(np.array([end - start for _, start, end in runs], np.int64))
        return np.frombuffer(data, np.uint8), places[run_of] + starts

    def _read_runs(self, runs: Sequence[ShardRange]) -> list[bytes]:
        files = self._files
        try:
            return storage.read_ranges([(files[shard], start, end) for shard, start, end in runs])
        except storage.ChangedError as error:
            self._check_stamp()
            raise self.cache.error(
                f"{error.filename} is {'altered' if storage.is_file(error.filename) else 'missing'}"
            ) from None

    @lazy
    def _held(self) -> HeldBlocks:
        return HeldBlocks()

    def hold(self, blocks: Mapping[Hashable, Callable[[], np.ndarray]], open_blocks: int) -> None:
        """Fetches whole blocks in few requests, for the reads that follow. Each is a function that lists documents."""

        def runs_of(list_documents: Callable[[], np.ndarray]) -> list[Any]:
            sizes = self.arrays[SIZE][numbers := list_documents()].astype(np.int64)
            return _joined(*self._ranges(numbers, np.zeros_like(sizes), sizes), gap=_GAP_BYTES)[0]

        self._held.hold(
            {name: functools.partial(runs_of, task_blocks) for name, task_blocks in blocks.items()},
            open_blocks,
            self._read_runs,
        )


def _checksum_of(cache: CachedSplit, stamp: str, shard: storage.FileInfo) -> storage.Checksums:
    """The shard's checksum in the manifest, if the cache is still the one that was opened."""
    manifest = _manifest_at(cache.folder, stamp)
    shards = manifest.splits[cache.split].shards if manifest and manifest.stamp().decode() == stamp else ()
    return [((0, x.bytes), x.sha256) for x in shards if x.name == os.path.basename(shard.path)]


@functools.lru_cache(1)
def _manifest_at(folder: str, stamp: str) -> Manifest | None:
    """A remount changes the versions of all the shards at once, and a large cache's manifest is slow to read."""
    return Manifest.read(folder)


def _digest_of(found: Index, split: str) -> str:
    # This equals `dataclasses.asdict`, which takes seconds to copy a large cache's shards.
    split_index = found.splits[split]
    return digest([found.stamp, vars(split_index) | {"shards": list(map(vars, split_index.shards))}])


def _joined(shards: np.ndarray, starts: np.ndarray, ends: np.ndarray, gap: int) -> tuple[list, np.ndarray, np.ndarray]:
    """Joins ranges that touch into runs of (shard, start, end). Also gives each range's run, and its start in that."""
    if not len(shards):
        return [], shards, shards
    low, high = (shards << 44) + starts, (shards << 44) + ends
    order = np.argsort(low, kind="stable")
    reach = np.maximum.accumulate(high[order])
    is_first = np.concatenate([[True], low[order][1:] > reach[:-1] + gap])
    firsts, run_of = order[is_first], np.empty_like(order)
    run_of[order] = np.cumsum(is_first) - 1
    run_ends = reach[np.append(is_first[1:], True)] - (shards[firsts] << 44)
    return np.stack([shards[firsts], starts[firsts], run_ends], 1).tolist(), run_of, starts - starts[firsts][run_of]


@compiled
def _byte_ranges(
    stretches: np.ndarray,
    first_stretches: np.ndarray,
    sizes: np.ndarray,
    starts: np.ndarray,
    ends: np.ndarray,
    is_last: np.ndarray,
) -> tuple[np.ndarray, np.ndarray]:
    """The bytes of each record that hold its targets from `start` to `end`. The first and last piece take the rest."""
    low, high = np.zeros(len(sizes), np.int64), sizes.copy()
    for piece in range(len(sizes)):
        if first_stretches[piece] >= 0:
            ended = stretches[
                first_stretches[piece] : first_stretches[piece] + (sizes[piece] + STRETCH_BYTES - 1) // STRETCH_BYTES, 1
            ]
            low[piece] = max(np.searchsorted(ended, starts[piece]) - 1, 0) * STRETCH_BYTES
            if not is_last[piece]:
                high[piece] = min(np.searchsorted(ended, ends[piece]) * STRETCH_BYTES, sizes[piece])
    return low, high


@compiled
def _has_checksums(data: np.ndarray, stretches: np.ndarray, first: int) -> bool:
    """Whether `data` is the stretches from `first` on."""
    for stretch in range((len(data) + STRETCH_BYTES - 1) // STRETCH_BYTES):
        if checksum(data[stretch * STRETCH_BYTES : (stretch + 1) * STRETCH_BYTES]) != stretches[first + stretch, 0]:
            return False
    return True


@compiled
def _decode(
    data: np.ndarray,
    at: np.ndarray,
    low: np.ndarray,
    high: np.ndarray,
    stretches: np.ndarray,
    first_stretches: np.ndarray,
    targets_at: np.ndarray,
    starts: np.ndarray,
    lengths: np.ndarray,
) -> tuple[np.ndarray, int]:
    """The ids, and the first piece that is damaged, or -1. Each id is a varint, whose last byte is below 0x80."""
    ids, done = np.empty(lengths.sum(), np.int32), np.uint64(0)
    for piece in range(len(at)):
        piece_bytes, skipped = data[at[piece] : at[piece] + high[piece] - low[piece]], starts[piece]
        if first_stretches[piece] < 0:
            if not is_intact(piece_bytes):
                return ids, piece
        else:
            first = first_stretches[piece] + low[piece] // STRETCH_BYTES
            skipped -= np.int64(stretches[first, 1])
            if not _has_checksums(piece_bytes, stretches, first):
                return ids, piece
        place = max(targets_at[piece] - low[piece], 0)
        while skipped > 0 and place < len(piece_bytes):
            skipped, place = skipped - (piece_bytes[place] < 0x80), place + 1
        value, shift, end = np.uint32(0), np.uint32(0), done + np.uint64(lengths[piece])
        for byte in piece_bytes[place:]:
            if done == end:
                break
            value |= np.uint32(byte & 0x7F) << (shift & np.uint32(31))
            ids[done] = value
            goes_on = np.uint32(byte >> 7)
            done += np.uint64(1) - np.uint64(goes_on)
            value, shift = np.uint32(value * goes_on), np.uint32((shift + np.uint32(7)) * goes_on)
        if done != end:
            return ids, piece
    return ids, -1
