"""Opens data files as streams of bytes, wherever they lie and however they are compressed."""

import contextlib
import gzip
import io
import sys
import zlib
from collections.abc import Iterator
from typing import IO, Any

import tensorflow as tf

from seqio_vocabs.errors import DataError

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

COMPRESSIONS: dict[str, Any] = {".gz": gzip, ".gzip": gzip, ".zst": zstd, ".zstd": zstd}


class _RemoteFile(io.RawIOBase):
    """GFile with the interface that Python's and Arrow's readers expect."""

    def __init__(self, path: str) -> None:
        self._file = tf.io.gfile.GFile(path, "rb")

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        self._file.seek(offset, whence)
        return self._file.tell()

    def readinto(self, buffer: Any) -> int:
        data = self._file.read(len(buffer))
        buffer[: len(data)] = data
        return len(data)


def compression_of(path: str) -> str | None:
    return next((suffix for suffix in COMPRESSIONS if path.lower().endswith(suffix)), None)


@contextlib.contextmanager
def open_stream(path: str) -> Iterator[IO[bytes]]:
    try:
        with io.BufferedReader(_RemoteFile(path) if "://" in path else io.FileIO(path), 1 << 16) as stream:
            if suffix := compression_of(path):
                with COMPRESSIONS[suffix].open(stream) as unpacked:
                    yield unpacked
            else:
                yield stream
    except (EOFError, zlib.error, zstd.ZstdError, gzip.BadGzipFile, tf.errors.DataLossError) as error:
        raise DataError(f"{path} is cut off or damaged ({error}). Copy it again.") from None
    except (OSError, tf.errors.OpError) as error:
        raise DataError(f"Can't read {path}: {error}. Check the file and its permissions.") from None
