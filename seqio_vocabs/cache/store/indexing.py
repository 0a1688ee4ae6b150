"""Gives an index to a cache that has none, from its shards alone."""

import hashlib
import json
import os
from concurrent.futures import ThreadPoolExecutor

from seqio_vocabs.cache.store import cache, index
from seqio_vocabs.cache.store.cache import CachedSplit
from seqio_vocabs.cache.store.index import Index, IndexedShard, SplitIndex
from seqio_vocabs.cache.store.parsing import DamagedRecordError
from seqio_vocabs.core import storage
from seqio_vocabs.core.errors import CacheError


def add_index(folder: str, command: str) -> None:
    """The cache's files are only added to, and index.json comes last. `command` builds the cache again."""
    names = (name for name in storage.list_names(folder) if name.startswith("info.") and name.endswith(".json"))
    # SeqIO's own job writes an empty info file for a split without examples.
    splits = [name[5:-5] for name in names if json.loads(storage.read_bytes(os.path.join(folder, name)))]
    indexed = {split: write_index_files(CachedSplit(folder, split, None, command), folder) for split in splits}
    Index(cache.read_stamp(folder), indexed).write(folder)


def write_index_files(split: CachedSplit, folder: str) -> SplitIndex:
    """Writes an index file into `folder` for each of the split's shards."""
    features = split.features()

    def write(name: str) -> IndexedShard:
        try:
            data, count = index.of_shard(split.path(name), features)
        except (DamagedRecordError, FileNotFoundError):
            raise split.error(f"{split.path(name)} is missing or damaged") from None
        storage.write_bytes(os.path.join(folder, index.name_for(name)), data)
        return IndexedShard(name, count, storage.stat(split.path(name)).size, hashlib.sha256(data).hexdigest())

    with ThreadPoolExecutor(storage.count_cores()) as pool:
        return SplitIndex(index.column_names(features), list(pool.map(write, split.shard_names())))


def index_problems(folder: str) -> list[str] | None:
    """None if the cache has no index."""
    try:
        found = Index.read(folder)
    except CacheError as error:
        return [error.cause.rstrip(".")]
    if found is None:
        return None
    if found.stamp != cache.read_stamp(folder):
        return [f"{os.path.join(folder, index.FILE_NAME)} belongs to another cache"]
    files = [(os.path.join(folder, name), checksum) for name, checksum in found.checksums().items()]
    return list(filter(None, storage.side_by_side(lambda file: cache.content_problem(*file), files, folder)))
