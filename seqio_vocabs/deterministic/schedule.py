"""Says which Task each row of a Mixture comes from, without computing the rows before it.

Each Task ticks at a steady period, the inverse of its share, and the rows are the ticks in their order. So over any
range of rows, a Task is within a row or two of its share. The ticks are whole numbers, and are a stored format.
"""

import functools
import math
from collections.abc import Sequence
from fractions import Fraction

import numpy as np

from seqio_vocabs.core import hashing, ragged
from seqio_vocabs.core.compiling import compiled, inlined
from seqio_vocabs.core.errors import DataError

# The ticks of the fastest Task must stay below 2**63.
MAX_ROWS = 1 << 41
_SHORTEST_PERIOD = 1 << 20
_LONGEST_PERIOD = 1 << 60
_FARTHEST_OFFSET = 2.0**60
_ROWS_AT_ONCE = 4096


class Schedule:
    """The rows from one change of the shares up to the next, counted from 0."""

    def __init__(
        self, shares: Sequence[Fraction], done: np.ndarray, limits: Sequence[int], owed: np.ndarray | None = None
    ) -> None:
        """Begins a schedule.

        Args:
            shares: Each Task's share of the rows.
            done: How many rows each Task has had before.
            limits: How many it can have in all.
            owed: By how many rows each is behind its earlier shares. Without it, the Tasks start at fixed offsets.
        """
        self.shares, self.limits, largest = shares, limits, max(shares)
        periods = [min(int(_SHORTEST_PERIOD * largest / share), _LONGEST_PERIOD) if share else 1 for share in shares]
        if any(
            share and limit < MAX_ROWS and period * limit >> 62
            for share, period, limit in zip(shares, periods, limits, strict=True)
        ):
            raise DataError(
                "One Task's rate is so small that a finite Mixture would never reach that Task's end.",
                "Raise that rate, or make it 0.",
            )
        self._periods, self._done, is_active = np.array(periods, np.int64), done, np.array(list(map(bool, shares)))
        self._left = np.where(is_active, np.maximum(np.array(limits, np.int64) - done, 0), 0)
        self.rows, self.active = int(self._left.sum()), np.flatnonzero(is_active).tolist()
        self._owed = np.zeros(len(shares)) if owed is None else owed
        if owed is None:  # Tasks of one share would otherwise tick in their order.
            keys = hashing.mixed(np.uint64(0), np.arange(len(shares)))
            self._offsets = (keys % self._periods.astype(np.uint64)).astype(np.int64)
        else:  # A Task ticks when it is half a row behind.
            self._offsets = np.clip((0.5 - owed) * self._periods, -_FARTHEST_OFFSET, _FARTHEST_OFFSET).astype(np.int64)

    def done_before(self, row: int) -> np.ndarray:
        """How many rows each Task has had before that row."""
        if len(self.active) == 1:
            return self._done + np.minimum(self._left, row)
        return self._done + _count_ticks(self._offsets, self._periods, self._left, row)

    def owed_before(self, row: int) -> np.ndarray:
        """By how many rows each Task is behind its shares before that row. It is negative for one that is ahead."""
        counts = self.done_before(row) - self._done
        if (counts == self._left)[self.active].any():  # Once a Task has run out, the shares no longer apply.
            return np.zeros(len(counts))
        rates = np.zeros(len(counts))
        rates[self.active] = 1 / self._periods[self.active]
        return self._owed + (row * (rates / math.fsum(rates)) - counts)

    def find(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each row's Task, and its number among that Task's rows."""
        if len(self.active) == 1:
            return np.full_like(rows, self.active[0]), rows + self._done[self.active[0]]
        tasks, numbers = np.empty_like(rows), np.empty_like(rows)
        chunks, places = np.divmod(rows, _ROWS_AT_ONCE)
        for chunk in np.unique(chunks).tolist():
            is_in = chunks == chunk
            tasks[is_in], numbers[is_in] = (found[places[is_in]] for found in self._find_all(chunk))
        return tasks, numbers

    @functools.lru_cache(32)  # noqa: B019
    def _find_all(self, chunk: int) -> tuple[np.ndarray, np.ndarray]:
        before = self.done_before(chunk * _ROWS_AT_ONCE)
        counts = self.done_before((chunk + 1) * _ROWS_AT_ONCE) - before
        tasks, numbers = np.repeat(np.arange(len(counts)), counts), ragged.ranges(before, counts)
        order = np.argsort(self._offsets[tasks] + (numbers - self._done[tasks]) * self._periods[tasks], kind="stable")
        return tasks[order], numbers[order]


@inlined
def _ticks_before(time: int, offset: int, period: int, left: int) -> int:
    return min(max((time - offset + period - 1) // period, 0), left)


@compiled
def _count_ticks(offsets: np.ndarray, periods: np.ndarray, left: np.ndarray, rows: int) -> np.ndarray:
    """How many of the first `rows` ticks each Task has."""
    # Finds the last time before which there are no more ticks than that.
    low, high = min(offsets.min(), 0), 1 << 62
    while high - low > 1:
        middle, ticks = low + (high - low) // 2, 0
        for task in range(len(left)):
            ticks += _ticks_before(middle, offsets[task], periods[task], left[task])
        low, high = (middle, high) if ticks <= rows else (low, middle)
    counts = np.empty(len(left), np.int64)
    for task in range(len(left)):
        counts[task] = _ticks_before(low, offsets[task], periods[task], left[task])
        rows -= counts[task]
    # Of the Tasks that tick at that very time, the earlier comes first.
    for task in range(len(left)):
        if rows > 0 and _ticks_before(low + 1, offsets[task], periods[task], left[task]) > counts[task]:
            counts[task], rows = counts[task] + 1, rows - 1
    return counts
