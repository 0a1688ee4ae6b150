"""Checksums of files. Those of a source are by block, so that many workers can share a large one."""

import hashlib
import math
import os
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import tensorflow as tf

from seqio_vocabs.errors import DataError

# Part of the manifest's format.
BLOCK_BYTES = 64 << 20
_READ_BYTES = 1 << 20


class SourceFile(NamedTuple):
    path: str
    size: int
    # Shows without reading the file that it was written to.
    changed_at: tuple[int, ...]


def count_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def stat(path: str) -> SourceFile:
    try:
        if "://" in path:
            remote = tf.io.gfile.stat(path)
            return SourceFile(path, remote.length, (remote.mtime_nsec,))
        local = os.stat(path)  # TensorFlow's times are whole seconds.
        return SourceFile(path, local.st_size, (local.st_mtime_ns, local.st_ctime_ns))
    except (OSError, tf.errors.OpError) as error:
        raise DataError(f"Can't read {path}: {error}. Check the file and its permissions.") from None


def sha256(path: str, start: int = 0, length: float = math.inf) -> str:
    digest = hashlib.sha256()
    with tf.io.gfile.GFile(path, "rb") if "://" in path else open(path, "rb") as file:
        file.seek(start)
        while length and (data := file.read(int(min(length, _READ_BYTES)))):
            digest.update(data)
            length -= len(data)
    return digest.hexdigest()


def block_starts(size: int) -> range:
    return range(0, size, BLOCK_BYTES)


def blocks(files: Iterable[SourceFile]) -> list[tuple[str, int]]:
    return [(file.path, start) for file in files for start in block_starts(file.size)]


def of_blocks(blocks: Sequence[tuple[str, int]], threads: int) -> list[str]:
    with ThreadPoolExecutor(threads) as pool:
        return list(pool.map(lambda block: sha256(block[0], block[1], BLOCK_BYTES), blocks))
