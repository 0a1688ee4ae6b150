"""Describes a user's function or object so that a change to it shows, also in another process.

A function is its name, its source text and the values that it uses: arguments bound by `functools.partial` or Gin,
variables of enclosing functions, and globals. The user's other functions, classes and modules that it uses are
followed. Anything with a `fingerprint` is known by that alone.
"""

import argparse
import dataclasses
import enum
import functools
import hashlib
import importlib
import inspect
import json
import logging
import os
import re
import string
import sys
import types
from collections.abc import Iterator, Mapping
from typing import Any

import jinja2
import numpy as np

from seqio_vocabs.identity import code

# Their code changes with their versions and their results don't, so a function of theirs is known by its name.
_LIBRARIES = {"seqio", "seqio_vocabs", "t5", "tensorflow", "tensorflow_datasets", "gin", "numpy", "absl"}
_INSTALLED = re.compile(r"[/\\](site|dist)-packages[/\\]")
_ADDRESS = re.compile(r" at 0x[0-9a-f]+")
_MAX_DEPTH = 12
_LISTED_ITEMS = 16
_SHOWN_CHARACTERS = 120
_LISTED_DIFFERENCES = 10


@dataclasses.dataclass(frozen=True, eq=False)
class Description:
    # By a path such as `load.keywords.limit`, a short value.
    facts: dict[str, Any]
    # What can't be looked into. Within one process, these can at least be told apart.
    opaque: tuple[Any, ...] = ()

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Description) or (self.facts, len(self.opaque)) != (other.facts, len(other.opaque)):
            return False
        return all(one is two or (one == two) is True for one, two in zip(self.opaque, other.opaque, strict=True))

    def __reduce__(self) -> tuple[Any, ...]:
        return Description, (self.facts,)


def describe(values: Mapping[str, Any]) -> Description:
    describer = _Describer()
    facts = {path: fact for name, value in values.items() for path, fact in describer.facts(name, value, 0)}
    return Description(facts, tuple(describer.opaque))


def describe_members(value: Any, *names: str) -> dict[str, Any]:
    """The facts of the user's methods and class attributes that calling the methods `names` can reach."""
    return dict(_Describer().members("self", value, 0, set(names)))


def digest(value: Any) -> str:
    data = value if isinstance(value, bytes) else json.dumps(value, sort_keys=True).encode()
    return f"sha256:{hashlib.sha256(data).hexdigest()[:16]}"


def as_json(facts: Mapping[str, Any]) -> dict[str, Any]:
    """As they are once they have been stored and read again."""
    return json.loads(json.dumps(facts))


def differences(then: Mapping[str, Any], now: Mapping[str, Any]) -> list[str]:
    """What has changed between two sets of facts, each as a clause."""
    found = []
    for name in {**then, **now}:
        if name not in then:
            found.append(f"{name} is new ({now[name]!r})")
        elif name not in now:
            found.append(f"{name} is gone")
        elif then[name] != now[name]:
            found.append(f"{name} was {then[name]!r} and is {now[name]!r}")
    return found


def listed(clauses: list[str]) -> str:
    more = len(clauses) - _LISTED_DIFFERENCES
    return "; ".join(clauses[:_LISTED_DIFFERENCES]) + (f"; and {more:,} more" if more > 0 else "")


Facts = Iterator[tuple[str, Any]]


class _Describer:
    def __init__(self) -> None:
        self.opaque: list[Any] = []
        # By id, what is being described or has been. Holding the object keeps its id from being used again.
        self._seen: dict[int, Any] = {}
        # The packages of the functions that were given, which count as the user's even where they are installed.
        self._own_packages: set[str] = set()

    def facts(self, path: str, value: Any, depth: int, is_given: bool = True) -> Facts:
        if value is None or isinstance(value, int):
            yield path, value
        elif isinstance(value, float):
            yield path, value if np.isfinite(value) else repr(value)
        elif isinstance(value, str | os.PathLike):
            text = str(os.fspath(value))
            yield path, text if len(text) <= _SHOWN_CHARACTERS else digest(text)
        elif isinstance(value, bytes):
            yield path, digest(value)
        elif isinstance(value, np.ndarray | np.generic) and value.dtype != object:
            yield path, digest(repr((value.shape, value.dtype)).encode() + value.tobytes())
        elif depth > _MAX_DEPTH:
            yield path, type(value).__name__
        elif isinstance(value, Mapping | list | tuple | set | frozenset | np.ndarray):
            yield from self._items(path, value, depth, is_given)
        elif isinstance(value, functools.partial):
            yield from self.facts(path, value.func, depth, is_given)
            yield from self._each(path, {**dict(enumerate(value.args)), **value.keywords}, depth, is_given)
        elif isinstance(value, types.MethodType):
            yield from self.facts(path, value.__func__, depth, is_given)
            yield from self._object(f"{path}.self", value.__self__, depth, {value.__func__.__name__})
        elif isinstance(value, type):
            yield path, value.__qualname__
            if self._is_new(value):
                yield from self.members(path, value, depth, None)
        elif hasattr(type(value), "fingerprint") or "fingerprint" in getattr(value, "__dict__", ()):
            yield path, str(value.fingerprint)
        elif (content := _content_of(value)) is not None:
            yield from self.facts(path, content, depth + 1, False)
        elif isinstance(value, types.FunctionType) or (callable(value) and hasattr(value, "__wrapped__")):
            yield from self._function(path, value, depth, is_given)
        elif self._is_users(type(value), is_given and callable(value)):
            yield from self._object(path, value, depth, None)
        elif hasattr(type(value), "_numpy"):  # An eager tensor.
            yield from self.facts(path, value.numpy(), depth)
        else:
            self.opaque.append(value)
            shown = getattr(value, "__qualname__", None) or repr(value)
            is_stable = isinstance(shown, str) and "0x" not in shown and not isinstance(value, types.ModuleType)
            yield from self.facts(path, shown if is_stable else type(value).__name__, depth)

    def _each(self, path: str, values: Mapping[Any, Any], depth: int, is_given: bool = False) -> Facts:
        for name, value in values.items():
            yield from self.facts(_ADDRESS.sub("", f"{path}.{name}"), value, depth + 1, is_given)

    def _items(self, path: str, items: Any, depth: int, is_given: bool) -> Facts:
        if isinstance(items, set | frozenset):
            items = sorted(items, key=repr)
        if not isinstance(items, Mapping):
            items = dict(enumerate(items))
        if len(items) <= _LISTED_ITEMS:
            yield from self._each(path, items, depth, is_given) if items else [(path, "empty")]
            return
        try:  # Most large collections are plain data, for which this is many times faster.
            yield path, digest(list(items.items()))
        except (TypeError, ValueError):
            yield path, digest(list(self._each("", items, depth)))

    def _object(self, path: str, value: Any, depth: int, names: set[str] | None) -> Facts:
        yield path, type(value).__qualname__
        is_new = self._is_new(value)
        if is_new and not isinstance(value, type):
            slots = {name: getattr(value, name, None) for name in getattr(value, "__slots__", ())}
            yield from self._each(path, getattr(value, "__dict__", slots), depth)
        if is_new or names:
            yield from self.members(path, value, depth, names)

    def members(self, path: str, value: Any, depth: int, names: set[str] | None) -> Facts:
        """Those that the user's classes have, of all their members or of the ones that `names` lead to."""
        kinds = (value if isinstance(value, type) else type(value)).__mro__
        if names is None:
            names = {name for kind in filter(self._is_users, kinds) for name in code.written_members(kind)}
        pending, done = sorted(names), set() if isinstance(value, type) else set(getattr(value, "__dict__", ()))
        while pending:
            if (name := pending.pop()) in done:
                continue
            done.add(name)
            # Every class that has it counts, since `super()` may reach it. A library's may call the user's in turn.
            for number, owner in enumerate(kind for kind in kinds[:-1] if name in vars(kind)):
                member = code.function_of(vars(owner)[name])
                pending += sorted(code.names_in(member))
                if self._is_users(owner) and name in code.written_members(owner):
                    yield from self.facts(f"{path}.{'super.' * number}{name}", member, depth + 1, False)

    def _function(self, path: str, wrapper: Any, depth: int, is_given: bool) -> Facts:
        function = inspect.unwrap(wrapper)
        yield path, getattr(function, "__qualname__", type(function).__name__)
        is_users = self._is_users(function, is_given)
        if not isinstance(function, types.FunctionType) or not (is_given or is_users) or not self._is_new(wrapper):
            return
        used = code.enclosed(function)
        for name, parameter in inspect.signature(function).parameters.items():
            if parameter.default is not parameter.empty:
                used[name] = parameter.default
        yield from self._each(path, used | code.gin_bindings(wrapper), depth, is_given and not is_users)
        if is_users:
            yield from self._body(path, function, depth)
        for number, layer in enumerate(code.decorators_of(wrapper)):
            if self._is_users(sys.modules.get(layer.__globals__.get("__name__", ""), layer)):
                own = {name: x for name, x in code.enclosed(layer).items() if x is not layer.__wrapped__}
                yield from self._each(f"{path}.decorator{number}", own, depth)
                yield from self._body(f"{path}.decorator{number}", layer, depth)

    def _body(self, path: str, function: Any, depth: int) -> Facts:
        yield f"{path}.code", digest(code.source_of(function))
        names = code.names_in_code(function.__code__)
        yield from self._named(path, function.__globals__, names, depth)
        for name, file in code.imports_in(function):
            if self._is_users_module(name, file):
                yield from self._named(f"{path}.{name}", vars(importlib.import_module(name)), names, depth + 1)

    def _named(self, path: str, values: Mapping[str, Any], names: set[str], depth: int) -> Facts:
        """Those of a module's values that some code names."""
        for name in sorted(names & values.keys()):
            if not isinstance(values[name], types.ModuleType):
                yield from self.facts(f"{path}.{name}", values[name], depth + 1, False)
            elif self._is_users(values[name]):
                yield from self._named(f"{path}.{name}", vars(values[name]), names - {name}, depth + 1)

    def _is_new(self, value: Any) -> bool:
        is_new = id(value) not in self._seen
        self._seen[id(value)] = value
        return is_new

    def _is_users(self, thing: Any, is_given: bool = False) -> bool:
        name = thing.__name__ if isinstance(thing, types.ModuleType) else getattr(thing, "__module__", None) or ""
        return self._is_users_module(name, getattr(sys.modules.get(name), "__file__", None) or "", is_given)

    def _is_users_module(self, name: str, file: str, is_given: bool = False) -> bool:
        package = name.partition(".")[0]
        if (package in _LIBRARIES and not name.startswith("seqio_vocabs.tasks")) or package in sys.stdlib_module_names:
            return False
        if is_given:
            self._own_packages.add(package)
        return package in self._own_packages or not _INSTALLED.search(file)


def _content_of(value: Any) -> Any:
    """What decides the libraries' objects in which prompts and settings are usually kept. Their `repr` hides it."""
    if isinstance(value, re.Pattern):
        return {"pattern": value.pattern, "flags": value.flags}
    if isinstance(value, string.Template | types.SimpleNamespace | argparse.Namespace):
        return vars(value)
    if isinstance(value, jinja2.Template):  # It doesn't keep its text.
        return digest(code.constants_of(value.root_render_func.__code__))
    if isinstance(value, enum.Enum):
        return {value.name: value.value}
    return "a logger" if isinstance(value, logging.Logger) else None
