"""A `seqio.Mixture` that stays in batches, mixes conversations with plain text, and weighs by examples or tokens."""

import dataclasses
import math
import numbers
import secrets
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import gin
import seqio
import tensorflow as tf

from seqio_vocabs.cache.recipes.rates import UNITS, Budget, Size, check_rates, within_budget
from seqio_vocabs.core import hashing, storage
from seqio_vocabs.core.errors import DataError
from seqio_vocabs.core.once import lazy
from seqio_vocabs.core.ragged import Column
from seqio_vocabs.deterministic.views import View
from seqio_vocabs.migrations.streams import CHANGED
from seqio_vocabs.objectives.base import LOSS_MASK
from seqio_vocabs.seqio_adapters.registering import rates
from seqio_vocabs.seqio_adapters.registering.task import BatchedTask
from seqio_vocabs.seqio_adapters.registering.view_task import ViewTask, task_of
from seqio_vocabs.seqio_adapters.stream.batches import (
    Batch,
    Dataset,
    has_batches,
    map_batches,
    resumable,
    to_batches,
    to_examples,
)
from seqio_vocabs.seqio_adapters.stream.mixing import FEW_TASKS, Mixer
from seqio_vocabs.seqio_adapters.stream.numpy_stream import NumpyStream, can_stream
from seqio_vocabs.seqio_adapters.stream.provenance import IS_SEQUENCE
from seqio_vocabs.seqio_adapters.stream.reading import Read
from seqio_vocabs.seqio_adapters.stream.saved_iterators import Mark, mark
from seqio_vocabs.sources.pieces import BLOCKS_PER_BATCH


@gin.configurable(module="seqio_vocabs")
def add_mixture(
    name: str,
    tasks: Any,
    *,
    temperature: float = 1.0,
    unit: str = "examples",
    token_budget: float | None = None,
    max_epochs: float | None = None,
) -> "BatchedMixture":
    """Registers a `seqio.Mixture` of Tasks, weighted by examples or by tokens.

    Conversations can be mixed with plain text, which then has loss on every token. Registering the same Mixture again
    returns the first one.

    Args:
        name: The Mixture's name in SeqIO's registry.
        tasks: `{member: rate}`, or a list of such pairs, where a member is a Task, a Mixture, the name of one, or a
            `View`. For a list of members without rates, the rates follow from their sizes. Sizes come from the caches,
            or else are counted once in each process. Only a deterministic dataset reads a Mixture with a View.
        temperature: For members without rates: each one's rate is its size raised to `1 / temperature`.
        unit: "examples" or "tokens": what the rates are shares of, and what sizes are counted in.
        token_budget: The number of tokens that the whole run takes. Pass it together with `max_epochs`.
        max_epochs: How often a Task may repeat within `token_budget`. The rate of one that would repeat more often is
            lowered, and the others share what it gives up, as in UniMax (Chung et al., 2023).

    Returns:
        The Mixture, a `BatchedMixture`.

    Raises:
        DataError: An argument is wrong, the Tasks have different features, or a Task or another Mixture has this name.

    Examples:
        >>> for name in "web", "books":
        ...     task = sv.add_task(name, {"train": sv.tasks.DEMO_TEXT}, sv.tasks.DEMO_VOCABULARY, "lm")
        >>> mixture = sv.add_mixture("both", {"web": 3, "books": 1})
        >>> {task.name: share for task, share in mixture.example_shares("train", None).items()}
        {'web': 0.75, 'books': 0.25}
    """
    budget = _budget(name, token_budget, max_epochs)
    listed = (
        list(tasks.items()) if isinstance(tasks, Mapping) else list(tasks) if isinstance(tasks, list | tuple) else []
    )
    pairs = [tuple(item) if isinstance(item, list | tuple) else (item, None) for item in listed]
    if not pairs or any(len(pair) != 2 for pair in pairs) or len({rate is None for _, rate in pairs}) > 1:
        raise DataError(
            f"Mixture {name}: tasks is {tasks!r:.200}.", "Pass {Task or name: rate}, or a list of Tasks or names."
        )
    if unit not in UNITS or not isinstance(temperature, numbers.Real) or not float(temperature) > 0:
        raise DataError(
            f"Mixture {name}: unit is {unit!r} and temperature {temperature!r}.",
            "Pass 'examples' or 'tokens' as the unit, and a temperature above 0.",
        )
    given = {_member(name, member): rate for member, rate in pairs}
    if len(given) < len(pairs):
        raise DataError(f"Mixture {name} names a Task twice.", "Name each Task once.")
    if pairs[0][1] is not None:
        check_rates(f"Mixture {name}", {member.name: rate for member, rate in given.items()})
        if temperature != 1:
            raise DataError(
                f"Mixture {name} has both rates and a temperature, which applies only where sizes decide the rates.",
                "Pass one of them.",
            )
    if name in seqio.TaskRegistry.names():
        raise DataError(f"A Task named {name} is already registered.", "Choose another name for the Mixture.")
    if name not in seqio.MixtureRegistry.names():
        seqio.MixtureRegistry.add_provider(name, BatchedMixture(name, given, temperature, unit, budget))
    mixture = seqio.MixtureRegistry.get(name)
    if getattr(mixture, "settings", None) != (given, temperature, unit, budget):
        raise DataError(f"Another Mixture named {name} is already registered.", "Choose another name.")
    return mixture


def _budget(name: str, token_budget: Any, max_epochs: Any) -> Budget | None:
    if token_budget is None and max_epochs is None:
        return None
    if not all(
        isinstance(number, numbers.Real) and 0 < float(number) < math.inf for number in (token_budget, max_epochs)
    ):
        raise DataError(
            f"Mixture {name}: token_budget is {token_budget!r} and max_epochs {max_epochs!r}.",
            "Pass both as numbers above 0, or neither.",
        )
    return Budget(float(token_budget), float(max_epochs))


def _member(mixture_name: str, member: Any) -> Any:
    if isinstance(member, View):
        return task_of(member)
    if isinstance(member, seqio.Task | seqio.Mixture):
        return member
    if not isinstance(member, str) or not (
        member in seqio.TaskRegistry.names() or member in seqio.MixtureRegistry.names()
    ):
        raise DataError(f"Mixture {mixture_name}: {member!r} isn't a registered Task or Mixture.", "Register it first.")
    return seqio.get_mixture_or_task(member)


class BatchedMixture(seqio.Mixture):
    """What `add_mixture` returns: a `seqio.Mixture` that works on batches of examples inside, for speed.

    It has all the members of `seqio.Mixture`. Those below are new, or behave differently.
    """

    def __init__(
        self,
        name: str,
        members: Mapping[Any, float | None],
        temperature: float,
        unit: str,
        budget: Budget | None = None,
    ) -> None:
        # SeqIO's constructor would refuse a Task with a loss mask beside one without.
        self.settings, self.unit, self.budget = (dict(members), temperature, unit, budget), unit, budget
        self._name, self._source_info = name, None
        self._task_map = {member.name: member for member in members}
        self._tasks = [member for member in members if isinstance(member, seqio.Task)]
        self._sub_mixtures = [member for member in members if isinstance(member, seqio.Mixture)]
        self._sample_fn = _sample
        names = {task.name: sorted(task.output_features.keys() - {LOSS_MASK}) for task in self.tasks}
        first = self.tasks[0].name
        if other := next((task for task in names if names[task] != names[first]), None):
            raise DataError(
                f"Mixture {name}: {first} has the features {names[first]}, and {other} has {names[other]}.",
                "Mix Tasks with the same features.",
            )

    def __reduce__(self) -> tuple[Any, ...]:
        return BatchedMixture, (self.name, *self.settings)

    @lazy
    def tasks(self) -> list[seqio.Task]:
        """All the Mixture's Tasks, including those of the Mixtures inside it."""
        return super().tasks

    @lazy
    def given_rates(self) -> dict[str, float]:
        """Each member's rate, by its name, in the Mixture's unit. Any sizes are looked up on first use."""
        members, temperature, unit, _ = self.settings
        if None not in members.values():
            return {member.name: rate for member, rate in members.items()}
        with storage.sharing_listings():
            sizes = {member.name: rates.size_of(member, unit) for member in members}
        # A low temperature would raise a size past what a float holds.
        scale = 1 if temperature >= 0.1 else max(sizes.values())
        return {name: (size / scale) ** (1 / temperature) for name, size in sizes.items()}

    @property
    def _size_power(self) -> float:
        members, temperature, *_ = self.settings
        return 1 / temperature if None in members.values() else 0

    @lazy
    def _task_to_rate(self) -> dict[str, float]:
        """SeqIO's rates are in examples. Those of tokens are converted by the lengths of whole documents."""
        if self.unit == "examples" and not self.budget:
            return self.given_rates
        sizes = {
            name: Size(*(rates.size_of(member, unit) for unit in UNITS)) for name, member in self._task_map.items()
        }
        by_member = self.given_rates
        if self.unit == "tokens":
            by_member = {
                name: rate * sizes[name].examples / max(sizes[name].tokens, 1) for name, rate in by_member.items()
            }
        return within_budget(by_member, sizes, self.budget) if self.budget else by_member

    @property
    def output_features(self) -> Mapping[str, seqio.Feature]:
        """The features that the Tasks share, and "loss_mask" if any Task has one."""
        masks = [task.output_features[LOSS_MASK] for task in self.tasks if LOSS_MASK in task.output_features]
        features = dict(self.tasks[0].output_features)
        return features | ({LOSS_MASK: max(masks, key=lambda mask: mask.dtype.is_floating)} if masks else {})

    def _check_compatible_features(self) -> None:
        first, *others = self.tasks
        for task in others:
            for name, feature in first.output_features.items():
                other = task.output_features.get(name)
                if name != LOSS_MASK and (
                    dataclasses.replace(other, add_eos=feature.add_eos, required=feature.required) != feature
                ):
                    raise DataError(
                        f"Mixture {self.name}: {first.name} has {name} as {feature}, and {task.name} as {other}.",
                        "Give that feature the same vocabulary, type and rank in every Task.",
                    )

    @storage.sharing_listings()
    def get_dataset(
        self,
        sequence_length: Mapping[str, Any] | None = None,
        split: str = "train",
        use_cached: bool = False,
        shuffle: bool = True,
        seed: int | None = None,
        shard_info: seqio.ShardInfo | None = None,
        num_epochs: int | None = None,
        copy_pretokenized: bool = False,
        compute_stats_empirically: bool = False,
        log_mixing_proportions: bool = True,
        passthrough_features: Sequence[str] | None = None,
        trim_output_features: bool = True,
        try_in_mem_cache: bool = True,
    ) -> Dataset:
        """Returns the mixed examples as a `tf.data.Dataset`, as `seqio.Mixture.get_dataset` does.

        A field that all the Tasks keep stays in the examples. Where conversations are mixed with documents that get a
        BOS, the feature "is_sequence" is true for the conversations. `sequence_length`, `split`, `use_cached`,
        `shuffle`, `seed`, `shard_info` and `trim_output_features` are as for `BatchedTask.get_dataset`. SeqIO's
        `compute_stats_empirically`, `log_mixing_proportions` and `try_in_mem_cache` have no effect.

        Args:
            num_epochs: How often to read each Task. The Mixture ends as soon as one Task does. None repeats without
                end.
            copy_pretokenized: Keep the features' texts, "NAME_pretokenized", if the Tasks have them.
            passthrough_features: The names of other features to keep.

        Raises:
            DataError: The Tasks differ in a feature's vocabulary, type or rank.
        """
        self._check_compatible_features()
        for view in (task for task in self.tasks if isinstance(task, ViewTask)):
            view.get_dataset()
        num_epochs = None if num_epochs == -1 else num_epochs
        read = Read(split, shuffle, seed, shard_info, num_epochs is None)
        shares = self.example_shares(split, sequence_length)
        ours = [task for task in shares if _can_stream(task, use_cached)]
        pieces = BLOCKS_PER_BATCH if len(shares) <= FEW_TASKS else 1

        def stream_of(task: BatchedTask) -> NumpyStream:
            return NumpyStream(task.recipe, sequence_length, read, use_cached, pieces, trim_output_features)

        streams = list(map(stream_of, ours))
        options = {"shuffle": shuffle, "seed": seed, "shard_info": shard_info, "num_epochs": num_epochs}
        others = {
            task: task.get_dataset(
                sequence_length, split, use_cached, trim_output_features=trim_output_features, **options
            )
            for task in sorted(shares.keys() - ours, key=lambda task: task.name)
        }
        found = [stream.columns for stream in streams] + [_columns_of(dataset) for dataset in others.values()]
        asked = [
            *(passthrough_features or ()),
            *(f"{name}_pretokenized" for name in self.output_features if copy_pretokenized),
        ]
        columns = self._columns(found, shares, asked)
        if _begin_in_two_ways(shares):
            columns[IS_SEQUENCE] = Column("bool", 0)
        datasets = [_conformed(dataset, columns, _is_sequence(task)) for task, dataset in others.items()]
        weights = [shares[task] for task in others]
        host_seed = (
            int(hashing.key_of(seed if seed is not None else secrets.token_hex() if shuffle else 0, read.host)) >> 1
        )
        if streams:
            mixer = Mixer(streams, [shares[task] for task in ours], columns, num_epochs)
            datasets.append(to_examples(resumable(mixer.batches(host_seed)).prefetch(1)))
            weights.append(sum(shares[task] for task in ours))

        def stored_settings() -> dict[str, Any]:
            settings: dict[str, Any] = {
                f"the rate of {task.name}": float(f"{share:.6g}") for task, share in shares.items()
            }
            for task, stream in zip(ours, streams, strict=True):
                both = task._run_settings(None, Read(split), use_cached) | stream.settings
                settings |= {f"{task.name}: {name}": value for name, value in both.items()}
            if IS_SEQUENCE in columns:
                settings[CHANGED] = "conversations and documents are told apart"
            return (
                settings
                | read.settings(sequence_length)
                | {"part": "mixture", "num_epochs": None if read.is_endless else int(num_epochs or 0)}
            )

        mixed = datasets[0] if len(datasets) == 1 else resumable(_sample(datasets, weights, host_seed))
        mark(to_batches(mixed) if has_batches(mixed) else mixed, Mark(f"Mixture {self.name}", stored_settings))
        return mixed

    def example_shares(self, split: str, lengths: Mapping[str, Any] | None) -> dict[Any, float]:
        """Returns `{Task: share}`, each Task's share of the examples when `split` is read at these `lengths`."""
        return rates.example_shares(self, split, lengths)

    def _columns(self, found: list[dict[str, Column]], tasks: Any, asked: Sequence[str]) -> dict[str, Column]:
        kept = [
            set(task.recipe.source.selection.keep_fields) if isinstance(task, BatchedTask) else set() for task in tasks
        ]
        columns = {name: Column(x.dtype.name, x.rank) for name, x in self.output_features.items()}
        if LOSS_MASK in columns and any(task_columns.get(LOSS_MASK) == Column("float32", 1) for task_columns in found):
            columns[LOSS_MASK] = Column("float32", 1)  # A cache may hold float weights that its Task wasn't told of.
        for name in sorted({*set.intersection(*kept), *asked} - columns.keys()):
            kinds = {task_columns.get(name) for task_columns in found}
            if len(kinds) == 1 and None not in kinds:
                columns[name] = kinds.pop()  # type: ignore[assignment]
            elif kinds != {None} and (name in asked or None not in kinds):
                raise DataError(
                    f'The Tasks of Mixture {self.name} differ in "{name}".',
                    "Give that field the same type in all of them.",
                )
        return columns


def _can_stream(task: seqio.Task, use_cached: bool) -> bool:
    if not isinstance(task, BatchedTask) or not task._is_as_made or task.recipe.shuffle_buffer_size:
        return False
    return can_stream(task.recipe, use_cached)


def _is_sequence(task: seqio.Task) -> bool:
    return isinstance(task, BatchedTask) and task.recipe.objective._is_sequence(task.recipe.tokenizer)


def _begin_in_two_ways(tasks: Collection[seqio.Task]) -> bool:
    """Whether some examples get a BOS from the converter and others none, so that each must say which it is."""
    sequences = [task.recipe for task in tasks if _is_sequence(task)]
    if not 0 < len(sequences) < len(tasks) or not all(recipe.stream.marks_sequences for recipe in sequences):
        return False
    return sequences[0].tokenizer._framing.document_start is not None


def _sample(datasets: Sequence[Dataset], weights: Sequence[float], seed: int | None) -> Dataset:
    return Dataset.sample_from_datasets(datasets, weights, seed, stop_on_empty_dataset=True)


def _columns_of(dataset: Dataset) -> dict[str, Column]:
    specs = dataset.element_spec.items()
    return {name: Column(spec.dtype.name, spec.shape.rank) for name, spec in specs if not isinstance(spec, Mapping)}


def _conformed(dataset: Dataset, columns: Mapping[str, Column], is_sequence: bool) -> Dataset:
    """Does for single examples what `mixing.conform` does for batches."""

    def conform(example: Batch) -> Batch:
        example = example | {IS_SEQUENCE: is_sequence}
        if LOSS_MASK in columns and LOSS_MASK not in example:
            example = example | {LOSS_MASK: tf.ones_like(example["targets"])}
        return {
            name: example[name] if dtype == "string" else tf.cast(example[name], dtype)
            for name, (dtype, _) in columns.items()
        }

    return map_batches(dataset, conform)
