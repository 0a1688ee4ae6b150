"""Reads the pieces of a host's share into a dataset of batches, which can be shuffled and checkpointed."""

import itertools
import threading
from collections.abc import Iterator, Mapping
from typing import Any, Protocol

import numpy as np
import tensorflow as tf

from seqio_vocabs.core import ragged
from seqio_vocabs.core.errors import Error
from seqio_vocabs.core.ragged import Column
from seqio_vocabs.graph.callbacks import call_python
from seqio_vocabs.seqio_adapters.stream.batches import Batch, Dataset, map_batches, merge_batches, no_autograph, size_of
from seqio_vocabs.seqio_adapters.stream.columns import arrays_of, batch_of, dtypes_of
from seqio_vocabs.seqio_adapters.stream.epochs import shuffle_each_epoch
from seqio_vocabs.sources.ahead import PIECES_AHEAD, one_ahead
from seqio_vocabs.sources.source import Block

_OPEN_PIECES = 8


class AnyPieces(Protocol):
    count: int
    blocks_per_batch: int

    def blocks(self, piece: int) -> Iterator[Block]: ...


def batches_of_pieces(
    pieces: AnyPieces, columns: Mapping[str, Column], shuffle: bool, seed: int | None, is_remote: bool
) -> Dataset:
    """A batch is a few blocks, which a shuffle takes from different places."""
    reader = _BlockReader(pieces, columns)

    def blocks_of(piece: tf.Tensor) -> Dataset:
        blocks = map_batches(Dataset.counter(), lambda index: reader.read_tf(piece, index))
        return blocks.take_while(no_autograph(lambda block: size_of(block) > 0))

    numbers = Dataset.range(pieces.count)
    numbers = shuffle_each_epoch(numbers, max(pieces.count, 1), seed) if shuffle else numbers
    if is_remote:
        numbers = map_batches(numbers, reader.start_tf).prefetch(PIECES_AHEAD)
    blocks = (
        numbers.interleave(no_autograph(blocks_of), _OPEN_PIECES)
        if shuffle
        else numbers.flat_map(no_autograph(blocks_of))
    )
    return merge_batches(blocks, pieces.blocks_per_batch)


class _BlockReader:
    """Reads block n of piece m as a pure function, so that tf.data can checkpoint the two numbers.

    A piece stays open between its blocks, and is read up to the place again after a restart.
    """

    def __init__(self, pieces: AnyPieces, columns: Mapping[str, Column]) -> None:
        self._pieces, self._columns = pieces, columns
        self._open: dict[tuple[int, int], Iterator[Block]] = {}
        self._lock = threading.Lock()

    def read_tf(self, piece: tf.Tensor, index: tf.Tensor) -> Batch:
        return batch_of(call_python(self._read, [piece, index], dtypes_of(self._columns)), self._columns)

    def start_tf(self, piece: tf.Tensor) -> tf.Tensor:
        return call_python(self._start, [piece], [tf.int64])[0][0]

    def _start(self, piece: np.ndarray) -> np.ndarray:
        self._keep_open(int(piece), 0, one_ahead(self._pieces.blocks(int(piece))))
        return np.array([piece], np.int64)

    def _read(self, piece: int, index: int) -> list[Any]:
        piece, index = int(piece), int(index)
        with self._lock:
            blocks = self._open.pop((piece, index), None)
        blocks = blocks or itertools.islice(self._pieces.blocks(piece), index, None)
        try:
            block = next(blocks, None)
        except Error:
            # tf.data fills a batch before it reports an error, so the piece must end here and not fail again and again.
            self._keep_open(piece, index + 1, iter(()))
            raise
        if block:
            self._keep_open(piece, index + 1, blocks)
        return arrays_of(block or ragged.block_of([], self._columns), self._columns)

    def _keep_open(self, piece: int, index: int, blocks: Iterator[Block]) -> None:
        with self._lock:
            self._open[piece, index] = blocks
            if len(self._open) > 4 * _OPEN_PIECES + PIECES_AHEAD:  # Left by iterators that were dropped.
                del self._open[next(iter(self._open))]
