"""What a job has to write for one cache, decided before any worker starts."""

import dataclasses
import hashlib
import json
import os
import uuid
from collections.abc import Sequence
from typing import Any

from seqio_vocabs.caching.cacheable import Cacheable
from seqio_vocabs.core import storage
from seqio_vocabs.core.errors import DataError
from seqio_vocabs.core.storage import FileInfo
from seqio_vocabs.sources.versions import remember_if_small
from seqio_vocabs.store import checksums
from seqio_vocabs.store.manifest import FORMAT_VERSION

# Which checksums of the source a receipt holds. Shards with other receipts are written again.
_RECEIPTS_VERSION = 2


@dataclasses.dataclass(frozen=True)
class SplitPlan:
    files: list[FileInfo]
    parts: list[Any]
    shards: int
    # Equal in two plans only if their shards get the same records. Fixing one split then keeps the others' shards.
    key: str
    first_records: str | None
    # The files whose checksums the workers take, since their store keeps none.
    hashed: list[FileInfo]

    def share_of_blocks(self, shard: int) -> Sequence[tuple[str, int]]:
        return checksums.share(checksums.blocks(self.hashed), shard, self.shards)


@dataclasses.dataclass(frozen=True)
class Plan:
    task: Cacheable
    splits: dict[str, SplitPlan]
    tfds_data_dir: str | None

    def key(self) -> str:
        """Equal for two plans only if they make the same tokens of the same records."""
        contents = self.task.contents()
        return _digest(FORMAT_VERSION, contents.fingerprint, contents.settings, contents.source_code, self.task.key())


def _digest(*values: object) -> str:
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()[:32]


def make_plan(task: Cacheable, min_shards: int | None, max_shards: int | None, tfds_data_dir: str | None) -> Plan:
    task.contents()  # Before the user's code runs, and changes any state of its own.
    source, splits = task.source, {}
    for split in source.splits:
        if os.sep in split:
            raise DataError(f"Task {task.name}: the split {split!r} can't be part of a file's name.", "Rename it.")
        parts = source.list_parts(split)
        if not parts:
            raise DataError(f"Task {task.name}: the source has nothing for the split {split!r}.", "Check its files.")
        shards = source.count_shards(parts, min_shards)
        shards = min(shards, max_shards or shards)
        files = source.files_of(parts)
        # Without files, nothing would show that later records have changed.
        key = _digest(_RECEIPTS_VERSION, files, shards) if files else uuid.uuid4().hex
        remember_if_small(files)
        in_store = storage.side_by_side(storage.has_checksum, files, files[0].path) if files else []
        hashed = [file for file, has_checksum in zip(files, in_store, strict=True) if not has_checksum]
        splits[str(split)] = SplitPlan(files, parts, shards, key, source.first_records_digest(split), hashed)
    if not splits:
        raise DataError(f"Task {task.name} has no split.", "Give its source one.")
    return Plan(task, splits, tfds_data_dir)
