"""Reads and steers T5X's function `train`, for what it offers no hook for."""

import copy
import importlib
import inspect
import logging
import sys
from typing import Any

import gin

_log = logging.getLogger("seqio_vocabs")


def variable(name: str) -> Any:
    """An argument or a local variable of the call of `train` that led here, or None."""
    frame = inspect.currentframe()
    while frame and not (frame.f_code.co_name == "train" and "train_dataset_cfg" in frame.f_code.co_varnames):
        frame = frame.f_back
    return frame.f_locals.get(name) if frame else None


def saved_steps(model_dir: str) -> list[int]:
    return importlib.import_module("t5x.checkpoints").all_steps(model_dir)


def follow_initial_checkpoint() -> None:
    """T5X's pretrain.gin ignores INITIAL_CHECKPOINT_PATH, so a fork with the same Gin files would begin at step 0."""
    try:
        path = copy.deepcopy(gin.query_parameter("%INITIAL_CHECKPOINT_PATH"))  # That is how Gin evaluates a reference.
    except ValueError:
        return
    restore = getattr(variable("checkpoint_cfg"), "restore", None)
    if restore and not restore.path and isinstance(path, str):
        restore.path, restore.mode = path, "specific"


def use_batch_size(batch_size: int) -> bool:
    """Makes T5X expect batches of this size. Returns whether that could be done."""
    if (layout := variable("data_layout")) is None:
        return False
    vars(layout).update(vars(variable("partitioner").get_data_layout(batch_size)))
    return True


def stop_at(step: int, why: str) -> bool:
    """Makes T5X save a checkpoint at this step, and exit. Returns whether that could be done."""
    trainer, manager, model_dir = map(variable, ("trainer", "checkpoint_manager", "model_dir"))
    if not (manager and (saving := variable("checkpoint_cfg").save)):
        return False
    train = trainer.train

    def train_until_step(batches: Any, num_steps: int, start_step: int) -> Any:
        if start_step + num_steps <= step:
            return train(batches, num_steps, start_step=start_step)
        if start_step < step:
            train(batches, step - start_step, start_step=start_step).result()
        manager.wait_until_finished()
        if step not in saved_steps(model_dir):
            manager.save(trainer.train_state, saving.state_transformation_fns)
            manager.wait_until_finished()
        manager.close()
        variable("_cleanup")()
        _log.warning("T5X has saved step %d and stops, since %s. Run the same command again to go on.", step, why)
        sys.exit()

    trainer.train = train_until_step
    return True
