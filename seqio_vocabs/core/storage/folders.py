"""File systems that have real folders: this machine's disks, and any other of fsspec's."""

import contextlib
import errno
import itertools
import os
import stat
import uuid
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO, Any

from seqio_vocabs.core.storage.paths import ChangedError, FileInfo, Listing, Range, Span, is_url

# How file systems refuse to rename a folder. gcsfuse's is the first, "Too many open files".
_NO_RENAMING = (errno.EMFILE, errno.ENOTSUP, errno.ENOSYS, errno.EXDEV, errno.EPERM)


def hidden_beside(path: str) -> str:
    folder, name = os.path.split(path.rstrip("/"))
    return os.path.join(folder, f".{name}.{uuid.uuid4().hex}.partial")


class FileSystem:
    """One of fsspec's file systems. Only "not found" means that a file is absent, and any other failure is raised."""

    def __init__(self, library: Any) -> None:
        self.library = library

    def stat(self, path: str) -> FileInfo:
        info = self.library.info(path)
        version = tuple(str(info[key]) for key in ("mtime", "ETag", "created") if key in info)
        return FileInfo(path, info["size"], version)

    def shows_same_bytes(self, then: FileInfo, now: FileInfo) -> bool:
        """Whether the file system itself can tell that two different versions of one size have the same bytes."""
        return False

    def has_checksum(self, file: FileInfo) -> bool:
        """Whether `shows_same_bytes` can always tell, since the file system keeps a checksum of this file."""
        return False

    def _type_of(self, path: str) -> str | None:
        try:
            return self.library.info(path)["type"]  # fsspec's `exists` takes any error for "no".
        except FileNotFoundError:
            return None

    def is_file(self, path: str) -> bool:
        return self._type_of(path) == "file"

    def is_folder(self, path: str) -> bool:
        return self._type_of(path) == "directory"

    def modified_at(self, path: str) -> float:
        seconds = self.library.info(path).get("mtime")
        return seconds if isinstance(seconds, float) else self.library.modified(path).timestamp()

    def list_names(self, folder: str) -> list[str]:
        paths = self.library.ls(folder, detail=False) if self.is_folder(folder) else []
        return [os.path.basename(path.rstrip("/")) for path in paths]

    def list_folder(self, folder: str) -> Listing:
        listing = Listing([], [])
        for name in sorted(self.list_names(folder)):
            if self.is_folder(path := os.path.join(folder, name)):
                listing.folders.append(path)
                continue
            with contextlib.suppress(FileNotFoundError):  # A link to nothing, or a file that has just gone.
                listing.files.append(self.stat(path))
        return listing

    def open(self, path: str, mode: str = "rb") -> IO[bytes]:
        return self.library.open(path, mode)

    def read_bytes(self, path: str) -> bytes:
        with self.open(path) as stream:
            return stream.read()

    def read_ranges(self, ranges: Sequence[Range]) -> list[bytes]:
        """Raises `ChangedError` if a file has another version once it has been read."""
        parts = []
        for file, of_file in itertools.groupby(ranges, lambda range: range[0]):
            parts += self.read_spans(file, [(start, end) for _, start, end in of_file])
            if not is_unwritten(file, self.stat(file.path)):
                raise ChangedError(file.path)
        return parts

    def read_spans(self, file: FileInfo, spans: Sequence[Span]) -> list[bytes]:
        parts = []
        with self.open(file.path) as stream:
            for start, end in spans:
                stream.seek(start)
                parts.append(stream.read(end - start))
        return parts

    def make_folder(self, path: str) -> None:
        self.library.makedirs(path, exist_ok=True)

    def rename(self, source: str, destination: str) -> None:
        self.library.mv(source, destination)

    def remove(self, path: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            self.library.rm(path, recursive=self.is_folder(path))

    def remove_file(self, path: str) -> None:
        self.remove(path)

    @contextlib.contextmanager
    def writing_whole(self, path: str, temporary: str) -> Iterator[IO[bytes]]:
        try:
            with self.open(temporary, "wb") as file:
                yield file
            self.rename(temporary, path)
        except BaseException:
            with contextlib.suppress(OSError):
                self.remove(temporary)
            raise


def is_unwritten(then: FileInfo, now: FileInfo) -> bool:
    """The first two values of a version decide, since a disk's third also changes with permissions and links."""
    return (then.size, then.version[:2]) == (now.size, now.version[:2])


def _plain(path: str) -> str:
    return path.removeprefix("file://")


def _info(path: str, found: os.stat_result) -> FileInfo:
    return FileInfo(path, found.st_size, (found.st_mtime_ns, found.st_ino, found.st_ctime_ns))


class Disk(FileSystem):
    """This machine's disks. It bypasses fsspec where that rounds times, or costs a Python call for each line."""

    def stat(self, path: str) -> FileInfo:
        return _info(path, os.stat(_plain(path)))

    def shows_same_bytes(self, then: FileInfo, now: FileInfo) -> bool:
        """Both times must agree, but not the inode: a mounted bucket gives a file another whenever it likes."""
        return then.version[::2] == now.version[::2]

    def _type_of(self, path: str) -> str | None:
        try:
            return "directory" if stat.S_ISDIR(os.stat(_plain(path)).st_mode) else "file"
        except ValueError:  # No file can have such a name.
            return None
        except OSError as error:
            if error.errno in (errno.ENOENT, errno.ENOTDIR, errno.ENAMETOOLONG, errno.ELOOP):
                return None
            raise

    def list_names(self, folder: str) -> list[str]:
        return os.listdir(_plain(folder)) if self.is_folder(folder) else []

    def open(self, path: str, mode: str = "rb") -> IO[bytes]:
        return open(_plain(path), mode, buffering=1 << 16)

    def read_spans(self, file: FileInfo, spans: Sequence[Span]) -> list[bytes]:
        descriptor = os.open(_plain(file.path), os.O_RDONLY)
        try:
            return [os.pread(descriptor, end - start, start) for start, end in spans]
        finally:
            os.close(descriptor)

    def rename(self, source: str, destination: str) -> None:
        os.replace(_plain(source), _plain(destination))


def rename_folder(source: str, destination: str) -> bool:
    """Renames a folder in one step. Where that can't be done it changes nothing, and returns False."""
    if is_url(destination) or _is_on_fuse(source):
        return False
    try:
        os.replace(source, destination)
    except OSError as error:
        if error.errno not in _NO_RENAMING:
            raise
        return False
    return True


def _is_on_fuse(path: str) -> bool:
    """Whether the path is on a FUSE mount, such as a bucket, which may rename a folder file by file, in any order."""
    device, table = os.stat(path).st_dev, Path("/proc/self/mountinfo")
    mounts = table.read_text(errors="replace").splitlines() if table.exists() else []
    return any(line.split()[2] == f"{os.major(device)}:{os.minor(device)}" and " - fuse" in line for line in mounts)
