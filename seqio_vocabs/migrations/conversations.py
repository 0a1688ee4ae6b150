"""Which records the releases up to 0.2.0 may have read otherwise, so that their caches may hold other tokens."""

from collections.abc import Mapping
from typing import Any

from seqio_vocabs.objectives.chat import switches
from seqio_vocabs.objectives.chat.messages import ROLES, from_json

WHAT_CHANGED = (
    'a record has "loss", "train" or a similar key on a message, a role in capitals, content in parts, a call that '
    'the template leaves out, a user\'s <tool_response>, or a "system" beside its messages or its pair'
)
_KEYS = (switches.KEYS - {"weight"}) | {"system", "functions", "tool_calls", "function_call"}


def may_be_read_otherwise(value: Any) -> bool:
    """Of a record, or of any value in one. It errs toward True."""
    value = from_json(value)
    if isinstance(value, Mapping):
        is_plain = value.get("role", ROLES[0]) in ROLES and not isinstance(value.get("content"), list)
        has_key = any(value.get(key) is not None for key in _KEYS) or value.get("from") == "function_call"
        return has_key or not is_plain or any(map(may_be_read_otherwise, value.values()))
    if isinstance(value, list):
        return any(map(may_be_read_otherwise, value))
    return isinstance(value, str) and "<tool_response>" in value
