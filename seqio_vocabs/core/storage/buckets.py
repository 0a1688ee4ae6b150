"""An object store as a file system. A folder is the start of some objects' names, and every write is whole."""

import asyncio
import collections
import contextlib
import errno
import io
import os
import tempfile
import threading
from asyncio import sleep as async_sleep
from collections.abc import Callable, Coroutine, Iterator, Sequence
from concurrent.futures import Future
from time import sleep
from typing import IO, Any

from seqio_vocabs.core.storage.ahead import BUFFER_BYTES, SHORT_BYTES, ReadingAhead
from seqio_vocabs.core.storage.base import ChangedError, FileInfo, Listing, R, Range, Span, System, side_by_side
from seqio_vocabs.core.storage.client import REQUESTS_AT_ONCE, Client, Download, Head, split
from seqio_vocabs.core.storage.failures import Backoff, CredentialsError, PassingError, passing

# A reader that meets a bad record goes through its range again, so the last few short ranges are kept.
_KEPT_RANGES = 32


class Buckets(System):
    """An object store. The downloads of all threads run concurrently, on fsspec's event loop."""

    def __init__(self, client: Client) -> None:
        self.client = client
        self._slots = asyncio.Semaphore(REQUESTS_AT_ONCE)
        self._kept: collections.OrderedDict[Range, bytes] = collections.OrderedDict()
        # For an object that was uploaded again with the same bytes, the version that is read in place of the old one.
        self._successors: dict[FileInfo, FileInfo] = {}
        # Comparing two versions may take a download, so it is done once.
        self._compared: dict[tuple[FileInfo, FileInfo], bool] = {}
        self._comparing = threading.RLock()

    def _seconds_to_wait(self, backoff: Backoff, error: PassingError) -> float:
        if isinstance(error, CredentialsError):
            self.client.reconnect()
        return backoff.seconds_after(error)

    def _try(self, request: Callable[..., R], *arguments: Any) -> R:
        backoff = Backoff()
        while True:
            try:
                return request(*arguments)
            except PassingError as error:
                sleep(self._seconds_to_wait(backoff, error))

    async def _download(self, path: str, version: tuple[Any, ...] | None = None, span: Span | None = None) -> bytes:
        backoff, header = Backoff(), span and f"bytes={span[0]}-{span[1] - 1}"
        while True:
            try:
                async with self._slots:
                    data = _as_stored(path, await self.client.get(path, version, header))
                if span and len(data) != span[1] - span[0]:
                    raise passing(path, f"the store sent {len(data):,} bytes for a range of {span[1] - span[0]:,}")
                return data
            except PassingError as error:
                await async_sleep(self._seconds_to_wait(backoff, error))

    def _start(self, work: Coroutine[Any, Any, R]) -> Future[R]:
        return asyncio.run_coroutine_threadsafe(work, self.client.system.loop)

    def _wait_for(self, work: Coroutine[Any, Any, R]) -> R:
        future = self._start(work)
        try:
            return future.result()
        finally:
            future.cancel()  # After Ctrl-C.

    def _head(self, path: str) -> Head:
        if not split(path)[1] or path.endswith("/"):
            raise FileNotFoundError(errno.ENOENT, "that isn't the name of an object", path)
        return self._try(self.client.head, path)

    def stat(self, path: str) -> FileInfo:
        return self._head(path).file

    def modified_at(self, path: str) -> float:
        return self._head(path).modified_at

    def has_checksum(self, file: FileInfo) -> bool:
        return self._try(self.client.has_checksum, file)

    def has_same_bytes(self, then: FileInfo, now: FileInfo) -> bool:
        with self._comparing:
            if (then, now) not in self._compared:
                self._compared[then, now] = self.client.has_same_bytes(then, now, lambda: self.open(now, None))
            return self._compared[then, now]

    def is_file(self, path: str) -> bool:
        try:
            return bool(self._head(path))
        except FileNotFoundError:
            return False

    def is_folder(self, path: str) -> bool:
        try:
            return self._try(self.client.has_any, _inside(path))
        except FileNotFoundError:  # There is no such bucket.
            return False

    def kind(self, path: str) -> str | None:
        return "file" if self.is_file(path) else "directory" if self.is_folder(path) else None

    def _list(self, prefix: str, is_deep: bool) -> Listing:
        try:
            return self._try(self.client.list_prefix, prefix, is_deep)
        except FileNotFoundError:  # There is no such bucket, or no such folder.
            return Listing([], [])

    def list_prefix(self, prefix: str, is_deep: bool) -> Listing:
        """Lists the objects under a prefix, without the empty ones by which some tools mark a folder."""
        files, folders = self._list(prefix, is_deep)
        return Listing([file for file in files if not file.path.endswith(("/", "_$folder$"))], sorted(set(folders)))

    def list_folder(self, folder: str) -> Listing:
        return self.list_prefix(_inside(folder), is_deep=False)

    def list_names(self, folder: str) -> list[str]:
        files, folders = self.list_folder(folder)
        return list({os.path.basename(path) for path in (*(file.path for file in files), *folders)} - {""})

    async def _get_range(self, wanted: Range) -> bytes:
        file, start, end = wanted
        if start >= (end := min(end, file.size)):
            return b""
        version = (self._successors.get(file, file) if self._successors else file).version
        try:
            return await self._download(file.path, version, (start, end))
        except FileNotFoundError:
            raise ChangedError(file.path) from None

    async def _get_kept(self, wanted: Range) -> bytes:
        if (data := self._kept.get(wanted)) is None:
            data = await self._get_range(wanted)
            if len(data) < 2 * SHORT_BYTES:
                self._kept[wanted] = data
                if len(self._kept) > _KEPT_RANGES:
                    self._kept.popitem(last=False)
        return data

    async def _get_ranges(self, ranges: Sequence[Range]) -> list[bytes]:
        """After a failure no more are started, and those under way end before it is raised."""
        waiting, results, failures = enumerate(ranges), [b""] * len(ranges), list[Exception]()

        async def work() -> None:
            while not failures and (item := next(waiting, None)):
                try:
                    results[item[0]] = await self._get_range(item[1])
                except Exception as error:
                    failures.append(error)

        await asyncio.gather(*(work() for _ in range(min(REQUESTS_AT_ONCE, len(ranges)))))
        if failures:
            raise failures[0]
        return results

    def _follow(self, file: FileInfo) -> None:
        """Goes on with the object's present version if that has the same bytes, and raises `ChangedError` if not."""
        try:
            now = self.stat(file.path)
        except FileNotFoundError:
            raise ChangedError(file.path) from None
        if now != file and not (now.size == file.size and self.has_same_bytes(file, now)):
            raise ChangedError(file.path)
        self._successors[file] = now

    def read_ranges(self, ranges: Sequence[Range]) -> list[bytes]:
        followed = set()
        while True:
            try:
                return self._wait_for(self._get_ranges(ranges))
            except ChangedError as error:
                if error.filename in followed:
                    raise
                followed.add(error.filename)
                for file in {file for file, _, _ in ranges if file.path == error.filename}:
                    self._follow(file)

    def open(self, file: str | FileInfo, span: Span | None) -> IO[bytes]:
        found = self.stat(file) if isinstance(file, str) else file

        def fetch(start: int, end: int) -> Future[bytes]:
            return self._start(self._get_kept((found, start, end)))

        def fetch_changed(start: int, end: int) -> bytes:
            return self.read_ranges([(found, start, end)])[0]

        return io.BufferedReader(ReadingAhead(fetch, fetch_changed, found.size, span), BUFFER_BYTES)

    def read_bytes(self, path: str) -> bytes:
        return self._wait_for(self._download(path))

    def make_folder(self, path: str) -> None:
        pass

    def copy_all(self, copies: Sequence[tuple[str, str]]) -> None:
        side_by_side(lambda copy: self._try(self.client.copy, *copy), copies, copies[0][0])

    def rename(self, source: str, destination: str) -> None:
        self.copy_all([(source, destination)])
        self.remove_file(source)

    def remove_file(self, path: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            if split(path)[1]:  # For a bucket's own path, gcsfs would delete the bucket.
                self._try(self.client.delete, path)

    def remove(self, path: str) -> None:
        inside = [file.path for file in self._list(_inside(path), is_deep=True).files]
        side_by_side(self.remove_file, inside or [path], path)

    @contextlib.contextmanager
    def writing_whole(self, path: str, temporary: str) -> Iterator[IO[bytes]]:
        """Writes to this machine's disk first, so that a failed upload can start again from there."""
        with tempfile.NamedTemporaryFile(prefix="seqio_vocabs.") as file:
            yield file
            file.flush()
            self._try(self.client.upload, path, file.name)

    def write_bytes(self, path: str, data: bytes) -> None:
        self._try(self.client.put, path, data)


def _inside(folder: str) -> str:
    return folder.removesuffix("/") + "/"


def _as_stored(path: str, download: Download) -> bytes:
    """An encoded object's size and ranges are those of its packed bytes, which only a reader of .gz expects."""
    encodings = {name.strip() for name in (download.encoding or "").lower().split(",")}
    expected = {"gzip"} if path.lower().endswith((".gz", ".gzip")) else set()
    if (encodings - expected) & {"gzip", "br", "deflate", "zstd", "compress"}:
        raise OSError(errno.EILSEQ, f"it is stored with Content-Encoding: {download.encoding}", path)
    return download.data
