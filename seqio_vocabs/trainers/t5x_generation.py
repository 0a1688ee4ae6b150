"""Makes T5X's decoder-only model stop where a chat template ends an answer. configs/t5x/generate.gin binds this."""

import importlib
from collections.abc import Callable
from typing import Any

import gin

from seqio_vocabs.objectives.base import eos_of
from seqio_vocabs.objectives.prompts import Prompts
from seqio_vocabs.vocabularies.tokenizer import TokenizerVocabulary


@gin.configurable(module="seqio_vocabs")
def decode_answers(
    decode_fn: Callable[..., tuple[Any, Any]], vocabulary: TokenizerVocabulary, objective: Prompts, **arguments: Any
) -> tuple[Any, Any]:
    """T5X's `decode_fn`. It runs another until the template's end of turn, and puts EOS in that token's place.

    Args:
        decode_fn: Such as T5X's `decoding.temperature_sample`, which gets `arguments`.
        objective: It knows the template.
    """
    tokenizer = vocabulary.as_tokenizer()
    stop = objective.stop_id(tokenizer)
    sequences, scores = decode_fn(**arguments | {"eos_id": stop})
    return importlib.import_module("jax.numpy").where(sequences == stop, eos_of(tokenizer), sequences), scores
