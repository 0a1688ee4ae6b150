"""What a Task makes of each record of any source: the user's steps, and then its fields as columns."""

import copy
import dataclasses
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from seqio_vocabs.core.errors import BadRecordError, DataError
from seqio_vocabs.core.ragged import STRING, Column
from seqio_vocabs.sources.kept import to_kept
from seqio_vocabs.sources.records import MISSING, Fields, from_column, look_up, no_field, to_column, top_field

Record = dict[str, Any]
Preprocess = Callable[[Record], Record | Iterable[Record] | None]
# One value for each column.
RecordValues = list[Any]

# The column that says where a record came from, so that an objective's error can name the file and the line.
# The values of a selection's later fields come before that, between two of `_FENCE`. Saved iterators hold rows and
# count blocks, so those fields can neither have columns of their own nor count toward a block's size.
ORIGIN = "_origin"
_FENCE = b"\0"
# Before a kept field's name, which may also be one of the objective's, with another type.
KEPT = "kept:"
# Before the names of the columns that the cache job stores beside the shards: "file", "record" and `stored_fields`.
STORED = "stored:"


class IdField(NamedTuple):
    """The field that the objective takes ids from, and what a file of ids is read and checked by."""

    name: str
    vocab_size: int
    eos_id: int | None
    # Whether the objective takes the ids as they are, and nothing else.
    is_plain: bool


class StoredRow(list):
    """A record's values for the cache job. What it stores beside them counts toward no hash and no block's size."""

    stored: list[Any]


@dataclasses.dataclass(frozen=True)
class Selection:
    fields: Fields
    preprocess: tuple[Preprocess, ...] = ()
    keep_fields: tuple[str, ...] = ()
    max_bytes: int = sys.maxsize
    # Whether the objective is run in Python, record by record.
    needs_origin: bool = False
    # Optional fields that aren't among the columns. See ORIGIN.
    later_fields: tuple[str, ...] = ()
    # False where an empty text is kept, and a holdout may part a record's rows. See migrations/streams.py.
    is_corrected: bool = True
    id_field: IdField | None = None
    # Only the cache job sets this. Its blocks then have the STORED columns too.
    stored_fields: tuple[str, ...] | None = None

    @property
    def is_plain(self) -> bool:
        """Whether only strings are taken from the records as they stand. That has fast paths."""
        return not (self.preprocess or self.keep_fields or self.needs_origin)

    @property
    def takes_plain_ids(self) -> bool:
        """Whether the cache job may give the objective a file's ids as arrays, without making records of them."""
        is_plain = bool(self.id_field and self.id_field.is_plain) and not (self.preprocess or self.keep_fields)
        return is_plain and self.stored_fields is not None

    @property
    def required(self) -> Fields:
        """The fields that each record of the source must have."""
        fields = {name: kind for name, kind in self.fields.items() if kind != "optional"}
        return {} if self.preprocess else {**dict.fromkeys(self.keep_fields, "any"), **fields}

    def wanted_among(self, names: Iterable[str]) -> list[str]:
        """Those of a file's columns that have to be read."""
        names = list(names)
        paths = *self.fields, *self.keep_fields, *self.later_fields, *(self.stored_fields or ())
        wanted = {name for path in paths for name in (path, top_field(path))}
        # With none of them, the error should list those that there are.
        return names if self.preprocess else [name for name in names if name in wanted] or names

    def columns(self, kept: Mapping[str, Column]) -> dict[str, Column]:
        columns = {name: Column("string", int(kind == "texts")) for name, kind in self.fields.items()}
        columns |= {KEPT + name: column for name, column in kept.items()}
        return columns if self.is_plain else columns | {ORIGIN: STRING}

    def run_steps(self, record: Any) -> list[Record]:
        if not isinstance(record, dict):
            raise BadRecordError(
                f"a {type(record).__name__}, not an object with fields.", "Write one JSON object on each line."
            )
        records = [record]
        for step in self.preprocess:
            records = [made for record in records for made in _run(step, record)]
        return records

    def stored_of(self, records: Sequence[Record]) -> list[list[Any]]:
        """Each stored field's values, with None where a record lacks it."""
        columns = ([look_up(record, name) for record in records] for name in self.stored_fields or ())
        return [[None if value is MISSING else value for value in column] for column in columns]

    def row_of(self, record: Record, kept: Mapping[str, Column], origin: bytes) -> RecordValues:
        if self.stored_fields is None:
            return self._values_of(record, kept, origin)
        row = StoredRow(self._values_of(record, kept, origin))
        row.stored = [value for (value,) in self.stored_of([record])]
        return row

    def _values_of(self, record: Record, kept: Mapping[str, Column], origin: bytes) -> RecordValues:
        row = []
        for name, kind in self.fields.items():
            if (value := look_up(record, name)) is MISSING and kind != "optional":
                raise no_field(name, kind, record)
            row.append(to_column(name, value, kind, self.max_bytes))
        if self.is_plain:
            return row
        if later := {name: record[name] for name in self.later_fields if record.get(name) is not None}:
            origin = _FENCE + to_column('", "'.join(later), later, "any", self.max_bytes) + _FENCE + origin
        if set(self.fields.values()) == {"optional"} and not any(row) and not later:
            raise no_field(next(iter(self.fields)), "any", record)
        for name, column in kept.items():
            if (value := look_up(record, name)) is MISSING:
                raise BadRecordError(
                    no_field(name, "any", record).cause, "Add the field to the record, or take it out of keep_fields."
                )
            row.append(to_kept(name, value, column))
        return [*row, origin]


def later_json(origin: bytes) -> bytes:
    return origin.split(_FENCE, 2)[1] if origin.startswith(_FENCE) else b""


def later_values(origin: bytes) -> Record:
    return from_column(later_json(origin), "optional") or {}


def without_later_values(origin: bytes) -> bytes:
    return origin.split(_FENCE, 2)[2] if origin.startswith(_FENCE) else origin


def _run(step: Preprocess, record: Record) -> list[Record]:
    name = getattr(getattr(step, "func", step), "__name__", type(step).__name__)
    try:
        result = step(record)
        if isinstance(result, Iterator):
            # A generator may yield one record again and again, and edit it in between.
            result = list(map(copy.deepcopy, result))
        records: list[Any] = [] if result is None else list(result) if isinstance(result, list | tuple) else [result]
    except BadRecordError:
        raise
    except SystemExit as exit:  # This is no fault of one record, so it can't be skipped.
        raise DataError(
            f"the step {name} called sys.exit({exit.code!r}).", "To leave a record out, return None instead."
        ) from exit
    except Exception as error:  # A user's function can fail in any way.
        raise BadRecordError(f"the step {name} raised {error!r}.", "Fix the step or the record.") from error
    for made in records:
        if not isinstance(made, Mapping):
            raise BadRecordError(
                f"the step {name} returned a {type(made).__name__}.",
                "Return a dict, a list of them, or None to drop it.",
            )
    return list(map(dict, records))


def size_of(value: Any) -> int:
    """About how many bytes a column's value takes."""
    return len(value) if isinstance(value, bytes) else sum(map(size_of, value)) if isinstance(value, list) else 8


def in_blocks(
    rows: Iterable[RecordValues], max_bytes: float, max_rows: int, has_origin: bool
) -> Iterator[list[RecordValues]]:
    """Saved iterators count blocks, so where these end must never change. The origin doesn't count for that reason."""
    block, size = [], 0
    for row in rows:
        block.append(row)
        size += sum(map(size_of, row[:-1] if has_origin else row))
        if len(block) == max_rows or size >= max_bytes:
            yield block
            block, size = [], 0
    if block:
        yield block
