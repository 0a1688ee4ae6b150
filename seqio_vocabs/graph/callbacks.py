"""Calls Python from a graph."""

import atexit
import time
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from seqio_vocabs.core.errors import Error, remember

_POLL_SECONDS = 0.1
_IDLE_CPU_SECONDS = 0.005
# No step between two calls takes longer than this.
_QUIET_SECONDS = 5
_MAX_WAIT_SECONDS = 60

_running: list[None] = []
_last_call = -float("inf")


def call_python(function: Callable[..., Any], inputs: list[tf.Tensor], dtypes: list[tf.DType]) -> list[tf.Tensor]:
    """Calls a function that returns vectors. Declared stateless, it lets an iterator be checkpointed."""

    def watched(*arguments: Any) -> Any:
        global _last_call
        _running.append(None)
        try:
            return function(*arguments)
        except Error as error:
            remember(error)
            raise
        finally:
            _last_call = time.monotonic()
            _running.pop()

    results = tf.nest.flatten(tf.numpy_function(watched, inputs, dtypes, stateful=False))
    return [tf.reshape(result, [-1]) for result in results]


@atexit.register
def _wait_for_read_ahead() -> None:
    """Waits for tf.data's threads at exit. Python stops one that calls it then, and its iterator would hang."""
    deadline = time.monotonic() + _MAX_WAIT_SECONDS
    while (_running or time.monotonic() < _last_call + _QUIET_SECONDS) and time.monotonic() < deadline:
        cpu_seconds = time.process_time()
        time.sleep(_POLL_SECONDS)
        if not _running and time.process_time() - cpu_seconds < _IDLE_CPU_SECONDS:
            return
