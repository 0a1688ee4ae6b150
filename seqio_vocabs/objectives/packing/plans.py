"""Decides which examples share a row, from their sizes alone.

`sizes` is [examples, features], and `capacity` has a row's length for each feature. A plan is an order of the examples,
and where in it each row begins and the last one ends. `max_segments` is the most examples in a row, or 0 for no limit.
A deterministic dataset's rows depend on these, so no result here may ever change.
"""

import numpy as np

from seqio_vocabs.core.compiling import compiled, inlined
from seqio_vocabs.core.hashing import order as random_order

# With several features, how many examples are tried for a gap after one that fits only the first feature.
_TRIES = 64


def window_rows(capacity: np.ndarray) -> int:
    """How many rows' worth of examples best fit chooses among. Each window ends in one row that isn't full."""
    return min(512, max(128, (2 << 20) // int(np.sum(capacity))))


@compiled
def sequential(sizes: np.ndarray, capacity: np.ndarray, max_segments: int) -> np.ndarray:
    """SeqIO's way: a row closes when the next example doesn't fit. Only the bounds, since the order stays."""
    bounds, rows, used = np.zeros(len(sizes) + 1, np.int64), 0, capacity + 1
    for example in range(len(sizes)):
        fits = not max_segments or example - bounds[max(rows - 1, 0)] < max_segments
        for feature in range(len(capacity)):
            fits &= used[feature] + sizes[example, feature] <= capacity[feature]
        if not fits:
            bounds[rows], rows, used[:] = example, rows + 1, 0
        for feature in range(len(capacity)):
            used[feature] += sizes[example, feature]
    bounds[rows] = len(sizes)
    return bounds[: rows + 1].copy()


@compiled
def cuts(splits: np.ndarray, capacity: int, max_segments: int) -> np.ndarray:
    """Where rows begin and the last one ends, among tokens that are joined end to end. `splits` parts the examples."""
    found, first = [0], 0
    while found[-1] < splits[-1]:
        while splits[first + 1] <= found[-1]:
            first += 1
        found.append(min(found[-1] + capacity, splits[min(first + max_segments, len(splits) - 1)]))
    return np.array(found)


@inlined
def _next_free(free: np.ndarray, place: int) -> int:
    while free[place] != place:
        free[place] = free[free[place]]
        place = free[place]
    return place


@inlined
def _fits(size: np.ndarray, left: np.ndarray) -> bool:
    fits = True
    for feature in range(len(left)):
        fits &= size[feature] <= left[feature]
    return fits


@compiled
def _fill_window(
    sizes: np.ndarray, capacity: np.ndarray, key: np.uint64, max_segments: int
) -> tuple[np.ndarray, np.ndarray]:
    """Each row takes the longest example that is left, and then again the longest that fits.

    That leaves the short examples for the last rows, which `max_segments` would leave mostly empty. So under that
    limit, each row also takes its share of the shortest.
    """
    count, totals = len(sizes), sizes.astype(np.int64).sum(0)
    # The feature that needs the most rows leads.
    main = np.argmax(totals // capacity)
    negated = -sizes[:, main].astype(np.int64)
    by_size = np.argsort(negated, kind="mergesort")
    negated, free, last = negated[by_size], np.arange(count + 1), count - 1
    taken, bounds, rows, done = np.empty(count, np.int64), np.zeros(count + 1, np.int64), 0, 0
    while done < count:
        left, place, tries = capacity.copy(), _next_free(free, 0), 0
        end = done + max_segments if max_segments else count
        # Capacity is reserved for two long examples that fill the row up.
        shortest = min((count - done) * capacity[main] // max(totals[main], 1), max_segments - 1) - 2
        while place < count and tries < _TRIES and done < end:
            chosen = place
            if shortest > 0 and done > bounds[rows]:
                while free[last] != last:
                    last -= 1
                chosen, shortest = last, shortest - 1
            if _fits(sizes[by_size[chosen]], left) or done == bounds[rows]:
                taken[done], done, free[chosen] = by_size[chosen], done + 1, chosen + 1
                for feature in range(len(capacity)):
                    left[feature] -= sizes[by_size[chosen], feature]
                totals[main] += negated[chosen]
                place, tries = max(place, np.searchsorted(negated, -left[main])), 0
            elif chosen == place:
                # Examples of like size follow each other, so the steps grow.
                place, tries = min(place + 1 + tries * tries // 16, count), tries + 1
            place = _next_free(free, place)
        rows += 1
        bounds[rows] = done
    # The rows were made from the longest examples to the shortest, which a model mustn't get to see.
    order, ends, done = np.empty(count, np.int64), np.empty(rows, np.int64), 0
    for index, row in enumerate(random_order(key, rows)):
        row_examples = np.sort(taken[bounds[row] : bounds[row + 1]])
        order[done : done + len(row_examples)] = row_examples
        ends[index] = done = done + len(row_examples)
    return order, ends


@compiled
def best_fit(
    sizes: np.ndarray,
    capacity: np.ndarray,
    rows_per_window: int,
    max_segments: int,
    before: int = 0,
    is_end: bool = True,
) -> tuple[np.ndarray, np.ndarray]:
    """Fills rows from one window of examples after another. With `rows_per_window` 0, all are one window.

    `sizes` may be a piece of the examples, with so many `before` it. Unless it `is_end`, a last window that isn't full
    is left out, and the next piece must begin with that.
    """
    order, bounds = np.empty(len(sizes), np.int64), np.zeros(len(sizes) + 1, np.int64)
    first, rows = 0, 0
    while first < len(sizes):
        end, used, is_full = first, np.zeros(len(capacity), np.int64), False
        while end < len(sizes) and not is_full:
            for feature in range(len(capacity)):
                used[feature] += sizes[end, feature]
                # Half a row is left for the gaps, which would otherwise open another row.
                is_full |= rows_per_window > 0 and 2 * used[feature] >= (2 * rows_per_window - 3) * capacity[feature]
            end += 1
        if not (is_full or is_end):
            break
        key = np.uint64(before + first + used.sum())
        window_order, ends = _fill_window(sizes[first:end], capacity, key, max_segments)
        order[first:end], bounds[rows + 1 : rows + 1 + len(ends)] = first + window_order, first + ends
        first, rows = end, rows + len(ends)
    return order[:first], bounds[: rows + 1].copy()
