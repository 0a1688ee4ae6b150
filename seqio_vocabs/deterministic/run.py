"""All that decides a deterministic dataset's rows, as plain values, and the settings that hold at each step."""

import bisect
import dataclasses
import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from seqio_vocabs.cache.recipes.rates import Rates, Size
from seqio_vocabs.core.errors import DataError
from seqio_vocabs.core.once import lazy
from seqio_vocabs.deterministic.examples import NO_DOCUMENTS
from seqio_vocabs.deterministic.task import OpenTask
from seqio_vocabs.objectives.packing.format import RowSettings

# Each is a stored format: a seed gives the same rows under it in every release.
ORDER_VERSIONS = (1, 2)


@dataclasses.dataclass(frozen=True, eq=False)
class Change:
    """A `Stage` whose Tasks have been found. `task_count` is how many of the run's Tasks there are from here on."""

    step: int
    task_count: int
    rates: Rates | None = None
    batch_size: int | None = None
    lengths: Mapping[str, int] | None = None
    skip_steps: int = 0
    exclude: Mapping[str, np.ndarray] = dataclasses.field(default_factory=dict)
    restart: Sequence[str] = ()


@dataclasses.dataclass(frozen=True, eq=False)
class Phase:
    """The settings from one step on, up to the next phase's.

    Attributes:
        task_count: How many of the run's Tasks it has had so far.
        first_row: How many rows the run has given before.
        excluded: By Task, all the documents that have been excluded so far.
        restarts: By Task, how often it has been restarted so far.
        forgets_errors: Whether the rounding errors of the Tasks' shares are dropped here.
    """

    step: int
    rates: Rates
    batch_size: int | None
    lengths: Mapping[str, int]
    task_count: int
    first_row: int = 0
    skip_steps: int = 0
    excluded: Mapping[str, np.ndarray] = dataclasses.field(default_factory=dict)
    restarts: Mapping[str, int] = dataclasses.field(default_factory=dict)
    forgets_errors: bool = False

    def changed(self, change: Change) -> "Phase":
        added = {
            name: np.union1d(self.excluded.get(name, NO_DOCUMENTS), documents)
            for name, documents in change.exclude.items()
        }
        return dataclasses.replace(
            self,
            rates=change.rates or self.rates,
            batch_size=change.batch_size or self.batch_size,
            lengths={**self.lengths, **(change.lengths or {})},
            task_count=max(self.task_count, change.task_count),
            skip_steps=self.skip_steps + change.skip_steps,
            excluded={**self.excluded, **added},
            restarts={**self.restarts, **{name: self.restarts.get(name, 0) + 1 for name in change.restart}},
        )


@dataclasses.dataclass(frozen=True, eq=False)
class Run:
    """It holds no data, so it pickles small.

    Attributes:
        tasks: Those that it starts with, by their names, and then those that each stage adds.
        start: The settings before any stage.
        changes: In the order of their steps.
        first_step: The trainer's step at which the data begins. Only T5X's adapter has another than 0.
        fresh_schedules: The steps of the data whose phases forget errors. Only a stored state gives any.
    """

    tasks: Sequence[OpenTask]
    rows: RowSettings
    start: Phase
    changes: Sequence[Change]
    seed: int
    shuffle: bool | str
    order_version: int
    num_epochs: int | None = None
    steps: int | None = None
    tags: bool = False
    first_step: int = 0
    fresh_schedules: frozenset[int] = frozenset()

    def __getstate__(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}

    @lazy
    def phases(self) -> list[Phase]:
        phases = [dataclasses.replace(self.start, step=self.first_step)]
        for change in self.changes:
            last = phases[-1]
            if change.step > last.step:
                rows = (change.step - last.step) * self._needed_batch_size(last, "Stages go")
                is_fresh = change.step - self.first_step in self.fresh_schedules
                phases.append(
                    dataclasses.replace(
                        last, step=change.step, first_row=last.first_row + rows, skip_steps=0, forgets_errors=is_fresh
                    )
                )
            elif change.step < self.first_step:
                # Its settings hold from the start, but the steps that it skips aren't this run's.
                change = dataclasses.replace(change, skip_steps=0)
            phases[-1] = phases[-1].changed(change)
        return list(map(self._with_remaining_sizes, phases))

    @lazy
    def weighs_what_remains(self) -> bool:
        """Whether a Stage packs a mix again, and the shares then go by what is left of each Task."""
        repacks = (x.lengths or x.exclude or (x.batch_size and self.shuffle == "blocks") for x in self.changes)
        return self.rows.rows_version > 2 and len(self.tasks) > 1 and any(repacks)

    def _with_remaining_sizes(self, phase: Phase) -> Phase:
        if not phase.excluded or not self.weighs_what_remains:
            return phase
        data = {task.name: task.data for task in self.tasks}
        lost = {name: Size(len(x), int(data[name].tokens_in(x).sum())) for name, x in phase.excluded.items()}
        sizes = {name: Size(x.chosen_count, x.tokens) for name, x in data.items()}
        return dataclasses.replace(phase, rates=phase.rates.without(sizes, lost))

    @lazy
    def first_rows(self) -> np.ndarray:
        return np.array([phase.first_row for phase in self.phases], np.int64)

    def phase_at(self, step: int) -> int:
        """The number of the phase that has this step."""
        return max(bisect.bisect_right(self.phases, step, key=lambda phase: phase.step) - 1, 0)

    def next_shape_after(self, step: int) -> Phase | None:
        """The first phase after this step whose batches have another shape."""
        now, *later = self.phases[self.phase_at(step) :]
        return next((x for x in later if (x.batch_size, x.lengths) != (now.batch_size, now.lengths)), None)

    def _needed_batch_size(self, phase: Phase, what: str) -> int:
        if phase.batch_size is None:
            raise DataError(
                f"{what} by steps, and the dataset has no batch_size.",
                "Pass the size of the global batch as batch_size.",
            )
        return phase.batch_size

    def check(self) -> None:
        """Refuses now what would otherwise fail when its step comes."""
        first = self.phases[0]
        for is_given, what in (
            (self.shuffle == "blocks", "shuffle='blocks' goes"),
            (self.steps, "`steps` goes"),
            (first.skip_steps, "skip_steps goes"),
        ):
            if is_given:
                self._needed_batch_size(first, what)
        tasks, checked = {task.name: task for task in self.tasks}, set()
        # By Task, the phase in which it last had a rate.
        last_used: dict[str, Phase] = {}
        for phase in self.phases:
            for task in (tasks[name] for name in phase.rates.task_names()):
                if (key := (task.name, *phase.lengths.items())) not in checked:
                    checked.add(key)
                    format = task.format(self.rows, phase.lengths)
                    task.shaping.plan(task.tokenizer, format.example_lengths(phase.lengths))
                if len(phase.excluded.get(task.name, ())) == task.data.chosen_count > 0:
                    raise DataError(
                        f"From step {phase.step} on, every document of Task {task.name} is excluded.",
                        "Exclude fewer documents, or leave the Task out of that Stage's rates.",
                    )
                if task.has_draws:
                    _check_draws(task, phase)
                if (task.shaping.objective or task.has_draws) and task.name in last_used:
                    _check_own_shape(task, last_used[task.name], phase)
                last_used[task.name] = phase
        for before, phase in itertools.pairwise(self.phases):
            if phase.lengths.keys() != before.lengths.keys():
                raise DataError(
                    f"The Stage at step {phase.step} has the lengths {dict(phase.lengths)}, and the run has "
                    f"{dict(before.lengths)}.",
                    "Give lengths only for the features that the run has.",
                )


def _check_draws(task: OpenTask, phase: Phase) -> None:
    caches = [data.key for data in task.data_at(phase.lengths)]
    if task.name in phase.excluded and caches != [task.data.key]:
        raise DataError(
            f"A Stage excludes documents of Task {task.name}, whose examples have other numbers in each of its draws.",
            "Pass over them with skip_steps, or filter them out in a step of the Task.",
        )


def _check_own_shape(task: OpenTask, before: Phase, phase: Phase) -> None:
    if phase.lengths != before.lengths and phase.restarts.get(task.name) == before.restarts.get(task.name):
        code = "steps" if task.has_draws else f"{task.shaping.name}.shape"
        raise DataError(
            f"The lengths change at step {phase.step}, and Task {task.name} makes its examples with its own {code}. "
            "There is no way to know which tokens of a document those examples held, so the Task can't go on without "
            "repeating or losing some.",
            f"To begin a new epoch there, give that Stage restart=[{task.name!r}].",
        )
