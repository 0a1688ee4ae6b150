"""Draws batches of examples from many Tasks' NumPy streams, as a pure function of a small state that tf.data saves."""

import math
import threading
from collections.abc import Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import numpy as np
import tensorflow as tf

from seqio_vocabs.core import hashing, ragged, storage
from seqio_vocabs.core.ragged import Block, Column
from seqio_vocabs.graph.callbacks import call_python
from seqio_vocabs.objectives.base import LOSS_MASK
from seqio_vocabs.seqio_adapters.stream.batches import Batch, Dataset, no_autograph, size_of
from seqio_vocabs.seqio_adapters.stream.columns import arrays_of, batch_of, dtypes_of
from seqio_vocabs.seqio_adapters.stream.numpy_stream import BufferId, NumpyStream
from seqio_vocabs.seqio_adapters.stream.provenance import IS_SEQUENCE

# With more Tasks than this, a Task's next buffer is made only once half of this one is used, to save memory.
FEW_TASKS = 32
_BATCH_BYTES = 2 << 20
_FIRST_BATCH, _LARGEST_BATCH = 64, 16384


class _Buffer:
    def __init__(self, place: BufferId, block: Block | None) -> None:
        self.place, self.block = place, block or {}
        self.count = ragged.count(block) if block else 0
        self._splits = {name: [ragged.offsets(lengths) for lengths in flat[1:]] for name, flat in self.block.items()}

    def cut(self, start: int, end: int) -> Block:
        block = {}
        for name, (values, *axes) in self.block.items():
            low, high, lengths = start, end, []
            for axis_lengths, splits in zip(axes, self._splits[name], strict=True):
                lengths.append(axis_lengths[low:high])
                low, high = splits[low], splits[high]
            block[name] = [values[low:high], *lengths]
        return block


class Mixer:
    """The state is the seed, the batch's number and size, and each Task's buffer and how much of that is used."""

    def __init__(
        self,
        streams: Sequence[NumpyStream],
        shares: Sequence[float],
        columns: Mapping[str, Column],
        num_epochs: int | None,
    ) -> None:
        self._streams, self._columns = streams, columns
        self._bounds, self._end_epoch = np.cumsum(shares)[:-1] / sum(shares), num_epochs or math.inf
        self._pool = ThreadPoolExecutor(min(storage.count_cores(), 16), "seqio_vocabs")
        self._buffers: list[dict[Any, Future[_Buffer]]] = [{} for _ in streams]
        self._lock = threading.Lock()

    def batches(self, seed: int) -> Dataset:
        def step(state: tf.Tensor, _: tf.Tensor) -> tuple[tf.Tensor, Batch]:
            new, *tensors = call_python(self._step, [state], [tf.int64, *dtypes_of(self._columns)])
            return tf.ensure_shape(new, state.shape), batch_of(tensors, self._columns)

        start = tf.constant([seed, 0, _FIRST_BATCH, *[0] * 4 * len(self._streams)], tf.int64)
        batches = Dataset.counter().scan(start, no_autograph(step))
        return batches.take_while(no_autograph(lambda batch: size_of(batch) > 0))

    def _buffer(self, task: int, place: BufferId, seed: int) -> Future[_Buffer]:
        def make() -> _Buffer:
            stream = self._streams[task]
            found, block = stream.buffer(place, seed, self._end_epoch)
            if block and IS_SEQUENCE in self._columns:
                is_sequence = stream.recipe.objective._is_sequence(stream.recipe.tokenizer)
                block = block | {IS_SEQUENCE: [np.full(ragged.count(block), is_sequence)]}
            return _Buffer(found, block and conform(block, self._columns))

        known = self._buffers[task]
        if (seed, place) not in known:
            for old in list(known)[:-1]:
                del known[old]
            known[seed, place] = self._pool.submit(make)
        return known[seed, place]

    def _step(self, state: np.ndarray) -> list[Any]:
        state = state.copy()
        (seed, number, size), places = state[:3].tolist(), state[3:].reshape(-1, 4)
        drawn = self._bounds.searchsorted(
            hashing.uniform(hashing.mixed(hashing.key_of(seed, number), np.arange(size))), "right"
        )
        tasks, counts = (found.tolist() for found in np.unique(drawn, return_counts=True))
        with self._lock:
            for task in tasks:
                self._buffer(task, BufferId(*places[task, :3].tolist()), seed)
            taken = [self._take(task, count, places[task], seed) for task, count in zip(tasks, counts, strict=True)]
        got = np.array([sum(map(ragged.count, parts)) for parts in taken], np.int64)
        # Each draw gets its Task's next example. As in SeqIO, the Mixture ends when a Task is drawn that has none left.
        order, ranks = np.argsort(drawn, kind="stable"), np.empty(size, np.int64)
        ranks[order] = ragged.ranges(np.zeros(len(tasks), np.int64), np.array(counts, np.int64))
        task_places = np.searchsorted(tasks, drawn)
        end = int(np.append(np.flatnonzero(ranks >= got[task_places]), size)[0])
        parts = [part for parts in taken for part in parts] or [ragged.block_of([], self._columns)]
        block = ragged.take_rows(ragged.concatenate(parts), (ragged.offsets(got)[task_places] + ranks)[:end])
        size_in_bytes = sum(sum(map(len, x)) if x.dtype == object else x.nbytes for x, *_ in block.values())
        next_size = min(max(size * _BATCH_BYTES // max(size_in_bytes, 1), 1), 4 * size, _LARGEST_BATCH)
        state[1:3] = number + 1, next_size if 0 < size == end else 0
        return [state, *arrays_of(block, self._columns)]

    def _take(self, task: int, count: int, position: np.ndarray, seed: int) -> list[Block]:
        """Takes a Task's next examples, and advances `position`."""
        parts = []
        while count:
            buffer, used = self._buffer(task, BufferId(*position[:3].tolist()), seed).result(), int(position[3])
            if not buffer.count:
                break
            end, following = min(used + count, buffer.count), buffer.place._replace(block=buffer.place.block + 1)
            parts.append(buffer.cut(used, end))
            if len(self._streams) <= FEW_TASKS or 2 * end > buffer.count:
                self._buffer(task, following, seed)
            position[:] = (*following, 0) if end == buffer.count else (*position[:3], end)
            count -= end - used
        return parts


def conform(block: Block, columns: Mapping[str, Column]) -> Block:
    """Gives a batch the Mixture's columns. Plain text gets loss on every token."""
    if LOSS_MASK in columns and LOSS_MASK not in block:
        block = block | {LOSS_MASK: [np.ones(len(block["targets"][0]), np.int32), block["targets"][1]]}
    return {
        name: [block[name][0] if dtype == "string" else block[name][0].astype(dtype, copy=False), *block[name][1:]]
        for name, (dtype, _) in columns.items()
    }
