"""Lays all of a Task's examples out in rows once, in a way that serves every epoch.

A layout has a slot for each example, and a slot only asks for a size. In each epoch the examples of one size are
assigned again, at random, to the slots of that size. So an example gets new neighbours, while every epoch has the same
number of rows, and any row of any epoch is found without computing those before it.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from seqio_vocabs.cache.store import scratch
from seqio_vocabs.core import hashing, ragged
from seqio_vocabs.core.compiling import compiled
from seqio_vocabs.objectives.packing import plans
from seqio_vocabs.objectives.packing.features import Segments

_LARGEST_TABLE = 1 << 24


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
    def __init__(self, key: object, sizes: Callable[[], np.ndarray], settings: LayoutSettings, is_large: bool) -> None:
        """`sizes()` is [examples, sequences], and must depend on `key` alone."""
        self._settings = settings
        self._arrays = scratch.kept(["layout", key, settings], lambda: _lay_out(sizes(), settings), is_large)
        self.rows, self.examples, self.tokens = self._arrays["totals"].tolist()

    def _cuts(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Under "concat", where these rows begin and end among all the tokens."""
        if self._settings.max_segments:
            return self._arrays["cuts"][rows], self._arrays["cuts"][rows + 1]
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


def _lay_out(sizes: np.ndarray, settings: LayoutSettings) -> scratch.Arrays:
    packing, capacity, mixes, rows_per_window, max_segments = settings
    tokens = int(sizes.sum(dtype=np.int64))
    if packing is None:
        return {"totals": np.array([len(sizes), len(sizes), tokens]), "filled": sizes.sum(1, dtype=np.int32)}
    kinds, kind_count = _kinds(sizes)
    numbers = np.uint32 if len(sizes) < 2**32 else np.int64
    # The examples by their size. Empty ones come first, and get no slot.
    by_size = np.empty(len(sizes), numbers)
    groups = ragged.offsets(_counts(kinds, kind_count))
    _sort(kinds, groups, by_size, gives_places=False)
    order = np.flatnonzero(sizes.any(1)) if not sizes.all() else None
    if mixes:
        shuffled = hashing.order(hashing.key_of("layout"), len(sizes) if order is None else len(order))
        order = shuffled if order is None else order[shuffled]
        del shuffled
    if order is not None:
        sizes, kinds = sizes[order], kinds[order]
    if packing == "concat":
        splits = ragged.offsets(sizes[:, 0])
        more = {"cuts": plans.cuts(splits, capacity[0], max_segments)} if max_segments else {}
        rows = len(more["cuts"]) - 1 if max_segments else -(-tokens // capacity[0])
    else:
        order = np.zeros(0, np.int64)
        if packing == "sequential":
            splits = plans.sequential(sizes, np.array(capacity), max_segments)
        else:
            order, splits = plans.best_fit(sizes, np.array(capacity), rows_per_window, max_segments)
            kinds = kinds[order]
        more, rows = {"filled": _sum_by_row(sizes, order, splits)}, len(splits) - 1
    places = np.empty(len(kinds), numbers)
    _sort(kinds, groups, places, gives_places=True)
    totals = np.array([rows, len(kinds), tokens])
    return {
        "totals": totals,
        "splits": splits,
        "places": places,
        "by_size": by_size,
        "groups": np.unique(groups),
        **more,
    }


@compiled
def _sum_by_row(sizes: np.ndarray, order: np.ndarray, splits: np.ndarray) -> np.ndarray:
    """The tokens of each row. An empty `order` leaves the examples as they lie."""
    filled = np.zeros(len(splits) - 1, np.int32)
    for row in range(len(filled)):
        for slot in range(splits[row], splits[row + 1]):
            for size in sizes[order[slot] if len(order) else slot]:
                filled[row] += size
    return filled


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
