"""Language modelling, and what the objectives on plain documents share."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np

from seqio_vocabs.core.ragged import Block
from seqio_vocabs.objectives.base import (
    LOSS_MASK,
    Example,
    Feature,
    Features,
    Lengths,
    Objective,
    encode_texts,
    eos_of,
    inherits,
    key_of,
    length_of,
)
from seqio_vocabs.sources.records import Fields
from seqio_vocabs.tokenizer.tokenizer import Tokenizer


@dataclasses.dataclass(frozen=True)
class Documents(Objective):
    """Encodes a text and EOS as "targets". All such objectives can share one cache."""

    field: str = "text"

    def fields(self) -> Fields:
        return {self.field: "text"}

    def encoded_features(self, tokenizer: Tokenizer) -> Features:
        eos_of(tokenizer)
        return {"targets": Feature(add_eos=True)} if inherits(self, Documents, "encode") else self.features(tokenizer)

    def encode(self, record: dict[str, Any], tokenizer: Tokenizer) -> Example | None:
        return {"targets": np.array([*tokenizer.encode(record[self.field]), eos_of(tokenizer)], np.int32)}

    def encode_columns(self, block: Block, tokenizer: Tokenizer) -> Block:
        """The fast twin of `encode`."""
        return {"targets": encode_texts(block[self.field][0].tolist(), tokenizer, add_eos=True)}

    def cache_key(self, tokenizer: Tokenizer) -> dict[str, Any]:
        return key_of(self, Documents, {"objective": "documents", "field": self.field}, tokenizer)


class Splitting(Objective):
    """Splits a long example into several, and its loss weights with it."""

    def shape(self, example: Example, lengths: Lengths, tokenizer: Tokenizer, rng: np.random.Generator) -> Any:
        if not lengths:
            return [example]
        length = length_of(lengths, "targets")
        names: Sequence[str] = [name for name in ("targets", LOSS_MASK) if name in example]
        starts = range(0, len(example["targets"]), length)
        return [example | {name: example[name][start : start + length] for name in names} for start in starts]


@dataclasses.dataclass(frozen=True)
class LM(Documents, Splitting):
    """Language modelling: "targets" is a document and EOS. A long one is split into several examples."""

    def features(self, tokenizer: Tokenizer) -> Features:
        eos_of(tokenizer)
        return {"targets": Feature(add_eos=True)}
