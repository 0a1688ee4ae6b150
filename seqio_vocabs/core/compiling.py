"""Compiles the loops that NumPy can't do fast, and keeps the machine code for the next process."""

import contextlib
import linecache
import pickle
import zlib
from collections.abc import Callable
from typing import Any

import numba
import numpy as np
from numba.core import caching
from numba.core.dispatcher import Dispatcher
from numba.core.runtime import rtsys

_UNUSABLE = (OSError, EOFError, pickle.UnpicklingError)


class _KeptCode(caching.FunctionCache):
    """Kept code only saves time, so a full disk or a file that a killed process cut off means compiling again."""

    def load_overload(self, sig: Any, target_context: Any) -> Any:
        try:
            # Numba's own method first loads all of its compiler and SciPy, of which kept code needs only the runtime.
            rtsys.initialize(target_context)
            return self._load_overload(sig, target_context)
        except _UNUSABLE:
            with contextlib.suppress(OSError):
                self.flush()
            return None

    def save_overload(self, sig: Any, data: Any) -> None:
        with contextlib.suppress(*_UNUSABLE):
            super().save_overload(sig, data)


def _checksum_of_inputs(function: Callable[..., Any]) -> int:
    """Of all that is compiled into a function: its file, and the numbers, arrays and compiled functions there.

    The name of a compiled function holds its own such checksum, so an edit shows however many files away it is.
    """
    checksum = zlib.crc32("".join(linecache.getlines(function.__code__.co_filename, function.__globals__)).encode())
    for name, value in function.__globals__.items():
        if isinstance(value, Dispatcher):
            value = value.py_func.__qualname__
        elif isinstance(value, np.ndarray):
            value = zlib.crc32(value.tobytes())
        elif not isinstance(value, int | float | np.number):
            continue
        checksum = zlib.crc32(f"{name}={value}".encode(), checksum)
    return checksum


def compiled(function: Callable[..., Any], **options: Any) -> Callable[..., Any]:
    """Runs without the GIL. The machine code is kept beside the source or, where that is read-only, under ~/.cache."""
    # Numba finds kept code by the function's name, and renews it only when the time or size of its own file changes.
    function.__qualname__ += f"_{_checksum_of_inputs(function):08x}"
    result = numba.njit(nogil=True, **options)(function)
    with contextlib.suppress(RuntimeError):  # Numba has found no folder to write in, so each process compiles.
        result._cache = _KeptCode(function)
    return result


def in_place(function: Callable[..., Any]) -> Callable[..., Any]:
    """`compiled`, for a function that makes no array. It counts no references, so calls between such are cheap."""
    return compiled(function, _nrt=False)


def inlined(function: Callable[..., Any]) -> Callable[..., Any]:
    """For a short helper of such a loop. A call would count a reference for each array."""
    function.__qualname__ += f"_{_checksum_of_inputs(function):08x}"
    return numba.njit(inline="always")(function)
