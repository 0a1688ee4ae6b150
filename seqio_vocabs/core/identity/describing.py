"""Turns options and users' code into settings that can be stored, and that show a change in another process too."""

import contextlib
import contextvars
import dataclasses
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from seqio_vocabs.core.identity import declared
from seqio_vocabs.core.identity.comparing import Marked, Settings, as_json, marked
from seqio_vocabs.core.identity.plain_walk import PlainWalk
from seqio_vocabs.core.identity.walk import Walk

# This isn't an argument, since a call may pass through a user's `cache_key`.
_chosen_walk = contextvars.ContextVar[type[Walk] | None]("chosen_walk", default=None)


@contextlib.contextmanager
def anew(walk: type[Walk]) -> Iterator[None]:
    """Within the block, code is described as it is now and in this way, also where a description has been kept."""
    token = _chosen_walk.set(walk)
    try:
        yield
    finally:
        _chosen_walk.reset(token)


def is_anew() -> bool:
    return _chosen_walk.get() is not None


@dataclasses.dataclass(frozen=True, eq=False)
class Description:
    """Some code or options, as settings.

    Attributes:
        settings: By a path such as `load.limit`, a short value or a digest.
        opaque: The objects that can't be looked into. Within one process, they can at least be told apart.
    """

    settings: Settings
    opaque: tuple[Any, ...] = ()

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Description) or len(self.opaque) != len(other.opaque):
            return False
        pairs = zip(self.opaque, other.opaque, strict=True)
        return as_json(self.settings) == as_json(other.settings) and all(a is b or (a == b) is True for a, b in pairs)

    def __reduce__(self) -> tuple[Any, ...]:
        return Description, (self.settings,)


def _walk() -> Walk:
    return (_chosen_walk.get() or Walk)()


def describe(values: Mapping[str, Any]) -> Description:
    """Describes the user's functions and objects, each under its name. walk.py says what counts."""
    walk = _walk()
    return Description(walk.given(values), tuple(walk.opaque))


def describe_members(value: Any, *names: str) -> Settings:
    """Describes the user's methods and class attributes that calling the methods `names` can reach."""
    return dict(_walk().members("self", value, 0, set(names)))


def describe_plainly(values: Mapping[str, Any]) -> Settings:
    """Describes options of ours. They hold no secrets, so their values stay readable."""
    return PlainWalk().given(values)


def describe_options(
    thing: Any, decides: Collection[declared.Decides] = ("tokens", "examples"), only_later: bool = False
) -> Settings:
    """Describes those of its declared options that decide one of these things."""
    settings: Settings = {}
    options = declared.options_of(type(thing))
    for name, value in declared.values_of(thing, decides).items():
        if options[name].is_later:
            settings |= _counted_unless_default(describe_plainly({name: value}), thing, name)
        elif not only_later:
            settings |= describe_plainly({name: value})
    return settings


def whole_options(thing: Any) -> Settings:
    """`describe_options` for a class whose values JSON holds as they are."""
    options = declared.options_of(type(thing))
    return {
        name: Marked(value, at_default=True)
        if options[name].is_later and declared.is_at_default(thing, name)
        else value
        for name, value in declared.values_of(thing).items()
    }


def describe_own_attributes(thing: Any) -> Description:
    """Describes the attributes that a user's subclass adds to the declared options."""
    settings: Settings = {}
    walk, options = _walk(), declared.options_of(type(thing))
    for name, value in vars(thing).items():
        if name not in options and name not in ("metric_fns", "postprocess_fn"):
            settings |= _counted_unless_default(walk.given({name: value}), thing, name)
    return Description(settings, tuple(walk.opaque))


def _counted_unless_default(settings: Settings, thing: Any, name: str) -> Settings:
    is_default = declared.is_at_default(thing, name)
    return {path: marked(value, at_default=True) if is_default else value for path, value in settings.items()}
