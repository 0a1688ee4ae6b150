"""The states and T5X records of earlier releases.

Version 1 knew a run only by a few digests. Up to version 2 a run could have `rate_changes`, which are now Stages. In
order version 1, each of those began the schedule afresh.
"""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from seqio_vocabs.core.errors import DataError
from seqio_vocabs.core.identity import comparing, declared, describing
from seqio_vocabs.core.identity.comparing import Settings, digest
from seqio_vocabs.migrations.descriptions import FirstWalk
from seqio_vocabs.objectives.base import Objective, describe_shaping

if TYPE_CHECKING:
    from seqio_vocabs.deterministic.run import Run
    from seqio_vocabs.deterministic.timeline import Timeline

RATES = "the rates, by the row at which they begin,"
_DATA, _SHAPING, _TASKS = "the data", "the objectives, lengths and converter", "the Tasks"


def has_only_digests(stored: Mapping[str, Any]) -> bool:
    return "stages" not in stored


def fresh_schedules(stored: Mapping[str, Any], run: "Run") -> frozenset[int]:
    """The steps of the data at which the stored run had an entry of `rate_changes` in order version 1."""
    if has_only_digests(stored):
        return frozenset(_changes_of_rates(run))
    return frozenset(stage["step"] for stage in stored["stages"] if stage.get("rate_changes"))


def _changes_of_rates(run: "Run") -> dict[int, Any]:
    """By the step of the data, the rates of each Stage that changes nothing else."""
    return {
        change.step - run.first_step: change.rates
        for change in run.changes
        if change.rates and change.task_count == run.start.task_count
        if not (change.batch_size or change.lengths or change.skip_steps or change.exclude or change.restart)
    }


def recorded_changes(records: Sequence[dict[str, Any]], first_step: int) -> list[dict[str, Any]]:
    """The changes in T5X's record, each at the trainer's step. An entry of `rate_changes` counted from `first_step`."""
    changes = [dict(record) for record in records]
    for change in changes:
        if change.pop("is_rate_change", False):
            change["step"] += first_step
    return sorted(changes, key=lambda change: change["step"])


def first_settings_of(objective: Objective) -> Settings:
    with describing.anew(FirstWalk):
        return {path: value for path, value in describe_shaping(objective).settings.items() if path != "float_weights"}


def digests_of(run: "Run") -> Iterator[Mapping[str, Any]]:
    """The digests that version 1 may have had for the run before its stages.

    A user's objective may have got new fields since, and a digest doesn't say which it had. So those at their defaults
    are left out one by one, the last first.
    """
    tasks, lengths = run.tasks[: run.start.task_count], dict(run.start.lengths)
    formats = [comparing.without_defaults(describing.whole_options(task.format(run.rows, lengths))) for task in tasks]
    shapings = [task.first_settings or {} for task in tasks]
    at_default = (name for settings in shapings for name in settings if comparing.marked(settings[name]).at_default)
    later = {name for options in declared.OPTIONS.values() for name, option in options.items() if option.is_later}
    optional = [name for name in dict.fromkeys(path.partition(".")[0] for path in at_default) if name not in later]
    for count in range(len(optional), -1, -1):
        each = []
        for task, shaping, format in zip(tasks, shapings, formats, strict=True):
            kept = {path: value for path, value in shaping.items() if path.partition(".")[0] in optional[:count]}
            kept |= comparing.without_defaults(shaping)
            each.append(digest([task.data.documents.digest, task.tokenizer.fingerprint, kept, lengths, format]))
        yield {
            _TASKS: digest([task.name for task in tasks]),
            _DATA: digest([task.data.documents.digest for task in tasks]),
            _SHAPING: digest(each),
            "seed": run.seed,
            "shuffle": run.shuffle,
            "num_epochs": run.num_epochs if len(tasks) > 1 else None,
        }


def digests_before(timeline: "Timeline", steps: int, batch_size: int, known: Mapping[str, Any]) -> Settings:
    """What version 1 compared after so many steps. Of `digests_of`, it takes those that match `known`."""
    run, rates = timeline.run, []
    changes, count = {0: run.start.rates} | _changes_of_rates(run), run.start.task_count
    # A lone Task had the share 1, and one in a Mixture its rows for each example.
    is_mixture = count > 1 or known[RATES][0][1] != digest(["1"])
    for step in sorted(step for step in changes if step < max(steps, 1)):
        phase = dataclasses.replace(run.start, rates=changes[step])
        shares = timeline.shares_of(phase.rates, phase) if is_mixture else timeline.shares(phase)
        rates.append([step * batch_size, digest(list(map(str, shares[:count])))])
    candidates = list(digests_of(run))
    digests = next((digests for digests in candidates if digests[_SHAPING] == known[_SHAPING]), candidates[0])
    return {"order_version": 1, **digests, "batch_size": batch_size, RATES: rates}


def check_digests(
    stored: Mapping[str, Any], timeline: "Timeline", step: int, batch_size: int, owner: str, otherwise: str
) -> None:
    """Refuses to go on at `step` if an earlier batch would differ from those of a state of version 1."""
    run, steps = timeline.run, step - timeline.run.first_step
    then = {**stored, RATES: [rates for rates in stored[RATES] if rates[0] < max(steps * stored["batch_size"], 1)]}
    now = digests_before(timeline, steps, run.start.batch_size or batch_size, stored)
    clauses = ["the rates have changed"] if then.pop(RATES) != now.pop(RATES) else []
    clauses += [clause.replace("converter has", "converter have") for clause in comparing.differences(then, now)]
    for change in run.changes:
        if steps and change.step < step and change.step - run.first_step not in _changes_of_rates(run):
            clauses.append(f"it had no Stage at step {change.step}")
    if clauses:
        raise DataError(
            f"{owner} is from other data or settings: {comparing.listed(clauses)}.",
            f"Undo that change. To make it from step {step} on, add a Stage there. {otherwise}",
        )


def earlier_runs(run: "Run") -> Iterator[tuple["Run", set[str]]]:
    """The run under each set of earlier defaults, and what its `repr` was then if that held only digests."""
    rows, steps = dataclasses.replace(run.rows, rows_version=1), frozenset(_changes_of_rates(run))
    yield dataclasses.replace(run, rows=dataclasses.replace(rows, rows_version=2)), set()
    yield dataclasses.replace(run, rows=rows), set()
    yield dataclasses.replace(run, rows=rows, order_version=1), set()
    first = dataclasses.replace(run, rows=rows, order_version=1, fresh_schedules=steps)
    candidates = digests_of(first) if len(steps) == len(run.changes) else ()
    yield first, {f"DeterministicDataset({digest(digests)})" for digests in candidates}
