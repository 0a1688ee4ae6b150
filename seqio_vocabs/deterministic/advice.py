"""Warns where a deterministic dataset loses data, departs from its rates, or costs more than it needs to."""

import collections
import math
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from seqio_vocabs.cache.recipes import finding
from seqio_vocabs.cache.store import draws
from seqio_vocabs.core import storage
from seqio_vocabs.core.errors import DataError
from seqio_vocabs.deterministic.run import Phase
from seqio_vocabs.deterministic.schedule import MAX_ROWS
from seqio_vocabs.deterministic.timeline import Timeline

# A departure of more than this share counts as one that a run could measure.
_MEASURABLE = 0.01
_FEW_ROWS = 4
# The `stacklevel` that points a warning at the user's call of `open_dataset`.
_STACK_LEVEL = 5


def on_opening(timeline: Timeline, last_step: int | None = None) -> None:
    """Lays out what the first step needs, so that an error in it shows now. `last_step` is a trainer's own end."""
    run = timeline.run
    for number in range(run.phases[0].task_count):
        timeline.epochs(number, run.phases[0]).layout(0)
    _warn_of_losses(timeline)
    _warn_of_repeated_draws(timeline, last_step)
    if run.num_epochs and len(timeline.state(0).schedule.active) > 1:
        _warn_of_finite_mixture(timeline)
    if run.num_epochs and (late := [x.step for x in run.phases[1:] if x.first_row >= (timeline.num_rows or 0)]):
        warnings.warn(
            f"Every Task that has a rate finishes its num_epochs={run.num_epochs} by step {late[0]}, so the dataset "
            "ends before the Stage at that step gives a row. An epoch that a restart cuts short counts too. Pass "
            "steps instead of num_epochs.",
            stacklevel=_STACK_LEVEL - 1,
        )


def _warn_of_losses(timeline: Timeline) -> None:
    run, seen = timeline.run, set()
    numbers = {task.name: number for number, task in enumerate(run.tasks)}
    for phase in run.phases:
        for name in phase.rates.task_names():
            if (key := (name, *phase.lengths.items())) not in seen:
                seen.add(key)
                examples = timeline.epochs(numbers[name], phase).examples
                losses, has_own_shape = examples.losses(), run.tasks[numbers[name]].shaping.objective is not None
                if losses.dropped_examples == examples.data.chosen_count and not has_own_shape:
                    raise DataError(
                        f"From step {phase.step} on, every example of Task {name} is too long for "
                        f"{dict(phase.lengths)}.",
                        "Raise those lengths, or leave the Task out of that Stage's rates.",
                    )
                if lost := {kind: count for kind, count in losses._asdict().items() if count}:
                    message = f"At the lengths {dict(phase.lengths)}, each epoch of Task {name} has {lost}."
                    warnings.warn(message, stacklevel=_STACK_LEVEL)


def _warn_of_repeated_draws(timeline: Timeline, last_step: int | None) -> None:
    run, end = timeline.run, timeline.num_rows
    if not (random := {n: x for n, x in enumerate(run.tasks) if x.has_draws and x.shaping.options["is_random"]}):
        return
    if last_step is not None:
        phase = run.phases[run.phase_at(last_step)]
        end = min(phase.first_row + (last_step - phase.step) * (phase.batch_size or 0), end or MAX_ROWS)
    for number, task in random.items():
        for lengths, epochs in _epochs_by_lengths(timeline, number, end):
            if epochs > (count := len(caches := task.data_at(lengths))) and (manifest := caches[0].manifest):
                more = draws.cache_name(task.name, lengths, (2 * count if epochs == math.inf else epochs) - 1)
                takes = "has no end; pass steps to give it one" if epochs == math.inf else f"begins {epochs} epochs"
                warnings.warn(
                    f"Task {task.name} has a random step, of which the draws for {count} of its epochs are cached at "
                    f"the lengths {lengths}. After those the same examples come again, and this run {takes}. To cache "
                    f"more, before the run begins: {finding.command_for(more, caches[0].cache.folder, manifest)}",
                    stacklevel=_STACK_LEVEL,
                )


def _epochs_by_lengths(timeline: Timeline, task: int, end: int | None) -> Iterator[tuple[dict[str, int], Any]]:
    """How many epochs a Task begins at each set of lengths, before the run's row `end`."""
    run, begun = timeline.run, collections.defaultdict[tuple, set[int]](set)
    for number, last in enumerate([*run.first_rows[1:].tolist(), None]):
        state, last = timeline.state(number), end if last is None else min(last, end or MAX_ROWS)
        if task not in state.schedule.active or (last is not None and last <= state.phase.first_row):
            continue
        if last is None:
            yield dict(state.phase.lengths), math.inf
            continue
        first, stop = (state.schedule.done_before(int(state.position(x)))[task] for x in (state.phase.first_row, last))
        if first < stop:
            low, high = (state.task_rows(task).position_of(int(row)).epoch for row in (first, stop - 1))
            begun[tuple(state.phase.lengths.items())].update(range(low, high + 1))
    yield from ((dict(lengths), len(epochs)) for lengths, epochs in begun.items())


def _warn_of_finite_mixture(timeline: Timeline) -> None:
    schedule, names = timeline.state(0).schedule, [task.name for task in timeline.run.tasks]
    asked = np.array(schedule.shares, float) / float(sum(schedule.shares))
    got = schedule.done_before(schedule.rows) / schedule.rows
    if (np.abs(got - asked) > 5 * _MEASURABLE * asked + _FEW_ROWS / schedule.rows).any():
        shown = [
            ", ".join(f"{names[task]} {shares[task]:.1%}" for task in schedule.active[:10]) for shares in (got, asked)
        ]
        warnings.warn(
            f"With num_epochs, every Task gives all its rows. So their shares of the rows are {shown[0]}, where the "
            f"rates ask for {shown[1]}, and the last rows all come from the largest Task. To keep the rates to the "
            "end, pass steps instead.",
            stacklevel=_STACK_LEVEL,
        )


def on_reading(timeline: Timeline, batch_size: int) -> None:
    """Gives the warning that needs the batch size, which is known at a dataset's first batch."""
    run, state = timeline.run, timeline.state(0)
    remote = [task for task in state.schedule.active if storage.is_remote(run.tasks[task].data.cache.folder)]
    if run.shuffle is True and remote:
        per_row, total = 0.0, sum(state.schedule.shares)
        for task in remote:
            layout = timeline.epochs(task, state.phase).layout(0)
            parts = max(layout.examples, run.tasks[task].data.chosen_count)
            per_row += float(state.schedule.shares[task] / total) * parts / layout.rows
        warnings.warn(
            f"A full shuffle fetches each document from the bucket by itself, which takes about "
            f"{math.ceil(per_row * batch_size):,} requests for each step, over all hosts. shuffle='blocks' takes far "
            "fewer.",
            stacklevel=1,
        )


def on_later_batch_sizes(phases: Sequence[Phase], hosts: int) -> None:
    """This is no error, since a run may be started again on another number of hosts before that step."""
    if phase := next((phase for phase in phases if phase.batch_size and phase.batch_size % hosts), None):
        warnings.warn(
            f"From step {phase.step} on, a batch has {phase.batch_size} rows, which {hosts} hosts can't share equally. "
            "The run will stop there. Change that Stage's batch_size, or plan to resume on another number of hosts.",
            stacklevel=1,
        )
