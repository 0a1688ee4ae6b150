"""TensorFlow's file systems, such as `gs://` and `ram://`, behind fsspec's interface. Using one loads TensorFlow."""

import contextlib
import errno
import importlib
import io
from collections.abc import Iterator
from typing import Any

from seqio_vocabs.core.once import once

_TRIES = 3
_ERRORS = {"NotFoundError": errno.ENOENT, "PermissionDeniedError": errno.EACCES, "InvalidArgumentError": errno.EINVAL}


@contextlib.contextmanager
def _gfile() -> Iterator[Any]:
    """`tf.io.gfile`, with its errors turned into Python's."""
    tf = importlib.import_module("tensorflow")
    try:
        yield tf.io.gfile
    except tf.errors.OpError as error:
        raise OSError(_ERRORS.get(type(error).__name__, errno.EIO), error.message) from None


@once
def can_read(path: str) -> bool:
    """False only if TensorFlow is refused each time, since all the hosts of a run must get the same answer."""
    for _ in range(_TRIES):
        try:
            with _gfile() as gfile:
                return bool(gfile.stat(path))
        except OSError as error:
            if error.errno not in (errno.EACCES, errno.EINVAL):
                raise
    return False


class _Reader(io.RawIOBase):
    def __init__(self, path: str) -> None:
        with _gfile() as gfile:
            self._file = gfile.GFile(path, "rb")
            self._size = self._file.size()

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        with _gfile():
            self._file.seek(offset, whence)
            return self._file.tell()

    def readinto(self, buffer: Any) -> int:
        with _gfile():
            data = self._file.read(len(buffer))
            # The store unpacks such an object on the way, and a reader that goes by its size would lose the rest.
            if data and self._file.tell() > self._size:
                raise OSError(errno.EILSEQ, "it is stored with Content-Encoding: gzip", self._file.name)
        buffer[: len(data)] = data
        return len(data)


@contextlib.contextmanager
def _writer(path: str) -> Iterator[Any]:
    with _gfile() as gfile, gfile.GFile(path, "wb") as file:
        file.write(b"")  # GFile makes the file only when it is first used.
        yield file


class GFileSystem:
    def info(self, path: str) -> dict[str, Any]:
        with _gfile() as gfile:
            # `isdir` takes any error for "no", but only it knows the folders of ram://.
            is_folder = path.startswith("ram://") and gfile.isdir(path)
            if is_folder or (found := gfile.stat(path)).is_directory:
                return {"size": 0, "type": "directory"}
        return {"size": found.length, "type": "file", "mtime": found.mtime_nsec / 1e9}

    def ls(self, path: str, detail: bool) -> list[str]:
        with _gfile() as gfile:
            return gfile.listdir(path)

    def open(self, path: str, mode: str) -> Any:
        return io.BufferedReader(_Reader(path), 1 << 16) if mode == "rb" else _writer(path)

    def makedirs(self, path: str, exist_ok: bool) -> None:
        with _gfile() as gfile:
            gfile.makedirs(path)

    def mv(self, source: str, destination: str) -> None:
        with _gfile() as gfile:
            gfile.rename(source, destination, overwrite=True)

    def rm(self, path: str, recursive: bool) -> None:
        with _gfile() as gfile:
            (gfile.rmtree if recursive else gfile.remove)(path)
