"""Makes batches of single records, bounded by bytes as well as by their number."""

from typing import Any

import tensorflow as tf

from seqio_vocabs.seqio_adapters.stream.batches import Dataset, map_batches, no_autograph

# A step of tf.data costs as much as several short records do, so sizes are added up for this many at a time.
RECORDS_PER_STEP = 8


def bounded_batches(records: Dataset, max_records: int, max_bytes: int, step: int = RECORDS_PER_STEP) -> Dataset:
    """`ragged_batch(max_records)`, but a batch ends once it has `max_bytes`. It may pass them by `step` records."""
    groups = records.ragged_batch(step)
    spec = groups.element_spec

    def add(state: Any, element: Any) -> tuple[Any, Any]:
        (held, count, size), (group, is_last) = state, element
        # A list of tensors grows without copying them.
        held = [tf.raw_ops.TensorListPushBack(input_handle=x, tensor=t) for x, t in zip(held, group[0], strict=True)]
        count, size = count + group[1], size + group[2]
        is_full = (count >= max_records) | (size >= max_bytes) | is_last
        left = tf.cond(is_full, nothing, lambda: (held, count, size))
        return left, (tuple(held), is_full & (count > 0))

    def nothing() -> Any:
        lists = [tf.raw_ops.EmptyTensorList(element_shape=-1, max_num_elements=-1, element_dtype=t) for t in dtypes]
        return lists, tf.constant(0, tf.int64), tf.constant(0, tf.int64)

    def joined(held: Any, _: tf.Tensor) -> Any:
        tensors = (
            tf.raw_ops.TensorListConcatV2(input_handle=x, element_shape=-1, leading_dims=[], element_dtype=dtype)[0]
            for x, dtype in zip(held, dtypes, strict=True)
        )
        return tf.nest.map_structure(lambda leaf: _from_parts(tensors, leaf), spec)

    measured = groups.map(no_autograph(lambda *group: (_measured(group), False)), synchronous=True)
    parts = measured.element_spec[0][0]
    dtypes = [part.dtype for part in parts]
    empty = tuple(tf.zeros([0, *part.shape[1:]], part.dtype) for part in parts), *nothing()[1:]
    ended = measured.concatenate(Dataset.from_tensors((empty, True)))
    start = nothing()
    scanned = ended.scan((tuple(start[0]), *start[1:]), no_autograph(lambda *args: _as_tuples(add(*args))))
    return map_batches(scanned.filter(no_autograph(lambda _, is_full: is_full)), joined)


def _as_tuples(value: Any) -> Any:
    return tuple(map(_as_tuples, value)) if isinstance(value, list | tuple) else value


def _measured(group: Any) -> tuple[tuple[tf.Tensor, ...], tf.Tensor, tf.Tensor]:
    """The tensors that hold a few records, which can be joined along their first axis; their number; their bytes."""
    leaves = tf.nest.flatten(group)
    parts = [
        part
        for leaf in leaves
        for part in ((leaf.flat_values, *leaf.nested_row_lengths()) if isinstance(leaf, tf.RaggedTensor) else (leaf,))
    ]
    sizes = [
        tf.reduce_sum(tf.cast(tf.strings.length(part), tf.int64))
        if part.dtype == tf.string
        else tf.size(part, tf.int64) * part.dtype.size
        for part in parts
    ]
    first = leaves[0]
    count = first.nrows(tf.int64) if isinstance(first, tf.RaggedTensor) else tf.shape(first, tf.int64)[0]
    return tuple(parts), count, tf.add_n(sizes)


def _from_parts(tensors: Any, spec: tf.TensorSpec | tf.RaggedTensorSpec) -> tf.Tensor | tf.RaggedTensor:
    if isinstance(spec, tf.TensorSpec):
        return tf.ensure_shape(next(tensors), spec.shape)
    values = tf.ensure_shape(next(tensors), [None, *spec.shape[spec.ragged_rank + 1 :]])
    lengths = [tf.reshape(next(tensors), [-1]) for _ in range(spec.ragged_rank)]
    return tf.RaggedTensor.from_nested_row_lengths(values, lengths, validate=False)
