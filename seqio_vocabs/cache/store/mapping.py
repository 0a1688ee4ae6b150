"""Maps a file as an array, and keeps no file open for that.

Before Python 3.13, `mmap` keeps one open for each mapping, and a hundred caches have more mappings than a process may
have files.
"""

import contextlib
import ctypes
import fcntl
import mmap
import os
import weakref
from collections.abc import Iterator, Sequence
from typing import IO

import numpy as np

# How many items of a large array are worked on at a time.
PIECE = 1 << 20

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_int64
_libc.mmap.restype = ctypes.c_ssize_t
_libc.munmap.argtypes = ctypes.c_void_p, ctypes.c_size_t
_libc.madvise.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int
# By its address, each mapping of this process.
_mappings: "weakref.WeakValueDictionary[int, _Mapping]" = weakref.WeakValueDictionary()


class _Mapping:
    """NumPy keeps this object for as long as any array uses its memory."""

    def __init__(self, file: IO[bytes], dtype: str, shape: Sequence[int]) -> None:
        self.size = os.fstat(file.fileno()).st_size
        self.address = _libc.mmap(None, self.size, mmap.PROT_READ, mmap.MAP_SHARED, file.fileno(), 0)
        if self.address == -1:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()), file.name)
        weakref.finalize(self, _libc.munmap, self.address, self.size).atexit = False
        self.__array_interface__ = {"version": 3, "data": (self.address, True), "typestr": dtype, "shape": (*shape,)}
        _mappings[self.address] = self


def hold(file: IO[bytes]) -> None:
    """Marks a file as in use until it is closed. On Linux the mark also stays for as long as a mapping of it does."""
    with contextlib.suppress(OSError):  # Not every file system has locks.
        fcntl.flock(file, fcntl.LOCK_SH)


def mapped(file: IO[bytes], dtype: str, shape: Sequence[int]) -> np.ndarray:
    return np.asarray(_Mapping(file, dtype, shape))


def pieces(count: int) -> Iterator[slice]:
    """Cuts `range(count)` into at least one piece. What a piece has read of mapped files doesn't stay in memory."""
    for first in range(0, max(count, 1), PIECE):
        yield slice(first, min(first + PIECE, count))
        for reference in _mappings.valuerefs() if count > PIECE // 2 else ():
            if mapping := reference():
                _libc.madvise(mapping.address, mapping.size, mmap.MADV_DONTNEED)
