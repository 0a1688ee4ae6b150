"""Ending, splitting and truncating batches of ids."""

import numbers
from collections.abc import Mapping
from typing import Any

import seqio
import tensorflow as tf

from seqio_vocabs.data.batches import Batch, as_rows
from seqio_vocabs.errors import DataError
from seqio_vocabs.once import lazy
from seqio_vocabs.rows import Rows, ranges, take


def length_of(sequence_length: Mapping[str, Any] | None, feature: str) -> int:
    length = (sequence_length or {}).get(feature)
    if not isinstance(length, numbers.Integral) or int(length) < 1:
        raise DataError(f"This objective needs a length for {feature!r}, and got {sequence_length}. Add one.")
    return int(length)


def append_eos(ids: tf.Tensor | tf.RaggedTensor, vocabulary: seqio.Vocabulary) -> tf.RaggedTensor:
    """Ends every innermost row in EOS."""
    if vocabulary.eos_id is None:
        raise DataError(f"{vocabulary} has no EOS to end a text with. Name one with eos_token, or set add_eos=False.")
    if ids.shape.rank > 2:
        ids = ids if isinstance(ids, tf.RaggedTensor) else tf.RaggedTensor.from_tensor(ids)
        return ids.with_values(append_eos(ids.values, vocabulary))
    rows = as_rows(ids)
    return rows.beside(Rows.one_each(tf.fill([rows.nrows], tf.cast(vocabulary.eos_id, ids.dtype)))).ragged()


def chunks(rows: Rows, length: int) -> tuple[Rows, tf.Tensor]:
    """Each row in pieces of at most `length`, and the row that each piece is from."""
    starts = ranges(rows.splits[:-1], rows.splits[1:], length)
    return Rows(rows.values, tf.concat([starts.values, rows.splits[-1:]], 0)), starts.row_ids


def split_long(batch: Batch, feature: str, length: int) -> Batch:
    pieces, origins = chunks(as_rows(batch[feature]), length)
    others = batch.keys() - {feature, f"{feature}_pretokenized"}
    return {feature: pieces.ragged()} | {name: tf.gather(batch[name], origins) for name in sorted(others)}


def slices(rows: Rows, starts: tf.Tensor | int, ends: tf.Tensor) -> Rows:
    """`row[start:end]` of each row, for bounds that lie within it."""
    places = ranges(rows.splits[:-1] + starts, rows.splits[:-1] + ends)
    return Rows(take(rows.values, places.values), places.splits)


def _shorten(rows: Rows, length: int, keep_last: bool) -> Rows:
    lengths = tf.minimum(rows.lengths, length)
    if not keep_last:
        return slices(rows, 0, lengths)
    last = tf.minimum(lengths, 1)
    return slices(rows, 0, lengths - last).beside(slices(rows, rows.lengths - last, rows.lengths))


class Truncation:
    """Cuts features to their lengths, counts what is lost, and says so the first time."""

    def __init__(self, task_name: str) -> None:
        self._task_name = task_name

    @lazy
    def counts(self) -> tf.Variable:
        """Examples and tokens. A variable needs no Python callback, so it also runs on tf.data service."""
        with tf.init_scope(), tf.device("cpu"):
            return tf.Variable([0, 0], dtype=tf.int64, trainable=False)

    def __call__(self, batch: Batch, lengths: Mapping[str, Any], keeps_eos: Mapping[str, bool]) -> Batch:
        """A list of lengths gives one for each axis. The features that `keeps_eos` names are counted."""
        cut = dict(batch)
        for name in lengths.keys() & batch.keys():
            limits = [int(lengths[name])] if isinstance(lengths[name], numbers.Integral) else lengths[name] or []
            ids = batch[name]
            if ids.shape.rank == 3 and limits:
                ids, limits = ids[:, : limits[0]], limits[1:]
            if limits:
                inner = as_rows(ids.values if ids.shape.rank == 3 else ids)
                inner = _shorten(inner, limits[0], keeps_eos.get(name, False)).ragged()
                ids = ids.with_values(inner) if ids.shape.rank == 3 else inner
            cut[name] = ids
        lost = sum(_sizes(batch[name]) - _sizes(cut[name]) for name in keeps_eos)
        new = tf.stack([tf.math.count_nonzero(lost), tf.reduce_sum(lost)])
        notice = f"seqio_vocabs: Task {self._task_name} truncates examples to {dict(lengths)}. See task.counts()."
        is_first = (new[0] > 0) & tf.equal(self.counts.assign_add(new, use_locking=True)[0], new[0])
        tf.cond(is_first, lambda: tf.print(notice), tf.no_op)
        return cut


def _sizes(ids: tf.RaggedTensor) -> tf.Tensor:
    return ids.merge_dims(1, -1).row_lengths()
