"""A dataset's examples as TRL's trainers take them. The library `datasets` is imported only when it is called."""

import importlib
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from seqio_vocabs.core.errors import DataError
from seqio_vocabs.deterministic.dataset import RowSource
from seqio_vocabs.objectives.base import SIDES
from seqio_vocabs.trainers.transformers_rows import NO_LOSS, DecoderRows

_ROWS_AT_ONCE = 256


def as_trl(rows: RowSource) -> Any:
    """Copies the examples of a finite dataset into a `datasets.Dataset`, for TRL's `SFTTrainer` or `DPOTrainer`.

    TRL then shuffles, batches and resumes in its own way.

    Args:
        rows: A dataset from `open_dataset`, with `num_epochs` or `steps`, and with the default packing or "sequential".

    Returns:
        A dataset with "input_ids" and "labels". For preference pairs it has "prompt_ids", "chosen_ids" and
        "rejected_ids". TRL has no mask for those, so each answer runs from the pair's first token with loss to its end.

    Raises:
        DataError: The rows are endless, aren't packed, are an encoder's, or have a loss weight other than 0 and 1.
    """
    if rows.num_rows is None:
        raise DataError("TRL needs a finite dataset.", "Open it with num_epochs=1, and give TRL the number of epochs.")
    if rows._format.packing in (None, "concat") or "inputs" in rows._format.capacity:
        raise DataError(
            "as_trl takes a decoder's rows of whole, packed examples.",
            "Open the dataset with the default packing and, if it has inputs, with decoder_only=True.",
        )
    _examples_of(rows[0])  # `datasets` would hide a refusal behind an error of its own.
    return importlib.import_module("datasets").Dataset.from_generator(_examples, gen_kwargs={"rows": rows})


def _examples(rows: RowSource) -> Iterator[dict[str, list[int]]]:
    for first in range(0, len(rows), _ROWS_AT_ONCE):
        for row in rows.__getitems__(range(first, min(first + _ROWS_AT_ONCE, len(rows)))):
            yield from _examples_of(row)


def _examples_of(row: Mapping[str, np.ndarray]) -> list[dict[str, list[int]]]:
    if "decoder_target_tokens" in row:
        return [{"input_ids": ids, "labels": labels} for ids, labels in _sequences(row, "")]
    pairs = []
    for sides in zip(*(_sequences(row, f"{side}_") for side in SIDES), strict=True):
        start = min(int(np.argmax(np.array(labels) != NO_LOSS)) for _, labels in sides)
        (chosen, _), (rejected, _) = sides
        pairs.append({"prompt_ids": chosen[:start], "chosen_ids": chosen[start:], "rejected_ids": rejected[start:]})
    return pairs


def _sequences(row: Mapping[str, np.ndarray], prefix: str) -> Iterator[tuple[list[int], list[int]]]:
    """Each example's ids as the model sees them, and their labels."""
    features = {name.removeprefix(prefix): values for name, values in row.items() if name.startswith(prefix)}
    inputs, labels, segments = (x[0] for x in DecoderRows.of({name: x[None] for name, x in features.items()}))
    for is_in in (segments == number for number in range(1, segments.max() + 1)):
        yield (
            [int(inputs[is_in][0]), *features["decoder_target_tokens"][is_in].tolist()],
            [NO_LOSS, *labels[is_in].tolist()],
        )
