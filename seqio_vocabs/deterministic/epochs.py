"""One Task's rows under one set of settings, epoch after epoch. A place is a row's position in its epoch's order."""

import functools
import itertools
from collections.abc import Hashable, Iterator
from typing import Any, NamedTuple

import numpy as np

from seqio_vocabs.core import hashing
from seqio_vocabs.core.errors import DataError
from seqio_vocabs.core.once import once_per_owner
from seqio_vocabs.deterministic.examples import NO_DOCUMENTS, Examples
from seqio_vocabs.deterministic.layout import Layout, LayoutSettings
from seqio_vocabs.deterministic.spans import Parts
from seqio_vocabs.objectives.packing import plans
from seqio_vocabs.objectives.packing.features import RowArrays, Segments, count_target_bytes, model_features

# Under a shuffle by blocks: a block's size, and how many of best fit's windows it holds.
_BLOCK_TOKENS = 1 << 20
_WINDOWS_PER_BLOCK = 8
_FEWEST_WINDOW_ROWS = 16
_ROWS_AT_ONCE = 1 << 16
_REMEMBERED_PLACES = 64


class BlockReader(NamedTuple):
    """Under a shuffle by blocks, what is known of whoever asks for some rows.

    Attributes:
        is_own: For each row, whether the reader will ask for most of that row's block.
        blocks: How many blocks it has open at a time.
    """

    is_own: np.ndarray
    blocks: int


class Epochs:
    def __init__(self, examples: Examples, open_blocks: int | None, order_version: int = 1) -> None:
        """`open_blocks` is None for a shuffle of everything, 0 for none, and else how many blocks take turns."""
        self.examples, self.open_blocks, self._order_version = examples, open_blocks, order_version
        self._capacity = tuple(examples.format.capacity.values())
        # By epoch and place, the tokens before that place.
        self._tokens_before: dict[tuple[int, int], int] = {}
        # By a place's turn among the open blocks, the last place that was read by its number.
        self._last_read: dict[int, int] = {}

    def layout(self, epoch: int) -> Layout:
        return self._layout(epoch % self.examples.draws)

    @once_per_owner
    def _layout(self, draw: int) -> Layout:
        examples, rows = self.examples.of_epoch(draw), plans.window_rows(np.array(self._capacity))
        if self.open_blocks:
            guess = (
                examples.documents.total_bytes
                * examples.data.chosen_count
                // examples.data.count
                // 2
                // self.open_blocks
            )
            per_block = min(guess, _BLOCK_TOKENS) // sum(self._capacity)
            rows = min(max(per_block // _WINDOWS_PER_BLOCK, _FEWEST_WINDOW_ROWS), rows)
        format = examples.format
        settings = LayoutSettings(format.packing, self._capacity, examples.mixes, rows, format.max_segments or 0)
        layout = Layout(examples.shelf, examples.sizes_key(draw), lambda: examples.sizes(draw), settings)
        if not layout.rows and not examples.part:
            hint = (
                "Exclude fewer of its documents, or give it the rate 0."
                if len(examples.excluded)
                else "Raise the lengths."
            )
            raise DataError(f"Task {examples.task_name} has no example at the lengths {dict(examples.lengths)}.", hint)
        return layout

    def over(self, examples: Examples) -> "Epochs":
        """Returns the epochs of other examples, in the same kind of order."""
        return self if examples is self.examples else Epochs(examples, self.open_blocks, self._order_version)

    def remainder_of(self, old: "Epochs", epoch: int, place: int) -> "Epochs":
        """Returns rows like these, made of what `old` hadn't given before that place in an epoch."""

        before, after = old.examples.of_epoch(epoch), self.examples.of_epoch(epoch)

        def given() -> Iterator[Parts]:
            # In the layout's order, the arrays are read from front to back.
            rows = np.sort(np.concatenate([np.zeros(0, np.int64), *old._rows_between(0, place, epoch)]))
            for first in range(0, len(rows), _ROWS_AT_ONCE):
                yield before.given(*old._slots(rows[first : first + _ROWS_AT_ONCE], epoch), epoch)

        return self.over(after.remainder_of(before, epoch, old._key_of_place(epoch, place), given))

    def _key_of_place(self, epoch: int, place: int) -> list[Any]:
        """With the examples' `sizes_key`, all that decides which rows come before that place."""
        return [int(self.examples.key), self.open_blocks, self.examples.mixes, self._order_version, epoch, place]

    def sum_before(self, epoch: int, what: str) -> int:
        """The "rows" or the "tokens" of all the epochs before this one."""
        cycles, rest = divmod(epoch, self.examples.draws)
        each = [getattr(self.layout(draw), what) for draw in range(self.examples.draws if cycles else rest)]
        return cycles * sum(each) + sum(each[:rest])

    def find(self, numbers: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The epoch and the place of each of these rows, which are counted from the start of epoch 0."""
        firsts, draws = [0], self.examples.draws
        while len(firsts) <= draws and firsts[-1] <= numbers.max():
            firsts.append(firsts[-1] + self.layout(len(firsts) - 1).rows)
        cycles, rest = np.divmod(numbers, firsts[-1])
        within = np.searchsorted(firsts, rest, "right") - 1
        return cycles * draws + within, rest - np.array(firsts)[within]

    def _key(self, purpose: str, epoch: int) -> np.uint64:
        return hashing.key_of(int(self.examples.key), purpose, epoch)

    def count_blocks(self, epoch: int) -> tuple[int, int, int]:
        """Under a shuffle by blocks: how many there are, the rows that each has at least, and the rows left over."""
        rows, open_blocks = self.layout(epoch).rows, self.open_blocks or 1
        blocks = open_blocks * max(-(-rows * sum(self._capacity) // (open_blocks * _BLOCK_TOKENS)), 1)
        return blocks, rows // blocks, rows % blocks

    def _block_starts(self, epoch: int) -> np.ndarray:
        """From order version 2 on, blocks from all over have one of the rows that are left over."""
        blocks, size, left = self.count_blocks(epoch)
        numbers = np.arange(blocks + 1)
        return numbers * size + (numbers * left // blocks if self._order_version > 1 else 0)

    def places_of(self, document: int, epoch: int) -> np.ndarray:
        """Those of the epoch's rows that hold any of a document. It undoes `_slots` and `_shuffled`."""
        layout, examples, key = self.layout(epoch), self.examples.of_epoch(epoch), self._key("rows", epoch)
        held = examples.holding(document, epoch) if document < examples.data.count else NO_DOCUMENTS
        rows, (blocks, size, left) = layout.rows_of(held, self._key("slots", epoch)), self.count_blocks(epoch)
        if not self.open_blocks or not size:
            return rows if self.open_blocks == 0 else hashing.shuffled_all(key, rows, layout.rows, undoes=True)
        starts = self._block_starts(epoch)
        in_order = hashing.shuffled_in_groups(self._key("blocks", epoch), rows[rows < starts[-1]], starts, undoes=True)
        block = starts.searchsorted(in_order, "right") - 1
        (group, turn), within = (
            np.divmod(hashing.shuffled_all(key, block, blocks, undoes=True), self.open_blocks),
            in_order - starts[block],
        )
        last = hashing.shuffled_all(
            self._key("last rows", epoch), block[within == size] * left // blocks, left, undoes=True
        )
        places = ((group * size + within) * self.open_blocks + turn)[within < size]
        return np.concatenate([places, blocks * size + last, rows[rows >= starts[-1]]])

    def _shuffled(self, places: np.ndarray, epoch: int) -> tuple[np.ndarray, np.ndarray | None]:
        """The layout's rows at these places. Under a shuffle by blocks, also where each one's block lies."""
        count, key = self.layout(epoch).rows, self._key("rows", epoch)
        if self.open_blocks == 0:
            return places, None
        blocks, size, left = self.count_blocks(epoch)
        if not self.open_blocks or not size:
            return hashing.shuffled_all(key, places, count), None
        # The places take turns at the open blocks. When those are used up, others are opened.
        is_left = places >= blocks * size
        visit, turn = np.divmod(np.where(is_left, 0, places), self.open_blocks)
        chosen, within = hashing.shuffled_all(key, visit // size * self.open_blocks + turn, blocks), visit % size
        starts = self._block_starts(epoch)
        if self._order_version > 1 and left:  # The epoch ends with a random row of each of the larger blocks.
            larger = hashing.shuffled_all(self._key("last rows", epoch), places[is_left] - blocks * size, left)
            chosen[is_left], within[is_left] = -(-(larger + 1) * blocks // left) - 1, size
        rows = hashing.shuffled_in_groups(self._key("blocks", epoch), starts[chosen] + within, starts)
        # Version 1 ends each epoch with the rows that fill no block, in the source's order.
        rows = np.where(is_left, places, rows) if self._order_version == 1 else rows
        return rows, np.where(is_left[:, None], -1, starts[chosen[:, None] + [0, 1]])

    def _rows_between(self, first: int, end: int, epoch: int) -> Iterator[np.ndarray]:
        for start in range(first, end, 16 * _ROWS_AT_ONCE):
            yield self._shuffled(np.arange(start, min(start + 16 * _ROWS_AT_ONCE, end)), epoch)[0]

    def _slots(self, rows: np.ndarray, epoch: int) -> tuple[np.ndarray, Segments]:
        return self.layout(epoch).slots(rows, self._key("slots", epoch))

    def tokens_before(self, place: int, epoch: int) -> int:
        """The tokens in an epoch's rows before that place. It counts on from the nearest place that it knows."""
        layout = self.layout(epoch)
        known = {at: tokens for (known_epoch, at), tokens in list(self._tokens_before.items()) if known_epoch == epoch}
        known |= {0: 0, layout.rows: layout.tokens}
        near = min(known, key=lambda at: abs(at - place))
        between = sum(map(layout.count_tokens, self._rows_between(min(near, place), max(near, place), epoch)))
        tokens = known[near] + (between if place > near else -between)
        self._tokens_before = dict(list(self._tokens_before.items())[-_REMEMBERED_PLACES:]) | {(epoch, place): tokens}
        return tokens

    @once_per_owner
    def tokens_before_change(self, place: int, epoch: int) -> int:
        """`tokens_before` where a Stage has ended these rows. It is kept, so that no later start needs their layout."""
        examples = self.examples.of_epoch(epoch)
        key = ["tokens", examples.sizes_key(epoch % examples.draws), self._key_of_place(epoch, place)]
        kept = examples.shelf.keep(key, lambda: [{"tokens": np.array([self.tokens_before(place, epoch)])}])
        return int(kept["tokens"][0])

    def read(
        self, places: np.ndarray, epoch: int, reader: BlockReader | None, token_bytes: np.ndarray | None
    ) -> RowArrays:
        """The rows at these places. With `token_bytes`, they have "target_bytes" too."""
        rows, blocks = self._shuffled(places, epoch)
        if blocks is not None:
            self._hold(blocks, epoch, reader or self._guess_reader(places))
        numbers, segments = self._slots(rows, epoch)
        block, segments = self.examples.of_epoch(epoch).read(numbers, segments, epoch)
        found = model_features(block, segments, self.examples.format)
        if token_bytes is not None:
            begins = self.examples.begins_text(numbers, epoch)
            found["target_bytes"] = count_target_bytes(
                found, block, segments, self.examples.format, token_bytes, begins
            )
        return found

    def _guess_reader(self, places: np.ndarray) -> BlockReader:
        """A reader of single rows is taken to want a whole block once it has asked for two of its rows in turn."""
        open_blocks, is_own = self.open_blocks or 1, []
        for place in places.tolist():
            is_own.append(self._last_read.get(place % open_blocks) == place - open_blocks)
            self._last_read[place % open_blocks] = place
        return BlockReader(np.array(is_own), open_blocks)

    def _hold(self, blocks: np.ndarray, epoch: int, reader: BlockReader) -> None:
        """Fetches the reader's own blocks whole. Any other row is fetched by itself."""

        def documents_in(first: int, end: int) -> np.ndarray:
            return np.unique(
                self.examples.of_epoch(epoch).origins(*self._slots(np.arange(first, end), epoch), epoch).units
            )

        host_blocks = {tuple(block) for block in blocks[reader.is_own].tolist() if block[0] >= 0}
        name = id(self), epoch % self.examples.draws
        wanted: dict[Hashable, Any] = {
            (*name, *block): functools.partial(documents_in, *block) for block in sorted(host_blocks)
        }
        self.examples.of_epoch(epoch).documents.hold(wanted, reader.blocks)

    def origins(self, places: np.ndarray, epoch: int) -> list[list[tuple[int, int, int]]]:
        """Of each part of each of these rows: its document, and its start and end among that document's tokens."""
        numbers, segments = self._slots(self._shuffled(places, epoch)[0], epoch)
        bounds, documents, starts, lengths = self.examples.of_epoch(epoch).origins(numbers, segments, epoch)
        parts = list(zip(documents.tolist(), starts.tolist(), (starts + lengths).tolist(), strict=True))
        return [parts[first:end] for first, end in itertools.pairwise(bounds[segments.bounds].tolist())]
