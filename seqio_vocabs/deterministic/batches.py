"""Goes through a host's batches: with an iterator of our own, or by step for Grain's and PyTorch's loaders."""

import collections
import os
from collections.abc import Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TYPE_CHECKING, Any, NamedTuple, Self

from seqio_vocabs.core.numbers import whole_number
from seqio_vocabs.deterministic.resuming import Repr, Versions
from seqio_vocabs.objectives.packing.features import RowArrays

if TYPE_CHECKING:
    from seqio_vocabs.deterministic.dataset import RowSource

_READS_AHEAD, _REMOTE_READS_AHEAD = 2, 6


class Batches:
    """An iterator over one host's batches, which reads ahead on threads. `RowSource.batches` returns one.

    Attributes:
        step: The step of the next batch.
    """

    def __init__(self, rows: "RowSource", batch_size: int | None, shard_info: Any, step: int, is_remote: bool) -> None:
        self._rows, self._batch_size, self._shard_info = rows, batch_size, shard_info
        self._ahead = _REMOTE_READS_AHEAD if is_remote else _READS_AHEAD
        self._start(step)

    def _start(self, step: int) -> None:
        self._process, self._pool = os.getpid(), ThreadPoolExecutor(self._ahead, "seqio_vocabs")
        self._reads: collections.deque[Future[list[RowArrays]]] = collections.deque()
        self._go_to(step)

    def _go_to(self, step: int) -> None:
        step = whole_number("The step", step, 0)
        for read in self._reads:
            read.cancel()
        self._reads.clear()
        self._ready: collections.deque[RowArrays] = collections.deque()
        # The first read is of one step, which then comes at once.
        self.step, self._asked, self._growing = step, step, 1

    def _follow_fork(self) -> None:
        """A forked child has none of its parent's threads, and would wait for their reads forever."""
        if self._process != os.getpid():
            self._start(self.step)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> RowArrays:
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
        self._rows, step = self._rows._resumed(state, self._batch_size)
        self._follow_fork()
        self._go_to(step)

    def close(self) -> None:
        """Stops reading ahead."""
        if self._process == os.getpid():
            self._pool.shutdown(wait=False, cancel_futures=True)


class _Key(NamedTuple):
    """A step with its versions. A loaded state may name other versions than the workers' dataset has."""

    step: int
    versions: Versions


class StepDataset:
    """One host's batches by step, for Grain or PyTorch's `DataLoader`. `RowSource.by_step` returns one.

    `steps[n]` is this host's part of the batch of step n. `len(steps)` is the number of steps, if that is finite.
    """

    def __init__(self, rows: "RowSource", batch_size: int | None, shard_info: Any) -> None:
        self._rows, self._batch_size, self._shard_info = rows, batch_size, shard_info

    def __repr__(self) -> str:
        """Grain's `DataLoader` compares this with the text in its saved state."""
        ending = f".by_step({self._batch_size})"
        text = Repr(repr(self._rows) + ending)
        text.resume = lambda saved: saved.endswith(ending) and self._rows._resume_from_repr(saved.removesuffix(ending))
        return text

    def __getitem__(self, key: int | _Key) -> RowArrays:
        if isinstance(key, _Key):
            self._rows, key = self._rows._in_versions(key.versions), key.step
        return self._rows.read_steps(key, 1, self._batch_size, self._shard_info)[0]

    def __len__(self) -> int:
        if (count := self._rows.count_steps(self._batch_size)) is None:
            raise TypeError("An endless dataset has no length. Pass steps when you open it, or use its sampler().")
        return count

    def sampler(self, start_step: int = 0) -> "StepSampler":
        """Returns a sampler for the `DataLoader`, which gives the steps from `start_step` on.

        torchdata's `StatefulDataLoader` saves and restores its position, which is the same on every rank.
        """
        return StepSampler(self, whole_number("start_step", start_step, 0))


class StepSampler:
    """A `DataLoader`'s sampler for a `StepDataset`. Each pass over it begins at its first step."""

    def __init__(self, steps: StepDataset, start_step: int) -> None:
        self._steps, self._start_step = steps, start_step

    def __len__(self) -> int:
        return max(len(self._steps) - self._start_step, 0)

    def __iter__(self) -> "_StepIterator":
        return _StepIterator(self._steps._rows, self._steps._batch_size, self._start_step)


class _StepIterator:
    """Its state is that of `Batches`, so it is checked in the same way, and is the same on every rank."""

    def __init__(self, rows: "RowSource", batch_size: int | None, step: int) -> None:
        self._rows, self._batch_size, self._step = rows, batch_size, step

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> _Key:
        if (end := self._rows.count_steps(self._batch_size)) is not None and self._step >= end:
            raise StopIteration
        self._step += 1
        return _Key(self._step - 1, self._rows._versions)

    def state_dict(self) -> dict[str, Any]:
        return self._rows._state_at(self._step, self._batch_size)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._rows, self._step = self._rows._resumed(state, self._batch_size)
