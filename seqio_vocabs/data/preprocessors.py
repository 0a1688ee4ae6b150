"""SeqIO preprocessors that work in batches. They take and give single examples, so any `seqio.Task` can use them.

One that follows another of them, or our feature converter, goes on with its batches.
"""

from collections.abc import Mapping

import gin
import seqio

from seqio_vocabs.data import denoising, tokens
from seqio_vocabs.data.batches import (
    Batch,
    Dataset,
    as_rows,
    map_batches,
    map_in_parallel,
    resumable,
    to_batches,
    to_examples,
)
from seqio_vocabs.errors import DataError
from seqio_vocabs.vocabularies.base import Vocabulary

Features = Mapping[str, seqio.Feature]
Lengths = Mapping[str, int] | None


@gin.configurable(module="seqio_vocabs.preprocessors")
def tokenize(
    dataset: Dataset, output_features: Features, copy_pretokenized: bool = True, parse_special_tokens: bool = False
) -> Dataset:
    """Encodes each output feature, and ends every text in EOS where the feature has `add_eos`."""

    def encode(batch: Batch) -> Batch:
        encoded = dict(batch)
        for name in output_features.keys() & batch.keys():
            vocabulary = output_features[name].vocabulary
            options = {"parse_special_tokens": parse_special_tokens} if isinstance(vocabulary, Vocabulary) else {}
            ids = vocabulary.encode_tf(batch[name], **options)
            encoded[name] = tokens.append_eos(ids, vocabulary) if output_features[name].add_eos else ids
            if copy_pretokenized:
                encoded[f"{name}_pretokenized"] = batch[name]
        return encoded

    return to_examples(resumable(map_in_parallel(to_batches(dataset), encode)))


@gin.configurable(module="seqio_vocabs.preprocessors")
def split_tokens(dataset: Dataset, sequence_length: Lengths, feature: str = "targets") -> Dataset:
    """Splits a long example into several of at most the feature's length. Its text goes; other features repeat."""
    if not sequence_length:
        return dataset
    length = tokens.length_of(sequence_length, feature)
    return to_examples(map_batches(to_batches(dataset), lambda batch: tokens.split_long(batch, feature, length)))


@gin.configurable(module="seqio_vocabs.preprocessors")
def span_corruption(
    dataset: Dataset,
    sequence_length: Lengths,
    output_features: Features,
    noise_density: float = 0.15,
    mean_noise_span_length: float = 3.0,
    prefix: str = "",
    shrink_to_fit: bool = False,
) -> Dataset:
    """T5's span corruption of the ids in "targets". The results end in EOS. See `SpanCorruption`."""
    vocabulary = output_features["targets"].vocabulary
    if not isinstance(vocabulary, Vocabulary):
        raise DataError("span_corruption asks the vocabulary for its sentinels. Use one of seqio_vocabs.")
    spans = denoising.Spans(vocabulary, sequence_length, noise_density, mean_noise_span_length, prefix, shrink_to_fit)
    return to_examples(spans.corrupt(_targets(dataset)))


@gin.configurable(module="seqio_vocabs.preprocessors")
def prefix_lm(
    dataset: Dataset,
    sequence_length: Lengths,
    output_features: Features,
    prefix: str = "",
    mean_target_share: float = 0.5,
) -> Dataset:
    """Cuts the ids in "targets" at a random place into inputs and targets. See `PrefixLM`."""
    prefix_ids = list(output_features["targets"].vocabulary.encode(prefix)) if prefix else []
    return to_examples(denoising.split_at_random(_targets(dataset), sequence_length, prefix_ids, mean_target_share))


def _targets(dataset: Dataset) -> Dataset:
    return map_batches(to_batches(dataset), lambda batch: {"targets": as_rows(batch["targets"])})
