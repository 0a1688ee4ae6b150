"""The record beside a cache of what made it. docs/formats.md describes the format."""

import dataclasses
import hashlib
import os
import shlex
from collections.abc import Iterable
from typing import Any

from seqio_vocabs.cache.store import draws, tokenizer
from seqio_vocabs.core import storage, stored
from seqio_vocabs.core.errors import CacheError

FILE_NAME = "manifest.json"
FORMAT_VERSION = 4
# How many records in a row a shard's `peak_bytes` is about.
PEAK_RECORDS = 1024
SOURCE_BLOCK_BYTES = 64 << 20
# The file by which SeqIO knows a whole cache.
COMPLETED = "COMPLETED"


# In a command that an error suggests, these stand for the flags that register a hand-written Task.
MODULE_FLAGS = ["--module_import", "YOUR_MODULE"]
# The base of the polynomial that hashes a run of records, modulo 2**64.
HASH_BASE = 0x9E3779B97F4A7C15


def source_blocks(size: int) -> list[tuple[int, int]]:
    """The spans of a source file that each have a checksum, so that many workers can share a large file."""
    return [(start, min(start + SOURCE_BLOCK_BYTES, size)) for start in range(0, size, SOURCE_BLOCK_BYTES)]


def join_hashes(runs: Iterable[tuple[int, int]]) -> int:
    """The hash of several runs of records in a row, from each one's hash and its number of records."""
    total, power = 0, 1
    for run_hash, count in runs:
        total, power = (total + run_hash * power) % 2**64, power * pow(HASH_BASE, count, 2**64) % 2**64
    return total


@dataclasses.dataclass
class Shard:
    name: str
    examples: int
    bytes: int
    sha256: str
    # The most that PEAK_RECORDS records in a row take. Version 1 has none.
    peak_bytes: int | None = None
    # From version 3: a hash of the records that joins with the next shard's; see `join_hashes`.
    content: int | None = None
    # Only in version 3, where it is known: each of its source files by its place in the split's, with its documents.
    sources: list[list[int]] | None = None
    # From version 4: whether the records lie in the order of job/shuffling.py, and not in the source's.
    is_shuffled: bool = False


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
    # From version 3: for each kind of remark that `totals` counts, the first one, with its record's place.
    remarks: dict[str, str] = dataclasses.field(default_factory=dict)

    def content_digest(self) -> str | None:
        """The same for the same documents in the same order, however they are cut into shards."""
        if any(shard.content is None for shard in self.shards):
            return None
        return f"content:{join_hashes((shard.content or 0, shard.examples) for shard in self.shards):016x}"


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
    # The description of the code in a `seqio.DataSource`. Version 1 has none.
    source_code: dict[str, Any] | None = None
    # What a reader needs of the tokenizer and the objective. From version 3, or 4 for a hand-written Task.
    tokenizer: dict[str, Any] | None = None
    objective: dict[str, Any] | None = None

    def tokenizer_checksums(self) -> dict[str, str]:
        """By its name, the checksum of the copy of the tokenizer, if there is one."""
        return {tokenizer.FILE_NAME: self.tokenizer["sha256"]} if self.tokenizer and self.tokenizer["sha256"] else {}

    def file_names(self) -> set[str]:
        splits = self.splits.values()
        names = {shard.name for split in splits for shard in split.shards}
        return names.union(*(split.summaries for split in splits), self.tokenizer_checksums(), (FILE_NAME, COMPLETED))

    def stamp(self) -> bytes:
        """What COMPLETED holds. It differs for any two caches whose tokens do."""
        checksums = [shard.sha256 for split in self.splits.values() for shard in split.shards]
        return hashlib.sha256(" ".join([self.fingerprint, *checksums]).encode()).hexdigest().encode()

    def write(self, folder: str) -> None:
        stored.write(os.path.join(folder, FILE_NAME), dataclasses.asdict(self))

    @classmethod
    def read(cls, folder: str) -> "Manifest | None":
        def parse(record: dict[str, Any]) -> Manifest:
            splits = {
                name: Split(**{**split, "shards": [Shard(**shard) for shard in split["shards"]]})
                for name, split in record["splits"].items()
            }
            return cls(**{**record, "splits": splits})

        if not storage.is_file(path := os.path.join(folder, FILE_NAME)):
            return None
        return stored.read(path, FORMAT_VERSION, parse, CacheError, "Build the cache again with --overwrite.")


def build_command(task: str, cache_root: str, flags: list[str] | None = None, overwrite: bool = False) -> str:
    """`task` is the name of a Task, or of a cache."""
    words = ["seqio-vocabs", "cache", *(flags or ["--gin_file", "YOUR.gin"]), "--tasks", draws.task_name(task)]
    return shlex.join(
        [*words, *draws.flags_for(task), "--output_cache_dir", cache_root, *(["--overwrite"] if overwrite else [])]
    )
