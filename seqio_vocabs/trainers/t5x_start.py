"""Decides where in its data a T5X run begins, from the checkpoint that it will restore. It needs no TensorFlow."""

import dataclasses
import logging
from collections.abc import Mapping
from typing import NamedTuple

from seqio_vocabs.core.errors import DataError
from seqio_vocabs.deterministic.dataset import RowSource
from seqio_vocabs.deterministic.run import Run
from seqio_vocabs.trainers import t5x_record
from seqio_vocabs.trainers.t5x_record import FILE_NAME, Start

_BINDING = "seqio_vocabs.get_t5x_dataset"
_log = logging.getLogger("seqio_vocabs")


class Restored(NamedTuple):
    """The checkpoint that T5X is about to restore.

    Attributes:
        is_own: Whether it lies in the run's MODEL_DIR, and not in another run's.
    """

    folder: str
    step: int
    is_own: bool


class Beginning(NamedTuple):
    """The dataset of this launch, T5X's step at its start, and the record's starts with its own as the last."""

    rows: RowSource
    step: int
    starts: list[Start]

    @property
    def is_new_data(self) -> bool:
        return self.rows._run.first_step == self.step


def begin(
    run: Run, checkpoint: Restored | None, continue_data: bool | None = None, first_step: int | None = None
) -> Beginning:
    """`run` has the settings of this launch. `get_t5x_dataset` describes the options."""
    if checkpoint is None:
        return anew(run, 0, [])
    step, record = checkpoint.step, t5x_record.read(checkpoint.folder)
    earlier = [start for start in record.starts if start.step < step]
    # A start at this very step hasn't fed any of the checkpoint's steps, so the one before it holds too.
    starts = (
        record.up_to(step)[::-1]
        if record.is_whole or not checkpoint.is_own or (record.starts and step < record.starts[-1].step)
        else []
    )
    if first_step is not None:
        if first_step > step:
            raise DataError(
                f"{_BINDING}.first_step is {first_step}, and T5X starts at step {step}.",
                "Lower first_step, or leave it out.",
            )
        if not (starts := [start for start in starts if start.first_step == first_step]):
            return _at(run, step, first_step, earlier)
    if not checkpoint.is_own:
        return _fork(run, checkpoint, starts, earlier, continue_data)
    if not starts:
        return _without_record(run, checkpoint, earlier)
    otherwise = f"To start the new data from its beginning instead, bind {_BINDING}.first_step = {step}."
    errors = []
    for start in starts:
        try:
            return _go_on(run, checkpoint, start, earlier, otherwise)
        except DataError as error:
            errors.append(error)
    if starts[0].first_step == step:  # The data hadn't begun, so it may still be changed.
        return anew(run, step, earlier)
    raise errors[0]


def anew(run: Run, step: int, earlier: list[Start]) -> Beginning:
    """Starts the data from its beginning at `step`."""
    return _at(run, step, step, earlier)


def _at(run: Run, step: int, first_step: int, earlier: list[Start]) -> Beginning:
    run = dataclasses.replace(run, first_step=first_step)
    run.check()
    return Beginning(RowSource(run), step, [*earlier, Start.of(run, step)])


def _go_on(run: Run, checkpoint: Restored, start: Start, earlier: list[Start], otherwise: str) -> Beginning:
    run = dataclasses.replace(_with_first_shape(run, start.settings, checkpoint.step), first_step=start.first_step)
    run.check()
    rows = RowSource(run)._going_on(start.settings, checkpoint.step, None, f"The run in {checkpoint.folder}", otherwise)
    # A fork gets a start of its own, so that its parent's settings stay known for the checkpoints before it.
    step = start.step if checkpoint.is_own else checkpoint.step
    return Beginning(rows, checkpoint.step, [*(x for x in earlier if x.step < step), Start.of(rows._run, step)])


def _with_first_shape(run: Run, settings: Mapping, step: int) -> Run:
    """T5X's settings give the batches' shape from now on. If a Stage has changed that, the record has the first."""
    first, past = settings.get("start", settings), [change for change in run.changes if change.step <= step]
    start = run.start
    if any(change.batch_size for change in past):
        start = dataclasses.replace(start, batch_size=first["batch_size"])
    if any(change.lengths for change in past) and run.phases[run.phase_at(step)].lengths == start.lengths:
        start = dataclasses.replace(start, lengths=first.get("lengths", start.lengths))
    return dataclasses.replace(run, start=start)


def _fork(
    run: Run, checkpoint: Restored, starts: list[Start], earlier: list[Start], continue_data: bool | None
) -> Beginning:
    step, source = checkpoint.step, f"checkpoint {checkpoint.step} of {checkpoint.folder}"
    reason = f"{_BINDING}.continue_data is False" if continue_data is False else f"that folder has no {FILE_NAME}"
    for start in starts if continue_data is not False else ():
        try:
            found = _go_on(run, checkpoint, start, earlier, "")
        except DataError as error:
            reason = f"{error.cause} {error.hint}".strip().rstrip(".")
            continue
        _log.warning(
            "The data is the same as that of %s, and goes on at its position. To start it from its beginning, bind "
            "%s.continue_data = False.",
            source,
            _BINDING,
        )
        return found
    if continue_data and not starts:
        raise DataError(
            f"The data can't go on from {source}, since {reason}.",
            f"Bind {_BINDING}.first_step to the step at which that run began its data.",
        )
    if continue_data:
        _log.warning("The data goes on at the step of %s, as asked, though its batches differ: %s.", source, reason)
        return _at(run, step, starts[0].first_step, earlier)
    _log.warning(
        "The data starts from its beginning, and not at the position of %s: %s. To go on at that step anyway, bind "
        "%s.continue_data = True.",
        source,
        reason,
        _BINDING,
    )
    return anew(run, step, [])


def _without_record(run: Run, checkpoint: Restored, earlier: list[Start]) -> Beginning:
    step = checkpoint.step
    if not step:
        return anew(run, step, earlier)
    raise DataError(
        f"{checkpoint.folder} has a checkpoint at step {step}, and no {FILE_NAME} that says where the data was then.",
        f"Restore that file, or bind {_BINDING}.first_step: to the step at which the data began, which is 0 unless the "
        f"run was fine-tuned, to go on where it was; or to {step}, to start the data from its beginning.",
    )
