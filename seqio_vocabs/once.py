"""Work that is done once per process, however many threads ask for it."""

import functools
import os
import threading
from collections.abc import Callable
from typing import Any, Generic, ParamSpec, Self, TypeVar, overload

T = TypeVar("T")
P = ParamSpec("P")

_lock = threading.RLock()


def _renew_lock() -> None:
    # A thread that held the lock doesn't exist in a forked child.
    global _lock
    _lock = threading.RLock()


os.register_at_fork(after_in_child=_renew_lock)


def once(function: Callable[P, T]) -> Callable[P, T]:
    """Like `functools.cache`, but two threads never compute the same value."""
    cached: Callable[..., T] = functools.cache(function)

    @functools.wraps(function)
    def locked(*args: P.args, **kwargs: P.kwargs) -> T:
        with _lock:
            return cached(*args, **kwargs)

    return locked


class lazy(Generic[T]):  # noqa: N801
    """Like `functools.cached_property`, under the same lock as `once`."""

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
        name = self._compute.__name__
        with _lock:
            if name not in vars(instance):
                vars(instance)[name] = self._compute(instance)
            return vars(instance)[name]
