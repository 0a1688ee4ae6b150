"""The bytes of the blocks that a shuffle by blocks is reading."""

import collections
import os
import threading
from collections.abc import Callable, Hashable, Mapping, Sequence

# Some bytes of a shard: its number, their start and their end.
ShardRange = Sequence[int]

_FEWEST_BLOCKS = 16


class HeldBlocks:
    def __init__(self) -> None:
        self._locks: dict[int, threading.Lock] = {}
        self._blocks: collections.OrderedDict[Hashable, list[tuple[int, int, int, bytes]]] = collections.OrderedDict()
        self._by_shard: dict[int, list[tuple[int, int, bytes]]] = {}
        self._capacity = _FEWEST_BLOCKS

    def __bool__(self) -> bool:
        return bool(self._by_shard)

    def hold(
        self,
        blocks: Mapping[Hashable, Callable[[], list[ShardRange]]],
        open_blocks: int,
        read: Callable[[Sequence[ShardRange]], list[bytes]],
    ) -> None:
        """Fetches those of the blocks that aren't held yet. Each is a function that lists its runs."""
        # A thread that held the lock doesn't exist in a forked child, so each process has its own.
        with self._locks.setdefault(os.getpid(), threading.Lock()):
            wanted = {name: list_runs() for name, list_runs in blocks.items() if name not in self._blocks}
            fetched = iter(read([run for runs in wanted.values() for run in runs]))
            for name in blocks:
                if name in wanted:
                    self._blocks[name] = [(shard, start, end, next(fetched)) for shard, start, end in wanted[name]]
                self._blocks.move_to_end(name)
            # Threads that read ahead may be at the next blocks while others still need the last.
            self._capacity = max(self._capacity, 2 * open_blocks, 2 * len(blocks))
            while len(self._blocks) > self._capacity:
                self._blocks.popitem(last=False)
            if wanted:
                by_shard = collections.defaultdict(list)
                for shard, start, end, data in (run for runs in self._blocks.values() for run in runs):
                    by_shard[shard].append((start, end, data))
                self._by_shard = by_shard

    def find(self, shard: int, start: int, end: int) -> memoryview | None:
        for low, high, data in self._by_shard.get(shard, ()):
            if low <= start and end <= high:
                return memoryview(data)[start - low : end - low]
        return None
