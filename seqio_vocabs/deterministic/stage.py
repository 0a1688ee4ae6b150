"""A change of a run's settings from some step on."""

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from seqio_vocabs.cache.recipes.rates import check_rates
from seqio_vocabs.core.errors import DataError
from seqio_vocabs.core.numbers import whole_number
from seqio_vocabs.deterministic.views import View


def checked_lengths(name: str, lengths: Any) -> dict[str, int]:
    if not isinstance(lengths, Mapping) or not lengths:
        raise DataError(f"{name} is {lengths!r}.", "Pass a length for each feature, such as {'targets': 2048}.")
    return {feature: whole_number(f"The length of {feature!r}", length, 1) for feature, length in lengths.items()}


@dataclasses.dataclass(frozen=True)
class Stage:
    """Changes a deterministic dataset from one step on. No earlier batch changes, and no token is repeated or lost.

    Pass a list of them as `stages` to `open_dataset` or `DeterministicDataset`. Whatever a Stage doesn't name stays as
    it was. Refer to a Task by its name, or by its cache's folder.

    Args:
        step: The first step that changes. Under T5X, this is T5X's step.
        rates: `{task: rate}`, all the rates from here on. A Task that is left out pauses, and goes on where it was if
            it comes back. It may name Tasks, Views or cache folders that the run hasn't had yet. The rates are in
            the Mixture's unit or, without a Mixture, in tokens. A list without rates is weighed by its sizes.
        batch_size: The new number of rows in the global batch.
        lengths: The new sequence lengths, by feature. What each Task's current epoch hasn't given yet is packed again
            at these lengths.
        skip_steps: Skips the data of this many steps, as after a spike in the loss. The step count doesn't jump.
        exclude: `{task: document numbers}`, documents that never come again. `origins_at` gives a batch's numbers.
            In their place you can give a `View` of the same caches, whose documents are then left out.
        restart: Tasks that begin a new epoch here, for example so that long documents come whole at a new length.

    Raises:
        DataError: A value has the wrong type, or is out of range.

    Examples:
        >>> longer = sv.Stage(100, batch_size=4, lengths={"targets": 128})
        >>> rows = sv.open_dataset("cache/web", {"targets": 64}, batch_size=8, stages=[longer])
        >>> [rows.batch(step)["decoder_target_tokens"].shape for step in (99, 100)]
        [(8, 64), (4, 128)]
    """

    step: int
    _: dataclasses.KW_ONLY
    rates: Mapping[Any, float] | Sequence[Any] | None = None
    batch_size: int | None = None
    lengths: Mapping[str, int] | None = None
    skip_steps: int = 0
    exclude: Mapping[Any, Iterable[int] | View] | None = None
    restart: Sequence[Any] = ()

    def __post_init__(self) -> None:
        step = whole_number("A Stage's step", self.step, 0)
        name = f"In the Stage at step {step},"
        values: dict[str, Any] = {"step": step, "skip_steps": whole_number(f"{name} skip_steps", self.skip_steps, 0)}
        by_size = isinstance(self.rates, list | tuple)
        for option in ["exclude"] if by_size else ["rates", "exclude"]:
            if not isinstance(value := getattr(self, option), Mapping | None):
                raise DataError(f"{name} {option} is {value!r:.80}.", "Pass a dict whose keys are Tasks' names.")
        if isinstance(self.rates, Mapping):
            check_rates(f"The Stage at step {step}", self.rates)
            values["rates"] = dict(self.rates)
        if self.batch_size is not None:
            values["batch_size"] = whole_number(f"{name} batch_size", self.batch_size, 1)
        if self.lengths is not None:
            values["lengths"] = checked_lengths(f"{name} lengths", self.lengths)
        if self.exclude is not None:
            values["exclude"] = {task: _documents(name, documents) for task, documents in self.exclude.items()}
        is_list = isinstance(self.restart, Iterable) and not isinstance(self.restart, str)
        values["restart"] = tuple(self.restart) if is_list else (self.restart,)
        vars(self).update(values)

    def __repr__(self) -> str:
        options = dataclasses.fields(self)[1:]
        given = "".join(f", {x.name}={value!r}" for x in options if (value := getattr(self, x.name)) != x.default)
        return f"Stage({self.step}{given})"


def _documents(stage: str, documents: Any) -> tuple[int, ...] | View:
    if isinstance(documents, View):
        return documents
    found = np.asarray(list(documents) if isinstance(documents, Iterable) else None)
    if found.ndim != 1 or (len(found) and (found.dtype.kind not in "iu" or found.min() < 0)):
        raise DataError(f"{stage} exclude has {documents!r:.80}.", "Pass a list of document numbers for each Task.")
    return tuple(np.unique(found).tolist())


def checked_stages(given: Any) -> list[Stage]:
    """Returns them in the order of their steps."""
    stages = [given] if isinstance(given, Stage) else list(given or ())
    if wrong := [stage for stage in stages if not isinstance(stage, Stage)]:
        raise DataError(
            f"stages holds {wrong[0]!r:.80}.", "Pass a list of Stage objects. In Gin, write each as @name/Stage()."
        )
    return sorted(stages, key=lambda stage: stage.step)


def all_lengths(first: Any, stages: Sequence[Stage]) -> list[dict[str, int]]:
    """The lengths that a run starts with, and those after each change."""
    found = [checked_lengths("lengths", first)]
    for stage in stages:
        if stage.lengths:
            found.append({**found[-1], **stage.lengths})
    return found
