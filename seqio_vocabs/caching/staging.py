"""The hidden folder in which a cache is built, and the step that puts it in place.

ROOT/NAME/                            the cache
ROOT/.NAME.building/KEY/cache/        finished shards, and at last all that becomes ROOT/NAME
ROOT/.NAME.building/KEY/receipts/     one for each finished shard
ROOT/.NAME.building/KEY/partial/      shards that are being written
ROOT/.NAME.building/old/              the cache that was replaced, until it is removed
"""

import contextlib
import dataclasses
import json
import os
import re
from collections.abc import Collection, Iterator
from typing import Any

import tensorflow as tf

from seqio_vocabs import storage
from seqio_vocabs.caching.checksums import SourceFile, stat
from seqio_vocabs.data import manifest
from seqio_vocabs.data.manifest import COMPLETED, Manifest, Shard
from seqio_vocabs.errors import CacheError

_CACHE_FILE = re.compile(r"COMPLETED|manifest\.json|(info|stats)\..+\.json|.+\.tfrecord-\d+-of-\d+")


@dataclasses.dataclass
class Receipt:
    """What a worker reports of a shard. It lies in a file, since not every runner hands results back."""

    shard: Shard
    split_key: str
    features: dict[str, Any]
    stats: dict[str, int]
    totals: dict[str, int]
    # Of this shard's share of the source's blocks.
    source_checksums: list[str]


@dataclasses.dataclass(frozen=True)
class Staging:
    folder: str

    def path(self, *names: str) -> str:
        return os.path.join(self.folder, *names)

    def prepare(self) -> None:
        storage.remove(self.path("partial"))
        for name in "cache", "receipts", "partial":
            tf.io.gfile.makedirs(self.path(name))

    def list_receipts(self, shard_names: Collection[str] | None = None) -> set[SourceFile]:
        """With their times, which show later which of them a run has kept."""
        return {stat(self.path("receipts", name)) for name in shard_names or _names(self.path("receipts"))}

    def keep_only(self, names: Collection[str]) -> None:
        """Removes what earlier runs wrote for other splits or numbers of shards."""
        for name in _names(self.path("cache")).difference(names):
            storage.remove(self.path("cache", name))

    def read_receipt(self, shard_name: str, split_key: str) -> Receipt | None:
        try:
            record = json.loads(storage.read_bytes(self.path("receipts", shard_name)))
            receipt = Receipt(**record | {"shard": Shard(**record["shard"])})
        except (tf.errors.NotFoundError, ValueError, TypeError, KeyError):
            return None
        return receipt if receipt.split_key == split_key else None

    def write_receipt(self, receipt: Receipt) -> None:
        storage.write_bytes(self.path("receipts", receipt.shard.name), json.dumps(dataclasses.asdict(receipt)).encode())


def beside(destination: str, suffix: str) -> str:
    root, name = os.path.split(destination)
    return os.path.join(root, f".{name}.{suffix}")


def staging_for(destination: str, key: str) -> Staging:
    return Staging(os.path.join(beside(destination, "building"), key))


@contextlib.contextmanager
def writing(what: str) -> Iterator[None]:
    try:
        yield
    except (OSError, tf.errors.OpError) as error:
        reason = str(getattr(error, "strerror", None) or getattr(error, "message", error)).rpartition("; ")[2]
        raise CacheError(
            f"Can't write {what}: {reason}. Check the space and the permissions there, and run this again: "
            "finished shards are kept."
        ) from None


def flush_to_disk(path: str) -> None:
    """Without this, a power cut can leave a file's new name with none of its data."""
    if "://" not in path:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def replaced_files(destination: str) -> list[str]:
    """The names of the files that putting a cache at `destination` removes."""
    return sorted(filter(_CACHE_FILE.fullmatch, _names(destination)))


def publish(staging: Staging, destination: str) -> None:
    """Puts a complete cache in place. If this is cut short at any point, calling it again finishes it."""
    new = staging.path("cache")
    record = Manifest.read(new) or Manifest.read(destination)
    assert record
    wanted, staged, present = record.file_names(), _names(new), _names(destination)
    if "://" not in destination and wanted <= staged and all(map(_CACHE_FILE.fullmatch, present)):
        _swap_folders(new, destination)
    else:
        # An object store has no folders to rename, and a folder with other files in it, such as Task a:b's in
        # Task a's, must stay.
        tf.io.gfile.makedirs(destination)
        for name in [COMPLETED, *filter(_CACHE_FILE.fullmatch, present - wanted)]:
            storage.remove(os.path.join(destination, name))
        for name in sorted(wanted & staged, key=lambda name: (name == COMPLETED, name == manifest.FILE_NAME)):
            tf.io.gfile.rename(os.path.join(new, name), os.path.join(destination, name), overwrite=True)
    storage.remove(beside(destination, "building"))


def _swap_folders(new: str, destination: str) -> None:
    old = os.path.join(beside(destination, "building"), "old")
    if os.path.exists(destination):
        storage.remove(old)
        os.rename(destination, old)
    try:
        os.rename(new, destination)
    except BaseException:
        if os.path.exists(old) and not os.path.exists(destination):
            os.rename(old, destination)
        raise
    flush_to_disk(os.path.dirname(destination))


def recover(destination: str) -> None:
    """Finishes the work of a job that was killed while it put its cache in place."""
    building = beside(destination, "building")
    for key in _names(building):
        staging = staging_for(destination, key)
        if tf.io.gfile.exists(staging.path("cache", COMPLETED)):
            publish(staging, destination)
            return
    storage.remove(os.path.join(building, "old"))


def _names(folder: str) -> set[str]:
    return {name.rstrip("/") for name in tf.io.gfile.listdir(folder)} if tf.io.gfile.isdir(folder) else set()
