"""The TensorFlow version of `IdFilter`."""

import tensorflow as tf

from seqio_vocabs.graph.resources import constant
from seqio_vocabs.graph.rows import Rows, offsets, repeat, take
from seqio_vocabs.tokenizer.id_filter import IdFilter


def filter_ids(id_filter: IdFilter, ids: Rows, truncate_at_eos: bool) -> Rows:
    roles, values = id_filter.roles, tf.cast(ids.values, tf.int64)
    shown = take(constant(id_filter.table), tf.clip_by_value(values, 0, len(id_filter.table) - 1))
    keep = (values >= 0) & (shown >= 0)
    if truncate_at_eos and roles.eos is not None:
        is_eos = tf.equal(values, roles.eos)
        if roles.eos == roles.bos:
            is_eos &= ~ids.is_start()
        seen = offsets(tf.cast(is_eos, tf.int32))
        keep &= tf.equal(seen[1:], repeat(take(seen, ids.splits[:-1]), ids.lengths))
    return Rows(shown, ids.splits).keep(keep)
