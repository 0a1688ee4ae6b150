"""Refuses a hand-written Task whose steps would take ordinary tokens for sentinels.

The steps of T5 and SeqIO take sentinel N to be `vocab_size - 1 - N`, and never ask the vocabulary. So while a Task's
steps are traced, this notes each function that reads `vocab_size` and whose names speak of sentinels.
"""

import contextlib
import contextvars
import inspect
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import seqio

from seqio_vocabs.core.errors import DataError
from seqio_vocabs.objectives.base import Lengths
from seqio_vocabs.seqio_adapters.registering.steps import Step, function_of
from seqio_vocabs.seqio_adapters.vocabularies.tokenizer import TokenizerVocabulary

_OF_SENTINELS = re.compile("sentinel|extra_id", re.IGNORECASE)
_counted_from_end = contextvars.ContextVar[list[TokenizerVocabulary] | None]("counted_from_end", default=None)


def watching(vocab_size: Callable[[TokenizerVocabulary], int]) -> Callable[[TokenizerVocabulary], int]:
    def watched(vocabulary: TokenizerVocabulary) -> int:
        if (noted := _counted_from_end.get()) is not None:
            caller = sys._getframe(1)
            code, is_ours = caller.f_code, caller.f_globals.get("__name__", "").startswith("seqio_vocabs.")
            # AutoGraph puts "tf__" before a function's name, and makes an inner function of each branch.
            name = code.co_qualname.partition("tf__")[2] or code.co_name
            names = name, *code.co_varnames, *code.co_cellvars, *code.co_freevars
            # A function that asks the vocabulary for its sentinels wants the size for something else.
            if not is_ours and "sentinel_id" not in code.co_names and any(map(_OF_SENTINELS.search, names)):
                noted.append(vocabulary)
        return vocab_size(vocabulary)

    watched.__doc__ = vocab_size.__doc__
    return watched


@contextlib.contextmanager
def checking(task: seqio.Task, steps: Sequence[Step], lengths: Lengths | None) -> Iterator[None]:
    """Around the tracing of these steps. The error comes afterwards, since AutoGraph would bury it in its own."""
    noted: list[TokenizerVocabulary] = []
    token = _counted_from_end.set(noted)
    try:
        yield
    finally:
        _counted_from_end.reset(token)
    for vocabulary in noted:
        _check(task.name, vocabulary, max(_sentinels_needed(step, lengths) for step in steps))


def _check(task_name: str, vocabulary: TokenizerVocabulary, needed: int) -> None:
    sentinels, last = list(vocabulary.as_tokenizer().sentinel_ids), vocabulary.vocab_size - 1
    cause = f"A step of Task {task_name} takes the last ids of {vocabulary} for sentinels"
    if len(sentinels) < needed:
        raise DataError(
            f"{cause}. It needs {needed}, and the vocabulary has {len(sentinels) or 'none'}.",
            f"Load the vocabulary with extra_ids={max(needed, 100)}. The model needs an embedding for each. "
            "If the function that reads vocab_size makes no sentinels, take that word out of its names.",
        )
    for index, id in enumerate(sentinels):
        if id != last - index:
            raise DataError(
                f"{cause}, but id {last - index} is {vocabulary.id_to_token(last - index)!r}, and sentinel {index} has "
                f"id {id}.",
                "Use seqio_vocabs.preprocessors.span_corruption, or vocabulary.sentinel_id(N) in a step of your own. "
                "Or load the vocabulary without extra_tokens, and with the default reverse_extra_ids.",
            )


def _sentinels_needed(step: Step, lengths: Lengths | None) -> int:
    """That is known of `t5`'s `span_corruption`, whose module computes it. Any other step needs at least one."""
    function, arguments = function_of(step)
    lengths_of: Any = getattr(function, "__globals__", {}).get("random_spans_helper")
    if not (lengths and lengths_of and function.__name__ == "span_corruption"):
        return 1
    given = {name: parameter.default for name, parameter in inspect.signature(function).parameters.items()} | arguments
    inputs = lengths[given["input_feature_key"]] - (given["reserved_for_packing"] or 0)
    tokens, _ = lengths_of(inputs, given["noise_density"], given["mean_noise_span_length"], 1, 1)
    return max(round(round(tokens * given["noise_density"]) / given["mean_noise_span_length"]), 1)
