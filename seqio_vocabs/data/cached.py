"""Reads SeqIO's cache format in batches."""

import json
import os

import seqio
import tensorflow as tf

from seqio_vocabs import storage
from seqio_vocabs.data.batches import EXAMPLES_PER_BATCH, Batch, Dataset, map_in_parallel, plain
from seqio_vocabs.data.manifest import COMPLETED, Manifest, Shard
from seqio_vocabs.errors import CacheError

_OPEN_FILES = 16


def folder_of(root: str, name: str) -> str:
    return os.path.join(root, seqio.get_task_dir_from_name(name))


def is_complete(folder: str) -> bool:
    return tf.io.gfile.exists(os.path.join(folder, COMPLETED))


def shard_name(split: str, index: int, count: int) -> str:
    return f"{seqio.get_cached_tfrecord_prefix('', split)}-{index:05d}-of-{count:05d}"


def size_problem(folder: str, shard: Shard) -> str | None:
    path = os.path.join(folder, shard.name)
    if not tf.io.gfile.exists(path):
        return f"{path} is missing"
    size = tf.io.gfile.stat(path).length
    if size != shard.bytes:
        return f"{path} is {'short' if size < shard.bytes else 'altered'}: {size:,} bytes, not {shard.bytes:,}"
    return None


def stamp_problem(folder: str, manifest: Manifest) -> str | None:
    path = os.path.join(folder, COMPLETED)
    return None if storage.read_bytes(path) == manifest.stamp() else f"{path} doesn't belong to the manifest beside it"


def read_batches(
    folder: str,
    split: str,
    manifest: Manifest | None,
    shard_info: seqio.ShardInfo,
    shuffle: bool,
    seed: int | None,
    mend: str,
) -> Dataset:
    """Unshuffled, the examples of our own cache come in the order of the source."""
    try:
        info = json.loads(storage.read_bytes(seqio.get_cached_info_path(folder, split)))
        names = [shard_name(split, index, info["num_shards"]) for index in range(info["num_shards"])]
        features = {name: _feature(name, **description) for name, description in info["features"].items()}
    except (tf.errors.NotFoundError, ValueError, KeyError, TypeError):
        raise CacheError(f"The cache in {folder} has no usable split {split!r}. Build it again: {mend}") from None
    shards = manifest.splits[split].shards if manifest else []
    # A host that got only empty shards would wait for data forever.
    names = [shard.name for shard in shards if shard.examples] if manifest else _filled(folder, names, mend)
    # Whole files only where every host gets about as many.
    by_file = len(names) % shard_info.num_shards == 0 or len(names) >= 8 * shard_info.num_shards
    if by_file:
        names = names[shard_info.index :: shard_info.num_shards]
    if manifest and (problem := stamp_problem(folder, manifest)):
        raise CacheError(f"{problem}. Build the cache again: {mend}")
    own = set(names)
    for shard in shards:
        if shard.name in own and (problem := size_problem(folder, shard)):
            raise CacheError(f"{problem}. Build the cache again: {mend}")

    def read(number: tf.Tensor, path: tf.Tensor) -> Dataset:
        records = tf.data.TFRecordDataset(_unless_replaced(path, folder, manifest) if manifest else path)
        # Each file starts at another host, so that small files spread too.
        return (
            records
            if by_file
            else records.shard(shard_info.num_shards, (shard_info.index + number) % shard_info.num_shards)
        )

    paths = Dataset.from_tensor_slices([os.path.join(folder, name) for name in names]).enumerate()
    if shuffle:
        records = paths.shuffle(len(names), seed).interleave(plain(read), _OPEN_FILES, block_length=16)
    else:
        records = paths.flat_map(plain(read))

    def parse(serialized: tf.Tensor) -> Batch:
        parsed = tf.io.parse_example(serialized, features)
        return {name: tf.cast(value, info["features"][name]["dtype"]) for name, value in parsed.items()}

    return map_in_parallel(records.batch(2 * EXAMPLES_PER_BATCH), parse)


def _filled(folder: str, names: list[str], mend: str) -> list[str]:
    try:
        filled = [name for name in names if tf.io.gfile.stat(os.path.join(folder, name)).length]
    except tf.errors.NotFoundError as error:
        raise CacheError(f"A shard is missing ({error.message}). Build the cache again: {mend}") from None
    if not filled:
        raise CacheError(f"The shards in {folder} are empty. Build the cache again: {mend}")
    return filled


def _unless_replaced(path: tf.Tensor, folder: str, manifest: Manifest) -> tf.Tensor:
    """Shards are opened as training reaches them, by when --overwrite may have put other tokens under their names."""
    # Made from `path`, so that the file is read for each shard and not folded into a constant.
    stamp = tf.io.read_file(tf.strings.regex_replace(path, "[^/]*$", COMPLETED, replace_global=False))
    message = f"The cache in {folder} was replaced while this run read it. Start the run again."
    with tf.control_dependencies([tf.Assert(tf.equal(stamp, manifest.stamp()), [message])]):
        return tf.identity(path)


def _feature(name: str, shape: list[int | None], dtype: str) -> tf.io.FixedLenFeature | tf.io.RaggedFeature:
    stored = tf.string if dtype == "string" else tf.int64
    if not shape:
        return tf.io.FixedLenFeature([], stored)
    keys = [seqio.utils.tfexample_ragged_length_key(name, axis) for axis in range(len(shape) - 1)]
    return tf.io.RaggedFeature(stored, name, list(map(tf.io.RaggedFeature.RowLengths, keys)), tf.int64)
