"""Keeps arrays that took long to compute on this machine's disk, and maps them, so that its processes share them."""

import contextlib
import os
import time
import warnings
from collections.abc import Callable

import filelock
import numpy as np

from seqio_vocabs.core import storage
from seqio_vocabs.identity import describing

Arrays = dict[str, np.ndarray]

# What is computed faster than this isn't worth a file.
_SECONDS = 1.0
_SMALL_BYTES = 1 << 20


def folder() -> str:
    usual = os.path.join(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "seqio_vocabs")
    return os.environ.get("SEQIO_VOCABS_SCRATCH") or usual


def kept(facts: object, compute: Callable[[], Arrays], is_large: bool = False) -> Arrays:
    """`compute()`, which must depend on `facts` alone. Of several processes, only one computes what `is_large`."""
    place = os.path.join(folder(), describing.digest(facts).removeprefix("sha256:"))
    with contextlib.ExitStack() as stack:
        if is_large and not os.path.isdir(place):
            with contextlib.suppress(OSError):  # Saving reports it.
                stack.enter_context(filelock.FileLock(f"{place}.lock"))
        if (arrays := _load(place)) is not None:
            return arrays
        start = time.monotonic()
        arrays = compute()
        if not is_large and (
            time.monotonic() - start < _SECONDS or sum(x.nbytes for x in arrays.values()) < _SMALL_BYTES
        ):
            return arrays
        try:
            _save(place, arrays)
        except OSError as error:
            warnings.warn(
                f"Can't write in {folder()} ({storage.reason(error)}), so every start computes its order again. "
                "Set SEQIO_VOCABS_SCRATCH to a folder on a local disk.",
                stacklevel=1,
            )
        return _load(place) or arrays


def _load(place: str) -> Arrays | None:
    try:
        names = storage.read_bytes(os.path.join(place, "names")).decode().split("\n")
        return {name: np.asarray(np.load(os.path.join(place, f"{index}.npy"), "r")) for index, name in enumerate(names)}
    except (OSError, ValueError, EOFError):  # It isn't there, or a cleaner of old files has taken a part.
        return None


def _save(place: str, arrays: Arrays) -> None:
    with storage.staged(place) as staging:
        storage.make_folder(staging)
        for index, array in enumerate(arrays.values()):
            np.save(path := os.path.join(staging, f"{index}.npy"), array)
            storage.flush_to_disk(path)
        storage.write_bytes(os.path.join(staging, "names"), "\n".join(arrays).encode())
        if _load(place) is None:
            storage.remove(place)
            storage.rename(staging, place)
