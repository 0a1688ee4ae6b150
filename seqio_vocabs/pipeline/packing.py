"""Packs examples into rows in their order, as SeqIO does, but a batch at a time."""

from collections.abc import Mapping

import tensorflow as tf

from seqio_vocabs.graph.rows import Rows, positions, walk
from seqio_vocabs.pipeline.batches import Dataset, no_autograph, with_carry

Examples = dict[str, Rows]


def pack(batches: Dataset, lengths: Mapping[str, int]) -> Dataset:
    """Gives (examples, bounds): row i holds the examples from `bounds[i]` up to `bounds[i + 1]`.

    A row closes when the next example doesn't fit one of `lengths`. The open row carries over to the next batch,
    so no more room is wasted than by packing the whole stream at once.
    """

    def close_rows(examples: Examples, is_last: tf.Tensor) -> tuple[tuple[Examples, tf.Tensor], Examples]:
        filled = positions(tf.add_n([examples[name].lengths for name in lengths]) > 0)
        count = tf.size(filled)
        # A feature that takes no room may have values even for an empty example.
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

    return with_carry(batches, close_rows).filter(no_autograph(lambda _, bounds: tf.size(bounds) > 1))
