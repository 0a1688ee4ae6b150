"""The earlier stream versions, in which saved iterators go on. CHANGELOG.md says how they differ."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from seqio_vocabs.core.errors import DataError
from seqio_vocabs.core.identity import declared
from seqio_vocabs.core.identity.comparing import Settings, labelled
from seqio_vocabs.migrations import descriptions
from seqio_vocabs.objectives.base import SIDES, Objective
from seqio_vocabs.objectives.tokens import Tokens
from seqio_vocabs.tokenizer.tokenizer import Tokenizer

# A part of a stream that version 3 has changed stores a setting of this name, so an older iterator doesn't fit it.
CHANGED = "what stream version 3 changes"


class StreamRules(NamedTuple):
    """What a stream does. Only the newest version does all of it."""

    version: int
    # Each host gets a fair sample, batches are bounded by bytes, and buckets are read ahead.
    shares_fairly: bool = True
    # An example that truncation leaves without loss is dropped.
    drops_unweighted: bool = True
    # A preference pair whose sides truncation makes equal is dropped.
    drops_ties: bool = True
    # An empty text is dropped, and a holdout keeps together all that the user's steps make of one record.
    corrects_records: bool = True
    # A shuffle takes short runs of records from all over a cache.
    mixes_runs: bool = True
    # A Mixture says of each example whether it is a whole sequence.
    marks_sequences: bool = True

    @property
    def stored_version(self) -> int:
        """Version 3 leaves most streams as they were. Each part that it does change stores CHANGED."""
        return min(self.version, 2)


NEWEST = StreamRules(3)
_SECOND = StreamRules(2, drops_ties=False, corrects_records=False, mixes_runs=False, marks_sequences=False)
_FIRST = _SECOND._replace(version=1, shares_fairly=False, drops_unweighted=False)


def rules_of(version: Any, task_name: str) -> StreamRules:
    for rules in _FIRST, _SECOND, NEWEST:
        if rules.version == version:
            return rules
    raise DataError(f"Task {task_name}: there is no stream_version {version!r}.", "Pass 1 or 2, or leave it out.")


def with_defaults_of(rules: StreamRules, objective: Any) -> Objective:
    if rules != NEWEST and _can_split_at_reasoning(objective):
        return dataclasses.replace(objective, split_at_reasoning=False)
    if rules != NEWEST and isinstance(objective, Tokens) and objective.split is None:
        return dataclasses.replace(objective, split=True)
    return objective


def _can_split_at_reasoning(objective: Objective) -> bool:
    """Whether it is a `Chat` with that option on. Importing the class would make every reader wait for Jinja."""
    return "split_at_reasoning" in declared.options_of(type(objective)) and objective.split_at_reasoning  # type: ignore[attr-defined]


def splits_at_reasoning(objective: Any, tokenizer: Tokenizer) -> bool:
    """Whether a conversation can give several examples, where earlier releases made one."""
    if not _can_split_at_reasoning(objective) or objective.loss_on == "last":
        return False
    from seqio_vocabs.objectives.chat.conversations import default_encoder

    return default_encoder(tokenizer, objective.template).drops_earlier_reasoning


def changes_of(objective: Objective, tokenizer: Tokenizer, rules: StreamRules, is_cached: bool) -> dict[str, str]:
    """The setting for an objective that makes other examples than it did."""
    if isinstance(objective, Tokens) and objective._truncates():
        return {CHANGED: "long examples are truncated"}
    if rules.drops_ties and set(SIDES) <= declared.options_of(type(objective)).keys():
        return {CHANGED: "pairs that are equal after truncation are dropped"}
    if not is_cached and splits_at_reasoning(objective, tokenizer):
        return {CHANGED: "each answer with reasoning ends an example"}
    return {}


def check_unnumbered(fits: bool) -> None:
    """The first release saved no settings with an iterator. `fits` says whether the stream is still what it read."""
    if not fits:
        raise DataError(
            "This iterator was saved by a release that read this data in another order, or began its examples in "
            "another way.",
            "To finish that run, register its Tasks with stream_version=1. If its converter had no start, bos_id or "
            "pad_id, pass start='bos', bos_id=0, pad_id=0.",
        )


def comparable(version: int, saved: Settings, describe: Callable[[], Settings]) -> tuple[Settings, Settings]:
    """What one part of an iterator of this format has saved, and the present settings to compare it with."""
    if version > 1:
        return dict(saved), dict(describe())
    vocabularies = {name: labelled(saved[name], saved[name]) for name in saved if name.endswith("the vocabulary")}
    return descriptions.comparable(saved | vocabularies, describe(), describe)


def arguments_to_resume(saved: Mapping[str, Any], now: Mapping[str, Any]) -> list[str]:
    """What to pass so that one part of a stream is again what an earlier release's defaults made it."""
    arguments = []
    if any(CHANGED in name and name not in saved for name in now):
        arguments.append("stream_version=2 to add_task")
    if any("the file " in name and name not in now for name in saved):
        arguments.append("all_files=True to add_task, if the files that are gone belong to other splits or subsets")
    is_framed_otherwise = any(saved.get(name) != now.get(name) for name in ("start", "bos_id", "pad_id"))
    is_framed_more = any(now.get(name) and not saved.get(name) for name in ("zero_is_bos", "framed"))
    if saved.get("part") == "converter" and (is_framed_otherwise or is_framed_more):
        options = ", ".join(f"{name}={saved[name]!r}" for name in ("start", "bos_id", "pad_id"))
        arguments.append(f"{options} to the converter")
    return arguments
