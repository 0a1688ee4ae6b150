"""One Task's rows, epoch after epoch."""

import functools
from collections.abc import Iterator
from typing import Any

import numpy as np

from seqio_vocabs.core import hashing
from seqio_vocabs.core.errors import DataError
from seqio_vocabs.core.once import lazy, once
from seqio_vocabs.deterministic.examples import Examples
from seqio_vocabs.deterministic.layout import Layout, Settings
from seqio_vocabs.packing import plans
from seqio_vocabs.packing.features import Rows, rows_of

# Under a shuffle by blocks: a block's size, and how many of best fit's windows it holds.
_BLOCK_TOKENS = 1 << 20
_WINDOWS_PER_BLOCK = 8
_FEWEST_WINDOW_ROWS = 16


class Epochs:
    """`lanes` is None for a shuffle of everything, 0 for none, and otherwise how many blocks are read by turns."""

    def __init__(self, examples: Examples, lanes: int | None) -> None:
        self.examples, self._lanes = examples, lanes
        self._rooms = tuple(examples.format.rooms.values())

    def __reduce__(self) -> tuple[Any, ...]:
        return Epochs, (self.examples, self._lanes)

    @lazy
    def layout(self) -> Any:
        """By the draw."""
        return once(self._lay_out)

    def _lay_out(self, draw: int) -> Layout:
        examples, rows = self.examples, plans.window_rows(np.array(self._rooms))
        if self._lanes:
            guess = int(examples.documents.arrays["bytes"].sum(dtype=np.int64)) // 2 // self._lanes
            rows = min(
                max(min(guess, _BLOCK_TOKENS) // sum(self._rooms) // _WINDOWS_PER_BLOCK, _FEWEST_WINDOW_ROWS), rows
            )
        settings = Settings(examples.format.packing, self._rooms, examples.mixes, rows)
        layout = Layout(examples.facts(draw), lambda: examples.sizes(draw), settings, examples.is_large)
        if not layout.rows:
            raise DataError(f"Task {examples.task_name} has no example at these lengths.", "Raise them.")
        return layout

    def first_row(self, epoch: int) -> int:
        cycles, rest = divmod(epoch, self.examples.draws)
        rows = [self.layout(draw).rows for draw in range(self.examples.draws if cycles else rest)]
        return cycles * sum(rows) + sum(rows[:rest])

    def _by_epoch(self, numbers: np.ndarray) -> Iterator[tuple[int, np.ndarray, np.ndarray]]:
        """Each epoch that has some of these rows, which of them those are, and where they lie in its layout."""
        firsts, draws = [0], self.examples.draws
        while len(firsts) <= draws and firsts[-1] <= numbers.max():
            firsts.append(firsts[-1] + self.layout(len(firsts) - 1).rows)
        cycles, rest = np.divmod(numbers, firsts[-1])
        within = np.searchsorted(firsts, rest, "right") - 1
        epochs, places = cycles * draws + within, rest - np.array(firsts)[within]
        for epoch in np.unique(epochs).tolist():
            own = np.flatnonzero(epochs == epoch)
            yield epoch, own, places[own]

    def _key(self, purpose: str, epoch: int) -> np.uint64:
        return hashing.key_of(int(self.examples.key), purpose, epoch)

    def _shuffled(self, places: np.ndarray, epoch: int) -> tuple[np.ndarray, np.ndarray | None]:
        """The layout's rows at these places of an epoch. Under a shuffle by blocks, also the blocks that hold them."""
        count, key = self.layout(epoch % self.examples.draws).rows, self._key("rows", epoch)
        if not self._lanes:
            return hashing.shuffled_all(key, places, count) if self._lanes is None else places, None
        # Row n of the order comes from lane n % lanes, which goes through one block after another.
        rounds = -(-count * sum(self._rooms) // (self._lanes * _BLOCK_TOKENS))
        size = count // (self._lanes * rounds)
        if not size:
            return hashing.shuffled_all(key, places, count), None
        # The rows that fill no block lie at the end, and are read one by one.
        blocks, is_left = self._lanes * rounds, places >= self._lanes * rounds * size
        turn, lane = np.divmod(np.where(is_left, 0, places), self._lanes)
        firsts = hashing.shuffled_all(key, turn // size * self._lanes + lane, blocks) * size
        rows = hashing.shuffled_in_groups(
            self._key("blocks", epoch), firsts + turn % size, np.arange(blocks + 1) * size
        )
        return np.where(is_left, places, rows), np.unique(firsts[~is_left])[:, None] + [0, size]

    def _slots(self, rows: np.ndarray, epoch: int) -> Any:
        return self.layout(epoch % self.examples.draws).slots(rows, self._key("slots", epoch))

    def _documents_in(self, first: int, end: int, epoch: int) -> np.ndarray:
        return np.unique(self.examples.parts(self._slots(np.arange(first, end), epoch)[0], epoch).documents)

    def read(self, numbers: np.ndarray) -> Iterator[tuple[np.ndarray, Rows]]:
        """Some of the rows at a time, with their places among `numbers`."""
        for epoch, own, places in self._by_epoch(numbers):
            rows, blocks = self._shuffled(places, epoch)
            if blocks is not None and len(blocks):
                draw = epoch % self.examples.draws
                self.examples.documents.hold(
                    {(draw, a, b): functools.partial(self._documents_in, a, b, epoch) for a, b in blocks.tolist()}
                )
            examples, segments = self._slots(rows, epoch)
            yield own, rows_of(self.examples.read(examples, epoch), segments, self.examples.format)

    def origins(self, number: int) -> list[tuple[int, int, int, int]]:
        """Of each part of a row: the document, the start and the end among its tokens, and the epoch."""
        epoch, _, places = next(self._by_epoch(np.array([number])))
        examples, segments = self._slots(self._shuffled(places, epoch)[0], epoch)
        _, documents, starts, lengths = self.examples.parts(examples, epoch)
        ends = starts + lengths
        if segments.starts is not None:
            starts, ends = starts + segments.starts, np.minimum(starts + segments.ends, ends)
        return [(*part, epoch) for part in zip(documents.tolist(), starts.tolist(), ends.tolist(), strict=True)]
