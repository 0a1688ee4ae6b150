"""The files of a cache, which are SeqIO's, and whether they are as its manifest says."""

import dataclasses
import json
import os
from collections.abc import Iterator, Sequence
from typing import Any

from seqio_vocabs.cache.store.manifest import COMPLETED, Manifest, Shard
from seqio_vocabs.core import storage
from seqio_vocabs.core.errors import CacheError
from seqio_vocabs.core.ragged import Column


def folder_of(root: str, name: str) -> str:
    return os.path.join(root, *name.split(":"))


def is_complete(folder: str) -> bool:
    return storage.is_file(os.path.join(folder, COMPLETED))


def read_stamp(folder: str) -> str:
    """What the cache's COMPLETED holds. SeqIO's own job leaves it empty."""
    return storage.read_bytes(os.path.join(folder, COMPLETED)).decode(errors="replace")


def shard_prefix(split: str) -> str:
    return f"{split}.tfrecord"


def shard_name(split: str, index: int, count: int) -> str:
    return f"{shard_prefix(split)}-{index:05d}-of-{count:05d}"


def info_name(split: str) -> str:
    return f"info.{split}.json"


def stats_name(split: str) -> str:
    return f"stats.{split}.json"


def size_problems(folder: str, shards: Sequence[Shard]) -> Iterator[str | None]:
    """Returns, for each shard, what is wrong with its size, or None."""
    paths = [os.path.join(folder, shard.name) for shard in shards]
    for shard, path, file in zip(shards, paths, storage.stat_all(paths), strict=True):
        if file is None or file.size == shard.bytes:
            yield None if file else f"{path} is missing"
        else:
            how = "short" if file.size < shard.bytes else "altered"
            yield f"{path} is {how}: {file.size:,} bytes, not {shard.bytes:,}"


def content_problem(path: str, checksum: str) -> str | None:
    try:
        return None if storage.sha256(storage.stat(path)) == checksum else f"{path} is altered: its checksum differs"
    except FileNotFoundError:
        return f"{path} is missing"


def stamp_problem(folder: str, manifest: Manifest) -> str | None:
    path = os.path.join(folder, COMPLETED)
    return None if storage.read_bytes(path) == manifest.stamp() else f"{path} doesn't belong to the manifest beside it"


@dataclasses.dataclass(frozen=True)
class CachedSplit:
    """One split of a complete cache."""

    folder: str
    split: str
    # SeqIO's own job writes none.
    manifest: Manifest | None
    # The command that builds the cache again.
    command: str

    def error(self, cause: str) -> CacheError:
        return CacheError(f"{cause}.", f"Build the cache again: {self.command}")

    @property
    def index_hint(self) -> str:
        return f"Build the index again: {self.command.removesuffix(' --overwrite')}"

    def replaced(self) -> CacheError:
        return CacheError(f"The cache in {self.folder} was replaced while this run read it.", "Start the run again.")

    def _info(self) -> dict[str, Any]:
        try:
            info = json.loads(storage.read_bytes(os.path.join(self.folder, info_name(self.split))))
            return {"num_shards": int(info["num_shards"]), "features": dict(info["features"])}
        except (FileNotFoundError, ValueError, KeyError, TypeError):
            raise self.error(f"The cache in {self.folder} has no usable split {self.split!r}") from None

    def stats(self) -> dict[str, Any]:
        return json.loads(storage.read_bytes(self.path(stats_name(self.split))))

    def features(self) -> dict[str, Any]:
        """The split's features, as SeqIO's info file lists them."""
        return self._info()["features"]

    def columns(self) -> dict[str, Column]:
        """A hand-written Task's matrices of a fixed width are left out, since they are stored without lengths."""
        features = ((name, x) for name, x in self.features().items() if not any(x["shape"][1:]))
        return {name: Column(x["dtype"], len(x["shape"])) for name, x in features}

    def shard_names(self) -> list[str]:
        count = self._info()["num_shards"]
        return [shard_name(self.split, number, count) for number in range(count)]

    def shards(self) -> list[Shard]:
        """The shards that hold examples. Without a manifest, only their names and sizes are known."""
        if self.manifest:
            if problem := stamp_problem(self.folder, self.manifest):
                raise self.error(problem)
            return [shard for shard in self.manifest.splits[self.split].shards if shard.examples]
        names, shards = self.shard_names(), []
        for name, file in zip(names, storage.stat_all(list(map(self.path, names))), strict=True):
            if file is None:
                raise self.error(f"A shard is missing ({self.path(name)})")
            shards.append(Shard(name, 0, file.size, ""))
        if not any(shard.bytes for shard in shards):
            raise self.error(f"The shards in {self.folder} are empty")
        return [shard for shard in shards if shard.bytes]

    def path(self, name: str) -> str:
        return os.path.join(self.folder, name)

    def check_sizes(self, shards: list[Shard]) -> None:
        for problem in filter(None, size_problems(self.folder, shards)):
            raise self.error(problem)
