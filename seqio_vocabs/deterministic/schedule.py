"""Says which Task each row of a Mixture comes from, without computing the rows before it.

Each Task ticks at a steady period, the inverse of its share, and the rows are the ticks in their order. So over any
range of rows, a Task is within a row or two of its share. The ticks are whole numbers, and are a stored format.

After a change of length, a Task first gives the remainder of its epoch, whose rows may be emptier or fuller than usual.
For those it ticks at another period, so that its share of the tokens stays the same. So each Task has two clocks, and
the usual one starts when that of the remainder has run down. The arrays here have all the usual clocks first.
"""

import functools
import math
from collections.abc import Mapping, Sequence
from fractions import Fraction
from typing import NamedTuple

import numpy as np

from seqio_vocabs.core import hashing, ragged
from seqio_vocabs.core.compiling import compiled, inlined
from seqio_vocabs.core.errors import DataError

# The ticks of the fastest Task must stay below 2**63.
MAX_ROWS = 1 << 41
_SHORTEST_PERIOD = 1 << 20
_LONGEST_PERIOD = 1 << 60
_LONGEST_DURATION = 1 << 62
_FARTHEST_OFFSET = 2.0**60
_ROWS_AT_ONCE = 4096


class Remainder(NamedTuple):
    """Up to the Task's row `end`, each row holds `fullness` times as much as the Task's rows usually do."""

    end: int
    fullness: Fraction


class Schedule:
    """The rows from one change of the shares up to the next, counted from 0."""

    def __init__(
        self,
        shares: Sequence[Fraction],
        done: np.ndarray,
        limits: Sequence[int],
        remainders: Mapping[int, Remainder],
        owed: np.ndarray | None = None,
    ) -> None:
        """Begins a schedule.

        Args:
            shares: Each Task's share of the rows.
            done: How many rows each Task has had before.
            limits: How many it can have in all.
            remainders: By the Task's number, for those that have one.
            owed: By how many rows each is behind its earlier shares. Without it, the Tasks start at fixed offsets.
        """
        self.shares, self.limits, self.remainders, largest = shares, limits, remainders, max(shares)
        periods = [min(int(_SHORTEST_PERIOD * largest / share), _LONGEST_PERIOD) if share else 1 for share in shares]
        if any(
            share and limit < MAX_ROWS and period * limit >> 62
            for share, period, limit in zip(shares, periods, limits, strict=True)
        ):
            raise DataError(
                "One Task's rate is so small that a finite Mixture would never reach that Task's end.",
                "Raise that rate, or make it 0.",
            )
        self._done, is_active = done, np.array(list(map(bool, shares)))
        left = np.where(is_active, np.maximum(np.array(limits, np.int64) - done, 0), 0)
        self.rows, self.active = int(left.sum()), np.flatnonzero(is_active).tolist()
        first_left, first_periods = np.zeros_like(left), np.array(periods, np.int64)
        for task, (end, fullness) in remainders.items():
            if end > done[task]:
                first_left[task] = min(end - done[task], left[task])
                first_periods[task] = min(max(int(periods[task] * fullness), 1), _LONGEST_PERIOD)
        self._owed = np.zeros(len(shares)) if owed is None else owed
        if owed is None:  # Tasks of one share would otherwise tick in their order.
            keys = hashing.mixed(np.uint64(0), np.arange(len(shares)))
            offsets = (keys % first_periods.astype(np.uint64)).astype(np.int64)
        else:  # A Task ticks when it is half a row behind.
            offsets = np.clip((0.5 - owed) * first_periods, -_FARTHEST_OFFSET, _FARTHEST_OFFSET).astype(np.int64)
        self._durations = np.minimum(first_left, _LONGEST_DURATION // first_periods) * first_periods
        self._offsets = np.concatenate([offsets + self._durations, offsets])
        self._periods = np.concatenate([periods, first_periods])
        self._left = np.concatenate([left - first_left, first_left])
        self._first_rows = np.concatenate([done + first_left, done])

    def done_before(self, row: int) -> np.ndarray:
        """How many rows each Task has had before that row."""
        if len(self.active) == 1:
            return self._done + np.minimum(_by_task(self._left), row)
        return self._done + _by_task(_count_ticks(self._offsets, self._periods, self._left, row))

    def owed_before(self, row: int) -> np.ndarray:
        """By how many rows each Task is behind its shares before that row. It is negative for one that is ahead."""
        counts = self.done_before(row) - self._done
        if (counts == _by_task(self._left))[self.active].any():  # Once a Task has run out, the shares no longer apply.
            return np.zeros(len(counts))
        rates, first_rates = np.zeros((2, len(counts)))
        rates[self.active], first_rates[self.active] = 1 / self._periods.reshape(2, -1)[:, self.active]
        # The rows that each Task is due, followed from the end of one remainder to that of the next.
        due, time = np.zeros(len(counts)), 0
        for end in np.unique(self._durations[self._durations > 0]).tolist():
            later = due + np.where(self._durations > time, first_rates, rates) * (end - time)
            if math.fsum(later) > row:
                break
            due, time = later, end
        rates = np.where(self._durations > time, first_rates, rates)
        return self._owed + (due + (row - math.fsum(due)) * (rates / math.fsum(rates)) - counts)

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
        rows = chunk * _ROWS_AT_ONCE, (chunk + 1) * _ROWS_AT_ONCE
        before, after = (_count_ticks(self._offsets, self._periods, self._left, row) for row in rows)
        clocks, ticks = np.repeat(np.arange(len(before)), after - before), ragged.ranges(before, after - before)
        order = np.argsort(self._offsets[clocks] + ticks * self._periods[clocks], kind="stable")
        return clocks[order] % len(self.shares), (self._first_rows[clocks] + ticks)[order]


def _by_task(by_clock: np.ndarray) -> np.ndarray:
    return by_clock.reshape(2, -1).sum(0)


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
