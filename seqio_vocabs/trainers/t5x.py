"""A deterministic dataset as T5X's training data. configs/t5x/deterministic.gin binds the two functions here.

T5X asks for its data before it restores a checkpoint, so the place comes from the last one in the model's folder.
A small file beside the checkpoints says at which step the data began, and what it was.
"""

import importlib
import json
import os
from collections.abc import Callable
from typing import Any

import gin
import seqio
from clu.data import dataset_iterator

from seqio_vocabs.core import storage
from seqio_vocabs.core.errors import DataError
from seqio_vocabs.deterministic.dataset import RATES
from seqio_vocabs.deterministic.schedule import MAX_ROWS
from seqio_vocabs.identity import comparing
from seqio_vocabs.registering.deterministic import DeterministicDataset

FILE_NAME = "seqio_vocabs_data.json"
FORMAT_VERSION = 1

# By the model's folder, the data that waits to hear at which step T5X starts.
_waiting: dict[str, "_Iterator"] = {}


class _Iterator(dataset_iterator.DatasetIterator):
    def __init__(
        self, rows: DeterministicDataset, batch_size: int, shard: seqio.ShardInfo, model_dir: str, step: int | None
    ) -> None:
        """`step` is that of the last checkpoint in `model_dir`."""
        self._rows, self._size, self._shard, self._model_dir = rows, batch_size, shard, model_dir
        self._path = os.path.join(model_dir, FILE_NAME)
        self._facts = comparing.as_json(rows.facts_at(MAX_ROWS, batch_size))
        is_resumed = step is not None and storage.exists(self._path)
        self._first_step = self._check_record(int(step or 0)) if is_resumed else None
        self._start = int(step or 0) - self._first_step if self._first_step is not None else 0
        self.reset()

    def _check_record(self, step: int) -> int:
        record = json.loads(storage.read_bytes(self._path))
        if record["format_version"] > FORMAT_VERSION:
            raise DataError(f"{self._path} was written by a newer seqio-vocabs.", "Upgrade this one.")
        rows = max((step - record["first_step"]) * self._size, 1)
        then, now = (
            facts | {RATES: [x for x in facts[RATES] if x[0] < rows]} for facts in (record["facts"], self._facts)
        )
        if clauses := comparing.differences(then, now):
            raise DataError(
                f"The run in {self._model_dir} was on other data or settings: {comparing.listed(clauses)}.",
                f"Put back what changed or, to start the new data from its beginning, remove {self._path}.",
            )
        return record["first_step"]

    def starts_at(self, step: int, writes: bool) -> None:
        if self._first_step not in (None, step - self._start):
            raise DataError(
                f"T5X starts at step {step}, and not at that of the last checkpoint in {self._model_dir}.",
                "Remove the later checkpoints, or choose another MODEL_DIR.",
            )
        if writes:
            record = {"format_version": FORMAT_VERSION, "first_step": step - self._start, "facts": self._facts}
            storage.write_bytes(self._path, json.dumps(record, indent=1).encode())

    def __next__(self) -> Any:
        # T5X looks at one batch before it knows its step.
        if self._batches.step > self._start and _waiting.get(self._model_dir) is self:
            raise DataError(
                "Nothing has said at which step T5X started, so the run couldn't be resumed.",
                "Keep train.summarize_config_fn as deterministic.gin binds it.",
            )
        return next(self._batches)

    def reset(self) -> None:
        self._batches = self._rows.batches(self._size, self._shard, self._start)

    @property
    def element_spec(self) -> Any:
        batch = self._rows.batch(self._start, self._size, self._shard)
        return {name: dataset_iterator.ArraySpec(x.dtype, x.shape) for name, x in batch.items()}

    def save(self, filename: Any) -> None:
        """The step says it all."""

    def restore(self, filename: Any) -> None:
        """The step says it all."""


@gin.configurable(module="seqio_vocabs")
def get_t5x_dataset(
    cfg: Any, shard_id: int, num_shards: int, feature_converter_cls: Callable[..., Any], model_dir: str = gin.REQUIRED
) -> dataset_iterator.DatasetIterator:
    """For `train.get_dataset_fn`. Bind other options on `DeterministicDataset`, such as its `rate_changes`."""
    if cfg.module:
        importlib.import_module(cfg.module)
    bound = gin.get_bindings(DeterministicDataset)
    settings = {"split": cfg.split, "seed": cfg.seed or 0, "shuffle": cfg.shuffle, "batch_size": cfg.batch_size}
    converter = feature_converter_cls(pack=cfg.pack)
    rows = DeterministicDataset(cfg.mixture_or_task_name, cfg.task_feature_lengths, converter, **settings | bound)
    step = importlib.import_module("t5x.checkpoints").latest_step(model_dir) if storage.exists(model_dir) else None
    iterator = _Iterator(rows, cfg.batch_size, seqio.ShardInfo(shard_id, num_shards), model_dir, step)
    _waiting[model_dir] = iterator
    return iterator


@gin.configurable(module="seqio_vocabs")
def note_t5x_start(model_dir: str, summary_writer: Any, step: int) -> None:
    """For `train.summarize_config_fn`, the one hook that hears the first step. It writes T5X's own summary too."""
    if iterator := _waiting.pop(model_dir, None):
        iterator.starts_at(step, writes=importlib.import_module("jax").process_index() == 0)
    importlib.import_module("t5x.gin_utils").summarize_gin_config(model_dir, summary_writer, step)
