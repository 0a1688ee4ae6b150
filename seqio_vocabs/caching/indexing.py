"""Gives an index to a cache that has none, from its shards alone."""

import dataclasses
import hashlib
import json
import os
from collections.abc import Callable
from typing import Any

from seqio_vocabs.core import storage
from seqio_vocabs.core.errors import CacheError
from seqio_vocabs.identity.comparing import Settings
from seqio_vocabs.store import cache, index
from seqio_vocabs.store.index import Index, IndexedShard, SplitIndex
from seqio_vocabs.store.manifest import COMPLETED
from seqio_vocabs.store.parsing import DamagedRecordError
from seqio_vocabs.store.staging import Staging, writing


@dataclasses.dataclass(frozen=True)
class Indexing:
    """The work for one cache. Its files are only added to, and index.json comes last."""

    folder: str
    stamp: str
    # By split, SeqIO's info file.
    infos: dict[str, Any]
    # The command that builds the cache again.
    command: str

    @classmethod
    def of(cls, folder: str, command: str) -> "Indexing":
        names = (name for name in storage.list_names(folder) if name.startswith("info.") and name.endswith(".json"))
        infos = {name[5:-5]: json.loads(storage.read_bytes(os.path.join(folder, name))) for name in names}
        stamp = storage.read_bytes(os.path.join(folder, COMPLETED)).decode()
        return cls(folder, stamp, {split: info for split, info in infos.items() if info}, command)

    @property
    def shards(self) -> dict[str, int]:
        return {split: info["num_shards"] for split, info in self.infos.items()}

    def sizes(self, split: str) -> list[int] | None:
        return None

    def code(self) -> Settings:
        return {}

    @property
    def runs_users_code(self) -> bool:
        return False

    @property
    def needs_one_process(self) -> bool:
        return False

    def paths(self) -> list[str]:
        return [os.path.join(self.folder, COMPLETED)]

    def worker(self, staging: Staging, is_alone: bool = False) -> "Indexer":
        return Indexer(self, staging)

    def seal(self, staging: Staging) -> None:
        def receipt(name: str) -> IndexedShard:
            return IndexedShard(**json.loads(storage.read_bytes(staging.path("receipts", name))))

        splits = {}
        for split, count in self.shards.items():
            names = [cache.shard_name(split, number, count) for number in range(count)]
            shards = storage.side_by_side(receipt, names, self.folder)
            splits[split] = SplitIndex(index.column_names(self.infos[split]["features"]), shards)
        Index(self.stamp, splits).write(self.folder)


@dataclasses.dataclass(frozen=True)
class Indexer:
    plan: Indexing
    staging: Staging

    def write_shard(self, split: str, number: int, report: Callable[[int], None], cores: int = 1) -> None:
        plan = self.plan
        name = cache.shard_name(split, number, plan.shards[split])
        try:
            data, count = index.of_shard(path := os.path.join(plan.folder, name), plan.infos[split]["features"])
        except (DamagedRecordError, FileNotFoundError):
            raise CacheError(f"{path} is missing or damaged.", f"Build the cache again: {plan.command}") from None
        shard = IndexedShard(name, count, storage.stat(path).size, hashlib.sha256(data).hexdigest())
        with writing(plan.folder):
            storage.write_bytes(os.path.join(plan.folder, index.name_for(name)), data)
            storage.write_bytes(self.staging.path("receipts", name), json.dumps(vars(shard)).encode())
        report(count)


def index_problems(folder: str) -> list[str] | None:
    """None if the cache has no index."""
    try:
        found = Index.read(folder)
    except CacheError as error:
        return [error.cause.rstrip(".")]
    if found is None:
        return None
    if found.stamp != storage.read_bytes(os.path.join(folder, COMPLETED)).decode():
        return [f"{os.path.join(folder, index.FILE_NAME)} belongs to another cache"]
    files = [(os.path.join(folder, name), checksum) for name, checksum in found.checksums().items()]
    return list(filter(None, storage.side_by_side(lambda file: cache.content_problem(*file), files, folder)))
