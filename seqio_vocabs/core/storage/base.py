"""Paths, what is known of a file, and what every kind of file system does."""

import abc
import contextlib
import contextvars
import errno
import os
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import IO, Any, NamedTuple, TypeVar

T = TypeVar("T")
R = TypeVar("R")

_CALLS_AT_ONCE = 32
_callers = contextvars.ContextVar[tuple[threading.Event, ...]]("callers", default=())
_ADVICE = {
    errno.EPROTONOSUPPORT: "Install it, or copy the files to a disk.",
    errno.ENOENT: "Check the path, and that its bucket exists.",
    errno.EPERM: "Check the credentials that this machine uses.",
    errno.EAGAIN: "Check the network and the store, and try again.",
    errno.ESTALE: "Don't change the files during a run. Start the run again.",
    errno.EDQUOT: """Name the project that pays: FSSPEC_GS='{"requester_pays": "PROJECT"}'.""",
    errno.EILSEQ: "Store it again without that encoding, or end its name with .gz.",
}


class FileInfo(NamedTuple):
    path: str
    size: int
    # Differs once the file has been written to or replaced, but also where its bytes are the same: `has_same_bytes`
    # and checksums tell which. On a disk it is the time of the last write, the inode, and the time of the last change
    # of any kind, such as of its permissions. On gs:// it is the CRC32C and the generation, and on s3:// the ETag.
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


def side_by_side(function: Callable[[T], R], items: Iterable[T], near: str) -> list[R]:
    """`map` for work on files. Where `near` is a URL each call mostly waits, so several run at once."""
    items = list(items)
    if local_path(near) is not None or len(items) < 2:
        return list(map(function, items))
    context, has_ended = contextvars.copy_context(), threading.Event()
    context.run(_callers.set, (*_callers.get(), has_ended))
    with ThreadPoolExecutor(_CALLS_AT_ONCE) as pool:
        try:
            return list(pool.map(lambda item: context.copy().run(function, item), items))
        finally:
            has_ended.set()


def is_abandoned() -> bool:
    """Whether this runs in a `side_by_side` that has failed or was interrupted, and only waits for its threads."""
    return any(has_ended.is_set() for has_ended in _callers.get())


class System(abc.ABC):
    """A file system. Only "not found" means that a file is absent. Any other failure is raised, as an `OSError`."""

    @abc.abstractmethod
    def stat(self, path: str) -> FileInfo: ...

    def has_same_bytes(self, then: FileInfo, now: FileInfo) -> bool:
        """Whether two different versions of the same size are known to have the same bytes."""
        return False

    @abc.abstractmethod
    def kind(self, path: str) -> str | None:
        """Either "file" or "directory", or None where there is nothing."""

    def is_file(self, path: str) -> bool:
        return self.kind(path) == "file"

    def is_folder(self, path: str) -> bool:
        return self.kind(path) == "directory"

    @abc.abstractmethod
    def modified_at(self, path: str) -> float:
        """Returns when the file was last written, in seconds since 1970, by the clock of whatever holds it."""

    @abc.abstractmethod
    def list_names(self, folder: str) -> list[str]:
        """Returns the names in a folder, or none if there is no such folder."""

    def list_folder(self, folder: str) -> Listing:
        found = Listing([], [])
        for path in (os.path.join(folder, name) for name in sorted(self.list_names(folder))):
            with contextlib.suppress(FileNotFoundError):  # A link to nothing, or a file that has just gone.
                found.folders.append(path) if self.is_folder(path) else found.files.append(self.stat(path))
        return found

    @abc.abstractmethod
    def open(self, file: str | FileInfo, span: Span | None) -> IO[bytes]: ...

    def read_bytes(self, path: str) -> bytes:
        with self.open(path, None) as stream:
            return stream.read()

    @abc.abstractmethod
    def read_ranges(self, ranges: Sequence[Range]) -> list[bytes]: ...

    @abc.abstractmethod
    def make_folder(self, path: str) -> None: ...

    @abc.abstractmethod
    def rename(self, source: str, destination: str) -> None: ...

    @abc.abstractmethod
    def remove(self, path: str) -> None:
        """Removes a file, or a folder with all its contents. It may be gone already."""

    def remove_file(self, path: str) -> None:
        self.remove(path)

    @abc.abstractmethod
    @contextlib.contextmanager
    def writing_whole(self, path: str, temporary: str) -> Iterator[IO[bytes]]: ...

    @abc.abstractmethod
    def write_bytes(self, path: str, data: bytes) -> None: ...
