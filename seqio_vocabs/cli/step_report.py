"""Prints one step of a deterministic dataset, with the documents that its rows are made of."""

from collections.abc import Mapping
from typing import Any

from seqio_vocabs.cli import rows, terminal
from seqio_vocabs.core.errors import DataError
from seqio_vocabs.deterministic.dataset import RowSource


def print_step(dataset: RowSource, step: int, batch_size: int, features: Mapping[str, Any]) -> None:
    """`features` are the Task's."""
    if step >= (dataset.count_steps(batch_size) or step + 1):
        raise DataError(f"There is no step {step:,}.", f"The last is {(dataset.count_steps(batch_size) or 0) - 1:,}.")
    batch = dataset.batch(step, batch_size)
    rows.print_shapes(batch)
    for place, number in enumerate(range(step * batch_size, (step + 1) * batch_size)):
        if number == dataset.num_rows:
            break
        rows.print_row(f"Row {number:,}", {name: values[place] for name, values in batch.items()}, features)
        terminal.print_table(
            (f"  {x.task}", f"document {x.document:,}", f"tokens {x.start:,} to {x.end:,}", f"epoch {x.epoch:,}")
            for x in dataset.origins(number)
        )
    print()
