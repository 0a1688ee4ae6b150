"""Records that hold ids already."""

import dataclasses
from typing import Any

import numpy as np

from seqio_vocabs.core.errors import BadRecordError
from seqio_vocabs.objectives.base import LOSS_MASK, Example, Feature, Features, key_of, loss_mask
from seqio_vocabs.objectives.lm import Splitting
from seqio_vocabs.sources.records import Fields
from seqio_vocabs.tokenizer.tokenizer import Tokenizer


@dataclasses.dataclass(frozen=True)
class Tokens(Splitting):
    """Takes the model's ids as "targets", and adds nothing to them. A long example is split into several.

    Attributes:
        field: The list of ids.
        loss_weights: A field with a weight for each id, which becomes "loss_mask".
    """

    field: str = "input_ids"
    loss_weights: str | None = None

    def fields(self) -> Fields:
        return {name: "any" for name in (self.field, self.loss_weights) if name}

    def features(self, tokenizer: Tokenizer) -> Features:
        return {"targets": Feature(), **({LOSS_MASK: loss_mask("float32")} if self.loss_weights else {})}

    def cache_key(self, tokenizer: Tokenizer) -> dict[str, Any]:
        key = {"objective": "tokens", "field": self.field, "loss_weights": self.loss_weights}
        return key_of(self, Tokens, key, tokenizer)

    def encode(self, record: dict[str, Any], tokenizer: Tokenizer) -> Example | None:
        ids = _vector(record, self.field, "iu", "whole numbers")
        if len(outside := ids[(ids < 0) | (ids >= tokenizer.vocab_size)]):
            raise BadRecordError(
                f'field "{self.field}" holds the id {outside[0]}, and the vocabulary has {tokenizer.vocab_size:,} ids.',
                "Pass the vocabulary that made them. To take the loss off a token, use loss_weights.",
            )
        example = {"targets": ids}
        if self.loss_weights:
            weights = example[LOSS_MASK] = _vector(record, self.loss_weights, "iufb", "numbers")
            if len(weights) != len(ids) or not (np.isfinite(weights) & (weights >= 0)).all():
                raise BadRecordError(
                    f'field "{self.loss_weights}" isn\'t a weight of 0 or more for each of the {len(ids):,} ids.',
                    "Mend the record.",
                )
        return example if len(ids) else None


def _vector(record: dict[str, Any], name: str, kinds: str, words: str) -> np.ndarray:
    try:
        values = np.asarray(record[name])
    except ValueError:  # Lists of several lengths.
        values = np.zeros(())
    if values.ndim != 1 or (len(values) and values.dtype.kind not in kinds):
        raise BadRecordError(f'field "{name}" isn\'t a list of {words}.', "Mend the record, or name another field.")
    return values
