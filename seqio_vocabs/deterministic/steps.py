"""Which rows a step's batch holds, and which of them a host takes."""

import bisect
import functools
import itertools
import operator
from typing import Any

from seqio_vocabs.core.errors import DataError
from seqio_vocabs.core.numbers import whole_number
from seqio_vocabs.deterministic.run import Phase, Run
from seqio_vocabs.deterministic.schedule import MAX_ROWS
from seqio_vocabs.deterministic.timeline import PhaseState, Timeline


def batch_size_of(run: Run, phase: Phase, given: int | None) -> int:
    """Returns the phase's own batch size, or `given` if it has none. Refuses a `given` that differs from its own."""
    if given is None and phase.batch_size is None:
        raise DataError(
            "The dataset has no batch size.",
            "Pass the size of the global batch as batch_size, here or when you open the dataset.",
        )
    size = whole_number("The batch size", phase.batch_size if given is None else given, 1)
    if phase.batch_size not in (None, size):
        since = f" from step {phase.step} on" if phase is not run.phases[0] else ""
        raise DataError(
            f"The dataset was made for batches of {phase.batch_size}{since}, not {size}.",
            "Leave batch_size out of this call, so that each step uses the dataset's own.",
        )
    return size


def count_steps(timeline: Timeline, batch_size: int | None) -> int | None:
    run, rows = timeline.run, timeline.num_rows
    if rows is None:
        return None
    last = run.phases[max(int(run.first_rows.searchsorted(rows)) - 1, 0)]
    return last.step + -(-(rows - last.first_row) // (last.batch_size or batch_size_of(run, last, batch_size)))


def locate(timeline: Timeline, step: int, batch_size: int | None, may_be_end: bool = False) -> tuple[int, int, int]:
    """Returns the number of a step's phase, the step's first row, and its batch size."""
    run, end = timeline.run, count_steps(timeline, batch_size)
    number = run.phase_at(operator.index(step))
    phase = run.phases[number]
    size = batch_size_of(run, phase, batch_size)
    row = phase.first_row + (int(step) - phase.step) * size
    if step < run.first_step or row + size > MAX_ROWS or (end is not None and step >= end + may_be_end):
        raise IndexError(f"There is no step {step}: the dataset has {'no end' if end is None else end}.")
    return number, row, size


def steps_holding(timeline: Timeline, task: int, document: int, end_step: int, batch_size: int | None) -> list[int]:
    """The steps before `end_step` whose batches hold any of a Task's document."""
    run, found, end = timeline.run, set[int](), count_steps(timeline, batch_size)
    end_step = end_step if end is None else min(end_step, end)
    for number, phase in enumerate(itertools.takewhile(lambda phase: phase.step < end_step, run.phases)):
        state, size = timeline.state(number), batch_size_of(run, phase, batch_size)
        steps = range(phase.step, min([end_step, *(later.step for later in run.phases[number + 1 : number + 2])]) + 1)
        before = functools.partial(_rows_before, state, task, size)
        if task in state.schedule.active:
            rows = state.task_rows(task).holding(document, before(steps[0]), before(steps[-1]))
            found.update(steps[bisect.bisect_right(steps, row, key=before) - 1] for row in rows)
    return sorted(found)


def _rows_before(state: PhaseState, task: int, batch_size: int, step: int) -> int:
    """How many rows a Task has had before a step of this phase."""
    row = state.phase.first_row + (step - state.phase.step) * batch_size
    return int(state.schedule.done_before(int(state.position(row)))[task])


def host_and_hosts(shard_info: Any) -> tuple[int, int]:
    return (shard_info.index, shard_info.num_shards) if hasattr(shard_info, "num_shards") else shard_info or (0, 1)


def places_of_host(batch_size: int, shard_info: Any) -> range:
    host, hosts = host_and_hosts(shard_info)
    if not 0 <= host < hosts or batch_size % hosts:
        raise DataError(
            f"Host {host} of {hosts} can't get an equal part of a batch of {batch_size}.",
            "Pass the size of the global batch, which the number of hosts must divide.",
        )
    return range(host * (batch_size // hosts), (host + 1) * (batch_size // hosts))
