"""What a Task needs of the place that its records come from."""

import abc
import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

from seqio_vocabs.core.errors import BadRecordError
from seqio_vocabs.core.once import lazy
from seqio_vocabs.core.ragged import Block, Column
from seqio_vocabs.core.storage import FileInfo
from seqio_vocabs.identity.describing import Description
from seqio_vocabs.sources.kept import infer_columns
from seqio_vocabs.sources.selection import Record, Row, Selection

# How many records decide what the data's types are.
SAMPLED_RECORDS = 1000


@dataclasses.dataclass
class Tally:
    """What was left out while records were read."""

    # The origins of bad records, so that reading one again in another epoch doesn't count it again.
    skipped: set[bytes] = dataclasses.field(default_factory=set)
    # By a step or an objective. These may be most of the data, so only their number is kept.
    dropped: int = 0
    # Outside the graph: truncated examples, truncated tokens and dropped examples.
    fitted: list[int] = dataclasses.field(default_factory=lambda: [0, 0, 0])
    # While a shard is read: by each file's path, in their order, how many records it has given.
    records_by_file: dict[str, int] = dataclasses.field(default_factory=dict)
    # The files that were written to while a shard was read of them, if only with the same bytes.
    touched: tuple[FileInfo, ...] = ()


class Source(abc.ABC):
    def __init__(self, selection: Selection) -> None:
        self.selection = selection
        self.tally = Tally()

    @property
    @abc.abstractmethod
    def splits(self) -> Sequence[str]: ...

    @abc.abstractmethod
    def identity(self) -> Description:
        """Which data this is, as far as that shows without opening it."""

    @abc.abstractmethod
    def names(self, split: str) -> list[Any]:
        """Ways to say which data a split is. A cache is of the same data if one of them agrees."""

    def read_settings(self) -> dict[str, Any]:
        """The options that decide what records the data holds."""
        return {}

    def code(self) -> Description:
        """Describes the user's code that makes the records."""
        return Description({})

    def first_records_digest(self, split: str) -> str | None:
        """Shows a change in data that has no files to compare."""
        return None

    @abc.abstractmethod
    def list_parts(self, split: str) -> list[Any]:
        """What a split's shards are made of."""

    @abc.abstractmethod
    def files_of(self, parts: Sequence[Any]) -> list[FileInfo]:
        """The files behind the parts, where there are any."""

    @abc.abstractmethod
    def count_shards(self, parts: Sequence[Any], at_least: int | None) -> int:
        """How many shards a cache of these parts should have."""

    @abc.abstractmethod
    def read_shard(self, split: str, parts: Sequence[Any], index: int, count: int, tally: Tally) -> Iterator[Block]:
        """Shard `index` of `count`, in batches. One after another, the shards are the whole split."""

    @abc.abstractmethod
    def peek(self, split: str) -> Iterator[Record]:
        """The records from the start, after the user's steps. Bad ones are left for a real read to report."""

    @abc.abstractmethod
    def reject(self, origin: bytes, error: BadRecordError, tally: Tally) -> None:
        """Raises `error` with the record's place, unless bad records are skipped."""

    def outline(self) -> Iterator[Record]:
        """Records that show what the data is like, and that are cheap enough to get when a Task is registered."""
        yield from itertools.islice(self.peek(self.splits[0]), SAMPLED_RECORDS)

    @lazy
    def kept_columns(self) -> dict[str, Column]:
        if not self.selection.keep_fields:
            return {}
        return infer_columns(self.selection.keep_fields, itertools.islice(self.peek(self.splits[0]), SAMPLED_RECORDS))

    @property
    def columns(self) -> dict[str, Column]:
        return self.selection.columns(self.kept_columns)

    def rows_of(self, record: Any, origin: bytes, tally: Tally) -> list[Row]:
        records = self.selection.run_steps(record)
        tally.dropped += not records
        return [self.selection.row_of(made, self.kept_columns, origin) for made in records]
