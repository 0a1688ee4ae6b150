"""Reads files in chunks that pickle, so that one process can read while others parse and tokenize."""

import functools
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from seqio_vocabs.core.errors import BadRecordError
from seqio_vocabs.sources.part import Entry, Part
from seqio_vocabs.sources.readers import lines
from seqio_vocabs.sources.readers.ids import Documents, entries_of
from seqio_vocabs.sources.selection import Selection
from seqio_vocabs.sources.shares import BLOCK_BYTES

# The size of a stretch's start, by either measure.
_START_BYTES, _START_RECORDS = 8 << 10, 8


class Lines(NamedTuple):
    """Whole lines of JSON Lines or text, not yet parsed."""

    part: Part
    offset: int
    data: bytes
    # That of the first line, from 1 at the start of the part.
    number: int

    @property
    def size(self) -> int:
        return len(self.data)

    def start(self) -> "Lines":
        return self._replace(data=self.data[: self.data.find(b"\n", _START_BYTES) + 1 or None])

    def entries(self, selection: Selection) -> Iterator[tuple[int, Entry]]:
        return lines.numbered(self.part, selection, self.offset, self.data, self.number)


class Records(NamedTuple):
    """Records of any other format, each with its number and its place. A bad one is given as its error."""

    part: Part
    records: list[tuple[int, int, Any]]
    size: int

    def start(self) -> "Records":
        return self._replace(records=self.records[:_START_RECORDS])

    def entries(self, selection: Selection) -> Iterator[tuple[int, Entry]]:
        for number, place, record in self.records:
            yield number, (place, functools.partial(_unless_bad, record))


class Ids(NamedTuple):
    """Documents of token ids, with the number of each."""

    documents: Documents
    numbers: np.ndarray

    @property
    def part(self) -> Part:
        return self.documents.part

    @property
    def size(self) -> int:
        return self.documents.ids.nbytes

    def start(self) -> "Ids":
        return self

    def entries(self, selection: Selection) -> Iterator[tuple[int, Entry]]:
        return zip(self.numbers.tolist(), entries_of(self.documents, selection), strict=True)


Stretch = Lines | Records | Ids
# It holds several stretches only where files are small.
Chunk = list[Stretch]


def parsed(part: Part, entries: Iterable[tuple[int, Entry]], max_records: int) -> Iterator[Records]:
    records: list[tuple[int, int, Any]] = []
    size = 0
    for number, (place, parse) in entries:
        try:
            record = parse()
        except BadRecordError as error:
            record = error
        records.append((number, place, record))
        size += _size_of(record)
        if size >= BLOCK_BYTES or len(records) == max_records:
            yield Records(part, records, max(size, BLOCK_BYTES))
            records, size = [], 0
    if records:
        yield Records(part, records, size)


def joined(stretches: Iterable[Stretch]) -> Iterator[Chunk]:
    chunk: Chunk = []
    size = 0
    for stretch in stretches:
        chunk.append(stretch)
        if (size := size + stretch.size) >= BLOCK_BYTES:
            yield chunk
            chunk, size = [], 0
    if chunk:
        yield chunk


def _unless_bad(record: Any) -> Any:
    if isinstance(record, BadRecordError):
        raise record
    return record


def _size_of(value: Any) -> int:
    """About how many bytes a parsed value takes."""
    if isinstance(value, str | bytes):
        return len(value)
    if isinstance(value, dict):
        return sum(map(_size_of, value.values()))
    if isinstance(value, list) and value:
        return 8 * len(value) if isinstance(value[0], int | float) else sum(map(_size_of, value))
    return getattr(value, "nbytes", 8)
