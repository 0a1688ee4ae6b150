"""File systems that have real folders: this machine's disks, and any other of fsspec's or TensorFlow's."""

import contextlib
import errno
import itertools
import os
import stat
import uuid
from collections.abc import Iterator, Sequence
from typing import IO

import fsspec

from seqio_vocabs.core.storage.base import ChangedError, FileInfo, Listing, Range, Span, System, is_url, path_of

# How file systems refuse to rename a folder. gcsfuse's is the first, "Too many open files".
_NO_RENAMING = (errno.EMFILE, errno.ENOTSUP, errno.ENOSYS, errno.EXDEV, errno.EPERM)


def hidden_beside(path: str) -> str:
    folder, name = os.path.split(path.rstrip("/"))
    return os.path.join(folder, f".{name}.{uuid.uuid4().hex}.partial")


class Folders(System):
    """A file system with real folders. It takes paths with their scheme, as fsspec's file systems do."""

    def __init__(self, system: fsspec.AbstractFileSystem) -> None:
        self._system = system

    def stat(self, path: str) -> FileInfo:
        info = self._system.info(path)
        version = tuple(str(info[key]) for key in ("mtime", "ETag", "created") if key in info)
        return FileInfo(path, info["size"], version)

    def kind(self, path: str) -> str | None:
        try:
            return self._system.info(path)["type"]  # fsspec's `exists` takes any error for "no".
        except FileNotFoundError:
            return None

    def modified_at(self, path: str) -> float:
        seconds = self._system.info(path).get("mtime")
        return seconds if isinstance(seconds, float) else self._system.modified(path).timestamp()

    def list_names(self, folder: str) -> list[str]:
        paths = self._system.ls(folder, detail=False) if self.is_folder(folder) else []
        return [os.path.basename(path.rstrip("/")) for path in paths]

    def _open(self, path: str, mode: str) -> IO[bytes]:
        return self._system.open(path, mode)

    def open(self, file: str | FileInfo, span: Span | None) -> IO[bytes]:
        return self._open(path_of(file), "rb")

    def read_ranges(self, ranges: Sequence[Range]) -> list[bytes]:
        parts = []
        for file, of_file in itertools.groupby(ranges, lambda range: range[0]):
            found, now = self._read_ranges_of(file.path, [(start, end) for _, start, end in of_file])
            if now.size != file.size or not (now.version[:2] == file.version[:2] or self.has_same_bytes(file, now)):
                raise ChangedError(file.path)
            parts += found
        return parts

    def _read_ranges_of(self, path: str, spans: list[Span]) -> tuple[list[bytes], FileInfo]:
        """Reads ranges of one file, and also returns the file's version after the reads."""
        parts = []
        with self._open(path, "rb") as stream:
            for start, end in spans:
                stream.seek(start)
                parts.append(stream.read(end - start))
        return parts, self.stat(path)

    def make_folder(self, path: str) -> None:
        self._system.makedirs(path, exist_ok=True)

    def rename(self, source: str, destination: str) -> None:
        self._system.mv(source, destination)

    def remove(self, path: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            self._system.rm(path, recursive=self.is_folder(path))

    @contextlib.contextmanager
    def writing_whole(self, path: str, temporary: str) -> Iterator[IO[bytes]]:
        try:
            with self._open(temporary, "wb") as file:
                yield file
            self.rename(temporary, path)
        except BaseException:
            with contextlib.suppress(OSError):
                self.remove(temporary)
            raise

    def write_bytes(self, path: str, data: bytes) -> None:
        self.make_folder(os.path.dirname(path))
        with self.writing_whole(path, hidden_beside(path)) as file:
            file.write(data)


def _plain(path: str) -> str:
    return path.removeprefix("file://")


def _info(path: str, found: os.stat_result) -> FileInfo:
    return FileInfo(path, found.st_size, (found.st_mtime_ns, found.st_ino, found.st_ctime_ns))


class Disk(Folders):
    """This machine's disks. It bypasses fsspec where that rounds times, or costs a Python call for each line."""

    def __init__(self) -> None:
        super().__init__(fsspec.filesystem("file"))

    def stat(self, path: str) -> FileInfo:
        return _info(path, os.stat(_plain(path)))

    def has_same_bytes(self, then: FileInfo, now: FileInfo) -> bool:
        """Both times must agree, but not the inode: a mounted bucket gives a file another whenever it likes."""
        return then.version[::2] == now.version[::2]

    def kind(self, path: str) -> str | None:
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

    def list_folder(self, folder: str) -> Listing:
        """Lists a folder with one system call for each name, since a cache can have a hundred thousand."""
        listing, given, plain = Listing([], []), os.path.join(folder, ""), os.path.join(_plain(folder), "")
        for name in sorted(self.list_names(folder)):
            try:
                found = os.stat(plain + name)
            except FileNotFoundError:  # A link to nothing, or a file that has just gone.
                continue
            if stat.S_ISDIR(found.st_mode):
                listing.folders.append(given + name)
            else:
                listing.files.append(_info(given + name, found))
        return listing

    def _open(self, path: str, mode: str) -> IO[bytes]:
        return open(_plain(path), mode, buffering=1 << 16)

    def _read_ranges_of(self, path: str, spans: list[Span]) -> tuple[list[bytes], FileInfo]:
        descriptor = os.open(_plain(path), os.O_RDONLY)
        try:
            return [os.pread(descriptor, end - start, start) for start, end in spans], _info(path, os.fstat(descriptor))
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
    device = os.stat(path).st_dev
    try:
        with open("/proc/self/mountinfo", errors="replace") as mounts:
            return any(
                line.split()[2] == f"{os.major(device)}:{os.minor(device)}" and " - fuse" in line for line in mounts
            )
    except OSError:  # Only Linux has that file.
        return False
