"""Describes a user's function or object so that a change to it shows, also in another process.

A function is its name, its source text and the values that it uses: arguments bound by `functools.partial` or Gin,
variables of enclosing functions, and globals. The user's other functions that it calls are followed.
"""

import ast
import contextlib
import dataclasses
import functools
import hashlib
import inspect
import json
import os
import site
import sys
import textwrap
import types
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

# Their code changes with their versions and their results don't, so a function of theirs is known by its name.
_LIBRARIES = {"seqio", "seqio_vocabs", "t5", "tensorflow", "tensorflow_datasets", "gin", "numpy", "absl"}
_INSTALLED = tuple(os.path.join(path, "") for path in (*site.getsitepackages(), site.getusersitepackages()))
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
            yield from self._object(f"{path}.self", value.__self__, depth, _names_in(value.__func__))
        elif hasattr(type(value), "fingerprint"):
            yield path, value.fingerprint
        elif isinstance(value, type):
            yield path, value.__qualname__
            if self._is_users(value):
                yield f"{path}.code", _source_digest(value)
        elif isinstance(value, types.FunctionType) or (callable(value) and hasattr(value, "__wrapped__")):
            yield from self._function(path, value, depth, is_given)
        elif self._is_users(type(value), is_given and callable(value)):
            yield from self._object(path, value, depth, {"__call__"})
        elif hasattr(type(value), "_numpy"):  # An eager tensor.
            yield from self.facts(path, value.numpy(), depth)
        else:
            self.opaque.append(value)
            shown = getattr(value, "__qualname__", None) or repr(value)
            is_stable = isinstance(shown, str) and "0x" not in shown and not isinstance(value, types.ModuleType)
            yield from self.facts(path, shown if is_stable else type(value).__name__, depth)

    def _each(self, path: str, values: Mapping[Any, Any], depth: int, is_given: bool = False) -> Facts:
        for name, value in values.items():
            yield from self.facts(f"{path}.{name}", value, depth + 1, is_given)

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

    def _object(self, path: str, value: Any, depth: int, names: set[str]) -> Facts:
        """Its attributes, and those members of its class that `names` lead to."""
        yield path, type(value).__qualname__
        if self._is_new(value):
            slots = {name: getattr(value, name, None) for name in getattr(value, "__slots__", ())}
            yield from self._each(path, getattr(value, "__dict__", slots), depth)
        pending, done = sorted(names), set(getattr(value, "__dict__", ()))
        while pending:
            name = pending.pop()
            owner = next((kind for kind in type(value).__mro__ if name in vars(kind)), object)
            if name not in done and self._is_users(owner):
                done.add(name)
                member = vars(owner)[name]
                member = getattr(member, "fget", None) or getattr(member, "__func__", member)
                pending += sorted(_names_in(member))
                yield from self.facts(f"{path}.{name}", member, depth + 1, False)

    def _function(self, path: str, wrapper: Any, depth: int, is_given: bool) -> Facts:
        function = inspect.unwrap(wrapper)
        yield path, getattr(function, "__qualname__", type(function).__name__)
        is_users = self._is_users(function, is_given)
        if not isinstance(function, types.FunctionType) or not (is_given or is_users) or not self._is_new(wrapper):
            return
        used = _enclosed(function)
        for name, parameter in inspect.signature(function).parameters.items():
            if parameter.default is not parameter.empty:
                used[name] = parameter.default
        yield from self._each(path, used | _gin_bindings(wrapper), depth, is_given and not is_users)
        if not is_users:
            return
        yield f"{path}.code", _source_digest(function)
        names = _names_in(function)
        for name in sorted(names & function.__globals__.keys()):
            value = function.__globals__[name]
            if not isinstance(value, types.ModuleType):
                yield from self.facts(f"{path}.{name}", value, depth + 1, False)
            elif self._is_users(value):
                members = {member: vars(value)[member] for member in sorted(names & vars(value).keys())}
                yield from self._each(f"{path}.{name}", members, depth)

    def _is_new(self, value: Any) -> bool:
        is_new = id(value) not in self._seen
        self._seen[id(value)] = value
        return is_new

    def _is_users(self, thing: Any, is_given: bool = False) -> bool:
        name = thing.__name__ if isinstance(thing, types.ModuleType) else getattr(thing, "__module__", None) or ""
        package = name.partition(".")[0]
        if (package in _LIBRARIES and not name.startswith("seqio_vocabs.tasks")) or package in sys.stdlib_module_names:
            return False
        if is_given:
            self._own_packages.add(package)
        file = getattr(sys.modules.get(name), "__file__", None) or ""
        return package in self._own_packages or not file.startswith(_INSTALLED)


def _codes(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _codes(constant)


def _names_in(function: Any) -> set[str]:
    """The globals and attributes that a function's code names."""
    code = getattr(inspect.unwrap(function) if callable(function) else None, "__code__", None)
    return {name for inner in _codes(code) for name in inner.co_names} if code else set()


def _enclosed(function: Any) -> dict[str, Any]:
    values = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # The variable has no value yet.
            values[name] = cell.cell_contents
    return {name: value for name, value in values.items() if name != "__class__"}


def _gin_bindings(function: Any) -> dict[str, Any]:
    gin = sys.modules.get("gin")
    if gin is None or not isinstance(function, types.FunctionType) or not hasattr(function, "__wrapped__"):
        return {}
    # For `@scope/name`, Gin wraps the function once more, in one that enters the scope.
    scope = _enclosed(function).get("scope_components")
    try:
        with gin.config_scope(list(scope)) if scope else contextlib.nullcontext():
            return gin.get_bindings(function.__wrapped__ if scope else function)
    except ValueError:  # Another decorator's wrapper.
        return {}


def _source_digest(thing: Any) -> str:
    """Comments and layout don't count. Code that was typed into a prompt has no source, and its bytecode serves."""
    codes = list(_codes(thing.__code__)) if hasattr(thing, "__code__") else []
    try:
        if thing.__name__ != "<lambda>":
            return digest(ast.unparse(ast.parse(textwrap.dedent(inspect.getsource(thing)))))
        # `getsource` gives whole lines, which need not parse, and may hold several lambdas.
        nodes = ast.walk(_parsed("".join(inspect.findsource(thing)[0])))
        found = [node for node in nodes if isinstance(node, ast.Lambda) and node.lineno == codes[0].co_firstlineno]
        if len(found) == 1:
            return digest(ast.unparse(found[0]))
    except SyntaxError:  # A string that spans lines keeps `dedent` from its work.
        return digest(inspect.getsource(thing))
    except (OSError, TypeError):
        pass
    constants = [
        sorted(map(repr, c)) if isinstance(c, frozenset) else repr(c) for code in codes for c in code.co_consts
    ]
    return digest([[c for c in constants if " at 0x" not in c], [(c.co_code.hex(), c.co_names) for c in codes]])


_parsed = functools.lru_cache(4)(ast.parse)
