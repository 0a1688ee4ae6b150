"""Refuses a real token at id 0, where a converter or a trainer would take it for padding and drop it."""

import weakref
from typing import Any

import tensorflow as tf

from seqio_vocabs.cache.recipes.making import id_zero_error
from seqio_vocabs.core.errors import DataError, remember
from seqio_vocabs.core.once import lazy
from seqio_vocabs.core.ragged import Block
from seqio_vocabs.seqio_adapters.stream.batches import Batch
from seqio_vocabs.seqio_adapters.stream.counters import counters
from seqio_vocabs.seqio_adapters.stream.features import SeqioFeatures, id_features
from seqio_vocabs.seqio_adapters.stream.reading import TaskRecipe
from seqio_vocabs.seqio_adapters.vocabularies.tokenizer import TokenizerVocabulary

T5X = "T5X"
# By a recipe's source, since a recipe is pickled and this state must stay in its process.
_switches: weakref.WeakKeyDictionary[Any, "_Switch"] = weakref.WeakKeyDictionary()


class _Switch:
    """A Task's ops are made before its converter is known, so they check for id 0 only once this is on."""

    is_on = False

    @lazy
    def in_graph(self) -> tf.Variable:
        return counters(1)


def _switch_of(recipe: TaskRecipe) -> _Switch:
    return _switches.setdefault(recipe.source, _Switch())


def real_token_error(task_name: str, vocabulary: TokenizerVocabulary, reader: str) -> DataError:
    renumber = "Load the vocabulary with t5_start_tokens=True, and move any pretrained checkpoint to the new ids"
    keep = "To keep the ids, use the converter of the same name in seqio_vocabs."
    return DataError(
        f"Task {task_name}: {vocabulary.id_to_token(0)!r} has id 0 in {vocabulary}, and {reader} would take that "
        "for padding and drop it.",
        f"{renumber} with `seqio-vocabs carry`." + ("" if reader == T5X else f" {keep}"),
    )


def forbid(recipe: TaskRecipe, reader: str) -> None:
    """`reader` is who would drop id 0."""
    if recipe.id_zero == "text":
        raise real_token_error(recipe.name, recipe.vocabulary, reader)
    if recipe.id_zero == "special":
        switch = _switch_of(recipe)
        switch.is_on = True
        switch.in_graph.assign([1])


def check_block(recipe: TaskRecipe, block: Block) -> None:
    if recipe.id_zero == "padding" or (recipe.id_zero == "special" and _switch_of(recipe).is_on):
        features = recipe.objective.features(recipe.tokenizer)
        if not all(block[name][0].all() for name, feature in features.items() if feature.holds_ids and name in block):
            raise id_zero_error(recipe.name, recipe.tokenizer)


def checked_batch(recipe: TaskRecipe, batch: Batch, features: SeqioFeatures) -> Batch:
    """`check_block` in the graph."""
    if recipe.id_zero not in ("padding", "special"):
        return batch
    is_allowed = recipe.id_zero == "special" and _switch_of(recipe).in_graph[0] == 0
    checked = {}
    for name, feature in id_features(features, recipe).items():
        if name in batch and isinstance(feature.vocabulary, TokenizerVocabulary):
            message = remember(id_zero_error(recipe.name, feature.vocabulary.as_tokenizer()))
            ids = getattr(batch[name], "flat_values", batch[name])
            with tf.control_dependencies([tf.Assert(tf.reduce_all(ids != 0) | is_allowed, [message])]):
                checked[name] = tf.ragged.map_flat_values(tf.identity, batch[name])
    return batch | checked
