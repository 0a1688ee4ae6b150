"""A `seqio.Mixture`'s rates as plain values, and the sizes that they may be taken from."""

from collections.abc import Mapping
from typing import Any

import seqio

from seqio_vocabs.cache.recipes.rates import Rates
from seqio_vocabs.core.errors import DataError
from seqio_vocabs.seqio_adapters.registering.view_task import ViewTask
from seqio_vocabs.seqio_adapters.stream.counting import measure


def size_of(member: seqio.Task | seqio.Mixture, unit: str) -> int:
    """A Task's records or their tokens, in "train" if it has that. A Mixture's size is that of its Tasks."""
    total = 0
    for task in seqio.get_subtasks(member):
        split = "train" if "train" in task.splits else task.splits[0]
        if isinstance(task, ViewTask):
            total += getattr(task.size, unit)
        elif unit == "tokens":
            total += measure(task, split, None).tokens
        elif task.supports_caching and task.cache_dir:
            total += task.get_cached_stats(split)["examples"]
        else:
            total += task.num_input_examples(split) or measure(task, split, None).examples
    return total


def has_split(member: seqio.Task | seqio.Mixture, split: str) -> bool:
    """A View has the splits of its caches, which show only when it is opened."""
    return any(split in task.splits or isinstance(task, ViewTask) for task in seqio.get_subtasks(member))


def rates_of(mixture: seqio.Mixture, split: str) -> Rates:
    """The rates of those of its members that have the split."""
    members = mixture._task_map
    given = getattr(mixture, "given_rates", None) or mixture.rate_per_task_name
    by_member = {name: rate(members[name]) if callable(rate) else rate for name, rate in given.items()}
    used = {name: float(rate) for name, rate in by_member.items() if rate and has_split(members[name], split)}
    if not used:
        raise DataError(
            f"No Task with a rate in Mixture {mixture.name} has the split {split!r}.", "Pass another split."
        )
    inner = {name: rates_of(members[name], split) for name in used if isinstance(members[name], seqio.Mixture)}
    # A budget is about the training data.
    budget = getattr(mixture, "budget", None) if split == "train" else None
    return Rates(used, getattr(mixture, "unit", "examples"), inner, budget, getattr(mixture, "_size_power", 0))


def example_shares(mixture: seqio.Mixture, split: str, lengths: Mapping[str, Any] | None) -> dict[seqio.Task, float]:
    """Each Task's share of the examples that a stream reads at these lengths."""
    tasks = {task.name: task for task in mixture.tasks}
    shares = rates_of(mixture, split).example_shares(lambda name: measure(tasks[name], split, lengths))
    return {tasks[name]: share for name, share in shares.items()}
