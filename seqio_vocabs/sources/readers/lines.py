"""JSON Lines and plain text."""

import codecs
import functools
import io
import json
import math
from collections.abc import Iterator
from typing import IO, Any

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


def _lines(part: Part) -> Iterator[tuple[int, bytes]]:
    with open_stream(part.file, (part.start, part.end)) as stream:
        offset = _seek_line(stream, part)
        end = part.end if part.is_seekable else math.inf
        while offset < end and (line := bounded(stream.readline, part.path)):
            # On any line, since files that were joined with `cat` have a BOM at each seam.
            for text in line.removeprefix(codecs.BOM_UTF8).splitlines():
                if text and not text.isspace():
                    yield offset, text
            offset += len(line)


def _clean_lines(part: Part) -> list[bytes] | None:
    """The fast twin of `_lines`, for a short part without a BOM. A line may end in a line feed."""
    with open_stream(part.file, (part.start, part.end)) as stream:
        data = stream.read(max(part.end - _seek_line(stream, part), 0))
        if data and not data.endswith(b"\n"):
            data += bounded(stream.readline, part.path)
    # `readlines` searches many bytes at a time, where `splitlines` looks at each. Its lines keep their ends.
    lines = data.splitlines() if b"\r" in data else io.BytesIO(data).readlines()
    if codecs.BOM_UTF8[:1] in data and any(line.startswith(codecs.BOM_UTF8) for line in lines):
        return None
    return [line for line in lines if line and not line.isspace()]


def count_lines(part: Part) -> int:
    lines = _clean_lines(part)
    return sum(1 for _ in _lines(part)) if lines is None else len(lines)


def read_columns(part: Part, selection: Selection) -> list[list[bytes]] | None:
    """The fast twin of the readers below: each field's values, or None if anything needs a closer look."""
    kinds = list(selection.fields.values())
    if not selection.is_plain or not set(kinds) <= {"text", "value"} or (part.format == "text" and len(kinds) > 1):
        return None
    if (lines := _clean_lines(part)) is None:
        return None
    if part.turn.seats > 1:
        lines = [lines[index] for index in part.turn.among(len(lines))]
    if max(map(len, lines), default=0) > selection.max_bytes:
        return None
    try:
        if part.format == "text":
            b"\n".join(lines).decode()
            return [[line.removesuffix(b"\n") for line in lines]]
        if len(kinds) == 1:  # No record outlives its line, so the garbage collector has nothing to walk through.
            return [[str.encode(orjson.loads(line)[name]) for line in lines] for name in selection.fields]
        records = list(map(orjson.loads, lines))
        return [[str.encode(record[name]) for record in records] for name in selection.fields]
    except (ValueError, LookupError, TypeError):
        return None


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


def read_jsonl(part: Part, selection: Selection, options: ReadOptions) -> Iterator[Entry]:
    for offset, line in _lines(part):
        yield offset, functools.partial(parse_json, line)


def _only_field(part: Part, selection: Selection) -> str:
    if selection.preprocess:
        return "text"
    if list(selection.fields.values()) not in (["text"], ["value"]):
        raise DataError(
            f"{part.path} is plain text, without fields {list(selection.fields)}.", "Use JSON Lines or CSV."
        )
    return next(iter(selection.fields))


def read_text(part: Part, selection: Selection, options: ReadOptions) -> Iterator[Entry]:
    name = _only_field(part, selection)
    for offset, line in _lines(part):
        yield offset, functools.partial(lambda line: {name: _decode(line)}, line)


def read_whole(part: Part, selection: Selection, options: ReadOptions) -> Iterator[Entry]:
    name = _only_field(part, selection)
    with open_text(part.file) as stream:
        text = bounded(stream.read, part.path)
    if text.strip():
        yield 1, {name: text}.copy
