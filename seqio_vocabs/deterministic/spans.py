"""What an epoch consists of, and what is left of it once some of its rows have been given.

A unit is what an epoch gives once: a document or, under a user's own `shape`, one of the examples that it makes.
"""

from collections.abc import Iterable, Iterator
from typing import NamedTuple, Self

import numpy as np

from seqio_vocabs.cache.store import mapping
from seqio_vocabs.cache.store.scratch import Arrays
from seqio_vocabs.core import ragged
from seqio_vocabs.core.compiling import compiled


class Parts(NamedTuple):
    """Example i is made of the parts from `bounds[i]` up to `bounds[i + 1]`, each some tokens of a unit."""

    bounds: np.ndarray
    units: np.ndarray
    starts: np.ndarray
    lengths: np.ndarray

    @classmethod
    def one_each(cls, units: np.ndarray, starts: np.ndarray, lengths: np.ndarray) -> Self:
        return cls(np.arange(len(units) + 1), units, starts, lengths)

    def as_spans(self, which: np.ndarray | slice = slice(None)) -> Arrays:
        """The arrays that `Spans` takes, for some of the parts."""
        starts, lengths = self.starts[which].astype(np.uint32), self.lengths[which].astype(np.uint32)
        return {"units": self.units[which], "starts": starts, "lengths": lengths}


class Spans:
    """Runs of tokens, each inside one unit, in their order. No two of them touch.

    `arrays` has their "lengths", "units" and "starts". Spans that `are_whole` are all the units in full, and need only
    the first.
    """

    def __init__(self, arrays: Arrays, are_whole: bool = False) -> None:
        self.arrays, self.are_whole = arrays, are_whole

    def __len__(self) -> int:
        return len(self.arrays["lengths"])

    def pieces(self) -> Iterator[Parts]:
        return (self.at(np.arange(piece.start, piece.stop)) for piece in mapping.pieces(len(self)))

    def at(self, numbers: np.ndarray) -> Parts:
        lengths = self.arrays["lengths"][numbers].astype(np.int64)
        if self.are_whole:
            return Parts.one_each(numbers, np.zeros_like(lengths), lengths)
        units, starts = (self.arrays[name][numbers].astype(np.int64) for name in ("units", "starts"))
        return Parts.one_each(units, starts, lengths)

    def find(self, units: np.ndarray) -> np.ndarray:
        """The numbers of these units' spans."""
        if self.are_whole:
            return units
        own = self.arrays["units"]
        low, high = (own.searchsorted(units.astype(own.dtype), side) for side in ("left", "right"))
        return ragged.ranges(low, high - low)

    def without(self, given: Iterable[Parts], excluded: np.ndarray, unit_lengths: np.ndarray) -> Arrays:
        """The spans that are left without the parts that were `given`, and without the `excluded` units."""
        is_gone = np.zeros(len(unit_lengths), bool)
        is_gone[excluded] = True
        # Most parts are whole units, for which a flag is enough. The others are places on one line of all the tokens.
        starts, ends = [np.zeros(0, np.int64)], [np.zeros(0, np.int64)]
        for _, units, starts_in_units, lengths in given:
            is_whole = lengths >= unit_lengths[units]
            is_gone[units[is_whole]] = True
            starts.append((units << 32 | starts_in_units)[~is_whole])
            ends.append(starts[-1] + lengths[~is_whole])
        units = np.zeros(0, np.int64) if self.are_whole else self.arrays["units"]
        given_starts, given_ends = np.sort(np.concatenate(starts)), np.sort(np.concatenate(ends))
        span_starts = np.zeros(len(self), np.uint32) if self.are_whole else self.arrays["starts"]
        spans = units, span_starts, self.arrays["lengths"], is_gone, given_starts, given_ends
        numbers = np.uint32 if len(unit_lengths) < 2**32 else np.int64
        count = _subtract(*spans, np.zeros(0, numbers), np.zeros((2, 0), np.uint32))
        left, places = np.empty(count, numbers), np.empty((2, count), np.uint32)
        _subtract(*spans, left, places)
        return {"units": left, "starts": places[0], "lengths": places[1]}


@compiled
def _subtract(
    units: np.ndarray,
    starts: np.ndarray,
    lengths: np.ndarray,
    is_gone: np.ndarray,
    given_starts: np.ndarray,
    given_ends: np.ndarray,
    left_units: np.ndarray,
    left: np.ndarray,
) -> int:
    """Counts the spans that are left and, if the outputs are large enough, writes their units, starts and lengths."""
    count = given = 0
    for span in range(len(lengths)):
        unit = np.int64(units[span]) if len(units) else np.int64(span)
        at = unit << 32 | np.int64(starts[span])
        end = at + np.int64(lengths[span])
        while at < end and not is_gone[unit]:
            while given < len(given_ends) and given_ends[given] <= at:
                given += 1
            stop = min(given_starts[given], end) if given < len(given_starts) else end
            if at < stop:
                if len(left_units):
                    left_units[count], left[0, count], left[1, count] = unit, at & 0xFFFFFFFF, stop - at
                count += 1
            at = end if stop == end else given_ends[given]
    return count
