"""Writes a saved state in its format, and checks a stored one of any release against a run."""

import dataclasses
import json
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from seqio_vocabs.core.errors import DataError
from seqio_vocabs.core.identity import comparing
from seqio_vocabs.core.numbers import whole_number
from seqio_vocabs.core.once import once_per_owner
from seqio_vocabs.deterministic import state
from seqio_vocabs.deterministic.run import ORDER_VERSIONS, Run
from seqio_vocabs.deterministic.steps import count_steps, locate
from seqio_vocabs.deterministic.timeline import Timeline
from seqio_vocabs.migrations import states
from seqio_vocabs.objectives.packing.format import ROWS_VERSIONS, RowSettings

# Version 1 holds digests, and version 2 the settings themselves. Version 3 adds "rows_version" and "given" to those.
STATE_VERSION = 3


class Versions(NamedTuple):
    """What a resumed run takes from its stored settings, so that it goes on with the same rows."""

    order_version: int
    rows: RowSettings
    fresh_schedules: frozenset[int]


@once_per_owner
def description(timeline: Timeline, batch_size: int | None) -> state.RunSettings:
    return state.describe(timeline.run, batch_size)


def state_at(timeline: Timeline, step: int, batch_size: int | None) -> dict[str, Any]:
    run = timeline.run
    settings = state.before(description(timeline, batch_size), step - run.first_step)
    return {"format_version": STATE_VERSION, "step": step, "settings": comparing.as_json(settings)}


def read_state(given: Mapping[str, Any] | str | bytes) -> tuple[Mapping[str, Any], int]:
    """Returns what a saved state says of its run, and its step."""
    saved = json.loads(given) if isinstance(given, str | bytes) else given
    version = saved.get("format_version", 0) if isinstance(saved, Mapping) else 0
    if version > STATE_VERSION:
        raise DataError("This state was saved by a newer seqio-vocabs.", "Upgrade seqio-vocabs here.")
    stored = saved.get("digest" if version == 1 else "settings") if version else None
    if not isinstance(stored, Mapping) or "step" not in saved:
        raise DataError(f"{given!r:.80} isn't a state of these batches.", "Pass what get_state() returned.")
    return stored, whole_number("The step", saved["step"], 0)


def versions_in(stored: Mapping[str, Any], run: Run, owner: str) -> Versions:
    """The framing options that `run` leaves unset are taken from `stored` too."""
    order_version, rows_version = stored["order_version"], stored.get("rows_version", 1)
    if order_version not in ORDER_VERSIONS or rows_version not in ROWS_VERSIONS:
        raise DataError(
            f"{owner} is in order version {order_version} and rows version {rows_version}, from a newer seqio-vocabs.",
            "Upgrade seqio-vocabs here.",
        )
    # Version 2 has only the values that the options came to, and version 1 not even those.
    options = stored.get("given") or stored.get("run")
    rows = dataclasses.replace(run.rows.filled_from(options) if options else run.rows, rows_version=rows_version)
    return Versions(order_version, rows, states.fresh_schedules(stored, run))


def repr_of(timeline: Timeline) -> str:
    settings = state.identity(state.flattened(description(timeline, None)))
    settings |= {"weighs what remains": True} if timeline.run.weighs_what_remains else {}
    return f"DeterministicDataset({comparing.digest(settings)})"


def earlier_run_with(text: str, run: Run) -> Run | None:
    """The same run under the defaults of an earlier release, if `text` was its `repr` then."""
    for earlier, reprs in states.earlier_runs(run):
        if text in reprs or text == repr_of(Timeline(earlier)):
            return earlier
    return None


class Repr(str):
    """A dataset's `repr`, which is all that Grain's `DataLoader` keeps of it in a saved state.

    Grain compares that text with this one when it restores, and tells the dataset nothing else. So this comparison is
    where a dataset learns that it resumes a run with earlier defaults.
    """

    # Takes the saved text, and says whether the dataset now has the rows that it stands for.
    resume: Callable[[str], bool]

    def __eq__(self, other: object) -> bool:
        return super().__eq__(other) is True or (type(other) is str and self.resume(other))

    def __ne__(self, other: object) -> bool:
        return not self == other

    __hash__ = str.__hash__

    def __reduce__(self) -> tuple[Any, ...]:
        return str, (self[:],)


def check(
    stored: Mapping[str, Any], timeline: Timeline, step: int, batch_size: int | None, owner: str, otherwise: str
) -> None:
    """Refuses a run that can't go on from `stored` at `step`.

    In the error, `owner` names what was stored, and `otherwise` says how to go on regardless.
    """
    run = timeline.run
    if states.has_only_digests(stored):
        size = batch_size or run.phases[0].batch_size or 0
        return states.check_digests(stored, timeline, step, size, owner, otherwise)
    state.check(stored, description(timeline, batch_size), step, run, owner, otherwise)
    return _check_epochs(stored["run"]["num_epochs"], timeline, step, batch_size, owner)


def _check_epochs(before: int | None, timeline: Timeline, step: int, batch_size: int | None, owner: str) -> None:
    """A run of one Task may change its `num_epochs`, unless that would pass over rows or end before `step`."""
    run = timeline.run
    end = count_steps(timeline, batch_size) if run.num_epochs else None
    if before == run.num_epochs:
        return
    if end is not None and step > end:
        raise DataError(f"{owner} is at step {step}, and this dataset ends at step {end}.", "Raise num_epochs.")
    old_rows = Timeline(dataclasses.replace(run, num_epochs=before, steps=None)).num_rows
    if old_rows is not None and old_rows < locate(timeline, step, batch_size, may_be_end=True)[1]:
        raise DataError(
            f"{owner} is past the end of num_epochs={before}, whose last batch was filled up with padding. "
            "With more epochs that batch has real rows instead, and going on would skip them.",
            f"To give that batch again, with those rows, pass start_step={step - 1} instead of the state.",
        )
