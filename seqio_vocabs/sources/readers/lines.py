"""JSON Lines and plain text."""

import codecs
import functools
import io
import json
import sys
from collections.abc import Iterator
from typing import IO, Any

import numpy as np
import orjson

from seqio_vocabs.core.errors import BadRecordError, DataError
from seqio_vocabs.sources.part import Entry, Part, ReadOptions, bounded
from seqio_vocabs.sources.selection import Selection
from seqio_vocabs.sources.streams import check_encoding, open_stream, open_text


def line_at(path: str, offset: int) -> int:
    with open_stream(path) as stream:
        sizes = (min(1 << 20, offset - done) for done in range(0, offset, 1 << 20))
        return 1 + sum(stream.read(size).count(b"\n") for size in sizes)


def _seek_line(stream: IO[bytes], part: Part) -> int:
    """Goes to the part's first line. The line in progress belongs to the part before."""
    if not part.start:
        check_encoding(stream, part.path)
        return 0
    offset = stream.seek(part.start - 1)
    return offset + len(stream.readline(part.end - offset))


def read_stretches(part: Part, size: int) -> Iterator[tuple[int, bytes]]:
    """The part as stretches of whole lines, each of about `size` bytes, with their offsets."""
    with open_stream(part.file, (part.start, part.end)) as stream:
        offset = _seek_line(stream, part)
        end = part.end if part.is_seekable else sys.maxsize
        while offset < end and (data := stream.read(min(size, end - offset))):
            if not data.endswith(b"\n"):
                data += bounded(stream.readline, part.path)
            yield offset, data
            offset += len(data)


def _lines_in(stream: IO[bytes], part: Part, offset: int, end: int = sys.maxsize) -> Iterator[tuple[int, bytes]]:
    while offset < end and (line := bounded(stream.readline, part.path)):
        # On any line, since files that were joined with `cat` have a BOM at each seam.
        for text in line.removeprefix(codecs.BOM_UTF8).splitlines():
            if text and not text.isspace():
                yield offset, text
        offset += len(line)


def _lines(part: Part) -> Iterator[tuple[int, bytes]]:
    with open_stream(part.file, (part.start, part.end)) as stream:
        yield from _lines_in(stream, part, _seek_line(stream, part), part.end if part.is_seekable else sys.maxsize)


def _read_whole_part(part: Part) -> bytes:
    return b"".join([data for _, data in read_stretches(part, part.length)])


def _clean_lines(data: bytes) -> list[bytes] | None:
    """A faster `_lines_in`, which gives None if there is a BOM. A line may end in a line feed."""
    # `readlines` searches many bytes at a time, where `splitlines` looks at each. Its lines keep their ends.
    lines = data.splitlines() if b"\r" in data else io.BytesIO(data).readlines()
    if codecs.BOM_UTF8[:1] in data and any(line.startswith(codecs.BOM_UTF8) for line in lines):
        return None
    return [line for line in lines if line and not line.isspace()]


def count_lines(part: Part) -> int:
    lines = _clean_lines(_read_whole_part(part))
    return sum(1 for _ in _lines(part)) if lines is None else len(lines)


def read_columns(part: Part, selection: Selection, data: bytes | None = None) -> list[list[Any]] | None:
    """Each field's values in a short part, or in `data`, a stretch of it that has been read.

    This is much faster than the readers below. It gives None if a record needs a closer look by those. For the cache
    job, more columns follow: each record's line in `data`, from 0, and the stored fields.
    """
    kinds = list(selection.fields.values())
    if not selection.is_plain or not set(kinds) <= {"text", "value"} or (part.format == "text" and len(kinds) > 1):
        return None
    if (lines := _clean_lines(_read_whole_part(part) if data is None else data)) is None:
        return None
    if part.turn.readers > 1:
        lines = [lines[index] for index in part.turn.among(len(lines))]
    if max(map(len, lines), default=0) > selection.max_bytes:
        return None
    numbers = [] if selection.stored_fields is None or data is None else [_numbers_of_lines(data, len(lines))]
    if (numbers and len(numbers[0]) != len(lines)) or (selection.stored_fields and part.format == "text"):
        return None
    try:
        if part.format == "text":
            b"\n".join(lines).decode()
            return [[line.removesuffix(b"\n") for line in lines], *numbers]
        # No record outlives its line, so the garbage collector has nothing to walk through.
        if len(kinds) == 1 and not selection.stored_fields:
            return [[str.encode(orjson.loads(line)[name]) for line in lines] for name in selection.fields] + numbers
        records = list(map(orjson.loads, lines))
        texts = [[str.encode(record[name]) for record in records] for name in selection.fields]
        stored = selection.stored_of(records)
        # orjson rounds an integer of over 64 bits to a float.
        is_exact = not any(type(value) is float and abs(value) >= 2**63 for column in stored for value in column)
        return texts + numbers + stored if is_exact else None
    except (ValueError, LookupError, TypeError):
        return None


def _numbers_of_lines(data: bytes, not_blank: int) -> list[Any]:
    """Of the lines that aren't blank, from 0."""
    if b"\r" not in data and count_line_feeds(data) + (not data.endswith(b"\n")) == not_blank:
        return list(range(not_blank))
    return [number for number, line in enumerate(data.split(b"\n")) if line and not line.isspace()]


def count_line_feeds(data: bytes) -> int:
    """NumPy is several times as fast at this as `bytes.count`."""
    return int(np.count_nonzero(np.frombuffer(data, np.uint8) == ord("\n")))


def numbered(part: Part, selection: Selection, offset: int, data: bytes, number: int) -> Iterator[tuple[int, Entry]]:
    """The entries of a stretch that has been read, each with its line's number. The first line has `number`."""
    done = 0
    for place, parse in _entries(_lines_in(io.BytesIO(data), part, offset), part, selection):
        number, done = number + data.count(b"\n", done, place - offset), place - offset
        yield number, (place, parse)


def _decode(line: bytes) -> str:
    try:
        return line.decode()
    except UnicodeError:
        raise BadRecordError("not valid UTF-8.", "Save the file as UTF-8.") from None


def parse_json(line: bytes) -> Any:
    text = _decode(line)
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        reason = f"{error.msg} at column {error.colno}" if isinstance(error, json.JSONDecodeError) else error
        if text.strip() in ("{", "["):
            hint = "For JSON that is indented over several lines, pass format='json'."
            raise BadRecordError(f"not JSON ({reason}).", hint, {"format": "json"}) from None
        raise BadRecordError(f"not JSON ({reason}).", "Write one whole JSON object on each line.") from None


def read_lines(part: Part, selection: Selection, options: ReadOptions) -> Iterator[Entry]:
    return _entries(_lines(part), part, selection)


def _entries(lines: Iterator[tuple[int, bytes]], part: Part, selection: Selection) -> Iterator[Entry]:
    name = _only_field(part, selection) if part.format == "text" else None
    parse = parse_json if name is None else lambda line: {name: _decode(line)}
    for offset, line in lines:
        yield offset, functools.partial(parse, line)


def _only_field(part: Part, selection: Selection) -> str:
    if selection.preprocess:
        return "text"
    if list(selection.fields.values()) not in (["text"], ["value"]):
        raise DataError(
            f"{part.path} is plain text, without fields {list(selection.fields)}.", "Use JSON Lines or CSV."
        )
    return next(iter(selection.fields))


def read_whole(part: Part, selection: Selection, options: ReadOptions) -> Iterator[Entry]:
    name = _only_field(part, selection)
    with open_text(part.file) as stream:
        text = bounded(stream.read, part.path)
    if text.strip():
        yield 1, {name: text}.copy
