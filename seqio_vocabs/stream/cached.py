"""Reads SeqIO's cache format in batches."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from seqio_vocabs.core import storage, tfrecord
from seqio_vocabs.core.errors import CacheError, remember
from seqio_vocabs.core.once import once
from seqio_vocabs.core.ragged import Column
from seqio_vocabs.sources import turns
from seqio_vocabs.store import examples
from seqio_vocabs.store.cache import CachedSplit
from seqio_vocabs.store.documents import open_documents
from seqio_vocabs.store.manifest import COMPLETED, PEAK_RECORDS, Shard
from seqio_vocabs.store.pieces import IndexedPieces, ShardPieces
from seqio_vocabs.stream import hosts
from seqio_vocabs.stream.batches import Batch, Dataset, map_in_parallel, no_autograph
from seqio_vocabs.stream.blocks import batches_of_pieces
from seqio_vocabs.stream.bounding import RECORDS_PER_STEP, bounded_batches
from seqio_vocabs.stream.epochs import shuffle_each_epoch
from seqio_vocabs.stream.reading import Read
from seqio_vocabs.stream.saved_iterators import Mark, mark

_OPEN_FILES = 16
# Batches go by their number of examples while they stay under the first size. Otherwise they end at the second.
_LIGHT_BYTES = 8 << 20
_BATCH_BYTES = 1 << 20


def cached_batches(cache: CachedSplit, read: Read) -> Dataset:
    """Unshuffled, the examples of our own cache come in the order of the source."""
    own_mark = Mark(f"The cache in {cache.folder}", once(lambda: cache_settings(cache)), is_as_released=False)
    if not storage.is_read_by_tensorflow(cache.path(COMPLETED)):
        pieces = cache_pieces(cache, read)
        return mark(batches_of_pieces(pieces, pieces.columns, read.shuffle, read.seed, is_remote=True), own_mark)
    columns, shards = cache.columns(), cache.shards()
    is_dealt = read.hosts > 1 and read.stream_version > 1
    own, paths, share = (_fair_share if is_dealt else _released_share)(cache, shards, read)
    cache.check_sizes(own)

    def records_of(*place: tf.Tensor) -> Dataset:
        path = next(part for part in place if part.dtype == tf.string)
        return share(tf.data.TFRecordDataset(_unless_replaced(path, cache)), *place)

    if read.shuffle:
        shuffled = shuffle_each_epoch(paths, max(len(own), 1), read.seed)
        records = shuffled.interleave(no_autograph(records_of), _OPEN_FILES, block_length=16)
    else:
        records = paths.flat_map(no_autograph(records_of))
    features = {name: _feature(name, column) for name, column in columns.items()}

    def parse(serialized: tf.Tensor) -> Batch:
        parsed = tf.io.parse_example(serialized, features)
        return {name: tf.cast(value, columns[name].dtype) for name, value in parsed.items()}

    sizes = [_record_bytes(cache, shard) for shard in shards]
    is_light = read.stream_version == 1 or _is_light(shards, sizes)
    step = min(max(_BATCH_BYTES // 4 // max(sizes), 1), RECORDS_PER_STEP)
    batches = records.batch(PEAK_RECORDS) if is_light else bounded_batches(records, PEAK_RECORDS, _BATCH_BYTES, step)
    own_mark.is_as_released = is_light and not is_dealt
    own_mark.explain_loss = lambda: _damaged(cache, own)
    return mark(map_in_parallel(batches, parse), own_mark)


def cache_settings(cache: CachedSplit) -> dict[str, Any]:
    stamp = cache.manifest.stamp().decode()[:16] if cache.manifest else [shard.bytes for shard in cache.shards()]
    return {"part": "cache", "its digest": stamp}


def cache_pieces(cache: CachedSplit, read: Read) -> ShardPieces | IndexedPieces:
    """A host's share, for Python to read."""
    shards = cache.shards()
    own = dealt_shards(cache, shards, read)
    if documents := open_documents(cache):
        return IndexedPieces(documents, shards, read.host, read.hosts)
    cache.check_sizes([shard for shard, _ in own])
    return ShardPieces(cache, own)


Share = tuple[list[Shard], Dataset, Callable[..., Dataset]]


def dealt_shards(cache: CachedSplit, shards: list[Shard], read: Read) -> list[tuple[Shard, turns.Turn]]:
    counts = [shard.examples or None for shard in shards]
    if read.is_endless and None not in counts and sum(filter(None, counts)) < read.hosts:
        raise hosts.too_few_records(f"The cache in {cache.folder}", read.hosts)
    dealt = turns.deal(cache.folder, [shard.bytes for shard in shards], counts, read.host, read.hosts)
    return [(shards[index], turn) for index, turn in dealt.items()]


def _fair_share(cache: CachedSplit, shards: list[Shard], read: Read) -> Share:
    own = dealt_shards(cache, shards, read)
    paths = hosts.paths_and_turns({cache.path(shard.name): turn for shard, turn in own})
    return [shard for shard, _ in own], paths, lambda records, _, turn: hosts.pick(records, turn)


def _released_share(cache: CachedSplit, shards: list[Shard], read: Read) -> Share:
    """Whole files where every host gets about as many. One host gets them all."""
    by_file = len(shards) % read.hosts == 0 or len(shards) >= 8 * read.hosts
    own = shards[read.host :: read.hosts] if by_file else shards

    def share(records: Dataset, number: tf.Tensor, _: tf.Tensor) -> Dataset:
        return records if by_file else records.shard(read.hosts, (read.host + number) % read.hosts)

    return own, Dataset.from_tensor_slices([cache.path(shard.name) for shard in own]).enumerate(), share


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
