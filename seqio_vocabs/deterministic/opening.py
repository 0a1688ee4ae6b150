"""Opens caches by their folders, and puts a run together. Both `open_dataset` and `DeterministicDataset` end here."""

import dataclasses
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from seqio_vocabs.cache.recipes.rates import Rates, check_rates
from seqio_vocabs.core import storage
from seqio_vocabs.core.errors import DataError
from seqio_vocabs.deterministic import advice, folders
from seqio_vocabs.deterministic.dataset import RowSource
from seqio_vocabs.deterministic.run import ORDER_VERSIONS, Change, Phase, Run
from seqio_vocabs.deterministic.stage import Stage, all_lengths, checked_lengths, checked_stages, whole_number
from seqio_vocabs.deterministic.task import OpenTask
from seqio_vocabs.objectives.base import LOSS_MASK, SIDES, Objective
from seqio_vocabs.objectives.packing.format import ROWS_VERSIONS, ConverterKind, RowSettings, check_settings

Folder = str | os.PathLike[str]


def open_dataset(
    caches: Folder | Mapping[Folder, float] | Sequence[Folder],
    lengths: Mapping[str, int],
    *,
    objective: Objective | str | None = None,
    split: str = "train",
    seed: int = 0,
    shuffle: bool | str = True,
    packing: str | None = "best_fit",
    start: str | None = None,
    max_segments: int | None = None,
    batch_size: int | None = None,
    steps: int | None = None,
    num_epochs: int | None = None,
    stages: Sequence[Stage] = (),
    tags: bool = False,
    tokenizer: Any = None,
    decoder_only: bool = False,
    bos_id: int | None = None,
    pad_id: int | None = None,
    rows_version: int = ROWS_VERSIONS[-1],
) -> RowSource:
    """Opens one or more caches as a deterministic dataset of rows and batches, for any trainer.

    The batch at each step depends only on the caches, these arguments and the step. So a run resumes from its step
    number, on any number of hosts. Reading needs no TensorFlow, SeqIO, source files or tokenizer files. The defaults
    are right for the model that the tokenizer belongs to.

    Args:
        caches: The folder of a cache that `seqio-vocabs cache` made, such as "cache/web". To mix several, pass
            `{folder: rate}`, where the rates are shares of the tokens, or a list of folders, which are mixed by their
            sizes. Each cache becomes a Task with the cache's name.
        lengths: The sequence lengths: `{"targets": N}`, and "inputs" too for an objective that has inputs.
        objective: An objective or its name. By default it is the one that each cache was made for. Another must use the
            same tokens, as "span_corruption", "prefix_lm" and "ul2" use those of "lm". An objective with a `shape` of
            your own must always be passed.
        split: The split to read.
        seed: Decides the order, and anything random in the objective.
        shuffle: True shuffles all the data, anew in each epoch. "blocks" shuffles blocks of about a million tokens and
            the rows inside them, which takes far fewer requests to a bucket, and needs `batch_size`. False doesn't
            shuffle.
        packing: "best_fit" fills the rows and cuts no example. "concat" cuts examples at the ends of rows. "sequential"
            is SeqIO's way. None gives each example a row of its own.
        start: "bos" or "first_token", as for `LMFeatureConverter`. By default each example begins as the tokenizer's
            model expects: a conversation as its template wrote it, and a document with a BOS only if the model has one
            there.
        max_segments: The most examples in a row.
        batch_size: The number of rows in the global batch, over all hosts. The number of hosts must divide it.
        steps: Ends the dataset after this many steps, and keeps the rates to the end. Without it or `num_epochs`, the
            dataset is endless.
        num_epochs: Ends the dataset once every Task has given this many epochs. Pass 1 for evaluation. It doesn't keep
            the rates of a mix, and a warning gives the real shares.
        stages: Changes to the run from some step on, each a `Stage`.
        tags: Adds two features to each row. "task_index" is the place of its Task in `task_names`, and "target_bytes"
            is the number of UTF-8 bytes in its tokens that have loss.
        tokenizer: A vocabulary, a `Tokenizer` or a name to load. It is needed only for a cache without its own copy of
            the tokenizer, such as one of a `PythonVocabulary`. It is checked against the cache.
        decoder_only: For an objective with inputs, put them before the targets in one sequence, instead of making
            features for an encoder. No EOS stands between them.
        bos_id: The id that goes before each example, in place of the tokenizer's choice.
        pad_id: The id that fills the rows. By default it is the tokenizer's pad token or, if it has none, its EOS.
        rows_version: Pass an earlier one only to finish a run that began with those rows, and that resumes from its
            step number alone. A saved state names its version, and resumes in that.

    Returns:
        A `RowSource`. `rows[i]` is a row, `rows.batch(step)` is a batch, and `rows.batches()` is an iterator whose
        position can be saved.

    Raises:
        CacheError: A folder holds no cache, or one that doesn't fit the objective or the tokenizer.
        DataError: An argument is wrong.

    Examples:
        >>> rows = sv.open_dataset("cache/web", {"targets": 64}, batch_size=8)
        >>> rows.batch(1000)["decoder_target_tokens"].shape
        (8, 64)
        >>> rows.batch(1000, shard_info=(1, 2))["decoder_target_tokens"].shape  # The second of two hosts.
        (4, 64)
    """
    check_settings(packing or "best_fit", start, max_segments)
    stages = checked_stages(stages)
    wanted = all_lengths(lengths, stages)
    members = Members(lambda folder: folders.open_folder(folder, split, objective, tokenizer, wanted))
    if isinstance(caches, Mapping):
        check_rates("open_dataset", caches)
        rates = members.rates(caches, "tokens")
    else:
        rates = members.by_size([caches] if isinstance(caches, str | os.PathLike) else caches)
    first = next(iter(members.tasks.values()))
    features = first.features
    model: ConverterKind = "Preference" if SIDES[0] in features else "LM"
    if "inputs" in features:
        model = "Decoder" if decoder_only else "EncDec"
    if ("inputs" in features) != ("inputs" in checked_lengths("lengths", lengths)):
        raise DataError(
            f"The lengths are {dict(lengths)}, but Task {first.name}, with the objective {first.shaping.name}, has "
            f"the features {', '.join(features)}.",
            "Give a length for its inputs too."
            if "inputs" in features
            else "Pass an objective that makes inputs, or leave that length out.",
        )
    settings = RowSettings(model, packing, start, bos_id, pad_id, max_segments=max_segments, reader="open_dataset")
    ending: Any = {"batch_size": batch_size, "steps": steps, "num_epochs": num_epochs}
    order: Any = {"seed": seed, "shuffle": shuffle, "stages": stages, "tags": tags, "rows_version": rows_version}
    rows = RowSource(make_run(members, rates, lengths, settings, **ending, **order))
    advice.on_opening(rows._timeline)
    return rows


class Members:
    """Collects a run's Tasks, as its rates and its stages name them."""

    def __init__(self, open_folder: Callable[[str], list[OpenTask]]) -> None:
        """`open_folder` gives a cache's Task, or UL2's seven."""
        self.tasks: dict[str, OpenTask] = {}
        self._open_folder = open_folder
        # By a cache's folder and by its name: that name, and the rates of its Tasks if it has several.
        self._known: dict[str, tuple[str, Rates | None]] = {}

    def add(self, task: OpenTask) -> None:
        first, same = next(iter(self.tasks.values()), task), self.tasks.setdefault(task.name, task)
        if same.data.cache.folder != task.data.cache.folder:
            raise DataError(
                f"The caches in {same.data.cache.folder} and {task.data.cache.folder} are both named {task.name}.",
                "Cache one of them under another name, since a Task's name decides its order.",
            )
        if task.tokenizer.fingerprint != first.tokenizer.fingerprint:
            raise DataError(
                f"{first.name} was cached with {first.tokenizer}, and {task.name} with {task.tokenizer}, whose ids "
                "differ.",
                "Mix only caches that have the same vocabulary.",
            )
        features = [sorted(member.features.keys() - {LOSS_MASK}) for member in (first, task)]
        if features[0] != features[1]:
            raise DataError(
                f"{first.name} has the features {features[0]}, and {task.name} has {features[1]}.",
                "Mix Tasks with the same features.",
            )

    def find(self, key: Any) -> tuple[str, Rates | None] | None:
        """The name of a member that the run has had, and its own rates if it is a Mixture."""
        if not isinstance(key, str | os.PathLike):
            return None
        if key in self.tasks:
            return str(key), None
        folder = storage.absolute(key).rstrip("/")
        same_folder = ((name, None) for name, task in self.tasks.items() if task.data.cache.folder == folder)
        return self._known.get(os.fspath(key)) or self._known.get(folder) or next(same_folder, None)

    def open(self, key: Any) -> tuple[str, Rates | None]:
        """`find`, but a new member is opened."""
        if found := self.find(key):
            return found
        if not isinstance(key, str | os.PathLike):
            raise DataError(f"{key!r:.80} names no cache.", "Pass a cache's folder, such as 'cache/web'.")
        folder = storage.absolute(key).rstrip("/")
        tasks = self._open_folder(folder)
        for task in tasks:
            self.add(task)
        name, inner = tasks[0].name, None
        if len(tasks) > 1:
            name, inner = name.rpartition("_span")[0], Rates({task.name: 1.0 for task in tasks}, "examples")
        self._known[folder] = self._known[name] = name, inner
        return name, inner

    def rates(self, given: Mapping[Any, float], unit: str) -> Rates:
        found = [self.open(key) for key in given]
        by_name = {name: float(rate) for (name, _), rate in zip(found, given.values(), strict=True)}
        if len(by_name) < len(given):
            raise DataError(f"The rates {dict(given)} name a Task twice.", "Name each cache once.")
        return Rates(by_name, unit, {name: inner for name, inner in found if inner})

    def by_size(self, keys: Iterable[Any]) -> Rates:
        """Rates in proportion to the caches' tokens."""
        keys = list(keys) if isinstance(keys, Iterable) else [keys]
        if not keys:
            raise DataError("No cache is given.", "Pass a cache's folder, such as 'cache/web'.")
        if len(set(keys)) < len(keys):
            raise DataError(f"{keys} names a cache twice.", "Name each cache once.")
        rates = self.rates(dict.fromkeys(keys, 1), "tokens")
        tasks = {name: next(rates.inner[name].task_names()) if name in rates.inner else name for name in rates.by_name}
        sizes = {name: self.tasks[task].data.tokens for name, task in tasks.items()}
        return dataclasses.replace(rates, by_name=sizes, size_power=1)

    def task_names(self, key: Any, step: int) -> list[str]:
        """The Tasks that a key of a Stage's `exclude` or `restart` stands for."""
        if not (found := self.find(key)):
            raise DataError(
                f"The Stage at step {step} names {getattr(key, 'name', key)!r}, which the run doesn't have by then.",
                f"Name one of {', '.join(self.tasks)}.",
            )
        return list(found[1].task_names()) if found[1] else [found[0]]


def make_run(
    members: Members,
    rates: Rates,
    lengths: Mapping[str, int],
    rows: RowSettings,
    *,
    seed: int,
    shuffle: bool | str,
    batch_size: int | None,
    steps: int | None,
    num_epochs: int | None,
    stages: Sequence[Stage],
    tags: bool,
    rows_version: int,
    order_version: int = ORDER_VERSIONS[-1],
) -> Run:
    """Checks the options that `open_dataset` and `DeterministicDataset` share, and finds the stages' Tasks.

    `stages` come from `checked_stages`.
    """
    seed = np.asarray(seed).tolist()
    if not isinstance(seed, int):
        raise DataError(f"The seed is {seed!r}, but a deterministic dataset needs a fixed one.", "Pass a whole number.")
    if shuffle not in (True, False, "blocks"):
        raise DataError(f"shuffle is {shuffle!r}.", "Pass True, False or 'blocks'.")
    if order_version not in ORDER_VERSIONS:
        raise DataError(f"There is no order_version {order_version!r}.", "Pass 1 or 2.")
    if rows_version not in ROWS_VERSIONS:
        raise DataError(f"There is no rows_version {rows_version!r}.", "Pass 1, 2 or 3.")
    bos_id, pad_id = _optional("bos_id", rows.bos_id, -1), _optional("pad_id", rows.pad_id, -1)
    rows = dataclasses.replace(rows, rows_version=rows_version, bos_id=bos_id, pad_id=pad_id)
    batch_size = _optional("batch_size", batch_size, 1)
    steps, num_epochs = _optional("steps", steps, 1), _optional("num_epochs", num_epochs, 1)
    if steps and num_epochs:
        raise DataError("steps and num_epochs both say where the dataset ends.", "Pass one of them.")
    names = sorted(members.tasks)
    start = Phase(0, rates, batch_size, checked_lengths("lengths", lengths), len(names))
    changes = []
    for stage in stages:
        stage_rates = None if stage.rates is None else members.rates(stage.rates, rates.unit)
        names += sorted(members.tasks.keys() - set(names))
        restart = [name for key in stage.restart for name in members.task_names(key, stage.step)]
        changes.append(
            Change(
                stage.step,
                task_count=len(names),
                rates=stage_rates,
                batch_size=stage.batch_size,
                lengths=stage.lengths,
                skip_steps=stage.skip_steps,
                exclude=_excluded(members, stage),
                restart=restart,
            )
        )
    tasks = [members.tasks[name].for_workers(bool(tags)) for name in names]
    shuffle = shuffle if shuffle == "blocks" else bool(shuffle)
    run = Run(tasks, rows, start, changes, seed, shuffle, order_version, num_epochs, steps, bool(tags))
    run.check()
    return run


def _optional(name: str, value: Any, least: int) -> int | None:
    return None if value is None else whole_number(name, value, least)


def _excluded(members: Members, stage: Stage) -> dict[str, np.ndarray]:
    excluded: dict[str, np.ndarray] = {}
    for key, documents in (stage.exclude or {}).items():
        for name in members.task_names(key, stage.step):
            excluded[name] = np.array(sorted({*documents, *excluded.get(name, ())}), np.int64)
            if (last := excluded[name].max(initial=0)) >= (count := members.tasks[name].data.count):
                raise DataError(
                    f"The Stage at step {stage.step} excludes document {last} of {name}, which has {count:,}.",
                    "Pass the numbers that `origins_at` gives.",
                )
    return excluded
