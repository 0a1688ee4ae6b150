"""TensorFlow's file systems, such as `gs://` and `ram://`, as one of fsspec's. Making one loads TensorFlow."""

import contextlib
import errno
import importlib
import io
from collections.abc import Iterator
from typing import Any

import fsspec

from seqio_vocabs.core.once import once

_TRIES = 3


@contextlib.contextmanager
def _gfile() -> Iterator[Any]:
    """`tf.io.gfile`, with its errors turned into Python's."""
    tf = importlib.import_module("tensorflow")
    try:
        yield tf.io.gfile
    except tf.errors.OpError as error:
        codes = {
            tf.errors.NotFoundError: errno.ENOENT,
            tf.errors.PermissionDeniedError: errno.EACCES,
            tf.errors.InvalidArgumentError: errno.EINVAL,
        }
        raise OSError(codes.get(type(error), errno.EIO), error.message) from None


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


class _File(io.RawIOBase):
    def __init__(self, path: str, mode: str) -> None:
        with _gfile() as gfile:
            self._file, self._mode = gfile.GFile(path, mode), mode
            # GFile opens the file only when it is first used.
            self._file.write(b"") if self.writable() else self._file.tell()
            self._size = self._file.size() if self.readable() and path.startswith("gs://") else None

    def readable(self) -> bool:
        return "r" in self._mode

    def writable(self) -> bool:
        return "w" in self._mode

    def seekable(self) -> bool:
        return self.readable()

    def seek(self, offset: int, whence: int = 0) -> int:
        with _gfile():
            self._file.seek(offset, whence)
            return self._file.tell()

    def readinto(self, buffer: Any) -> int:
        with _gfile():
            data = self._file.read(len(buffer))
            # The store unpacks such an object on the way, and a reader that goes by its size would lose the rest.
            if self._size is not None and data and self._file.tell() > self._size:
                raise OSError(errno.EILSEQ, "it is stored with Content-Encoding: gzip", self._file.name)
        buffer[: len(data)] = data
        return len(data)

    def write(self, data: Any) -> int:
        with _gfile():
            self._file.write(bytes(data))
        return len(data)

    def close(self) -> None:
        if not self.closed and hasattr(self, "_file"):
            super().close()
            with _gfile():
                self._file.close()


class GFileSystem(fsspec.AbstractFileSystem):
    """TensorFlow's file systems behind fsspec's interface. Paths keep their scheme."""

    def info(self, path: str, **_: Any) -> dict[str, Any]:
        with _gfile() as gfile:
            # `isdir` takes any error for "no", but only it knows the folders of ram://.
            is_folder = path.startswith("ram://") and gfile.isdir(path)
            if is_folder or (found := gfile.stat(path)).is_directory:
                return {"name": path, "size": 0, "type": "directory"}
        return {"name": path, "size": found.length, "type": "file", "mtime": found.mtime_nsec / 1e9}

    def ls(self, path: str, detail: bool = False, **_: Any) -> list[Any]:
        with _gfile() as gfile:
            paths = [f"{path.removesuffix('/')}/{name.rstrip('/')}" for name in gfile.listdir(path)]
        return list(map(self.info, paths)) if detail else paths

    def open(self, path: str, mode: str = "rb", **_: Any) -> io.BufferedIOBase:
        file = _File(path, mode)
        return io.BufferedReader(file, 1 << 16) if file.readable() else io.BufferedWriter(file, 1 << 20)

    def makedirs(self, path: str, exist_ok: bool = True) -> None:
        with _gfile() as gfile:
            gfile.makedirs(path)

    def mv(self, source: str, destination: str, **_: Any) -> None:
        with _gfile() as gfile:
            gfile.rename(source, destination, overwrite=True)

    def rm(self, path: str, recursive: bool = False, **_: Any) -> None:
        with _gfile() as gfile:
            (gfile.rmtree if recursive else gfile.remove)(path)
