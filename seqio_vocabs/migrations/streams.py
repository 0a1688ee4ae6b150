"""Stream versions 1 and 2, in which the iterators that releases up to 0.3.0 saved go on."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from seqio_vocabs.objectives.base import Objective
from seqio_vocabs.objectives.chat.encoder import default_encoder
from seqio_vocabs.objectives.chat.objective import Chat
from seqio_vocabs.objectives.preference import Preference
from seqio_vocabs.objectives.tokens import Tokens
from seqio_vocabs.tokenizer.tokenizer import Tokenizer

# A part of a stream that version 3 has changed stores a setting of this name, so an older iterator doesn't fit it.
CHANGED = "what stream version 3 changes"


def with_earlier_defaults(objective: Objective) -> Objective:
    if isinstance(objective, Chat):
        return dataclasses.replace(objective, split_at_reasoning=False)
    if isinstance(objective, Tokens) and objective.split is None:
        return dataclasses.replace(objective, split=True)
    return objective


def splits_at_reasoning(objective: Objective, tokenizer: Tokenizer) -> bool:
    """Whether a conversation can give several examples, where earlier releases made one."""
    if not isinstance(objective, Chat) or not objective.split_at_reasoning or objective.loss_on == "last":
        return False
    return default_encoder(tokenizer, objective.template).drops_earlier_reasoning


def changes_of(objective: Objective, tokenizer: Tokenizer, stream_version: int, is_cached: bool) -> dict[str, str]:
    """The setting for an objective that makes other examples than it did."""
    if isinstance(objective, Tokens) and objective._truncates():
        return {CHANGED: "long examples are truncated"}
    if isinstance(objective, Preference) and stream_version > 2:
        return {CHANGED: "pairs that are equal after truncation are dropped"}
    if not is_cached and splits_at_reasoning(objective, tokenizer):
        return {CHANGED: "each answer with reasoning ends an example"}
    return {}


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
