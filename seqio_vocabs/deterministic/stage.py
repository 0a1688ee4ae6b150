"""A change of a run's settings from some step on."""

import dataclasses
import numbers
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from seqio_vocabs.core.errors import DataError
from seqio_vocabs.recipes.rates import check_rates


def whole_number(name: str, value: Any, least: int) -> int:
    """Returns `value` as an int. A trainer's numbers are often NumPy's."""
    number = np.asarray(value).tolist()
    if not isinstance(number, numbers.Integral) or isinstance(number, bool) or int(number) < least:
        raise DataError(f"{name} is {value!r}.", f"Pass a whole number, {least} or more.")
    return int(number)


def checked_lengths(name: str, lengths: Any) -> dict[str, int]:
    if not isinstance(lengths, Mapping) or not lengths:
        raise DataError(f"{name} is {lengths!r}.", "Pass a length for each feature, such as {'targets': 2048}.")
    return {feature: whole_number(f"The length of {feature!r}", length, 1) for feature, length in lengths.items()}


@dataclasses.dataclass(frozen=True)
class Stage:
    """Changes a run from one step on. No earlier batch changes, and no Task repeats or loses a token.

    Whatever a Stage doesn't name stays as it was. Pass a list of them as `stages` to `open_dataset` or
    `DeterministicDataset`. A Task is named by its name, or by its cache's folder.

    Example:
        >>> Stage(4000, batch_size=512, lengths={"targets": 8192})
        Stage(4000, batch_size=512, lengths={'targets': 8192})

    Attributes:
        step: The first step that it changes. Under T5X, this is T5X's step.
        rates: All the rates from here on, so a Task that it leaves out stops. It may name Tasks, or cache folders, that
            the run hasn't had. They are in the Mixture's unit or, without a Mixture, in tokens.
        batch_size: That of the global batch.
        lengths: New lengths, by feature. What each Task's epoch hasn't given yet is laid out anew for them.
        skip_steps: The data of so many steps is passed over here, as after a spike in the loss. The step count goes on.
        exclude: `{task: document numbers}`, which are never given again. `origins_at` gives a batch's numbers.
        restart: Tasks that begin a new epoch here, as for long documents that must come whole at a new length.

    Raises:
        DataError: A value is of the wrong kind.
    """

    step: int
    _: dataclasses.KW_ONLY
    rates: Mapping[Any, float] | None = None
    batch_size: int | None = None
    lengths: Mapping[str, int] | None = None
    skip_steps: int = 0
    exclude: Mapping[Any, Iterable[int]] | None = None
    restart: Sequence[Any] = ()

    def __post_init__(self) -> None:
        step = whole_number("A Stage's step", self.step, 0)
        name = f"In the Stage at step {step},"
        values: dict[str, Any] = {"step": step, "skip_steps": whole_number(f"{name} skip_steps", self.skip_steps, 0)}
        for option in "rates", "exclude":
            if not isinstance(value := getattr(self, option), Mapping | None):
                raise DataError(f"{name} {option} is {value!r:.80}.", "Pass a dict whose keys are Tasks' names.")
        if self.rates is not None:
            check_rates(f"The Stage at step {step}", self.rates)
            values["rates"] = dict(self.rates)
        if self.batch_size is not None:
            values["batch_size"] = whole_number(f"{name} batch_size", self.batch_size, 1)
        if self.lengths is not None:
            values["lengths"] = checked_lengths(f"{name} lengths", self.lengths)
        if self.exclude is not None:
            values["exclude"] = {task: _documents(name, own) for task, own in self.exclude.items()}
        is_list = isinstance(self.restart, Iterable) and not isinstance(self.restart, str)
        values["restart"] = tuple(self.restart) if is_list else (self.restart,)
        vars(self).update(values)

    def __repr__(self) -> str:
        options = dataclasses.fields(self)[1:]
        given = "".join(f", {x.name}={value!r}" for x in options if (value := getattr(self, x.name)) != x.default)
        return f"Stage({self.step}{given})"


def _documents(stage: str, documents: Any) -> tuple[int, ...]:
    found = np.asarray(list(documents) if isinstance(documents, Iterable) else None)
    if found.ndim != 1 or (len(found) and (found.dtype.kind not in "iu" or found.min() < 0)):
        raise DataError(f"{stage} exclude has {documents!r:.80}.", "Pass a list of document numbers for each Task.")
    return tuple(np.unique(found).tolist())
