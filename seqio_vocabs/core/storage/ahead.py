"""An object as a file that is read in ranges, ahead of its reader but never far past what that needs."""

import collections
import functools
import io
from concurrent.futures import Future
from typing import Any, NamedTuple

from seqio_vocabs.core.storage.paths import FileInfo, Span
from seqio_vocabs.core.storage.threads import Threads
from seqio_vocabs.core.storage.versions import read_ranges

# The buffer size of the `io.BufferedReader` around it.
BUFFER_BYTES = 8 << 10
# A span up to this size is fetched in one request. Any other read starts small, since it may be only a look.
SHORT_BYTES = 1 << 20
_FIRST_BYTES = 128 << 10
_REQUEST_BYTES = 4 << 20
_AHEAD_BYTES = 16 << 20
# The last line of a span ends somewhere past it, so a sixteenth more is fetched along, within these bounds.
_SLACK_BYTES = BUFFER_BYTES, 64 << 10


def _fetch(file: FileInfo, start: int, end: int) -> bytes:
    return read_ranges([(file, start, end)])[0]


# A reader that meets a bad record goes through its range again, so the last few short ranges are kept.
_fetch_short = functools.lru_cache(32)(_fetch)


class _Chunk(NamedTuple):
    start: int
    end: int
    data: Future[bytes]


class ReadingAhead(io.RawIOBase):
    """Prefetches twice what was read in a row inside its span, and an eighth outside it, which bounds the waste."""

    def __init__(self, file: FileInfo, span: Span | None) -> None:
        start, self._end = span or (0, file.size)
        self._file, self._size, self._threads = file, file.size, Threads()
        self._slack = min(max((self._end - start) // 16, _SLACK_BYTES[0]), _SLACK_BYTES[1])
        # A reader of lines begins one byte early, to see whether a line ends there.
        self._first = self._end - start + self._slack + 1 if span and self._end - start <= SHORT_BYTES else _FIRST_BYTES
        # These lie end to end, up to `_asked`. `_run` is where the reader last jumped to.
        self._chunks: collections.deque[_Chunk] = collections.deque()
        self._at = self._asked = self._run = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._at = max(offset + (0, self._at, self._size)[whence], 0)
        return self._at

    def readinto(self, buffer: Any) -> int:
        if self._at >= self._size or not len(buffer):
            return 0
        if not (self._chunks and self._chunks[0].start <= self._at <= self._asked):
            self._drop_before(self._asked)
            self._run = self._asked = self._at
        self._drop_before(self._at)
        self._ask(len(buffer))
        start, end, data = self._chunks[0]
        count = min(len(buffer), end - self._at)
        buffer[:count] = memoryview(data.result())[self._at - start : self._at - start + count]
        self._at += count
        return count

    def _ask(self, wanted: int) -> None:
        end, at = self._end, self._at
        if at < end:
            lead, limit = min(2 * (at - self._run), _AHEAD_BYTES), min(end + self._slack, self._size)
            least = step = max(self._first, lead // 4)
        else:
            lead, limit = min((at - max(self._run, end)) // 8, _AHEAD_BYTES), self._size
            least, step = lead, max(_FIRST_BYTES, lead // 4)
        # A call for just a buffer's worth may be content with what there is.
        if not self._chunks or at + min(wanted, _AHEAD_BYTES) > self._asked + BUFFER_BYTES:
            self._ask_up_to(min(max(at + min(wanted + self._slack, _AHEAD_BYTES), self._asked + least), limit))
        while self._asked < limit and self._asked + step <= at + lead:
            self._ask_up_to(min(self._asked + step, limit))

    def _ask_up_to(self, goal: int) -> None:
        while self._asked < goal:
            start, self._asked = self._asked, min(self._asked + _REQUEST_BYTES, goal)
            fetch = _fetch_short if self._asked - start < 2 * SHORT_BYTES else _fetch
            self._chunks.append(_Chunk(start, self._asked, self._threads.submit(fetch, self._file, start, self._asked)))

    def _drop_before(self, offset: int) -> None:
        while self._chunks and self._chunks[0].end <= offset:
            self._chunks.popleft().data.cancel()

    def close(self) -> None:
        self._threads.shutdown(wait=False)
        super().close()
