"""The states and T5X records of release 0.2.0, which knew a run only by a few digests."""

import dataclasses
import itertools
from collections.abc import Iterator, Mapping
from typing import Any

from seqio_vocabs.deterministic import state
from seqio_vocabs.deterministic.run import Run
from seqio_vocabs.deterministic.timeline import Timeline
from seqio_vocabs.identity import comparing, declared, describing
from seqio_vocabs.identity.comparing import Settings, digest

RATES = "the rates, by the row at which they begin,"
_DATA, _SHAPING, _TASKS = "the data", "the objectives, lengths and converter", "the Tasks"


def digests_of(run: Run) -> Iterator[Mapping[str, Any]]:
    """The digests that the release had for the run before its stages.

    A user's objective may have got new fields since, and a digest doesn't say which it had. So those at their defaults
    are left out one by one, the last first.
    """
    tasks, lengths = run.tasks[: run.start.task_count], dict(run.start.lengths)
    formats = [comparing.without_defaults(describing.whole_options(task.format(run.rows, lengths))) for task in tasks]
    shapings = [task.as_released or {} for task in tasks]
    fields = (
        name.partition(".")[0]
        for described in shapings
        for name in described
        if name not in comparing.without_defaults(described)
    )
    later = {name for options in declared.OPTIONS.values() for name, option in options.items() if option.is_later}
    optional = [name for name in dict.fromkeys(fields) if name not in later]
    for count in range(len(optional), -1, -1):
        each = []
        for task, shaping, format in zip(tasks, shapings, formats, strict=True):
            kept = comparing.without_defaults(shaping) | {
                n: x for n, x in shaping.items() if n.partition(".")[0] in optional[:count]
            }
            each.append(digest([task.data.documents.digest, task.tokenizer.fingerprint, kept, lengths, format]))
        yield {
            _DATA: digest([task.data.documents.digest for task in tasks]),
            _SHAPING: digest(each),
            _TASKS: digest([task.name for task in tasks]),
            "seed": run.seed,
            "shuffle": run.shuffle,
            "num_epochs": run.num_epochs if len(tasks) > 1 else None,
        }


def digests_before(timeline: Timeline, steps: int, batch_size: int, known: Mapping[str, Any]) -> Settings:
    """Returns what release 0.2.0 compared after so many steps. Of `digests_of`, it takes those that match `known`."""
    run, changes = timeline.run, {0: timeline.run.start.rates}
    changes |= {change.step: change.rates for change in run.changes if change.is_rate_change and change.rates}
    rates = []
    for step in sorted(step for step in changes if step < max(steps, 1)):
        phase, count = dataclasses.replace(run.start, rates=changes[step]), run.start.task_count
        # The release gave a lone Task the share 1, and one in a Mixture its rows for each example.
        is_mixture = count > 1 or known[RATES][0][1] != digest(["1"])
        shares = timeline.shares_of(phase.rates, phase) if is_mixture else timeline.shares(phase)
        rates.append([step * batch_size, digest(list(map(str, shares[:count])))])
    candidates = digests_of(run)
    first = next(candidates)
    matching = (digests for digests in itertools.chain([first], candidates) if digests[_SHAPING] == known[_SHAPING])
    return {"order_version": 1, **next(matching, first), "batch_size": batch_size, RATES: rates}


def check(
    stored: Mapping[str, Any], timeline: Timeline, step: int, batch_size: int, owner: str, otherwise: str
) -> None:
    """`state.check` for what the release stored."""
    run, steps = timeline.run, step - timeline.run.first_step
    then = {**stored, RATES: [x for x in stored[RATES] if x[0] < max(steps * stored["batch_size"], 1)]}
    now = digests_before(timeline, steps, run.start.batch_size or batch_size, stored)
    differing = [name for name in then if then[name] != now.get(name)]
    early = [change.step for change in run.changes if not change.is_rate_change and change.step < step and steps]
    if not differing and not early:
        return
    lengths, names = dict(run.start.lengths), ", ".join(task.name for task in run.tasks[: run.start.task_count])
    format = comparing.without_defaults(describing.whole_options(run.tasks[0].format(run.rows, lengths)))
    # The release stored too little to say more.
    explained = {
        _TASKS: ("rates", f"its Tasks weren't {names}"),
        _DATA: ("data", f"one of {names} had a different cache"),
        _SHAPING: (
            "lengths",
            f"the lengths, the converter or an objective differed from the present ones, which are {format}",
        ),
        RATES: ("rates", f"the rates weren't {dict(run.start.rates.by_name)}, or changed at other steps"),
    }
    # Each of those digests holds those before it.
    changed = dict(explained[name] for name in [name for name in explained if name in differing][:1])
    for name in (name for name in differing if name not in explained):
        changed[name] = comparing.differences({name: then[name]}, {name: now.get(name)})[0]
    if not changed:
        changed = {"stages": f"it had no Stage at step {early[0]}"}
    state.refuse(changed, state.describe(run, batch_size), step, run, owner, otherwise)


def reprs_of(run: Run) -> Iterator[str]:
    """What the run's `repr` may have been in that release."""
    if run.order_version == 1 and all(change.is_rate_change for change in run.changes):
        yield from (f"DeterministicDataset({digest(digests)})" for digests in digests_of(run))
