"""Ragged rows as flat values and int32 splits, and the few fast operations on them that everything else uses."""

from collections.abc import Callable
from typing import NamedTuple

import tensorflow as tf


class Rows(NamedTuple):
    values: tf.Tensor
    splits: tf.Tensor

    @classmethod
    def from_lengths(cls, values: tf.Tensor, lengths: tf.Tensor) -> "Rows":
        return cls(values, offsets(lengths))

    @classmethod
    def of(cls, ragged: tf.RaggedTensor) -> "Rows":
        return cls(ragged.values, tf.cast(ragged.row_splits, tf.int32))

    @classmethod
    def one_each(cls, values: tf.Tensor) -> "Rows":
        return cls(values, tf.range(tf.size(values) + 1))

    @classmethod
    def single(cls, values: tf.Tensor) -> "Rows":
        return cls(values, tf.stack([0, tf.size(values)]))

    @property
    def lengths(self) -> tf.Tensor:
        return self.splits[1:] - self.splits[:-1]

    @property
    def nrows(self) -> tf.Tensor:
        return tf.size(self.splits) - 1

    @property
    def row_ids(self) -> tf.Tensor:
        return repeat(tf.range(self.nrows), self.lengths)

    def ragged(self) -> tf.RaggedTensor:
        return tf.RaggedTensor.from_row_splits(self.values, tf.cast(self.splits, tf.int64), validate=False)

    def padded(self, width: int, padding: int = 0) -> tf.Tensor:
        """Returns the rows as a padded matrix, [rows, width]."""
        dense = tf.raw_ops.RaggedTensorToTensor(
            shape=tf.stack([self.nrows, width]),
            values=self.values,
            default_value=tf.constant(padding, self.values.dtype),
            row_partition_tensors=[self.splits],
            row_partition_types=["ROW_SPLITS"],
        )
        return tf.ensure_shape(dense, [None, width])

    def pick(self, indices: tf.Tensor) -> "Rows":
        splits, values = tf.raw_ops.RaggedGather(
            params_nested_splits=[self.splits], params_dense_values=self.values, indices=indices, OUTPUT_RAGGED_RANK=1
        )
        return Rows(values, splits[0])

    def grouped(self, splits: tf.Tensor) -> "Rows":
        """Joins the rows between each two of `splits` into one."""
        return Rows(self.values, take(self.splits, splits))

    def concat_rows(self, other: "Rows") -> "Rows":
        splits = tf.concat([self.splits, other.splits[1:] + tf.size(self.values)], 0)
        return Rows(tf.concat([self.values, other.values], 0), splits)

    def concat_columns(self, other: "Rows") -> "Rows":
        """Each row followed by the same row of `other`."""
        numbers = tf.range(self.nrows)
        return (
            self.concat_rows(other)
            .pick(interleave(numbers, numbers + self.nrows))
            .grouped(tf.range(self.nrows + 1) * 2)
        )

    def replaced(self, indices: tf.Tensor, rows: "Rows", which: tf.Tensor) -> "Rows":
        """With row `which[i]` of `rows` in place of row `indices[i]`."""
        count = self.nrows
        return self.concat_rows(rows).pick(tf.maximum(tf.range(count), spread(indices, which + count, count, 0)))

    def keep(self, mask: tf.Tensor) -> "Rows":
        kept = positions(mask)
        return Rows(take(self.values, kept), tf.searchsorted(kept, self.splits))

    def is_start(self) -> tf.Tensor:
        """For each value, whether it is the first of its row."""
        return flags_at(self.splits, tf.size(self.values) + 1)[:-1]


def take(vector: tf.Tensor, indices: tf.Tensor) -> tf.Tensor:
    """`tf.gather` for vectors, whose kernel takes three times as long as this one."""
    return tf.raw_ops.GatherNd(params=vector, indices=tf.expand_dims(indices, 1))


def spread(indices: tf.Tensor, values: tf.Tensor | bool, size: tf.Tensor, fill: tf.Tensor | int) -> tf.Tensor:
    """A vector with `values` at `indices` and `fill` elsewhere. The scatter kernels take ten times as long."""
    dense = tf.raw_ops.SparseToDense(
        sparse_indices=indices, output_shape=[size], sparse_values=values, default_value=fill, validate_indices=False
    )
    return tf.reshape(dense, [-1])


def put(vector: tf.Tensor, indices: tf.Tensor, values: tf.Tensor) -> tf.Tensor:
    return tf.tensor_scatter_nd_update(vector, tf.expand_dims(indices, 1), values)


def positions(mask: tf.Tensor) -> tf.Tensor:
    return tf.cast(tf.reshape(tf.where(mask), [-1]), tf.int32)


def flags_at(indices: tf.Tensor, size: tf.Tensor) -> tf.Tensor:
    return spread(indices, True, size, False)


def offsets(lengths: tf.Tensor) -> tf.Tensor:
    return tf.concat([[0], tf.cumsum(lengths)], 0)


def ranges(starts: tf.Tensor, ends: tf.Tensor, step: int = 1) -> Rows:
    splits, values = tf.raw_ops.RaggedRange(starts=starts, limits=ends, deltas=step, Tsplits=tf.int32)
    return Rows(values, splits)


def repeat(values: tf.Tensor, counts: tf.Tensor) -> tf.Tensor:
    """`tf.repeat` for int32 vectors, in memory that grows with the result and not with the largest count."""
    splits = offsets(counts)
    return ranges(splits[:-1] + values, splits[1:] + values).values - tf.range(splits[-1])


def interleave(first: tf.Tensor, second: tf.Tensor) -> tf.Tensor:
    return tf.reshape(tf.stack([first, second], axis=1), [-1])


def previous(vector: tf.Tensor, fill: object) -> tf.Tensor:
    return tf.concat([tf.constant([fill], vector.dtype), vector], 0)[:-1]


def following(vector: tf.Tensor, fill: object) -> tf.Tensor:
    return tf.concat([vector, tf.constant([fill], vector.dtype)], 0)[1:]


def either(mask: tf.Tensor, if_true: Callable[[tf.Tensor], Rows], if_false: Callable[[tf.Tensor], Rows]) -> Rows:
    """One row for each entry of `mask`. Each function gets the indices of its share."""
    chosen, others = positions(mask), positions(~mask)
    return (
        if_true(chosen).concat_rows(if_false(others)).pick(tf.math.invert_permutation(tf.concat([chosen, others], 0)))
    )


def walk(jump: tf.Tensor, starts: tf.Tensor, end: tf.Tensor) -> tf.Tensor:
    """Sorted, every index met by following `jump` from `starts`, apart from `end`, which jumps to itself.

    The paths must not meet before `end`. The stride doubles each round, so a path of n steps takes log n rounds.
    """

    def double(met: tf.Tensor, jump: tf.Tensor, _: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
        further = take(jump, met)
        further = take(further, positions(tf.not_equal(further, end)))
        return tf.concat([met, further], 0), take(jump, jump), tf.size(further) > 0

    vector = tf.TensorShape([None])
    met, _, _ = tf.while_loop(
        lambda _met, _jump, more: more,
        double,
        (take(starts, positions(tf.not_equal(starts, end))), jump, tf.constant(True)),
        shape_invariants=(vector, vector, tf.TensorShape([])),
    )
    return positions(flags_at(met, tf.size(jump)))
