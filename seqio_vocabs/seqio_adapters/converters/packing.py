"""Packs a stream's examples into rows, a batch at a time.

Each way gives (examples, bounds): row i holds the examples from `bounds[i]` up to `bounds[i + 1]`.
"""

from collections.abc import Mapping

import numpy as np
import tensorflow as tf

from seqio_vocabs.graph.callbacks import call_python
from seqio_vocabs.graph.rows import Rows, flags_at, positions, take, walk
from seqio_vocabs.objectives.packing import plans
from seqio_vocabs.objectives.packing.format import RowFormat
from seqio_vocabs.seqio_adapters.stream.batches import Dataset, no_autograph, with_carry

ExampleRows = dict[str, Rows]


def pack_in_order(batches: Dataset, lengths: Mapping[str, int]) -> Dataset:
    """As SeqIO does: a row closes when the next example doesn't fit one of `lengths`.

    The open row carries over to the next batch, so no more space is wasted than by packing the whole stream at once.
    """

    def close_rows(examples: ExampleRows, is_last: tf.Tensor) -> tuple[tuple[ExampleRows, tf.Tensor], ExampleRows]:
        filled = positions(tf.add_n([examples[name].lengths for name in lengths]) > 0)
        count = tf.size(filled)
        # A feature that uses none of a row's capacity may have values even for an empty example.
        examples = {name: rows if name in lengths else rows.pick(filled) for name, rows in examples.items()}
        splits = {
            name: tf.concat([tf.gather(rows.splits, filled), rows.splits[-1:]], 0) if name in lengths else rows.splits
            for name, rows in examples.items()
        }
        # For each example, the first that wouldn't fit a row that begins with it.
        fitting = [
            tf.searchsorted(splits[name], splits[name] + length, "right") - 1 for name, length in lengths.items()
        ]
        bounds = tf.concat([walk(tf.reduce_min(fitting, 0), tf.zeros([1], tf.int32), count), [count]], 0)
        bounds = bounds[: tf.maximum(tf.size(bounds) - tf.cast(~is_last, tf.int32), 1)]
        closed, left = {}, {}
        for name, rows in examples.items():
            end = splits[name][bounds[-1]]
            closed[name] = Rows(rows.values[:end], splits[name][: bounds[-1] + 1])
            left[name] = Rows(rows.values[end:], splits[name][bounds[-1] :] - end)
        return (closed, bounds), left

    return _without_empty(with_carry(batches, close_rows))


def pack_by_plan(batches: Dataset, format: RowFormat, examples_at_once: int) -> Dataset:
    """Collects a window of examples, and fills rows from it. Python plans them, from their sizes alone.

    A window ends only after a multiple of `examples_at_once`, so that smaller batches give the same rows.
    """
    lengths, max_segments = format.capacity, format.max_segments or 0
    capacity = np.array(list(lengths.values()), np.int64)
    window = plans.window_rows(capacity)

    def plan(sizes: np.ndarray, is_last: np.ndarray) -> list[np.ndarray]:
        filled, used = np.flatnonzero(sizes.any(1)), len(sizes)
        windows = int((sizes.sum(0) // (window * capacity)).max())
        if not (is_last or (windows and not len(sizes) % examples_at_once)):
            return [np.zeros(0, np.int32), np.zeros(1, np.int32), np.zeros(1, np.int32)]
        if format.packing == "best_fit":
            # All that has arrived is one window. At the end of the data, a separate window would be too small to fill
            # rows.
            order, bounds = plans.best_fit(sizes[filled], capacity, 0 if windows < 4 else 2 * window, max_segments)
        else:
            bounds = plans.sequential(sizes[filled], capacity, max_segments)
            if not is_last:  # The last row stays open.
                bounds, used = bounds[:-1], filled[bounds[-2]]
            order = np.arange(bounds[-1])
        return [filled[order].astype(np.int32), bounds.astype(np.int32), np.array([used], np.int32)]

    def close_rows(examples: ExampleRows, is_last: tf.Tensor) -> tuple[tuple[ExampleRows, tf.Tensor], ExampleRows]:
        sizes = tf.stack([examples[name].lengths for name in lengths], 1)
        order, bounds, used = call_python(plan, [sizes, is_last], [tf.int32] * 3)
        left = {
            name: Rows(rows.values[rows.splits[used[0]] :], rows.splits[used[0] :] - rows.splits[used[0]])
            for name, rows in examples.items()
        }
        return ({name: rows.pick(order) for name, rows in examples.items()}, bounds), left

    return _without_empty(with_carry(batches, close_rows))


def pack_by_cutting(batches: Dataset, name: str, length: int, first_inputs: str, max_segments: int | None) -> Dataset:
    """Cuts examples at the rows' ends. A piece that goes on from the last row has that row's last target as input."""

    def plan(splits: np.ndarray, is_last: np.ndarray) -> list[np.ndarray]:
        """Where the rows begin, and where those that close end. The last stays open."""
        cuts = plans.cuts(np.unique(splits).astype(np.int64), length, max_segments).astype(np.int32)
        return [cuts[:-1], cuts if is_last or len(cuts) == 1 else cuts[:-1]]

    def close_rows(examples: ExampleRows, is_last: tf.Tensor) -> tuple[tuple[ExampleRows, tf.Tensor], ExampleRows]:
        ids, old_splits = examples[name]
        total = tf.size(ids)
        if max_segments:
            row_starts, cuts = (tf.reshape(x, [-1]) for x in call_python(plan, [old_splits, is_last], [tf.int32] * 2))
            end = cuts[-1]
        else:
            end = tf.where(is_last, total, total // length * length)
            row_starts = tf.range(0, total, length)
            cuts = tf.concat([row_starts[: (end + length - 1) // length], [end]], 0)
        splits = positions(flags_at(tf.concat([old_splits, row_starts], 0), total + 1))
        owners = tf.searchsorted(old_splits, splits[:-1], "right") - 1
        begins = tf.equal(take(old_splits, owners), splits[:-1])
        firsts = tf.where(
            begins, take(examples[first_inputs].values, owners), take(ids, tf.maximum(splits[:-1] - 1, 0))
        )
        bounds = tf.searchsorted(splits, cuts)
        count = bounds[-1]
        closed = {key: Rows(rows.values[:end], splits[: count + 1]) for key, rows in examples.items()}
        left = {key: Rows(rows.values[end:], splits[count:] - end) for key, rows in examples.items()}
        closed[first_inputs], left[first_inputs] = Rows.one_each(firsts[:count]), Rows.one_each(firsts[count:])
        return (closed, bounds), left

    return _without_empty(with_carry(batches, close_rows))


def _without_empty(packed: Dataset) -> Dataset:
    return packed.filter(no_autograph(lambda _, bounds: tf.size(bounds) > 1))
