"""SeqIO preprocessors that work in batches. They take and give single examples, so any `seqio.Task` can use them.

One that follows another of them, or our feature converter, goes on with its batches.
"""

from collections.abc import Sequence
from typing import Any

import gin
import tensorflow as tf

from seqio_vocabs.core.errors import DataError
from seqio_vocabs.objectives.base import LOSS_MASK, Lengths, length_of
from seqio_vocabs.objectives.denoising import PrefixPlan, SpanCorruption, SpanPlan
from seqio_vocabs.objectives.spelling import UnparsedMarkers
from seqio_vocabs.seqio_adapters.stream import denoising, tokens
from seqio_vocabs.seqio_adapters.stream.batches import (
    Batch,
    Dataset,
    as_rows,
    bulky_features,
    has_batches,
    map_batches,
    map_in_parallel,
    no_autograph,
    resumable,
    to_batches,
    to_examples,
)
from seqio_vocabs.seqio_adapters.stream.counters import add_and_see_first, counters
from seqio_vocabs.seqio_adapters.stream.features import SeqioFeatures
from seqio_vocabs.seqio_adapters.stream.plain_text import spells_marker
from seqio_vocabs.seqio_adapters.vocabularies.base import Vocabulary
from seqio_vocabs.seqio_adapters.vocabularies.tokenizer import TokenizerVocabulary

# By the id() of a Task's features: those features, and how many of its texts have spelled a special token.
_spelled: dict[int, tuple[SeqioFeatures, tf.Variable]] = {}


@gin.configurable(module="seqio_vocabs.preprocessors")
def tokenize(
    dataset: Dataset,
    output_features: SeqioFeatures,
    copy_pretokenized: bool = True,
    parse_special_tokens: bool | None = None,
    with_eos: bool = True,
) -> Dataset:
    """Encodes each output feature that is still text. It replaces SeqIO's `tokenize` and `append_eos`.

    Args:
        dataset: The examples. SeqIO passes this.
        output_features: The Task's features, with their vocabularies. SeqIO passes this.
        copy_pretokenized: Keep each feature's text, as "NAME_pretokenized".
        parse_special_tokens: If True, a text that spells a special token or a sentinel gets that token, as with SeqIO's
            `tokenize`. If False, the spelling stays text. By default it stays text, and that is said once.
        with_eos: End each text in EOS if its feature has `add_eos`. A later `append_eos` or `append_eos_after_trim` of
            SeqIO's adds no second one.

    Returns:
        The examples, with ids in place of those texts.

    Examples:
        >>> import seqio, tensorflow as tf
        >>> vocabulary = sv.tasks.DEMO_VOCABULARY
        >>> texts = tf.data.Dataset.from_tensor_slices({"targets": ["kelp"]})
        >>> example = next(iter(sv.preprocessors.tokenize(texts, {"targets": seqio.Feature(vocabulary)})))
        >>> example["targets"].numpy().tolist() == [*vocabulary.encode("kelp"), vocabulary.eos_id]
        True
    """
    texts = [name for name in output_features if getattr(dataset.element_spec.get(name), "dtype", None) == tf.string]
    texts = [name for name in texts if output_features[name].dtype != tf.string]

    def encode(batch: Batch) -> Batch:
        encoded = dict(batch)
        for name in texts:
            vocabulary = output_features[name].vocabulary
            options = {"parse_special_tokens": bool(parse_special_tokens)} if isinstance(vocabulary, Vocabulary) else {}
            if parse_special_tokens is None and isinstance(vocabulary, TokenizerVocabulary):
                _report_spelled_tokens(name, batch[name], vocabulary, output_features)
            ids = vocabulary.encode_tf(batch[name], **options)
            encoded[name] = tokens.append_eos(ids, vocabulary) if with_eos and output_features[name].add_eos else ids
            if copy_pretokenized:
                encoded[f"{name}_pretokenized"] = batch[name]
        return encoded

    def encode_one(example: Batch) -> Batch:
        encoded = encode({name: example[name][None] for name in texts})
        return example | {name: feature[0] for name, feature in encoded.items()}

    if _set_aside(dataset, texts):
        return resumable(map_in_parallel(dataset, encode_one))
    return to_examples(resumable(map_in_parallel(to_batches(dataset), encode)))


def _report_spelled_tokens(name: str, texts: Any, vocabulary: TokenizerVocabulary, features: SeqioFeatures) -> None:
    if id(features) not in _spelled:
        _spelled[id(features)] = features, counters(1)
    markers = UnparsedMarkers.of(vocabulary.as_tokenizer().parsing(False))
    count = tf.math.count_nonzero(spells_marker(getattr(texts, "flat_values", texts), markers))
    message = (
        f"seqio_vocabs: a text in {name!r} spells a special token or a sentinel, which preprocessors.tokenize leaves "
        "as ordinary text. If the token is meant, pass parse_special_tokens=True. If it isn't, pass False."
    )
    tf.cond(add_and_see_first(_spelled[id(features)][1], count[None])[0], lambda: tf.print(message), tf.no_op)


def _set_aside(dataset: Dataset, used: Sequence[str]) -> set[str]:
    """The features that must stay out of a batch: bulky ones, and matrices, which would come out of it ragged."""
    if has_batches(dataset):
        return set()
    specs = {name: spec for name, spec in dataset.element_spec.items() if isinstance(spec, tf.TensorSpec)}
    uneven = (name for name, x in specs.items() if x.shape.rank not in (0, 1) and not x.shape.is_fully_defined())
    return {*bulky_features(dataset), *uneven}.difference(used)


@gin.configurable(module="seqio_vocabs.preprocessors")
def split_tokens(
    dataset: Dataset, sequence_length: Lengths | None, feature: str = "targets", aligned: Sequence[str] | None = None
) -> Dataset:
    """Splits each long example into several that fit the sequence length.

    The feature's "_pretokenized" text is removed, and the other features are repeated in each piece.

    Args:
        dataset: The tokenized examples. SeqIO passes this.
        sequence_length: The length of each feature. SeqIO passes this. With None, nothing is split.
        feature: The feature to split.
        aligned: Features that have a value for each token, and are split with it. By default that is "loss_mask", if
            `feature` is "targets".

    Returns:
        The pieces, as examples.

    Raises:
        DataError: `sequence_length` has no length for `feature`.
    """
    if not sequence_length:
        return dataset
    length = length_of(sequence_length, feature)
    names = ([LOSS_MASK] if feature == "targets" else []) if aligned is None else aligned

    def split(batch: Batch) -> Batch:
        return tokens.split_long(batch, feature, length, names)

    def split_one(example: Batch) -> Dataset:
        pieces = split({name: value[None] for name, value in example.items() if name not in aside})
        whole = {name: example[name] for name in aside}
        return map_batches(to_examples(Dataset.from_tensors(pieces)), lambda piece: piece | whole)

    if aside := _set_aside(dataset, [feature, *names]):
        return dataset.flat_map(no_autograph(split_one))
    return to_examples(map_batches(to_batches(dataset), split))


@gin.configurable(module="seqio_vocabs.preprocessors")
def span_corruption(
    dataset: Dataset,
    sequence_length: Lengths | None,
    output_features: SeqioFeatures,
    noise_density: float = 0.15,
    mean_noise_span_length: float = 3.0,
    prefix: str = "",
    shrink_to_fit: bool = False,
) -> Dataset:
    """Applies T5's span corruption to the ids in "targets".

    `noise_density`, `mean_noise_span_length`, `prefix` and `shrink_to_fit` are as for `SpanCorruption`.

    Args:
        dataset: The tokenized examples. SeqIO passes this.
        sequence_length: The lengths of "inputs" and "targets". SeqIO passes this.
        output_features: The Task's features, which must include "inputs". SeqIO passes this.

    Returns:
        Examples with "inputs" and "targets", which both end in EOS.

    Raises:
        DataError: The Task doesn't declare "inputs", its vocabulary isn't from `load` or has too few sentinels, or the
            lengths don't fit.
    """
    vocabulary = output_features["targets"].vocabulary
    _require_inputs("span_corruption", output_features)
    if not isinstance(vocabulary, TokenizerVocabulary):
        raise DataError(
            "span_corruption needs a vocabulary that knows its sentinels.", "Use one from seqio_vocabs.load."
        )
    settings = SpanCorruption("", noise_density, mean_noise_span_length, prefix, shrink_to_fit)
    plan = SpanPlan(settings, vocabulary.as_tokenizer(), sequence_length)
    return to_examples(denoising.corrupt_spans(_targets(dataset), plan))


@gin.configurable(module="seqio_vocabs.preprocessors")
def prefix_lm(
    dataset: Dataset,
    sequence_length: Lengths | None,
    output_features: SeqioFeatures,
    prefix: str = "",
    mean_target_share: float = 0.5,
) -> Dataset:
    """Cuts the ids in "targets" at a random place into inputs and targets.

    `prefix` and `mean_target_share` are as for `PrefixLM`.

    Args:
        dataset: The tokenized examples. SeqIO passes this.
        sequence_length: The lengths of "inputs" and "targets". SeqIO passes this.
        output_features: The Task's features, which must include "inputs". SeqIO passes this.

    Returns:
        Examples with "inputs" and "targets".

    Raises:
        DataError: The Task doesn't declare "inputs", or the lengths leave no space for them.
    """
    prefix_ids = list(output_features["targets"].vocabulary.encode(prefix)) if prefix else []
    _require_inputs("prefix_lm", output_features)
    plan = PrefixPlan(prefix_ids, mean_target_share, sequence_length)
    return to_examples(denoising.split_at_random(_targets(dataset), plan))


def _require_inputs(step: str, output_features: SeqioFeatures) -> None:
    if "inputs" not in output_features:
        raise DataError(
            f'{step} makes "inputs", which the Task doesn\'t declare, so a Mixture would drop them.',
            'Add "inputs" to its output_features.',
        )


def _targets(dataset: Dataset) -> Dataset:
    return map_batches(to_batches(dataset), lambda batch: {"targets": as_rows(batch["targets"])})
