"""From a Mixture's rates, in examples or in tokens, to each Task's share of the examples."""

import numbers
from collections.abc import Callable, Mapping
from typing import Any

import seqio

from seqio_vocabs.core.errors import DataError
from seqio_vocabs.stream.counting import Size, measure

UNITS = ("examples", "tokens")


def name_of(member: Any) -> str:
    return member if isinstance(member, str) else member.name


def check_rates(mixture_name: str, rates: Mapping[str, Any]) -> None:
    is_number = [isinstance(rate, numbers.Real) and 0 <= float(rate) < float("inf") for rate in rates.values()]
    if not all(is_number) or not any(rates.values()):
        raise DataError(f"Mixture {mixture_name} has the rates {rates}.", "Pass numbers, 0 or more, and not all 0.")


def size_of(member: Any, unit: str) -> int:
    """A Task's records or their tokens, in "train" if it has that. A Mixture's size is that of its Tasks."""
    total = 0
    for task in seqio.get_subtasks(member):
        split = "train" if "train" in task.splits else task.splits[0]
        if unit == "tokens":
            total += measure(task, split, None).tokens
        elif task.supports_caching and task.cache_dir:
            total += task.get_cached_stats(split)["examples"]
        else:
            total += task.num_input_examples(split) or measure(task, split, None).examples
    return total


def example_shares(
    mixture: seqio.Mixture, split: str, size: Callable[[Any], Size], rates: Mapping[Any, float] | None = None
) -> dict[Any, float]:
    """By Task, adding up to 1. `rates` stand in for the Mixture's own. Tasks that lack the split get no share."""
    members = mixture._task_map
    if rates is None:
        own = {name: rate(members[name]) if callable(rate) else rate for name, rate in _given_rates(mixture).items()}
    else:
        check_rates(mixture.name, own := {name_of(member): rate for member, rate in rates.items()})
        if own.keys() != members.keys():
            raise DataError(
                f"New rates name {', '.join(own)}.", f"Give one for each of {', '.join(members)}; it may be 0."
            )
    shares: dict[Any, float] = {}
    for name, rate in own.items():
        if not rate or split not in members[name].splits:
            continue
        rate = float(rate)
        is_task = isinstance(members[name], seqio.Task)
        inner = {members[name]: 1.0} if is_task else example_shares(members[name], split, size)
        if getattr(mixture, "unit", None) == "tokens":
            if not (
                mean := sum(share * size(task).tokens / max(size(task).examples, 1) for task, share in inner.items())
            ):
                raise DataError(
                    f"{name} has no tokens, so it can't get its share of them.", "Check its data and the lengths."
                )
            rate /= mean
        for task, share in inner.items():
            shares[task] = shares.get(task, 0) + rate * share
    if not shares:
        raise DataError(f"No Task with a rate in Mixture {mixture.name} has the split {split!r}.", "Pass another.")
    total = sum(shares.values())
    return {task: share / total for task, share in shares.items()}


def _given_rates(mixture: seqio.Mixture) -> Mapping[str, Any]:
    return getattr(mixture, "given_rates", None) or mixture.rate_per_task_name
