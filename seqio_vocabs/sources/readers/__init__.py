"""One reader for each format of data file. Each gives the entries of a part, in order."""

import re
from collections.abc import Callable, Iterator
from typing import NamedTuple

from seqio_vocabs.core import storage
from seqio_vocabs.core.errors import DataError
from seqio_vocabs.core.storage import FileInfo
from seqio_vocabs.sources.part import Entry, Part, ReadOptions
from seqio_vocabs.sources.readers import arrow, examples, ids, json_array, lines, tables
from seqio_vocabs.sources.selection import Selection
from seqio_vocabs.sources.streams import compression_of


class Format(NamedTuple):
    read: Callable[[Part, Selection, ReadOptions], Iterator[Entry]]
    suffixes: tuple[str, ...]
    # What an entry's place counts. In a file of lines it counts bytes, since a part starts in the middle.
    unit: str | None
    # Whether a file without records has no bytes at all.
    can_be_blank: bool = True


FORMATS = {
    "jsonl": Format(lines.read_lines, ("jsonl", "ndjson", "json"), "byte"),
    "json": Format(json_array.read, (), "record"),
    "text": Format(lines.read_lines, ("txt", "text"), "byte"),
    "text_file": Format(lines.read_whole, (), None),
    "csv": Format(tables.read, ("csv",), "line"),
    "tsv": Format(tables.read, ("tsv",), "line"),
    "parquet": Format(arrow.read_parquet, ("parquet",), "row", False),
    "arrow": Format(arrow.read_arrow, ("arrow", "feather"), "row", False),
    "tfrecord": Format(examples.read_tfrecord, ("tfrecord", "tfrecords"), "record"),
    "array_record": Format(examples.read_array_record, ("array_record", "arrayrecord"), "record", False),
    "megatron": Format(ids.read, (), "document", False),
    "flat": Format(ids.read, ("bin", "npy", "ds"), "offset"),
}


def format_by_suffix(path: str) -> str | None:
    return next((format for format, known in FORMATS.items() if _suffix_of(path) in known.suffixes), None)


def _suffix_of(path: str) -> str:
    name = path.lower().removesuffix(compression_of(path) or "")
    return re.sub(r"-\d+(-of-\d+)?$", "", name).rpartition(".")[2]


def format_of(file: FileInfo) -> str:
    if _suffix_of(file.path) == "json" and json_array.is_whole(file):
        return "json"
    if _suffix_of(file.path) == "bin" and storage.is_file(ids.index_of(file.path)):
        return "megatron"
    if _suffix_of(file.path) == "idx":
        raise DataError(f"{file.path} is only an index.", "Name the .bin that lies beside it.")
    if format := format_by_suffix(file.path):
        return format
    raise DataError(
        f"{file.path}: its name doesn't say what format it has.", f"Pass format, one of {', '.join(FORMATS)}."
    )


def describe_place(path: str, format: str, place: int) -> str:
    unit = FORMATS[format].unit
    if unit == "byte":
        unit, place = "line", lines.line_at(path, place)
    return f"{path}, {unit} {place}" if unit else path
