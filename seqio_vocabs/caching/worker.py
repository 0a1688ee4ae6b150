"""Turns one shard of a source into one shard of a cache."""

import collections
import contextlib
import copy
import dataclasses
import itertools
import json
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np
import seqio
import tensorflow as tf

from seqio_vocabs import storage
from seqio_vocabs.caching import checksums, examples
from seqio_vocabs.caching.plan import Plan, list_parts
from seqio_vocabs.caching.staging import Receipt, Staging, flush_to_disk, writing
from seqio_vocabs.data import cached
from seqio_vocabs.data.batches import Batch
from seqio_vocabs.data.manifest import Shard
from seqio_vocabs.data.records import Fields
from seqio_vocabs.data.sources import FileSource, share
from seqio_vocabs.data.task import BatchedTask
from seqio_vocabs.engines.python import library
from seqio_vocabs.errors import CacheError, DataError, Error, explain
from seqio_vocabs.spec import SentencePiece
from seqio_vocabs.vocabularies.tokenizer import TokenizerVocabulary

TOTALS = ("documents", "tokens", "text_bytes", "unknown_tokens", "skipped_records")

_BATCH_BYTES = 512 << 10
_BATCH_RECORDS = 8192
# A TFRecord's length and its two checksums.
_FRAME_BYTES = 16


class Tokenized(NamedTuple):
    records: list[bytes]
    features: dict[str, Any]
    stats: dict[str, int]
    totals: dict[str, int]


def on_faster_engine(vocabulary: TokenizerVocabulary) -> TokenizerVocabulary:
    """Of the libraries, only tokenizers 1.0 outruns the graph. An engine that was asked for by name stays."""
    spec = vocabulary._runner.spec
    runs_on_tokenizers = not isinstance(spec.model, SentencePiece) and not isinstance(spec.native, tuple)
    is_faster = vocabulary._engine == "auto" and runs_on_tokenizers and library.COMPILES
    return vocabulary._on_engine("python") if is_faster else vocabulary


def add_counts(counts: dict[str, int], more: Mapping[str, int]) -> None:
    for name, count in more.items():
        old = counts.get(name, 0)
        counts[name] = max(old, count) if name.endswith("_max_tokens") else old + count


class Worker:
    """One for each plan and process. Many threads may call it."""

    def __init__(self, plan: Plan, staging: Staging) -> None:
        self._plan, self._staging = plan, staging
        if plan.tfds_data_dir:
            seqio.set_tfds_data_dir_override(plan.tfds_data_dir)
        self._task = BatchedTask(dataclasses.replace(plan.recipe, vocabulary=on_faster_engine(plan.recipe.vocabulary)))
        self._fields = plan.recipe.objective._fields()
        texts, lists = tf.TensorSpec([None], tf.string), tf.RaggedTensorSpec([None, None], tf.string)
        self._tokenize_batch = tf.function(self._task.tokenize_batch, autograph=False).get_concrete_function(
            {name: lists if kind == "texts" else texts for name, kind in self._fields.items()}
        )

    def write_shard(self, split: str, index: int, report: Callable[[int], None]) -> None:
        """Keeps an earlier run's shard if it is intact. `report` hears of each batch's documents."""
        planned = self._plan.splits[split]
        name = cached.shard_name(split, index, planned.shards)
        if (earlier := self._staging.read_receipt(name, planned.key)) and self._is_intact(earlier.shard):
            report(earlier.shard.examples)
            return
        # A source with fewer shards than there are cores, such as one compressed file, still gets all of them.
        threads = -(-checksums.count_cores() // planned.shards)
        source = self._plan.recipe.source
        if isinstance(source, FileSource):
            source = copy.copy(source)
            source.skipped = set()
        with ThreadPoolExecutor(threads) as pool:
            batches = self._read(source, split, seqio.ShardInfo(index, planned.shards))
            receipt = self._write(
                name, self._explained(split, _in_order(pool, self._tokenize, batches, threads)), report
            )
        receipt.totals["skipped_records"] = len(source.skipped) if isinstance(source, FileSource) else 0
        receipt.split_key = planned.key
        blocks = checksums.blocks(planned.files)
        first, last = (len(blocks) * edge // planned.shards for edge in (index, index + 1))
        receipt.source_checksums = checksums.of_blocks(blocks[first:last], threads)
        with writing(self._staging.path("receipts", name)):
            self._staging.write_receipt(receipt)

    def _is_intact(self, shard: Shard) -> bool:
        path = self._staging.path("cache", shard.name)
        return tf.io.gfile.exists(path) and checksums.sha256(path) == shard.sha256

    def _read(self, source: seqio.DataSource, split: str, shard: seqio.ShardInfo) -> Iterator[Batch]:
        planned = self._plan.splits[split]
        if isinstance(source, FileSource):
            # Without tf.data, which would take longer to set up for each shard than a small shard takes.
            records = itertools.chain.from_iterable(map(source.records, share(planned.parts, shard)))
            yield from (_as_batch(group, self._fields) for group in _grouped(records))
            return
        parts = list_parts(source, split)
        paths = [file.path for file in planned.files]
        if parts != planned.parts or (paths and paths != list(map(storage.absolute, parts))):
            raise DataError(
                f"Task {self._task.name}: a worker finds other files for the split {split!r} than the launcher did. "
                "Give the source absolute paths that every worker can read."
            )
        shard_info = shard if shard.num_shards > 1 else None
        dataset = self._task.record_batches(source.get_dataset(split=split, shuffle=False, shard_info=shard_info))
        for batch in dataset:
            yield {
                name: column.with_row_splits_dtype(tf.int64) if isinstance(column, tf.RaggedTensor) else column
                for name, column in batch.items()
            }

    def _explained(self, split: str, batches: Iterator[Tokenized]) -> Iterator[Tokenized]:
        """Keeps a failure to read or tokenize from passing for a failure to write."""
        try:
            yield from batches
        except (Error, OSError, tf.errors.OpError) as error:
            reason = explain(error).removeprefix(f"Task {self._task.name}: ")
            raise DataError(f"Task {self._task.name}, split {split!r}: {reason}") from None

    def _tokenize(self, fields: Batch) -> Tokenized:
        batch = self._tokenize_batch(fields)
        records = examples.serialize(batch)
        stats = {"examples": len(records)}
        totals = {"documents": len(records), "text_bytes": self._count_text_bytes(fields, batch)}
        for name, feature in self._task.output_features.items():
            if name not in batch:
                continue
            ids, vocabulary = batch[name].flat_values.numpy(), feature.vocabulary
            splits = batch[name].merge_dims(1, -1).row_splits.numpy()
            # As SeqIO counts them: without EOS and padding.
            uncounted = np.flatnonzero((ids == vocabulary.eos_id) | (ids == vocabulary.pad_id))
            lengths = np.diff(splits - np.searchsorted(uncounted, splits))
            stats |= {f"{name}_tokens": int(lengths.sum()), f"{name}_max_tokens": int(lengths.max(initial=0))}
            if isinstance(vocabulary, TokenizerVocabulary):
                # GPT-2 calls its EOS unknown too.
                has_unk = vocabulary.unk_id not in (None, vocabulary.eos_id, vocabulary.bos_id)
                unknown = int(np.count_nonzero(ids == vocabulary.unk_id)) if has_unk else 0
                add_counts(totals, {"tokens": len(ids), "unknown_tokens": unknown})
        return Tokenized(records, examples.describe_features(batch), stats, totals)

    def _count_text_bytes(self, fields: Batch, batch: Batch) -> int:
        # Templates add text of their own to a record's.
        columns = [column for column in batch.values() if column.dtype == tf.string] or fields.values()
        texts = [text for column in columns for text in getattr(column, "flat_values", column).numpy()]
        if "messages" in self._fields.values():
            contents = (str(message.get("content") or "") for text in texts for message in json.loads(text))
            # JSON can spell a lone surrogate, which is tokenized as a replacement character of as many bytes.
            texts = [content.encode(errors="surrogatepass") for content in contents]
        return sum(map(len, texts))

    def _write(self, name: str, batches: Iterable[Tokenized], report: Callable[[int], None]) -> Receipt:
        partial, path = self._staging.path("partial", uuid.uuid4().hex), self._staging.path("cache", name)
        receipt = Receipt(Shard(name, 0, 0, ""), "", {}, {}, dict.fromkeys(TOTALS, 0), [])
        shard = receipt.shard
        try:
            with writing(path):
                with tf.io.TFRecordWriter(partial) as writer:
                    for batch in batches:
                        for record in batch.records:
                            writer.write(record)
                        shard.examples += len(batch.records)
                        shard.bytes += sum(map(len, batch.records)) + _FRAME_BYTES * len(batch.records)
                        receipt.features = batch.features
                        add_counts(receipt.stats, batch.stats)
                        add_counts(receipt.totals, batch.totals)
                        report(len(batch.records))
                flush_to_disk(partial)
                if tf.io.gfile.stat(partial).length != shard.bytes:
                    raise CacheError(f"{path} came out short. Check the space there, and run this again.")
                shard.sha256 = checksums.sha256(partial)
                tf.io.gfile.rename(partial, path, overwrite=True)
        finally:
            with contextlib.suppress(tf.errors.OpError):
                storage.remove(partial)
        return receipt


def _grouped(records: Iterable[list[Any]]) -> Iterator[list[list[Any]]]:
    group, size = [], 0
    for record in records:
        group.append(record)
        for value in record:
            size += len(value) if isinstance(value, bytes) else sum(map(len, value))
        if size >= _BATCH_BYTES or len(group) == _BATCH_RECORDS:
            yield group
            group, size = [], 0
    if group:
        yield group


def _as_batch(records: list[list[Any]], fields: Fields) -> Batch:
    def strings(values: Iterable[bytes]) -> tf.Tensor:
        return tf.constant(np.array(list(values), object), tf.string)

    def lists(rows: tuple[list[bytes], ...]) -> tf.RaggedTensor:
        lengths = np.array(list(map(len, rows)), np.int64)
        return tf.RaggedTensor.from_row_lengths(strings(itertools.chain(*rows)), lengths, validate=False)

    columns = zip(fields.items(), zip(*records, strict=True), strict=True)
    return {name: lists(column) if kind == "texts" else strings(column) for (name, kind), column in columns}


def _in_order(
    pool: ThreadPoolExecutor, function: Callable[[Batch], Tokenized], batches: Iterable[Batch], ahead: int
) -> Iterator[Tokenized]:
    """`pool.map` that reads only a little ahead, so that memory doesn't grow with a shard."""
    pending: collections.deque[Future[Tokenized]] = collections.deque()
    for batch in batches:
        pending.append(pool.submit(function, batch))
        if len(pending) > ahead:
            yield pending.popleft().result()
    while pending:
        yield pending.popleft().result()
