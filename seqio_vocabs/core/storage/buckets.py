"""An object store as a file system. A folder is the start of some objects' names, and every write is whole."""

import asyncio
import collections
import contextlib
import errno
import functools
import io
import os
import tempfile
from collections.abc import Awaitable, Callable, Coroutine, Iterable, Iterator, Sequence
from concurrent.futures import Future
from typing import IO, Any

from seqio_vocabs.core.storage.ahead import BUFFER_BYTES, SHORT_BYTES, ReadingAhead
from seqio_vocabs.core.storage.base import ChangedError, FileInfo, Listing, R, Range, Span, System, T
from seqio_vocabs.core.storage.client import REQUESTS_AT_ONCE, Client, Download, passing, split, with_retries

PAGE_OBJECTS = 1000
# A reader that meets a bad record goes through its range again, so the last few short ranges are kept.
_KEPT_RANGES = 32


class Buckets(System):
    """The requests of all threads run side by side, on fsspec's loop."""

    def __init__(self, client: Client) -> None:
        self.client = client
        self._slots = asyncio.Semaphore(REQUESTS_AT_ONCE)
        self._kept: collections.OrderedDict[Range, bytes] = collections.OrderedDict()

    def _start(self, work: Coroutine[Any, Any, R]) -> Future[R]:
        return asyncio.run_coroutine_threadsafe(work, self.client.system.loop)

    def _wait_for(self, work: Coroutine[Any, Any, R]) -> R:
        future = self._start(work)
        try:
            return future.result()
        finally:
            future.cancel()  # After Ctrl-C.

    def _try(self, request: Callable[..., Awaitable[R]], *arguments: Any) -> Coroutine[Any, Any, R]:
        return with_retries(functools.partial(request, *arguments), self._slots)

    def _each(self, request: Callable[[T], Awaitable[R]], items: Iterable[T]) -> list[R]:
        """After a failure no more are started, and those under way end before it is raised."""
        waiting, results, failures = enumerate(items), {}, list[Exception]()

        async def work() -> None:
            while not failures and (item := next(waiting, None)):
                try:
                    results[item[0]] = await self._try(request, item[1])
                except Exception as error:
                    failures.append(error)

        async def all_work() -> None:
            await asyncio.gather(*(work() for _ in range(REQUESTS_AT_ONCE)))

        self._wait_for(all_work())
        if failures:
            raise failures[0]
        return [results[index] for index in range(len(results))]

    def _head(self, path: str) -> tuple[FileInfo, float]:
        if not split(path)[1] or path.endswith("/"):
            raise FileNotFoundError(errno.ENOENT, "that is no object's name", path)
        return self._wait_for(self._try(self.client.head, path))

    def stat(self, path: str) -> FileInfo:
        return self._head(path)[0]

    def modified_at(self, path: str) -> float:
        return self._head(path)[1]

    def is_file(self, path: str) -> bool:
        try:
            return bool(self._head(path))
        except FileNotFoundError:
            return False

    def is_folder(self, path: str) -> bool:
        return any(any(page) for page in self._pages(_inside(path), is_deep=True, limit=1))

    def kind(self, path: str) -> str | None:
        return "file" if self.is_file(path) else "directory" if self.is_folder(path) else None

    def _pages(self, prefix: str, is_deep: bool, limit: int) -> Iterator[Listing]:
        token = None
        while True:
            try:
                listing, token = self._wait_for(self._try(self.client.page, prefix, is_deep, token, limit))
            except FileNotFoundError:
                if token:
                    raise
                return  # There is no such bucket.
            yield listing
            if not token:
                return

    def list_prefix(self, prefix: str, is_deep: bool) -> Listing:
        """Without the empty objects by which some tools mark a folder."""
        pages = list(self._pages(prefix, is_deep, PAGE_OBJECTS))
        files = [file for page in pages for file in page.files if not file.path.endswith(("/", "_$folder$"))]
        return Listing(files, sorted({folder for page in pages for folder in page.folders}))

    def list_folder(self, folder: str) -> Listing:
        return self.list_prefix(_inside(folder), is_deep=False)

    def list_names(self, folder: str) -> list[str]:
        files, folders = self.list_folder(folder)
        return list({os.path.basename(path) for path in (*(file.path for file in files), *folders)} - {""})

    async def _get_range(self, wanted: Range) -> bytes:
        file, start, end = wanted
        if start >= (end := min(end, file.size)):
            return b""
        data = _as_stored(file.path, await self.client.get(file.path, file.version, f"bytes={start}-{end - 1}"))
        if len(data) != end - start:
            raise passing(file.path, f"the store sent {len(data):,} bytes for a range of {end - start:,}")
        return data

    async def _get_kept(self, wanted: Range) -> bytes:
        if (data := self._kept.get(wanted)) is None:
            try:
                data = await self._try(self._get_range, wanted)
            except FileNotFoundError:
                raise ChangedError(wanted[0].path) from None
            if len(data) < 2 * SHORT_BYTES:
                self._kept[wanted] = data
                if len(self._kept) > _KEPT_RANGES:
                    self._kept.popitem(last=False)
        return data

    def open(self, file: str | FileInfo, span: Span | None) -> IO[bytes]:
        found = self.stat(file) if isinstance(file, str) else file

        def fetch(start: int, end: int) -> Future[bytes]:
            return self._start(self._get_kept((found, start, end)))

        return io.BufferedReader(ReadingAhead(fetch, found.size, span), BUFFER_BYTES)

    def read_bytes(self, path: str) -> bytes:
        return _as_stored(path, self._wait_for(self._try(self.client.get, path)))

    def read_ranges(self, ranges: Sequence[Range]) -> list[bytes]:
        return self._each(self._get_range, ranges)

    def make_folder(self, path: str) -> None:
        pass

    def copy_all(self, copies: Sequence[tuple[FileInfo, str]]) -> None:
        self._each(lambda copy: self.client.copy(*copy), copies)

    def rename(self, source: str, destination: str) -> None:
        self.copy_all([(self.stat(source), destination)])
        self.remove_file(source)

    async def _delete(self, path: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            await self.client.delete(path)

    def remove_file(self, path: str) -> None:
        self._wait_for(self._try(self._delete, path))

    def remove(self, path: str) -> None:
        inside = [file.path for page in self._pages(_inside(path), True, PAGE_OBJECTS) for file in page.files]
        self._each(self._delete, inside or [path])

    @contextlib.contextmanager
    def writing_whole(self, path: str, temporary: str) -> Iterator[IO[bytes]]:
        """By way of this machine's disk, from where a failed upload can start again."""
        with tempfile.NamedTemporaryFile(prefix="seqio_vocabs.") as file:
            yield file
            file.flush()
            self._wait_for(self._try(self.client.upload, path, file.name))

    def write_bytes(self, path: str, data: bytes) -> None:
        self._wait_for(self._try(self.client.put, path, data))


def _inside(folder: str) -> str:
    return folder.removesuffix("/") + "/"


def _as_stored(path: str, download: Download) -> bytes:
    """An encoded object's size and ranges are those of its packed bytes, which only a reader of .gz expects."""
    encodings = {name.strip() for name in (download.encoding or "").lower().split(",")}
    expected = {"gzip"} if path.lower().endswith((".gz", ".gzip")) else set()
    if (encodings - expected) & {"gzip", "br", "deflate", "zstd", "compress"}:
        raise OSError(errno.EILSEQ, f"it is stored with Content-Encoding: {download.encoding}", path)
    return download.data
