"""Remembers the ids of recent words from batch to batch, as the libraries do. It changes no result.

A word's hash gives its row in a matrix, and a new word takes the row from the old. TensorFlow's mutable tables follow
pointers, which takes five times as long, and keep all other threads waiting while they insert.
"""

from collections.abc import Callable

import tensorflow as tf

from seqio_vocabs.graph.resources import variable
from seqio_vocabs.graph.rows import Rows, interleave, positions, spread, take

GraphEncoder = Callable[[tf.Tensor], Rows]

# A row is 32 int32: the word's bytes, a tag made of their number, the number of its ids, and the ids.
_WIDTH = 32
_WORD_BYTES = 60
_KEY_WIDTH = _WORD_BYTES // 4 + 1
_MAX_IDS = _WIDTH - _KEY_WIDTH - 1
_MAX_ROWS = 1 << 19
_ROWS_PER_TOKEN = 16


class GraphMemo:
    def __init__(self, vocab_size: int) -> None:
        self._size = min(_MAX_ROWS, _ROWS_PER_TOKEN * vocab_size)
        self._matrix = variable([self._size, _WIDTH])

    def around(self, encode: GraphEncoder, are_parts: bool = False) -> GraphEncoder:
        """A text can have other ids as a part of a word than standing alone, so the two are kept apart."""

        def remembering(words: tf.Tensor) -> Rows:
            count, sizes = tf.size(words), tf.strings.length(words)
            slots = tf.strings.to_hash_bucket_fast(words, self._size - are_parts)
            tags = -1 - sizes if are_parts else 1 + sizes
            keys = tf.concat([tf.io.decode_raw(words, tf.int32, fixed_length=_WORD_BYTES), tags[:, None]], 1)
            rows = tf.raw_ops.ResourceGather(resource=self._matrix, indices=slots, dtype=tf.int32)
            rows = tf.reshape(rows, [-1, _WIDTH])
            new = positions(tf.reduce_any(tf.not_equal(rows[:, :_KEY_WIDTH], keys), 1))
            # Every second row of `stored` is what lies between two words' ids.
            starts = tf.range(count) * _WIDTH + _KEY_WIDTH + 1
            splits = tf.concat([interleave(starts, starts + rows[:, _KEY_WIDTH]), [count * _WIDTH]], 0)
            stored = Rows(tf.reshape(rows, [-1]), splits)
            order = tf.range(count) * 2

            def with_new_words() -> Rows:
                ids = encode(take(words, new))
                fitting = positions((ids.lengths <= _MAX_IDS) & (take(sizes, new) <= _WORD_BYTES))
                self._write(slots, keys, new, ids, fitting)
                places = spread(new, tf.range(tf.size(new)) + 2 * count, count, 0)
                return stored.concat_rows(ids).pick(tf.maximum(order, places))

            return tf.cond(tf.size(new) > 0, with_new_words, lambda: stored.pick(order))

        return remembering

    def _write(self, slots: tf.Tensor, keys: tf.Tensor, new: tf.Tensor, ids: Rows, fitting: tf.Tensor) -> None:
        """No row is ever seen half written: this kernel locks the matrix, and is given each row once."""
        distinct, which = tf.unique(take(slots, take(new, fitting)))
        chosen = spread(which, fitting, tf.size(distinct), 0)
        ids = ids.pick(chosen)
        rows = tf.concat([tf.gather(keys, take(new, chosen)), ids.lengths[:, None], ids.padded(_MAX_IDS)], 1)
        tf.raw_ops.ResourceScatterNdUpdate(ref=self._matrix, indices=distinct[:, None], updates=rows, use_locking=True)
