"""Saves a stream's position with each of T5X's checkpoints. The Gin files in configs/t5x import this, to turn it on.

T5X's own `save_dataset` can't be the default: it makes T5X look for an iterator in every checkpoint, and so fail on a
pretrained one. Gin can't bind a function of `train` here either, since `t5x.eval` and `t5x.infer` read the same files.
So two functions that only `train` calls are wrapped.
"""

import functools
import importlib
import os
import warnings
from typing import Any

import seqio
import tensorflow as tf

from seqio_vocabs.core import storage
from seqio_vocabs.core.errors import DataError, recover
from seqio_vocabs.seqio_adapters.stream.batches import resumable
from seqio_vocabs.trainers import t5x_loop

FOLDER_NAME = "seqio_vocabs_stream"
_IS_STREAM = "_seqio_vocabs_is_stream"
_utils: Any = importlib.import_module("t5x.utils")
_prepare, _create = _utils.prepare_train_iter, _utils.create_checkpoint_manager_and_restore


class _Positions:
    """A run's saved iterators: a folder for each step, with a file for each shard of the data."""

    def __init__(self, batches: Any, model_dir: str, first_step: int) -> None:
        self._batches, self._model_dir, self._last_step = batches, model_dir, first_step
        self._root, self._layout = os.path.join(model_dir, FOLDER_NAME), t5x_loop.variable("data_layout")

    def _path(self, step: int) -> str:
        return os.path.join(self._root, str(step), f"shard-{self._layout.shard_id}-of-{self._layout.num_shards}")

    def restore(self) -> bool:
        """Returns False if the checkpoint has no saved position."""
        path = self._path(self._last_step)
        folder = os.path.dirname(path)
        hint = f"Undo that change. Or, to start the data from its beginning, remove {folder}."
        if not storage.exists(folder):
            return False
        if not storage.exists(f"{path}.index"):
            raise DataError(
                f"The stream was saved on another number of hosts than {self._layout.num_shards}.",
                f"{hint} With deterministic.gin, a run resumes on any number.",
            )
        try:
            self._batches.restore(path)
        except (DataError, tf.errors.OpError) as error:
            cause = f"The stream can't go on from step {self._last_step}. {recover(error).cause}"
            raise DataError(cause, hint) from None
        return True

    def write(self, step: int) -> None:
        if self._layout.is_first_host_in_replica_set:
            self._batches.save(self._path(step))

    def before_checkpoint(self, step: int) -> None:
        if step == self._last_step:  # T5X has looked at a batch since that step's position was saved.
            return
        self.write(step)
        if self._layout.is_first_host_in_replica_set and not self._layout.shard_id:
            # The checkpoint before this one may still be under way.
            kept = {*map(str, t5x_loop.saved_steps(self._model_dir)), str(self._last_step), str(step)}
            for name in set(storage.list_names(self._root)) - kept:
                storage.remove(os.path.join(self._root, name))
        self._last_step = step


@functools.wraps(_prepare)
def _prepare_train_iter(batches: Any, **options: Any) -> Any:
    t5x_loop.follow_initial_checkpoint()
    _skip_mixture_without_split(t5x_loop.variable("train_eval_dataset_cfg"))
    is_stream = isinstance(batches, tf.data.Dataset)
    prepared = _prepare(resumable(batches) if is_stream else batches, **options)
    setattr(prepared, _IS_STREAM, is_stream)
    return prepared


def _skip_mixture_without_split(cfg: Any) -> None:
    """T5X skips the evaluation of a Task that lacks the split, and fails on such a Mixture. So it is given a Task."""
    name = getattr(cfg, "mixture_or_task_name", None)
    mixture = seqio.MixtureRegistry.get(name) if name in list(seqio.MixtureRegistry.names()) else name
    if isinstance(mixture, seqio.Mixture) and not any(cfg.split in task.splits for task in mixture.tasks):
        registered = (task.name for task in mixture.tasks if task.name in seqio.TaskRegistry.names())
        cfg.mixture_or_task_name = next(registered, name)


@functools.wraps(_create)
def _create_checkpoint_manager_and_restore(*arguments: Any, **options: Any) -> Any:
    state, manager = _create(*arguments, **options)
    batches, saving, model_dir = map(options.get, ("ds_iter", "save_checkpoint_cfg", "model_dir"))
    if not (model_dir and saving and getattr(batches, _IS_STREAM, False)) or saving.save_dataset:
        return state, manager
    step = _step_of(state) if state else 0
    positions, resumes = _Positions(batches, model_dir, step), bool(t5x_loop.saved_steps(model_dir))
    if not (resumes and positions.restore()):
        try:
            # Every host has looked for a position before any writes one.
            _utils.sync_global_devices("seqio_vocabs:stream")
            positions.write(step)
        except tf.errors.OpError as error:
            warnings.warn(
                f"tf.data can't save this stream's position ({recover(error).cause}), so data will repeat after a "
                "restart. With deterministic.gin it won't.",
                stacklevel=1,
            )
            return state, manager
        if resumes and step:
            warnings.warn(f"Checkpoint {step} has no position of the stream, so the data starts again.", stacklevel=1)
    save = manager.save

    def save_with_position(state: Any, *more: Any, **keywords: Any) -> Any:
        positions.before_checkpoint(_step_of(state))
        return save(state, *more, **keywords)

    manager.save = save_with_position
    return state, manager


def _step_of(train_state: Any) -> int:
    return int(_utils.get_local_data(train_state.step))


_utils.prepare_train_iter = _prepare_train_iter
_utils.create_checkpoint_manager_and_restore = _create_checkpoint_manager_and_restore
