"""What we ask of an object store."""

import abc
import threading
import time
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from typing import IO, Any, NamedTuple

from seqio_vocabs.core.storage.base import FileInfo, Listing

REQUESTS_AT_ONCE = 64
_SECONDS_BETWEEN_CONNECTIONS = 1


class Head(NamedTuple):
    file: FileInfo
    modified_at: float


class Download(NamedTuple):
    data: bytes
    # The object's Content-Encoding.
    encoding: str | None


def split(path: str) -> tuple[str, str]:
    """The bucket and the object's name."""
    bucket, _, name = path.partition("://")[2].partition("/")
    return bucket, name


class Client(abc.ABC):
    """Each request may be repeated safely, and raises only `OSError`.

    Listings, uploads, copies and deletions are calls of gcsfs's or s3fs's public methods, which retry for a while
    themselves. Only `head` and `get` are requests of our own.
    """

    def __init__(self) -> None:
        # gcsfs's or s3fs's file system, which has the user's credentials and settings.
        self.system = self._connect()
        self._connected_at, self._connecting = time.monotonic(), threading.Lock()

    @abc.abstractmethod
    def _connect(self) -> Any: ...

    @abc.abstractmethod
    def _translating_errors(self, path: str) -> AbstractContextManager[None]:
        """Turns the library's errors into those of `failures.py`."""

    def reconnect(self) -> None:
        """Has the library look for credentials again, once for all the requests that were refused together."""
        with self._connecting:
            if time.monotonic() - self._connected_at >= _SECONDS_BETWEEN_CONNECTIONS:
                self.system, self._connected_at = self._connect(), time.monotonic()

    @abc.abstractmethod
    def head(self, path: str) -> Head:
        """Describes one object. The libraries' `info` also lists, at ten times the cost and another permission."""

    @abc.abstractmethod
    async def get(self, path: str, version: tuple[Any, ...] | None = None, span: str | None = None) -> Download:
        """The bytes as they are stored. `span` is a Range header. Many of these run side by side, on fsspec's loop.

        The libraries' `cat_file` can't be tied to a version in every bucket, and doesn't tell the object's encoding.
        """

    @abc.abstractmethod
    def list_prefix(self, prefix: str, is_deep: bool) -> Listing:
        """Objects whose paths start with `prefix`. Unless `is_deep`, those past the next slash show as folders."""

    @abc.abstractmethod
    def has_any(self, prefix: str) -> bool: ...

    def put(self, path: str, data: bytes) -> None:
        with self._translating_errors(path):
            self.system.pipe_file(path, data)

    def upload(self, path: str, local_file: str) -> None:
        with self._translating_errors(path):
            self.system.put_file(local_file, path)

    def copy(self, source: str, destination: str) -> None:
        """Copies within the store, so that the bytes don't pass through this machine."""
        with self._translating_errors(destination):
            self.system.cp_file(source, destination)

    def delete(self, path: str) -> None:
        with self._translating_errors(path):
            self.system.rm_file(path)

    @abc.abstractmethod
    def has_checksum(self, file: FileInfo) -> bool:
        """Whether the first value of the file's version depends on its bytes alone."""

    @abc.abstractmethod
    def has_same_bytes(self, then: FileInfo, now: FileInfo, open_now: Callable[[], IO[bytes]]) -> bool:
        """Whether the store's checksums show that two versions of one size have the same bytes."""

    @abc.abstractmethod
    def _info(self, path: str, entry: Any) -> FileInfo:
        """Converts an entry of the library's listing."""

    def _listing(self, prefix: str, entries: Iterable[dict[str, Any]]) -> Listing:
        listing, scheme = Listing([], []), prefix.partition("://")[0]
        for entry in entries:
            # The libraries add the listed folder itself, or those above it.
            if (path := f"{scheme}://{entry['name']}").startswith(prefix):
                if entry["type"] == "file":
                    listing.files.append(self._info(path, entry))
                else:
                    listing.folders.append(path)
        return listing

    def is_read_by_tensorflow(self, path: str) -> bool:
        """Whether TensorFlow's own client can read this object."""
        return False
