"""What is known of the steps of a hand-written `seqio.Task`, and the ones that run in their place."""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import gin
import seqio
import tensorflow as tf

from seqio_vocabs.objectives.base import Lengths
from seqio_vocabs.seqio_adapters.stream import preprocessors, tokens
from seqio_vocabs.seqio_adapters.stream.batches import (
    Batch,
    Dataset,
    as_rows,
    bulky_features,
    has_batches,
    map_batches,
    map_in_parallel,
    to_batches,
    to_examples,
    with_cardinality_of,
)
from seqio_vocabs.seqio_adapters.stream.features import SeqioFeatures
from seqio_vocabs.seqio_adapters.vocabularies.simple import PassThroughVocabulary
from seqio_vocabs.seqio_adapters.vocabularies.tokenizer import TokenizerVocabulary

Step = Callable[..., Dataset]
APPEND_EOS, APPEND_EOS_AFTER_TRIM = seqio.preprocessors.append_eos, seqio.preprocessors.append_eos_after_trim
_SEQIOS_TOKENIZE = seqio.preprocessors.tokenize, seqio.preprocessors.tokenize_and_append_eos
# No step of this package ends such a feature, which may be a mask that ends in 1.
_OF_NUMBERS = seqio.PassThroughVocabulary, PassThroughVocabulary
_IS_ADOPTED = "_seqio_vocabs_is_adopted"


@gin.configurable(module="seqio_vocabs")
def adopt(task_or_mixture: Any) -> Any:
    """Makes a hand-written `seqio.Task` faster. It gives the same examples in the same order, and keeps its cache.

    SeqIO's `tokenize` then encodes many texts at once, with the fastest engine. Special tokens are read as before. That
    engine may call Python, so don't adopt a Task that runs on tf.data service. An iterator that was saved before a Task
    was adopted doesn't fit it afterwards.

    Args:
        task_or_mixture: A Task, a Mixture, or the name of one. Of a Mixture, every Task is adopted.

    Returns:
        The Task or the Mixture, which is now registered if it wasn't before. Every Mixture that holds an adopted Task
        gets faster too.

    Examples:
        >>> import seqio
        >>> steps = [seqio.map_over_dataset(lambda line: {"targets": line}), seqio.preprocessors.tokenize]
        >>> features = {"targets": seqio.Feature(sv.tasks.DEMO_VOCABULARY)}
        >>> task = seqio.Task("lines", seqio.TextLineDataSource({"train": sv.tasks.DEMO_TEXT}), features, steps)
        >>> sv.adopt(task) is seqio.get_mixture_or_task("lines")
        True
    """
    provider = seqio.get_mixture_or_task(task_or_mixture) if isinstance(task_or_mixture, str) else task_or_mixture
    for task in seqio.get_subtasks(provider):
        setattr(task, _IS_ADOPTED, True)
    registry = seqio.MixtureRegistry if isinstance(provider, seqio.Mixture) else seqio.TaskRegistry
    if provider.name not in registry.names():
        registry.add_provider(provider.name, provider)
    return provider


def function_of(step: Step) -> tuple[Step, dict[str, Any]]:
    """The function inside any `functools.partial`, and the arguments that it is given."""
    if isinstance(step, functools.partial):
        function, arguments = function_of(step.func)
        return function, arguments | step.keywords
    return step, {}


def adds_eos(step: Step) -> bool:
    """Whether this is a step of this package that ends its texts in EOS."""
    function, arguments = function_of(step)
    # Under a Gin scope, a function has one more wrapper.
    if inspect.unwrap(function) is inspect.unwrap(preprocessors.tokenize):
        return (gin.get_bindings(preprocessors.tokenize) | arguments).get("with_eos", True)
    return inspect.unwrap(function) is inspect.unwrap(preprocessors.span_corruption)


def parses_special_tokens(task: seqio.Task) -> bool:
    """Whether a text that spells a special token may get it. Only our own `tokenize` is known to prevent that."""
    ours = []
    for function, arguments in map(function_of, task.preprocessors):
        if function in _SEQIOS_TOKENIZE:
            return True
        if inspect.unwrap(function) is inspect.unwrap(preprocessors.tokenize):
            ours.append(gin.get_bindings(preprocessors.tokenize) | arguments)
    return not ours or any(arguments.get("parse_special_tokens") for arguments in ours)


def step_to_run(task: seqio.Task, step: Step) -> Step:
    """For most steps, and for all those of a Task that uses nothing of this package, that is the step itself."""
    function, arguments = function_of(step)
    is_adopted = getattr(task, _IS_ADOPTED, False)
    if function in (APPEND_EOS, APPEND_EOS_AFTER_TRIM):
        if any(map(adds_eos, task.preprocessors)):
            return functools.partial(_append_one_eos, trims=function is APPEND_EOS_AFTER_TRIM, **arguments)
        if is_adopted and not arguments:
            return functools.partial(_append_eos_in_batches, trims=function is APPEND_EOS_AFTER_TRIM)
    if is_adopted and function in _SEQIOS_TOKENIZE:
        with_eos = function is seqio.preprocessors.tokenize_and_append_eos
        options: dict[str, Any] = {"with_eos": with_eos} | arguments
        return functools.partial(_tokenize_in_batches, **options)
    return step


def _append_one_eos(
    dataset: Dataset, output_features: SeqioFeatures, trims: bool, sequence_length: Lengths | None = None
) -> Dataset:
    """SeqIO's step, for texts that may have their EOS already. It is one `map` too, so a saved iterator still fits."""

    def append(example: Batch) -> Batch:
        bare = {
            name: tokens.without_last(example[name], feature.vocabulary.eos_id)
            for name, feature in output_features.items()
            if name in example and feature.add_eos and not isinstance(feature.vocabulary, _OF_NUMBERS)
        }
        lengths = sequence_length if trims else None
        return seqio.preprocessors.append_eos_after_trim_impl(example | bare, output_features, lengths)

    return map_in_parallel(dataset, append)


def _tokenize_in_batches(
    dataset: Dataset, output_features: SeqioFeatures, with_eos: bool, copy_pretokenized: bool = True
) -> Dataset:
    """SeqIO's `tokenize`. What would come out of a batch in another form is left to that."""
    specs = dataset.element_spec
    texts = {
        name: dataclasses.replace(feature, vocabulary=_fastest(feature.vocabulary))
        for name, feature in output_features.items()
        if specs.get(name) == tf.TensorSpec([], tf.string) and _encodes_batches(feature.vocabulary)
        if f"{name}_pretokenized" not in specs
    }
    if not texts or bulky_features(dataset) or not all(map(_survives_batching, tf.nest.flatten(specs))):
        return seqio.preprocessors.tokenize(dataset, output_features, copy_pretokenized, with_eos)
    if others := {name: feature for name, feature in output_features.items() if name in specs and name not in texts}:
        dataset = seqio.preprocessors.tokenize(dataset, others, copy_pretokenized, with_eos)
    encoded = preprocessors.tokenize(dataset, texts, copy_pretokenized, parse_special_tokens=True, with_eos=with_eos)
    return with_cardinality_of(dataset, encoded)


def _fastest(vocabulary: seqio.Vocabulary) -> seqio.Vocabulary:
    """SeqIO's class keeps its own kernel, since ours reads sentinels and invalid UTF-8 in another way."""
    return vocabulary._on_faster_engine() if isinstance(vocabulary, TokenizerVocabulary) else vocabulary


def _encodes_batches(vocabulary: seqio.Vocabulary) -> bool:
    if isinstance(vocabulary, TokenizerVocabulary):
        return not (vocabulary._is_overridden("_encode") or vocabulary._is_overridden("_encode_tf"))
    return type(vocabulary) is seqio.SentencePieceVocabulary and not vocabulary._use_fast_tokenizer


def _survives_batching(spec: Any) -> bool:
    return isinstance(spec, tf.TensorSpec) and (spec.shape.rank == 1 or spec.shape.is_fully_defined())


def _append_eos_in_batches(
    dataset: Dataset, output_features: SeqioFeatures, trims: bool, sequence_length: Lengths | None = None
) -> Dataset:
    lengths = (sequence_length or {}) if trims else {}
    names = [name for name, feature in output_features.items() if feature.add_eos and name in dataset.element_spec]
    if not _are_batched_vectors(dataset, names):
        return APPEND_EOS_AFTER_TRIM(dataset, output_features, lengths)
    limits = {name: lengths[name] - 1 for name in names if lengths.get(name) is not None}

    def append(batch: Batch) -> Batch:
        batch = _trimmed(batch, limits)
        return batch | {name: tokens.append_eos(batch[name], output_features[name].vocabulary) for name in names}

    return _map_in_batches(dataset, append)


def trimmed_in_batches(task: seqio.Task, dataset: Dataset, lengths: Lengths | None) -> Dataset | None:
    """What SeqIO does after a Task's last step, or None where that is left to SeqIO."""
    limits = {name: n for name, n in (lengths or {}).items() if name in task.output_features and n is not None}
    limits = {name: n for name, n in limits.items() if name in dataset.element_spec}
    if not (getattr(task, _IS_ADOPTED, False) and _are_batched_vectors(dataset, limits)):
        return None
    if not all(isinstance(limit, int) for limit in limits.values()):
        return None
    return _map_in_batches(dataset, lambda batch: _trimmed(batch, limits))


def _map_in_batches(dataset: Dataset, function: Callable[[Batch], Batch]) -> Dataset:
    return with_cardinality_of(dataset, to_examples(map_batches(to_batches(dataset), function)))


def _are_batched_vectors(dataset: Dataset, names: Iterable[str]) -> bool:
    return has_batches(dataset) and all(dataset.element_spec[name].shape.as_list() == [None] for name in names)


def _trimmed(batch: Batch, limits: Mapping[str, int]) -> Batch:
    cut = {name: tokens.shortened(as_rows(batch[name]), limit, keeps_last=False) for name, limit in limits.items()}
    return batch | {name: rows.ragged() for name, rows in cut.items()}
