"""Walks through a user's function or object, and all that it uses, so that an edit of any of it shows.

A function is its name, its source without comments or docstrings, and the values that it uses: arguments bound by
`functools.partial` or Gin, variables of enclosing functions, globals, and its own attributes. The user's other
functions, classes and modules are followed. A library's function is known by its name, and a library's object by what
pickle would save of it.
Anything with a `fingerprint` is known by that alone. Since a value may be a secret, only short numbers are kept
readable.
"""

import argparse
import collections
import contextlib
import copyreg
import dataclasses
import enum
import functools
import importlib
import inspect
import logging
import marshal
import os
import random
import re
import string
import sys
import types
from collections.abc import Hashable, Iterator, Mapping
from typing import Any

import numpy as np

from seqio_vocabs.core.identity import code, declared
from seqio_vocabs.core.identity.comparing import Marked, digest, marked

# Each is a path, such as `load.limit`, and its value.
Described = Iterator[tuple[str, Any]]

# The value of an object that can't be looked into begins with this.
_CLOSED = "a closed "
_ATTRIBUTES = "(attributes)"
LISTED_ITEMS = 16
_ADDRESS = re.compile(r" at 0x[0-9a-f]+")
# Their code changes with their versions and their results don't, so they are never the user's, wherever they lie.
_LIBRARIES = {"seqio", "seqio_vocabs", "t5", "tensorflow", "tensorflow_datasets", "gin", "numpy", "absl"}
_INSTALLED = re.compile(r"[/\\](site|dist)-packages[/\\]")
_SHORT_NUMBER = 8
_CONTAINERS = (dict, list, tuple, set, frozenset, types.MappingProxyType, np.ndarray)
# Unless it was given a seed, such an object has another state in every process.
_RANDOM = (random.Random, np.random.Generator, np.random.RandomState)
_LARGE_ITEMS = 10_000
# By `_quick_key`. A job describes the user's code after each shard, to see whether it keeps state.
_large_digests: dict[Hashable, str] = {}


class _ClosedError(Exception):
    """Something inside a library's object can't be looked into, and so the whole of it stays closed."""


class Walk:
    """Its results are stored, so they must not change."""

    # The deepest nesting to follow. Python's stack can hold this many levels, with a few frames for each.
    max_depth = 100

    def __init__(self) -> None:
        self.opaque: list[Any] = []
        # By id, what is being described or has been. Holding the object keeps its id from being used again.
        self._seen: dict[int, Any] = {}
        # The packages of the functions that were given, which count as the user's even where they are installed.
        self._own_packages: set[str] = set()
        self._files: set[str] = set()
        self._open_collections: set[int] = set()
        self._is_inside_library_object = False

    def describe(self, path: str, value: Any, depth: int, is_given: bool) -> Described:
        """`is_given` is for what the user handed to us, as against what that in turn uses."""
        if value is None or isinstance(value, int | float):
            yield path, self.number(value)
        elif isinstance(value, str | os.PathLike):
            yield path, self.text(str(os.fspath(value)))
        elif isinstance(value, bytes):
            yield path, digest(value)
        elif isinstance(value, np.ndarray | np.generic) and value.dtype != object:
            yield path, digest(repr((value.shape, value.dtype)).encode() + value.tobytes())
        elif depth > self.max_depth:
            yield self.too_deep(path, value)
        elif self.is_container(value):
            yield from self.items(path, value, depth, is_given)
        elif isinstance(value, functools.partial):
            yield from self.describe(path, value.func, depth, is_given)
            yield from self.each(path, {**dict(enumerate(value.args)), **value.keywords}, depth, is_given)
        elif isinstance(value, types.MethodType):
            yield from self.describe(path, value.__func__, depth, is_given)
            yield from self.owner(f"{path}.self", value.__self__, depth, value.__func__.__name__)
        elif isinstance(value, type):
            yield path, value.__qualname__
            if self._is_new(value):
                yield from self.of_class(path, value, depth)
        elif hasattr(type(value), "fingerprint") or "fingerprint" in getattr(value, "__dict__", ()):
            yield path, str(value.fingerprint)
        elif (content := _content_of(value)) is not None:
            yield from self.describe(path, content, depth + 1, False)
        elif isinstance(value, types.FunctionType) or (callable(value) and hasattr(value, "__wrapped__")):
            yield from self._function(path, value, depth, is_given)
        elif not self.is_compiled(type(value)) and self._is_users(type(value), is_given and callable(value)):
            yield from self.users_object(path, value, depth, None)
        elif hasattr(type(value), "_numpy") and value.dtype.is_numpy_compatible:  # An eager tensor.
            yield from self.describe(path, value.numpy(), depth, True)
        else:
            yield from self.library_object(path, value, depth)

    def given(self, values: Mapping[str, Any]) -> dict[str, Any]:
        """Describes what the user handed to us, each under its name."""
        return {
            path: described for name, value in values.items() for path, described in self.describe(name, value, 0, True)
        }

    def each(self, path: str, values: Mapping[Any, Any], depth: int, is_given: bool = False) -> Described:
        for name, value in values.items():
            yield from self.describe(_ADDRESS.sub("", f"{path}.{name}"), value, depth + 1, is_given)

    def number(self, value: float | None) -> Any:
        is_short = value is None or (abs(value) < 10**_SHORT_NUMBER and len(repr(value + 0)) <= _SHORT_NUMBER)
        return value if is_short else digest(repr(value))

    def text(self, value: str) -> Any:
        return digest(value)

    def source(self, function: Any) -> Any:
        return code.tree_of(function)

    def written_members(self, kind: type) -> set[str]:
        return {name for name in code.written_members(kind) if not code.is_from_python(vars(kind)[name])}

    def too_deep(self, path: str, value: Any) -> tuple[str, Any]:
        return self._closed(path, value)

    def is_compiled(self, kind: type) -> bool:
        """Whether a class is written in C or Rust. Its attributes show nothing, and its module's name may be any."""
        return any(isinstance(member, types.MethodDescriptorType) for member in vars(kind).values())

    def is_container(self, value: Any) -> bool:
        return type(value) in _CONTAINERS

    def items(self, path: str, items: Any, depth: int, is_given: bool) -> Described:
        """A collection is one digest, since its keys may be secrets too. A list of steps keeps a path for each."""
        if is_given and isinstance(items, list | tuple) and any(map(callable, items)):
            yield from self.each(path, dict(enumerate(items)), depth, is_given)
            return
        if isinstance(items, Mapping):
            # A dict that was made from a set has another order in every process. One that was typed has the author's.
            files, keys = self._files_that_may_hold(items), tuple(items)
            is_typed = any(keys in code.typed_key_orders(file) for file in files)
        else:
            is_typed = False
        if (quick_key := _quick_key(items, is_typed)) in _large_digests:
            yield path, _large_digests[quick_key]
            return
        if isinstance(items, Mapping):
            values = [part for key in (items if is_typed else sorted(items, key=_stable)) for part in (key, items[key])]
        elif isinstance(items, set | frozenset):
            values = sorted(items, key=_stable)
        else:
            values = list(items.flat if isinstance(items, np.ndarray) else items)
        if len(values) > LISTED_ITEMS:
            # Most large collections are plain data, for which this is many times faster.
            with contextlib.suppress(TypeError, ValueError):
                whole = digest(values)
                if quick_key:
                    _large_digests[quick_key] = whole
                yield path, whole
                return
        if id(items) in self._open_collections:
            yield path, "itself"
            return
        self._open_collections.add(id(items))
        try:
            inner = list(self.each("", dict(enumerate(values)), depth, is_given))
        finally:
            self._open_collections.remove(id(items))
        attributes = [pair for pair in inner if pair[0].endswith(_ATTRIBUTES)]
        yield path, digest([isinstance(items, Mapping), [pair for pair in inner if not pair[0].endswith(_ATTRIBUTES)]])
        if attributes:
            yield f"{path}.{_ATTRIBUTES}", marked(digest(attributes), at_default=True)
        if closed := next((value for _, value in inner if is_closed(value)), None):
            yield f"{path}.item", closed

    def _files_that_may_hold(self, items: Any) -> set[str]:
        """Those of the functions so far, and of the user's modules that have this very dict as a global."""
        if len(items) < 2:
            return set()
        return self._files | {
            file for file, values in self._users_modules if any(value is items for value in list(values.values()))
        }

    @functools.cached_property
    def _users_modules(self) -> list[tuple[str, dict[str, Any]]]:
        return [(file, values) for name, file, values in code.loaded_modules() if self._is_users_module(name, file)]

    def of_class(self, path: str, kind: type, depth: int) -> Described:
        yield from self.members(path, kind, depth, None)
        if dataclasses.is_dataclass(kind) and self._is_users(kind):
            # A factory is no attribute of the class, and neither is the default of a field that has a slot.
            for field in dataclasses.fields(kind):
                default = field.default if field.default_factory is dataclasses.MISSING else field.default_factory
                if default is not dataclasses.MISSING:
                    yield from _at_default(self.describe(f"{path}.{field.name}", default, depth + 1, False))

    def owner(self, path: str, value: Any, depth: int, method: str) -> Described:
        """The object that a method is bound to."""
        if isinstance(value, type) or (self._is_users(type(value)) and not self.is_compiled(type(value))):
            return self.users_object(path, value, depth, {method})
        return self.describe(path, value, depth + 1, False)

    def users_object(self, path: str, value: Any, depth: int, names: set[str] | None) -> Described:
        yield path, type(value).__qualname__
        is_new = self._is_new(value)
        if is_new and not isinstance(value, type):
            for name, attribute in self.attributes(value).items():
                found = self.each(path, {name: attribute}, depth)
                yield from _at_default(found) if declared.is_at_default(value, name) else found
        if is_new or names:
            yield from self.members(path, value, depth, names)

    def attributes(self, value: Any) -> dict[str, Any]:
        slots = {name: getattr(value, name, None) for name in copyreg._slotnames(type(value))}  # type: ignore[attr-defined]
        found = slots | getattr(value, "__dict__", {})
        # A subclass of a collection, such as a named tuple, holds more than its attributes.
        base = next((kind for kind in (dict, list, tuple, set, frozenset) if isinstance(value, kind)), None)
        return found | {"(contents)": base(value)} if base else found

    def library_object(self, path: str, value: Any, depth: int) -> Described:
        if name := code.name_in_its_module(value):  # Such as `os.environ`, which differs in every process.
            yield path, name
            return
        was_inside, seen, self._is_inside_library_object = self._is_inside_library_object, len(self._seen), True
        try:
            found = list(self._as_pickled(path, value, depth))
        except Exception:  # An object may refuse in any way.
            self._seen = dict(list(self._seen.items())[:seen])
            found = None
        finally:
            self._is_inside_library_object = was_inside
        yield from found or [self._closed(path, value)]

    def _as_pickled(self, path: str, value: Any, depth: int) -> Described:
        if isinstance(value, _RANDOM):
            raise _ClosedError
        reduce = copyreg.dispatch_table.get(type(value))
        reduced: Any = reduce(value) if reduce else value.__reduce_ex__(4)
        if isinstance(reduced, str):
            yield path, reduced
            return
        yield path, Marked(type(value).__qualname__, is_library_object=True)
        if not self._is_new(value):
            return
        _, arguments, state, elements, entries = (*reduced, None, None, None)[:5]
        pairs = list(entries or ()) if isinstance(value, collections.OrderedDict) else dict(entries or ())
        yield from self.each(path, {"(contents)": [arguments, list(elements or ()), pairs]}, depth)
        has_names = isinstance(state, dict) and all(isinstance(name, str) and name.isidentifier() for name in state)
        yield from self.each(path, dict(state or {}) if has_names else {"state": state}, depth)

    def _closed(self, path: str, value: Any) -> tuple[str, Any]:
        if self._is_inside_library_object:
            raise _ClosedError
        self.opaque.append(value)
        return path, _CLOSED + type(value).__qualname__

    def members(self, path: str, value: Any, depth: int, names: set[str] | None) -> Described:
        """Those that the user's classes have, of all their members or of the ones that `names` lead to."""
        kinds = (value if isinstance(value, type) else type(value)).__mro__
        if names is None:
            names = {name for kind in filter(self._is_users, kinds) for name in self.written_members(kind)}
        pending, done = sorted(names), set() if isinstance(value, type) else set(getattr(value, "__dict__", ()))
        while pending:
            if (name := pending.pop()) in done:
                continue
            done.add(name)
            # Every class that has it counts, since `super()` may reach it. A library's may call the user's in turn.
            for number, owner in enumerate(kind for kind in kinds[:-1] if name in vars(kind)):
                member = code.function_of(vars(owner)[name])
                pending += sorted(code.names_in(member))
                if self._is_users(owner) and name in self.written_members(owner):
                    yield from self.describe(f"{path}.{'super.' * number}{name}", member, depth + 1, False)

    def follows_library_function(self, function: Any) -> bool:
        """Whether to describe the values that it was made with. Only one that another function made has any."""
        return "<locals>" in function.__qualname__

    def _function(self, path: str, wrapper: Any, depth: int, is_given: bool) -> Described:
        function = inspect.unwrap(wrapper)
        is_users, name = self._is_users(function, is_given), getattr(function, "__qualname__", type(function).__name__)
        yield path, name
        if not isinstance(function, types.FunctionType):
            return
        if not (is_given or is_users or self.follows_library_function(function)) or not self._is_new(wrapper):
            return
        self._files |= {function.__code__.co_filename} if is_users else set()
        defaults = {
            name: parameter.default
            for name, parameter in inspect.signature(function).parameters.items()
            if parameter.default is not parameter.empty
        }
        bound = code.gin_bindings(wrapper)
        for name, value in (code.enclosed(function) | defaults | bound).items():
            found = self.each(path, {name: value}, depth, is_given and not is_users)
            # A library's next version may give its function another parameter, or let it use another variable.
            yield from found if is_users or name in bound else _at_default(found)
        if is_users:
            yield from self._body(path, function, depth)
            yield from self.function_attributes(path, vars(function) | getattr(wrapper, "__dict__", {}), depth)
        for number, layer in enumerate(code.decorators_of(wrapper)):
            if self._is_users(sys.modules.get(layer.__globals__.get("__name__", ""), layer)):
                enclosed = {name: x for name, x in code.enclosed(layer).items() if x is not layer.__wrapped__}
                yield from self.each(f"{path}.decorator{number}", enclosed, depth)
                yield from self._body(f"{path}.decorator{number}", layer, depth)

    def function_attributes(self, path: str, attributes: Mapping[str, Any], depth: int) -> Described:
        """Such as `step.limit`. What was stored before they were described lacks them, and must still fit.

        So they are one setting that counts only where it was stored, and they leave no trace in the rest of the walk.
        """
        public = {name: x for name, x in attributes.items() if not name.startswith("__") and name != code.SENT_BINDINGS}
        seen, files, self._seen = self._seen, set(self._files), dict(self._seen)
        try:
            found = [pair for pair in self.each("", dict(sorted(public.items())), depth) if pair[1] is not None]
        finally:
            self._seen, self._files = seen, files
        yield f"{path}.{_ATTRIBUTES}", marked(digest(found) if found else None, at_default=True)

    def _body(self, path: str, function: Any, depth: int) -> Described:
        yield f"{path}.code", digest(self.source(function))
        names = code.names_in_code(function.__code__)
        yield from self._named(path, function.__globals__, names, depth)
        for name, file in code.imports_in(function):
            if self._is_users_module(name, file):
                yield from self._named(f"{path}.{name}", vars(importlib.import_module(name)), names, depth + 1)

    def _named(self, path: str, values: Mapping[str, Any], names: set[str], depth: int) -> Described:
        """Those of a module's values that some code names."""
        for name in sorted(names & values.keys()):
            if not isinstance(values[name], types.ModuleType):
                yield from self.describe(f"{path}.{name}", values[name], depth + 1, False)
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


def is_closed(value: Any) -> bool:
    """Whether a described value stands for an object that couldn't be looked into."""
    return str(marked(value).value).startswith(_CLOSED)


def _at_default(found: Described) -> Described:
    return ((path, marked(value, at_default=True)) for path, value in found)


def _quick_key(items: Any, is_typed: bool) -> Hashable | None:
    """Stands for a large collection's contents, in this process only. It is far quicker to take than their digest."""
    if not isinstance(items, dict | list | tuple | set | frozenset) or len(items) < _LARGE_ITEMS:
        return None
    try:
        contents = marshal.dumps(list(items) if isinstance(items, set | frozenset) else items, 2)
    except ValueError:  # It holds more than plain data.
        return None
    return type(items), is_typed, hash(contents)


def _stable(value: Any) -> str:
    """A key to sort by that is the same in every process."""
    return repr(sorted(map(_stable, value))) if isinstance(value, frozenset) else _ADDRESS.sub("", repr(value))


def _content_of(value: Any) -> Any:
    """What decides the standard objects in which prompts and settings are usually kept."""
    if isinstance(value, re.Pattern):
        return {"pattern": value.pattern, "flags": value.flags}
    if isinstance(value, string.Template | types.SimpleNamespace | argparse.Namespace):
        return vars(value)
    if (jinja2 := sys.modules.get("jinja2")) and isinstance(value, jinja2.Template):
        # It neither pickles nor keeps its text.
        return digest(code.constants_of(value.root_render_func.__code__))
    if isinstance(value, enum.Enum):
        return {value.name: value.value}
    return "a logger" if isinstance(value, logging.Logger) else None
