"""What is stored of a run, in a state and in T5X's record, and whether a run may go on from that."""

from collections.abc import Collection, Mapping
from typing import Any, NoReturn

from seqio_vocabs.cache.store.draws import label
from seqio_vocabs.core.errors import DataError
from seqio_vocabs.core.identity import comparing, describing
from seqio_vocabs.core.identity.comparing import Settings, labelled
from seqio_vocabs.deterministic.examples import NO_DOCUMENTS
from seqio_vocabs.deterministic.run import Phase, Run
from seqio_vocabs.deterministic.task import OpenTask
from seqio_vocabs.deterministic.view_data import ViewData

# The settings that hold until a stage changes them, and those that say what happens at a stage's own step.
_LASTING, _EVENTS = ("batch_size", "lengths", "rates"), ("skip_steps", "exclude", "restart")
_SHOWN_DOCUMENTS = 20
_DRAWS = "the set of draws at "
STAGES_IN_GIN = "seqio_vocabs.DeterministicDataset.stages = ["

# "run" has the settings of the whole run, "tasks" those of each Task, "start" those before any stage, and "stages" what
# changes at each step. Its steps count from the start of the data. "given" has the framing options that the user set.
RunSettings = dict[str, Any]


def describe(run: Run, batch_size: int | None) -> RunSettings:
    """`batch_size` counts for a run that has none of its own."""
    first = run.tasks[0]
    format = describing.whole_options(first.format(run.rows, run.start.lengths))
    whole_run: Settings = {"the vocabulary": labelled(str(first.tokenizer), first.tokenizer.fingerprint)}
    whole_run |= {"seed": run.seed, "shuffle": run.shuffle, "num_epochs": run.num_epochs}
    start = _lasting(run.start)
    return {
        "order_version": run.order_version,
        "rows_version": run.rows.rows_version,
        "given": run.rows.framing_options(),
        "run": whole_run | {name: value for name, value in format.items() if name != "lengths"},
        "tasks": [[task.name, _of_task(task, run, format)] for task in run.tasks],
        "start": start | {"batch_size": start["batch_size"] or run.phases[0].batch_size or batch_size},
        "stages": [
            {"step": phase.step - run.first_step, **changes}
            for before, phase in zip([run.start, *run.phases], run.phases, strict=False)
            if (changes := _changes(before, phase))
        ],
    }


def _of_task(task: OpenTask, run: Run, first_format: Settings) -> Settings:
    settings = {**_data_of(task, run), **task.settings, **task.cutting(run.rows.rows_version)}
    if run.rows.rows_version == 1:
        return settings
    # A conversation and a plain document may begin in different ways.
    format, first = comparing.as_json(
        [describing.whole_options(task.format(run.rows, run.start.lengths)), first_format]
    )
    return settings | {name: value for name, value in format.items() if value != first[name]}


def _data_of(task: OpenTask, run: Run) -> Settings:
    if not task.has_draws:
        return {"the data": task.data.identity}
    used = (phase.lengths for phase in run.phases if task.name in phase.rates.task_names())
    keys = {label(lengths): [data.key + (data.selection or "") for data in task.data_at(lengths)] for lengths in used}
    return {_DRAWS + at: labelled(f"{len(x)} in number", comparing.digest(x)) for at, x in keys.items()}


def _lasting(phase: Phase) -> Settings:
    rates = labelled(repr(dict(phase.rates.by_name)), comparing.digest(phase.rates.normalized()))
    return {"batch_size": phase.batch_size, "lengths": dict(phase.lengths), "rates": rates, "tasks": phase.task_count}


def _changes(before: Phase, phase: Phase) -> Settings:
    """Returns what happens at a phase's first step. A stage that only repeats the current settings changes nothing."""
    old, new = _lasting(before), _lasting(phase)
    changes = {name: value for name, value in new.items() if not comparing.is_same(old[name], value)}
    if phase.forgets_errors and phase.first_row:
        changes |= {"rates": new["rates"], "rate_changes": True}
    added = {
        name: sorted({*documents.tolist()}.difference(before.excluded.get(name, NO_DOCUMENTS).tolist()))
        for name, documents in phase.excluded.items()
        if documents is not before.excluded.get(name)
    }
    if added := {name: documents for name, documents in added.items() if documents}:
        shown = repr({name: x if len(x) <= _SHOWN_DOCUMENTS else [*x[:3], ...] for name, x in added.items()})
        changes["exclude"] = labelled(shown.replace("Ellipsis", "..."), comparing.digest(added))
    restarted = sorted(name for name, count in phase.restarts.items() if count != before.restarts.get(name))
    return changes | {name: x for name, x in (("skip_steps", phase.skip_steps), ("restart", restarted)) if x}


def before(description: Mapping[str, Any], steps: int) -> RunSettings:
    """The part of a description that has decided the first so many steps of the data."""
    start, stages = description["start"], [stage for stage in description["stages"] if stage["step"] < steps]
    if stages and not stages[0]["step"]:  # It makes no difference whether the run or a stage at its start says these.
        start = start | {name: value for name, value in stages[0].items() if name in start}
        events = {name: value for name, value in stages[0].items() if name in _EVENTS}
        stages = ([{"step": 0, **events}] if events else []) + stages[1:]
    tasks = description["tasks"][: max(stage.get("tasks", 0) for stage in [start, *stages])]
    return {**description, "start": start, "stages": stages, "tasks": tasks}


def flattened(description: Mapping[str, Any]) -> Settings:
    """The whole description as one dict of settings."""
    tasks = {
        f"in Task {task}, {name}": value for task, settings in description["tasks"] for name, value in settings.items()
    }
    stages = {
        f"at step {stage['step']}, {name}": value for stage in description["stages"] for name, value in stage.items()
    }
    return {
        "order_version": description["order_version"],
        **description["run"],
        **description["start"],
        **tasks,
        **stages,
    }


def identity(settings: Settings) -> Settings:
    """Returns what to take a digest of: no labels, and each value as its last digest, which is the most stable."""
    values = comparing.without_defaults(settings).items()
    return {
        name: value["digests"][-1] if isinstance(value, dict) and "digests" in value else value
        for name, value in values
    }


def settings_at(description: Mapping[str, Any], steps: int) -> Settings:
    """The batch size, lengths and rates of the batch after so many steps of the data."""
    settings = dict(description["start"])
    for stage in description["stages"]:
        settings |= {name: value for name, value in stage.items() if name in settings and stage["step"] <= steps}
    return settings


def check(stored: Mapping[str, Any], now: RunSettings, step: int, run: Run, owner: str, otherwise: str) -> None:
    """Refuses to go on at `step` if that would make any earlier batch another than it was.

    Args:
        now: The description of `run`.
        owner: What was stored, such as "The saved state".
        otherwise: A last sentence for the error, about how to go on all the same.
    """
    first_step = run.first_step
    then, past = before(stored, step - first_step), before(now, step - first_step)
    tasks, present = dict(then["tasks"]), dict(past["tasks"])
    # With one Task, more epochs only add rows at the end.
    ignored = {"num_epochs": then["run"]["num_epochs"]} if len(tasks) == 1 else {}
    clauses = comparing.differences(then["run"], past["run"] | ignored)
    for name in (name for name in tasks if name in present):
        # A Stage that is still to come may bring other lengths, and so other draws.
        to_come = {key for key in tasks[name].keys() ^ present[name].keys() if key.startswith(_DRAWS)}
        old, new = ({key: x for key, x in one[name].items() if key not in to_come} for one in (tasks, present))
        clauses += [f"in Task {name}, {clause}" for clause in comparing.differences(old, new)]
    if clauses:
        hint = "Undo that change."
        if any(", the data " in clause for clause in clauses):
            hint += f" To leave documents out, use Stage({step}, exclude=...)."
            hint += f" To add data, cache it as a new Task, and give that Task a rate in Stage({step}, rates=...)."
        raise DataError(f"{owner} is from other data or settings: {comparing.listed(clauses)}.", f"{hint} {otherwise}")
    changed = _first_difference(then, past, first_step)
    if not changed and list(tasks) != list(present):
        changed = {"rates": f"the Tasks were {', '.join(tasks)} and are {', '.join(present)}"}
    if changed:
        # The Stage must also make the changes that came after the first one.
        last, wanted = settings_at(then, step - first_step), settings_at(now, step - first_step)
        for name in _LASTING:
            for clause in comparing.differences({name: last[name]}, {name: wanted[name]}):
                changed.setdefault(name, clause)
        _refuse(changed, now, step, run, owner, otherwise, tasks)


def _first_difference(then: RunSettings, now: RunSettings, first_step: int) -> dict[str, str]:
    """By its name, a clause for each setting that differs at the first step at which any does."""
    old_stages, new_stages = ({stage["step"]: stage for stage in one["stages"]} for one in (then, now))
    old, new = then["start"], now["start"]
    for step in sorted({0, *old_stages, *new_stages}):
        old = {name: old[name] for name in _LASTING} | old_stages.get(step, {})
        new = {name: new[name] for name in _LASTING} | new_stages.get(step, {})
        found = {}
        for name in *_LASTING, *_EVENTS, "rate_changes":
            where = f"at step {step + first_step}, " if step or name not in _LASTING else ""
            for clause in comparing.differences({name: old.get(name)}, {name: new.get(name)}):
                found[name] = where + clause
        if found:
            return found
    return {}


def _refuse(
    changed: Mapping[str, str],
    now: RunSettings,
    step: int,
    run: Run,
    owner: str,
    otherwise: str,
    known: Collection[str],
) -> NoReturn:
    """Raises the error for settings that a Stage could change.

    Args:
        changed: A clause for each of those settings, by its name.
        known: The Tasks that the run has had. A Stage names any other by its cache's folder, or as a View.
    """
    first_step = run.first_step
    wanted = settings_at(now, step - first_step)
    new = {task.name: task.data for task in run.tasks if task.name not in known}
    keys, view_bindings = [], ""
    for number, (name, rate) in enumerate(run.phases[run.phase_at(step)].rates.by_name.items()):
        data, scoped = new.get(name), f"at_{step}_{number}/seqio_vocabs.View"
        if not isinstance(data, ViewData):
            keys.append(f"{data.cache.folder if data else name!r}: {rate!r}")
        elif run.rows.reader == "t5x":
            keys.append(f"@{scoped}(): {rate!r}")
            view_bindings += "".join(f"{scoped}.{key} = {value!r}\n" for key, value in data.arguments().items())
        else:
            keys.append(f"View({', '.join(f'{key}={value!r}' for key, value in data.arguments().items())}): {rate!r}")
    wanted["rates"] = labelled("{" + ", ".join(keys) + "}", "")
    for stage in before(now, step - first_step)["stages"]:
        wanted |= {name: stage[name] for name in _EVENTS if name in stage}
    given = {name: _as_argument(wanted[name]) for name in changed if name in wanted and name != "tasks"}
    hint = f"Restore the settings and the stages that applied before step {step}. "
    if given and run.rows.reader == "t5x":
        bindings = "".join(f"  {name} = {value}\n" for name, value in {"step": step, **given}.items())
        hint += (
            f"To make the change from that step on, add this to the Gin file:\n\nat_{step}/seqio_vocabs.Stage:\n"
            f"{bindings}{view_bindings}{STAGES_IN_GIN}@at_{step}/seqio_vocabs.Stage()]\n\n"
        )
    elif given:
        arguments = ", ".join(f"{name}={value}" for name, value in given.items())
        hint += f"To make the change from that step on, add Stage({step}, {arguments}). "
    raise DataError(f"{owner} is from other settings: {'; '.join(changed.values())}.", hint + otherwise)


def _as_argument(value: Any) -> str:
    return value["label"] if isinstance(value, dict) and "digests" in value else repr(value)
