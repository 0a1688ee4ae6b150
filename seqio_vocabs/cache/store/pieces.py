"""A host's share of a cache, in pieces that Python reads."""

import itertools
from collections.abc import Iterator

import numpy as np

from seqio_vocabs.cache.store import parsing
from seqio_vocabs.cache.store.cache import CachedSplit
from seqio_vocabs.cache.store.documents import CachedDocuments
from seqio_vocabs.cache.store.manifest import COMPLETED, PEAK_RECORDS, Shard
from seqio_vocabs.core import hashing, storage
from seqio_vocabs.core.ragged import Block
from seqio_vocabs.sources import turns
from seqio_vocabs.sources.pieces import BLOCKS_PER_BATCH
from seqio_vocabs.sources.turns import Turn

_BLOCK_BYTES = 256 << 10
_SMALLEST_BYTES = 16 << 10
_PIECES_PER_HOST = 64
_SECTIONS = 16


class ShardPieces:
    """Without an index a shard can only be read from its start, and is one piece."""

    blocks_per_batch = BLOCKS_PER_BATCH

    def __init__(self, cache: CachedSplit, host_shards: list[tuple[Shard, Turn]]) -> None:
        self._cache, self._host_shards, self.count, self.columns = cache, host_shards, len(host_shards), cache.columns()

    def blocks(self, piece: int) -> Iterator[Block]:
        cache, (shard, turn), done = self._cache, self._host_shards[piece], 0
        with storage.open_file(path := cache.path(shard.name)) as stream:
            if cache.manifest and storage.read_bytes(cache.path(COMPLETED)) != cache.manifest.stamp():
                raise cache.replaced()
            try:
                for data, splits in parsing.read_frames(stream, _BLOCK_BYTES * min(turn.readers, 16)):
                    host_records = turn._replace(offset=turn.offset + done).among(len(splits) - 1)
                    done += len(splits) - 1
                    if len(host_records):
                        yield parsing.parse(data, splits[host_records], splits[host_records + 1], self.columns)
            except parsing.DamagedRecordError as error:
                raise cache.error(f"{path} is damaged: {error}") from None


class IndexedPieces:
    """Runs of documents from all over the cache. A host reads only its own, unless the cache is small.

    Attributes:
        is_spread: Whether each piece is several runs, one from each of as many equal sections of the cache. A cache
            keeps its source's order, which may be sorted, and every piece is then a fair sample all the same.
    """

    blocks_per_batch = BLOCKS_PER_BATCH

    def __init__(self, documents: CachedDocuments, shards: list[Shard], host: int, hosts: int, shuffles: bool) -> None:
        self._documents, self.columns = documents, documents.columns
        self.is_spread = shuffles and documents.count > PEAK_RECORDS
        total = sum(shard.bytes for shard in shards)
        is_small = total <= turns.small_bytes(documents.cache.folder, hosts)
        self._turn = Turn(host, hosts) if is_small else turns.ALL
        # In a bucket each piece costs a request.
        is_remote = storage.is_remote(documents.cache.folder)
        largest = _BLOCK_BYTES * (2 if is_remote else 1)
        size = largest if is_small else min(max(total // (hosts * _PIECES_PER_HOST), _SMALLEST_BYTES), largest)
        sections = 1
        if self.is_spread and is_remote:
            # The runs stay long, and a piece is as much as a batch was.
            sections, self.blocks_per_batch = BLOCKS_PER_BATCH, 1
            size = min(size, -(-total // sections))
        elif self.is_spread:
            sections = _SECTIONS
            size = -(-min(size, total) // sections)
        offsets, bounds = documents.arrays["offset"], [np.array([documents.count])]
        for first, end in itertools.pairwise(documents.firsts.tolist()):
            if first < end:
                bounds.append(first + offsets[first:end].searchsorted(np.arange(0, offsets[end - 1] + 1, size)))
        self._bounds = np.unique(np.concatenate(bounds))
        host_pieces = (turns.ALL if is_small else Turn(host, hosts)).among(len(self._bounds) - 1)
        self.count = -(-len(host_pieces) // sections)
        # [sections, pieces]: each piece's runs. Where a section has too few, -1 stands in.
        self._runs = np.full((sections, self.count), -1)
        for number, section in enumerate(np.array_split(host_pieces, sections)):
            order = hashing.order(hashing.key_of(number), self.count) if self.is_spread else np.arange(self.count)
            self._runs[number, order[: len(section)]] = section

    def blocks(self, piece: int) -> Iterator[Block]:
        runs = (self._bounds[run : run + 2].tolist() for run in self._runs[:, piece] if run >= 0)
        host_records = [first + self._turn._replace(offset=first).among(end - first) for first, end in runs]
        if any(map(len, host_records)):
            yield self._documents.read(np.concatenate(host_records))
