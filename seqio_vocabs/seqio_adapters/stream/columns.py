"""Takes batches from tensors to NumPy's blocks and back."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import tensorflow as tf

from seqio_vocabs.core.ragged import Column
from seqio_vocabs.graph.callbacks import call_python
from seqio_vocabs.seqio_adapters.stream.batches import Batch
from seqio_vocabs.sources.source import Block


def columns_in(batch: Batch) -> dict[str, Column]:
    return {name: Column(feature.dtype.name, feature.shape.rank - 1) for name, feature in batch.items()}


def flat_tensors(feature: tf.Tensor | tf.RaggedTensor) -> list[tf.Tensor]:
    """A feature as core/ragged.py lays it out."""
    if feature.shape.rank == 1:
        return [feature]
    if not isinstance(feature, tf.RaggedTensor):
        feature = tf.RaggedTensor.from_tensor(feature, ragged_rank=feature.shape.rank - 1)
    elif (dense_axes := feature.flat_values.shape.rank - 1) > 0:
        inner = tf.RaggedTensor.from_tensor(
            feature.flat_values, ragged_rank=dense_axes, row_splits_dtype=feature.row_splits.dtype
        )
        feature = feature.with_flat_values(inner)
    return [feature.flat_values, *feature.nested_row_lengths()]


def dtypes_of(columns: Mapping[str, Column]) -> list[tf.DType]:
    return [dtype for column in columns.values() for dtype in (tf.as_dtype(column.dtype), *[tf.int64] * column.rank)]


def arrays_of(block: Block, columns: Mapping[str, Column]) -> list[Any]:
    return [array for name in columns for array in block[name]]


def batch_of(tensors: Sequence[tf.Tensor], columns: Mapping[str, Column]) -> Batch:
    rest = iter(tensors)
    return {
        name: tf.RaggedTensor.from_nested_row_lengths(next(rest), [next(rest) for _ in range(rank)], validate=False)
        for name, (_, rank) in columns.items()
    }


def map_in_python(
    function: Callable[..., Block], batch: Batch, columns: Mapping[str, Column], *extra: tf.Tensor
) -> Batch:
    """`function(block, *extra)` on the batch as a block. It returns a block with `columns`."""
    flat = {name: flat_tensors(feature) for name, feature in batch.items()}
    widths = {name: len(tensors) for name, tensors in flat.items()}

    def call(*arrays: Any) -> list[Any]:
        rest = iter(arrays)
        block = {name: [next(rest) for _ in range(width)] for name, width in widths.items()}
        return arrays_of(function(block, *rest), columns)

    inputs = [tensor for tensors in flat.values() for tensor in tensors]
    return batch_of(call_python(call, [*inputs, *extra], dtypes_of(columns)), columns)
