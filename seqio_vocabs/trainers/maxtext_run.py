"""Starts MaxText's own trainer on deterministic datasets. MaxText and Grain are imported only when it is called."""

import functools
import importlib
import os
import sys
from collections.abc import Mapping, Sequence
from typing import Any

from seqio_vocabs.core.errors import DataError
from seqio_vocabs.deterministic.batches import Batches
from seqio_vocabs.deterministic.dataset import RowSource
from seqio_vocabs.trainers import maxtext_start
from seqio_vocabs.trainers.maxtext import as_maxtext

# MaxText saves the data's state only under this type, for which it wants files to be named.
_SETTINGS = ("dataset_type=grain", "grain_train_files=seqio_vocabs", "grain_eval_files=seqio_vocabs")


def train_with_maxtext(rows: RowSource, validation: RowSource | None = None, argv: Sequence[str] | None = None) -> None:
    """Runs MaxText's pretraining on a deterministic dataset. MaxText must be installed.

    The batch size is MaxText's, and the position in the data follows from MaxText's step. So the same command resumes
    the run from any kind of checkpoint, on any number of hosts.

    Args:
        rows: The training data, from `open_dataset`. Its length must be MaxText's `max_target_length`.
        validation: The data to evaluate on at every `eval_interval`. Each evaluation begins at its first batch.
        argv: MaxText's command line. By default it is this program's.

    Raises:
        DataError: One of MaxText's settings doesn't fit the rows, or would drop some of them. At a Stage with another
            shape, this is raised once a checkpoint has been saved.
    """
    hooks, train = _Hooks(rows, validation), importlib.import_module("maxtext.trainers.pre_train.train")
    checkpointing = importlib.import_module("maxtext.common.checkpointing")
    interface = importlib.import_module("maxtext.input_pipeline.input_pipeline_interface")
    # MaxText has no setting for data of one's own. Its trainer looks these functions up as it runs.
    for module, hook in (
        (interface, hooks.create_data_iterator),
        (checkpointing, hooks.load_state_if_possible),
        (train, hooks.get_first_step),
        (checkpointing, hooks.maybe_save_checkpoint),
        (train, hooks.train_loop),
    ):
        setattr(module, hook.__name__, functools.partial(hook, getattr(module, hook.__name__)))
    arguments = list(sys.argv if argv is None else argv)
    # The program and a config file come first. The user's own settings come last, and so win.
    at = next((place for place, argument in enumerate(arguments) if place and "=" in argument), len(arguments))
    importlib.import_module("absl.app").run(train.main, [*arguments[:at], *_SETTINGS, *arguments[at:]])


class _Hooks:
    """Each method stands in for MaxText's function of the same name, which it gets as `original`."""

    def __init__(self, rows: RowSource, validation: RowSource | None) -> None:
        self._rows, self._validation, self._has_own_checkpoint = rows, validation, False
        self._config: Any
        self._iterator: _Iterator

    def create_data_iterator(self, original: Any, config: Any, mesh: Any) -> tuple[Any, Any]:
        loading = importlib.import_module("maxtext.input_pipeline.multihost_dataloading")

        def iterator(dataset: RowSource, loaded: int, used: int) -> Any:
            _check(config, dataset, loaded, used)
            return loading.MultiHostDataLoadIterator(MaxTextLoader(dataset, loaded, config.max_target_length), mesh)

        train = iterator(self._rows, config.global_batch_size_to_load, config.global_batch_size_to_train_on)
        self._config, self._iterator, validation = config, train.local_iterator, self._validation
        if config.eval_interval <= 0:
            return train, None
        if validation is None or (validation.num_rows is None and config.eval_steps <= 0):
            raise DataError(
                "MaxText's eval_interval is set, and there is no finite validation dataset.",
                "Pass a second dataset, opened with split='validation' and num_epochs=1.",
            )
        return train, iterator(validation, config.global_batch_size_to_load_eval, config.global_batch_size_to_eval_on)

    def load_state_if_possible(self, original: Any, manager: Any, iterator: Any, *others: Any, **options: Any) -> Any:
        """MaxText restores only the model. It would skip the data's state in some checkpoints, and fail on others."""
        latest_step = importlib.import_module("maxtext.common.checkpointing").latest_step
        self._has_own_checkpoint = manager is not None and latest_step(manager) is not None
        return original(manager, None, *others, **options)

    def get_first_step(self, original: Any, model: Any, state: Any) -> int:
        step, config = original(model, state), self._config
        own = os.path.join(config.checkpoint_dir, str(step - 1)) if self._has_own_checkpoint else None
        maxtext_start.go_on(self._iterator.batches, step, own or config.load_full_state_path)
        if config.enable_checkpointing and not importlib.import_module("jax").process_index():
            maxtext_start.write_record(config.checkpoint_dir, self._iterator.batches, step)
        return step

    def maybe_save_checkpoint(self, original: Any, manager: Any, state: Any, *others: Any, **options: Any) -> None:
        original(manager, state, *others, **options)
        if manager is not None and self._iterator.has_given_its_last:
            original(manager, state, *others[:2])  # Without a step it saves, as it does at the end of a run.
            importlib.import_module("maxtext.common.checkpointing").wait_until_finished(manager)

    def train_loop(self, original: Any, *arguments: Any, **options: Any) -> Any:
        """MaxText takes any error of its loader for the normal end of the data."""
        state = original(*arguments, **options)
        if self._iterator.error:
            raise self._iterator.error
        return state


def _check(config: Any, rows: RowSource, loaded: int, used: int) -> None:
    """`loaded` and `used` are the rows of a global batch that MaxText takes, and those that it trains on."""
    segments, most = rows._run.rows.max_segments, config.max_segments_per_seq
    ids = rows._run.tasks[0].tokenizer.vocab_size
    if config.dataset_type != "grain":
        raise DataError(
            f"MaxText's dataset_type is {config.dataset_type!r}, with which it doesn't save the data's state.",
            "Leave dataset_type out.",
        )
    if loaded != used or config.enable_rampup_batch_size:
        raise DataError(
            "MaxText is set to train on only a part of each batch that it loads.",
            "Use a whole per_device_batch_size, and no expansion_factor_real_data. For a ramp-up, use a Stage.",
        )
    if not config.packing:
        raise DataError("MaxText has packing=false, and the rows are packed.", "Set packing=true.")
    if most > 0 and (segments is None or segments > most):
        raise DataError(f"MaxText takes at most {most} examples in a row.", f"Open the rows with max_segments={most}.")
    if config.vocab_size < ids:
        raise DataError(
            f"MaxText's vocab_size is {config.vocab_size}, and the tokenizer has {ids} ids.",
            f"Set vocab_size={ids} or more.",
        )


class MaxTextLoader:
    """What MaxText's `MultiHostDataLoadIterator` takes. Each pass over it begins anew, which is how MaxText resets."""

    def __init__(self, rows: RowSource, batch_size: int, length: int) -> None:
        self._rows, self._batch_size, self._length = rows, batch_size, length

    def __iter__(self) -> Any:
        jax, grain = importlib.import_module("jax"), importlib.import_module("grain")
        hosts = jax.process_count()
        size = None if self._rows._run.phases[0].batch_size else self._batch_size
        batches = self._rows.batches(size, (jax.process_index(), hosts))
        # For an iterator of this class MaxText saves one state for all hosts, so a run resumes on any number of them.
        kind = type("MaxTextIterator", (_Iterator, grain.experimental.ElasticIterator), {})
        return kind(batches, (self._batch_size, self._length), hosts)


class _Iterator:
    def __init__(self, batches: Batches, shape: tuple[int, int], hosts: int) -> None:
        self.batches, self._shape, self._hosts = batches, shape, hosts
        self.error: Exception | None = None

    def __iter__(self) -> Any:
        return self

    @property
    def has_given_its_last(self) -> bool:
        """Whether the data ends here, or goes on in another shape."""
        rows, step = self.batches._rows, self.batches.step
        later = rows._run.next_shape_after(step - 1)
        return step in (rows.count_steps(self.batches._batch_size), later and later.step)

    def __next__(self) -> Mapping[str, Any]:
        try:
            batch = as_maxtext(next(self.batches))
            rows, length = batch["targets"].shape
            if (rows * self._hosts, length) != self._shape:
                raise DataError(
                    f"Step {self.batches.step - 1} has {rows * self._hosts} rows of {length} tokens, and MaxText is "
                    f"set to {self._shape[0]} of {self._shape[1]}.",
                    "Start MaxText again with a per_device_batch_size and a max_target_length that match.",
                )
        except Exception as error:
            self.error = None if isinstance(error, StopIteration) else error
            raise
        return batch

    def get_state(self) -> dict[str, Any]:
        return self.batches.get_state()

    def set_state(self, state: Any) -> None:
        self.batches.set_state(state)

    def close(self) -> None:
        self.batches.close()
