"""Compiles the loops that NumPy can't do fast."""

from collections.abc import Callable
from typing import Any

import numba


def compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """Runs without the GIL. The machine code is kept beside the source or, where that is read-only, under ~/.cache."""
    try:
        return numba.njit(nogil=True, cache=True)(function)
    except RuntimeError:  # Numba has found no folder to write in, so each process compiles for itself.
        return numba.njit(nogil=True)(function)


def inlined(function: Callable[..., Any]) -> Callable[..., Any]:
    """For a short helper of such a loop, in the same file. A call would count a reference for each array."""
    return numba.njit(inline="always")(function)
