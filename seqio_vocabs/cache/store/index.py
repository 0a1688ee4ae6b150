"""What random access to a cache needs, beside SeqIO's files. docs/formats.md describes the format."""

import dataclasses
import hashlib
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from seqio_vocabs.cache.store import parsing
from seqio_vocabs.cache.store.manifest import HASH_BASE, join_hashes
from seqio_vocabs.cache.store.parsing import checksum
from seqio_vocabs.core import ragged, storage, stored
from seqio_vocabs.core.compiling import compiled
from seqio_vocabs.core.errors import CacheError
from seqio_vocabs.core.ragged import Block, Column

FILE_NAME = "index.json"
FORMAT_VERSION = 1
# A record that is longer than the first size has a checksum for each stretch of the second, so that a piece of a long
# document can be read without the rest.
LONG_BYTES = 4096
STRETCH_BYTES = 512
SIZE, TARGETS_AT = "bytes", "targets:at"
_RECORDS_AT_ONCE = 1 << 22


@dataclasses.dataclass
class IndexedShard:
    name: str
    examples: int
    bytes: int
    # Of its index file.
    sha256: str


@dataclasses.dataclass
class SplitIndex:
    columns: list[str]
    shards: list[IndexedShard]


@dataclasses.dataclass
class Index:
    # What the cache's COMPLETED holds.
    stamp: str
    splits: dict[str, SplitIndex]
    format_version: int = FORMAT_VERSION

    def checksums(self) -> dict[str, str]:
        return {name_for(shard.name): shard.sha256 for split in self.splits.values() for shard in split.shards}

    def write(self, folder: str) -> None:
        stored.write(os.path.join(folder, FILE_NAME), dataclasses.asdict(self))

    @classmethod
    def read(cls, folder: str) -> "Index | None":
        def parse(record: dict[str, Any]) -> Index:
            splits = {
                name: SplitIndex(split["columns"], [IndexedShard(**shard) for shard in split["shards"]])
                for name, split in record["splits"].items()
            }
            return cls(**{**record, "splits": splits})

        hint = "Remove it, and run `seqio-vocabs cache` again."
        return stored.read(os.path.join(folder, FILE_NAME), FORMAT_VERSION, parse, CacheError, hint)


def name_for(shard_name: str) -> str:
    split, _, number = shard_name.rpartition(".tfrecord-")
    return f"{split}.index-{number}"


def length_column(name: str) -> str:
    return f"{name}:length"


def first_column(name: str) -> str:
    """Of a mask, how many values come before the first that isn't 0. Of any other feature, its first value."""
    return f"{name}:first"


def _vectors(features: Mapping[str, Any]) -> dict[str, Column]:
    """Of the "features" in SeqIO's info file, those that are lists of numbers."""
    vectors = ((name, x) for name, x in sorted(features.items()) if len(x["shape"]) == 1)
    return {name: Column(x["dtype"], 1) for name, x in vectors if x["dtype"] in ("int32", "int64", "float32", "bool")}


def column_names(features: Mapping[str, Any]) -> list[str]:
    vectors = _vectors(features)
    names = [column(name) for name in vectors for column in (length_column, first_column)]
    is_documents = vectors.get("targets") == Column("int32", 1) and "inputs" not in vectors
    return [SIZE, *names, *([TARGETS_AT] if is_documents else [])]


class Entries(NamedTuple):
    """What a shard's index holds of some consecutive records."""

    columns: np.ndarray  # [columns, records]
    stretches: np.ndarray  # [stretches, 2]
    content: int


def entries_of(
    data: np.ndarray, splits: np.ndarray, features: Mapping[str, Any], block: Block | None = None
) -> Entries:
    """Of the framed records in `data`. They aren't parsed again if `block` has their values."""
    starts, ends = splits[:-1], splits[1:]
    columns, vectors, stretches = [ends - starts], _vectors(features), np.zeros((0, 2), np.uint32)
    # Each record ends in its own checksum.
    checksums = data[ends[:, None] + np.arange(-4, 0)].view("<u4")[:, 0].astype(np.uint64)
    content = int(checksums @ np.full(len(ends), HASH_BASE, np.uint64).cumprod())
    block = block or parsing.parse(data, starts, ends, vectors)
    for name in vectors:
        values, lengths = block[name]
        firsts = ragged.offsets(lengths)[:-1]
        if name.endswith("loss_mask"):
            weighted = np.append(np.flatnonzero(values), len(values))
            columns += lengths, np.minimum(weighted[weighted.searchsorted(firsts)] - firsts, lengths)
        elif values.dtype.kind == "i" and len(values):
            columns += lengths, np.where(lengths > 0, values.take(firsts, mode="clip"), 0)
        else:
            columns += lengths, np.zeros_like(lengths)
    if TARGETS_AT in column_names(features):
        # The records have just been made, or parsing has checked their checksums.
        low, high = parsing.locate(data, starts, ends, ["targets"], checks=False)["targets"]
        columns.append(np.maximum(low - starts, 0))
        stretches = _stretches(data, splits, low, high)
    return Entries(np.array(columns, np.int64).astype("<u4"), stretches.astype("<u4"), content)


def content_of(entries: Sequence[Entries]) -> int:
    """The hash of all the records, for the manifest."""
    return join_hashes([(entry.content, entry.columns.shape[1]) for entry in entries])


def file_of(entries: Sequence[Entries]) -> bytes:
    """A shard's index file."""
    columns = [np.concatenate([entry.columns for entry in entries], 1)] if entries else []
    return b"".join(array.tobytes() for array in (*columns, *(entry.stretches for entry in entries)))


def count_stretches(sizes: np.ndarray) -> np.ndarray:
    return np.where(sizes > LONG_BYTES, (sizes.astype(np.int64) + (STRETCH_BYTES - 1)) // STRETCH_BYTES, 0)


@compiled
def _stretches(data: np.ndarray, splits: np.ndarray, low: np.ndarray, high: np.ndarray) -> np.ndarray:
    """[stretches, 2]: the checksum of each, and how many of its record's targets end before it."""
    table, count = np.zeros((len(data) // STRETCH_BYTES + len(splits), 2), np.uint32), 0
    for record in range(len(splits) - 1):
        if splits[record + 1] - splits[record] <= LONG_BYTES:
            continue
        ended = 0
        for start in range(splits[record], splits[record + 1], STRETCH_BYTES):
            end = min(start + STRETCH_BYTES, splits[record + 1])
            table[count, 0], table[count, 1] = checksum(data[start:end]), ended
            for byte in data[max(start, low[record]) : min(end, high[record])]:
                ended += byte < 0x80  # Such a byte ends a varint, and so an id.
            count += 1
    return table[:count]


def of_shard(path: str, features: Mapping[str, Any]) -> tuple[bytes, int]:
    """The index file of a shard that is written already, and its number of records."""
    with storage.open_file(path) as stream:
        entries = [entries_of(data, splits, features) for data, splits in parsing.read_frames(stream, 4 << 20)]
    return file_of(entries), sum(entry.columns.shape[1] for entry in entries)


def read_files(folder: str, split: SplitIndex, hint: str) -> Iterator[tuple[dict[str, np.ndarray], np.ndarray]]:
    """Each shard's columns and stretches."""

    def read(shard: IndexedShard) -> tuple[dict[str, np.ndarray], np.ndarray]:
        path = os.path.join(folder, name_for(shard.name))
        try:
            data = storage.read_bytes(path)
        except FileNotFoundError:
            raise CacheError(f"{path} is missing.", hint) from None
        if hashlib.sha256(data).hexdigest() != shard.sha256:
            raise CacheError(f"{path} is altered: its checksum differs.", hint)
        numbers, count = np.frombuffer(data, "<u4"), len(split.columns) * shard.examples
        columns = numbers[:count].reshape(len(split.columns), shard.examples)
        return dict(zip(split.columns, columns, strict=True)), numbers[count:].reshape(-1, 2)

    at_once = min(max(_RECORDS_AT_ONCE // max(1, *(shard.examples for shard in split.shards)), 1), 64)
    for first in range(0, len(split.shards), at_once):
        yield from storage.side_by_side(read, split.shards[first : first + at_once], folder)
