"""Threads for requests to a store, which mostly wait."""

import contextlib
import contextvars
import math
import os
import threading
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

from seqio_vocabs.core.storage.paths import local_path

T = TypeVar("T")
REQUESTS_AT_ONCE = 64
_CGROUPS = Path("/sys/fs/cgroup")
# For each pool that this call runs inside, the event that is set when the pool is shut down.
_endings = contextvars.ContextVar[tuple[threading.Event, ...]]("endings", default=())


class Threads(ThreadPoolExecutor):
    """A pool whose requests stop being retried once it is shut down, as after a failure or Ctrl-C."""

    def __init__(self) -> None:
        super().__init__(REQUESTS_AT_ONCE, "seqio_vocabs")
        self._has_ended = threading.Event()

    def submit(self, function: Callable[..., T], /, *arguments: Any, **options: Any) -> Future[T]:
        context = contextvars.copy_context()
        context.run(_endings.set, (*_endings.get(), self._has_ended))
        return super().submit(context.run, function, *arguments, **options)

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = True) -> None:
        self._has_ended.set()
        super().shutdown(wait, cancel_futures=cancel_futures)


def is_abandoned() -> bool:
    """Whether this runs in a pool that has been shut down, so that nobody wants its result."""
    return any(has_ended.is_set() for has_ended in _endings.get())


def side_by_side(function: Callable[[Any], T], items: Iterable[Any], near: str) -> list[T]:
    """`map` for work on files. Where `near` is a URL, several calls run at once."""
    items = list(items)
    if local_path(near) is not None or len(items) < 2:
        return list(map(function, items))
    with Threads() as pool:
        return list(pool.map(function, items))


def count_cores() -> int:
    """Those that this process may run on, or fewer if its control group has a quota, as under `docker --cpus`."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    groups = ["/"]
    with contextlib.suppress(OSError):
        groups += [line.split(":", 2)[-1] for line in Path("/proc/self/cgroup").read_text().splitlines()]
    for group in {folder.relative_to("/") for name in groups for folder in (Path(name), *Path(name).parents)}:
        version_2 = [_CGROUPS / group / "cpu.max"]
        version_1 = [_CGROUPS / "cpu" / group / f"cpu.cfs_{name}_us" for name in ("quota", "period")]
        for files in version_2, version_1:
            with contextlib.suppress(OSError, ValueError):  # Without a quota, a file is missing or says "max".
                quota, period = (int(word) for file in files for word in file.read_text().split())
                cores = min(cores, math.ceil(quota / period)) if quota > 0 else cores
    return cores
