"""The keys with which a message says whether, and how much, to train on it."""

import math
from collections.abc import Mapping
from typing import Any

from seqio_vocabs.core.errors import BadRecordError

WEIGHTS = ("weight", "loss_weight", "loss_scale")
# By name, the value that gives a message loss.
_SWITCHES = {
    **dict.fromkeys(("loss", "has_loss", "loss_mask", "step_loss_mask", "train", "training", "trainable"), True),
    "masked": False,
}
# These give loss to a part of a message.
_SPANS = ("train_detail", "training_detail")
KEYS = frozenset((*WEIGHTS, *_SWITCHES, *_SPANS))


def with_one_weight(message: Mapping[str, Any], what: str) -> dict[str, Any]:
    """The message with only "weight" in place of all those keys."""
    rest = {key: value for key, value in message.items() if key not in KEYS}
    if spans := [key for key in _SPANS if message.get(key)]:
        raise BadRecordError(
            f'{what} has "{spans[0]}", and a part of a message can\'t have a loss of its own.',
            "Remove that key with preprocess, or tokenize the data yourself and use the objective Tokens with labels.",
        )
    weights = [message[key] for key in WEIGHTS if key in message]
    for weight in weights:
        if not isinstance(weight, int | float) or not 0 <= weight < math.inf:
            raise BadRecordError(f"{what} has the weight {weight!r:.40}.", "Give it a number, 0 or more.")
    if len(set(weights)) > 1:
        raise BadRecordError(f"{what} has several weights, {weights}.", "Keep one of them.")
    switches = [_is_on(message[key], key, what) == on for key, on in _SWITCHES.items() if key in message]
    if not weights and not switches:
        return rest
    return rest | {"weight": (weights[0] if weights else 1) if all(switches) else 0}


def _is_on(value: Any, key: str, what: str) -> bool:
    given = {"true": True, "false": False}.get(value.lower(), value) if isinstance(value, str) else value
    if not isinstance(given, int | float) or given not in (0, 1):
        raise BadRecordError(
            f'{what} has "{key}": {value!r:.40}.', 'Make it true or false. For a number, use "weight".'
        )
    return bool(given)
