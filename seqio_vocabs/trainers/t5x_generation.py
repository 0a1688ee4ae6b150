"""Makes T5X's decoder-only model stop where a chat template ends an answer. configs/t5x/generate.gin binds this."""

import importlib
from collections.abc import Callable
from typing import Any

import gin

from seqio_vocabs.objectives.base import eos_of
from seqio_vocabs.objectives.prompts import Prompts
from seqio_vocabs.seqio_adapters.vocabularies.tokenizer import TokenizerVocabulary


@gin.configurable(module="seqio_vocabs")
def decode_answers(
    decode_fn: Callable[..., tuple[Any, Any]], vocabulary: TokenizerVocabulary, objective: Prompts, **arguments: Any
) -> tuple[Any, Any]:
    """Makes a T5X decoder-only model stop where the chat template ends an answer. It is the model's `decode_fn`.

    Including `seqio_vocabs/configs/t5x/generate.gin` binds it.

    Args:
        decode_fn: The function that does the decoding, such as T5X's `decoding.temperature_sample`.
        vocabulary: The model's vocabulary.
        objective: The `Prompts` objective, whose template decides the token to stop at.
        **arguments: What T5X passes. They go on to `decode_fn`.

    Returns:
        The sequences and their scores, with EOS in place of the token that ended each answer.
    """
    tokenizer = vocabulary.as_tokenizer()
    stop = objective.stop_id(tokenizer)
    sequences, scores = decode_fn(**arguments | {"eos_id": stop})
    return importlib.import_module("jax.numpy").where(sequences == stop, eos_of(tokenizer), sequences), scores
