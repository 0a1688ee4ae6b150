"""Makes a complete cache of the shards that the workers have written."""

import hashlib
import itertools
import json
import os

import seqio

from seqio_vocabs import storage
from seqio_vocabs.caching import checksums
from seqio_vocabs.caching.plan import Plan
from seqio_vocabs.caching.staging import Receipt, Staging, flush_to_disk
from seqio_vocabs.caching.worker import add_counts
from seqio_vocabs.data import cached
from seqio_vocabs.data.manifest import COMPLETED, Manifest, Split
from seqio_vocabs.errors import CacheError, DataError


def seal(plan: Plan, staging: Staging, flags: list[str]) -> Manifest:
    """Writes SeqIO's summaries, the manifest and, last, COMPLETED."""
    recipe, folder = plan.recipe, staging.path("cache")
    splits = {name: _seal_split(plan, staging, name) for name in plan.splits}
    vocabulary = recipe.vocabulary
    manifest = Manifest(
        recipe.cache_name, vocabulary.fingerprint, str(vocabulary), recipe.token_settings(), flags, splits
    )
    manifest.write(folder)
    staging.keep_only(manifest.file_names())
    for name in manifest.file_names() - {COMPLETED}:
        flush_to_disk(os.path.join(folder, name))
    storage.write_bytes(os.path.join(folder, COMPLETED), manifest.stamp())
    flush_to_disk(os.path.join(folder, COMPLETED))
    flush_to_disk(folder)
    return manifest


def _seal_split(plan: Plan, staging: Staging, name: str) -> Split:
    split, task = plan.splits[name], plan.recipe.name
    for file in split.files:
        if checksums.stat(file.path) != file:
            raise DataError(f"{file.path} changed while Task {task} was cached. Run this again once it is finished.")
    receipts = [
        _receipt(staging, cached.shard_name(name, index, split.shards), split.key) for index in range(split.shards)
    ]
    stats: dict[str, int] = {}
    totals: dict[str, int] = {}
    for receipt in receipts:
        add_counts(stats, receipt.stats)
        add_counts(totals, receipt.totals)
    if not totals["text_bytes"]:
        why = "no document has any text" if totals["documents"] else "it has no documents"
        why += f", and {totals['skipped_records']:,} bad records were skipped" * bool(totals["skipped_records"])
        raise DataError(f"Task {task}, split {name!r} is empty: {why}. Check its source, or leave the split out.")
    features = next(receipt.features for receipt in receipts if receipt.features)
    info = {"num_shards": split.shards, "features": features, "seqio_version": seqio.__version__}
    summaries = {}
    for file_name, content in (
        (seqio.get_cached_info_path("", name), info),
        (seqio.get_cached_stats_path("", name), stats),
    ):
        data = json.dumps(content, sort_keys=True, indent=2).encode()
        storage.write_bytes(staging.path("cache", file_name), data)
        summaries[file_name] = hashlib.sha256(data).hexdigest()
    found = itertools.chain.from_iterable(receipt.source_checksums for receipt in receipts)
    files = [
        {"path": path, "bytes": size, "sha256": [next(found) for _ in checksums.block_starts(size)]}
        for path, size, _ in split.files
    ]
    return Split(plan.recipe.source_names(name), files, [receipt.shard for receipt in receipts], summaries, totals)


def _receipt(staging: Staging, name: str, split_key: str) -> Receipt:
    receipt = staging.read_receipt(name, split_key)
    if receipt is None or cached.size_problem(staging.path("cache"), receipt.shard):
        raise CacheError(
            f"The job ended without writing {staging.path('cache', name)}. See the runner's logs, check that the "
            "workers reach --output_cache_dir by the same path, and run this again: finished shards are kept."
        )
    return receipt
