"""Deals records out to hosts so that each gets a fair sample, however the data is sorted or cut into files.

Training draws as much from one host as from another. A host with more records than the others would have each of them
seen less often, and a host with only one kind would give that kind its own weight.
"""

import heapq
import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np

from seqio_vocabs.core import storage

T = TypeVar("T")

# Up to this size every host goes through all of the data, and keeps its own records.
SMALL_BYTES = 1 << 30
_REMOTE_BYTES_PER_HOST = 256 << 10
# Above it, no piece of a host's share is larger than this part of it.
_PIECES_PER_HOST = 16


def small_bytes(path: str, hosts: int) -> int:
    """In a bucket every byte is paid for, so only tiny data is read by all."""
    return SMALL_BYTES if storage.local_path(path) is not None else min(hosts * _REMOTE_BYTES_PER_HOST, SMALL_BYTES)


def rotation(round: Any, readers: Any) -> Any:
    """A number below `readers` that follows no period: the golden ratio's multiples. It takes tensors too."""
    return round % 2**31 * 2654435769 % 2**32 * readers // 2**32


class Turn(NamedTuple):
    """One record of each round of `readers` records."""

    reader: int = 0
    readers: int = 1
    # How many records of earlier files were dealt before these.
    offset: int = 0
    # Whether the order of the readers changes from round to round, so that data that alternates is shared fairly too.
    rotates: bool = True

    def _rotation(self, round: Any) -> Any:
        return rotation(round, self.readers) if self.rotates else 0

    def indices(self) -> Iterator[int]:
        for round in itertools.count(self.offset // self.readers):
            place = (self.reader + self._rotation(round)) % self.readers
            if (index := round * self.readers + place - self.offset) >= 0:
                yield index

    def among(self, count: int) -> np.ndarray:
        """Those of `indices` that are below `count`."""
        rounds = np.arange(self.offset // self.readers, (self.offset + count) // self.readers + 1)
        places = (self.reader + self._rotation(rounds)) % self.readers
        indices = rounds * self.readers + places - self.offset
        return indices[(indices >= 0) & (indices < count)]

    def pick(self, items: Iterable[T]) -> Iterator[T]:
        items = iter(items)
        if self.readers == 1:
            yield from items
            return
        for last, index in itertools.pairwise(itertools.chain([-1], self.indices())):
            if not (picked := list(itertools.islice(items, index - last - 1, index - last))):
                return
            yield picked[0]


ALL = Turn()


def in_turn(counts: Iterable[int | None], host: int, hosts: int) -> list[Turn]:
    """Every host's turn at every file. Given each file's number of records, the hosts' shares differ by one at most."""
    turns, offset = [], 0
    for index, count in enumerate(counts):
        turns.append(Turn(host, hosts, offset))
        offset += 1 + hosts + rotation(index, hosts) if count is None else count
    return turns


def in_slices(near: str, sizes: Sequence[int], counts: Sequence[int | None], host: int, hosts: int) -> dict[int, Turn]:
    """For large data: a host's turn at each of the files that it reads, by the file's index.

    A file goes whole to the host that has least so far. A large one is shared by as few hosts as keep shares even.
    Each of those downloads all of it, so in a bucket none is shared if whole files come out even.
    """
    if storage.is_remote(near):
        whole = _slices(sorted(enumerate(sizes), key=lambda file: -file[1]), hosts, math.inf)
        if _is_even(sizes, whole) and (None in counts or _is_even([count or 0 for count in counts], whole)):
            return dict(sorted(whole[host].items()))
    return _slices(enumerate(sizes), hosts, max(sum(sizes) / hosts / _PIECES_PER_HOST, 1))[host]


def _is_even(amounts: Sequence[int], shares: Sequence[Iterable[int]]) -> bool:
    """As even as sharing files would make it."""
    mean = sum(amounts) / len(shares)
    return all(abs(sum(amounts[index] for index in share) - mean) <= mean / _PIECES_PER_HOST / 2 for share in shares)


def _slices(files: Iterable[tuple[int, int]], hosts: int, largest: float) -> list[dict[int, Turn]]:
    """Each host's turns, of files that are given as their index and size."""
    loads = [(0.0, number) for number in range(hosts)]
    turns: list[dict[int, Turn]] = [{} for _ in range(hosts)]
    for index, size in files:
        readers = min(max(math.ceil(size / largest), 1), hosts)
        takers = [heapq.heappop(loads) for _ in range(readers)]
        for reader, (load, number) in enumerate(takers):
            # Among hosts with equal loads the order rotates too.
            heapq.heappush(loads, (load + size / readers + rotation(index + number, 1024) / 2**20, number))
            turns[number][index] = Turn(reader, readers)
    return turns


def deal(near: str, sizes: Sequence[int], counts: Sequence[int | None], host: int, hosts: int) -> dict[int, Turn]:
    """For files that can only be read from their start. `near` is the path of one."""
    if hosts == 1 or sum(sizes) <= small_bytes(near, hosts):
        return dict(enumerate(in_turn(counts, host, hosts)))
    return in_slices(near, sizes, counts, host, hosts)
