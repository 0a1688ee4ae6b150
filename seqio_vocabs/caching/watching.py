"""Notices state and randomness in the user's code while a job runs, where its first records didn't show any."""

import threading
import time
from typing import Any

from seqio_vocabs.caching.cacheable import Cacheable
from seqio_vocabs.core.errors import DataError
from seqio_vocabs.sources import state

# A look that may be left out, and that isn't cheap, is taken only after so many times as long as the last one took.
_PATIENCE, _CHEAP_SECONDS = 20, 0.1


class Watch:
    """One process's watch over a Task's code. Make it before that code runs."""

    def __init__(self, task: Cacheable) -> None:
        self._task, self._lock = task, threading.Lock()
        self.is_needed = task.runs_users_code()
        self._code = task.code() if self.is_needed else {}
        self._changed: list[str] = []
        self._next_look = 0.0

    def changed(self) -> list[str]:
        """The names of the values in the code that have changed so far."""
        with self._lock:
            if self.is_needed and not self._changed:
                start = time.monotonic()
                try:
                    before, self._code = self._code, self._task.code()
                    self._changed = state.changes(before, self._code)
                except RuntimeError:  # Another thread added to a collection while it was described.
                    self._changed = ["a collection"]
                seconds = time.monotonic() - start
                self._next_look = start + _PATIENCE * seconds if seconds > _CHEAP_SECONDS else 0
            return self._changed

    def is_due(self) -> bool:
        """False while another look would take too much of the job's time, as it does for a large table."""
        return time.monotonic() >= self._next_look

    def random_state(self) -> Any:
        return state.random_state() if self.is_needed else None

    def check(self) -> None:
        """For a process that shares the job with others."""
        if changed := self.changed():
            raise needs_one_process(self._task.name, f"keeps state between records ({changed[0]})")


def needs_one_process(task_name: str, why: str) -> DataError:
    return DataError(
        f"The code of Task {task_name} {why}, so several workers wouldn't give what one process does.",
        "Pass --workers 1, without --pipeline_options. That runs it once on each record, in order.",
    )
