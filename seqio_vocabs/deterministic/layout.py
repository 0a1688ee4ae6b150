"""Lays all of a Task's examples out in rows once, in a way that serves every epoch.

A layout has a slot for each example, and a slot only asks for a size. In each epoch the examples of one size are
assigned again, at random, to the slots of that size. So an example gets new neighbours, while every epoch has the same
number of rows, and any row of any epoch is found without computing those before it.
"""

from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import numpy as np

from seqio_vocabs.cache.store import mapping, scratch
from seqio_vocabs.core import hashing, ragged
from seqio_vocabs.core.compiling import compiled
from seqio_vocabs.objectives.packing import plans
from seqio_vocabs.objectives.packing.features import Segments

# Gives the examples' sizes in pieces, each [examples, sequences].
Sizes = Callable[[], Iterable[np.ndarray]]

_LARGEST_TABLE = 1 << 22
_SORTED_AT_ONCE = 1 << 26


class LayoutSettings(NamedTuple):
    """How examples share rows.

    Attributes:
        packing: None gives each example a row.
        capacity: How many tokens a row holds, of each of the model's sequences.
        mixes: Whether examples from all over the data share a row, or neighbours do.
        rows_per_window: How many rows' worth of examples best fit chooses among.
        max_segments: The most examples in a row, or 0 for no limit.
    """

    packing: str | None
    capacity: tuple[int, ...]
    mixes: bool
    rows_per_window: int = 0
    max_segments: int = 0


class Layout:
    def __init__(self, shelf: scratch.Shelf, key: object, sizes: Sizes, settings: LayoutSettings) -> None:
        """`sizes()` must depend on `key` alone."""
        self._settings = settings
        self._arrays = shelf.keep(["layout", key, settings], lambda: _lay_out(sizes, settings))
        self.rows, self.examples, self.tokens = self._arrays["totals"].tolist()
        if settings.packing == "concat" and settings.max_segments:
            self._limited = shelf.keep(["cuts", key, settings], self._find_cuts)
            self.rows = int(self._limited["rows"][0])

    def _find_cuts(self) -> Iterator[scratch.Arrays]:
        """Under "concat", `max_segments` ends some rows early."""
        cuts = plans.cuts(self._arrays["splits"], self._settings.capacity[0], self._settings.max_segments)
        yield {"cuts": cuts, "rows": np.array([len(cuts) - 1])}

    def _cuts(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Under "concat", where these rows begin and end among all the tokens."""
        if self._settings.max_segments:
            return self._limited["cuts"][rows], self._limited["cuts"][rows + 1]
        length = self._settings.capacity[0]
        return rows * length, np.minimum((rows + 1) * length, self.tokens)

    def count_tokens(self, rows: np.ndarray) -> int:
        """The tokens in these rows, which are the same in every epoch."""
        if self._settings.packing != "concat":
            return int(self._arrays["filled"][rows].sum(dtype=np.int64))
        low, high = self._cuts(rows)
        return int((high - low).sum())

    def slots(self, rows: np.ndarray, key: np.uint64) -> tuple[np.ndarray, Segments]:
        """The examples in these rows, in the epoch that has `key`."""
        arrays, settings = self._arrays, self._settings
        if settings.packing is None:
            return rows, Segments(np.arange(len(rows) + 1))
        splits = arrays["splits"]
        if settings.packing == "concat":
            low, high = self._cuts(rows)
            firsts = splits.searchsorted(low, "right") - 1
            counts = splits.searchsorted(high) - firsts
            slots = ragged.ranges(firsts, counts)
            starts = np.maximum(np.repeat(low, counts) - splits[slots], 0)
            ends = np.minimum(np.repeat(high, counts), splits[slots + 1]) - splits[slots]
            segments = Segments(ragged.offsets(counts), starts, ends)
        else:
            counts = splits[rows + 1] - splits[rows]
            slots, segments = ragged.ranges(splits[rows], counts), Segments(ragged.offsets(counts))
        places = arrays["places"][slots].astype(np.int64)
        if settings.mixes:
            places = hashing.shuffled_in_groups(key, places, arrays["groups"])
        return arrays["by_size"][places].astype(np.int64), segments

    def rows_of(self, examples: np.ndarray, key: np.uint64) -> np.ndarray:
        """The rows that hold any of these examples, in the epoch that has `key`. It undoes `slots`."""
        arrays, settings = self._arrays, self._settings
        if settings.packing is None or not len(examples):
            return examples
        places = _indices_of(examples, arrays["by_size"])
        if settings.mixes:
            places = hashing.shuffled_in_groups(key, places, arrays["groups"], undoes=True)
        slots, splits = _indices_of(places, arrays["places"]), arrays["splits"]
        if settings.packing != "concat":
            return np.unique(splits.searchsorted(slots, "right") - 1)
        ends = np.stack([splits[slots], splits[slots + 1] - 1])
        first, last = (
            self._limited["cuts"].searchsorted(ends, "right") - 1
            if settings.max_segments
            else ends // settings.capacity[0]
        )
        return np.unique(ragged.ranges(first, last - first + 1))


def _indices_of(values: np.ndarray, array: np.ndarray) -> np.ndarray:
    wanted = values.astype(array.dtype)
    return np.concatenate([x.start + np.flatnonzero(np.isin(array[x], wanted)) for x in mapping.pieces(len(array))])


def _lay_out(sizes: Sizes, settings: LayoutSettings) -> Iterator[scratch.Arrays]:
    """Beside one piece of the work, only each example's kind is in memory, which is mostly two bytes."""
    rows = tokens = 0
    if settings.packing is None:
        for piece in sizes():
            rows, tokens = rows + len(piece), tokens + int(piece.sum(dtype=np.int64))
            yield {"filled": piece.sum(1, dtype=np.int32)}
        yield {"totals": np.array([rows, rows, tokens])}
        return
    kinds, size_of_kind, counts = _kinds(sizes, settings.capacity)
    groups, numbers = ragged.offsets(counts), np.uint32 if len(kinds) < 2**32 else np.int64
    yield {"groups": groups, "splits": np.zeros(1, np.int64), "places": np.zeros(0, numbers)}
    for first in range(0, max(len(kinds), 1), _SORTED_AT_ONCE):
        yield {"by_size": _sorted(kinds, groups, first, np.empty(min(_SORTED_AT_ONCE, len(kinds) - first), numbers))}
    if len(kinds) and not size_of_kind[0].any():  # Empty examples are of kind 0, and get no slot.
        kinds = kinds[: _drop_zeros(kinds)]
    if settings.mixes:
        hashing.shuffle(hashing.key_of("layout"), kinds)
    next_places, done = groups.copy(), 0
    for slots, bounds in _fill_rows(kinds, size_of_kind, settings):
        yield {"places": _take_places(slots, next_places, np.empty(len(slots), numbers))}
        before = ragged.offsets(size_of_kind.sum(1)[slots])
        if settings.packing == "concat":
            yield {"splits": tokens + before[1:]}
        else:
            yield {"splits": done + bounds[1:], "filled": np.diff(before[bounds]).astype(np.int32)}
        done, rows, tokens = done + len(slots), rows + len(bounds) - 1, tokens + int(before[-1])
    rows = -(-tokens // settings.capacity[0]) if settings.packing == "concat" else rows
    yield {"totals": np.array([rows, done, tokens])}


def _fill_rows(
    kinds: np.ndarray, size_of_kind: np.ndarray, settings: LayoutSettings
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """For one piece after another: the kinds of its slots, and where among those its rows begin and the last ends."""
    capacity, first = np.array(settings.capacity), 0
    for piece in mapping.pieces(len(kinds)):
        # What the last piece left open is planned again, with this one.
        slots, is_end = kinds[first : piece.stop], piece.stop == len(kinds)
        if settings.packing == "concat":
            bounds = np.array([0, len(slots)])
        elif settings.packing == "sequential":
            bounds = plans.sequential(size_of_kind[slots], capacity, settings.max_segments)
            bounds = bounds if is_end else bounds[:-1]
        else:
            options = settings.rows_per_window, settings.max_segments, first, is_end
            order, bounds = plans.best_fit(size_of_kind[slots], capacity, *options)
            slots = slots[order]
        yield slots[: bounds[-1]], bounds
        first += int(bounds[-1])


def _kinds(sizes: Sizes, capacity: tuple[int, ...]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Numbers the different sizes in their order. Returns each example's kind, and each kind's size and count."""
    # Only the first sequence can be longer than a row, under "concat".
    limits = 2**31, *(length + 1 for length in capacity[1:])
    distinct, total = np.zeros(0, np.int64), 0
    for piece in sizes():
        distinct, total = np.union1d(distinct, np.ravel_multi_index(tuple(piece.T), limits)), total + len(piece)
    kinds, counts = np.empty(total, np.uint16 if len(distinct) <= 2**16 else np.uint32), np.zeros_like(distinct)
    largest, done = distinct.max(initial=0), 0
    table = distinct.searchsorted(np.arange(largest + 1)) if largest < _LARGEST_TABLE else None
    for piece in sizes():
        keys = np.ravel_multi_index(tuple(piece.T), limits)
        kinds[done : done + len(piece)] = found = distinct.searchsorted(keys) if table is None else table[keys]
        counts, done = counts + np.bincount(found, minlength=len(counts)), done + len(piece)
    return kinds, np.stack(np.unravel_index(distinct, limits), 1).astype(np.int32), counts


@compiled
def _sorted(kinds: np.ndarray, groups: np.ndarray, first: int, result: np.ndarray) -> np.ndarray:
    """The items in a stable order by their kinds, from the place `first` on, as far as `result` reaches."""
    places = groups - first
    for item, kind in enumerate(kinds):
        if 0 <= places[kind] < len(result):
            result[places[kind]] = item
        places[kind] += 1
    return result


@compiled
def _take_places(kinds: np.ndarray, next_places: np.ndarray, result: np.ndarray) -> np.ndarray:
    """Gives each slot the next free place of its kind, in the order of `_sorted`."""
    for slot, kind in enumerate(kinds):
        result[slot] = next_places[kind]
        next_places[kind] += 1
    return result


@compiled
def _drop_zeros(values: np.ndarray) -> int:
    """Moves the other values to the front, and returns their number."""
    count = 0
    for value in values:
        if value:
            values[count], count = value, count + 1
    return count
