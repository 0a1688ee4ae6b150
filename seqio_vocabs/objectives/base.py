"""What every objective offers."""

import abc
import dataclasses
import numbers
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Self

import numpy as np

from seqio_vocabs.core.errors import DataError
from seqio_vocabs.core.ragged import Flat
from seqio_vocabs.identity.comparing import without_defaults
from seqio_vocabs.identity.describing import (
    Description,
    describe,
    describe_members,
    describe_options,
    describe_own_attributes,
)
from seqio_vocabs.sources.records import Fields
from seqio_vocabs.tokenizer.tokenizer import Tokenizer

Example = dict[str, Any]
Lengths = Mapping[str, Any]
LOSS_MASK = "loss_mask"
# The features of a preference pair.
SIDES = ("chosen", "rejected")
# The members of an objective that decide which examples it makes of the cached tokens.
SHAPING_METHODS = ("shape", "shape_batch", "features", "too_long")


@dataclasses.dataclass(frozen=True)
class Feature:
    """One of the arrays in an example.

    Attributes:
        add_eos: Whether it ends in EOS, which it then keeps when it is truncated.
        rank: 1 for a vector, 2 for a list of vectors, and 0 for one value.
        dtype: "int32", "int64", "float32", "bool" or "string".
        holds_ids: False for anything but the vocabulary's ids.
        follows: The feature for each of whose tokens this one has a value, as a loss mask has. They are cut together.
        length: The name of its length among a Task's lengths, where its own name isn't there.
    """

    add_eos: bool = False
    rank: int = 1
    dtype: str = "int32"
    holds_ids: bool = True
    follows: str | None = None
    length: str | None = None


Features = Mapping[str, Feature]


class Objective(abc.ABC):
    """What a Task makes of its records, in two steps with the cache between them. docs/objectives.md has examples.

    A subclass is written in NumPy, and its methods may be called from several threads at once.
    """

    # What becomes of an example that is longer than its length after `shape`: "truncate", "drop" or "error".
    too_long: str = "truncate"

    def fields(self) -> Fields:
        """What `encode` gets of each record, by name or path: "text", "value", "texts", "any" or "optional"."""
        return {"text": "text"}

    @abc.abstractmethod
    def features(self, tokenizer: Tokenizer) -> Features:
        """What the Task's examples hold. Raises an error for a tokenizer that doesn't serve."""

    def encoded_features(self, tokenizer: Tokenizer) -> Features:
        """What `encode` returns, if that isn't the same."""
        return self.features(tokenizer)

    @abc.abstractmethod
    def encode(self, record: dict[str, Any], tokenizer: Tokenizer) -> Example | None:
        """A record as the cache holds it: nothing random, and nothing that depends on a length.

        Returns None to drop the record. Raises `BadRecordError` for one that can't be used.
        """

    def encode_batch(self, records: Sequence[dict[str, Any]], tokenizer: Tokenizer) -> list[Example | None] | None:
        """Override this where many records at once are faster. On an error, they go to `encode` one by one."""
        return None

    def cache_key(self, tokenizer: Tokenizer) -> dict[str, Any]:
        """All that decides what `encode` returns, beside the tokenizer. By default its code and every attribute."""
        own = {"fields": self.fields(), "encode": self.encode, "encode_batch": self.encode_batch}
        return {"objective": type(self).__name__, **describe(own).settings}

    def shape(
        self, example: Example, lengths: Lengths, tokenizer: Tokenizer, rng: np.random.Generator
    ) -> Example | list[Example] | None:
        """From what `encode` gave to the Task's examples, anew in each epoch. All randomness must come from `rng`."""
        return example

    def shape_batch(
        self, examples: Sequence[Example], lengths: Lengths, tokenizer: Tokenizer, rngs: Iterable[np.random.Generator]
    ) -> list[Example]:
        """Calls `shape` on each example, and hands on its kept fields. An override may join a stream's examples."""
        own = self.encoded_features(tokenizer).keys()
        shaped = []
        for example, rng in zip(examples, rngs, strict=False):
            kept = {name: value for name, value in example.items() if name not in own}
            made = self.shape(example, lengths, tokenizer, rng)
            shaped += [kept | one for one in ([] if made is None else [made] if isinstance(made, dict) else made)]
        return shaped

    def fitted_to(self, records: Iterable[dict[str, Any]]) -> Self:
        """With the settings filled in that depend on the data. `records` are its first, and are read only if asked."""
        return self

    def evaluation(self) -> dict[str, Any]:
        """`metric_fns` and `postprocess_fn` for the `seqio.Task`."""
        return {}

    def _later_fields(self) -> tuple[str, ...]:
        """Optional fields that `encode` gets too. Stored cache keys hold `fields`, so releases add theirs here."""
        return ()

    def _lacks_bos(self, tokenizer: Tokenizer) -> bool:
        """Whether `encode` leaves the BOS out because it is id 0, so that the converter must put it back."""
        return False


def inherits(objective: Objective, owner: type, *methods: str) -> bool:
    """Whether an objective's `methods` are those of `owner`, so that what is known of those holds for it."""
    return isinstance(objective, owner) and all(getattr(type(objective), m) is getattr(owner, m) for m in methods)


def key_of(objective: Objective, owner: type, key: dict[str, Any], tokenizer: Tokenizer) -> dict[str, Any]:
    """`key` serves for a class of ours. A subclass that encodes in its own way is known by its code too."""
    methods = "fields", "encode", "encode_batch"
    is_ours = inherits(objective, owner, *methods) and not describe_members(objective, *methods)
    # At its default an option is left out, so that objectives which lack it still share the cache.
    key = key | without_defaults(describe_options(objective, ["tokens"], only_later=True))
    return key if is_ours else key | Objective.cache_key(objective, tokenizer)


def describe_shaping(objective: Objective) -> Description:
    """Describes all of an objective's options, and any code of the user's that makes examples of the cached tokens."""
    own = describe_own_attributes(objective)
    # Runs of release 0.2.0 stored a digest of these. A later option that decides the tokens is in the cache's key.
    options = without_defaults(describe_options(objective))
    later = describe_options(objective, ["tokens"], only_later=True)
    settings = (
        {"shaping": type(objective).__name__} | {n: x for n, x in options.items() if n not in later} | own.settings
    )
    return Description(settings | describe_members(objective, *SHAPING_METHODS), own.opaque)


def length_of(lengths: Lengths | None, feature: str) -> int:
    length = (lengths or {}).get(feature)
    if not isinstance(length, numbers.Integral) or int(length) < 1:
        raise DataError(f"This objective needs a length for {feature!r}, and got {lengths}.", "Add one.")
    return int(length)


def eos_of(tokenizer: Tokenizer) -> int:
    if tokenizer.eos_id is None:
        raise DataError(
            f"Each document ends in EOS, but the files of {tokenizer} name none.",
            "Give it eos_token, such as eos_token='[SEP]' or eos_token='<|endoftext|>'.",
        )
    return tokenizer.eos_id


def encode_texts(texts: Sequence[Any], tokenizer: Tokenizer, add_eos: bool) -> Flat:
    return with_end(tokenizer.encode_flat(texts), eos_of(tokenizer) if add_eos else None)


def with_end(encoded: tuple[np.ndarray, np.ndarray], end: int | None) -> Flat:
    """Adds the id `end`, if there is one, to each text's ids."""
    ids, lengths = encoded
    if end is not None:
        ids = np.insert(ids, np.cumsum(lengths), end)
    return [ids, lengths.astype(np.int64) + (end is not None)]


def loss_mask(dtype: str, follows: str = "targets") -> Feature:
    return Feature(dtype=dtype, holds_ids=False, follows=follows)
