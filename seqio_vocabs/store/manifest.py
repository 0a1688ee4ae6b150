"""The record beside a cache of what made it. docs/caching.md describes the format."""

import dataclasses
import hashlib
import json
import os
import shlex
from typing import Any

from seqio_vocabs.core import storage
from seqio_vocabs.core.errors import CacheError

FILE_NAME = "manifest.json"
FORMAT_VERSION = 2
# How many records in a row a shard's `peak_bytes` is about.
PEAK_RECORDS = 1024
# The file by which SeqIO knows a whole cache.
COMPLETED = "COMPLETED"


@dataclasses.dataclass
class Shard:
    name: str
    examples: int
    bytes: int
    sha256: str
    # The most that PEAK_RECORDS records in a row take. Version 1 has none.
    peak_bytes: int | None = None


@dataclasses.dataclass
class Split:
    # The source's patterns as given and as absolute paths, or the description of a source that isn't files.
    source: list[Any]
    # Each file's path, size, the checksums of its blocks and, from version 2, its version on its file system.
    files: list[dict[str, Any]]
    shards: list[Shard]
    # The checksums of SeqIO's info and stats files, by name.
    summaries: dict[str, str]
    totals: dict[str, int]
    # For a source that has no files, a digest of its first records. Version 1 has none.
    first_records: str | None = None


@dataclasses.dataclass
class Manifest:
    task: str
    fingerprint: str
    vocabulary: str
    settings: dict[str, Any]
    # The flags that registered the Task.
    flags: list[str]
    splits: dict[str, Split]
    format_version: int = FORMAT_VERSION
    # The facts of the code in a `seqio.DataSource`. Version 1 has none.
    source_code: dict[str, Any] | None = None

    def file_names(self) -> set[str]:
        splits = self.splits.values()
        names = {shard.name for split in splits for shard in split.shards}
        return names.union(*(split.summaries for split in splits), (FILE_NAME, COMPLETED))

    def stamp(self) -> bytes:
        """What COMPLETED holds. It differs for any two caches whose tokens do."""
        checksums = [shard.sha256 for split in self.splits.values() for shard in split.shards]
        return hashlib.sha256(" ".join([self.fingerprint, *checksums]).encode()).hexdigest().encode()

    def write(self, folder: str) -> None:
        storage.write_bytes(os.path.join(folder, FILE_NAME), json.dumps(dataclasses.asdict(self), indent=1).encode())

    @classmethod
    def read(cls, folder: str) -> "Manifest | None":
        path = os.path.join(folder, FILE_NAME)
        if not storage.is_file(path):
            return None
        try:
            record = json.loads(storage.read_bytes(path))
            is_newer = record["format_version"] > FORMAT_VERSION
            if not is_newer:
                splits = {
                    name: Split(**{**split, "shards": [Shard(**shard) for shard in split["shards"]]})
                    for name, split in record["splits"].items()
                }
                return cls(**{**record, "splits": splits})
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            raise CacheError(f"{path} is damaged ({error!r}).", "Build the cache again with --overwrite.") from None
        raise CacheError(f"{path} was written by a newer seqio-vocabs.", "Upgrade this one.")


def build_command(task: str, cache_root: str, flags: list[str] | None = None, overwrite: bool = False) -> str:
    words = ["seqio-vocabs", "cache", *(flags or ["--gin_file", "YOUR.gin"]), "--tasks", task]
    return shlex.join([*words, "--output_cache_dir", cache_root, *["--overwrite"] * overwrite])
