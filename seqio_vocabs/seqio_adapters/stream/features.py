"""An objective's features as SeqIO's, and back."""

from collections.abc import Mapping

import seqio
import tensorflow as tf

from seqio_vocabs.core.errors import DataError
from seqio_vocabs.objectives.base import Feature
from seqio_vocabs.seqio_adapters.stream.reading import TaskRecipe
from seqio_vocabs.seqio_adapters.vocabularies.adopting import adopted
from seqio_vocabs.seqio_adapters.vocabularies.simple import PassThroughVocabulary
from seqio_vocabs.seqio_adapters.vocabularies.tokenizer import TokenizerVocabulary

SeqioFeatures = Mapping[str, seqio.Feature]


def as_seqio(feature: Feature, vocabulary: seqio.Vocabulary) -> seqio.Feature:
    # Even a mask must be an output feature, with some vocabulary, since a Mixture drops all others.
    for_feature = vocabulary if feature.holds_ids else PassThroughVocabulary(2, None)
    return seqio.Feature(for_feature, feature.add_eos, dtype=tf.as_dtype(feature.dtype), rank=feature.rank)


def id_features(features: SeqioFeatures, recipe: TaskRecipe) -> SeqioFeatures:
    declared = recipe.objective.features(recipe.tokenizer)
    return {name: feature for name, feature in features.items() if name in declared and declared[name].holds_ids}


def own_vocabulary(features: SeqioFeatures, recipe: TaskRecipe) -> TokenizerVocabulary:
    """Returns the one vocabulary of `features` as one of this package's. SeqIO's helpers may have swapped it."""
    first, *others = [feature.vocabulary for feature in id_features(features, recipe).values()] or [recipe.vocabulary]
    kind = type(recipe.objective).__name__
    if any(other is not first and other != first for other in others):
        raise DataError(
            f"Task {recipe.name}: {kind} takes one vocabulary for all its features.",
            "Give every feature the same vocabulary.",
        )
    return adopted(first)
