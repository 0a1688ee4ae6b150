"""Finds the position in the data at which a MaxText run goes on.

An ordinary checkpoint holds the data's state. Emergency and multi-tier checkpoints don't, so a record beside the
folder of checkpoints says at which of MaxText's steps the data began, and with which settings.
"""

import json
import logging
import os
from typing import Any

from seqio_vocabs.core import storage, stored
from seqio_vocabs.core.errors import DataError
from seqio_vocabs.core.identity import comparing
from seqio_vocabs.deterministic import resuming
from seqio_vocabs.deterministic.batches import Batches

RECORD, RECORD_VERSION = "seqio_vocabs_maxtext.json", 1


def go_on(batches: Batches, step: int, checkpoint: str) -> None:
    """Moves to the batch for MaxText's `step`. `checkpoint` is the folder that the model was restored from."""
    if not step:
        return
    folder = checkpoint.rstrip("/").removesuffix("/items")
    state = _read(os.path.join(folder, "iter", "process_0.json"))
    if "format_version" in state and "step" in state:
        _resume(batches, state)
    elif all(storage.exists(os.path.join(folder, name)) for name in ("items", "_CHECKPOINT_METADATA")):
        logging.getLogger(__name__).warning("%s was trained on other data, so the data begins at its start.", folder)
    elif recorded := stored.read(
        _record_path(os.path.dirname(folder)),
        RECORD_VERSION,
        lambda record: record["state"] | {"step": step - record["first_step"]},
        DataError,
        "Restore it from a copy.",
    ):
        _resume(batches, recorded)
    else:
        batches._go_to(step)


def _resume(batches: Batches, state: dict[str, Any]) -> None:
    otherwise = "To train these weights on other data, give a new run_name, and the checkpoint as load_parameters_path."
    batches._rows, step = batches._rows._resumed(state, batches._batch_size, otherwise)
    batches._go_to(step)


def write_record(checkpoints: str, batches: Batches, step: int) -> None:
    """It has all the Stages, also those to come, since any later checkpoint is checked against it."""
    settings = comparing.as_json(resuming.description(batches._rows._timeline, batches._batch_size))
    state = batches.get_state() | {"settings": settings}
    record = {"format_version": RECORD_VERSION, "first_step": step - batches.step, "state": state}
    stored.write(_record_path(checkpoints), record)


def _record_path(checkpoints: str) -> str:
    return os.path.join(os.path.dirname(checkpoints.rstrip("/")), RECORD)


def _read(path: str) -> dict[str, Any]:
    try:
        return json.loads(storage.read_bytes(path))
    except FileNotFoundError:
        return {}
    except ValueError as error:
        raise DataError(f"{path} is damaged ({error}).", "Restore it, or resume from another checkpoint.") from None
