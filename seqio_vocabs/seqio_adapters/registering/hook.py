"""The one hook into SeqIO. It tells a converter whose examples it is given, and checks hand-written Tasks.

It has no effect on a Task that uses nothing of this package. It adds no op to any Task but an adopted one, so saved
iterators still fit.
"""

import functools
from collections.abc import Mapping
from typing import Any

import seqio

from seqio_vocabs.cache.recipes.shaping import Shaping
from seqio_vocabs.core.errors import DataError
from seqio_vocabs.core.once import once
from seqio_vocabs.objectives.base import LOSS_MASK
from seqio_vocabs.seqio_adapters.registering import guarding, sentinels
from seqio_vocabs.seqio_adapters.registering.handwritten import example_kind
from seqio_vocabs.seqio_adapters.registering.mixture import BatchedMixture
from seqio_vocabs.seqio_adapters.registering.steps import parses_special_tokens, step_to_run, trimmed_in_batches
from seqio_vocabs.seqio_adapters.registering.task import BatchedTask
from seqio_vocabs.seqio_adapters.registering.view_task import ViewTask
from seqio_vocabs.seqio_adapters.stream import id_zero
from seqio_vocabs.seqio_adapters.stream.batches import Dataset, is_hidden_batches
from seqio_vocabs.seqio_adapters.stream.provenance import TaskFacts, recording, tasks_of
from seqio_vocabs.seqio_adapters.stream.saved_iterators import chain_of
from seqio_vocabs.seqio_adapters.vocabularies.tokenizer import TokenizerVocabulary


@once
def install() -> None:
    for kind in seqio.Task, seqio.Mixture, BatchedTask, BatchedMixture:
        kind.get_dataset = recording(kind.get_dataset, facts_of)  # type: ignore[method-assign]
    _hook_converters()
    _hook_steps()
    _hook_caches()
    _hook_ignored_errors()


def _hook_converters() -> None:
    convert = seqio.FeatureConverter.__call__

    @functools.wraps(convert)
    def checked(self: seqio.FeatureConverter, ds: Dataset, task_feature_lengths: Mapping[str, int]) -> Dataset:
        _check_foreign_converter(self, ds)
        return convert(self, ds, task_feature_lengths)

    # This package's converters, and SeqIO's that only pass examples on, have a `__call__` of their own.
    seqio.FeatureConverter.__call__ = checked


def _hook_steps() -> None:
    preprocess, trim = seqio.Task._preprocess_dataset, seqio.Task._trim_output_features

    @functools.wraps(preprocess)
    def checked(self: seqio.Task, dataset: Dataset, preprocessors: Any, sequence_length: Any = None) -> Dataset:
        with sentinels.checking(self, preprocessors, sequence_length):
            steps = [step_to_run(self, step) for step in preprocessors]
            return preprocess(self, dataset, steps, sequence_length)

    @functools.wraps(trim)
    def trimmed(self: seqio.Task, dataset: Dataset, sequence_length: Any) -> Dataset:
        in_batches = trimmed_in_batches(self, dataset, sequence_length)
        return trim(self, dataset, sequence_length) if in_batches is None else in_batches

    seqio.Task._preprocess_dataset, seqio.Task._trim_output_features = checked, trimmed
    size = sentinels.watching(vars(TokenizerVocabulary)["vocab_size"].fget)
    TokenizerVocabulary.vocab_size = property(size)  # type: ignore[assignment]


def _hook_caches() -> None:
    # SeqIO reads a Task's cache through this method alone.
    cached_source = seqio.Task._get_cached_source

    @functools.wraps(cached_source)
    def checked(self: seqio.Task, split: str, *args: Any, **kwargs: Any) -> seqio.DataSource:
        if guarding.is_guarded(self):
            guarding.open_cache(self, split)
        return cached_source(self, split, *args, **kwargs)

    seqio.Task._get_cached_source = checked


def _hook_ignored_errors() -> None:
    """When an example fails, tf.data drops the whole batch that it was collecting. The user can't see our batches."""
    ignore_errors = Dataset.ignore_errors

    @functools.wraps(ignore_errors)
    def checked(self: Dataset, *args: Any, **kwargs: Any) -> Dataset:
        if any(map(is_hidden_batches, chain_of(self))):
            raise DataError(
                "ignore_errors is called after seqio_vocabs has put the examples in batches, as add_task, adopt, its "
                "preprocessors and its converters do. One bad record would cost a whole batch, or more.",
                "With add_task, pass skip_bad_records=True instead, and put a step that may fail in its preprocess. "
                "In a hand-written Task, call ignore_errors right after that step, and before our first one or an "
                "adopted tokenize.",
            )
        return ignore_errors(self, *args, **kwargs)

    Dataset.ignore_errors = checked


def facts_of(provider: Any) -> list[TaskFacts]:
    """Those of the Tasks in a Task or a Mixture that hold one of this package's vocabularies."""
    return [facts for task in seqio.get_subtasks(provider) if (facts := _facts_of_task(task))]


def _facts_of_task(task: seqio.Task) -> TaskFacts | None:
    if isinstance(task, ViewTask) and task.base_tasks:
        return _facts_of_task(task.base_tasks[0])
    if isinstance(task, BatchedTask):
        recipe = task.recipe
        kind = Shaping.of(recipe.objective, recipe.tokenizer).example_kind(recipe.tokenizer)
        return TaskFacts(task.name, kind, functools.partial(id_zero.forbid, recipe))
    vocabularies = {name: getattr(feature, "vocabulary", None) for name, feature in task.output_features.items()}
    ours = {name: one for name, one in vocabularies.items() if isinstance(one, TokenizerVocabulary)}
    if not ours:
        return None

    def forbid_id_zero(reader: str) -> None:
        for vocabulary in ours.values():
            # A text that spells the pad token asks for padding.
            if vocabulary.as_tokenizer()._uses_id_zero(vocabulary.pad_id != 0 and parses_special_tokens(task)):
                raise id_zero.real_token_error(task.name, vocabulary, reader)

    return TaskFacts(task.name, example_kind(task), forbid_id_zero)


def _check_foreign_converter(converter: seqio.FeatureConverter, examples: Dataset) -> None:
    """SeqIO's converters make their loss weights from the ids: none for id 0, and 1 for every other."""
    name = f"{type(converter).__module__}.{type(converter).__name__}"
    taken = {*converter.TASK_FEATURES, *(converter._passthrough_features or ())}
    for task in tasks_of(examples):
        if LOSS_MASK in examples.element_spec and LOSS_MASK not in taken:
            raise DataError(
                f"Task {task.name} has a {LOSS_MASK}, which {name} doesn't take, so every token would have loss.",
                "Use seqio_vocabs.LMFeatureConverter, DecoderFeatureConverter or EncDecFeatureConverter. Under T5X, "
                "include seqio_vocabs/configs/t5x/decoder_only.gin or encoder_decoder.gin.",
            )
        task.forbid_id_zero(name)
