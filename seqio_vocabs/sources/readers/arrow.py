"""Parquet, and Arrow's own files, which `datasets` saves."""

import contextlib
import functools
import itertools
from collections.abc import Iterator
from typing import Any

from seqio_vocabs.core.errors import DataError
from seqio_vocabs.sources.part import Entry, Part, ReadOptions
from seqio_vocabs.sources.records import no_field, top_field
from seqio_vocabs.sources.selection import Selection
from seqio_vocabs.sources.streams import open_stream

_BATCH_ROWS = 256
_BATCH_BYTES = 1 << 20


@contextlib.contextmanager
def _opened(part: Part) -> Iterator[tuple[Any, Any]]:
    try:
        import pyarrow.ipc
        import pyarrow.parquet
    except ImportError:
        raise DataError(f"{part.path} needs pyarrow.", "Install the extra: seqio-vocabs[parquet].") from None
    # Of Parquet, only some columns and row groups are read.
    with open_stream(part.file, (0, 0) if part.format == "parquet" else None) as stream:
        try:
            yield pyarrow, stream
        except (pyarrow.ArrowException, UnicodeError, OSError) as error:
            if getattr(error, "errno", None):  # The file system's, and not Arrow's.
                raise
            raise DataError(
                f"{part.path} is cut off, damaged or not {part.format.title()} ({error}).", "Copy it again."
            ) from None


def _columns(part: Part, selection: Selection, names: list[str]) -> list[str]:
    for name, kind in selection.required.items():
        if name not in names and top_field(name) not in names:
            error = no_field(name, kind, names)
            raise DataError(f"{part.path}: {error.cause}", error.hint, error.options)
    return selection.wanted_among(names)


def _without_padding(value: Any) -> Any:
    """A column of objects has every key that any of them has, and null where one lacks it.

    A message's content stays, since chat formats write it as null in a turn that only calls a tool.
    """
    if isinstance(value, dict):
        return {
            key: _without_padding(item)
            for key, item in value.items()
            if item is not None or (key == "content" and "role" in value)
        }
    return list(map(_without_padding, value)) if isinstance(value, list) and value and not _is_flat(value) else value


def _is_flat(items: list[Any]) -> bool:
    return isinstance(items[0], str | int | float)


def _in_microseconds(kind: Any) -> Any:
    """The same Arrow type, with each time in it no finer than Python's."""
    import pyarrow
    from pyarrow import types

    def inner(field: Any) -> Any:
        return field.with_type(_in_microseconds(field.type))

    if getattr(kind, "unit", None) == "ns":
        other = pyarrow.duration if types.is_duration(kind) else pyarrow.time64
        return pyarrow.timestamp("us", kind.tz) if types.is_timestamp(kind) else other("us")
    if types.is_struct(kind):
        return pyarrow.struct(list(map(inner, kind)))
    if types.is_map(kind):
        return pyarrow.map_(inner(kind.key_field), inner(kind.item_field))
    if types.is_list(kind) or types.is_large_list(kind) or types.is_fixed_size_list(kind):
        return pyarrow.large_list(inner(kind.value_field))
    return kind


def _as_rows(batch: Any) -> list[dict[str, Any]]:
    try:
        return batch.to_pylist()
    except ValueError:  # pyarrow gives nanoseconds only as pandas' objects, and that may not be installed.
        columns = [column.cast(_in_microseconds(column.type), safe=False) for column in batch.columns]
        return type(batch).from_arrays(columns, batch.schema.names).to_pylist()


def _entries(batch: Any, first_row: int) -> Iterator[Entry]:
    step = max(min(_BATCH_ROWS, len(batch) * _BATCH_BYTES // max(batch.nbytes, 1)), 1)
    for start in range(0, len(batch), step):
        for number, record in enumerate(_as_rows(batch[start : start + step]), first_row + start + 1):
            yield number, functools.partial(_record, record)


def _record(row: dict[str, Any]) -> dict[str, Any]:
    return {name: _without_padding(value) for name, value in row.items()}


def _rows_of(part: Part, file: Any) -> tuple[int, int]:
    """A part's share of the bytes stands for the same share of the rows."""
    return file.metadata.num_rows * part.start // part.size, file.metadata.num_rows * part.end // part.size


def count_parquet(part: Part) -> int:
    with _opened(part) as (pyarrow, stream):
        return len(range(*_rows_of(part, pyarrow.parquet.ParquetFile(stream))))


def read_parquet(part: Part, selection: Selection, options: ReadOptions) -> Iterator[Entry]:
    with _opened(part) as (pyarrow, stream):
        # With a buffer, a column is read page by page and not a whole row group at once.
        file = pyarrow.parquet.ParquetFile(stream, buffer_size=_BATCH_BYTES, pre_buffer=False)
        columns, (start, end) = _columns(part, selection, file.schema_arrow.names), _rows_of(part, file)
        groups = [file.metadata.row_group(index) for index in range(file.num_row_groups)]
        firsts = itertools.accumulate((group.num_rows for group in groups), initial=0)
        for index, (group, row) in enumerate(zip(groups, firsts, strict=False)):
            if start < row + group.num_rows and row < end:
                rows = max(min(_BATCH_ROWS, group.num_rows * _BATCH_BYTES // max(group.total_byte_size, 1)), 1)
                for batch in file.iter_batches(rows, [index], columns, use_threads=False):
                    skipped = max(start - row, 0)
                    yield from _entries(batch[skipped : end - row], row + skipped)
                    if (row := row + len(batch)) >= end:
                        return


def read_arrow(part: Part, selection: Selection, options: ReadOptions) -> Iterator[Entry]:
    with _opened(part) as (pyarrow, stream):
        is_file_format = stream.read(6) == b"ARROW1"
        stream.seek(0)
        reader = batches = (pyarrow.ipc.open_file if is_file_format else pyarrow.ipc.open_stream)(stream)
        if is_file_format:
            batches = map(reader.get_batch, range(reader.num_record_batches))
        columns, row = _columns(part, selection, reader.schema.names), 0
        for batch in batches:
            yield from _entries(batch.select(columns), row)
            row += len(batch)
