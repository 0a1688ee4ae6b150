"""Users' code as releases up to 0.2.0 described it, in manifests 1 and 2, iterators 1 and states 1."""

import re
from collections.abc import Callable, Mapping
from typing import Any

from seqio_vocabs.core.identity import describing
from seqio_vocabs.core.identity.comparing import Marked, Settings, as_json
from seqio_vocabs.core.identity.plain_walk import PlainWalk
from seqio_vocabs.core.identity.walk import Walk

# This was stored for a dataclass under Python 3.13, which gives every one such a method.
_ADDED_BY_PYTHON = re.compile(r"\.__replace__(\.|$)")


class FirstWalk(PlainWalk):
    """Texts and long numbers were stored as they are. They may be secrets, so no message shows them."""

    def number(self, value: float | None) -> Any:
        plain = super().number(value)
        return plain if Walk.number(self, value) == plain else Marked(plain, is_private=True)

    def text(self, value: str) -> Any:
        return Marked(super().text(value), is_private=True)


def comparable(
    stored: Mapping[str, Any], at_start: Settings, describe: Callable[[], Settings]
) -> tuple[Settings, Settings]:
    """The stored settings, and the present ones in the same description.

    Args:
        at_start: What `describe` gave before the user's code ran. Values that running has changed since, such as a
            counter's, are left out on both sides.
    """
    with describing.anew(Walk):
        before, present = as_json([at_start, describe()])
    with describing.anew(FirstWalk):
        now = describe()
    changed = tuple(f"{name}." for name in before | present if before.get(name) != present.get(name))

    def unchanged(settings: Mapping[str, Any]) -> Settings:
        names = (name for name in settings if not f"{name}.".startswith(changed) and not _ADDED_BY_PYTHON.search(name))
        return {name: settings[name] for name in names}

    return unchanged(stored), unchanged(now)
