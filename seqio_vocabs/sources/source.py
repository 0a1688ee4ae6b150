"""What a Task needs of the place that its records come from."""

import abc
import collections
import contextlib
import dataclasses
import itertools
import threading
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from seqio_vocabs.core.errors import BadRecordError, DataError
from seqio_vocabs.core.identity.describing import Description
from seqio_vocabs.core.once import lazy
from seqio_vocabs.core.ragged import Block, Column
from seqio_vocabs.core.storage import FileInfo
from seqio_vocabs.core.text import visible
from seqio_vocabs.sources import state
from seqio_vocabs.sources.kept import infer_columns
from seqio_vocabs.sources.remarks import KINDS, Remark
from seqio_vocabs.sources.selection import Record, RecordValues, Selection, without_later_values

# How many records decide what the data's types are.
SAMPLED_RECORDS = 1000
_counting = threading.Lock()


@dataclasses.dataclass
class Tally:
    """What was left out while records were read."""

    # The origins of bad records, so that reading one again in another epoch doesn't count it again.
    skipped: set[bytes] = dataclasses.field(default_factory=set)
    # By a step or an objective. These may be most of the data, so only their number is kept.
    dropped: int = 0
    # Outside the graph: truncated examples, truncated tokens and dropped examples.
    fitted: list[int] = dataclasses.field(default_factory=lambda: [0, 0, 0])
    # While a shard is read: by the path of each file whose records are numbered from a part's start, how many it has.
    numbered_by_file: dict[str, int] = dataclasses.field(default_factory=dict)
    # By kind, how many remarks the objective made, and of the first one the record's origin and the words.
    remarks: dict[str, int] = dataclasses.field(default_factory=dict)
    first_remarks: dict[str, tuple[bytes, str]] = dataclasses.field(default_factory=dict)
    # By split, the totals of the cache that was opened in place of the records.
    cached: dict[str, dict[str, int]] = dataclasses.field(default_factory=dict)
    # The first so many skipped records are logged.
    logged_skips: int = 10

    def add(self, later: "Tally") -> None:
        """Adds what was left out of the records that follow."""
        self.skipped |= later.skipped
        self.dropped += later.dropped
        for kind, count in later.remarks.items():
            self.remarks[kind] = self.remarks.get(kind, 0) + count
        for kind, remark in later.first_remarks.items():
            self.first_remarks.setdefault(kind, remark)

    def counts(self, more: Mapping[str, int] | None = None) -> dict[str, int]:
        """Of the records, with `more` added, under the names that a manifest has. Those that are 0 are left out."""
        counted = collections.Counter(skipped_records=len(self.skipped), dropped_records=self.dropped, **self.remarks)
        counted.update(more)
        names = "skipped_records", "dropped_records", *KINDS
        # A process may have read a cache and its source too, and they hold the same records.
        counts = {n: max(counted.get(n, 0), sum(totals.get(n, 0) for totals in self.cached.values())) for n in names}
        return {name: count for name, count in counts.items() if count}


class Source(abc.ABC):
    # What the user's steps have already made of the next records that `rows_of` is given. See sources/state.py.
    results_ahead: Sequence[state.Result] = ()
    _stream_steps: state.StreamSteps | None = None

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

    def shard_sizes(self, parts: Sequence[Any], count: int) -> list[int] | None:
        """About how many bytes of text each of `count` shards holds, where that is known."""
        return None

    @abc.abstractmethod
    def read_chunks(self, split: str, parts: Sequence[Any], index: int, count: int, tally: Tally) -> Iterator[Any]:
        """Shard `index` of `count`, in chunks for `blocks_of`. One after another, the shards are the whole split.

        This does only the work that must be done in order. A chunk pickles, so other processes can do the rest.
        """

    def blocks_of(self, chunk: Any, tally: Tally) -> Iterable[Block]:
        return [chunk]

    def start_of(self, chunk: Any) -> Any:
        """A chunk of just its first few records, where it can be cut."""
        return chunk

    def read_split(self, split: str, tally: Tally) -> Iterator[Block]:
        for chunk in self.read_chunks(split, self.list_parts(split), 0, 1, tally):
            yield from self.blocks_of(chunk, tally)

    @abc.abstractmethod
    def records(self, split: str) -> Iterator[Any]:
        """The records from the start, before the user's steps. Bad ones are left for a real read to report."""

    def peek(self, split: str) -> Iterator[Record]:
        """`records` after the user's steps."""
        for record in self.records(split):
            with contextlib.suppress(BadRecordError):
                yield from self.selection.run_steps(record)

    def why_not_once_in_order(self, parts: Sequence[Any], shards: int) -> DataError | None:
        """Why reading so many shards one after another doesn't give each record once, in the source's order."""
        return None

    @abc.abstractmethod
    def reject(self, origin: bytes, error: BadRecordError, tally: Tally) -> None:
        """Raises `error` with the record's place, unless bad records are skipped."""

    @abc.abstractmethod
    def place_of(self, origin: bytes) -> str:
        """Where a record lies, for a message. Lines are counted for it, which takes a read from the file's start."""

    def count_remarks(self, origin: bytes, remarks: Iterable[Remark], tally: Tally) -> None:
        """The first of each kind in the source's own tally is a warning. Whoever keeps another tally reports that."""
        for kind, cause, hint, *_ in remarks:
            with _counting:
                tally.remarks[kind] = tally.remarks.get(kind, 0) + 1
                if kind in tally.first_remarks:
                    continue
                first = tally.first_remarks[kind] = without_later_values(origin), f"{cause} {hint}"
            if tally is self.tally:
                warnings.warn(
                    visible(f'{self.with_place(*first)} task.counts() counts all such cases as "{kind}".'), stacklevel=1
                )

    def with_place(self, origin: bytes, words: str) -> str:
        return f"{self.place_of(origin) if origin else 'In a record'}: {words}"

    def outline(self) -> Iterator[Record]:
        """Records that show what the data is like, and that are cheap enough to get when a Task is registered."""
        yield from self._first_records()

    def _first_records(self) -> Iterator[Record]:
        if not self.selection.preprocess:
            yield from itertools.islice(self.peek(self.splits[0]), SAMPLED_RECORDS)
            return
        done = 0
        for enough in 1, SAMPLED_RECORDS:  # Many callers need only the first.
            sample, records = state.sample_of(self.selection, self.records(self.splits[0]))
            yield from (made := sample.take(records, enough))[done:]
            done = len(made)

    def check_steps(self, is_for_cache: bool) -> state.Sample | None:
        """Runs the user's steps on the first records, and returns what that shows. None if there are no steps.

        A stream reads its records in any order and again in each epoch, so it refuses a step whose results depend on
        its state. The cache job can follow state that shows in the step's code, and refuses any other.
        """
        if not self.selection.preprocess:
            return None
        split, watch = self.splits[0], state.Watch(lambda: state.describe_steps(self.selection)[0])
        state.refuse_if_used(state.describe_steps(self.selection)[0])
        for count in 1, state.CHECKED_RECORDS:  # State that the first record creates shows by changing after it.
            sample, records = state.sample_of(self.selection, self.records(split))
            sample.take(itertools.islice(records, count))
        # The job looks for state that didn't show, and a stream asks whether the state that did show matters.
        needs_second_run = (not sample.needs_one_process) if is_for_cache else bool(sample.state)
        if needs_second_run:
            sample.run_again(self.records(split))
        if sample.differs and is_for_cache:
            raise DataError(
                "its preprocess gives other results when it is run again on the same records, and its code doesn't "
                "show why. It may be random, or keep state in a file, in a library or behind a `fingerprint`.",
                "Make each result depend on its record alone. For random choices, seed a generator from the record.",
            )
        if sample.differs and sample.state:
            raise state.stream_error((watch.changed() or sample.state)[0])
        self._stream_steps = None if is_for_cache or sample.is_random else state.StreamSteps(self.selection)
        return sample

    @lazy
    def kept_columns(self) -> dict[str, Column]:
        if not self.selection.keep_fields:
            return {}
        return infer_columns(self.selection.keep_fields, self._first_records())

    @property
    def columns(self) -> dict[str, Column]:
        return self.selection.columns(self.kept_columns)

    def rows_of(self, record: Any, origin: bytes, tally: Tally) -> list[RecordValues]:
        ahead: Any = self.results_ahead
        records = ahead.popleft() if ahead else (self._stream_steps or self.selection).run_steps(record)
        if isinstance(records, BadRecordError):
            raise records
        tally.dropped += not records
        return [self.selection.row_of(made, self.kept_columns, origin) for made in records]
