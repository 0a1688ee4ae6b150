"""Rows by their number, and batches by their step."""

import dataclasses
import itertools
import operator
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from seqio_vocabs.core import ragged, storage
from seqio_vocabs.core.errors import DataError
from seqio_vocabs.core.numbers import whole_number
from seqio_vocabs.core.once import lazy
from seqio_vocabs.deterministic import advice, resuming
from seqio_vocabs.deterministic.batches import Batches, StepDataset
from seqio_vocabs.deterministic.data import CachedData
from seqio_vocabs.deterministic.epochs import BlockReader
from seqio_vocabs.deterministic.run import Run
from seqio_vocabs.deterministic.schedule import MAX_ROWS
from seqio_vocabs.deterministic.steps import (
    batch_size_of,
    count_steps,
    host_and_hosts,
    locate,
    places_of_host,
    steps_holding,
)
from seqio_vocabs.deterministic.timeline import PhaseState, Timeline
from seqio_vocabs.objectives.packing.features import RowArrays

# Several small batches are read at once, since each read has a fixed cost.
_TOKENS_AT_ONCE, _REMOTE_TOKENS_AT_ONCE, _MOST_STEPS_AT_ONCE = 1 << 19, 1 << 18, 256
_BY_STEP = "To go on anyway, with different batches, pass start_step instead of the state."


class Origin(NamedTuple):
    """Says where one part of a row came from. `RowSource.origins` returns these.

    Attributes:
        task: The name of the Task.
        document: The document's number in the Task's cache. That of `add_task` keeps the order of the source.
        start: The index of the part's first token in that document.
        end: The index after the part's last token.
        epoch: The Task's epoch, counted from 0.
    """

    task: str
    document: int
    start: int
    end: int
    epoch: int


class RowSource:
    """A deterministic dataset: what `open_dataset` returns, and the base class of `DeterministicDataset`.

    `rows[i]` is row i, as a dict of NumPy arrays with the features of the matching feature converter. `len(rows)` is
    the number of rows, if the dataset is finite. A row holds the examples of one Task. Every row and batch depends only
    on the caches, the settings, the stages and the seed.

    The dataset's pickle is small and opens without TensorFlow, so it suits the workers of Grain and PyTorch.
    """

    def __init__(self, run: Run) -> None:
        self._run = run
        self._timeline = Timeline(self._run)

    def __reduce__(self) -> tuple[Any, ...]:
        return RowSource, (self._run,)

    def __repr__(self) -> str:
        """Grain compares this with that of its saved state, so it differs for any two datasets whose rows do."""
        text = resuming.Repr(resuming.repr_of(self._timeline))
        text.resume = self._resume_from_repr
        return text

    def _resume_from_repr(self, saved: str) -> bool:
        if (earlier := resuming.earlier_run_with(saved, self._run)) is None:
            return False
        vars(self).clear()
        RowSource.__init__(self, earlier)
        return True

    @property
    def task_names(self) -> list[str]:
        """The names of the run's Tasks: those that it starts with, sorted, and then those that each stage adds."""
        return [task.name for task in self._run.tasks]

    @property
    def order_version(self) -> int:
        """The version of the algorithm that orders the rows. Every release gives the same rows for a version."""
        return self._run.order_version

    @property
    def num_rows(self) -> int | None:
        """The number of rows, or None if the dataset is endless."""
        return self._timeline.num_rows

    def __len__(self) -> int:
        if self.num_rows is None:
            raise TypeError("An endless dataset has no length. Pass steps or num_epochs, or use its batches().")
        return self.num_rows

    def __bool__(self) -> bool:
        return True

    def _checked(self, index: Any) -> int:
        count = MAX_ROWS if self.num_rows is None else self.num_rows
        number = operator.index(index) + (count if index < 0 and self.num_rows else 0)
        if not 0 <= number < count:
            raise IndexError(f"There is no row {index}: the dataset has {count:,}.")
        return number

    def __getitem__(self, index: int) -> RowArrays:
        return self.__getitems__([index])[0]

    def __getitems__(self, indices: Sequence[int]) -> list[RowArrays]:
        """PyTorch's `DataLoader` calls this with a whole batch."""
        numbers = np.array(list(map(self._checked, indices)), np.int64)
        found: dict[int, RowArrays] = {}
        for state, places in self._timeline.by_phase(numbers):
            rows = self._read(state, numbers[places])
            found |= {at: {name: x[place] for name, x in rows.items()} for place, at in enumerate(places.tolist())}
        return [found[at] for at in range(len(numbers))]

    # Grain's name for it. Its public releases don't call it yet, so `by_step` is the faster source there.
    _getitems = __getitems__

    def _read(self, state: PhaseState, numbers: np.ndarray, host: range | None = None) -> RowArrays:
        """Rows of one phase. `host` is the places in each batch that the reader takes, if it reads by steps."""
        timeline, run = self._timeline, self._run
        tasks, row_numbers = timeline.find(state, numbers)
        is_own = np.ones(len(numbers), bool)
        if host and timeline.sorts_batches(state):
            places = timeline.usual_places(state, row_numbers)
            is_own = (host.start <= places) & (places < host.stop)
        # Order version 1 gives every host rows of all of a Mixture's open blocks.
        is_spread = run.order_version == 1 and len(state.schedule.active) > 1
        blocks = (state.phase.batch_size or 0) if is_spread else len(host or ())

        def read(task: int) -> list[tuple[np.ndarray, RowArrays]]:
            places, parts = np.flatnonzero(tasks == task), []
            token_bytes = run.tasks[0].tokenizer.token_bytes if run.tags else None
            for some, epochs, epoch, within in state.task_rows(task).find(row_numbers[places]):
                rows = epochs.read(
                    within, epoch, BlockReader(is_own[places[some]], blocks) if host else None, token_bytes
                )
                if run.tags:
                    rows["task_index"] = np.full(len(some), task, np.int32)
                parts.append((places[some], rows))
            return parts

        def read_anew_if_replaced(task: int) -> list[tuple[np.ndarray, RowArrays]]:
            return run.tasks[task].data.reading(lambda: read(task))

        found = storage.side_by_side(read_anew_if_replaced, np.unique(tasks).tolist(), self._folder)
        parts = list(itertools.chain.from_iterable(found))
        rows = parts[0][1]
        if len(parts) > 1:
            order = np.argsort(np.concatenate([places for places, _ in parts]))
            rows = {name: np.concatenate([part[name] for _, part in parts])[order] for name in rows}
        weights = self._model_features(rows, "decoder_loss_weights")
        return rows | {name: rows[name].astype(self._weights_type, copy=False) for name in weights}

    @property
    def _folder(self) -> str:
        return self._run.tasks[0].data.cache.folder

    @lazy
    def _format(self) -> Any:
        return self._run.tasks[0].format(self._run.rows, self._run.start.lengths)

    def _model_features(self, rows: RowArrays, ending: str) -> list[str]:
        """Returns the feature names with that ending, but not those of fields that are only passed on."""
        return [name for name in rows if name.endswith(ending) and name not in self._format.passthrough]

    @lazy
    def _weights_type(self) -> type:
        """The dtype of the loss weights. It is the same in every batch, since a trainer compiles for one."""
        masks = ((task, name, x) for task in self._run.tasks for name, x in task.features.items() if x.follows)
        types = {kind for task, name, x in masks for kind in (x.dtype, task.data.columns.get(name, x).dtype)}
        return np.float32 if "float32" in types else np.int32

    def count_steps(self, batch_size: int | None = None) -> int | None:
        """Returns the number of steps, or None if the dataset is endless. `batch_size` is as for `batch`."""
        return count_steps(self._timeline, batch_size)

    def batch(self, step: int, batch_size: int | None = None, shard_info: Any = None) -> RowArrays:
        """Returns this host's part of one step's batch, and reads only that part.

        Under `num_epochs` every host gets the same number of batches, and the last is filled with rows without loss.

        Args:
            step: The step, counted from 0.
            batch_size: The number of rows in the global batch. By default it is the dataset's, or that of the step's
                stage.
            shard_info: `(host, number of hosts)`, or a `seqio.ShardInfo`. By default one host takes the whole batch.

        Returns:
            A dict of NumPy arrays, whose first axis runs over the host's rows.

        Raises:
            DataError: There is no batch size, it differs from the dataset's, or the number of hosts doesn't divide it.
            IndexError: A finite dataset has no such step.
        """
        return self.read_steps(step, 1, batch_size, shard_info)[0]

    def read_steps(
        self, first: int, count: int, batch_size: int | None = None, shard_info: Any = None
    ) -> list[RowArrays]:
        """Returns the batches of `count` consecutive steps from the step `first` on, faster than one by one.

        `batch_size` and `shard_info` are as for `batch`.
        """
        batches: list[RowArrays] = []
        while len(batches) < count:
            number, row, size = locate(self._timeline, step := first + len(batches), batch_size)
            following = self._run.phases[number + 1 : number + 2]
            steps = min([count - len(batches), *(phase.step - step for phase in following)])
            locate(self._timeline, step + steps - 1, batch_size)
            host, state = places_of_host(size, shard_info), self._timeline.state(number)
            self._advise(number, size, len(host))
            numbers = ragged.ranges(row + np.arange(steps) * size + host.start, np.full(steps, len(host)))
            is_padding = numbers >= (MAX_ROWS if self.num_rows is None else self.num_rows)
            # Any row can stand in for padding. The previous step's row is in a block that this host has already
            # fetched.
            stand_ins = np.maximum(numbers - size, state.phase.first_row)
            rows = self._read(state, np.where(is_padding, stand_ins, numbers), host)
            for name, values in rows.items() if is_padding.any() else ():
                is_tokens = name in self._model_features(rows, "_tokens")
                values[is_padding] = b"" if values.dtype == object else self._format.pad_id if is_tokens else 0
            batches += (
                {name: x[at : at + len(host)] for name, x in rows.items()} for at in range(0, len(numbers), len(host))
            )
        return batches

    def _advise(self, phase: int, batch_size: int, host_rows: int) -> None:
        if not vars(self).get("_has_advised"):
            self._has_advised = True
            advice.on_reading(self._timeline, batch_size)
            advice.on_later_batch_sizes(self._run.phases[phase + 1 :], batch_size // host_rows)

    def check_batches(self, batch_size: int, shard_info: Any) -> tuple[int, int]:
        """Checks `batch_size` and `shard_info` for the first step, and returns the host's first row and row count."""
        host = places_of_host(batch_size_of(self._run, self._run.phases[0], batch_size), shard_info)
        return host.start, len(host)

    def batches(self, batch_size: int | None = None, shard_info: Any = None, start_step: int = 0) -> Batches:
        """Returns an iterator over this host's batches, which reads ahead and whose position can be saved.

        `batch_size` and `shard_info` are as for `batch`.

        Args:
            start_step: The step of the first batch.

        Examples:
            >>> rows = sv.open_dataset("cache/web", {"targets": 64}, batch_size=8)
            >>> batches = rows.batches()
            >>> first = next(batches)
            >>> resumed = rows.batches()
            >>> resumed.set_state(batches.get_state())
            >>> resumed.step
            1
        """
        phase = self._run.phases[self._run.phase_at(whole_number("start_step", start_step, 0))]
        # With stages, a state may yet lead to a step that has another size.
        if len({phase.batch_size for phase in self._run.phases}) == 1:
            places_of_host(batch_size_of(self._run, phase, batch_size), shard_info)
        size = None if batch_size is None else whole_number("The batch size", batch_size, 1)
        return Batches(self, size, shard_info, start_step, storage.local_path(self._folder) is None)

    def by_step(self, batch_size: int | None = None, shard_info: Any = None) -> StepDataset:
        """Returns this host's batches as a dataset indexed by step, for Grain or PyTorch's `DataLoader`.

        Give PyTorch's loader `batch_size=None` and the result's `sampler()`. The arguments `batch_size` and
        `shard_info` are as for `batch`.
        """
        return StepDataset(self, batch_size, shard_info)

    def _steps_at_once(self, first: int, batch_size: int | None, shard_info: Any) -> int:
        """How many steps to read together from this one on. They have one shape, so that an error comes at its step."""
        run, tokens = self._run, _TOKENS_AT_ONCE if storage.local_path(self._folder) else _REMOTE_TOKENS_AT_ONCE
        phase, later = run.phases[run.phase_at(first)], run.next_shape_after(first)
        rows = max((phase.batch_size or batch_size or 1) // host_and_hosts(shard_info)[1], 1)
        steps = min(max(tokens // (rows * sum(phase.lengths.values())), 1), _MOST_STEPS_AT_ONCE)
        return min(steps, later.step - first) if later else steps

    def _state_at(self, step: int, batch_size: int | None) -> dict[str, Any]:
        return resuming.state_at(self._timeline, step, batch_size)

    def _resumed(
        self, state: Mapping[str, Any] | str | bytes, batch_size: int | None, otherwise: str = _BY_STEP
    ) -> tuple["RowSource", int]:
        """The dataset with the versions that a saved state names, and the state's step."""
        stored, step = resuming.read_state(state)
        return self._going_on(stored, step, batch_size, "The saved state", otherwise), step

    @property
    def _versions(self) -> resuming.Versions:
        return resuming.Versions(self._run.order_version, self._run.rows, self._run.fresh_schedules)

    def _in_versions(self, versions: resuming.Versions) -> "RowSource":
        return self if versions == self._versions else RowSource(dataclasses.replace(self._run, **versions._asdict()))

    def _going_on(
        self, stored: Mapping[str, Any], step: int, batch_size: int | None, owner: str, otherwise: str
    ) -> "RowSource":
        """Returns this dataset with the versions and the framing of `stored`, if it passes `resuming.check`."""
        rows = self._in_versions(resuming.versions_in(stored, self._run, owner))
        resuming.check(stored, rows._timeline, step, batch_size, owner, otherwise)
        return rows

    def origins(self, index: int) -> list[Origin]:
        """Returns an `Origin` for each part of the row `index`, in the order of the parts.

        Examples:
            >>> rows = sv.open_dataset("cache/web", {"targets": 256}, packing=None, shuffle=False)
            >>> [origin] = rows.origins(0)
            >>> origin.task, origin.document
            ('web', 0)
            >>> sv.tasks.DEMO_VOCABULARY.decode(rows.document(origin)["targets"])[:19]
            'Twice a day the sea'
        """
        return self._origins(np.array([self._checked(index)]))[0]

    def _origins(self, numbers: np.ndarray) -> list[list[Origin]]:
        """Returns the origins of rows that all belong to one phase."""
        found: list[list[Origin]] = [[] for _ in numbers]
        state, _ = next(self._timeline.by_phase(numbers))
        tasks, row_numbers = self._timeline.find(state, numbers)
        for task in np.unique(tasks).tolist():
            places, name = np.flatnonzero(tasks == task), self._run.tasks[task].name
            for some, epochs, epoch, within in state.task_rows(task).find(row_numbers[places]):
                for place, parts in zip(places[some].tolist(), epochs.origins(within, epoch), strict=True):
                    found[place] = [Origin(name, *part, epoch) for part in parts]
        return found

    def origins_at(self, step: int, batch_size: int | None = None) -> list[list[Origin]]:
        """Returns the `origins` of each row in the global batch of `step`. `batch_size` is as for `batch`.

        A row that only pads the last batch has an empty list.
        """
        _, first, size = locate(self._timeline, step, batch_size)
        found = self._origins(np.arange(first, min(first + size, self.num_rows or MAX_ROWS)))
        return found + [[] for _ in range(size - len(found))]

    def document(self, origin: Origin) -> dict[str, Any]:
        """Returns the whole document that `origin` points to, as its cache holds it, with its kept fields."""
        data = self._data_of(origin)
        return ragged.rows_of(data.reading(lambda: data.documents.read(np.array([origin.document]))))[0]

    def source_file(self, origin: Origin) -> str | None:
        """Returns the file that the document of `origin` was read from, or None if the cache doesn't know it."""
        return self.record(origin)["file"]

    def record(self, origin: Origin) -> dict[str, Any]:
        """Returns the columns of the document that `origin` points to.

        They are "document", "tokens", "file", "record", and the fields that were stored with `columns`. "record" is the
        line or row in that file, from 1. It is None for a hand-written Task, a `seqio.DataSource`, and a cache without
        columns.

        Examples:
            >>> rows = sv.open_dataset("cache/web", {"targets": 256}, packing=None, shuffle=False)
            >>> rows.record(rows.origins(0)[0])["record"]
            1
        """
        return self._data_of(origin).record_of(origin.document)

    def steps_of(self, task: Any, document: int, *, end_step: int, batch_size: int | None = None) -> list[int]:
        """Returns the steps before `end_step` whose batches hold any of a document. It reads no tokens.

        Args:
            task: The Task's name, or the Task or `View` itself.
            document: The document's number, as an `Origin` has it.
            end_step: Only the steps before this one count.
            batch_size: As for `batch`.

        Raises:
            DataError: The run has no such Task, or the Task no such document.

        Examples:
            >>> rows = sv.open_dataset("cache/web", {"targets": 64}, batch_size=8)
            >>> origin = rows.origins_at(100)[0][0]
            >>> 100 in rows.steps_of(origin.task, origin.document, end_step=1000)
            True
        """
        if (name := task if isinstance(task, str) else getattr(task, "name", task)) not in self.task_names:
            raise DataError(f"The run has no Task {name!r}.", f"Pass one of {', '.join(self.task_names[:20])}.")
        open_task = self._run.tasks[number := self.task_names.index(name)]
        if (document := whole_number("The document", document, 0)) >= open_task.data.count and not open_task.has_draws:
            raise DataError(f"Task {name} has only {open_task.data.count:,} documents.", "Pass an Origin's document.")
        return steps_holding(self._timeline, number, document, whole_number("end_step", end_step, 0), batch_size)

    def _data_of(self, origin: Origin) -> CachedData:
        task = self._run.tasks[number := self.task_names.index(origin.task)]
        data = task.data
        # Other lengths begin with a new epoch, so the epoch says which draw it is.
        for state in map(self._timeline.state, range(len(self._run.phases))) if task.has_draws else ():
            if (rows := state.tasks[number]) and rows.first_epoch <= origin.epoch:
                data = rows.whole.examples.of_epoch(origin.epoch).data
        return data

    def progress(self, step: int, batch_size: int | None = None) -> dict[str, dict[str, float]]:
        """Says how far each Task has been read before a step. It reads no data, so it can also plan a run.

        Args:
            step: The step. For a run's total number of steps, the result says how many epochs the run will take.
            batch_size: As for `batch`.

        Returns:
            A dict `{task: {"tokens": ..., "epochs": ...}}`. "tokens" counts those in the Task's rows so far, without
            padding. "epochs" also counts what was skipped, or given up by a restart.
        """
        _, row, _ = locate(self._timeline, step, batch_size, may_be_end=True)
        # A stage at this very step hasn't acted yet.
        return self._timeline.progress(
            min(row, self.num_rows or MAX_ROWS), self._run.phase_at(step - 1) if row else None
        )

    def counts(self) -> dict[str, dict[str, int]]:
        """Returns the size of one epoch of each Task, at the lengths that the Task starts with.

        Returns:
            For each Task's name, a dict with "rows", "examples", "tokens", "truncated_examples", "truncated_tokens" and
            "dropped_examples".
        """
        counts = {}
        for number, task in enumerate(self._run.tasks):
            phase = next(phase for phase in self._run.phases if number < phase.task_count)
            epochs = self._timeline.epochs(number, phase)
            layout, lost = epochs.layout(0), epochs.examples.losses()._asdict()
            counts[task.name] = {"rows": layout.rows, "examples": layout.examples, "tokens": layout.tokens, **lost}
        return counts
