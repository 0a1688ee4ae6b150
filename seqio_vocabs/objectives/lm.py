"""Language modelling, and what the objectives on plain documents share."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np

from seqio_vocabs.core.errors import DataError
from seqio_vocabs.core.ragged import Block, Flat
from seqio_vocabs.objectives.base import (
    LOSS_MASK,
    Example,
    Feature,
    Features,
    Lengths,
    Objective,
    eos_of,
    inherits,
    key_of,
    length_of,
    with_end,
)
from seqio_vocabs.objectives.spelling import ends_with, parsed_spelling
from seqio_vocabs.sources.records import Fields
from seqio_vocabs.tokenizer.tokenizer import Tokenizer


@dataclasses.dataclass(frozen=True)
class Documents(Objective):
    """Encodes a text and EOS as "targets". All such objectives can share one cache."""

    field: str = "text"

    def fields(self) -> Fields:
        return {self.field: "text"}

    def encoded_features(self, tokenizer: Tokenizer) -> Features:
        return self._document(tokenizer) if inherits(self, Documents, "encode") else self.features(tokenizer)

    def _end_id(self, tokenizer: Tokenizer) -> int:
        return eos_of(tokenizer)

    def _document(self, tokenizer: Tokenizer) -> Features:
        return {"targets": Feature(add_eos=self._end_id(tokenizer) == tokenizer.eos_id)}

    def encode(self, record: dict[str, Any], tokenizer: Tokenizer) -> Example | None:
        return {"targets": self._encode_texts([record[self.field]], tokenizer)[0]}

    def _encode_block(self, block: Block, tokenizer: Tokenizer) -> Block:
        """Does what `encode` does, for a whole block at once."""
        return {"targets": self._encode_texts(block[self.field][0].tolist(), tokenizer)}

    def _encode_texts(self, texts: list[Any], tokenizer: Tokenizer) -> Flat:
        """A text that ends in the end token already, as a rendered conversation does, doesn't get a second one."""
        end_id = self._end_id(tokenizer)
        ids, lengths = with_end(tokenizer.encode_flat(texts), end_id)
        if (spelling := parsed_spelling(tokenizer, end_id)) is None:
            return [ids, lengths]
        is_ended = np.array([ends_with(text, spelling) for text in texts], bool)
        return [np.delete(ids, np.cumsum(lengths)[is_ended] - 1), lengths - is_ended]

    def cache_key(self, tokenizer: Tokenizer) -> dict[str, Any]:
        return key_of(self, Documents, {"objective": "documents", "field": self.field}, tokenizer)


class Splitting(Objective):
    """Splits a long example into several, and its loss weights with it."""

    def _truncates(self) -> bool:
        """Whether a long example is truncated instead, since its rest would make no sense alone."""
        return False

    def shape(self, example: Example, lengths: Lengths, tokenizer: Tokenizer, rng: np.random.Generator) -> Any:
        if not lengths or self._truncates():
            return [example]
        length = length_of(lengths, "targets")
        names: Sequence[str] = [name for name in ("targets", LOSS_MASK) if name in example]
        starts = range(0, len(example["targets"]), length)
        return [example | {name: example[name][start : start + length] for name in names} for start in starts]


@dataclasses.dataclass(frozen=True)
class LM(Documents, Splitting):
    """Language modelling, the objective "lm". Each example's "targets" is a document followed by EOS.

    A document that is longer than the sequence length is split into several examples. `LM`, `SpanCorruption` and
    `PrefixLM` cache the same tokens, so they can share a cache. An empty text is dropped and counted. A text that ends
    in EOS already, under `parse_special_tokens`, gets no second one.

    Args:
        field: The field of each record that holds the text.
        end_token: A token that ends each document in place of EOS. Pass `"<|endoftext|>"`, for example, for text that
            is mixed with conversations whose EOS is `<|im_end|>`.

    Examples:
        >>> vocabulary = sv.tasks.DEMO_VOCABULARY
        >>> task = sv.add_task("web", {"train": sv.tasks.DEMO_TEXT}, vocabulary, sv.LM(field="text"))
        >>> example = next(task.get_dataset({"targets": 512}, shuffle=False).as_numpy_iterator())
        >>> int(example["targets"][-1]) == vocabulary.eos_id
        True
    """

    end_token: str | None = dataclasses.field(default=None, kw_only=True)

    def features(self, tokenizer: Tokenizer) -> Features:
        return self._document(tokenizer)

    def _end_id(self, tokenizer: Tokenizer) -> int:
        if self.end_token is None:
            return eos_of(tokenizer)
        if (id := tokenizer._spec.find(self.end_token)) is None:
            raise DataError(
                f"end_token is {self.end_token!r}, and {tokenizer} has no such token.",
                "Check its spelling, or add it with extra_tokens.",
            )
        return id
