"""Whether a job's source files still have the bytes that its shards were made of."""

import collections
import dataclasses
import json
from collections.abc import Sequence
from typing import Any

from seqio_vocabs.cache.job.plan import Plan, SplitPlan
from seqio_vocabs.cache.store.staging import Receipt, Staging
from seqio_vocabs.core import storage
from seqio_vocabs.core.errors import DataError
from seqio_vocabs.core.storage import FileInfo


def _checksums_in(receipts: Sequence[Receipt | None], split: SplitPlan) -> dict[str, storage.Checksums]:
    """By its path, the checksums of each file whose blocks the finished shards have all hashed."""
    taken, incomplete = collections.defaultdict(list), set()
    for number, receipt in enumerate(receipts):
        for place, (file, span) in enumerate(split.share_of_blocks(number)):
            if receipt:
                taken[file.path].append((span, receipt.source_checksums[place]))
            else:
                incomplete.add(file.path)
    return {path: checksums for path, checksums in taken.items() if path not in incomplete}


def describe(split: SplitPlan, receipts: Sequence[Receipt], task: str) -> list[dict[str, Any]]:
    """The manifest's record of the files, which must not have changed since the job was planned."""
    known, records = _checksums_in(receipts, split), []
    for then, now in zip(split.files, storage.stat_all([file.path for file in split.files]), strict=True):
        checksums = known.get(then.path, ())
        if now is None or not storage.has_same_bytes(then, now, [*checksums, *storage.remembered(then)]):
            raise DataError(f"{then.path} changed while Task {task} was cached.", "Run this again once it is finished.")
        digests = [digest for _, digest in checksums]
        records.append({"path": now.path, "bytes": now.size, "sha256": digests, "version": list(now.version)})
    return records


def resumed(plan: Plan, staging: Staging) -> Plan:
    """The plan with the keys of an earlier run's splits, whose shards it then keeps, where the files are the same."""
    splits = dict(plan.splits)
    for name, split in plan.splits.items():
        if split.files:
            record = {"shards": split.shards, "hashed": [file.path for file in split.hashed]}
            key = _earlier_key(name, split, record, staging) or split.key
            splits[name] = dataclasses.replace(split, key=key)
            data = json.dumps(record | {"key": key, "files": split.files}).encode()
            storage.write_bytes(staging.path("sources", name), data)
    return dataclasses.replace(plan, splits=splits)


def _earlier_key(name: str, split: SplitPlan, wanted: dict[str, Any], staging: Staging) -> str | None:
    try:
        record = json.loads(storage.read_bytes(staging.path("sources", name)))
    except (FileNotFoundError, ValueError):
        return None
    files = [FileInfo(path, size, tuple(version)) for path, size, version in record["files"]]
    if any(record[key] != value for key, value in wanted.items()):
        return None
    if [(file.path, file.size) for file in files] != [(file.path, file.size) for file in split.files]:
        return None
    if files == split.files:
        return record["key"]
    known = _checksums_in(staging.read_receipts(name, split.shards, record["key"]), split)
    pairs = zip(files, split.files, strict=True)
    return record["key"] if all(storage.has_same_bytes(x, now, known.get(x.path, ())) for x, now in pairs) else None
