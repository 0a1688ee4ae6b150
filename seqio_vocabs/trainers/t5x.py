"""A deterministic dataset as T5X's training data. configs/t5x/deterministic.gin binds the two functions here.

T5X asks for its data, and looks at the first batch, before it restores a checkpoint. So this finds out beforehand which
checkpoint that will be, and checks the step once T5X has said it.
"""

import dataclasses
import importlib
import inspect
import json
import os
import re
from collections.abc import Callable, Mapping
from typing import Any

import gin
import numpy as np
import seqio
from clu.data import dataset_iterator

from seqio_vocabs.core import storage
from seqio_vocabs.core.errors import DataError
from seqio_vocabs.core.identity import comparing
from seqio_vocabs.deterministic import advice, state
from seqio_vocabs.deterministic.batches import Batches
from seqio_vocabs.deterministic.run import Phase
from seqio_vocabs.migrations.rows import with_first_defaults
from seqio_vocabs.seqio_adapters.converters import under_t5x
from seqio_vocabs.seqio_adapters.converters.formats import check_for_t5x
from seqio_vocabs.seqio_adapters.registering import hook
from seqio_vocabs.seqio_adapters.registering.deterministic import DeterministicDataset, run_of
from seqio_vocabs.trainers import t5x_loop, t5x_record, t5x_start
from seqio_vocabs.trainers.t5x_start import Beginning, Restored

# How often the Tasks' progress is written, where T5X's own periods aren't known.
_USUAL_PERIOD = 1000
_NEW_SHAPE = "a Stage gives the batches another shape, and T5X compiles its step for one"
# By the model's folder, the iterator that is waiting to be told at which step T5X starts.
_waiting: dict[str, "_Iterator"] = {}


class _Iterator(dataset_iterator.DatasetIterator):
    def __init__(self, beginning: Beginning, shard: tuple[int, int], model_dir: str, checks_ids: bool) -> None:
        self._beginning, self._shard, self._model_dir, self._checks_ids = beginning, shard, model_dir, checks_ids
        self._writer: Any = None
        self._period = _USUAL_PERIOD
        self._batches: Batches
        self.reset()

    def starts_at(self, step: int, summary_writer: Any, writes: bool) -> None:
        """Takes T5X's real first step. For a checkpoint that T5X converts, that isn't known beforehand."""
        if step != (expected := self._beginning).step:
            taken = self._batches.step - expected.step
            now = t5x_start.anew(expected.rows._run, step, [])
            first_batches = (state.before(record.starts[-1].settings, 1) for record in (expected, now))
            if not expected.is_new_data or next(first_batches) != next(first_batches):
                raise DataError(
                    f"T5X starts at step {step}, but the checkpoint that it was expected to restore is at step "
                    f"{expected.step}.",
                    f"Remove any later checkpoints from {self._model_dir}. If the step is reset on purpose, bind "
                    "seqio_vocabs.get_t5x_dataset.continue_data = False, and put no Stage before either of those "
                    "steps.",
                )
            self._batches.close()
            self._beginning, self._batches = now, now.rows.batches(None, self._shard, step + taken)
        run = self._beginning.rows._run
        later, last = run.next_shape_after(step), t5x_loop.variable("total_steps")
        if later and last and later.step < last and not t5x_loop.stop_at(later.step, _NEW_SHAPE):
            raise _new_shape_error(later)
        self._writer = summary_writer
        self._period = t5x_loop.variable("stats_period") or _USUAL_PERIOD
        if writes:
            t5x_record.write(self._model_dir, self._beginning.starts)

    def __next__(self) -> Any:
        rows, step = self._beginning.rows, self._batches.step
        # T5X looks at one batch before it knows its step.
        if step > self._beginning.step and _waiting.get(self._model_dir) is self:
            raise DataError(
                "The dataset wasn't told at which step T5X started, so the run couldn't be resumed later.",
                "Keep train.summarize_config_fn as deterministic.gin binds it.",
            )
        if (later := rows._run.next_shape_after(self._beginning.step)) and step >= later.step:
            raise _new_shape_error(later)
        batch = next(self._batches)
        if self._checks_ids and _holds_id_zero(batch):
            raise DataError(
                f"The batch of step {step} holds the token with id 0, which T5X would take for padding and drop.",
                "Load the vocabulary with t5_start_tokens=True, and cache the data again.",
            )
        if self._writer and not (step + 1) % self._period:
            progress = rows.progress(step + 1).items()
            self._writer.write_scalars(
                step + 1, {f"data/{kind}/{task}": x for task, of_task in progress for kind, x in of_task.items()}
            )
        return batch

    def reset(self) -> None:
        self._batches = self._beginning.rows.batches(None, self._shard, self._beginning.step)

    @property
    def element_spec(self) -> Any:
        batch = self._beginning.rows.batch(self._beginning.step, None, self._shard)
        return {name: dataset_iterator.ArraySpec(x.dtype, x.shape) for name, x in batch.items()}

    def save(self, filename: Any) -> None:
        """Nothing to save: the position follows from the checkpoint's step."""

    def restore(self, filename: Any) -> None:
        """Nothing to restore: the position follows from the checkpoint's step."""


def _holds_id_zero(batch: Mapping[str, np.ndarray]) -> bool:
    """Whether a decoder's target is 0 where it isn't padding. A row that isn't packed shows that only by its loss."""
    is_token = batch.get("decoder_segment_ids", batch.get("decoder_loss_weights"))
    return is_token is not None and bool(is_token[batch["decoder_target_tokens"] == 0].any())


def _new_shape_error(phase: Phase) -> DataError:
    return DataError(
        f"T5X must stop at step {phase.step}, since {_NEW_SHAPE}. But this run saves no checkpoint to go on from.",
        "Bind utils.CheckpointConfig.save.",
    )


@gin.configurable(module="seqio_vocabs")
def get_t5x_dataset(
    cfg: Any,
    shard_id: int,
    num_shards: int,
    feature_converter_cls: Callable[..., Any],
    model_dir: str = gin.REQUIRED,
    continue_data: bool | None = None,
    first_step: int | None = None,
) -> dataset_iterator.DatasetIterator:
    """Gives T5X a deterministic dataset. It is T5X's `train.get_dataset_fn`.

    Including `seqio_vocabs/configs/t5x/deterministic.gin` binds it. Bind the dataset's other options, such as `stages`,
    on `DeterministicDataset`.

    Args:
        cfg: T5X's `DatasetConfig`. T5X passes this and the next three.
        shard_id: This host's index.
        num_shards: The number of hosts.
        feature_converter_cls: The model's feature converter class.
        model_dir: T5X's `MODEL_DIR`. Its file seqio_vocabs_data.json records what the data was, and where it began.
        continue_data: For a run that restores a checkpoint of another run. True goes on at that checkpoint's position
            in the data, and False starts from the data's beginning. By default it goes on if the data is the same.
        first_step: The T5X step at which the data has its first batch, whatever the record says. Bind the current step
            to start the data again, or the step at which it began for a run whose record is lost.

    Returns:
        An iterator over this host's batches, from the step at which T5X will start.

    Raises:
        DataError: The checkpoint was trained on other data or settings, or the hosts have different data.
    """
    if cfg.module:
        importlib.import_module(cfg.module)
    parameters = inspect.signature(DeterministicDataset.__init__).parameters.values()
    options: Any = {x.name: x.default for x in parameters if x.kind is x.KEYWORD_ONLY}
    options |= {"split": cfg.split, "seed": cfg.seed or 0, "shuffle": cfg.shuffle, "batch_size": cfg.batch_size}
    options |= gin.get_bindings(DeterministicDataset)
    name = cfg.mixture_or_task_name
    provider = seqio.get_mixture_or_task(name) if isinstance(name, str) else name
    under_t5x.resumed = None
    run = run_of(provider, cfg.task_feature_lengths, feature_converter_cls(pack=cfg.pack), **options)
    run = dataclasses.replace(run, rows=dataclasses.replace(run.rows, reader="t5x"))
    t5x_loop.follow_initial_checkpoint()
    checkpoint = _checkpoint_to_restore(model_dir)
    try:
        beginning = t5x_start.begin(run, checkpoint, continue_data, first_step)
    except DataError as error:
        hint = error.hint.replace(state.STAGES_IN_GIN, state.STAGES_IN_GIN + _bound_stages())
        raise DataError(error.cause, hint) from None
    check_for_t5x(beginning.rows._format, hook.facts_of(provider))
    _compare_hosts(beginning)
    run = beginning.rows._run
    is_first_version = run.rows.rows_version == 1
    under_t5x.resumed = with_first_defaults(run.rows, None, None) if is_first_version else run.rows
    size, sizes = run.phases[run.phase_at(beginning.step)].batch_size, [x.batch_size for x in (run.start, *run.phases)]
    if size and size != cfg.batch_size and not (cfg.batch_size in sizes and t5x_loop.use_batch_size(size)):
        raise DataError(
            f"At step {beginning.step} the dataset has batches of {size}, and T5X has the batch size {cfg.batch_size}.",
            f"Set BATCH_SIZE = {size}.",
        )
    relative = t5x_loop.variable("relative_steps")
    last_step = beginning.step + relative if relative else t5x_loop.variable("total_steps")
    advice.on_opening(beginning.rows._timeline, last_step)
    # Only the data shows whether it holds a special token at id 0, as tokenized records may.
    checks_ids = not all(task.recipe.allow_id_zero for task in seqio.get_subtasks(provider) if hasattr(task, "recipe"))
    iterator = _waiting[model_dir] = _Iterator(beginning, (shard_id, num_shards), model_dir, checks_ids)
    return iterator


@gin.configurable(module="seqio_vocabs")
def note_t5x_start(model_dir: str, summary_writer: Any, step: int) -> None:
    """Tells the dataset of `get_t5x_dataset` at which step T5X starts. It is T5X's `train.summarize_config_fn`.

    That is the only hook to which T5X passes its first step, and `deterministic.gin` binds it. It also writes T5X's
    usual summary of the Gin config. If a Stage will change the shape of the batches, it makes T5X save and stop there.

    Args:
        model_dir: T5X's `MODEL_DIR`. T5X passes all three arguments.
        summary_writer: The writer for TensorBoard, which later gets each Task's tokens and epochs.
        step: The step at which training starts.

    Raises:
        DataError: The step isn't that of the expected checkpoint.
    """
    if iterator := _waiting.pop(model_dir, None):
        iterator.starts_at(step, summary_writer, writes=importlib.import_module("jax").process_index() == 0)
    importlib.import_module("t5x.gin_utils").summarize_gin_config(model_dir, summary_writer, step)


@gin.configurable(module="seqio_vocabs")
def cool_down(schedule: Callable[[Any], Any], start: int, end: int) -> Callable[[Any], Any]:
    """Returns a learning rate schedule for T5X that falls in a straight line to 0. `t5x/cool_down.gin` binds it.

    Args:
        schedule: The run's own schedule, which holds up to `start`.
        start: The step at which the rate begins to fall, from the value that `schedule` has there.
        end: The step at which it is 0.

    Raises:
        DataError: `end` isn't after `start`.
    """
    if end <= start:
        raise DataError(f"The cool-down ends at step {end}, and begins at {start}.", "Raise TRAIN_STEPS.")
    jnp = importlib.import_module("jax.numpy")
    return lambda step: schedule(jnp.minimum(step, start)) * jnp.clip((end - step) / (end - start), 0, 1)


def _bound_stages() -> str:
    """The references in Gin's list of Stages, each with a comma after it."""
    stages = gin.get_bindings(DeterministicDataset, resolve_references=False).get("stages", ())
    if isinstance(stages, gin.config.ConfigurableReference) and repr(stages).startswith("%"):
        stages = gin.query_parameter(repr(stages))
    references = stages if isinstance(stages, list | tuple) else [stages]
    return "".join(f"@{'/'.join([*getattr(x, 'scopes', ()), 'seqio_vocabs.Stage'])}(), " for x in references)


def _checkpoint_to_restore(model_dir: str) -> Restored | None:
    """As T5X chooses it: the last in the model's folder, or else the one that the run is set to start from."""
    if storage.exists(model_dir) and (steps := t5x_loop.saved_steps(model_dir)):
        return Restored(model_dir, max(steps), True)
    restore = getattr(t5x_loop.variable("checkpoint_cfg"), "restore", None)
    if not restore or not restore.path or not isinstance(restore.path, str):
        return None
    if restore.mode == "latest":
        steps = t5x_loop.saved_steps(restore.path) if storage.exists(restore.path) else []
        return Restored(restore.path, max(steps), False) if steps else None
    found = re.fullmatch(r"(.*?)/?\bcheckpoint_(\d+)(/checkpoint)?/*", restore.path)
    return Restored(found[1] or os.curdir, int(found[2]), False) if found else None


def _compare_hosts(beginning: Beginning) -> None:
    """Stops every host if one has other data than the first, as when it can't read the first cache folder."""
    if importlib.import_module("jax").process_count() == 1:
        return
    together = importlib.import_module("jax.experimental.multihost_utils")
    start = beginning.starts[-1]
    on_this_host = {
        "the step": beginning.step,
        "the data's first step": start.first_step,
        **state.flattened(start.settings),
    }
    digests = together.process_allgather(
        np.frombuffer(comparing.digest(state.identity(on_this_host)).encode(), np.uint8)
    )
    if not (others := np.flatnonzero((digests != digests[0]).any(1)).tolist()):
        return
    text = json.dumps([on_this_host, [task.data.cache.folder for task in beginning.rows._run.tasks[:3]]]).encode()
    size = int(together.process_allgather(np.int32(len(text))).max())
    texts = together.process_allgather(np.frombuffer(text.ljust(size), np.uint8))
    (first, first_folders), (other, folders) = (json.loads(texts[host].tobytes()) for host in (0, others[0]))
    if clauses := comparing.differences(first, other):
        raise DataError(
            f"Host {others[0]} has other data than host 0: {comparing.listed(clauses)}. Host 0 reads "
            f"{', '.join(first_folders)}, and host {others[0]} reads {', '.join(folders)}.",
            "Give every host the same Gin files, and access to the same cache folders.",
        )
