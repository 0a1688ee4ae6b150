"""One Task's rows, from one change of its lengths or documents up to the next.

They begin with what the current epoch hasn't given yet, laid out anew, and go on with whole epochs.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from seqio_vocabs.core.once import lazy
from seqio_vocabs.deterministic.epochs import Epochs
from seqio_vocabs.deterministic.layout import Layout


class Position(NamedTuple):
    """Where a Task is: before the row at `place` in that epoch of `epochs`."""

    epochs: Epochs
    epoch: int
    place: int

    @property
    def begins_epoch(self) -> bool:
        return not self.place and not self.epochs.examples.part


class TaskRows:
    def __init__(
        self, whole: Epochs, first_row: int = 0, start: Position | None = None, restarts: bool = False
    ) -> None:
        """Begins such rows.

        Args:
            whole: The whole epochs under the new settings.
            first_row: How many rows the Task has had before.
            start: Where the Task was under the settings before.
            restarts: Whether to give up the rest of the current epoch.
        """
        self.whole, self.first_row = whole, first_row
        # The Task's row at which a later Stage has put other rows in the place of these, once that is known.
        self._end_row: int | None = None
        is_inside_epoch = start is not None and not start.begins_epoch
        # The first epoch that is given whole.
        self.first_epoch = start.epoch + is_inside_epoch if start else 0
        self._unfinished = start if is_inside_epoch and not restarts else None

    @lazy
    def _remainder(self) -> Epochs | None:
        return self.whole.remainder_of(*self._unfinished) if self._unfinished else None

    @property
    def remainder_layout(self) -> Layout | None:
        return self._remainder.layout(self.first_epoch - 1) if self._remainder else None

    @lazy
    def _remainder_rows(self) -> int:
        return self.remainder_layout.rows if self.remainder_layout else 0

    def end_of(self, num_epochs: int) -> int:
        """How many rows the Task has had once it has finished so many epochs."""
        if num_epochs < self.first_epoch:
            return self.first_row
        whole = self.whole.sum_before(num_epochs, "rows") - self.whole.sum_before(self.first_epoch, "rows")
        return self.first_row + self._remainder_rows + whole

    def find(self, rows: np.ndarray) -> Iterator[tuple[np.ndarray, Epochs, int, np.ndarray]]:
        """For each epoch that has some of these rows of the Task: which of them, the epoch, and their places in it."""
        numbers = rows - self.first_row
        if self._remainder and len(in_remainder := np.flatnonzero(numbers < self._remainder_rows)):
            yield in_remainder, self._remainder, self.first_epoch - 1, numbers[in_remainder]
        if len(later := np.flatnonzero(numbers >= self._remainder_rows)):
            before = self.whole.sum_before(self.first_epoch, "rows")
            epochs, places = self.whole.find(numbers[later] - self._remainder_rows + before)
            for epoch in np.unique(epochs).tolist():
                yield later[epochs == epoch], self.whole, epoch, places[epochs == epoch]

    def holding(self, document: int, first: int, end: int) -> Iterator[int]:
        """Those of the Task's rows from `first` up to `end` that hold any of a document."""
        while first < end:
            epochs, epoch, place = self.position_of(first)
            start = first - place
            yield from (row for row in (start + epochs.places_of(document, epoch)).tolist() if first <= row < end)
            first = start + epochs.layout(epoch).rows

    def position_of(self, row: int) -> Position:
        if row - self.first_row == self._remainder_rows:  # The whole epochs needn't be laid out for this.
            return Position(self.whole, self.first_epoch, 0)
        _, epochs, epoch, places = next(self.find(np.array([row])))
        return Position(epochs, epoch, int(places[0]))

    def end_at(self, row: int) -> Position:
        """Notes that other rows follow from this one on, and counts the tokens up to there while that is cheap."""
        self._end_row = row
        self._tokens_in_epoch(row)
        return self.position_of(row)

    def _tokens_in_epoch(self, row: int) -> int:
        epochs, epoch, place = self.position_of(row)
        count = epochs.tokens_before_change if row == self._end_row else epochs.tokens_before
        return count(place, epoch) if place else 0

    def tokens_before(self, row: int) -> int:
        """The tokens of these rows before that row of the Task."""
        epochs, epoch, _ = self.position_of(row)
        tokens = self._tokens_in_epoch(row)
        if epochs is self._remainder:
            return tokens
        tokens += self.remainder_layout.tokens if self.remainder_layout else 0
        if epoch > self.first_epoch:
            tokens += self.whole.sum_before(epoch, "tokens") - self.whole.sum_before(self.first_epoch, "tokens")
        return tokens

    def epochs_before(self, row: int, at_start: float) -> float:
        """How many epochs the Task has had before that row, by their tokens. It had `at_start` at `first_row`."""
        epochs, epoch, place = self.position_of(row)
        share = self._tokens_in_epoch(row) / max(epochs.layout(epoch).tokens, 1) if place else 0.0
        return at_start + share * (epoch + 1 - at_start) if epochs is self._remainder else epoch + share
