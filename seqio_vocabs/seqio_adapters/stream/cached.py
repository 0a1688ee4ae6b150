"""Reads SeqIO's cache format in batches."""

from collections.abc import Callable
from typing import Any, NamedTuple

import tensorflow as tf

from seqio_vocabs.cache.store import examples
from seqio_vocabs.cache.store.cache import CachedSplit
from seqio_vocabs.cache.store.documents import current_index, open_documents
from seqio_vocabs.cache.store.index import SIZE, SplitIndex, read_files
from seqio_vocabs.cache.store.manifest import COMPLETED, PEAK_RECORDS, Shard
from seqio_vocabs.cache.store.pieces import IndexedPieces, ShardPieces
from seqio_vocabs.core import ragged, storage, tfrecord
from seqio_vocabs.core.errors import CacheError, remember
from seqio_vocabs.core.once import once
from seqio_vocabs.core.ragged import Column
from seqio_vocabs.migrations.streams import CHANGED
from seqio_vocabs.seqio_adapters.stream import hosts
from seqio_vocabs.seqio_adapters.stream.batches import Batch, Dataset, map_in_parallel, no_autograph
from seqio_vocabs.seqio_adapters.stream.blocks import batches_of_pieces
from seqio_vocabs.seqio_adapters.stream.bounding import RECORDS_PER_STEP, bounded_batches
from seqio_vocabs.seqio_adapters.stream.epochs import shuffle_each_epoch
from seqio_vocabs.seqio_adapters.stream.reading import Read
from seqio_vocabs.seqio_adapters.stream.saved_iterators import Mark, mark
from seqio_vocabs.sources import turns

_OPEN_FILES = 16
# A shuffle cuts a host's shards into about so many runs, of at least so many records.
_RUNS, _SHORTEST_RUN = 512, 16
_RUN_BUFFER_BYTES = 128 << 10
# TensorFlow downloads up to 64 MiB at each seek, so it can't read short runs from a bucket. There, fewer shards than
# this are mixed in a buffer of at most so many bytes, or else read by Python.
_ENOUGH_SHARDS, _SHUFFLED_BYTES = 64, 64 << 20
# Batches go by their number of examples while they stay under the first size. Otherwise they end at the second.
_LIGHT_BYTES = 8 << 20
_BATCH_BYTES = 1 << 20


def cached_batches(cache: CachedSplit, read: Read) -> Dataset:
    """Unshuffled, the examples of our own cache come in the order of the source."""
    columns, shards = cache.columns(), cache.shards()
    is_remote, size = storage.is_remote(cache.folder), sum(shard.bytes for shard in shards)
    needs_buffer = is_remote and len(shards) < _ENOUGH_SHARDS and _needs_mixing(shards, read)
    outgrows_buffer = needs_buffer and size > _SHUFFLED_BYTES * read.hosts and storage.in_bucket(cache.folder)
    if outgrows_buffer or not storage.is_read_by_tensorflow(cache.path(COMPLETED)):
        pieces = cache_pieces(cache, read)
        batches = batches_of_pieces(pieces, pieces.columns, read.shuffle, read.seed, is_remote=True)
        return mark(batches, _mark_of(cache, getattr(pieces, "is_spread", False)))
    is_dealt = read.hosts > 1 and read.rules.shares_fairly
    host_shards, paths, share = (_fair_share if is_dealt else _share_by_file)(cache, shards, read)
    cache.check_sizes(host_shards)

    def records_of(*place: tf.Tensor) -> Dataset:
        path = next(part for part in place if part.dtype == tf.string)
        return share(tf.data.TFRecordDataset(_unless_replaced(path, cache)), *place)

    def records_of_run(path: tf.Tensor, turn: tf.Tensor, offset: tf.Tensor, count: tf.Tensor) -> Dataset:
        run = _RecordsFrom(_unless_replaced(path, cache), offset).take(count)
        return hosts.pick(run, turn) if is_dealt else run

    runs = _runs_to_shuffle(cache, shards, read) if _needs_mixing(shards, read) and not is_remote else []
    if runs:
        shuffled = shuffle_each_epoch(_as_dataset(runs), len(runs), read.seed)
        records = shuffled.interleave(no_autograph(records_of_run), _OPEN_FILES, block_length=16)
    elif read.shuffle:
        shuffled = shuffle_each_epoch(paths, max(len(host_shards), 1), read.seed)
        records = shuffled.interleave(no_autograph(records_of), _OPEN_FILES, block_length=16)
    else:
        records = paths.flat_map(no_autograph(records_of))
    if needs_buffer:
        count = sum(shard.examples for shard in shards)
        records = shuffle_each_epoch(records, min(count, max(count * _SHUFFLED_BYTES // size, 1)), read.seed)
    features = {name: _feature(name, column) for name, column in columns.items()}

    def parse(serialized: tf.Tensor) -> Batch:
        parsed = tf.io.parse_example(serialized, features)
        return {name: tf.cast(value, columns[name].dtype) for name, value in parsed.items()}

    sizes = [_record_bytes(cache, shard) for shard in shards]
    is_light = not read.rules.shares_fairly or _is_light(shards, sizes)
    step = min(max(_BATCH_BYTES // 4 // max(sizes), 1), RECORDS_PER_STEP)
    batches = records.batch(PEAK_RECORDS) if is_light else bounded_batches(records, PEAK_RECORDS, _BATCH_BYTES, step)
    cache_mark = _mark_of(cache, is_spread=bool(runs) or needs_buffer)
    cache_mark.restores_without_settings = is_light and not is_dealt and not runs and not needs_buffer
    cache_mark.explain_loss = lambda: _damaged(cache, host_shards)
    return mark(map_in_parallel(batches, parse), cache_mark)


class _RecordRange(NamedTuple):
    """Some consecutive records of a shard, and a host's turn at them."""

    path: str
    turn: turns.Turn
    offset: int
    records: int


def _needs_mixing(shards: list[Shard], read: Read) -> bool:
    """A cache keeps its source's order, which may be sorted. That is harmless where one batch holds all the records."""
    return bool(read.shuffle) and read.rules.mixes_runs and sum(shard.examples for shard in shards) > PEAK_RECORDS


def _runs_to_shuffle(cache: CachedSplit, shards: list[Shard], read: Read) -> list[_RecordRange]:
    """Short runs from all over a host's shards, or none where the shards themselves are short enough."""
    host_shards, index = dealt_shards(cache, shards, read), current_index(cache)
    if len(host_shards) >= _RUNS or index is None:
        return []
    turn_by_name = {shard.name: turn for shard, turn in host_shards}
    split = index.splits[cache.split]
    indexed = [shard for shard in split.shards if shard.name in turn_by_name]
    length = max(-(-sum(shard.examples for shard in indexed) // _RUNS), _SHORTEST_RUN)
    files = read_files(cache.folder, SplitIndex(split.columns, indexed), cache.index_hint)
    runs = []
    for shard, (columns, _) in zip(indexed, files, strict=True):
        path, turn, offsets = cache.path(shard.name), turn_by_name[shard.name], ragged.offsets(columns[SIZE])
        runs += [
            _RecordRange(path, turn._replace(offset=turn.offset + first), int(offsets[first]), length)
            for first in range(0, shard.examples, length)
        ]
    return runs


def _as_dataset(runs: list[_RecordRange]) -> Dataset:
    paths, run_turns, offsets, counts = zip(*runs, strict=True)
    numbers = (tf.constant(column, tf.int64) for column in ([turn[:3] for turn in run_turns], offsets, counts))
    return Dataset.from_tensor_slices((tf.constant(paths), *numbers))


class _RecordsFrom(Dataset):
    """A TFRecord file from a byte offset on, which `tf.data.TFRecordDataset` has no argument for."""

    element_spec = tf.TensorSpec([], tf.string)

    def __init__(self, path: tf.Tensor, offset: tf.Tensor) -> None:
        options = {"compression_type": "", "buffer_size": _RUN_BUFFER_BYTES, "byte_offsets": offset}
        super().__init__(tf.raw_ops.TFRecordDatasetV2(filenames=path, **options))

    def _inputs(self) -> list[Dataset]:
        return []


def _mark_of(cache: CachedSplit, is_spread: bool) -> Mark:
    return Mark(
        f"The cache in {cache.folder}", once(lambda: cache_settings(cache, is_spread)), restores_without_settings=False
    )


def cache_settings(cache: CachedSplit, is_spread: bool) -> dict[str, Any]:
    """`is_spread` says whether the shuffle takes runs of records from all over the cache."""
    stamp = cache.manifest.stamp().decode()[:16] if cache.manifest else [shard.bytes for shard in cache.shards()]
    return {"part": "cache", "its digest": stamp} | ({CHANGED: "the shuffle mixes short runs"} if is_spread else {})


def cache_pieces(cache: CachedSplit, read: Read) -> ShardPieces | IndexedPieces:
    """A host's share, for Python to read."""
    shards = cache.shards()
    host_shards = dealt_shards(cache, shards, read)
    if documents := open_documents(cache):
        return IndexedPieces(documents, shards, read.host, read.hosts, read.shuffle and read.rules.mixes_runs)
    cache.check_sizes([shard for shard, _ in host_shards])
    return ShardPieces(cache, host_shards)


Share = tuple[list[Shard], Dataset, Callable[..., Dataset]]


def dealt_shards(cache: CachedSplit, shards: list[Shard], read: Read) -> list[tuple[Shard, turns.Turn]]:
    counts = [shard.examples or None for shard in shards]
    if read.is_endless and None not in counts and sum(filter(None, counts)) < read.hosts:
        raise hosts.too_few_records(f"The cache in {cache.folder}", read.hosts)
    dealt = turns.deal(cache.folder, [shard.bytes for shard in shards], counts, read.host, read.hosts)
    return [(shards[index], turn) for index, turn in dealt.items()]


def _fair_share(cache: CachedSplit, shards: list[Shard], read: Read) -> Share:
    host_shards = dealt_shards(cache, shards, read)
    paths = hosts.paths_and_turns({cache.path(shard.name): turn for shard, turn in host_shards})
    return [shard for shard, _ in host_shards], paths, lambda records, _, turn: hosts.pick(records, turn)


def _share_by_file(cache: CachedSplit, shards: list[Shard], read: Read) -> Share:
    """Whole files where every host gets about as many. One host gets them all."""
    by_file = len(shards) % read.hosts == 0 or len(shards) >= 8 * read.hosts
    host_shards = shards[read.host :: read.hosts] if by_file else shards

    def share(records: Dataset, number: tf.Tensor, _: tf.Tensor) -> Dataset:
        return records if by_file else records.shard(read.hosts, (read.host + number) % read.hosts)

    return host_shards, Dataset.from_tensor_slices([cache.path(shard.name) for shard in host_shards]).enumerate(), share


def _record_bytes(cache: CachedSplit, shard: Shard) -> int:
    """The mean size of a shard's records or, where they weren't counted, that of its first."""
    if shard.examples:
        return shard.bytes // shard.examples
    with storage.open_file(cache.path(shard.name)) as stream:
        return tfrecord.FRAME_BYTES + int.from_bytes(stream.read(8), "little")


def _is_light(shards: list[Shard], record_bytes: list[int]) -> bool:
    # A batch takes its records from several shards, so a small shard counts as if it had a whole batch of its kind.
    peaks = (max(shard.peak_bytes or 0, size * PEAK_RECORDS) for shard, size in zip(shards, record_bytes, strict=True))
    return min(sum(shard.bytes for shard in shards), max(peaks)) <= _LIGHT_BYTES


def _unless_replaced(path: tf.Tensor, cache: CachedSplit) -> tf.Tensor:
    """Shards are opened as training reaches them, by when --overwrite may have put other tokens under their names."""
    if cache.manifest is None:
        return path
    # Made from `path`, so that the file is read for each shard and not folded into a constant.
    stamp = tf.io.read_file(tf.strings.regex_replace(path, "[^/]*$", COMPLETED, replace_global=False))
    with tf.control_dependencies([tf.Assert(tf.equal(stamp, cache.manifest.stamp()), [remember(cache.replaced())])]):
        return tf.identity(path)


def _damaged(cache: CachedSplit, shards: list[Shard]) -> CacheError | None:
    """TensorFlow says at which byte a record is damaged, and not in which file."""
    for path in (cache.path(shard.name) for shard in shards):
        try:
            with storage.open_file(path) as stream:
                for _ in tfrecord.read(stream):
                    pass
        except EOFError as error:
            return cache.error(f"{path} is damaged: {error}")
    return None


def _feature(name: str, column: Column) -> tf.io.FixedLenFeature | tf.io.RaggedFeature:
    stored = {"string": tf.string, "float32": tf.float32}.get(column.dtype, tf.int64)
    if not column.rank:
        return tf.io.FixedLenFeature([], stored)
    keys = [examples.lengths_key(name, axis) for axis in range(column.rank - 1)]
    return tf.io.RaggedFeature(stored, name, list(map(tf.io.RaggedFeature.RowLengths, keys)), tf.int64)
