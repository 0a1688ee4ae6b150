"""Prints a Task's first model batches, and what its examples are like."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import seqio
import tensorflow as tf

from seqio_vocabs.cli import record_report, rows, terminal
from seqio_vocabs.core.errors import DataError
from seqio_vocabs.objectives.encoding import encodes_in_graph
from seqio_vocabs.objectives.packing import plans
from seqio_vocabs.objectives.packing.format import mask_of
from seqio_vocabs.objectives.packing.framing import ExampleKind, row_format
from seqio_vocabs.seqio_adapters.converters.classes import Converter
from seqio_vocabs.seqio_adapters.registering import hook, rates
from seqio_vocabs.seqio_adapters.registering.task import BatchedTask
from seqio_vocabs.seqio_adapters.stream import counting
from seqio_vocabs.seqio_adapters.stream.encoding import engine_of
from seqio_vocabs.sources import remarks

_BINS = 8
_BAR_WIDTH = 40


class BatchReport:
    def __init__(
        self,
        task: seqio.Task | seqio.Mixture,
        lengths: Mapping[str, int],
        split: str,
        limit: int,
        converter: Converter,
        **options: Any,
    ) -> None:
        """Reads the first `limit` examples, once. `options` are those of `get_dataset`."""
        self._task, self._lengths, self._split, self._limit = task, lengths, split, limit
        self._is_cached = options.get("use_cached", False)
        # Conversations that are mixed with documents are measured as documents, which is off by a token at most.
        kind = min((one.kind for one in hook.facts_of(task)), key=lambda kind: kind.is_sequence, default=ExampleKind())
        self._format = format = row_format(converter._row_settings, lengths, task.output_features, kind)
        if any(task.output_features[name].rank != 1 for name in format.lengths):
            raise DataError(
                f"{task.name} has a list of texts in each example, which a model's batch can't hold.",
                "Join the texts into one with preprocess.",
            )
        examples = (
            task.get_dataset(format.example_lengths(lengths), split=split, num_epochs=1, **options).take(limit).cache()
        )

        def measurements(example: Mapping[str, tf.Tensor]) -> dict[str, Any]:
            firsts = {name: tf.concat([example[name][:1], [-1]], 0)[0] for name in format.lengths}
            return {"lengths": {name: tf.size(example[name]) for name in format.lengths}, "first_ids": firsts}

        if not (batches := list(examples.map(measurements).batch(limit).as_numpy_iterator())):
            raise DataError(
                f"{task.name} gives no example for the split {split!r}.",
                "Check the split's files, and that the lengths leave some examples.",
            )
        self._sizes = format.sizes(**batches[0])
        self._rows = converter(examples, lengths)

    def print_batches(self, count: int, batch_size: int) -> None:
        for recipe in (task.recipe for task in self._own_tasks()):
            # The others only tokenize a text, and leave nothing of it out.
            if not encodes_in_graph(recipe.objective, recipe.tokenizer):
                record_report.print_records(recipe, self._split, self._limit)
        for number, batch in enumerate(self._rows.batch(batch_size).take(count).as_numpy_iterator(), 1):
            print(f"Batch {number}")
            rows.print_shapes(batch)
            for row, values in enumerate(zip(*batch.values(), strict=True), 1):
                rows.print_row(f"Row {row}", dict(zip(batch, values, strict=True)), self._task.output_features)
            print()

    def print_statistics(self) -> None:
        count, format = len(self._sizes), self._format
        filled = learned = 0
        for batch in self._rows.batch(256).as_numpy_iterator():
            filled += len(next(iter(batch.values())))
            learned += sum(int(np.count_nonzero(x)) for name, x in batch.items() if name.endswith("loss_weights"))
        print(f"{'The first' if count == self._limit else 'All'} {count:,} examples fill {filled:,} rows.")
        self._print_best_fit(filled)
        columns = dict(zip(format.capacity, self._sizes.T, strict=True))
        if format.is_joined or any(mask_of(name) in self._task.output_features for name in format.decoders):
            tokens = sum(int(columns[name].sum()) for name in format.decoders)
            print(f"{learned / max(tokens, 1):.1%} of the decoder's {tokens:,} tokens have loss.")
        for name, length in format.capacity.items():
            _print_lengths("inputs and targets" if format.is_joined else name, columns[name], length, filled)
        self._print_losses()
        if isinstance(self._task, seqio.Mixture):
            self._print_shares()

    def _print_best_fit(self, filled: int) -> None:
        if self._format.packing == "sequential":
            capacity = np.array(list(self._format.capacity.values()))
            window = plans.window_rows(capacity)
            _, bounds = plans.best_fit(self._sizes, capacity, window, self._format.max_segments or 0)
            best = len(bounds) - 1
            if best < filled:
                print(f"With packing='best_fit' they would fill {best:,}, and save {1 - best / filled:.1%}.")

    def _own_tasks(self) -> list[BatchedTask]:
        return [task for task in seqio.get_subtasks(self._task) if isinstance(task, BatchedTask)]

    def _print_losses(self) -> None:
        if not (tasks := self._own_tasks()):
            return
        engines = " and ".join(sorted({engine_of(task.recipe) for task in tasks}))
        print(f"\nText is tokenized by the {engines} engine.", end="")
        counts = [task.counts() for task in tasks]
        examples, tokens, records, dropped = (
            sum(task_counts.get(name, 0) for task_counts in counts)
            for name in ("truncated_examples", "truncated_tokens", "dropped_records", "dropped_examples")
        )
        # The Tasks of a Mixture may read the same files.
        skipped = len({place for task in tasks for place in task.recipe.source.tally.skipped})
        skipped = max(skipped, *(task_counts["skipped_records"] for task_counts in counts))
        more = f", {records:,} records and {dropped:,} examples dropped" if records or dropped else ""
        print(f"\nSo far: {examples:,} examples truncated by {tokens:,} tokens, {skipped:,} records skipped{more}.")
        for task, of_task in zip(tasks, counts, strict=True):
            if left_out := remarks.counts_in(of_task):
                print(terminal.visible(f"{task.name}: {remarks.in_words(left_out)}"))

    def _print_shares(self) -> None:
        split, lengths = self._split, self._lengths
        shares = rates.example_shares(self._task, split, lengths)
        tokens = {task: x * counting.mean_length(task, split, lengths, self._limit) for task, x in shares.items()}
        with_loss = {task: x * self._share_with_loss(task) for task, x in tokens.items()}
        print()
        lines = (
            (task.name, *(f"{x[task] / (sum(x.values()) or 1):.1%}" for x in (shares, tokens, with_loss)))
            for task in shares
        )
        terminal.print_table([("Task", "examples", "tokens", "loss"), *lines])

    def _share_with_loss(self, task: seqio.Task) -> float:
        """Of the tokens in a Task's first examples, by their weights. Inputs have no loss."""
        names = [name for name in self._format.lengths if name != "inputs"]
        if "inputs" not in self._format.lengths and not any(mask_of(name) in task.output_features for name in names):
            return 1.0
        tokens = weights = 0.0
        examples = task.get_dataset(self._lengths, self._split, use_cached=self._is_cached, shuffle=False)
        for example in examples.take(self._limit).as_numpy_iterator():
            tokens += sum(len(example[name]) for name in self._format.lengths)
            weights += sum(example[mask_of(x)].sum() if mask_of(x) in example else len(example[x]) for x in names)
        return weights / max(tokens, 1)


def _print_lengths(name: str, sizes: np.ndarray, length: int, row_count: int) -> None:
    padding = 1 - sizes.sum() / max(row_count * length, 1)
    print(f"\n{name}: {sizes.mean():.1f} tokens on average; {padding:.1%} of each row of {length} is padding")
    step = -(-length // _BINS)
    counts = np.bincount(np.maximum(sizes - 1, 0) // step, minlength=-(-length // step)).tolist()
    terminal.print_table(
        (f"  up to {min((bin + 1) * step, length)}", n, "#" * -(-n * _BAR_WIDTH // max(counts)))
        for bin, n in enumerate(counts)
    )
