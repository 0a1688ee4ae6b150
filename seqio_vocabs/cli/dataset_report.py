"""Prints what a deterministic dataset holds: a step with its rows' documents, and each Task's size and epochs."""

import dataclasses
import types
from typing import Any

from seqio_vocabs.cli import rows, terminal
from seqio_vocabs.core.errors import DataError
from seqio_vocabs.deterministic.dataset import RowSource
from seqio_vocabs.deterministic.steps import locate


def print_step(dataset: RowSource, step: int, vocabulary: Any) -> None:
    run = dataset._run
    if step >= (dataset.count_steps() or step + 1):
        raise DataError(f"There is no step {step:,}.", f"The last is {(dataset.count_steps() or 0) - 1:,}.")
    phase, first = run.phases[run.phase_at(step)], locate(dataset._timeline, step, None)[1]
    print(f"Step {step:,}, with the seed {run.seed} and the lengths {dict(phase.lengths)}")
    # Any id may be a real token, so the rows are padded with one that isn't.
    shown = dataset
    if run.rows.pad_id != rows.PADDING:
        shown = RowSource(dataclasses.replace(run, rows=dataclasses.replace(run.rows, pad_id=rows.PADDING)))
    batch = shown.batch(step)
    features = dict.fromkeys([*run.tasks[0].features, "targets"], types.SimpleNamespace(vocabulary=vocabulary))
    rows.print_shapes(batch)
    for place, origins in enumerate(filter(None, shown.origins_at(step))):
        rows.print_row(f"Row {first + place:,}", {name: values[place] for name, values in batch.items()}, features)
        terminal.print_table(
            (
                f"  {x.task}",
                f"document {x.document:,}",
                f"tokens {x.start:,} to {x.end:,}",
                f"epoch {x.epoch:,}",
                shown.source_file(x) or "",
            )
            for x in origins
        )
    print()


def print_counts(dataset: RowSource) -> None:
    counts = dataset.counts()
    names = list(next(iter(counts.values())))
    print("In one epoch:")
    heading = "Task", *(name.replace("_", " ") for name in names)
    terminal.print_table([heading, *((task, *of_task.values()) for task, of_task in counts.items())])


def print_progress(dataset: RowSource, steps: int) -> None:
    if steps > (dataset.count_steps() or steps):
        raise DataError(f"The dataset has only {dataset.count_steps():,} steps.", "Pass a smaller --steps.")
    progress = dataset.progress(steps)
    total = max(sum(of_task["tokens"] for of_task in progress.values()), 1)
    print(f"Up to step {steps:,}, the run takes:")
    lines = (
        (task, int(of_task["tokens"]), f"{of_task['tokens'] / total:.1%}", f"{of_task['epochs']:,.2f}")
        for task, of_task in progress.items()
    )
    terminal.print_table([("Task", "tokens", "share", "epochs"), *lines])
