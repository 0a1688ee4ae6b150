"""Checksums of files. Those of a source are by block, so that many workers can share a large one."""

import hashlib
import math
import os
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor

from seqio_vocabs.core import storage

# Part of the manifest's format.
BLOCK_BYTES = 64 << 20
_READ_BYTES = 1 << 20


def count_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def sha256(path: str, start: int = 0, length: float = math.inf) -> str:
    digest = hashlib.sha256()
    with storage.open_file(path, (start, start + int(length)) if length < math.inf else None) as file:
        file.seek(start)
        while length and (data := file.read(int(min(length, _READ_BYTES)))):
            digest.update(data)
            length -= len(data)
    return digest.hexdigest()


def block_starts(size: int) -> range:
    return range(0, size, BLOCK_BYTES)


def blocks(files: Iterable[storage.FileInfo]) -> list[tuple[str, int]]:
    return [(file.path, start) for file in files for start in block_starts(file.size)]


def share(blocks: Sequence[tuple[str, int]], number: int, count: int) -> Sequence[tuple[str, int]]:
    """The blocks that begin in about the part of the source that shard `number` of `count` is made of."""
    return blocks[-(-len(blocks) * number // count) : -(-len(blocks) * (number + 1) // count)]


def of_blocks(blocks: Sequence[tuple[str, int]], threads: int) -> list[str]:
    with ThreadPoolExecutor(threads) as pool:
        return list(pool.map(lambda block: sha256(block[0], block[1], BLOCK_BYTES), blocks))
