"""The one module that touches files, here or at a URL. Every failure is an `OSError`."""

import contextlib
import errno
import itertools
import os
import sys
import uuid
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import IO, Any, NamedTuple, TypeVar

import fsspec

from seqio_vocabs.core.gfile import GFileSystem

T = TypeVar("T")
R = TypeVar("R")

_REQUESTS_AT_ONCE = 32


class FileInfo(NamedTuple):
    path: str
    size: int
    # Differs once the file has been written to or replaced, as far as its file system can tell. What follows the first
    # two values also changes with a file's permissions or links, which mustn't stop a run.
    version: tuple[Any, ...]


class ChangedError(OSError):
    """A file is no longer the version that was listed."""

    def __init__(self, path: str) -> None:
        super().__init__(errno.ESTALE, "it was changed or replaced", path)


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


def is_read_by_tensorflow(path: str) -> bool:
    return not is_remote(path) or path.startswith("gs://")


@contextlib.contextmanager
def sharing_listings() -> Iterator[None]:
    yield


def _locate(path: str) -> tuple[fsspec.AbstractFileSystem, str]:
    if (local := local_path(path)) is not None:
        return fsspec.filesystem("file"), local
    scheme = path.partition("://")[0]
    # A plugin such as TensorFlow I/O registers more schemes with TensorFlow when the user imports it.
    gfile = getattr(getattr(sys.modules.get("tensorflow"), "io", None), "gfile", None)
    if scheme in ("gs", "ram") or (gfile and scheme in gfile.get_registered_schemes()):
        return GFileSystem(), path
    try:
        return fsspec.core.url_to_fs(path)
    except (ImportError, ValueError) as error:
        raise OSError(errno.EPROTONOSUPPORT, f"{scheme}:// can't be opened: {error}") from None


def side_by_side(function: Callable[[T], R], items: Iterable[T], near: str) -> list[R]:
    """`map` for work on files. Where `near` is a URL each call mostly waits, so several run at once."""
    if local_path(near) is not None:
        return list(map(function, items))
    with ThreadPoolExecutor(_REQUESTS_AT_ONCE) as pool:
        return list(pool.map(function, items))


def reason(error: OSError) -> str:
    return error.strerror or str(error)


def _kind(path: str) -> str | None:
    """Unlike fsspec's `exists`, this takes only "not found" for an answer, and raises any other error."""
    if (local := local_path(path)) is not None:
        return "directory" if os.path.isdir(local) else "file" if os.path.exists(local) else None
    system, inner = _locate(path)
    try:
        return system.info(inner)["type"]
    except FileNotFoundError:
        return None


def exists(path: str) -> bool:
    return _kind(path) is not None


def is_folder(path: str) -> bool:
    return _kind(path) == "directory"


def stat(path: str) -> FileInfo:
    if (local := local_path(path)) is not None:
        found = os.stat(local)  # fsspec rounds the time.
        return FileInfo(path, found.st_size, (found.st_mtime_ns, found.st_ino, found.st_ctime_ns))
    system, inner = _locate(path)
    info = system.info(inner)
    return FileInfo(path, info["size"], tuple(str(info[key]) for key in ("mtime", "ETag", "created") if key in info))


def stat_all(paths: Sequence[str]) -> list[FileInfo | None]:
    """None for a file that is gone."""

    def stat_one(path: str) -> FileInfo | None:
        try:
            return stat(path)
        except FileNotFoundError:
            return None

    return side_by_side(stat_one, paths, paths[0]) if paths else []


def modified_at(path: str) -> float:
    """In seconds since 1970."""
    system, inner = _locate(path)
    seconds = system.info(inner).get("mtime")
    return seconds if isinstance(seconds, float) else system.modified(inner).timestamp()


def list_names(folder: str) -> list[str]:
    """The sorted names in a folder; none if there is no such folder."""
    if not is_folder(folder):
        return []
    system, inner = _locate(folder)
    return sorted(os.path.basename(path.rstrip("/")) for path in system.ls(inner, detail=False))


def list_files(folder: str) -> list[FileInfo]:
    paths = [os.path.join(folder, name) for name in list_names(folder)]
    return [stat(path) for path in paths if not is_folder(path)]


def walk(folder: str) -> Iterator[tuple[str, list[str]]]:
    """Each folder from `folder` down, with the names of its files."""
    names = list_names(folder)
    inner = [name for name in names if is_folder(os.path.join(folder, name))]
    yield folder, sorted(set(names).difference(inner))
    for name in inner:
        yield from walk(os.path.join(folder, name))


def open_file(path: str, mode: str = "rb") -> IO[bytes]:
    if (local := local_path(path)) is not None:
        # fsspec wraps a file in an object that costs a Python call for each line.
        return open(local, mode, buffering=1 << 16)
    system, inner = _locate(path)
    return system.open(inner, mode)


def read_bytes(path: str) -> bytes:
    with open_file(path) as file:
        return file.read()


def read_ranges(ranges: Sequence[tuple[FileInfo, int, int]]) -> list[bytes]:
    """The bytes between two offsets of each file, which must still be that version."""
    parts = []
    for file, own in itertools.groupby(ranges, lambda range: range[0]):
        descriptor = os.open(local_path(file.path), os.O_RDONLY)
        try:
            parts += [os.pread(descriptor, end - start, start) for _, start, end in own]
            found = os.fstat(descriptor)
        finally:
            os.close(descriptor)
        if (found.st_size, (found.st_mtime_ns, found.st_ino)) != (file.size, file.version[:2]):
            raise ChangedError(file.path)
    return parts


def make_folder(path: str) -> None:
    system, inner = _locate(path)
    system.makedirs(inner, exist_ok=True)


def rename(source: str, destination: str) -> None:
    """Replaces what is at `destination`. On a disk that is one step, also for a folder."""
    system, inner = _locate(source)
    (system.mv if local_path(source) is None else os.replace)(inner, _locate(destination)[1])


def remove(path: str) -> None:
    system, inner = _locate(path)
    with contextlib.suppress(FileNotFoundError):
        system.rm(inner, recursive=is_folder(path))


def flush_to_disk(path: str) -> None:
    """Without this, a power cut can leave a file's new name with none of its data."""
    if not is_url(path):
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


@contextlib.contextmanager
def staged(path: str) -> Iterator[str]:
    """Gives a hidden name beside `path`, and removes what is left under it at the end."""
    folder, name = os.path.split(path.rstrip("/"))
    make_folder(folder)
    temporary = os.path.join(folder, f".{name}.{uuid.uuid4().hex}.partial")
    try:
        yield temporary
    finally:
        remove(temporary)


@contextlib.contextmanager
def writing_whole(path: str, temporary: str) -> Iterator[IO[bytes]]:
    """A reader sees all of the new file or none of it. Until then it is `temporary`."""
    try:
        with open_file(temporary, "wb") as file:
            yield file
        rename(temporary, path)
    finally:
        with contextlib.suppress(OSError):
            remove(temporary)


def write_bytes(path: str, data: bytes) -> None:
    with staged(path) as temporary, writing_whole(path, temporary) as file:
        file.write(data)


def has_checksum(file: FileInfo) -> bool:
    return False


def move_folder(source: str, destination: str) -> None:
    """Moves the contents of `source`: in one step if `destination` is missing or empty, else file by file."""
    if not is_url(destination) and not list_names(destination):
        rename(source, destination)
        return
    for folder, names in walk(source):
        target = destination + folder.removeprefix(source)
        make_folder(target)
        for name in names:
            rename(os.path.join(folder, name), os.path.join(target, name))
