"""Ending, splitting and slicing batches of ids."""

from collections.abc import Collection

import seqio
import tensorflow as tf

from seqio_vocabs.core.errors import DataError, remember
from seqio_vocabs.graph.rows import Rows, following, ranges, take
from seqio_vocabs.objectives.base import LOSS_MASK
from seqio_vocabs.seqio_adapters.stream.batches import Batch, as_rows


def append_eos(ids: tf.Tensor | tf.RaggedTensor, vocabulary: seqio.Vocabulary) -> tf.RaggedTensor:
    """Ends every innermost row in EOS."""
    if vocabulary.eos_id is None:
        raise DataError(
            f"{vocabulary} has no EOS to end a text with.", "Name one with eos_token, or set add_eos=False."
        )
    if ids.shape.rank > 2:
        ids = ids if isinstance(ids, tf.RaggedTensor) else tf.RaggedTensor.from_tensor(ids)
        return ids.with_values(append_eos(ids.values, vocabulary))
    rows = as_rows(ids)
    return rows.concat_columns(Rows.one_each(tf.fill([rows.nrows], tf.cast(vocabulary.eos_id, ids.dtype)))).ragged()


def without_last(ids: tf.Tensor | tf.RaggedTensor, id: int) -> tf.Tensor | tf.RaggedTensor:
    """Takes `id` off the end of every innermost row that ends in it."""
    if ids.shape.rank == 1:
        return ids[: tf.size(ids) - tf.math.count_nonzero(ids[-1:] == id, dtype=tf.int32)]
    if ids.shape.rank > 2:
        return ids.with_values(without_last(ids.values, id))
    rows = as_rows(ids)
    is_last = following(rows.is_start(), True)
    return rows.keep(~(is_last & (rows.values == id))).ragged()


def chunks(rows: Rows, length: int) -> tuple[Rows, tf.Tensor]:
    """Each row in pieces of at most `length`, and the row that each piece is from."""
    starts = ranges(rows.splits[:-1], rows.splits[1:], length)
    return Rows(rows.values, tf.concat([starts.values, rows.splits[-1:]], 0)), starts.row_ids


def split_long(batch: Batch, feature: str, length: int, aligned: Collection[str] = (LOSS_MASK,)) -> Batch:
    """The `aligned` features have a value for each token, and are split too. The text goes, and the others repeat."""
    rows = as_rows(batch[feature])
    pieces, origins = chunks(rows, length)
    split = {feature: pieces.ragged()}
    for name in sorted(batch.keys() - {feature, f"{feature}_pretokenized"}):
        if name in aligned:
            values = as_rows(batch[name])
            error = DataError(f"An example's {name} isn't as long as its {feature}.", "Give it a value for each token.")
            with tf.control_dependencies([tf.Assert(tf.reduce_all(values.splits == rows.splits), [remember(error)])]):
                split[name] = Rows(tf.identity(values.values), pieces.splits).ragged()
        else:
            split[name] = tf.gather(batch[name], origins)
    return split


def slices(rows: Rows, starts: tf.Tensor | int, ends: tf.Tensor) -> Rows:
    """`row[start:end]` of each row, for bounds that lie within it."""
    places = ranges(rows.splits[:-1] + starts, rows.splits[:-1] + ends)
    return Rows(take(rows.values, places.values), places.splits)


def shortened(rows: Rows, length: int, keeps_last: bool) -> Rows:
    """Each row cut to `length`. With `keeps_last`, its last id, such as an EOS, stays."""
    lengths = tf.minimum(rows.lengths, length)
    if not keeps_last:
        return slices(rows, 0, lengths)
    last = tf.minimum(lengths, 1)
    return slices(rows, 0, lengths - last).concat_columns(slices(rows, rows.lengths - last, rows.lengths))
