"""Compiles the loops that NumPy can't do fast.

Numba renews a function's kept code only when the function's own file changes. So compiled functions call only those
of the same file.
"""

import contextlib
import pickle
import zlib
from collections.abc import Callable
from typing import Any

import numba
from numba.core import caching

_UNUSABLE = (OSError, EOFError, pickle.UnpicklingError)


class _KeptCode(caching.FunctionCache):
    """Kept code only saves time, so a full disk or a file that a killed process cut off means compiling again."""

    def load_overload(self, sig: Any, target_context: Any) -> Any:
        try:
            return super().load_overload(sig, target_context)
        except _UNUSABLE:
            with contextlib.suppress(OSError):
                self.flush()
            return None

    def save_overload(self, sig: Any, data: Any) -> None:
        with contextlib.suppress(*_UNUSABLE):
            super().save_overload(sig, data)


def compiled(function: Callable[..., Any], **options: Any) -> Callable[..., Any]:
    """Runs without the GIL. The machine code is kept beside the source or, where that is read-only, under ~/.cache."""
    # Numbers are compiled in, also imported ones. The code is kept under the function's name, so they go into that.
    numbers = [(name, value) for name, value in function.__globals__.items() if type(value) is int]
    function.__qualname__ += f"_{zlib.crc32(repr(numbers).encode()):08x}"
    result = numba.njit(nogil=True, **options)(function)
    with contextlib.suppress(RuntimeError):  # Numba has found no folder to write in, so each process compiles.
        result._cache = _KeptCode(function)
    return result


def in_place(function: Callable[..., Any]) -> Callable[..., Any]:
    """`compiled`, for a function that makes no array. It counts no references, so calls between such are cheap."""
    return compiled(function, _nrt=False)


def inlined(function: Callable[..., Any]) -> Callable[..., Any]:
    """For a short helper of such a loop, in the same file. A call would count a reference for each array."""
    return numba.njit(inline="always")(function)
