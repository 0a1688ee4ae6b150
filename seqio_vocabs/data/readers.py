"""One reader for each format of data file."""

import codecs
import csv
import dataclasses
import functools
import io
import itertools
import json
import math
import re
import shutil
import tempfile
import warnings
from collections.abc import Callable, Iterator
from typing import IO, Any

import orjson
import tensorflow as tf
from google.protobuf.message import DecodeError

from seqio_vocabs.data.records import BadRecord, Fields, no_field
from seqio_vocabs.data.streams import compression_of, open_stream
from seqio_vocabs.errors import DataError

MAX_RECORD_BYTES = 256 << 20
_TFRECORD_FRAME_BYTES = 16
SUFFIXES = {
    "jsonl": ("jsonl", "ndjson", "json"),
    "text": ("txt", "text"),
    "csv": ("csv",),
    "tsv": ("tsv",),
    "parquet": ("parquet",),
    "tfrecord": ("tfrecord", "tfrecords"),
}


@dataclasses.dataclass(frozen=True)
class Part:
    """The records that begin between two offsets of a file."""

    path: str
    format: str
    size: int
    start: int
    end: int
    # Of a file that can only be read from its start, every `step`-th record from the `first`.
    first: int = 0
    step: int = 1


@dataclasses.dataclass(frozen=True)
class Reading:
    fields: Fields
    delimiter: str | None = None
    quoted: bool = True
    # Gets the fields' values, and raises BadRecord if the objective can't use them.
    check: Callable[..., Any] | None = None


# A place in the file, and a function that parses the record there, so that a host parses only its own.
Entry = tuple[int, Callable[[], Any]]


def format_of(path: str) -> str:
    name = path.lower().removesuffix(compression_of(path) or "")
    suffix = re.sub(r"-\d+(-of-\d+)?$", "", name).rpartition(".")[2]
    for format, suffixes in SUFFIXES.items():
        if suffix in suffixes:
            return format
    raise DataError(f"{path}: its name doesn't say what it holds. Pass format, one of {', '.join(READERS)}.")


def has_random_access(path: str, format: str) -> bool:
    return format in ("jsonl", "text", "parquet") and not compression_of(path)


def describe_place(part: Part, place: int) -> str:
    """Lines are counted only when one is bad, since a part starts in the middle of its file."""
    if part.format not in ("jsonl", "text"):
        unit = {"csv": "line", "tsv": "line", "parquet": "row", "tfrecord": "record"}.get(part.format)
        return f"{part.path}, {unit} {place}" if unit else part.path
    with open_stream(part.path) as stream:
        sizes = (min(1 << 20, place - done) for done in range(0, place, 1 << 20))
        line = 1 + sum(stream.read(size).count(b"\n") for size in sizes)
    return f"{part.path}, line {line}"


def _check_encoding(stream: Any, path: str) -> None:
    head = stream.peek(4)[:4]
    if head.startswith((b"\x1f\x8b", b"\x28\xb5\x2f\xfd")):
        raise DataError(f"{path} is compressed. Give it the suffix .gz or .zst.")
    if head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) or head.count(0) >= 2:
        raise DataError(f"{path} is saved as UTF-16 or UTF-32. Save it as UTF-8.")


def _bounded(read: Callable[[int], Any], path: str) -> Any:
    data = read(MAX_RECORD_BYTES + 1)
    if len(data) > MAX_RECORD_BYTES:
        raise DataError(f"{path} has a record of over {MAX_RECORD_BYTES >> 20} MiB. Split it, or check the format.")
    return data


def _seek_line(stream: IO[bytes], part: Part) -> int:
    """Goes to the part's first line. The line in progress belongs to the part before."""
    if not part.start:
        return 0
    offset = stream.seek(part.start - 1)
    return offset + len(stream.readline(part.end - offset))


def _lines(part: Part) -> Iterator[tuple[int, bytes]]:
    with open_stream(part.path) as stream:
        _check_encoding(stream, part.path)
        offset = _seek_line(stream, part)
        end = part.end if has_random_access(part.path, part.format) else math.inf
        while offset < end and (line := _bounded(stream.readline, part.path)):
            # On any line, since files that were joined with `cat` have a BOM at each seam.
            for text in line.removeprefix(codecs.BOM_UTF8).splitlines():
                if text and not text.isspace():
                    yield offset, text
            offset += len(line)


def read_clean_lines(part: Part, reading: Reading) -> list[list[bytes]] | None:
    """The fast twin of the readers of lines: each field's values, or None if anything needs a closer look."""
    kinds = list(reading.fields.values())
    if not set(kinds) <= {"text", "value"} or (part.format == "text" and len(kinds) > 1):
        return None
    with open_stream(part.path) as stream:
        _check_encoding(stream, part.path)
        start = _seek_line(stream, part)
        data = stream.read(max(part.end - start, 0))
        if data and not data.endswith(b"\n"):
            data += _bounded(stream.readline, part.path)
    try:
        if part.format == "text":
            is_plain = "\ufeff" not in data.decode()
            return [[line for line in data.splitlines() if line and not line.isspace()]] if is_plain else None
        records = list(map(orjson.loads, filter(None, data.splitlines())))
        return [[str.encode(record[name]) for record in records] for name in reading.fields]
    except (ValueError, LookupError, TypeError):
        return None


def _parse_json(line: bytes) -> Any:
    try:
        return json.loads(line.decode())
    except UnicodeError:
        raise BadRecord("not valid UTF-8. Save the file as UTF-8.") from None
    except (ValueError, RecursionError) as error:
        reason = f"{error.msg} at column {error.colno}" if isinstance(error, json.JSONDecodeError) else error
        raise BadRecord(f"not JSON ({reason}). Write one whole JSON object on each line.") from None


def _jsonl(part: Part, reading: Reading) -> Iterator[Entry]:
    for offset, line in _lines(part):
        yield offset, functools.partial(_parse_json, line)


def _only_field(part: Part, reading: Reading) -> str:
    if list(reading.fields.values()) not in (["text"], ["value"]):
        raise DataError(f"{part.path} is plain text, without fields {list(reading.fields)}. Use JSON Lines or CSV.")
    return next(iter(reading.fields))


def _text(part: Part, reading: Reading) -> Iterator[Entry]:
    name = _only_field(part, reading)
    for offset, line in _lines(part):
        yield offset, {name: line}.copy


def _text_file(part: Part, reading: Reading) -> Iterator[Entry]:
    name = _only_field(part, reading)
    with open_stream(part.path) as stream:
        text = _bounded(_decoded(stream, part.path).read, part.path)
    if text.strip():
        yield 1, {name: text}.copy


def _decoded(stream: IO[bytes], path: str) -> IO[str]:
    _check_encoding(stream, path)
    # A bad byte is kept, so that its record is the one refused.
    return io.TextIOWrapper(stream, "utf-8-sig", errors="surrogateescape")


def _refuse(reason: str) -> Callable[[], Any]:
    def parse() -> None:
        raise BadRecord(reason)

    return parse


def _table(part: Part, reading: Reading) -> Iterator[Entry]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_RECORD_BYTES))
    delimiter = reading.delimiter or ("\t" if part.format == "tsv" else ",")
    with open_stream(part.path) as stream:
        text = _decoded(stream, part.path)
        lines = iter(lambda: _bounded(text.readline, part.path), "")
        rows = csv.reader(
            lines, delimiter=delimiter, strict=True, quoting=csv.QUOTE_MINIMAL if reading.quoted else csv.QUOTE_NONE
        )
        header: list[str] | None = None
        while True:
            line = rows.line_num + 1
            try:
                row = next(rows)
            except StopIteration:
                return
            except csv.Error as error:
                # Not a record to skip: after a stray quote, nobody knows where the next one starts.
                raise DataError(
                    f"{part.path}, line {line}: a quote is out of place ({error}). Mend it or, if the file's quotes "
                    "are plain text, pass quoted=False."
                ) from None
            if not any(cell.strip() for cell in row):
                continue
            if delimiter == "\t" and any("\t" in cell and "\n" in cell for cell in row):
                warnings.warn(
                    f"{part.path} has quotes around both tabs and line breaks, which join lines into one record. If "
                    "its quotes are plain text, pass quoted=False.",
                    stacklevel=1,
                )
            if header is None:
                header = _header(row, delimiter, reading.fields, f"{part.path}, line {line}")
            elif any(row[len(header) :]) or any(name in reading.fields for name in header[len(row) :]):
                yield line, _refuse(f"{len(row)} columns under {len(header)}. Quote any text that holds {delimiter!r}.")
            else:
                yield line, dict(zip(header, row, strict=False)).copy


def _header(row: list[str], delimiter: str, fields: Fields, place: str) -> list[str]:
    header = [name.strip() for name in row]
    for name in fields:
        if header.count(name) > 1:
            raise DataError(f'{place}: two columns are named "{name}". Rename one.')
        if name not in header:
            for other, called in (";", "semicolons"), ("\t", "tabs"), (",", "commas"), ("|", "bars"):
                if other != delimiter and other in "".join(row):
                    raise DataError(f"{place}: the columns are separated by {called}. Pass delimiter={other!r}.")
            raise DataError(f"{place}: {no_field(name, fields[name], header)} The first line must name the columns.")
    return header


def _parquet(part: Part, reading: Reading) -> Iterator[Entry]:
    try:
        import pyarrow.parquet
    except ImportError:
        raise DataError(f"{part.path} needs pyarrow. Install the extra: seqio-vocabs[parquet].") from None
    with open_stream(part.path) as stream:
        try:
            file = pyarrow.parquet.ParquetFile(stream)
            for name in set(reading.fields) - set(file.schema_arrow.names):
                raise DataError(f"{part.path}: {no_field(name, reading.fields[name], file.schema_arrow.names)}")
            # A part's share of the bytes stands for the same share of the rows.
            start, end = (file.metadata.num_rows * offset // part.size for offset in (part.start, part.end))
            sizes = (file.metadata.row_group(group).num_rows for group in range(file.num_row_groups))
            for group, (row, last) in enumerate(itertools.pairwise(itertools.accumulate(sizes, initial=0))):
                if row < end and start < last:
                    for batch in file.iter_batches(256, [group], list(reading.fields), use_threads=False):
                        skipped = max(start - row, 0)
                        for number, record in enumerate(batch[skipped : max(end - row, 0)].to_pylist(), row + skipped):
                            yield number + 1, record.copy
                        row += len(batch)
        except (pyarrow.ArrowException, UnicodeError) as error:
            raise DataError(f"{part.path} is cut off, damaged or not Parquet ({error}). Copy it again.") from None


def _parse_example(data: bytes, fields: Fields) -> dict[str, Any]:
    try:
        features = tf.train.Example.FromString(data).features.feature
    except DecodeError:
        raise BadRecord("not a tf.train.Example. Use a seqio.DataSource that parses it.") from None
    record: dict[str, Any] = {}
    for name, feature in features.items():
        values = list(getattr(feature, feature.WhichOneof("kind") or "bytes_list").value)
        record[name] = values[0] if len(values) == 1 and fields.get(name) != "texts" else values
    return record


def _tfrecord(part: Part, reading: Reading) -> Iterator[Entry]:
    compression = compression_of(part.path) or ""
    with tempfile.NamedTemporaryFile() as unpacked:
        path = part.path
        if compression.startswith(".zst"):  # TensorFlow's reader knows only gzip, and only reads files.
            with open_stream(path) as stream:
                shutil.copyfileobj(stream, unpacked)
            unpacked.flush()
            path = unpacked.name
        number = size = 0
        try:
            records = tf.compat.v1.io.tf_record_iterator(path, "GZIP" if compression.startswith(".gz") else None)
            for number, data in enumerate(records, 1):
                size += len(data) + _TFRECORD_FRAME_BYTES
                yield number, functools.partial(_parse_example, data, reading.fields)
        except tf.errors.OpError as error:
            raise DataError(
                f"{part.path}, record {number + 1}: cut off or damaged ({error.message}). Copy it again."
            ) from None
    # The reader takes a cut in a record's header, or in a gzip stream, for the file's end.
    with open_stream(part.path) as stream:
        if stream.seek(0, io.SEEK_END) != size:
            raise DataError(f"{part.path}, record {number + 1}: cut off or damaged. Copy it again.")


READERS: dict[str, Callable[[Part, Reading], Iterator[Entry]]] = {
    "jsonl": _jsonl,
    "text": _text,
    "text_file": _text_file,
    "csv": _table,
    "tsv": _table,
    "parquet": _parquet,
    "tfrecord": _tfrecord,
}
