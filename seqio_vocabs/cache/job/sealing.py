"""Makes a complete cache of the shards that the workers have written."""

import hashlib
import json
import os
from collections.abc import Iterator

from seqio_vocabs.cache.job import columns, source_files
from seqio_vocabs.cache.job.cacheable import FromRecipe, add_counts
from seqio_vocabs.cache.job.plan import Plan, SplitPlan
from seqio_vocabs.cache.store import cache
from seqio_vocabs.cache.store.index import Index, IndexedShard, SplitIndex, column_names
from seqio_vocabs.cache.store.manifest import COMPLETED, Manifest, Split
from seqio_vocabs.cache.store.staging import Receipt, Staging, file_names
from seqio_vocabs.core import storage
from seqio_vocabs.core.errors import CacheError, DataError
from seqio_vocabs.core.identity.comparing import as_json
from seqio_vocabs.core.storage import flush_to_disk

# The release of SeqIO whose format the shards have.
_SEQIO_VERSION = "0.0.20"
_READ_AT_ONCE = 64


def seal(plan: Plan, staging: Staging, flags: list[str]) -> Manifest:
    """Writes SeqIO's summaries, the manifest and, last, COMPLETED."""
    contents, folder = plan.task.contents(), staging.path("cache")
    sealed = {name: _seal_split(plan, staging, name) for name in plan.splits}
    splits = {name: split for name, (split, _, _) in sealed.items()}
    manifest = Manifest(
        task=plan.task.cache_name,
        fingerprint=contents.fingerprint,
        vocabulary=contents.vocabulary,
        settings=as_json(contents.settings),
        flags=flags,
        splits=splits,
        source_code=as_json(contents.source_code),
        **plan.task.for_readers(folder),
    )
    manifest.write(folder)
    Index(manifest.stamp().decode(), {name: split_index for name, (_, split_index, _) in sealed.items()}).write(folder)
    values = {name: _values_of(plan, staging, manifest, name, receipts) for name, (_, _, receipts) in sealed.items()}
    columns.write(folder, manifest, plan.task.stored_fields, values)
    staging.keep_only(file_names(manifest))
    for name in file_names(manifest) - {COMPLETED}:
        flush_to_disk(os.path.join(folder, name))
    storage.write_bytes(os.path.join(folder, COMPLETED), manifest.stamp())
    flush_to_disk(os.path.join(folder, COMPLETED))
    flush_to_disk(folder)
    return manifest


def _values_of(
    plan: Plan, staging: Staging, manifest: Manifest, split: str, receipts: list[Receipt]
) -> Iterator[columns.ShardValues]:
    if not plan.task.notes_records:
        staged = cache.CachedSplit(staging.path("cache"), split, manifest, "")
        yield from columns.from_shards(staged, manifest, plan.task.stored_fields)
        return
    for some in (receipts[first : first + _READ_AT_ONCE] for first in range(0, len(receipts), _READ_AT_ONCE)):
        paths = [staging.path("columns", receipt.shard.name) for receipt in some]
        for receipt, lines in zip(some, storage.side_by_side(storage.read_bytes, paths, staging.folder), strict=True):
            yield columns.ShardValues(lines, receipt.types, receipt.numbered)


def _seal_split(plan: Plan, staging: Staging, name: str) -> tuple[Split, SplitIndex, list[Receipt]]:
    split, task = plan.splits[name], plan.task.name
    receipts = _receipts(staging, name, split)
    files = source_files.describe(split, receipts, task)
    stats: dict[str, int] = {}
    totals: dict[str, int] = {}
    for receipt in receipts:
        add_counts(stats, receipt.stats)
        add_counts(totals, receipt.totals)
    has_text = isinstance(plan.task, FromRecipe) and not plan.task.source.selection.id_field
    if not totals["documents"] or (has_text and not totals["text_bytes"]):
        why = "no document has any text" if totals["documents"] else "it has no documents"
        why += f", and {totals['skipped_records']:,} bad records were skipped" if totals["skipped_records"] else ""
        why += f", and {totals.get('dropped_records'):} records were dropped" if "dropped_records" in totals else ""
        raise DataError(
            f"Task {task}, split {name!r} is empty: {why}.",
            "Check its source, or leave the split out. If holdout made it, raise that.",
        )
    features = next(receipt.features for receipt in receipts if receipt.features)
    info = {"num_shards": split.shards, "features": features, "seqio_version": _SEQIO_VERSION}
    summaries = {}
    for file_name, content in (
        (cache.info_name(name), info),
        (cache.stats_name(name), stats),
    ):
        data = json.dumps(content, sort_keys=True, indent=2).encode()
        storage.write_bytes(staging.path("cache", file_name), data)
        summaries[file_name] = hashlib.sha256(data).hexdigest()
    shards = [receipt.shard for receipt in receipts]
    indexed = [IndexedShard(r.shard.name, r.shard.examples, r.shard.bytes, r.index_sha256) for r in receipts]
    split_record = Split(plan.task.source.names(name), files, shards, summaries, totals, split.first_records)
    for kind, (origin, words) in (item for receipt in receipts for item in receipt.remarks.items()):
        if kind not in split_record.remarks:
            split_record.remarks[kind] = plan.task.source.with_place(os.fsencode(origin), words)
    return split_record, SplitIndex(column_names(features), indexed), receipts


def _receipts(staging: Staging, name: str, split: SplitPlan) -> list[Receipt]:
    names = [cache.shard_name(name, number, split.shards) for number in range(split.shards)]
    receipts = list(filter(None, staging.read_receipts(name, split.shards, split.key)))
    problems = cache.size_problems(staging.path("cache"), [receipt.shard for receipt in receipts])
    written = {receipt.shard.name for receipt, problem in zip(receipts, problems, strict=True) if not problem}
    if lacking := [shard for shard in names if shard not in written]:
        raise CacheError(
            f"The job ended without writing {staging.path('cache', lacking[0])}.",
            "See the runner's logs, check that the workers reach --output_cache_dir by the same path, and run this "
            "again: finished shards are kept.",
        )
    return receipts
