"""Counts in the graph. A variable needs no Python callback, so it also runs on tf.data service."""

import tensorflow as tf

from seqio_vocabs.core.errors import remember
from seqio_vocabs.objectives import fitting


def counters(size: int) -> tf.Variable:
    with tf.init_scope(), tf.device("cpu"):
        return tf.Variable([0] * size, dtype=tf.int64, trainable=False)


def add_and_see_first(counts: tf.Variable, new: tf.Tensor) -> tf.Tensor:
    """Adds `new`, and returns for each count whether this has taken it above 0."""
    return (new > 0) & tf.equal(counts.assign_add(new, use_locking=True), new)


class Progress:
    """Stops an endless stream in which a step drops everything, since that would never give an example."""

    def __init__(self, task_name: str) -> None:
        self._message = remember(fitting.all_dropped_error(task_name))
        # The examples and the batches so far.
        self._counts = counters(2)

    def check(self, is_kept: tf.Tensor) -> None:
        kept, batches = tf.unstack(self._counts.assign_add([tf.math.count_nonzero(is_kept), 1], use_locking=True))
        tf.Assert((kept > 0) | (batches < fitting.EMPTY_BATCHES), [self._message])
