"""The hidden folder in which a cache is built, and the step that puts it in place.

ROOT/NAME/                            the cache
ROOT/.NAME.building/KEY/cache/        finished shards, and at last all that becomes ROOT/NAME
ROOT/.NAME.building/KEY/receipts/     one for each finished shard
ROOT/.NAME.building/KEY/columns/      for each finished shard, its documents' columns
ROOT/.NAME.building/KEY/sources/      for each split, the versions of the files that the shards are made of
ROOT/.NAME.building/KEY/partial/      shards that are being written
ROOT/.NAME.building/old/              the cache that was replaced, until it is removed
"""

import contextlib
import dataclasses
import json
import os
import re
import warnings
from collections.abc import Callable, Collection, Iterator
from typing import Any

from seqio_vocabs.cache.store import cache, columns, index, manifest
from seqio_vocabs.cache.store.manifest import COMPLETED, Manifest, Shard
from seqio_vocabs.core import storage
from seqio_vocabs.core.errors import CacheError, Error

# How often putting a cache in place is begun, before the job gives up.
_ROUNDS = 3
_CACHE_FILE = re.compile(
    r"COMPLETED|(manifest|index|columns)\.json|tokenizer\.zip|(info|stats)\..+\.json|.+\.columns\.parquet|"
    r".+\.(tfrecord|index)-\d+-of-\d+"
)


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
    index_sha256: str = ""
    # By kind, the first remark on a record: its origin, and the words.
    remarks: dict[str, list[str]] = dataclasses.field(default_factory=dict)
    # False if making the shard may have changed the state of the user's code, which a later run would then lack.
    can_be_kept: bool = True
    # The fields of `ShardValues`, with the checksum of its lines.
    columns_sha256: str = ""
    types: dict[str, list[str]] = dataclasses.field(default_factory=dict)
    numbered: dict[str, int] = dataclasses.field(default_factory=dict)


@dataclasses.dataclass(frozen=True)
class Staging:
    folder: str

    def path(self, *names: str) -> str:
        return os.path.join(self.folder, *names)

    def prepare(self) -> None:
        storage.remove(self.path("partial"))
        for name in "cache", "receipts", "columns", "partial":
            storage.make_folder(self.path(name))

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        """Around the workers' run. Removes the shards that they have left unfinished, however that run ends."""
        try:
            yield
        finally:
            with contextlib.suppress(OSError):
                storage.remove(self.path("partial"))

    def list_receipts(self) -> set[storage.FileInfo]:
        """With their times, which show later which of them a run has kept."""
        return set(storage.list_files(self.path("receipts")))

    def keep_only(self, names: Collection[str]) -> None:
        """Removes what earlier runs wrote for other splits or numbers of shards."""
        storage.remove_files(self.path("cache"), _names(self.path("cache")).difference(names))

    def read_receipt(self, shard_name: str, split_key: str) -> Receipt | None:
        try:
            record = json.loads(storage.read_bytes(self.path("receipts", shard_name)))
            receipt = Receipt(**record | {"shard": Shard(**record["shard"])})
        except (FileNotFoundError, ValueError, TypeError, KeyError):
            return None
        return receipt if receipt.split_key == split_key else None

    def read_receipts(self, split: str, shards: int, split_key: str) -> list[Receipt | None]:
        names = [cache.shard_name(split, number, shards) for number in range(shards)]
        return storage.side_by_side(lambda name: self.read_receipt(name, split_key), names, self.folder)

    def write_failure(self, error: Error) -> None:
        record = {"cause": error.cause, "hint": error.hint, "options": error.options}
        storage.write_bytes(self.path("partial", "failure.json"), json.dumps(record).encode())

    def read_failure(self) -> CacheError | None:
        try:
            return CacheError(**json.loads(storage.read_bytes(self.path("partial", "failure.json"))))
        except FileNotFoundError:
            return None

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
    except OSError as error:
        raise CacheError(
            f"Can't write {what}: {storage.reason(error)}.",
            f"{storage.advice(error, 'Check the space and the permissions there.')} Then run this again: finished "
            "shards are kept.",
        ) from None


def file_names(record: Manifest) -> set[str]:
    """Those of a cache that the job writes, with its index and its columns."""
    indexes = (index.name_for(shard.name) for split in record.splits.values() for shard in split.shards)
    return {*record.file_names(), index.FILE_NAME, *indexes, columns.FILE_NAME, *map(columns.name_for, record.splits)}


def replaced_files(destination: str) -> list[str]:
    """The names of the files that putting a cache at `destination` removes."""
    return sorted(filter(_CACHE_FILE.fullmatch, _names(destination)))


def publish(staging: Staging, destination: str) -> None:
    """Puts a complete cache in place. If this is cut short at any point, calling it again finishes it."""
    new = staging.path("cache")
    record = Manifest.read(new) or Manifest.read(destination)
    assert record
    _insist(lambda: _put_in_place(new, destination, record))

    def tidy_up() -> None:
        # Without this file, what is left can't pass for a cache that has yet to be put in place.
        storage.remove_files(new, [COMPLETED])
        storage.remove(beside(destination, "building"))

    remove_or_warn(beside(destination, "building"), tidy_up)


def _insist(step: Callable[[], None]) -> None:
    """For a step that mustn't be left half done, whatever the fault."""
    for _ in range(_ROUNDS - 1):
        with contextlib.suppress(OSError):
            return step()
    return step()


def remove_or_warn(path: str, remove: Callable[[], None]) -> None:
    """What a job leaves behind doesn't make its cache wrong."""
    try:
        _insist(remove)
    except OSError as error:
        warnings.warn(f"Can't remove {path}, which is no longer needed: {storage.reason(error)}.", stacklevel=1)


def _put_in_place(new: str, destination: str, record: Manifest) -> None:
    wanted, staged, present = file_names(record), _names(new), _names(destination)
    can_swap = not storage.is_url(destination) and wanted <= staged and all(map(_CACHE_FILE.fullmatch, present))
    if can_swap and _swap_folders(new, destination):
        return
    if COMPLETED not in staged and COMPLETED in present and not cache.stamp_problem(destination, record):
        return  # That file is moved last, so an earlier round has done it all.
    if lost := record.file_names() - staged - (present - {COMPLETED}):
        raise _damaged(new, destination, min(lost))
    if COMPLETED in present and storage.in_bucket(destination):
        # If the store refuses all copies, that shows here, while the old cache is still whole.
        storage.copy_in_bucket([(os.path.join(new, COMPLETED), os.path.join(os.path.dirname(new), "copy"))])
    # A bucket, mounted or not, has no folders to rename. And a folder with other files in it, such as Task a:b's in
    # Task a's, must stay. While COMPLETED is gone, no reader takes the mix of old and new files for a cache.
    storage.make_folder(destination)
    storage.remove_files(destination, [COMPLETED])
    storage.remove_files(destination, filter(_CACHE_FILE.fullmatch, present - wanted))
    if storage.in_bucket(destination):
        _copy_objects(new, destination, record)
    else:
        for name in sorted(wanted & staged, key=lambda name: (name == COMPLETED, name == manifest.FILE_NAME)):
            storage.rename(os.path.join(new, name), os.path.join(destination, name))


def _copy_objects(new: str, destination: str, record: Manifest) -> None:
    """The new cache stays whole where it was built until the copy is."""
    wanted = file_names(record) - {COMPLETED}
    copied = {name: file for name, file in _files(new).items() if name in wanted}
    storage.copy_in_bucket([(file.path, os.path.join(destination, name)) for name, file in copied.items()])
    sizes = {shard.name: shard.bytes for split in record.splits.values() for shard in split.shards}
    present = _files(destination)
    for name, size in ({name: file.size for name, file in copied.items()} | sizes).items():
        if name not in present or present[name].size != size:
            raise _damaged(new, destination, name)
    storage.write_bytes(os.path.join(destination, COMPLETED), record.stamp())


def _damaged(new: str, destination: str, name: str) -> CacheError:
    return CacheError(
        f"The cache that was built in {new} has lost {name}.",
        f"Remove {beside(destination, 'building')}, and run this again with --overwrite.",
    )


def _files(folder: str) -> dict[str, storage.FileInfo]:
    return {os.path.basename(file.path): file for file in storage.list_files(folder)}


def _swap_folders(new: str, destination: str) -> bool:
    """False, with both as they were, if their file system doesn't rename folders."""
    old = os.path.join(beside(destination, "building"), "old")
    if storage.exists(destination):
        storage.remove(old)
        if not storage.rename_folder(destination, old):
            return False
    try:
        is_swapped = storage.rename_folder(new, destination)
    finally:
        if storage.exists(old) and not storage.exists(destination):
            storage.rename(old, destination)
    storage.flush_to_disk(os.path.dirname(destination))
    return is_swapped


def recover(destination: str) -> None:
    """Finishes the work of a job that was killed while it put its cache in place."""
    building = beside(destination, "building")
    keys = _names(building)
    for key in keys:
        staging = staging_for(destination, key)
        if storage.is_file(staging.path("cache", COMPLETED)):
            publish(staging, destination)
            return
    if "old" in keys:
        storage.remove(os.path.join(building, "old"))


def _names(folder: str) -> set[str]:
    return set(storage.list_names(folder))
