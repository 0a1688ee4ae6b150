"""Work that is done once per process, however many threads ask for it.

Each value has a lock of its own while it is computed, so a thread waits only for what it needs.
"""

import functools
import os
import threading
from collections.abc import Callable, Hashable
from typing import Any, Generic, ParamSpec, Self, TypeVar, overload

T = TypeVar("T")
P = ParamSpec("P")

_locks: dict[Hashable, Any] = {}
# A thread that held a lock doesn't exist in a forked child, and would never release it.
os.register_at_fork(after_in_child=_locks.clear)


def fill(values: dict[Any, T], key: Hashable, compute: Callable[[], T]) -> T:
    """Returns `values[key]`, which one thread computes if it is missing."""
    if key not in values:
        name = id(values), key
        with _locks.setdefault(name, threading.RLock()):
            try:
                if key not in values:
                    values.setdefault(key, compute())
            finally:
                _locks.pop(name, None)
    return values[key]


def once(function: Callable[P, T]) -> Callable[P, T]:
    """Like `functools.cache`, but two threads never compute the same value."""
    values: dict[Any, T] = {}

    @functools.wraps(function)
    def cached(*args: P.args, **kwargs: P.kwargs) -> T:
        return fill(values, (args, *kwargs.items()), lambda: function(*args, **kwargs))

    return cached


def once_per_owner(function: Callable[P, T]) -> Callable[P, T]:
    """Like `once`, but each value is kept on the first argument, and so is freed with it."""

    @functools.wraps(function)
    def cached(*args: P.args, **kwargs: P.kwargs) -> T:
        values = vars(args[0]).setdefault("_computed", {})
        return fill(values, (function, args[1:], *kwargs.items()), lambda: function(*args, **kwargs))

    return cached


class lazy(Generic[T]):  # noqa: N801
    """Like `functools.cached_property`, but two threads never compute the same value."""

    def __init__(self, compute: Callable[[Any], T]) -> None:
        self._compute = compute
        self.__doc__ = compute.__doc__

    @overload
    def __get__(self, instance: None, owner: type) -> Self: ...
    @overload
    def __get__(self, instance: object, owner: type) -> T: ...
    def __get__(self, instance: object, owner: type) -> Any:
        if instance is None:
            return self
        return fill(vars(instance), self._compute.__name__, lambda: self._compute(instance))
