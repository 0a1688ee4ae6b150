"""Reads parts of files into a dataset of batches, which can be shuffled and checkpointed."""

import bisect
import dataclasses
import itertools
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from seqio_vocabs.callbacks import call_python
from seqio_vocabs.data import readers
from seqio_vocabs.data.batches import Batch, Dataset, map_batches, merge_batches, plain, size_of
from seqio_vocabs.data.readers import Part, Reading
from seqio_vocabs.errors import DataError

Records = Callable[[Part], Iterator[list[Any]]]
# Each field's values.
Block = Sequence[Sequence[Any]]

# A batch is a few blocks, which a shuffle takes from different places.
_BLOCK_BYTES = 512 << 10
_BLOCK_RECORDS = 8192
_BLOCKS_PER_BATCH = 4
_OPEN_PARTS = 8


def read_batches(parts: Sequence[Part], reading: Reading, records: Records, shuffle: bool, seed: int | None) -> Dataset:
    reader = _BlockReader(parts, reading, records)

    def blocks_of(piece: tf.Tensor) -> Dataset:
        blocks = map_batches(Dataset.counter(), lambda index: reader.read_tf(piece, index))
        return blocks.take_while(plain(lambda block: size_of(block) > 0))

    pieces = Dataset.range(reader.pieces)
    if shuffle:
        blocks = pieces.shuffle(max(reader.pieces, 1), seed).interleave(plain(blocks_of), _OPEN_PARTS)
    else:
        blocks = pieces.flat_map(plain(blocks_of))
    # Small files make small blocks.
    typical_bytes = sum(part.end - part.start for part in parts) // max(reader.pieces, 1)
    count = _BLOCKS_PER_BATCH * _BLOCK_BYTES // min(max(typical_bytes, 4096), _BLOCK_BYTES)
    return merge_batches(blocks, count if typical_bytes < _BLOCK_BYTES // 4 else _BLOCKS_PER_BATCH)


class _BlockReader:
    """Reads block n of piece m as a pure function, so that tf.data can checkpoint the two numbers.

    Lines are cut into pieces of about one block. Other files are one piece, which stays open between its blocks and
    is read up to the place again after a restart.
    """

    def __init__(self, parts: Sequence[Part], reading: Reading, records: Records) -> None:
        self._parts, self._reading, self._records = parts, reading, records
        self._fields = reading.fields
        counts = (-(-(part.end - part.start) // _BLOCK_BYTES) if _is_lines(part) else 1 for part in parts)
        self._first_pieces = list(itertools.accumulate(counts, initial=0))
        self.pieces = self._first_pieces[-1]
        self._open: dict[tuple[int, int], Iterator[Block]] = {}
        self._lock = threading.Lock()

    def read_tf(self, piece: tf.Tensor, index: tf.Tensor) -> Batch:
        dtypes = [dtype for kind in self._fields.values() for dtype in (tf.string, tf.int64)[: 1 + (kind == "texts")]]
        columns = iter(call_python(self._read, [piece, index], dtypes))
        return {
            name: tf.RaggedTensor.from_row_lengths(next(columns), next(columns), validate=False)
            if kind == "texts"
            else next(columns)
            for name, kind in self._fields.items()
        }

    def _read(self, piece: int, index: int) -> list[np.ndarray]:
        piece, index = int(piece), int(index)
        with self._lock:
            blocks = self._open.pop((piece, index), None)
        blocks = blocks or itertools.islice(self._blocks(piece), index, None)
        try:
            block = next(blocks, None)
        except DataError:
            # tf.data fills a batch before it reports an error, so the piece must end here and not fail again and again.
            self._keep_open(piece, index + 1, iter(()))
            raise
        if block:
            self._keep_open(piece, index + 1, blocks)
        columns = []
        for values, kind in zip(block or itertools.repeat(()), self._fields.values(), strict=False):
            columns.append(np.array(list(itertools.chain(*values)) if kind == "texts" else values, object))
            columns += [np.array(list(map(len, values)), np.int64)] if kind == "texts" else []
        return columns

    def _keep_open(self, piece: int, index: int, blocks: Iterator[Block]) -> None:
        with self._lock:
            self._open[piece, index] = blocks
            if len(self._open) > 4 * _OPEN_PARTS:  # Left by iterators that were dropped.
                del self._open[next(iter(self._open))]

    def _blocks(self, piece: int) -> Iterator[Block]:
        index = bisect.bisect_right(self._first_pieces, piece) - 1
        part = self._parts[index]
        if _is_lines(part):
            start = part.start + (piece - self._first_pieces[index]) * _BLOCK_BYTES
            part = dataclasses.replace(part, start=start, end=min(start + _BLOCK_BYTES, part.end))
            if (columns := readers.read_clean_lines(part, self._reading)) is not None:
                for first in range(0, len(columns[0]), _BLOCK_RECORDS):
                    yield [column[first : first + _BLOCK_RECORDS] for column in columns]
                return
        block, size = [], 0
        for record in self._records(part):
            block.append(record)
            size += sum(len(value) if isinstance(value, bytes) else sum(map(len, value)) for value in record)
            if len(block) == _BLOCK_RECORDS or (size >= _BLOCK_BYTES and not _is_lines(part)):
                yield list(zip(*block, strict=True))
                block, size = [], 0
        if block:
            yield list(zip(*block, strict=True))


def _is_lines(part: Part) -> bool:
    return part.format != "parquet" and readers.has_random_access(part.path, part.format)
