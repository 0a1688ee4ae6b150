"""A piece of a data file, and how to read it."""

import dataclasses
from collections.abc import Callable
from typing import Any

from seqio_vocabs.core.errors import DataError
from seqio_vocabs.core.storage import FileInfo
from seqio_vocabs.sources.streams import compression_of
from seqio_vocabs.sources.turns import ALL, Turn

MAX_RECORD_BYTES = 256 << 20
# A place in a file, and a function that parses the record there, so that a host parses only its own.
Entry = tuple[int, Callable[[], Any]]


@dataclasses.dataclass(frozen=True)
class Part:
    """The records that begin in a byte range of a file. Where readers share the range, `turn` picks this one's."""

    path: str
    format: str
    size: int
    start: int
    end: int
    turn: Turn = ALL
    # The file's, when it was listed.
    version: tuple[Any, ...] = ()
    # Under a holdout, whether to take the records that are held out, or the others.
    is_held_out: bool | None = None

    @property
    def file(self) -> FileInfo:
        return FileInfo(self.path, self.size, self.version)

    @property
    def length(self) -> int:
        return self.end - self.start

    @property
    def is_seekable(self) -> bool:
        """Whether reading can start in the middle. Other files are called streams."""
        return self.format in ("jsonl", "text", "parquet", "megatron", "flat") and not compression_of(self.path)

    @property
    def is_lines(self) -> bool:
        return self.is_seekable and self.format in ("jsonl", "text")

    def cut(self, start: int, end: int) -> "Part":
        """The bytes from `start` to `end` of this part."""
        return dataclasses.replace(self, start=self.start + max(start, 0), end=min(self.start + end, self.end))


@dataclasses.dataclass(frozen=True)
class ReadOptions:
    # By default each file's suffix says.
    format: str | None = None
    delimiter: str | None = None
    # None is True, except where that would be a guess.
    quoted: bool | None = None
    skip_bad_records: bool = False
    holdout: float | None = None
    subset: str | None = None
    all_files: bool = False


def bounded(read: Callable[[int], Any], path: str) -> Any:
    data = read(MAX_RECORD_BYTES + 1)
    if len(data) > MAX_RECORD_BYTES:
        raise DataError(f"{path} has a record of over {MAX_RECORD_BYTES >> 20} MiB.", "Split it, or check the format.")
    return data
