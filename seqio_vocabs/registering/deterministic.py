"""Makes a deterministic dataset of a Task or a Mixture."""

import dataclasses
import warnings
from collections.abc import Mapping
from fractions import Fraction
from typing import Any

import gin
import numpy as np
import seqio

from seqio_vocabs.converters.classes import Converter, as_ours
from seqio_vocabs.core import hashing, storage
from seqio_vocabs.core.errors import CacheError, DataError
from seqio_vocabs.deterministic.dataset import Order, RowSource
from seqio_vocabs.deterministic.epochs import Epochs
from seqio_vocabs.deterministic.shaped import examples_for
from seqio_vocabs.identity import comparing
from seqio_vocabs.identity.describing import using_version, whole_options
from seqio_vocabs.recipes import finding
from seqio_vocabs.registering import rates
from seqio_vocabs.registering.task import BatchedTask
from seqio_vocabs.store.documents import open_documents
from seqio_vocabs.stream.counting import Size


@gin.configurable(module="seqio_vocabs")
class DeterministicDataset(RowSource):
    """A cached Task's or Mixture's rows by their number. Row i is a pure function of the caches, these arguments and i.

    Args:
        converter: One of this package's feature converters, or SeqIO's of the same name.
        shuffle: True shuffles all the data, anew in each epoch. "blocks" shuffles blocks of about a million tokens
            and the rows inside them, which takes far fewer requests to a bucket, and needs `batch_size`.
        num_epochs: None is endless. A finite Mixture keeps its rates while its Tasks last, and gives all their rows.
        rate_changes: `{step: {name: rate}}`, a Mixture's rates from that step on. It needs `batch_size`.
        batch_size: That of the global batch.
    """

    def __init__(
        self,
        task_or_name: Any,
        lengths: Mapping[str, int],
        converter: seqio.FeatureConverter,
        *,
        split: str = "train",
        seed: int = 0,
        shuffle: bool | str = True,
        num_epochs: int | None = None,
        rate_changes: Mapping[int, Mapping[Any, float]] | None = None,
        batch_size: int | None = None,
    ) -> None:
        provider = seqio.get_mixture_or_task(task_or_name) if isinstance(task_or_name, str) else task_or_name
        # A trainer's numbers are often NumPy's.
        seed, num_epochs, batch_size = (np.asarray(number).tolist() for number in (seed, num_epochs, batch_size))
        lengths = {name: np.asarray(length).tolist() for name, length in lengths.items()}
        _check(seed, shuffle, num_epochs, rate_changes, batch_size)
        members = [task for task in seqio.get_subtasks(provider) if split in task.splits]
        if not members:
            raise DataError(f"{provider.name} has no split {split!r}.", f"Pass one of {', '.join(provider.splits)}.")
        if isinstance(provider, seqio.Mixture):
            provider._check_compatible_features()
        lanes = batch_size if shuffle == "blocks" else None if shuffle else 0
        lacks_bos = any(getattr(task, "lacks_bos", False) for task in members)
        settings = split, dict(lengths), as_ours(converter), lacks_bos, seed, lanes
        near = next(iter(seqio.get_global_cache_dirs()), "")
        opened = storage.side_by_side(lambda task: open_epochs(task, *settings), members, near)
        tasks = dict(zip(members, opened, strict=True))
        changes = [
            (0, None),
            *((step * int(batch_size or 0), own) for step, own in sorted((rate_changes or {}).items())),
        ]
        shares = {row: _shares_of_rows(provider, tasks, own, split) for row, own in changes}
        facts = {
            "the data": comparing.digest([task.examples.documents.digest for task in opened]),
            "the objectives, lengths and converter": comparing.digest([task.examples.digest for task in opened]),
            "the Tasks": comparing.digest([task.name for task in members]),
            "seed": seed,
            "shuffle": shuffle,
            "num_epochs": num_epochs if len(members) > 1 else None,
        }
        super().__init__(Order(opened, list(shares.items()), num_epochs, facts, batch_size))
        for name, counts in self.counts().items():
            if lost := {kind: count for kind, count in counts.items() if kind.startswith(("trunc", "drop")) and count}:
                warnings.warn(f"At the lengths {dict(lengths)}, each epoch of Task {name} has {lost}.", stacklevel=2)


def _check(seed: Any, shuffle: Any, num_epochs: Any, rate_changes: Any, batch_size: Any) -> None:
    if not isinstance(seed, int):
        raise DataError(f"The seed is {seed!r}, and the order is a function of it.", "Pass a whole number.")
    if shuffle not in (True, False, "blocks"):
        raise DataError(f"shuffle is {shuffle!r}.", "Pass True, False or 'blocks'.")
    if num_epochs is not None and (not isinstance(num_epochs, int) or num_epochs < 1):
        raise DataError(f"num_epochs is {num_epochs!r}.", "Pass 1 or more, or None.")
    if (rate_changes or shuffle == "blocks") and not batch_size:
        raise DataError("rate_changes and shuffle='blocks' go by steps.", "Pass the global batch_size too.")
    if rate_changes and (num_epochs or not all(isinstance(step, int) and step >= 0 for step in rate_changes)):
        raise DataError("rate_changes is for an endless dataset, and its keys are steps.", "Mend it, or num_epochs.")


def open_epochs(
    task: seqio.Task,
    split: str,
    lengths: dict[str, int],
    converter: Converter,
    lacks_bos: bool,
    seed: int,
    lanes: int | None,
) -> Epochs:
    if not isinstance(task, BatchedTask) or not task.is_as_made:
        raise DataError(
            f"The steps of Task {task.name} run only in tf.data, and can't be read by number.",
            "Register it with add_task, its steps as preprocess and an Objective.",
        )
    with using_version(1):
        recipe, identity = task.recipe, task.recipe.identity()
    if not task.cache_dir:
        raise finding.no_cache(task.name, seqio.get_global_cache_dirs(), "A deterministic dataset reads one. Build it")
    cache = finding.open_cache(recipe, split, seqio.get_global_cache_dirs())
    if (documents := open_documents(cache)) is None:
        command = cache.command.removesuffix(" --overwrite")
        raise CacheError(f"The cache in {cache.folder} has no index.", f"Add one, without tokenizing again: {command}")
    own = recipe.objective.features(recipe.tokenizer)
    features = {
        name: dataclasses.replace(x, dtype=task.output_features[name].dtype.name, rank=task.output_features[name].rank)
        for name, x in own.items()
    }
    format = converter.row_format(lengths, [*features, *recipe.source.selection.keep_fields], lacks_bos)
    if wrong := [name for name in format.lengths if (features[name].dtype, features[name].rank) != ("int32", 1)]:
        raise DataError(f"Task {task.name} has {wrong[0]!r} in a form that no row holds.", "Make it int32 of rank 1.")
    shaping = {
        name: fact
        for name, fact in identity.examples.facts.items()
        if name not in ("shuffle_buffer_size", "stream_version", "float_weights")
    }
    facts = [
        documents.digest,
        identity.vocabulary,
        shaping,
        lengths,
        comparing.without_defaults(whole_options(format)),
    ]
    key = hashing.key_of(seed, task.name)
    common = task.name, documents, features, lengths, format, recipe.objective.too_long, comparing.digest(facts), key
    return Epochs(examples_for(recipe.objective, recipe.tokenizer, *common, lanes is None), lanes)


def _shares_of_rows(
    provider: Any, tasks: Mapping[Any, Epochs], own: Mapping[Any, float] | None, split: str
) -> list[Fraction]:
    layouts = {task: epochs.layout(0) for task, epochs in tasks.items()}
    if not isinstance(provider, seqio.Mixture):
        if own is not None:
            raise DataError(f"{provider.name} is a Task, and has no rates to change.", "Leave rate_changes out.")
        return [Fraction(1)]
    examples = rates.example_shares(
        provider, split, lambda task: Size(layouts[task].examples, layouts[task].tokens), own
    )
    # Rounded, so that a last digit that differs between two machines' `pow` can't change the order.
    return [
        Fraction(f"{examples.get(task, 0) * layout.rows / layout.examples:.9e}") for task, layout in layouts.items()
    ]
