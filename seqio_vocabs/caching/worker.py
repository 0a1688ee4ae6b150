"""Turns one shard of a source into one shard of a cache, with its index file."""

import collections
import dataclasses
import hashlib
import os
import uuid
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
import seqio
import tensorflow as tf

from seqio_vocabs.caching.cacheable import Tokenized, add_counts
from seqio_vocabs.caching.plan import Plan
from seqio_vocabs.caching.source_files import changed_during_job
from seqio_vocabs.core import ragged, storage, tfrecord
from seqio_vocabs.core.errors import CacheError, DataError, Error, recover
from seqio_vocabs.sources.source import Tally
from seqio_vocabs.store import cache, checksums, index
from seqio_vocabs.store.manifest import PEAK_RECORDS, Shard
from seqio_vocabs.store.staging import Receipt, Staging, writing

TOTALS = ("documents", "tokens", "text_bytes", "unknown_tokens", "skipped_records")


class _Framed(NamedTuple):
    batch: Tokenized
    data: bytes
    sizes: np.ndarray


@dataclasses.dataclass(frozen=True)
class Tokenizing:
    plan: Plan

    def __str__(self) -> str:
        return f"Task {self.plan.task.name}"

    @property
    def shards(self) -> dict[str, int]:
        return {name: split.shards for name, split in self.plan.splits.items()}

    def worker(self, staging: Staging) -> "Worker":
        return Worker(self.plan, staging)


class Worker:
    """One for each plan and process. Many threads may call it."""

    def __init__(self, plan: Plan, staging: Staging) -> None:
        self._plan, self._staging = plan, staging
        if plan.tfds_data_dir:
            seqio.set_tfds_data_dir_override(plan.tfds_data_dir)

    def write_shard(self, split: str, number: int, report: Callable[[int], None]) -> None:
        """Keeps an earlier run's shard if it is intact. `report` hears of each batch's documents."""
        planned = self._plan.splits[split]
        name = cache.shard_name(split, number, planned.shards)
        if (earlier := self._staging.read_receipt(name, planned.key)) and self._is_intact(earlier):
            report(earlier.shard.examples)
            return
        # A source with fewer shards than there are cores, such as one compressed file, still gets all of them.
        threads = -(-checksums.count_cores() // planned.shards)

        def tokenize(report: Callable[[int], None]) -> tuple[Receipt, Tally]:
            with ThreadPoolExecutor(threads) as pool:
                work = self._plan.task.work(split, planned.parts, number, planned.shards, tally := Tally())
                return self._write(name, self._explained(split, _in_order(pool, work, threads)), report), tally

        # These come first, so that a change while the shard is made shows in the end.
        source_checksums = checksums.of_blocks(planned.share_of_blocks(number), threads)
        receipt, tally = tokenize(report)
        if tally.touched:
            # A file that is copied over in place ends up with the same bytes, but is cut short for a while.
            first, (receipt, tally) = receipt, tokenize(lambda documents: None)
            for file in tally.touched:
                if receipt.shard != first.shard or storage.stat(file.path).size != file.size:
                    raise changed_during_job(file.path, self._plan.task.name)
        receipt.totals |= tally.counts()
        receipt.remarks = {kind: [os.fsdecode(origin), words] for kind, (origin, words) in tally.first_remarks.items()}
        receipt.split_key, receipt.source_checksums = planned.key, source_checksums
        receipt.shard.sources = _sources(tally.records_by_file, receipt.shard.examples, planned.files)
        with writing(self._staging.path("receipts", name)):
            self._staging.write_receipt(receipt)

    def _is_intact(self, receipt: Receipt) -> bool:
        files = {receipt.shard.name: receipt.shard.sha256, index.name_for(receipt.shard.name): receipt.index_sha256}
        return not any(cache.content_problem(self._staging.path("cache", name), sum) for name, sum in files.items())

    def _explained(self, split: str, batches: Iterator[_Framed]) -> Iterator[_Framed]:
        """Keeps a failure to read or tokenize from passing for a failure to write."""
        try:
            yield from batches
        except (Error, OSError, tf.errors.OpError) as wrapped:
            error, task = recover(wrapped), f"Task {self._plan.task.name}"
            cause = error.cause.removeprefix(task).lstrip(":, ") if error.cause.startswith(task) else error.cause
            raise DataError(f"{task}, split {split!r}: {cause}", error.hint, error.options) from None

    def _write(self, name: str, batches: Iterable[_Framed], report: Callable[[int], None]) -> Receipt:
        path = self._staging.path("cache", name)
        receipt = Receipt(Shard(name, 0, 0, ""), "", {}, {}, dict.fromkeys(TOTALS, 0), [])
        digest, builder, sizes = hashlib.sha256(), index.Builder(), [np.zeros(0, np.int64)]
        with writing(path), storage.writing_whole(path, self._staging.path("partial", uuid.uuid4().hex)) as file:
            for batch, data, own_sizes in batches:
                file.write(data)
                digest.update(data)
                sizes.append(own_sizes)
                if batch.records:
                    builder.add(np.frombuffer(data, np.uint8), ragged.offsets(own_sizes), batch.features)
                    receipt.features = batch.features
                add_counts(receipt.stats, batch.stats)
                add_counts(receipt.totals, batch.totals)
                report(len(batch.records))
        splits = ragged.offsets(np.concatenate(sizes))
        run = min(PEAK_RECORDS, len(splits) - 1)
        peak = int((splits[run:] - splits[: len(splits) - run]).max())
        receipt.shard = Shard(name, len(splits) - 1, int(splits[-1]), digest.hexdigest(), peak, builder.content())
        with writing(path):
            if storage.stat(path).size != receipt.shard.bytes:
                raise CacheError(f"{path} came out short.", "Check the space there, and run this again.")
            storage.write_bytes(self._staging.path("cache", index.name_for(name)), data := builder.result())
        receipt.index_sha256 = hashlib.sha256(data).hexdigest()
        return receipt


def _sources(records: dict[str, int], documents: int, files: list[storage.FileInfo]) -> list[list[int]] | None:
    """A shard's documents by their files. It isn't known where the objective left out records of several files."""
    places = {file.path: place for place, file in enumerate(files)}
    runs = [[places[path], count] for path, count in records.items() if count]
    if len(runs) == 1:
        return [[runs[0][0], documents]]
    return runs if sum(records.values()) == documents else None


def _framed(make: Callable[[], Tokenized]) -> _Framed:
    batch = make()
    sizes = np.fromiter(map(len, batch.records), np.int64, len(batch.records)) + tfrecord.FRAME_BYTES
    return _Framed(batch, tfrecord.frame(batch.records), sizes)


def _in_order(pool: ThreadPoolExecutor, work: Iterable[Callable[[], Tokenized]], ahead: int) -> Iterator[_Framed]:
    """`pool.map` that reads only a little ahead, so that memory doesn't grow with a shard."""
    pending: collections.deque[Future[_Framed]] = collections.deque()
    for make in work:
        pending.append(pool.submit(_framed, make))
        if len(pending) > ahead:
            yield pending.popleft().result()
    while pending:
        yield pending.popleft().result()
