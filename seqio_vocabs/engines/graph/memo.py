"""Remembers the ids of recent words from batch to batch, as the libraries do. It changes no result."""

from collections.abc import Callable

import tensorflow as tf

from seqio_vocabs.engines.graph.resources import mutable_table
from seqio_vocabs.rows import Rows, interleave, positions, spread, take

Encoder = Callable[[tf.Tensor], Rows]

_MAX_WORD_BYTES = 96
_MAX_IDS = 15
# About 50 MB. When it is full it starts anew, and so follows the data.
_MAX_WORDS = 250_000
_WIDTH = 1 + _MAX_IDS


class Memo:
    def __init__(self) -> None:
        # By word, the number of its ids and then the ids.
        self._table = mutable_table([-1] * _WIDTH)

    def around(self, encode: Encoder) -> Encoder:
        def remembering(words: tf.Tensor) -> Rows:
            entries = tf.reshape(self._table.lookup(words), [-1])
            count = tf.size(words)
            lengths, starts = entries[::_WIDTH], tf.range(count) * _WIDTH + 1
            # Every second row is the unused end of an entry.
            stored = Rows(
                entries, tf.concat([interleave(starts, starts + tf.maximum(lengths, 0)), [count * _WIDTH]], 0)
            )
            order, new = tf.range(count) * 2, positions(lengths < 0)

            def with_new_words() -> Rows:
                unknown = take(words, new)
                ids = encode(unknown)
                self._remember(unknown, ids)
                return stored.then(ids).pick(
                    tf.maximum(order, spread(new, tf.range(tf.size(new)) + 2 * count, count, 0))
                )

            return tf.cond(tf.size(new) > 0, with_new_words, lambda: stored.pick(order))

        return remembering

    def _remember(self, words: tf.Tensor, ids: Rows) -> None:
        short = positions((ids.lengths <= _MAX_IDS) & (tf.strings.length(words) <= _MAX_WORD_BYTES))[:_MAX_WORDS]
        ids = ids.pick(short)
        entries = tf.concat([ids.lengths[:, None], ids.padded(_MAX_IDS)], 1)
        words, handle = take(words, short), self._table.resource_handle
        tf.cond(
            self._table.size() > _MAX_WORDS,
            lambda: tf.raw_ops.LookupTableImportV2(table_handle=handle, keys=words, values=entries),
            lambda: tf.raw_ops.LookupTableInsertV2(table_handle=handle, keys=words, values=entries),
        )
