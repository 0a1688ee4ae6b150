"""Follows a run through its phases: which Task each row comes from, and where in its epochs each Task then is."""

import math
from collections.abc import Iterator
from fractions import Fraction
from typing import NamedTuple

import numpy as np

from seqio_vocabs.cache.recipes.rates import Rates, Size
from seqio_vocabs.core import ragged
from seqio_vocabs.core.once import lazy, once_per_owner
from seqio_vocabs.deterministic.epochs import Epochs
from seqio_vocabs.deterministic.examples import NO_DOCUMENTS
from seqio_vocabs.deterministic.layout import Layout
from seqio_vocabs.deterministic.run import Phase, Run
from seqio_vocabs.deterministic.schedule import MAX_ROWS, Remainder, Schedule
from seqio_vocabs.deterministic.task_rows import TaskRows


class PhaseState(NamedTuple):
    """A phase, with where each Task is in it.

    Attributes:
        first: The row of `schedule` at which the phase begins. Those that it skips come first.
        tasks: By Task, its rows, or None until it has had a rate.
        settings: By Task, the phase that those rows were made for.
    """

    phase: Phase
    schedule: Schedule
    first: int
    tasks: list[TaskRows | None]
    settings: list[Phase | None]

    def position(self, row: "int | np.ndarray") -> "int | np.ndarray":
        """Where a row of the run lies in `schedule`."""
        return self.first + self.phase.skip_steps * (self.phase.batch_size or 0) + row - self.phase.first_row

    def task_rows(self, task: int) -> TaskRows:
        task_rows = self.tasks[task]
        assert task_rows
        return task_rows


class Timeline:
    """Each phase is worked out when it is first needed, from the one before."""

    def __init__(self, run: Run) -> None:
        self.run, self._known = run, 0
        self._numbers = {task.name: number for number, task in enumerate(run.tasks)}
        self._epochs: dict[tuple, Epochs] = {}

    def state(self, number: int) -> PhaseState:
        for earlier in range(self._known, number):  # In their order, so that none has to recurse.
            self._state(earlier)
        self._known = max(self._known, number)
        return self._state(number)

    @once_per_owner
    def _state(self, number: int) -> PhaseState:
        phase, count = self.run.phases[number], len(self.run.tasks)
        before = self._state(number - 1) if number else None
        position = int(before.position(phase.first_row)) if before else 0
        done = before.schedule.done_before(position) if before else np.zeros(count, np.int64)
        tasks: list[TaskRows | None] = list(before.tasks) if before else [None] * count
        settings: list[Phase | None] = list(before.settings) if before else [None] * count
        shares = self.shares(phase)
        for task in (task for task, share in enumerate(shares) if share):
            name, epochs = self.run.tasks[task].name, self.epochs(task, phase)
            old, old_phase = tasks[task], settings[task]
            restarts = old_phase is not None and old_phase.restarts.get(name) != phase.restarts.get(name)
            if old is None or old.whole is not epochs or restarts:
                first_row = int(done[task])
                tasks[task] = TaskRows(epochs, first_row, old.end_at(first_row) if old else None, restarts)
                settings[task] = phase
        limits = [MAX_ROWS] * count
        if self.run.num_epochs is not None:
            limits = [rows.end_of(self.run.num_epochs) if rows else 0 for rows in tasks]
        remainders = self._remainders(phase, tasks)
        if before is None or phase.forgets_errors:
            return PhaseState(phase, Schedule(shares, done, limits, remainders), 0, tasks, settings)
        if (shares, limits, remainders) == (before.schedule.shares, before.schedule.limits, before.schedule.remainders):
            return PhaseState(phase, before.schedule, position, tasks, settings)
        owed = before.schedule.owed_before(position)
        return PhaseState(phase, Schedule(shares, done, limits, remainders, owed), 0, tasks, settings)

    def _remainders(self, phase: Phase, tasks: list[TaskRows | None]) -> dict[int, Remainder]:
        """What is left of an epoch after a change may fill its rows otherwise than a whole epoch does."""
        names, remainders = set(phase.rates.task_names()), {}
        for name in sorted(names) if len(names) > 1 and self.run.weighs_what_remains else ():
            task_rows = tasks[task := self._numbers[name]]
            if task_rows and (layout := task_rows.remainder_layout) and layout.tokens:
                usual, unit = self._typical(task, phase)[0], phase.rates.unit_of(name)
                fullness = Fraction(getattr(layout, unit), layout.rows) / Fraction(getattr(usual, unit), usual.rows)
                remainders[task] = Remainder(task_rows.first_row + layout.rows, fullness)
        return remainders

    def epochs(self, task: int, phase: Phase) -> Epochs:
        """A Task's whole epochs under a phase's settings. Phases that agree in those get the same object."""
        run, open_task = self.run, self.run.tasks[task]
        open_blocks = phase.batch_size if run.shuffle == "blocks" else None if run.shuffle else 0
        excluded = phase.excluded.get(open_task.name, NO_DOCUMENTS)
        # The excluded documents only ever grow, so their number says which they are.
        key = task, tuple(sorted(phase.lengths.items())), open_blocks, len(excluded)
        if key not in self._epochs:
            format = open_task.format(run.rows, phase.lengths)
            examples = open_task.examples(
                format,
                phase.lengths,
                seed=run.seed,
                mixes=open_blocks is None,
                order_version=run.order_version,
                rows_version=run.rows.rows_version,
                excluded=excluded,
            )
            self._epochs.setdefault(key, Epochs(examples, open_blocks, run.order_version))
        return self._epochs[key]

    def shares(self, phase: Phase) -> list[Fraction]:
        """Each Task's share of the rows."""
        rates, names = phase.rates, [task.name for task in self.run.tasks]
        if len(active := set(rates.task_names())) == 1:
            return [Fraction(name in active) for name in names]
        return self.shares_of(rates, phase)

    def shares_of(self, rates: Rates, phase: Phase) -> list[Fraction]:
        typical = {name: self._typical(self._numbers[name], phase) for name in rates.task_names()}
        examples = rates.example_shares(lambda name: typical[name][1])
        # Rounded, so that a last digit that differs between two machines' `pow` can't change the order.
        shares = {
            name: f"{examples[name] * task_layout.rows / task_layout.examples:.9e}"
            for name, (task_layout, _) in typical.items()
        }
        return [Fraction(shares.get(task.name, 0)) for task in self.run.tasks]

    def _typical(self, task: int, phase: Phase) -> tuple[Layout, Size]:
        """A layout with the Task's usual examples and tokens in a row, and the size of an epoch."""
        epochs, first = self.epochs(task, phase), self.run.phases[0]
        # After a change, a large Task's next whole epoch may be far off, so only a sample of it is laid out now.
        is_as_at_first = task < first.task_count and epochs is self.epochs(task, first)
        layout, times = (epochs.layout(0), 1) if is_as_at_first else self._sample(epochs)
        return layout, Size(round(layout.examples * times), round(layout.tokens * times))

    @once_per_owner
    def _sample(self, epochs: Epochs) -> tuple[Layout, float]:
        examples, times = epochs.examples.sample()
        return epochs.over(examples).layout(0), times

    @lazy
    def num_rows(self) -> int | None:
        """None if the run is endless."""
        run = self.run
        if run.steps is not None:
            last = run.phases[run.phase_at(run.steps - 1)]
            return last.first_row + (run.steps - last.step) * (last.batch_size or 0)
        for number, end in enumerate([*run.first_rows[1:].tolist(), math.inf] if run.num_epochs else ()):
            state = self.state(number)
            first = state.phase.first_row
            if (rows := first + max(state.schedule.rows - int(state.position(first)), 0)) < end:
                return rows
        return None

    def by_phase(self, rows: np.ndarray) -> Iterator[tuple[PhaseState, np.ndarray]]:
        """Each phase that has some of these rows of the run, and which of them those are."""
        numbers = self.run.first_rows.searchsorted(rows, "right") - 1
        for number in np.unique(numbers).tolist():
            yield self.state(number), np.flatnonzero(numbers == number)

    def find(self, state: PhaseState, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """For each of these rows of the run, its Task, and its number among that Task's rows."""
        if not self.sorts_batches(state):
            return state.schedule.find(np.asarray(state.position(rows)))
        size = state.phase.batch_size or 1
        firsts, batch = np.unique(rows - (rows - state.phase.first_row) % size, return_inverse=True)
        counts = np.minimum((self.num_rows or MAX_ROWS) - firsts, size)
        tasks, numbers = state.schedule.find(np.asarray(state.position(ragged.ranges(firsts, counts))))
        order = np.lexsort((self.usual_places(state, numbers), np.repeat(firsts, counts)))
        chosen = order[ragged.offsets(counts)[batch] + rows - firsts[batch]]
        return tasks[chosen], numbers[chosen]

    def sorts_batches(self, state: PhaseState) -> bool:
        """Whether each batch is sorted by `usual_places`, so that a block's rows go to the same host at every step."""
        return self.run.shuffle == "blocks" and self.run.order_version > 1 and len(state.schedule.active) > 1

    def usual_places(self, state: PhaseState, numbers: np.ndarray) -> np.ndarray:
        """For rows of a Task, the place in a batch that the rows of their block come near to.

        Steps of the golden ratio spread any run of rows evenly over the batch, so sorting moves each only a little.
        """
        size = state.phase.batch_size or 1
        step = next(step for step in range(size * 618 // 1000, 2 * size + 1) if math.gcd(step, size) == 1)
        return numbers % size * step % size

    def progress(self, row: int, number: int | None) -> dict[str, dict[str, float]]:
        """By Task, the tokens that it has given and the epochs that it has had before a row of phase `number`.

        With None for the phase, it is the run's start.
        """
        tokens, epochs = [0] * len(self.run.tasks), [0.0] * len(self.run.tasks)
        # By Task, its present rows, and the row of the Task from which on none has been skipped.
        counting: dict[int, tuple[TaskRows, int]] = {}
        at_start = list(epochs)

        def close(task: int, end: int) -> None:
            task_rows, first = counting[task]
            tokens[task] += task_rows.tokens_before(end) - task_rows.tokens_before(first)
            epochs[task] = task_rows.epochs_before(end, at_start[task])

        last = None
        for state in map(self.state, range(0 if number is None else number + 1)):
            phase, is_as_before = state.phase, last is not None and state.tasks == last.tasks
            last = state
            if is_as_before and not phase.skip_steps:
                continue
            ends = state.schedule.done_before(state.first).tolist()
            firsts = state.schedule.done_before(int(state.position(phase.first_row))).tolist()
            for task, task_rows in enumerate(state.tasks):
                if task in counting:
                    close(task, ends[task])
                    at_start[task] = at_start[task] if task_rows is counting[task][0] else epochs[task]
                if task_rows:
                    counting[task] = task_rows, firsts[task]
        for task, end in enumerate(last.schedule.done_before(int(last.position(row))).tolist() if last else ()):
            if task in counting:
                close(task, end)
        return {task.name: {"tokens": tokens[n], "epochs": epochs[n]} for n, task in enumerate(self.run.tasks)}
