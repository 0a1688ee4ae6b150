"""An iterator over a deterministic dataset's batches."""

import collections
import json
import os
from collections.abc import Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, Protocol, Self

from seqio_vocabs.core.errors import DataError
from seqio_vocabs.deterministic.resuming import Versions
from seqio_vocabs.deterministic.stage import whole_number
from seqio_vocabs.packing.features import Rows

_READS_AHEAD, _REMOTE_READS_AHEAD = 2, 6


class Steps(Protocol):
    """What the iterator needs of its dataset."""

    @property
    def _versions(self) -> Versions: ...
    def count_steps(self, batch_size: int | None = None) -> int | None: ...
    def read_steps(
        self, first: int, count: int, batch_size: int | None = None, shard_info: Any = None
    ) -> list[Rows]: ...
    def _steps_at_once(self, first: int, batch_size: int | None, shard_info: Any) -> int: ...
    def _state_at(self, step: int, batch_size: int | None) -> dict[str, Any]: ...
    def _resumed(self, state: Mapping[str, Any], batch_size: int | None) -> "Steps": ...
    def _in_versions(self, versions: Versions) -> "Steps": ...
    def _resume_from_repr(self, saved: str) -> bool: ...


def resumed(rows: Steps, state: Mapping[str, Any] | str | bytes, batch_size: int | None) -> tuple[Steps, int]:
    """The dataset with the versions that a saved state names, and the state's step."""
    saved = json.loads(state) if isinstance(state, str | bytes) else state
    if not isinstance(saved, Mapping) or not {"format_version", "step"} <= saved.keys():
        raise DataError(f"{state!r:.80} isn't a state of these batches.", "Pass what get_state() returned.")
    return rows._resumed(saved, batch_size), saved["step"]


class Batches:
    """An iterator over one host's batches, which reads ahead on threads. `RowSource.batches` returns one.

    Attributes:
        step: The step of the next batch.
    """

    def __init__(self, rows: Steps, batch_size: int | None, shard_info: Any, step: int, is_remote: bool) -> None:
        self._rows, self._batch_size, self._shard_info = rows, batch_size, shard_info
        self._ahead = _REMOTE_READS_AHEAD if is_remote else _READS_AHEAD
        self._start(step)

    def _start(self, step: int) -> None:
        self._process, self._pool = os.getpid(), ThreadPoolExecutor(self._ahead, "seqio_vocabs")
        self._reads: collections.deque[Future[list[Rows]]] = collections.deque()
        self._go_to(step)

    def _go_to(self, step: int) -> None:
        step = whole_number("The step", step, 0)
        for read in self._reads:
            read.cancel()
        self._reads.clear()
        self._ready: collections.deque[Rows] = collections.deque()
        # The first read is of one step, which then comes at once.
        self.step, self._asked, self._growing = step, step, 1

    def _follow_fork(self) -> None:
        """A forked child has none of its parent's threads, and would wait for their reads forever."""
        if self._process != os.getpid():
            self._start(self.step)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Rows:
        self._follow_fork()
        if not self._ready:
            self._ask(1)
            if not self._reads:
                raise StopIteration
            try:
                self._ready.extend(self._reads.popleft().result())
            except BaseException:
                # A caller that continues after the error gets this step again, and not a later one.
                self._go_to(self.step)
                raise
            self._ask(self._ahead)
        self.step += 1
        return self._ready.popleft()

    def _ask(self, reads: int) -> None:
        settings, end = (self._batch_size, self._shard_info), self._rows.count_steps(self._batch_size)
        while len(self._reads) < reads and (end is None or self._asked < end):
            count = min(self._growing, self._rows._steps_at_once(self._asked, *settings))
            count = count if end is None else min(count, end - self._asked)
            self._reads.append(self._pool.submit(self._rows.read_steps, self._asked, count, *settings))
            self._asked, self._growing = self._asked + count, 4 * count

    def get_state(self) -> dict[str, Any]:
        """Returns the iterator's position: the next step, and the settings that decided the batches before it.

        The state can be written as JSON, and is the same on every host.
        """
        return self._rows._state_at(self.step, self._batch_size)

    def set_state(self, state: Mapping[str, Any] | str | bytes) -> None:
        """Moves to a saved position. The number of hosts may have changed since.

        The dataset may also have gained stages, at or after the saved step. Reading goes on with the same rows as
        before: the state gives its `order_version`, its `rows_version`, and any framing option that is unset here.

        Args:
            state: What `get_state` returned, or its JSON text.

        Raises:
            DataError: The data or the settings have changed, so that an earlier batch would differ. The message names
                the setting, both values, and the Stage that would make the change.
        """
        self._rows, step = resumed(self._rows, state, self._batch_size)
        self._follow_fork()
        self._go_to(step)

    def close(self) -> None:
        """Stops reading ahead."""
        if self._process == os.getpid():
            self._pool.shutdown(wait=False, cancel_futures=True)
