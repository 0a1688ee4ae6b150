"""Opens caches by their folders, and puts a run together. Both `open_dataset` and `DeterministicDataset` end here."""

import dataclasses
import os
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from seqio_vocabs.cache.recipes.rates import Rates, check_rates
from seqio_vocabs.core.errors import DataError
from seqio_vocabs.core.numbers import whole_number
from seqio_vocabs.deterministic import advice, folders
from seqio_vocabs.deterministic.dataset import RowSource
from seqio_vocabs.deterministic.members import Members
from seqio_vocabs.deterministic.run import ORDER_VERSIONS, Change, Phase, Run
from seqio_vocabs.deterministic.stage import Stage, all_lengths, checked_lengths, checked_stages
from seqio_vocabs.deterministic.views import View
from seqio_vocabs.objectives.base import SIDES, Objective
from seqio_vocabs.objectives.packing.format import ROWS_VERSIONS, ConverterKind, RowSettings, check_settings

Member = str | os.PathLike[str] | View


def open_dataset(
    caches: Member | Mapping[Member, float] | Sequence[Member],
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
            sizes. Each cache becomes a Task with the cache's name. A `View` can stand in place of any folder.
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
    members = Members(lambda folder: folders.open_folder(folder, split, objective, tokenizer, wanted), split, wanted)
    if isinstance(caches, Mapping):
        check_rates("open_dataset", caches)
        rates = members.rates(caches, "tokens")
    else:
        rates = members.by_size([caches] if isinstance(caches, str | os.PathLike | View) else caches)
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
        stage_rates = None
        if stage.rates is not None:
            given = stage.rates
            stage_rates = members.rates(given, rates.unit) if isinstance(given, Mapping) else members.by_size(given)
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
                exclude=members.excluded_by(stage),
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
