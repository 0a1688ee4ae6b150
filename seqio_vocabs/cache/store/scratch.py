"""Keeps arrays that took long to compute on this machine's disk, and maps them, so that its processes share them."""

import contextlib
import json
import os
import time
import warnings
from collections.abc import Callable, Iterator, Mapping

import filelock
import google_crc32c
import numpy as np

from seqio_vocabs.core import storage
from seqio_vocabs.core.identity import comparing

Arrays = Mapping[str, np.ndarray]

# What is computed faster than this, or is smaller, isn't worth a file.
_SECONDS = 1.0
_SMALL_BYTES = 1 << 20
# Holds the checksum of each array's file, by the array's name.
_CHECKSUMS = "checksums.json"
_FORMAT_VERSION = 2


def folder() -> str:
    usual = os.path.join(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "seqio_vocabs")
    return os.path.abspath(os.environ.get("SEQIO_VOCABS_SCRATCH") or usual)


def path_for(key: object) -> str:
    """A place in the scratch folder for what depends on `key` alone, which is anything that JSON holds."""
    return os.path.join(folder(), comparing.digest([_FORMAT_VERSION, key]).removeprefix("sha256:"))


def kept(key: object, compute: Callable[[], Arrays], is_large: bool = False) -> Arrays:
    """Returns `compute()`, from the disk if it has been kept there.

    Args:
        key: All that the result depends on.
        is_large: Always keep the result, and let only one of several processes compute it.
    """
    return _Kept(path_for(key), compute, is_large)


class _Kept(Mapping[str, np.ndarray]):
    """Each array is mapped, and its checksum checked, when it is first used. If that fails, all are computed again."""

    def __init__(self, place: str, compute: Callable[[], Arrays], is_large: bool) -> None:
        self._place, self._compute, self._is_large = place, compute, is_large
        self._arrays: dict[str, np.ndarray] = {}
        self._checksums = self._read_checksums()
        if not self._checksums:
            self._renew(None)

    def __iter__(self) -> Iterator[str]:
        return iter(self._checksums or self._arrays)

    def __len__(self) -> int:
        return len(self._checksums or self._arrays)

    def __getitem__(self, name: str) -> np.ndarray:
        if name not in self._arrays and name in self._checksums and not self._load(name):
            warnings.warn(f"A file in {self._place} is damaged or gone, so it is computed again.", stacklevel=1)
            self._renew(name)
        return self._arrays[name]

    def _read_checksums(self) -> dict[str, int]:
        try:
            return dict(json.loads(storage.read_bytes(os.path.join(self._place, _CHECKSUMS))))
        except (OSError, ValueError, TypeError):  # It isn't there, or a crash has left it empty.
            return {}

    def _load(self, name: str) -> bool:
        try:
            path = os.path.join(self._place, f"{list(self._checksums).index(name)}.npy")
            if _checksum(path) != self._checksums[name]:
                return False
            self._arrays[name] = np.asarray(np.load(path, "r"))
        except (OSError, ValueError):
            return False
        return True

    def _renew(self, needed: str | None) -> None:
        with contextlib.ExitStack() as stack:
            if self._is_large:
                with contextlib.suppress(OSError):  # Saving reports it.
                    stack.enter_context(filelock.FileLock(f"{self._place}.lock"))
                # Another process may have done the work while this one waited.
                self._checksums = self._read_checksums()
                if self._checksums and (needed is None or self._load(needed)):
                    return
            start = time.monotonic()
            self._arrays, self._checksums = dict(self._compute()), {}
            is_slow = time.monotonic() - start >= _SECONDS
            is_worth_it = is_slow and sum(array.nbytes for array in self._arrays.values()) >= _SMALL_BYTES
            if self._is_large or is_worth_it or os.path.isdir(self._place):
                self._save()

    def _save(self) -> None:
        """Saves the arrays, and maps them in place of those in memory."""
        try:
            with storage.staged(self._place) as staging:
                storage.make_folder(staging)
                checksums, mapped = {}, {}
                for number, (name, array) in enumerate(self._arrays.items()):
                    np.save(path := os.path.join(staging, f"{number}.npy"), array)
                    checksums[name], mapped[name] = _checksum(path), np.asarray(np.load(path, "r"))
                storage.write_bytes(os.path.join(staging, _CHECKSUMS), json.dumps(checksums).encode())
                storage.remove(self._place)
                storage.rename(staging, self._place)
            self._arrays = mapped
        except OSError as error:
            if not self._read_checksums():  # Otherwise another process has put the same there at the same time.
                warn_of_failure(error)


def warn_of_failure(error: OSError) -> None:
    warnings.warn(
        f"Can't write in {folder()} ({storage.reason(error)}), so the order of the data is computed again at every "
        "start. Set SEQIO_VOCABS_SCRATCH to a folder on a local disk.",
        stacklevel=1,
    )


def _checksum(path: str) -> int:
    checksum = 0
    with open(path, "rb", buffering=0) as file:
        while data := file.read(1 << 18):
            checksum = google_crc32c.extend(checksum, data)
    return checksum
