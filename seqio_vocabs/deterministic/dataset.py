"""Rows by their number, and batches by their step."""

import dataclasses
import functools
import operator
from collections.abc import Iterator, Mapping, Sequence
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np

from seqio_vocabs.core import ragged, storage
from seqio_vocabs.core.errors import DataError
from seqio_vocabs.core.once import lazy
from seqio_vocabs.deterministic.batches import Batches
from seqio_vocabs.deterministic.epochs import Epochs
from seqio_vocabs.deterministic.layout import ORDER_VERSION
from seqio_vocabs.deterministic.schedule import MAX_ROWS, Schedule
from seqio_vocabs.identity import comparing
from seqio_vocabs.packing.features import Rows

RATES = "the rates, by the row at which they begin,"
_SCHEDULED_ROWS = 4096


class Origin(NamedTuple):
    task: str
    # Its number in the cache, which keeps the source's order, and which of its tokens these are.
    document: int
    start: int
    end: int
    epoch: int


@dataclasses.dataclass(frozen=True)
class Order:
    """All that decides the rows. It holds no data, so it pickles small."""

    tasks: Sequence[Epochs]
    # From each of these rows on, the Tasks' shares of the rows.
    changes: Sequence[tuple[int, Sequence[Fraction]]]
    num_epochs: int | None
    # What a saved state is compared by.
    facts: Mapping[str, Any]
    # The size of the batches that the changes or the blocks were laid out for.
    batch_size: int | None


class RowSource:
    """`DeterministicDataset` without its constructor, which needs SeqIO. A pickle of one opens as this."""

    def __init__(self, order: Order) -> None:
        self._order = order

    def __reduce__(self) -> tuple[Any, ...]:
        return RowSource, (self._order,)

    def __repr__(self) -> str:
        """Grain compares this with that of its saved state."""
        return f"DeterministicDataset({comparing.digest(self._order.facts)})"

    @lazy
    def _limits(self) -> list[int]:
        tasks, changes, epochs = self._order.tasks, self._order.changes, self._order.num_epochs
        used = [any(rates[index] for _, rates in changes) for index in range(len(tasks))]
        return [
            MAX_ROWS if epochs is None else task.first_row(epochs) * is_used
            for task, is_used in zip(tasks, used, strict=True)
        ]

    @lazy
    def _schedule(self) -> Any:
        schedule = Schedule(self._order.changes, self._limits)
        return functools.lru_cache(8)(lambda part: schedule.find(part * _SCHEDULED_ROWS, (part + 1) * _SCHEDULED_ROWS))

    @property
    def num_rows(self) -> int | None:
        """None if it is endless."""
        return None if self._order.num_epochs is None else sum(self._limits)

    def __len__(self) -> int:
        if self.num_rows is None:
            raise TypeError("An endless DeterministicDataset has no length. Pass num_epochs, or use its batches().")
        return self.num_rows

    def __bool__(self) -> bool:
        return True

    def _checked(self, index: Any) -> int:
        count = MAX_ROWS if self.num_rows is None else self.num_rows
        number = operator.index(index) + (count if index < 0 and self.num_rows else 0)
        if not 0 <= number < count:
            raise IndexError(f"There is no row {index}: the dataset has {count:,}.")
        return number

    def __getitem__(self, index: int) -> Rows:
        return self.__getitems__([index])[0]

    def __getitems__(self, indices: Sequence[int]) -> list[Rows]:
        """PyTorch's `DataLoader` calls this with a whole batch."""
        rows = self._read(np.array(list(map(self._checked, indices)), np.int64))
        return [dict(zip(rows, values, strict=True)) for values in zip(*rows.values(), strict=True)]

    def _find(self, numbers: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each row's Task, and its number among that Task's rows."""
        tasks, own = np.zeros_like(numbers), numbers.copy()
        parts, places = np.divmod(numbers, _SCHEDULED_ROWS)
        for part in np.unique(parts).tolist() if len(self._order.tasks) > 1 else ():
            is_in = parts == part
            tasks[is_in], own[is_in] = (found[places[is_in]] for found in self._schedule(part))
        return tasks, own

    def _read(self, numbers: np.ndarray) -> Rows:
        tasks, own = self._find(numbers)

        def read(task: int) -> list[tuple[np.ndarray, Rows]]:
            places = np.flatnonzero(tasks == task)
            return [(places[some], rows) for some, rows in self._order.tasks[task].read(own[places])]

        near = self._order.tasks[0].examples.documents.cache.folder
        parts = [part for found in storage.side_by_side(read, np.unique(tasks).tolist(), near) for part in found]
        rows = parts[0][1]
        if len(parts) > 1:
            order = np.argsort(np.concatenate([places for places, _ in parts]))
            rows = {name: np.concatenate([part[name] for _, part in parts])[order] for name in rows}
        return {
            name: x.astype(self._weights, copy=False) if name.endswith("loss_weights") else x
            for name, x in rows.items()
        }

    @lazy
    def _weights(self) -> type:
        features = (feature for task in self._order.tasks for feature in task.examples.features.values())
        return np.float32 if any(x.follows and x.dtype == "float32" for x in features) else np.int32

    def count_steps(self, batch_size: int) -> int | None:
        return None if self.num_rows is None else -(-self.num_rows // batch_size)

    def batch(self, step: int, batch_size: int, shard_info: Any = None) -> Rows:
        """This host's part of the global batch, which is the rows from `step * batch_size` on.

        A finite dataset's last batch is filled up with rows that have no loss.
        """
        return self.read_steps(step, 1, batch_size, shard_info)[0]

    def read_steps(self, first: int, count: int, batch_size: int, shard_info: Any = None) -> list[Rows]:
        """`batch` for several steps in a row, which is faster."""
        start, size = self.check_batches(batch_size, shard_info)
        if not 0 <= first <= first + count <= (self.count_steps(batch_size) or MAX_ROWS // batch_size):
            raise IndexError(f"There is no step {first}: the dataset has {self.count_steps(batch_size) or 'no end'}.")
        numbers = ragged.ranges(np.arange(first, first + count) * batch_size + start, np.full(count, size))
        is_padding = numbers >= (self.num_rows or MAX_ROWS)
        # Any row can stand in for padding. That of the step before lies in a block that this host has fetched.
        rows = self._read(np.where(is_padding, np.maximum(numbers - batch_size, 0), numbers))
        for name, values in rows.items() if is_padding.any() else ():
            pad_id = self._order.tasks[0].examples.format.pad_id
            values[is_padding] = b"" if values.dtype == object else pad_id if name.endswith("_tokens") else 0
        return [{name: x[step * size : (step + 1) * size] for name, x in rows.items()} for step in range(count)]

    def check_batches(self, batch_size: int, shard_info: Any) -> tuple[int, int]:
        """Where a host's part of a batch begins, and its size. `shard_info` is SeqIO's, or (index, count)."""
        host, hosts = (
            (shard_info.index, shard_info.num_shards) if hasattr(shard_info, "num_shards") else shard_info or (0, 1)
        )
        if batch_size < 1 or not 0 <= host < hosts or batch_size % hosts:
            raise DataError(
                f"Host {host} of {hosts} can't get an equal part of a batch of {batch_size}.",
                "Pass the size of the global batch, which the number of hosts must divide.",
            )
        if self._order.batch_size not in (None, batch_size):
            raise DataError(
                f"The dataset was made for batches of {self._order.batch_size}, not {batch_size}.", "Pass that."
            )
        return host * (batch_size // hosts), batch_size // hosts

    def batches(self, batch_size: int, shard_info: Any = None, start_step: int = 0) -> Batches:
        """An iterator over `batch`, which reads ahead and has `get_state` and `set_state`."""
        format, folder = self._order.tasks[0].examples.format, self._order.tasks[0].examples.documents.cache.folder
        tokens = self.check_batches(batch_size, shard_info)[1] * sum(format.rooms.values())
        return Batches(self, batch_size, shard_info, start_step, tokens, storage.local_path(folder) is None)

    def facts_at(self, step: int, batch_size: int) -> dict[str, Any]:
        """All that has decided the batches before `step`. Rates that change later may still be changed."""
        changes = [
            [row, comparing.digest(list(map(str, rates)))]
            for row, rates in self._order.changes
            if row < max(step * batch_size, 1)
        ]
        return {
            "order_version": ORDER_VERSION,
            **self._order.facts,
            "batch_size": batch_size,
            RATES: changes,
        }

    def origins(self, index: int) -> list[Origin]:
        """The Task and the documents in row `index`, in their order."""
        (task,), (number,) = self._find(np.array([self._checked(index)]))
        own = self._order.tasks[task]
        return [Origin(own.examples.task_name, *part) for part in own.origins(number)]

    def document(self, origin: Origin) -> dict[str, Any]:
        """The whole document as its cache holds it, with its kept fields."""
        examples = next(task.examples for task in self._order.tasks if task.examples.task_name == origin.task)
        return ragged.rows_of(examples.documents.read(np.array([origin.document])))[0]

    def counts(self) -> dict[str, dict[str, int]]:
        """By Task, what its first epoch holds and what it leaves out."""
        return dict(self._count_each())

    def _count_each(self) -> Iterator[tuple[str, dict[str, int]]]:
        for task in self._order.tasks:
            layout, names = task.layout(0), ("truncated_examples", "truncated_tokens", "dropped_examples")
            lost = dict(zip(names, task.examples.counts(), strict=True))
            yield (
                task.examples.task_name,
                {"rows": layout.rows, "examples": layout.examples, "tokens": layout.tokens, **lost},
            )
