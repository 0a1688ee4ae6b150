"""From a Mixture's rates, in examples or in tokens, to each Task's share of the examples."""

import dataclasses
import math
import numbers
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from seqio_vocabs.core.errors import DataError

UNITS = ("examples", "tokens")


class Size(NamedTuple):
    """What one epoch of a Task holds."""

    examples: int
    tokens: int


class Budget(NamedTuple):
    """A run takes `tokens` tokens in all, and no Task may repeat more than `max_epochs` times in that."""

    tokens: float
    max_epochs: float


@dataclasses.dataclass(frozen=True)
class Rates:
    """A Mixture as plain values.

    Attributes:
        by_name: The rate of each member, which is a Task or one of `inner`.
        unit: "examples" or "tokens".
        inner: The members that are Mixtures themselves.
        size_power: If each rate was worked out from its member's size, the power of that size which it is. Else 0.
    """

    by_name: Mapping[str, float]
    unit: str
    inner: Mapping[str, "Rates"] = dataclasses.field(default_factory=dict)
    budget: Budget | None = None
    size_power: float = 0

    def task_names(self) -> Iterator[str]:
        """The Tasks that have a rate above 0."""
        for name in (name for name, rate in self.by_name.items() if rate):
            yield from self.inner[name].task_names() if name in self.inner else [name]

    def unit_of(self, task: str) -> str:
        """Returns "tokens" if any rate that leads to this Task is in tokens, and else "examples"."""
        inner = (rates.unit_of(task) for rates in self.inner.values() if task in rates.task_names())
        return "tokens" if "tokens" in (self.unit, *inner) else "examples"

    def without(self, sizes: Mapping[str, Size], excluded: Mapping[str, Size]) -> "Rates":
        """Lowers any rates that go by size, for what has been excluded of each Task."""
        by_name = dict(self.by_name)
        for name in by_name if self.size_power else ():
            tasks = list(self.inner[name].task_names()) if name in self.inner else [name]
            if lost := sum(getattr(excluded[task], self.unit) for task in tasks if task in excluded):
                by_name[name] *= (
                    max(1 - lost / sum(getattr(sizes[task], self.unit) for task in tasks), 0) ** self.size_power
                )
        inner = {name: rates.without(sizes, excluded) for name, rates in self.inner.items()}
        return dataclasses.replace(self, by_name=by_name if any(by_name.values()) else self.by_name, inner=inner)

    def normalized(self) -> Any:
        """As JSON, in a form that is equal for rates that mean the same."""
        total, used = math.fsum(self.by_name.values()), {name: x for name, x in self.by_name.items() if x}
        shares = {name: f"{rate / total:.9e}" for name, rate in used.items()}
        inner = {name: rates.normalized() for name, rates in self.inner.items() if name in used}
        return [shares, self.unit if len(used) > 1 else None, inner, self.budget and list(map(float, self.budget))]

    def example_shares(self, size: Callable[[str], Size]) -> dict[str, float]:
        """Each Task's share of the examples. They add up to 1. A seed's rows depend on every step of this sum."""
        shares: dict[str, float] = {}
        for name, rate in self.by_name.items():
            if not rate:
                continue
            inner = self.inner[name].example_shares(size) if name in self.inner else {name: 1.0}
            if self.unit == "tokens":
                mean = sum(share * size(task).tokens / max(size(task).examples, 1) for task, share in inner.items())
                if not mean:
                    raise DataError(
                        f"{name} has no tokens, so it can't get its share of them.",
                        "Check the Task's data and the lengths.",
                    )
                rate /= mean
            for task, share in inner.items():
                shares[task] = shares.get(task, 0) + rate * share
        if self.budget:
            shares = within_budget(shares, {task: size(task) for task in shares}, self.budget)
        total = sum(shares.values())
        return {task: share / total for task, share in shares.items()}


def check_rates(owner: str, rates: Mapping[Any, Any]) -> None:
    """`owner` begins the message, as in "Mixture web"."""
    is_number = [isinstance(rate, numbers.Real) and 0 <= float(rate) < math.inf for rate in rates.values()]
    if not all(is_number) or not any(rates.values()):
        raise DataError(
            f"{owner} has the rates {rates}.",
            "Each rate must be a number, 0 or more, and at least one must be above 0.",
        )


def within_budget(rates: Mapping[str, float], sizes: Mapping[str, Size], budget: Budget) -> dict[str, float]:
    """Lowers the rates, in examples, of Tasks that would repeat too often, as UniMax does (Chung et al., 2023).

    What those give up goes to the others, in proportion to their rates.
    """
    # A Task's epochs are in proportion to this.
    speeds = {name: rate / sizes[name].examples for name, rate in rates.items() if rate and sizes[name].tokens}
    if (most := budget.max_epochs * sum(sizes[name].tokens for name in speeds)) < budget.tokens:
        raise DataError(
            f"{budget.max_epochs:g} epochs of all the Tasks are {most:,.0f} tokens, and token_budget is "
            f"{budget.tokens:,.0f}.",
            "Raise max_epochs, lower token_budget, or add data.",
        )
    epochs, left = {}, float(budget.tokens)
    weight = math.fsum(speed * sizes[name].tokens for name, speed in speeds.items())
    for name in sorted(speeds, key=lambda name: -speeds[name]):
        task_weight = speeds[name] * sizes[name].tokens
        epochs[name] = min(left * speeds[name] / max(weight, task_weight), budget.max_epochs)
        left, weight = left - epochs[name] * sizes[name].tokens, weight - task_weight
    return {name: epochs.get(name, 0) * sizes[name].examples for name in rates}
