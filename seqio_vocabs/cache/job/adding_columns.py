"""Gives an existing cache more columns. It reads the source again, and rewrites no shard."""

from collections.abc import Iterator, Sequence

from seqio_vocabs.cache.job import columns
from seqio_vocabs.cache.job.cacheable import Cacheable, FromRecipe
from seqio_vocabs.cache.job.columns import ShardValues
from seqio_vocabs.cache.job.request import Request
from seqio_vocabs.cache.job.rerunning import is_unrepeatable
from seqio_vocabs.cache.store.cache import CachedSplit
from seqio_vocabs.cache.store.columns import BUILT_IN, Columns
from seqio_vocabs.cache.store.manifest import Manifest, Shard
from seqio_vocabs.core.errors import CacheError
from seqio_vocabs.migrations.caches import can_be_rerun
from seqio_vocabs.sources.source import Tally


def add_columns(folder: str, manifest: Manifest, task: Cacheable, request: Request) -> bool:
    """For a cache that fits its Task and its source. Returns whether anything had to be done."""
    present = Columns.read(folder)
    if not request.columns or (
        present and present.types.keys() >= set(request.columns) and not present.problems(folder)
    ):
        return False
    names = columns.check_names([*(present.types if present else BUILT_IN), *request.columns])
    rebuild = f"Build it again, with all its columns: {request.command(task.name, overwrite=True)}"
    task = task.storing(names)
    if not (isinstance(task, FromRecipe) and task.notes_records):
        caches = {split: CachedSplit(folder, split, manifest, "") for split in manifest.splits}
        columns.write(folder, manifest, names, {n: columns.from_shards(x, manifest, names) for n, x in caches.items()})
        return True
    if not can_be_rerun(manifest) and any(len(split.shards) > 1 for split in manifest.splits.values()):
        raise CacheError(f"The cache in {folder} doesn't show which records each shard was made of.", rebuild)
    if is_unrepeatable(task):
        raise CacheError(
            f"Task {task.name} has a step that is random or keeps state, so it can't be run again.", rebuild
        )
    if lost := manifest.splits.keys() - set(task.source.splits):
        raise CacheError(
            f"The cache in {folder} has the split {min(lost)!r}, which the Task lacks.", "Name all its splits."
        )
    columns.write(folder, manifest, names, {name: _of_split(task, name, manifest, rebuild) for name in manifest.splits})
    return True


def _of_split(task: FromRecipe, name: str, manifest: Manifest, rebuild: str) -> Iterator[ShardValues]:
    """Tokenizes as few records as it takes to know which of them became which document."""
    split, parts = manifest.splits[name], task.source.list_parts(name)
    # An objective of plain text drops only blank records. Another may also make several documents of one.
    is_one_each = task.encodes_plain_text or not (
        split.totals.get("dropped_records") or split.totals["skipped_records"]
    )
    ways = [*(["none"] if is_one_each else []), *(["blank"] if task.encodes_plain_text else []), "all"]
    for number, shard in enumerate(split.shards):
        attempts = (_of_shard(task, name, parts, number, split.shards, way) for way in ways)
        if (values := next(filter(None, attempts), None)) is None:
            raise CacheError(f"The source no longer gives the {shard.examples:,} documents of {shard.name}.", rebuild)
        yield values


def _of_shard(
    task: FromRecipe, split: str, parts: Sequence[object], number: int, shards: Sequence[Shard], tokenized: str
) -> ShardValues | None:
    """None if that doesn't come to the shard's number of documents."""
    lines, types, count, tally = [], dict[str, set[str]](), 0, Tally(logged_skips=0)
    for chunk in task.read_chunks(split, parts, number, len(shards), tally):
        for block in task.source.blocks_of(chunk, tally):
            lines.append(columns.line_of(values := task.stored_values(block, tokenized, tally), types))
            count += len(values["file"])
    found = ShardValues(b"".join(lines), {name: sorted(kinds) for name, kinds in types.items()}, tally.numbered_by_file)
    return found if count == shards[number].examples else None
