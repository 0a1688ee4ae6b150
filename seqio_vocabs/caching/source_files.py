"""Whether a cache's source files still have the bytes that its shards were made of.

A file's version also changes when it is touched, copied, uploaded again or mounted again. Checksums then decide.
"""

import dataclasses
import itertools
import json
from collections.abc import Mapping, Sequence
from typing import Any

from seqio_vocabs.caching.plan import Plan, SplitPlan
from seqio_vocabs.core import storage
from seqio_vocabs.core.errors import DataError
from seqio_vocabs.core.storage import FileInfo
from seqio_vocabs.sources.versions import is_as_remembered
from seqio_vocabs.store import cache, checksums
from seqio_vocabs.store.staging import Receipt, Staging

# By a file's path, the checksum of each of its blocks; None for one that no finished shard has taken.
_Checksums = Mapping[str, Sequence[str | None]]


def changed_during_job(path: str, task: str) -> DataError:
    return DataError(f"{path} changed while Task {task} was cached.", "Run this again once it is finished.")


def altered(versions: Sequence[tuple[FileInfo, FileInfo]], known: _Checksums, thorough: bool = False) -> list[str]:
    """The paths of the files, each as it was and as it is, that aren't shown to have the same bytes.

    Unless `thorough`, a file is read only if its file system can't tell.
    """
    found, to_read = [], []
    for then, now in versions:
        checksums_then = known.get(then.path, ())
        if then.size == now.size and checksums_then and None not in checksums_then:
            if thorough or not storage.has_same_bytes(then, now):
                to_read.append((now, checksums_then))
        elif (then.size or now.size) and not storage.has_same_bytes(then, now):
            found.append(now.path)
    present = iter(checksums.of_blocks(checksums.blocks(file for file, _ in to_read), checksums.count_cores()))
    return found + [
        file.path for file, expected in to_read if list(itertools.islice(present, len(expected))) != list(expected)
    ]


def _checksums_in(receipts: Sequence[Receipt | None], split: SplitPlan) -> _Checksums:
    blocks, taken = checksums.blocks(split.hashed), dict[tuple[str, int], str]()
    for number, receipt in enumerate(receipts):
        if receipt:
            taken.update(zip(checksums.share(blocks, number, split.shards), receipt.source_checksums, strict=True))
    return {
        file.path: [taken.get((file.path, start)) for start in checksums.block_starts(file.size)]
        for file in split.hashed
    }


def describe(split: SplitPlan, receipts: Sequence[Receipt], task: str) -> list[dict[str, Any]]:
    """The manifest's record of the files, which must not have changed since the job was planned."""
    known, versions = _checksums_in(receipts, split), []
    for then, now in zip(split.files, storage.stat_all([file.path for file in split.files]), strict=True):
        if now is None or (now != then and is_as_remembered(then) is False):
            raise changed_during_job(then.path, task)
        versions.append((then, now))
    for path in altered(versions, known):
        raise changed_during_job(path, task)
    return [
        {"path": now.path, "bytes": now.size, "sha256": known.get(now.path, []), "version": list(now.version)}
        for _, now in versions
    ]


def resumed(plan: Plan, staging: Staging) -> Plan:
    """The plan with the keys of an earlier run's splits, whose shards it then keeps, where the files are the same."""
    splits = dict(plan.splits)
    for name, split in plan.splits.items():
        if split.files:
            path = staging.path("sources", name)
            key = _earlier_key(path, name, split, staging) or split.key
            splits[name] = dataclasses.replace(split, key=key)
            record = {"key": key, "shards": split.shards, "files": split.files, "hashed": _paths(split.hashed)}
            storage.write_bytes(path, json.dumps(record).encode())
    return dataclasses.replace(plan, splits=splits)


def _paths(files: Sequence[FileInfo]) -> list[str]:
    return [file.path for file in files]


def _earlier_key(path: str, name: str, split: SplitPlan, staging: Staging) -> str | None:
    try:
        record = json.loads(storage.read_bytes(path))
    except (FileNotFoundError, ValueError):
        return None
    files = [FileInfo(path, size, tuple(version)) for path, size, version in record["files"]]
    if (record["shards"], record["hashed"]) != (split.shards, _paths(split.hashed)):
        return None
    if [file[:2] for file in files] != [file[:2] for file in split.files]:
        return None
    if files != split.files:
        names = [cache.shard_name(name, number, split.shards) for number in range(split.shards)]
        receipts = storage.side_by_side(lambda name: staging.read_receipt(name, record["key"]), names, staging.folder)
        if altered(list(zip(files, split.files, strict=True)), _checksums_in(receipts, split)):
            return None
    return record["key"]
