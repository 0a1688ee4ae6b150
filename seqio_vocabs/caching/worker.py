"""Turns one shard of a source into one shard of a cache, with its index file."""

import collections
import contextlib
import dataclasses
import hashlib
import io
import itertools
import os
import uuid
import warnings
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple, Protocol

import numpy as np

from seqio_vocabs.caching.cacheable import Tokenized, add_counts
from seqio_vocabs.caching.plan import UNREPEATABLE, Plan
from seqio_vocabs.caching.shuffling import in_source_order, shuffled
from seqio_vocabs.caching.source_files import changed_during_job
from seqio_vocabs.caching.watching import Watch, needs_one_process
from seqio_vocabs.core import ragged, storage, tfrecord
from seqio_vocabs.core.errors import CacheError, DataError, expected_errors, recover
from seqio_vocabs.core.once import lazy
from seqio_vocabs.identity.comparing import Settings
from seqio_vocabs.sources.source import Tally
from seqio_vocabs.store import cache, checksums, index
from seqio_vocabs.store.manifest import PEAK_RECORDS, Shard
from seqio_vocabs.store.staging import Receipt, Staging, writing

TOTALS = ("documents", "tokens", "text_bytes", "unknown_tokens", "skipped_records")
# The user's code is looked at for state after each shard, or after so many chunks of a shard that is shared out.
_CHUNKS_BETWEEN_LOOKS = 16


class ShardWriter(Protocol):
    def write_shard(self, split: str, number: int, report: Callable[[int], None], cores: int = 1) -> None: ...


class Writing(Protocol):
    """The work for one cache: to write it, or only its index."""

    @property
    def shards(self) -> dict[str, int]:
        """How many each split has."""

    def sizes(self, split: str) -> list[int] | None:
        """The bytes of text in each shard. It is known only where other processes can help with a shard."""

    def code(self) -> Settings:
        """Describes the user's code as it is now."""

    @property
    def runs_users_code(self) -> bool: ...

    @property
    def needs_one_process(self) -> bool: ...

    def paths(self) -> list[str]:
        """Some files that every worker must be able to read."""

    def worker(self, staging: Staging, is_alone: bool = False) -> ShardWriter:
        """One that `is_alone` is given all the shards, one after another."""


@dataclasses.dataclass(frozen=True)
class Tokenizing:
    plan: Plan

    def __str__(self) -> str:
        return f"Task {self.plan.task.name}"

    @property
    def shards(self) -> dict[str, int]:
        return {name: split.shards for name, split in self.plan.splits.items()}

    def sizes(self, split: str) -> list[int] | None:
        return self.plan.task.source.shard_sizes(self.plan.splits[split].parts, self.plan.splits[split].shards)

    def code(self) -> Settings:
        return self.plan.task.code()

    @property
    def runs_users_code(self) -> bool:
        return self.plan.task.runs_users_code()

    @property
    def needs_one_process(self) -> bool:
        return self.plan.needs_one_process

    def paths(self) -> list[str]:
        return [file.path for split in self.plan.splits.values() for file in split.files[:1]]

    def worker(self, staging: Staging, is_alone: bool = False) -> "Worker":
        return Worker(self.plan, staging, is_alone)


class _Batch(NamedTuple):
    """Some records as a shard holds them."""

    data: bytes
    entries: index.Entries
    features: dict[str, Any]
    stats: dict[str, int]
    totals: dict[str, int]


# A chunk's batches, and what was left out of it.
Encoded = tuple[list[_Batch], Tally]
# Has someone else call `Worker.encode` with the same arguments, and gives a function that waits for the result.
Submit = Callable[[str, Any, int], Callable[[], Encoded]]


class Worker:
    """One for each plan and process. Many threads may call it."""

    def __init__(self, plan: Plan, staging: Staging, is_alone: bool) -> None:
        self._plan, self._staging, self._is_alone = plan, staging, is_alone
        self._has_written, self._shared_chunks = False, itertools.count()
        if plan.tfds_data_dir:
            import seqio

            seqio.set_tfds_data_dir_override(plan.tfds_data_dir)

    @lazy
    def _watch(self) -> Watch:
        """It is first asked for before the user's code runs, and after a new process has got its Gin bindings."""
        return Watch(self._plan.task)

    def write_shard(
        self, split: str, number: int, report: Callable[[int], None], cores: int = 1, submit: Submit | None = None
    ) -> None:
        """Keeps an earlier run's shard if it is intact. `report` hears of each batch's documents.

        With several `cores`, this thread only reads and writes. Other threads tokenize, or whoever `submit` calls on.
        """
        planned, watch = self._plan.splits[split], self._watch
        name = cache.shard_name(split, number, planned.shards)
        if (earlier := self._staging.read_receipt(name, planned.key)) and self._can_keep(earlier):
            report(earlier.shard.examples)
            return
        self._has_written = True

        def tokenize(report: Callable[[int], None]) -> tuple[Receipt, Tally]:
            with ThreadPoolExecutor(cores) as threads:
                helpers = submit or (None if cores == 1 else lambda *given: threads.submit(self.encode, *given).result)
                batches = self._batches(split, number, tally := Tally(), helpers, cores)
                if self._plan.task.shuffles:
                    batches = _shuffled(name, batches, report)
                return self._write(name, batches, report), tally

        # These come first, so that a change while the shard is made shows in the end.
        source_checksums = checksums.of_blocks(planned.share_of_blocks(number), cores)
        receipt, tally = tokenize(report)
        if tally.touched:
            # A file that is copied over in place ends up with the same bytes, but is cut short for a while.
            first, (receipt, tally) = receipt, tokenize(lambda documents: None)
            for file in tally.touched:
                if receipt.shard != first.shard or storage.stat(file.path).size != file.size:
                    raise changed_during_job(file.path, self._plan.task.name)
        if self._is_alone:
            receipt.can_be_kept = not self._plan.needs_one_process and watch.is_due() and not watch.changed()
        else:
            watch.check()
        receipt.shard.is_shuffled = self._plan.task.shuffles
        receipt.totals |= tally.counts()
        receipt.remarks = {kind: [os.fsdecode(origin), words] for kind, (origin, words) in tally.first_remarks.items()}
        receipt.split_key, receipt.source_checksums = planned.key, source_checksums
        receipt.shard.sources = _sources(tally.records_by_file, receipt.shard.examples, planned.files)
        with writing(self._staging.path("receipts", name)):
            self._staging.write_receipt(receipt)

    def _can_keep(self, receipt: Receipt) -> bool:
        """Whether an earlier run's shard is what this run would make, and skipping it leaves out no state."""
        if not receipt.can_be_kept or self._plan.needs_one_process:
            return False
        return not (self._is_alone and self._has_written and self._watch.changed()) and self._is_intact(receipt)

    def encode(self, split: str, chunk: Any, logged_skips: int) -> Encoded:
        """All the work on a chunk that needn't be done in order."""
        before = self._watch.random_state()
        batches, tally = self._encode(split, chunk, logged_skips)
        if self._watch.random_state() != before and not self._plan.needs_one_process:
            name = self._plan.task.name
            if self._is_alone:
                warnings.warn(
                    f"The code of Task {name} draws from a shared random generator. {UNREPEATABLE}", stacklevel=1
                )
            # Another thread may have drawn from the generator, so only other results prove anything.
            elif [batch.data for batch in batches] != [batch.data for batch in self._encode(split, chunk, 0)[0]]:
                raise needs_one_process(name, "is random")
        return batches, tally

    def _encode(self, split: str, chunk: Any, logged_skips: int) -> Encoded:
        tally = Tally(logged_skips=logged_skips)
        with self._explaining(split):
            return [_framed(batch) for batch in self._plan.task.tokenize(chunk, tally)], tally

    def encode_shared(self, split: str, chunk: Any, logged_skips: int) -> Encoded:
        """`encode` for a shard that another process writes."""
        encoded = self.encode(split, chunk, logged_skips)
        if not next(self._shared_chunks) % _CHUNKS_BETWEEN_LOOKS:
            self._watch.check()
        return encoded

    def warm_up(self) -> None:
        """Encodes the first chunk and drops it, which loads the tokenizer and the compiled code."""
        with warnings.catch_warnings(action="ignore"):
            self._encode_first(next(iter(self._plan.splits)), 0, lambda chunk: chunk)

    def make_start(self, split: str, number: int) -> list[bytes]:
        """The first few records of a shard, as this process makes them."""
        data = self._encode_first(split, number, self._plan.task.source.start_of)
        return list(tfrecord.read(io.BytesIO(data)))

    def read_start(self, split: str, number: int, count: int) -> list[bytes]:
        """The first records of a shard that has been written."""
        planned, folder = self._plan.splits[split], self._staging.path("cache")
        receipt = self._staging.read_receipt(cache.shard_name(split, number, planned.shards), planned.key)
        with writing(folder):
            return list(itertools.islice(in_source_order(folder, receipt.shard), count)) if receipt else []

    def _encode_first(self, split: str, number: int, cut: Callable[[Any], Any]) -> bytes:
        planned, watch = self._plan.splits[split], self._watch
        with self._explaining(split):
            chunks = self._plan.task.read_chunks(split, planned.parts, number, planned.shards, Tally())
            encoded = [self._encode(split, cut(chunk), 0)[0] for chunk in itertools.islice(chunks, 1)]
        if watch.is_due():
            watch.check()
        return b"".join(batch.data for batches in encoded for batch in batches)

    def _batches(self, split: str, number: int, tally: Tally, submit: Submit | None, cores: int) -> Iterator[_Batch]:
        """In order. It reads only a little ahead, so that memory doesn't grow with a shard."""
        planned, pending = self._plan.splits[split], collections.deque[Callable[[], Encoded]]()

        def counted(encoded: Encoded) -> list[_Batch]:
            tally.add(encoded[1])
            return encoded[0]

        with self._explaining(split):
            for chunk in self._plan.task.read_chunks(split, planned.parts, number, planned.shards, tally):
                arguments = split, chunk, tally.logged_skips - len(tally.skipped)
                if submit is None:
                    yield from counted(self.encode(*arguments))
                    continue
                pending.append(submit(*arguments))
                if len(pending) > 2 * cores:
                    yield from counted(pending.popleft()())
            while pending:
                yield from counted(pending.popleft()())

    def _is_intact(self, receipt: Receipt) -> bool:
        files = {receipt.shard.name: receipt.shard.sha256, index.name_for(receipt.shard.name): receipt.index_sha256}
        return not any(cache.content_problem(self._staging.path("cache", name), sum) for name, sum in files.items())

    @contextlib.contextmanager
    def _explaining(self, split: str) -> Iterator[None]:
        """Keeps a failure to read or tokenize from passing for a failure to write."""
        try:
            yield
        except expected_errors() as wrapped:
            error, task = recover(wrapped), f"Task {self._plan.task.name}"
            cause = error.cause.removeprefix(f"{task}, split {split!r}: ")
            cause = cause.removeprefix(task).lstrip(":, ") if cause.startswith(task) else cause
            raise DataError(f"{task}, split {split!r}: {cause}", error.hint, error.options) from None

    def _write(self, name: str, batches: Iterable[_Batch], report: Callable[[int], None]) -> Receipt:
        path = self._staging.path("cache", name)
        receipt = Receipt(Shard(name, 0, 0, ""), "", {}, {}, dict.fromkeys(TOTALS, 0), [])
        digest, entries = hashlib.sha256(), []
        with writing(path), storage.writing_whole(path, self._staging.path("partial", uuid.uuid4().hex)) as file:
            for batch in batches:
                file.write(batch.data)
                digest.update(batch.data)
                if batch.data:
                    entries.append(batch.entries)
                    receipt.features = batch.features
                add_counts(receipt.stats, batch.stats)
                add_counts(receipt.totals, batch.totals)
                report(batch.entries.columns.shape[1])
        splits = ragged.offsets(np.concatenate([np.zeros(0, np.int64), *(entry.columns[0] for entry in entries)]))
        run = min(PEAK_RECORDS, len(splits) - 1)
        peak = int((splits[run:] - splits[: len(splits) - run]).max())
        receipt.shard = Shard(
            name, len(splits) - 1, int(splits[-1]), digest.hexdigest(), peak, index.content_of(entries)
        )
        with writing(path):
            if storage.stat(path).size != receipt.shard.bytes:
                raise CacheError(f"{path} came out short.", "Check the space there, and run this again.")
            storage.write_bytes(self._staging.path("cache", index.name_for(name)), data := index.file_of(entries))
        receipt.index_sha256 = hashlib.sha256(data).hexdigest()
        return receipt


def _sources(records: dict[str, int], documents: int, files: list[storage.FileInfo]) -> list[list[int]] | None:
    """A shard's documents by their files. It isn't known where the objective left out records of several files."""
    places = {file.path: place for place, file in enumerate(files)}
    runs = [[places[path], count] for path, count in records.items() if count]
    if len(runs) == 1:
        return [[runs[0][0], documents]]
    return runs if sum(records.values()) == documents else None


def _shuffled(shard_name: str, batches: Iterable[_Batch], report: Callable[[int], None]) -> Iterator[_Batch]:
    """The same records in a random order. The last batch has the counts of them all."""
    features: dict[str, Any] = {}
    stats: dict[str, int] = {}
    totals: dict[str, int] = {}

    def counted() -> Iterator[tuple[bytes, np.ndarray]]:
        for batch in batches:
            features.update(batch.features)
            add_counts(stats, batch.stats)
            add_counts(totals, batch.totals)
            report(0)  # That is where a job that has failed elsewhere stops this worker.
            yield batch.data, batch.entries.columns[0]

    for data, sizes in shuffled(shard_name, counted()):
        entries = index.entries_of(np.frombuffer(data, np.uint8), ragged.offsets(sizes), features, None)
        yield _Batch(data, entries, features, {}, {})
    yield _framed(Tokenized([], features, stats, totals))


def _framed(batch: Tokenized) -> _Batch:
    data = tfrecord.frame(batch.records)
    sizes = np.fromiter(map(len, batch.records), np.int64, len(batch.records)) + tfrecord.FRAME_BYTES
    entries = index.entries_of(np.frombuffer(data, np.uint8), ragged.offsets(sizes), batch.features, batch.block)
    return _Batch(data, entries, batch.features, batch.stats, batch.totals)
