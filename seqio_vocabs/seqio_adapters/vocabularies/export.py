"""Writes a vocabulary as a SavedModel."""

import os
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from seqio_vocabs.core import storage
from seqio_vocabs.core.errors import VocabularyError
from seqio_vocabs.core.spec import Slot, Spec
from seqio_vocabs.graph import resources
from seqio_vocabs.tokenizer.saving import OVERWRITE_HINT, publishing

Outputs = dict[str, tf.Tensor]


def export(vocabulary: Any, spec: Spec, folder: str | os.PathLike[str], template: bool, overwrite: bool) -> None:
    folder = storage.absolute(folder)
    if storage.exists(folder) and not overwrite and (not storage.is_folder(folder) or storage.list_names(folder)):
        raise VocabularyError(f"{folder} isn't an empty folder.", OVERWRITE_HINT)

    def encoded(slots: Sequence[Slot], texts: dict[str, tf.Tensor]) -> Outputs:
        ids, type_ids = _fill(slots, {name: vocabulary.encode_tf(strings) for name, strings in texts.items()})
        outputs = {
            "ids": ids.values,
            "row_splits": ids.row_splits,
            "input_ids": ids.to_tensor(vocabulary.pad_id or 0),
            "attention_mask": tf.ones_like(ids).to_tensor(),
        }
        return outputs | {"token_type_ids": type_ids.to_tensor()} if template else outputs

    def words(text: tf.Tensor) -> Outputs:
        ragged = vocabulary.words_tf(text)
        return {"words": ragged.values, "row_splits": ragged.row_splits}

    text, ids = tf.TensorSpec([None], tf.string, "text"), tf.TensorSpec([None, None], tf.int32, "ids")
    single = spec.single_template if template else (Slot("A"),)
    signatures = {
        "encode": _trace(lambda text: encoded(single, {"A": text}), text),
        "decode": _trace(lambda ids: {"text": vocabulary.decode_tf(ids)}, ids),
        "words": _trace(words, text),
        "tokens": _trace(lambda ids: {"tokens": vocabulary.tokens_tf(ids)}, ids),
    }
    if template:
        pair = tf.TensorSpec([None], tf.string, "pair")
        signatures["encode_pair"] = _trace(
            lambda text, pair: encoded(spec.pair_template, {"A": text, "B": pair}), text, pair
        )
    module = tf.Module()
    module.resources = resources.used_by(*signatures.values())
    for name, function in signatures.items():
        setattr(module, name, function)
    with publishing(folder) as staging, storage.written_on_disk(staging) as local:
        tf.saved_model.save(module, local, signatures)


def _trace(function: Callable[..., Outputs], *inputs: tf.TensorSpec) -> Any:
    return tf.function(function, autograph=False).get_concrete_function(*inputs)


def _fill(slots: Sequence[Slot], texts: dict[str, tf.RaggedTensor]) -> tuple[tf.RaggedTensor, tf.RaggedTensor]:
    """A template's ids and type ids."""
    count = texts["A"].nrows(tf.int32)
    parts = [
        texts[content] if isinstance(content, str) else tf.RaggedTensor.from_tensor(tf.tile([content], [count, 1]))
        for content, _ in slots
    ]
    type_ids = [tf.ones_like(part) * slot.type_id for part, slot in zip(parts, slots, strict=True)]
    return tf.concat(parts, 1), tf.concat(type_ids, 1)
