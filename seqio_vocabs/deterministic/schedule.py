"""Says which Task each row of a Mixture comes from, without computing the rows before it.

Each Task ticks at a steady period, the inverse of its rate, and the rows are the ticks in their order. So over any
stretch of rows, a Task is within a row or two of its share. It is all done in whole numbers, and is a stored format.
"""

import bisect
from collections.abc import Sequence
from fractions import Fraction

import numpy as np

from seqio_vocabs.core import hashing, ragged
from seqio_vocabs.core.errors import DataError

_SHORTEST_PERIOD = 1 << 20
_LONGEST_PERIOD = 1 << 60
# The ticks of the fastest Task must stay below 2**63.
MAX_ROWS = 1 << 41


class _Phase:
    """The rows between two changes of the rates."""

    def __init__(self, rates: Sequence[Fraction], done: np.ndarray, limits: np.ndarray) -> None:
        periods = [min(int(_SHORTEST_PERIOD * max(rates) / rate), _LONGEST_PERIOD) if rate else 1 for rate in rates]
        if any(
            limit < MAX_ROWS and period * limit >> 62 for period, limit in zip(periods, limits.tolist(), strict=True)
        ):
            raise DataError(
                "A rate is too small for a finite Mixture to reach its Task's end.", "Raise it, or make it 0."
            )
        self._periods, self._done = np.array(periods, np.int64), done
        # Tasks of one rate would otherwise tick in their order.
        self._offsets = (hashing.mixed(np.uint64(0), np.arange(len(rates))) % self._periods.astype(np.uint64)).astype(
            np.int64
        )
        self._left = np.where(np.array(rates) > 0, limits - done, 0)

    def _ticks_before(self, time: int) -> np.ndarray:
        return np.clip((time - self._offsets + self._periods - 1) // self._periods, 0, self._left)

    def counts(self, rows: int) -> np.ndarray:
        """How many of the first `rows` rows each Task has."""
        time = bisect.bisect_right(range(1 << 62), rows, key=lambda time: int(self._ticks_before(time).sum())) - 1
        counts = self._ticks_before(time)
        # Of the Tasks that tick at the same time, the earlier comes first.
        counts[np.flatnonzero(self._ticks_before(time + 1) > counts)[: rows - counts.sum()]] += 1
        return counts

    def find(self, first: int, end: int) -> tuple[np.ndarray, np.ndarray]:
        before = self.counts(first)
        counts = self.counts(end) - before
        tasks, ticks = np.repeat(np.arange(len(counts)), counts), ragged.ranges(before, counts)
        order = np.argsort(self._offsets[tasks] + ticks * self._periods[tasks], kind="stable")
        return tasks[order], (self._done[tasks] + ticks)[order]


class Schedule:
    def __init__(self, changes: Sequence[tuple[int, Sequence[Fraction]]], limits: Sequence[int]) -> None:
        """From each row in `changes` on, the Tasks' shares of the rows; and how many rows each Task has in all."""
        self._firsts, self._phases = [row for row, _ in changes], []
        done = np.zeros(len(limits), np.int64)
        for (first, rates), end in zip(changes, [*self._firsts[1:], None], strict=True):
            self._phases.append(phase := _Phase(rates, done, np.array(limits, np.int64)))
            done = done if end is None else done + phase.counts(end - first)

    def find(self, first: int, end: int) -> tuple[np.ndarray, np.ndarray]:
        """For each row from `first` up to `end`, its Task and its number among that Task's rows."""
        found = [
            phase.find(max(first, start) - start, min(end, stop) - start)
            for phase, start, stop in zip(self._phases, self._firsts, [*self._firsts[1:], end], strict=True)
            if max(first, start) < min(end, stop)
        ]
        tasks, numbers = map(np.concatenate, zip(*found, strict=True))
        return tasks, numbers
