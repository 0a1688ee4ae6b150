"""Where the scratch folder is, and what is removed from it so that it stays within its bound.

SCRATCH/GROUP/ENTRY/ holds one result. A group has the results that were computed from one cache's documents.
"""

import collections
import contextlib
import fcntl
import glob
import os
import shutil
from typing import NamedTuple

from seqio_vocabs.core.errors import DataError
from seqio_vocabs.core.identity import comparing

ARRAY, PARTIAL = ".array", ".partial"
_FORMAT_VERSION = 3
# A group may take so many times the space of its largest entry. That is enough for its last few Stages.
_GROUP_TIMES = 16
_BYTES_BETWEEN_TRIMS = 32 << 20
# Only what has such a name is ever removed, since the user may have other files in the folder.
_NAME_PATTERN = "[0-9a-f]" * 16
_written_since_trim = float("inf")


def folder() -> str:
    usual = os.path.join(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "seqio_vocabs")
    return os.path.abspath(os.environ.get("SEQIO_VOCABS_SCRATCH") or usual)


def path_for(group: str, key: object) -> str:
    """The folder of the entry that depends on `key` alone, which is anything that JSON holds."""
    names = (comparing.digest([_FORMAT_VERSION, part]).removeprefix("sha256:") for part in (group, key))
    return os.path.join(folder(), *names)


def _bound() -> float:
    if not (setting := os.environ.get("SEQIO_VOCABS_SCRATCH_GB")):
        return shutil.disk_usage(folder()).total / 10
    try:
        return float(setting) * 1e9
    except ValueError:
        raise DataError(f"SEQIO_VOCABS_SCRATCH_GB is {setting!r}.", "Set it to a number, such as 20.") from None


class _Entry(NamedTuple):
    last_used: float
    size: int
    path: str
    files: list[str]


def trim(written: int) -> None:
    """Call it after writing so many bytes. Removes what was used least recently, but nothing that a process holds."""
    global _written_since_trim
    _written_since_trim += written
    if _written_since_trim < min(_BYTES_BETWEEN_TRIMS, _bound() / 16):
        return
    _written_since_trim = 0
    groups = collections.defaultdict(list)
    for entry in _entries():
        groups[os.path.dirname(entry.path)].append(entry)
        for file in (file for file in entry.files if file.endswith(PARTIAL)):
            _remove_unless_held([file])  # A killed process has left it.
    for entries in groups.values():
        # An entry's record stays. It has the few numbers that later Stages are counted from.
        excess = sum(entry.size for entry in entries) - _GROUP_TIMES * max(entry.size for entry in entries)
        for entry in entries:
            arrays = [file for file in entry.files if file.endswith(ARRAY)]
            if excess > 0 and arrays and _remove_unless_held(arrays):
                excess -= entry.size
    entries = _entries()
    excess_in_all = sum(entry.size for entry in entries) - _bound()
    for entry in entries:
        if excess_in_all > 0 and _remove_unless_held(entry.files):
            excess_in_all -= entry.size
            with contextlib.suppress(OSError):
                os.rmdir(entry.path)
                os.rmdir(os.path.dirname(entry.path))


def _entries() -> list[_Entry]:
    """The least recently used comes first."""
    entries = []
    for path in glob.glob(os.path.join(glob.escape(folder()), _NAME_PATTERN, _NAME_PATTERN)):
        with contextlib.suppress(OSError):  # Another process is removing it.
            files = {file.path: file.stat() for file in os.scandir(path)}
            last_used = max((file.st_mtime for file in files.values()), default=0)
            entries.append(_Entry(last_used, sum(file.st_size for file in files.values()), path, list(files)))
    return sorted(entries)


def _remove_unless_held(files: list[str]) -> bool:
    try:
        with contextlib.ExitStack() as stack:
            present = list(filter(os.path.exists, files))
            for path in present:
                fcntl.flock(stack.enter_context(open(path, "r+b")), fcntl.LOCK_EX | fcntl.LOCK_NB)
            for path in present:
                os.remove(path)
    except OSError:
        return False
    return True
