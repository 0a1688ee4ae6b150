"""Prints what a deterministic dataset holds: a step with its rows' documents, and each Task's size and epochs."""

import dataclasses
import types
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from seqio_vocabs.cache.recipes.rates import Rates
from seqio_vocabs.cache.store.columns import BUILT_IN
from seqio_vocabs.cli import rows, terminal
from seqio_vocabs.core.errors import DataError
from seqio_vocabs.deterministic.dataset import RowSource
from seqio_vocabs.deterministic.steps import locate

_SAMPLED_TOKENS = 1 << 18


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
                _place_of(shown.record(x)),
            )
            for x in origins
        )
    print()


def _place_of(record: dict[str, Any]) -> str:
    words = [record["file"], record["record"] and f"record {record['record']:,}"]
    words += (f"{name}={value!r:.60}" for name, value in record.items() if name not in BUILT_IN)
    return ", ".join(filter(None, words))


def print_counts(dataset: RowSource) -> None:
    counts = dataset.counts()
    names = list(next(iter(counts.values())))
    print("In one epoch:")
    heading = "Task", *(name.replace("_", " ") for name in names)
    terminal.print_table([heading, *((task, *of_task.values()) for task, of_task in counts.items())])
    if len(counts) > 1:
        timeline = dataset._timeline
        shares = zip(counts.items(), timeline.state(0).schedule.shares, strict=True)
        rates = {name: float(share) * sizes["tokens"] / sizes["rows"] for (name, sizes), share in shares}
        total = sum(counts[name]["tokens"] for name, rate in rates.items() if rate)
        print(f"\nThe mix, in a run of as many tokens as it has ({total:,}):")
        taken = {name: total * rate / sum(rates.values()) for name, rate in rates.items()}
        _print_tree(dataset, {name: {"tokens": x, "epochs": x / counts[name]["tokens"]} for name, x in taken.items()})


def print_progress(dataset: RowSource, steps: int) -> None:
    if steps > (dataset.count_steps() or steps):
        raise DataError(f"The dataset has only {dataset.count_steps():,} steps.", "Pass a smaller --steps.")
    print(f"Up to step {steps:,}, the run takes:")
    _print_tree(dataset, dataset.progress(steps))


def _print_tree(dataset: RowSource, progress: Mapping[str, Mapping[str, float]]) -> None:
    """Each member of the mix, with its size, what the run takes of it, and its shares of the tokens and of the loss."""
    run = dataset._run
    data = {task.name: task.data for task in run.tasks}
    taken = {name: of_task["tokens"] for name, of_task in progress.items()}
    with_loss = {name: x and x * _share_with_loss(dataset, name) for name, x in taken.items()}

    def line(label: str, names: list[str]) -> tuple[object, ...]:
        tokens = sum(data[name].tokens for name in names)
        shares = (f"{sum(x[name] for name in names) / (sum(x.values()) or 1):.1%}" for x in (taken, with_loss))
        epochs = sum(progress[name]["epochs"] * (data[name].tokens / tokens if tokens else 1) for name in names)
        documents = sum(data[name].chosen_count for name in names)
        return label, documents, tokens, round(sum(taken[name] for name in names)), *shares, f"{epochs:,.2f}"

    def lines_of(rates: Rates, indent: str) -> Iterator[tuple[object, ...]]:
        for name in (name for name in rates.by_name if name in data or name in rates.inner):
            inner = rates.inner.get(name)
            yield line(indent + name, list(dict.fromkeys(inner.task_names())) if inner else [name])
            yield from lines_of(inner, f"{indent}  ") if inner else ()

    first = run.phases[0].rates
    later = [line(name, [name]) for name in data if name not in {*first.by_name, *first.task_names()}]
    heading = "Task", "documents", "tokens", "tokens taken", "share", "share of the loss", "epochs"
    terminal.print_table([heading, *lines_of(first, ""), *later])


def _share_with_loss(dataset: RowSource, name: str) -> float:
    """Of a Task's tokens, by the weights in its first rows."""
    number = dataset.task_names.index(name)
    phase = next(phase for phase in dataset._run.phases if name in phase.rates.task_names())
    epochs = dataset._timeline.epochs(number, phase)
    count = min(epochs.layout(0).rows, max(_SAMPLED_TOKENS // sum(phase.lengths.values()), 16))
    batch = epochs.read(np.arange(count), 0, None, None)
    weights = sum(float(batch[feature].sum()) for feature in dataset._model_features(batch, "decoder_loss_weights"))
    return weights / max(epochs.tokens_before(count, 0), 1)
