"""A host's batches by their steps, for PyTorch's `DataLoader`, whose sampler hands the steps to its workers."""

from collections.abc import Mapping
from typing import Any, NamedTuple, Self

from seqio_vocabs.deterministic.batches import Steps, resumed
from seqio_vocabs.deterministic.resuming import Repr, Versions
from seqio_vocabs.deterministic.stage import whole_number
from seqio_vocabs.packing.features import Rows


class _Key(NamedTuple):
    """A step with its versions. A loaded state may name other versions than the workers' dataset has."""

    step: int
    versions: Versions


class StepDataset:
    """One host's batches by step, for Grain or PyTorch's `DataLoader`. `RowSource.by_step` returns one.

    `steps[n]` is this host's part of the batch of step n. `len(steps)` is the number of steps, if that is finite.
    """

    def __init__(self, rows: Steps, batch_size: int | None, shard_info: Any) -> None:
        self._rows, self._batch_size, self._shard_info = rows, batch_size, shard_info

    def __repr__(self) -> str:
        """Grain's `DataLoader` compares this with the text in its saved state."""
        ending = f".by_step({self._batch_size})"
        text = Repr(repr(self._rows) + ending)
        text.resume = lambda saved: saved.endswith(ending) and self._rows._resume_from_repr(saved.removesuffix(ending))
        return text

    def __getitem__(self, key: int | _Key) -> Rows:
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

    def __init__(self, rows: Steps, batch_size: int | None, step: int) -> None:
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
        self._rows, self._step = resumed(self._rows, state, self._batch_size)
