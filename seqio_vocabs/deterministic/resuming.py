"""Writes a saved state in its format, and checks a stored one of any release against a run."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from seqio_vocabs.core.errors import DataError
from seqio_vocabs.core.once import once_per_owner
from seqio_vocabs.deterministic import released, state
from seqio_vocabs.deterministic.run import ORDER_VERSIONS
from seqio_vocabs.deterministic.steps import batch_size_of, count_steps, locate
from seqio_vocabs.deterministic.timeline import Timeline
from seqio_vocabs.identity import comparing

# Version 1 holds digests, and version 2 the settings themselves.
STATE_VERSION = 2


@once_per_owner
def description(timeline: Timeline, batch_size: int | None) -> state.Description:
    return state.describe(timeline.run, batch_size)


def state_at(timeline: Timeline, step: int, batch_size: int | None) -> dict[str, Any]:
    run = timeline.run
    if run.released:
        digests = released.digests_before(timeline, step, batch_size_of(run, run.start, batch_size))
        return {"format_version": 1, "step": step, "digest": comparing.as_json(digests)}
    settings = state.before(description(timeline, batch_size), step - run.first_step)
    return {"format_version": STATE_VERSION, "step": step, "settings": comparing.as_json(settings)}


def settings_in(saved: Mapping[str, Any]) -> Mapping[str, Any]:
    """Returns what a saved state says of its run."""
    if saved["format_version"] > STATE_VERSION:
        raise DataError("This state was saved by a newer seqio-vocabs.", "Upgrade seqio-vocabs here.")
    stored = saved.get("digest" if saved["format_version"] == 1 else "settings")
    if not isinstance(stored, Mapping):
        raise DataError(f"{saved!r:.80} isn't a state of these batches.", "Pass what get_state() returned.")
    return stored


def order_version_in(stored: Mapping[str, Any], owner: str) -> int:
    if (version := stored["order_version"]) not in ORDER_VERSIONS:
        raise DataError(
            f"{owner} is in order version {version}, from a newer seqio-vocabs.", "Upgrade seqio-vocabs here."
        )
    return version


def check(
    stored: Mapping[str, Any], timeline: Timeline, step: int, batch_size: int | None, owner: str, otherwise: str
) -> None:
    """Refuses a run that can't go on from `stored` at `step`.

    In the error, `owner` names what was stored, and `otherwise` says how to go on regardless.
    """
    run = timeline.run
    if "stages" not in stored:
        return released.check(stored, timeline, step, batch_size or run.phases[0].batch_size or 0, owner, otherwise)
    if run.released:
        raise DataError(
            f"{owner} is newer than this dataset, which release 0.2.0 pickled.",
            "Create the dataset again with this release, instead of unpickling it.",
        )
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
