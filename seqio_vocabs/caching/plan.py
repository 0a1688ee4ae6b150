"""What a job has to write for one cache, decided before any worker starts."""

import dataclasses
import hashlib
import json
import os
import uuid

import seqio
import tensorflow as tf

from seqio_vocabs import storage
from seqio_vocabs.caching.checksums import SourceFile, stat
from seqio_vocabs.data.foreign_sources import describe
from seqio_vocabs.data.manifest import FORMAT_VERSION
from seqio_vocabs.data.sources import FileSource
from seqio_vocabs.data.task import Recipe
from seqio_vocabs.errors import DataError

# SeqIO's default, which suits many cores and many hosts. Small data gets fewer, of at least this size.
_USUAL_SHARDS = 64
_SMALLEST_SHARD_BYTES = 256 << 10


@dataclasses.dataclass(frozen=True)
class SplitPlan:
    files: list[SourceFile]
    # What the source calls its parts: `Part`s of a FileSource, and `list_shards` of any other.
    parts: list
    shards: int
    # Equal in two plans only if their shards get the same records. Mending one split then keeps the others' shards.
    key: str


@dataclasses.dataclass(frozen=True)
class Plan:
    recipe: Recipe
    splits: dict[str, SplitPlan]
    tfds_data_dir: str | None

    def key(self) -> str:
        """Equal for two plans only if they make the same tokens of the same records."""
        recipe = self.recipe
        settings = recipe.token_settings(), recipe.objective._fields(), recipe.allow_id_zero
        return _digest(FORMAT_VERSION, recipe.vocabulary.fingerprint, settings)


def _digest(*facts: object) -> str:
    return hashlib.sha256(json.dumps(facts, sort_keys=True).encode()).hexdigest()[:32]


def make_plan(recipe: Recipe, min_shards: int | None, max_shards: int | None, tfds_data_dir: str | None) -> Plan:
    splits = {}
    for split in recipe.source.splits:
        if os.sep in split:
            raise DataError(f"Task {recipe.name}: the split {split!r} can't be part of a file's name. Rename it.")
        parts = list_parts(recipe.source, split)
        if not parts:
            raise DataError(f"Task {recipe.name}: the source has nothing for the split {split!r}. Check its files.")
        shards = _count_shards(recipe.source, parts, min_shards)
        shards = min(shards, max_shards or shards)
        files = files_of(recipe.source, parts)
        parsing = None if isinstance(recipe.source, FileSource) else describe(recipe.source)
        # Without files, nothing would show that the data has changed.
        key = _digest(files, shards, parsing) if files else uuid.uuid4().hex
        splits[str(split)] = SplitPlan(files, parts, shards, key)
    if not splits:
        raise DataError(f"Task {recipe.name} has no split. Give its source one.")
    return Plan(recipe, splits, tfds_data_dir)


def list_parts(source: seqio.DataSource, split: str) -> list:
    return source.files(split) if isinstance(source, FileSource) else list(source.list_shards(split))


def files_of(source: seqio.DataSource, parts: list) -> list[SourceFile]:
    """The files behind a source's parts, where there are any."""
    if isinstance(source, FileSource):
        return [stat(part.path) for part in parts]
    are_files = isinstance(source, seqio.FileDataSource) or (
        isinstance(source, seqio.TfdsDataSource) and all(map(tf.io.gfile.exists, parts))
    )
    return [stat(storage.absolute(path)) for path in parts] if are_files else []


def _count_shards(source: seqio.DataSource, parts: list, at_least: int | None) -> int:
    if not isinstance(source, FileSource):
        return max(len(parts), at_least or 1) if source.supports_arbitrary_sharding else len(parts)
    if at_least is None:
        by_size = sum(part.size for part in parts) // _SMALLEST_SHARD_BYTES
        return source.count_shards(parts, max(min(by_size, _USUAL_SHARDS), 1))
    return max(source.count_shards(parts, max(at_least, 1)), at_least)
