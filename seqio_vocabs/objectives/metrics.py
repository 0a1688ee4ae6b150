"""The postprocessing and the metric of Tasks that a model generates from."""

from collections.abc import Sequence
from typing import Any

import numpy as np


def strip_text(text: Any, **_: Any) -> Any:
    """Drops the whitespace around a prediction or a target, which tokenizers add and lose."""
    if isinstance(text, np.ndarray | list):
        return [strip_text(item) for item in text]
    return (text.decode(errors="replace") if isinstance(text, bytes) else text).strip()


def strip_reasoning(text: Any, **_: Any) -> str:
    """`strip_text` of what follows the reasoning, in an answer that begins with some."""
    return strip_text(text).rpartition("</think>")[2].strip()


def exact_match(targets: Sequence[Any], predictions: Sequence[Any]) -> dict[str, float]:
    """The percentage of predictions that equal their target."""
    matches = [target == prediction for target, prediction in zip(targets, predictions, strict=True)]
    return {"exact_match": 100 * sum(matches) / max(len(matches), 1)}
