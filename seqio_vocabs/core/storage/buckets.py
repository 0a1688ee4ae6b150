"""An object store as a file system. A folder is the start of some objects' names, and every write is whole."""

import abc
import asyncio
import contextlib
import errno
import http.client
import logging
import math
import os
import random
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from time import sleep
from typing import IO, Any

from seqio_vocabs.core.storage.folders import FileSystem
from seqio_vocabs.core.storage.paths import ChangedError, FileInfo, Listing, Range, Span, in_temporary_folder
from seqio_vocabs.core.storage.threads import REQUESTS_AT_ONCE, is_abandoned, side_by_side

# For how many seconds a request is retried. A bucket that throttles (EBUSY) takes minutes to scale up. Credentials
# (EPERM) can expire in transit, and a new machine may get its own late. EAGAIN is any other fault that may pass.
_PATIENCE = {errno.EBUSY: 600, errno.EPERM: 30, errno.EAGAIN: 60}
_BY_STATUS = {401: errno.EPERM, 403: errno.EACCES, 404: errno.ENOENT, 408: errno.EAGAIN, 416: errno.ESTALE}
_BY_STATUS |= dict.fromkeys(range(500, 600), errno.EAGAIN) | dict.fromkeys((429, 503), errno.EBUSY)
_FIRST_WAIT_SECONDS, _LONGEST_WAIT_SECONDS = 0.1, 20
_SECONDS_BETWEEN_WARNINGS, _SECONDS_BETWEEN_CONNECTIONS = 60, 1
_log = logging.getLogger("seqio_vocabs")


def split(path: str) -> tuple[str, str]:
    """The bucket and the object's name."""
    bucket, _, name = path.partition("://")[2].partition("/")
    return bucket, name


def refusal(status: int, message: str) -> OSError:
    """The error for an HTTP status."""
    phrase, said = http.client.responses.get(status, ""), " ".join(message.split())[:300].rstrip(".")
    cause = f"the store answered {status} {phrase}".rstrip() + (f" ({said})" if said not in ("", phrase) else "")
    return OSError(errno.EDQUOT if "requester pays" in said.lower() else _BY_STATUS.get(status, errno.EIO), cause)


class Buckets(FileSystem, abc.ABC):
    """Every request goes through what is public in gcsfs or s3fs, and `retried` handles its failures."""

    def __init__(self) -> None:
        super().__init__(self._connect())
        self._connected_at, self._warned_at = time.monotonic(), -math.inf
        self._downloads = asyncio.Semaphore(REQUESTS_AT_ONCE)
        # Not the event loop's own threads, which a request needs to look up its host.
        self._threads = ThreadPoolExecutor(REQUESTS_AT_ONCE)

    @abc.abstractmethod
    def _connect(self) -> Any:
        """The library's file system, which has the user's credentials and settings."""

    @abc.abstractmethod
    def _as_os_error(self, error: Exception) -> OSError | None:
        """What an error of the library's means, or None if it isn't about a request."""

    @abc.abstractmethod
    def _head(self, path: str) -> Mapping[str, Any]:
        """Describes one object. The libraries' `info` also lists, at ten times the cost and another permission."""

    @abc.abstractmethod
    def _info(self, path: str, entry: Mapping[str, Any]) -> FileInfo:
        """Converts what `_head` or a listing says of an object."""

    @abc.abstractmethod
    async def _get(self, path: str, byte_range: str | None) -> tuple[bytes, str | None, str | None]:
        """The bytes as they are stored, their encoding, and the last value of their version. `cat_file` tells none."""

    @abc.abstractmethod
    def _list(self, bucket: str, start: str, is_deep: bool) -> Iterable[Mapping[str, Any]]:
        """The library's entries for the names that begin with `start`."""

    @abc.abstractmethod
    def _has_any(self, bucket: str, start: str) -> bool: ...

    def retried(self, path: str, request: Callable[[], Any]) -> Any:
        """Returns the result of `request()`, which must be safe to repeat, and may be a coroutine.

        The waits between its tries double, up to a limit.
        """
        start, waited, tries = time.monotonic(), 0.0, 0
        while True:
            tries += 1
            try:
                return self._awaited(request())
            except Exception as error:
                if (failure := self._as_os_error(error)) is None:
                    raise
            if failure.errno == errno.ESTALE:
                raise ChangedError(path)
            if failure.errno not in _PATIENCE:
                raise OSError(failure.errno, failure.strerror, path)
            # The libraries retry too, so more time may have passed than we have waited. A long upload gets a few tries.
            passed, patience = max(waited, time.monotonic() - start), _PATIENCE[failure.errno]
            if (passed >= patience and tries >= 3) or is_abandoned():
                raise OSError(failure.errno, f"{failure.strerror}, for {passed:.0f} seconds", path)
            # All the requests of a process fail together, so only one of them warns, and only one connects again.
            now, is_throttled = time.monotonic(), failure.errno == errno.EBUSY
            if (is_throttled or passed > 3) and now - self._warned_at > _SECONDS_BETWEEN_WARNINGS:
                self._warned_at = now
                what = "The store is throttling requests" if is_throttled else "A request has failed"
                _log.warning("%s, so we retry for up to %d seconds. %s: %s.", what, patience, path, failure.strerror)
            if failure.errno == errno.EPERM and now - self._connected_at >= _SECONDS_BETWEEN_CONNECTIONS:
                self._connected_at = now
                self.library = self._connect()
            # With random jitter, so that hosts that failed together don't come back together.
            jitter = random.SystemRandom().uniform(0.75, 1.25)
            seconds = min(_FIRST_WAIT_SECONDS * 2 ** (tries - 1), _LONGEST_WAIT_SECONDS) * jitter
            sleep(seconds)
            waited += seconds

    def _awaited(self, result: Any) -> Any:
        if asyncio.iscoroutine(result):
            return asyncio.run_coroutine_threadsafe(result, self.library.loop).result()
        return result

    def stat(self, path: str) -> FileInfo:
        if not split(path)[1] or path.endswith("/"):
            raise FileNotFoundError(errno.ENOENT, "that isn't the name of an object", path)
        return self._info(path, self.retried(path, lambda: self._head(path)))

    def modified_at(self, path: str) -> float:
        return self.retried(path, lambda: self._head(path))["mtime"].timestamp()

    def is_file(self, path: str) -> bool:
        try:
            return bool(self.stat(path))
        except FileNotFoundError:
            return False

    def is_folder(self, path: str) -> bool:
        try:
            return self.retried(path, lambda: self._has_any(*split(_inside(path))))
        except FileNotFoundError:  # There is no such bucket.
            return False

    def list_prefix(self, prefix: str, is_deep: bool) -> Listing:
        """The objects whose paths start with `prefix`. Unless `is_deep`, those past the next slash show as folders."""
        try:
            entries = self.retried(prefix, lambda: list(self._list(*split(prefix), is_deep)))
        except FileNotFoundError:  # There is no such bucket, or no such folder.
            entries = []
        files, folders = {}, set()
        for entry in entries:
            path = f"{prefix.partition('://')[0]}://{entry['name']}"
            # The libraries add the folders above. And some tools mark a folder with an empty object.
            if not path.startswith(prefix) or path.endswith(("/", "_$folder$")):
                continue
            if entry["type"] == "file":
                files[path] = self._info(path, entry)
            else:
                folders.add(path)
        return Listing(sorted(files.values()), sorted(folders))

    def list_folder(self, folder: str) -> Listing:
        return self.list_prefix(_inside(folder), is_deep=False)

    def list_names(self, folder: str) -> list[str]:
        files, folders = self.list_folder(folder)
        return list({os.path.basename(path) for path in (*(file.path for file in files), *folders)})

    async def _download(self, path: str, byte_range: str | None = None) -> tuple[bytes, str | None]:
        async with self._downloads:
            data, encoding, version = await self._get(path, byte_range)
        # An encoded object's size and ranges are those of its packed bytes, which only a reader of .gz expects.
        encodings = {name.strip() for name in (encoding or "").lower().split(",")}
        expected = {"gzip"} if path.lower().endswith((".gz", ".gzip")) else set()
        if (encodings - expected) & {"gzip", "br", "deflate", "zstd", "compress"}:
            raise OSError(errno.EILSEQ, f"it is stored with Content-Encoding: {encoding}")
        return data, version

    def read_bytes(self, path: str) -> bytes:
        return self.retried(path, lambda: self._download(path))[0]

    async def _version(self, path: str) -> str:
        """The last value of the object's version."""
        return self._info(path, await asyncio.wrap_future(self._threads.submit(self._head, path))).version[-1]

    async def _read_range(self, file: FileInfo, start: int, end: int) -> bytes:
        if start >= (end := min(end, file.size)):
            return b""
        data, version = await self._download(file.path, f"bytes={start}-{end - 1}")
        # An emulator may not say which version it has sent.
        if (version or await self._version(file.path)) != file.version[-1]:
            raise ChangedError(file.path)
        if len(data) != end - start:
            raise OSError(errno.EAGAIN, f"the store sent {len(data):,} bytes for a range of {end - start:,}")
        return data

    def read_ranges(self, ranges: Sequence[Range]) -> list[bytes]:
        """Several are first read on the library's event loop, which takes half the CPU time of a thread for each."""
        found: dict[int, bytes] = {}

        async def read(index: int) -> None:
            found[index] = await self._read_range(*ranges[index])

        async def read_until_a_failure() -> None:
            async with asyncio.TaskGroup() as group:
                for index in range(len(ranges)):
                    group.create_task(read(index))

        if len(ranges) > 1:
            with contextlib.suppress(ExceptionGroup):  # Below, `retried` waits that failure out or reports it.
                self._awaited(read_until_a_failure())
        left = [index for index in range(len(ranges)) if index not in found]
        side_by_side(lambda index: self.retried(ranges[index][0].path, lambda: read(index)), left, ranges[0][0].path)
        return [found[index] for index in range(len(ranges))]

    def read_spans(self, file: FileInfo, spans: Sequence[Span]) -> list[bytes]:
        return self.read_ranges([(file, start, end) for start, end in spans])

    def make_folder(self, path: str) -> None:
        pass

    def copy(self, source: str, destination: str) -> None:
        """Copies within the store, so that the bytes don't pass through this machine."""
        self.retried(destination, lambda: self.library.cp_file(source, destination))

    def rename(self, source: str, destination: str) -> None:
        self.copy(source, destination)
        self.remove_file(source)

    def remove_file(self, path: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            if split(path)[1]:  # For a bucket's own path, gcsfs would delete the bucket.
                self.retried(path, lambda: self.library.rm_file(path))

    def remove(self, path: str) -> None:
        inside = [file.path for file in self.list_prefix(_inside(path), is_deep=True).files]
        side_by_side(self.remove_file, inside or [path], path)

    @contextlib.contextmanager
    def writing_whole(self, path: str, temporary: str) -> Iterator[IO[bytes]]:
        """Writes to this machine's disk first, so that a failed upload can start again from there."""
        with in_temporary_folder(), tempfile.NamedTemporaryFile(prefix="seqio_vocabs.") as file:
            yield file
            file.flush()
            self.retried(path, lambda: self._upload(file, path))

    def _upload(self, file: IO[bytes], path: str) -> None:
        self.library.put_file(file.name, path)


def _inside(folder: str) -> str:
    return folder.removesuffix("/") + "/"
