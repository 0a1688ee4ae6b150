"""Turns one shard of a source into one shard of a cache, with its index file."""

import collections
import contextlib
import hashlib
import importlib
import itertools
import os
import uuid
import warnings
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np

from seqio_vocabs.cache.job import columns
from seqio_vocabs.cache.job.cacheable import Tokenized, add_counts
from seqio_vocabs.cache.job.plan import UNREPEATABLE, Plan
from seqio_vocabs.cache.job.rerunning import spread
from seqio_vocabs.cache.job.shuffling import shuffled
from seqio_vocabs.cache.store import cache, index
from seqio_vocabs.cache.store.manifest import PEAK_RECORDS, Shard
from seqio_vocabs.cache.store.staging import Receipt, Staging, writing
from seqio_vocabs.core import ragged, storage, tfrecord
from seqio_vocabs.core.errors import CacheError, DataError, expected_errors, recover
from seqio_vocabs.core.silence import without_logging
from seqio_vocabs.sources.source import Tally
from seqio_vocabs.sources.state import random_state
from seqio_vocabs.sources.streams import reading_data

TOTALS = ("documents", "tokens", "text_bytes", "unknown_tokens", "skipped_records")
# The user's code is looked at for state after each shard, or after so many chunks of a shard that is shared out.
_CHUNKS_BETWEEN_LOOKS = 16
# Of a source that isn't files, a sample takes the starts of only so many shards, since each is a whole chunk.
_SAMPLED_CHUNKS = 2


class _Batch(NamedTuple):
    """Some records as a shard holds them."""

    data: bytes
    entries: index.Entries
    features: dict[str, Any]
    stats: dict[str, int]
    totals: dict[str, int]
    # Their columns as a line of JSON, and the SQL types in those.
    stored: bytes
    types: dict[str, set[str]]


# A chunk's batches, and what was left out of it.
EncodedChunk = tuple[list[_Batch], Tally]
# Has someone else call `Worker.encode` with the same arguments, and gives a function that waits for the result.
Submit = Callable[[str, Any, int], Callable[[], EncodedChunk]]


class Worker:
    """One for each plan and process. Many threads may call it."""

    def __init__(self, plan: Plan, staging: Staging, is_alone: bool = False) -> None:
        """A worker that `is_alone` is given all the shards, one after another."""
        self.plan, self.staging, self._is_alone = plan, staging, is_alone
        self._has_written, self._shared_chunks = False, itertools.count()
        self._runs_users_code, self._watch = plan.task.runs_users_code(), plan.task.watch()
        if plan.tfds_data_dir:
            importlib.import_module("seqio").set_tfds_data_dir_override(plan.tfds_data_dir)

    def write_shard(
        self, split: str, number: int, report: Callable[[int], None], cores: int = 1, submit: Submit | None = None
    ) -> None:
        """Keeps an earlier run's shard if it is intact. `report` hears of each batch's documents.

        With several `cores`, this thread only reads and writes. Other threads tokenize, or whoever `submit` calls on.
        """
        planned, watch = self.plan.splits[split], self._watch
        name = cache.shard_name(split, number, planned.shards)
        if (earlier := self.staging.read_receipt(name, planned.key)) and self._can_keep(earlier):
            report(earlier.shard.examples)
            return
        self._has_written = True

        with ThreadPoolExecutor(cores) as threads:
            # These come first, so that a change while the shard is made shows in the end.
            with self._explaining(split), reading_data():
                source_checksums = list(threads.map(_present_checksum, planned.share_of_blocks(number)))
            if submit is None and cores > 1:
                submit = lambda *arguments: threads.submit(self.encode, *arguments).result  # noqa: E731
            batches = self._batches(split, number, tally := Tally(), submit, cores)
            receipt = self._write(
                name, _shuffled(name, batches, report) if self.plan.task.shuffles else batches, report
            )
        if self._is_alone:
            receipt.can_be_kept = not self.plan.needs_one_process and watch.is_due() and not watch.changed()
        else:
            self._refuse_state()
        receipt.shard.is_shuffled = self.plan.task.shuffles
        receipt.totals |= tally.counts()
        receipt.numbered = tally.numbered_by_file
        receipt.remarks = {kind: [os.fsdecode(origin), words] for kind, (origin, words) in tally.first_remarks.items()}
        receipt.split_key, receipt.source_checksums = planned.key, source_checksums
        with writing(self.staging.path("receipts", name)):
            self.staging.write_receipt(receipt)

    def _can_keep(self, receipt: Receipt) -> bool:
        """Whether an earlier run's shard is what this run would make, and skipping it leaves out no state."""
        if not receipt.can_be_kept or self.plan.needs_one_process:
            return False
        return not (self._is_alone and self._has_written and self._watch.changed()) and self._is_intact(receipt)

    def encode(self, split: str, chunk: Any, logged_skips: int) -> EncodedChunk:
        """All the work on a chunk that needn't be done in order."""
        before = random_state() if self._runs_users_code and not self.plan.needs_one_process else None
        batches, tally = self._encode(split, chunk, logged_skips)
        if before is not None and random_state() != before:
            if self._is_alone:
                message = f"The code of {self.plan} draws from a shared random generator. {UNREPEATABLE}"
                warnings.warn(message, stacklevel=1)
            # Another thread may have drawn from the generator, so only other results prove anything.
            elif [batch.data for batch in batches] != [batch.data for batch in self._encode(split, chunk, 0)[0]]:
                raise self._needs_one_process("is random")
        return batches, tally

    def _refuse_state(self) -> None:
        if changed := self._watch.changed():
            raise self._needs_one_process(f"keeps state between records ({changed[0]})")

    def _needs_one_process(self, why: str) -> DataError:
        return DataError(
            f"The code of {self.plan} {why}, so several workers wouldn't give what one process does.",
            "Pass --workers 1, without --pipeline_options. That runs it once on each record, in order.",
        )

    def _encode(self, split: str, chunk: Any, logged_skips: int) -> EncodedChunk:
        tally = Tally(logged_skips=logged_skips)
        with self._explaining(split):
            return [_framed(batch) for batch in self.plan.task.tokenize(chunk, tally)], tally

    def encode_shared(self, split: str, chunk: Any, logged_skips: int) -> EncodedChunk:
        """`encode` for a shard that another process writes."""
        encoded = self.encode(split, chunk, logged_skips)
        if not next(self._shared_chunks) % _CHUNKS_BETWEEN_LOOKS:
            self._refuse_state()
        return encoded

    def warm_up(self) -> None:
        """Encodes the first chunk and drops it, which loads the tokenizer and the compiled code."""
        self._encode_first(next(iter(self.plan.splits)), 0, lambda chunk: chunk)

    def digest_of_sample(self) -> str:
        """Of what the user's code makes, in this process, of the first few records of shards from all over."""
        digest = hashlib.sha256()
        for split, planned in self.plan.splits.items() if self._runs_users_code else ():
            numbers = (
                spread(planned.shards) if self.plan.shard_sizes(split) else spread(planned.shards, _SAMPLED_CHUNKS)
            )
            for number in numbers:
                digest.update(self._encode_first(split, number, self.plan.task.source.start_of))
        self._refuse_state()
        return digest.hexdigest()

    def _encode_first(self, split: str, number: int, cut: Callable[[Any], Any]) -> bytes:
        """These records are encoded again for their shard, and only then warned of and logged."""
        planned = self.plan.splits[split]
        with self._explaining(split), warnings.catch_warnings(action="ignore"), without_logging():
            chunks = self.plan.task.read_chunks(split, planned.parts, number, planned.shards, Tally())
            encoded = [self._encode(split, cut(chunk), 0)[0] for chunk in itertools.islice(chunks, 1)]
        return b"".join(batch.data for batches in encoded for batch in batches)

    def _batches(self, split: str, number: int, tally: Tally, submit: Submit | None, cores: int) -> Iterator[_Batch]:
        """In order. It reads only a little ahead, so that memory doesn't grow with a shard."""
        planned, pending = self.plan.splits[split], collections.deque[Callable[[], EncodedChunk]]()

        def counted(encoded: EncodedChunk) -> list[_Batch]:
            tally.add(encoded[1])
            return encoded[0]

        with self._explaining(split):
            for chunk in self.plan.task.read_chunks(split, planned.parts, number, planned.shards, tally):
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
        name = receipt.shard.name
        files = {
            ("cache", name): receipt.shard.sha256,
            ("cache", index.name_for(name)): receipt.index_sha256,
            ("columns", name): receipt.columns_sha256,
        }
        return not any(cache.content_problem(self.staging.path(*path), checksum) for path, checksum in files.items())

    @contextlib.contextmanager
    def _explaining(self, split: str) -> Iterator[None]:
        """Keeps a failure to read or tokenize from passing for a failure to write."""
        try:
            yield
        except expected_errors() as wrapped:
            error, task = recover(wrapped), f"Task {self.plan.task.name}"
            cause = error.cause.removeprefix(f"{task}, split {split!r}: ")
            cause = cause.removeprefix(task).lstrip(":, ") if cause.startswith(task) else cause
            raise DataError(f"{task}, split {split!r}: {cause}", error.hint, error.options) from None

    def _write(self, name: str, batches: Iterable[_Batch], report: Callable[[int], None]) -> Receipt:
        path = self.staging.path("cache", name)
        receipt = Receipt(Shard(name, 0, 0, ""), "", {}, {}, dict.fromkeys(TOTALS, 0), [])
        digest, entries, stored = hashlib.sha256(), [], []
        with writing(path), storage.writing_whole(path, self.staging.path("partial", uuid.uuid4().hex)) as file:
            for batch in batches:
                file.write(batch.data)
                digest.update(batch.data)
                if batch.data:
                    entries.append(batch.entries)
                    receipt.features = batch.features
                stored.append(batch.stored)
                for column, kinds in batch.types.items():
                    receipt.types[column] = sorted(kinds.union(receipt.types.get(column, ())))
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
            storage.write_bytes(self.staging.path("cache", index.name_for(name)), data := index.file_of(entries))
            storage.write_bytes(self.staging.path("columns", name), lines := b"".join(stored))
        receipt.index_sha256, receipt.columns_sha256 = (hashlib.sha256(x).hexdigest() for x in (data, lines))
        return receipt


def _present_checksum(block: tuple[storage.FileInfo, storage.Span]) -> str:
    file, span = block
    return storage.sha256(storage.stat(file.path), span)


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
        yield _Batch(data, entries, features, {}, {}, b"", {})
    yield _framed(Tokenized([], features, stats, totals))


def _framed(batch: Tokenized) -> _Batch:
    data = tfrecord.frame(batch.records)
    sizes = np.fromiter(map(len, batch.records), np.int64, len(batch.records)) + tfrecord.FRAME_BYTES
    entries = index.entries_of(np.frombuffer(data, np.uint8), ragged.offsets(sizes), batch.features, batch.block)
    types: dict[str, set[str]] = {}
    stored = columns.line_of(batch.stored, types) if batch.stored else b""
    return _Batch(data, entries, batch.features, batch.stats, batch.totals, stored, types)
