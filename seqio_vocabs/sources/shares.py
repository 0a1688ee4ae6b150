"""Which parts of the files a host reads, and which a shard of a cache holds. Shares are disjoint and whole."""

import bisect
import dataclasses
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence

from seqio_vocabs.core import storage
from seqio_vocabs.sources import turns
from seqio_vocabs.sources.part import Part
from seqio_vocabs.sources.streams import compression_of
from seqio_vocabs.sources.turns import Turn

# The records of a part, where counting them is cheap.
Counter = Callable[[Part], int | None]

BLOCK_BYTES = 512 << 10
_SMALLEST_BLOCK_BYTES = 64 << 10
_BLOCKS_PER_HOST = 4096
_REMOTE_BLOCKS_PER_HOST = 16
# Parquet is decoded from the start of a row group, so its parts must be large.
_PARQUET_BYTES = 64 << 20
# About how much larger text is than its compressed file.
_EXPANSION = 4


def text_bytes(part: Part) -> int:
    return part.length * (_EXPANSION if compression_of(part.path) or part.format == "parquet" else 1)


def _cut(files: Iterable[Part], size: int) -> Iterator[Part]:
    return (file.cut(start, start + size) for file in files for start in range(0, file.length, size))


def fair_share(files: Sequence[Part], host: int, hosts: int, count: Counter) -> tuple[list[Part], int | None]:
    """A sample of all the data for one host. Also gives the number of all records, where they were counted."""
    if hosts == 1:
        return list(files), None
    if sum(map(text_bytes, files)) <= turns.small_bytes(files[0].path, hosts):
        parts = [part for file in files for part in (_cut([file], BLOCK_BYTES) if file.is_lines else [file])]
        counts = list(map(count, parts))
        shares = zip(parts, counts, turns.in_turn(counts, host, hosts), strict=True)
        parts = [dataclasses.replace(part, turn=turn) for part, n, turn in shares if n is None or len(turn.among(n))]
        return parts, None if None in counts else sum(filter(None, counts))
    others = [
        part
        for file in files
        if not file.is_lines
        for part in _cut([file], _PARQUET_BYTES if file.is_seekable else file.size + 1)
    ]
    sliced = turns.in_slices(files[0].path, list(map(text_bytes, others)), [None], host, hosts)
    lines = _blocks_in_turn([file for file in files if file.is_lines], host, hosts)
    return [*lines, *(dataclasses.replace(others[index], turn=turn) for index, turn in sliced.items())], None


def _divide_up(total: int, parts: int) -> int:
    return (total + parts - 1) // parts


def _blocks_in_turn(files: Sequence[Part], host: int, hosts: int) -> Iterator[Part]:
    """Takes the files as one long one, of which each host gets thousands of blocks from all over."""
    starts = list(itertools.accumulate((file.size for file in files), initial=0))
    size = max(starts[-1] // (hosts * _BLOCKS_PER_HOST), _SMALLEST_BLOCK_BYTES)
    if files and storage.is_remote(files[0].path):
        # Each block costs a request and a little more than its bytes, so every host gets a few, and equally many.
        share = _divide_up(starts[-1], hosts)
        blocks_per_host = max(_divide_up(share, BLOCK_BYTES), min(share // size, _REMOTE_BLOCKS_PER_HOST), 1)
        size = max(size, _divide_up(share, blocks_per_host))
    for block in Turn(host, hosts).among(_divide_up(starts[-1], size)).tolist():
        low, high = block * size, (block + 1) * size
        for index in range(bisect.bisect_right(starts, low) - 1, min(bisect.bisect_left(starts, high), len(files))):
            yield files[index].cut(low - starts[index], high - starts[index])


def contiguous_share(files: Sequence[Part], index: int, count: int) -> list[Part]:
    """Shares that keep the files' order where that is possible, as the shards of a cache do."""
    total = sum(file.size for file in files if file.is_seekable)
    low, high = total * index // count, total * (index + 1) // count
    streams = sum(not file.is_seekable for file in files)
    parts, offset, stream = [], 0, 0
    for file in files:
        if file.is_seekable:
            part = file.cut(low - offset, high - offset)
            parts += [part] if part.length > 0 else []
            offset += file.size
            continue
        if streams < count:
            parts.append(dataclasses.replace(file, turn=Turn((index + stream) % count, count, rotates=False)))
        elif stream * count // streams == index:
            parts.append(file)
        stream += 1
    return parts


def contiguous_sizes(files: Sequence[Part], count: int) -> list[int]:
    """About how many bytes of text each of the `count` contiguous shares holds."""
    streams = [file for file in files if not file.is_seekable]
    whole = streams if len(streams) >= count else []
    sizes = [(sum(map(text_bytes, files)) - sum(map(text_bytes, whole))) // count] * count
    for number, file in enumerate(whole):
        sizes[number * count // len(whole)] += text_bytes(file)
    return sizes
