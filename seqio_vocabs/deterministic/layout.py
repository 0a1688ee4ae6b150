"""Lays all of a Task's examples out in rows once, in a way that serves every epoch.

A layout has a slot for each example, and a slot only asks for a size. In each epoch the examples of one size are dealt
anew to the slots of that size. So an example gets new neighbours, while every epoch has the same number of rows, and
any row of any epoch is found without computing those before it.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from seqio_vocabs.core import hashing, ragged
from seqio_vocabs.core.compiling import compiled
from seqio_vocabs.packing import plans
from seqio_vocabs.packing.features import Segments
from seqio_vocabs.store import scratch

ORDER_VERSION = 1
_LARGEST_TABLE = 1 << 24


class Settings(NamedTuple):
    # None gives each example a row.
    packing: str | None
    rooms: tuple[int, ...]
    # Whether examples from all over the data share a row, or neighbours do.
    mixes: bool
    rows_per_window: int


class Layout:
    def __init__(self, facts: object, sizes: Callable[[], np.ndarray], settings: Settings, is_large: bool) -> None:
        """`sizes()` is [examples, rooms], and must depend on `facts` alone."""
        self._settings = settings
        self._arrays = scratch.kept(
            ["layout", ORDER_VERSION, facts, settings], lambda: _lay_out(sizes(), settings), is_large
        )
        self.rows, self.examples, self.tokens = self._arrays["totals"].tolist()

    def slots(self, rows: np.ndarray, key: np.uint64 | None) -> tuple[np.ndarray, Segments]:
        """The examples in these rows, in the epoch that has `key`."""
        arrays, (packing, rooms, mixes, _) = self._arrays, self._settings
        if packing is None:
            return rows, Segments(np.arange(len(rows) + 1))
        if packing == "concat":
            splits, low = arrays["splits"], rows * rooms[0]
            high = np.minimum(low + rooms[0], splits[-1])
            firsts = splits.searchsorted(low, "right") - 1
            counts = splits.searchsorted(high) - firsts
            slots = ragged.ranges(firsts, counts)
            starts = np.maximum(np.repeat(low, counts) - splits[slots], 0)
            parts = starts, np.minimum(np.repeat(high, counts), splits[slots + 1]) - splits[slots]
        else:
            firsts = arrays["splits"][rows]
            counts = arrays["splits"][rows + 1] - firsts
            slots, parts = ragged.ranges(firsts, counts), ()  # type: ignore[assignment]
        places = arrays["places"][slots].astype(np.int64)
        if mixes:
            places = hashing.shuffled_in_groups(key, places, arrays["groups"])
        return arrays["by_size"][places].astype(np.int64), Segments(ragged.offsets(counts), *parts)


def _lay_out(sizes: np.ndarray, settings: Settings) -> scratch.Arrays:
    packing, rooms, mixes, rows_per_window = settings
    tokens = int(sizes.sum(dtype=np.int64))
    if packing is None:
        return {"totals": np.array([len(sizes), len(sizes), tokens])}
    kinds, kind_count = _kinds(sizes)
    numbers = np.uint32 if len(sizes) < 2**32 else np.int64
    # The examples by their size. Empty ones come first, and get no slot.
    by_size = np.empty(len(sizes), numbers)
    groups = ragged.offsets(_counts(kinds, kind_count))
    _sort(kinds, groups, by_size, False)
    order = np.flatnonzero(sizes.any(1)) if not sizes.all() else None
    if mixes:
        shuffled = hashing.order(hashing.key_of("layout"), len(sizes) if order is None else len(order))
        order = shuffled if order is None else order[shuffled]
    if order is not None:
        sizes, kinds = sizes[order], kinds[order]
    if packing == "concat":
        splits = ragged.offsets(sizes[:, 0])
    elif packing == "sequential":
        splits = plans.sequential(sizes, np.array(rooms), 0)
    else:
        order, splits = plans.best_fit(sizes, np.array(rooms), rows_per_window, 0)
        kinds = kinds[order]
    places = np.empty(len(kinds), numbers)
    _sort(kinds, groups, places, True)
    totals = np.array([-(-tokens // rooms[0]) if packing == "concat" else len(splits) - 1, len(kinds), tokens])
    return {"totals": totals, "splits": splits, "places": places, "by_size": by_size, "groups": np.unique(groups)}


def _kinds(sizes: np.ndarray) -> tuple[np.ndarray, int]:
    """A small number for each size, in the sizes' order."""
    kinds = sizes[:, 0]
    for column in sizes.T[1:]:
        kinds = kinds.astype(np.int64) * (int(column.max(initial=0)) + 1) + column
    if (largest := int(kinds.max(initial=0))) < _LARGEST_TABLE:
        return np.ascontiguousarray(kinds, np.int32), largest + 1
    distinct = np.unique(kinds)
    return distinct.searchsorted(kinds).astype(np.int32), len(distinct)


@compiled
def _counts(kinds: np.ndarray, count: int) -> np.ndarray:
    counts = np.zeros(count, np.int64)
    for kind in kinds:
        counts[kind] += 1
    return counts


@compiled
def _sort(kinds: np.ndarray, groups: np.ndarray, result: np.ndarray, gives_places: bool) -> None:
    """A stable counting sort. It gives the items in their order, or each item's place in that."""
    places = groups.copy()
    for item, kind in enumerate(kinds):
        if gives_places:
            result[item] = places[kind]
        else:
            result[places[kind]] = item
        places[kind] += 1
