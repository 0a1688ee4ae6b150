"""Paths, what is known of a file, and what to say of a failure."""

import contextlib
import errno
import os
import tempfile
from collections.abc import Iterator
from typing import Any, NamedTuple

_ADVICE = {
    errno.EPROTONOSUPPORT: "Install it, or copy the files to a disk.",
    errno.ENOENT: "Check the path, and that its bucket exists.",
    errno.EPERM: "Check the credentials that this machine uses.",
    errno.EAGAIN: "Check the network and the store, and try again.",
    errno.EBUSY: "Check the network and the store, and try again.",
    errno.ESTALE: "Don't change the files during a run. Start the run again.",
    errno.EDQUOT: """Name the project that pays: FSSPEC_GS='{"requester_pays": "PROJECT"}'.""",
    errno.EILSEQ: "Store it again without that encoding, or end its name with .gz.",
}


class FileInfo(NamedTuple):
    path: str
    size: int
    # Differs once the file has been written to or replaced, even with the same bytes: versions.py tells which. On a
    # disk it is the time of the last write, the inode, and the time of the last change of any kind, such as of the
    # permissions. On gs:// it is the CRC32C and the generation, and on s3:// the ETag.
    version: tuple[Any, ...]


class Listing(NamedTuple):
    files: list[FileInfo]
    folders: list[str]


# The offsets between which a reader means to read a file from start to end.
Span = tuple[int, int]
Range = tuple[FileInfo, int, int]


class ChangedError(OSError):
    """A file is no longer the version that was listed."""

    def __init__(self, path: str) -> None:
        super().__init__(errno.ESTALE, "it was changed or replaced", path)

    def __reduce__(self) -> tuple[Any, ...]:
        return ChangedError, (self.filename,)


def reason(error: OSError) -> str:
    return error.strerror or str(error)


def advice(error: OSError, otherwise: str = "Check the path and its permissions.") -> str:
    """Returns a hint for the error. The same error numbers mean different things on a disk and in a bucket."""
    return _ADVICE.get(error.errno or 0, otherwise) if is_url(str(error.filename)) else otherwise


def path_of(file: str | FileInfo) -> str:
    return file if isinstance(file, str) else file.path


def is_url(path: str) -> bool:
    return "://" in path


def absolute(path: str | os.PathLike[str]) -> str:
    path = os.fspath(path)
    return path if is_url(path) else os.path.abspath(os.path.expanduser(path))


def local_path(path: str) -> str | None:
    """The path on this machine's disks, if that is where it lies."""
    path = path.removeprefix("file://")
    return None if is_url(path) else path


def is_remote(path: str) -> bool:
    return local_path(path) is None and not path.startswith(("ram://", "memory://"))


@contextlib.contextmanager
def in_temporary_folder() -> Iterator[None]:
    """Around writing to a temporary file. If that disk is full, the error names its folder and the setting."""
    try:
        yield
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise
        full = f"the temporary folder {tempfile.gettempdir()} is full (set TMPDIR to one with more space)"
        raise OSError(error.errno, full) from None
