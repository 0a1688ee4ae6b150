"""The one comparison of stored settings with the present ones, for manifests, iterators, states and T5X's record.

Settings are a flat dict from a name to a JSON value. On the present side, a value may be `Marked`.
"""

import dataclasses
import hashlib
import json
import re
from collections.abc import Mapping
from typing import Any

Settings = dict[str, Any]

_LISTED_DIFFERENCES = 10
_DIGEST = re.compile(r"sha256:[0-9a-f]{16}")


@dataclasses.dataclass(frozen=True)
class Marked:
    """A value, with how to compare it. Only the value is stored.

    Attributes:
        at_default: It is compared only if the stored settings have it, so adding an option refuses nothing.
        is_private: It comes from the user's code, and may be a secret, so no message shows it.
        is_library_object: Its attributes come and go with the library's version. Those that both sides have count.
    """

    value: Any
    at_default: bool = False
    is_private: bool = False
    is_library_object: bool = False


def marked(value: Any, **marks: bool) -> Marked:
    return dataclasses.replace(value, **marks) if isinstance(value, Marked) else Marked(value, **marks)


def always_stored(**values: Any) -> Settings:
    """Settings that are stored even at their defaults, and compared only with what has them."""
    return {name: Marked(value, at_default=True) for name, value in values.items()}


def labelled(label: str, *digests: str | None) -> dict[str, Any]:
    """A value that is compared by its digests, of which one must agree, and that messages show by its label."""
    return {"label": label, "digests": [one for one in digests if one]}


def _unmarked(value: Any) -> Any:
    if not isinstance(value, Marked):
        raise TypeError(f"A {type(value).__name__} can't be stored as JSON.")
    return value.value


def as_json(value: Any) -> Any:
    """`value` as it is once it has been stored and read again."""
    return json.loads(json.dumps(value, default=_unmarked))


def digest(value: Any) -> str:
    """A short digest of bytes, or of anything that JSON holds."""
    data = value if isinstance(value, bytes) else json.dumps(value, sort_keys=True, default=_unmarked).encode()
    return f"sha256:{hashlib.sha256(data).hexdigest()[:16]}"


def without_defaults(settings: Mapping[str, Any]) -> Settings:
    """What to take a digest of, so that the digest stays the same when an option is added."""
    return {name: value for name, value in settings.items() if not (isinstance(value, Marked) and value.at_default)}


def is_same(stored: Any, now: Any) -> bool:
    """Whether two values, both as JSON gives them, stand for the same setting."""
    if _is_labelled(stored) and _is_labelled(now):
        return not set(stored["digests"]).isdisjoint(now["digests"])
    return stored == now


def differences(stored: Mapping[str, Any], now: Mapping[str, Any]) -> list[str]:
    """Says what has changed, in one clause for each setting, such as "seed was 0 and is 1"."""
    found, values = [], as_json(now)
    for name in {**stored, **now}:
        marks = marked(now.get(name))
        if name in stored and name in now:
            if not is_same(stored[name], values[name]):
                found.append(_changed(name, stored[name], values[name], marks.is_private))
        elif not (marks.at_default or _is_covered(name, stored, now)):
            shown = None if name in stored or marks.is_private else _shown(values[name])
            found.append(f"{name} is gone" if name in stored else f"{name} is new" + (f" ({shown})" if shown else ""))
    return found


def listed(clauses: list[str]) -> str:
    """The first few clauses, joined."""
    more = len(clauses) - _LISTED_DIFFERENCES
    return "; ".join(clauses[:_LISTED_DIFFERENCES]) + (f"; and {more:,} more" if more > 0 else "")


def _is_covered(name: str, stored: Mapping[str, Any], now: Mapping[str, Any]) -> bool:
    """Whether a name that only one side has needs no clause of its own, given what it is a part of."""
    parent = name.rpartition(".")[0]
    while parent and parent not in stored and parent not in now:
        parent = parent.rpartition(".")[0]
    if not parent:
        return False
    is_added_or_removed = (parent in stored) != (parent in now) and not marked(now.get(parent)).at_default
    return is_added_or_removed or marked(now.get(parent)).is_library_object


def _is_labelled(value: Any) -> bool:
    return isinstance(value, dict) and value.keys() == {"label", "digests"}


def _shown(value: Any) -> str | None:
    """None for a digest, which would tell a reader nothing."""
    if _is_labelled(value):
        return value["label"]
    return None if isinstance(value, str) and _DIGEST.fullmatch(value) else repr(value)


def _changed(name: str, stored: Any, now: Any, is_private: bool) -> str:
    before, after = _shown(stored), _shown(now)
    if is_private or before is None or after is None:
        return f"{name} has changed"
    return (
        f"{name} has changed, though it is still {after}" if before == after else f"{name} was {before} and is {after}"
    )
