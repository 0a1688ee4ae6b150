"""The postprocessing and the metric of Tasks that a model generates from."""

from collections.abc import Sequence
from typing import Any

import numpy as np


def strip_text(text: Any, **_: Any) -> Any:
    """Removes the whitespace around a prediction or a target, since tokenizers add and lose it.

    This is the default `postprocess_fn` of `TextToText`. It ignores the keyword arguments that SeqIO passes.

    Args:
        text: A string, UTF-8 bytes, or a list or an array of those.

    Returns:
        The stripped string, or a list of them.

    Examples:
        >>> sv.strip_text(b" a holdfast ")
        'a holdfast'
    """
    if isinstance(text, np.ndarray | list):
        return [strip_text(item) for item in text]
    return (text.decode(errors="replace") if isinstance(text, bytes) else text).strip()


def strip_reasoning(text: Any, **_: Any) -> str:
    """`strip_text` of what follows the reasoning, in an answer that begins with some."""
    return strip_text(text).rpartition("</think>")[2].strip()


def exact_match(targets: Sequence[Any], predictions: Sequence[Any]) -> dict[str, float]:
    """Scores predictions by how many equal their target. This is the default metric of `TextToText` and `Prompts`.

    Args:
        targets: The reference answers.
        predictions: The model's answer for each of them.

    Returns:
        A dict with the percentage under "exact_match".

    Examples:
        >>> sv.exact_match(["crab", "kelp"], ["crab", "otter"])
        {'exact_match': 50.0}
    """
    matches = [target == prediction for target, prediction in zip(targets, predictions, strict=True)]
    return {"exact_match": 100 * sum(matches) / max(len(matches), 1)}
