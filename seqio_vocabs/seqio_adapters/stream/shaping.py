"""A Task's step from cached tokens to examples. The built-in objectives run as TensorFlow ops."""

from typing import Any

import numpy as np
import tensorflow as tf

from seqio_vocabs.core.ragged import Block
from seqio_vocabs.objectives import encoding
from seqio_vocabs.objectives.base import Lengths, Objective, inherits, length_of
from seqio_vocabs.objectives.denoising import PrefixLM, PrefixPlan, SpanCorruption, SpanPlan
from seqio_vocabs.objectives.lm import Splitting
from seqio_vocabs.seqio_adapters.stream import denoising, tokens
from seqio_vocabs.seqio_adapters.stream.batches import (
    Batch,
    Dataset,
    ExampleRng,
    as_rows,
    map_batches,
    map_randomly,
    size_of,
    to_batches,
    to_examples,
)
from seqio_vocabs.seqio_adapters.stream.columns import columns_in, map_in_python
from seqio_vocabs.seqio_adapters.stream.features import SeqioFeatures, own_vocabulary
from seqio_vocabs.seqio_adapters.stream.fitting import Fitting
from seqio_vocabs.seqio_adapters.stream.reading import TaskRecipe

_METHODS = ("shape", "shape_batch")


class Shape:
    """A SeqIO preprocessor. Its lengths have a default, since SeqIO's Evaluator finds them only for such steps."""

    __name__ = "shape"

    def __init__(self, recipe: TaskRecipe) -> None:
        self._recipe = recipe
        self.fitting = Fitting(recipe)
        # Whether each example comes out by itself, so that a shuffle before this step is enough.
        self.keeps_examples = inherits(recipe.objective, Objective, *_METHODS)

    def __call__(
        self, dataset: Dataset, output_features: SeqioFeatures, sequence_length: Lengths | None = None
    ) -> Dataset:
        return to_examples(self.batches(to_batches(dataset), output_features, sequence_length))

    def batches(
        self,
        batches: Dataset,
        features: SeqioFeatures,
        lengths: Lengths | None,
        trims: bool = True,
        is_endless: bool = False,
    ) -> Dataset:
        objective, has_kept = self._recipe.objective, bool(self._recipe.source.selection.keep_fields)
        is_splitting = inherits(objective, Splitting, *_METHODS)
        if is_splitting and not objective._truncates():  # type: ignore[attr-defined]
            if not lengths:
                return batches
            length = length_of(lengths, "targets")
            return map_batches(batches, lambda batch: tokens.split_long(batch, "targets", length))
        if not has_kept and any(inherits(objective, kind, *_METHODS) for kind in (SpanCorruption, PrefixLM)):
            return self._denoised(batches, features, lengths)
        if not self.keeps_examples and not is_splitting:
            batches = self._in_python(batches, features, lengths)
        if not lengths or not trims:
            return batches
        shaped_features = objective.features(self._recipe.tokenizer)
        keeps_eos = {name: features[name].add_eos for name in shaped_features if name in features}
        return map_batches(batches, self.fitting.step(shaped_features, lengths, keeps_eos, is_endless))

    def _denoised(self, batches: Dataset, features: SeqioFeatures, lengths: Lengths | None) -> Dataset:
        objective: Any = self._recipe.objective
        documents = map_batches(batches, lambda batch: {"targets": as_rows(batch["targets"])})
        if isinstance(objective, SpanCorruption):
            tokenizer = own_vocabulary(features, self._recipe).as_tokenizer()
            return denoising.corrupt_spans(documents, SpanPlan(objective, tokenizer, lengths))
        prefix = list(features["inputs"].vocabulary.encode(objective.prefix)) if objective.prefix else []
        return denoising.split_at_random(documents, PrefixPlan(prefix, objective.mean_target_share, lengths))

    def _in_python(self, batches: Dataset, features: SeqioFeatures, lengths: Lengths | None) -> Dataset:
        objective = self._recipe.objective
        tokenizer = own_vocabulary(features, self._recipe).as_tokenizer().parsing(self._recipe.parse_special_tokens)

        def shape(block: Block, seed: np.ndarray, first_index: np.ndarray) -> Block:
            rngs = encoding.generators(seed.tolist(), int(first_index))
            return encoding.shape_block(objective, tokenizer, block, dict(lengths or {}), rngs)

        def shape_batch(batch: Batch, rng: ExampleRng) -> Batch:
            columns = encoding.shaped_columns(objective, tokenizer, columns_in(batch))
            return map_in_python(shape, batch, columns, rng.seed, rng.first_index)

        return map_randomly(batches, shape_batch, size_of)


def without_eos(dataset: Dataset, output_features: SeqioFeatures) -> Dataset:
    """Goes before `seqio.preprocessors.append_eos_after_trim`, by which SeqIO's helpers know where a Task adds EOS."""
    ended = [name for name, feature in output_features.items() if feature.add_eos]

    def strip(example: dict[str, tf.Tensor]) -> dict[str, tf.Tensor]:
        return example | {name: example[name][:-1] for name in ended}

    return map_batches(dataset, strip)
