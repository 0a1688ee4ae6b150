"""What every objective offers."""

import abc
import dataclasses
import numbers
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Self

import numpy as np

from seqio_vocabs.core import ragged
from seqio_vocabs.core.errors import DataError
from seqio_vocabs.core.identity.comparing import without_defaults
from seqio_vocabs.core.identity.describing import (
    Description,
    describe,
    describe_members,
    describe_options,
    describe_own_attributes,
)
from seqio_vocabs.core.ragged import Column, Flat
from seqio_vocabs.sources.records import Fields
from seqio_vocabs.tokenizer.tokenizer import Tokenizer

Example = dict[str, Any]
# What an objective makes of one record or example: one, several or none.
ExampleList = Example | list[Example] | None
Lengths = Mapping[str, Any]
LOSS_MASK = "loss_mask"
# The features of a preference pair.
SIDES = ("chosen", "rejected")
# The members of an objective that decide which examples it makes of the cached tokens.
SHAPING_METHODS = ("shape", "shape_batch", "features", "too_long")


@dataclasses.dataclass(frozen=True)
class Feature:
    """Describes one of the arrays in an example. An `Objective` returns these from `features`.

    This package's feature converters take a feature named "loss_mask", of integers or floats, as the loss weights.

    Args:
        add_eos: Whether the array ends in EOS. If so, it keeps that EOS when it is truncated.
        rank: 1 for a vector, 2 for a list of vectors, and 0 for a single value.
        dtype: "int32", "int64", "float32", "bool" or "string".
        holds_ids: Whether the values are the vocabulary's ids.
        follows: The name of another feature, if this one has a value for each of its tokens, as a loss mask does. The
            two are truncated together.
        length: The key of this feature's length in a Task's lengths, for when its own name isn't among them.
    """

    add_eos: bool = False
    rank: int = 1
    dtype: str = "int32"
    holds_ids: bool = True
    follows: str | None = None
    length: str | None = None


Features = Mapping[str, Feature]


class Objective(abc.ABC):
    """The base class of objectives. An objective says how a Task turns its records into examples.

    It works in two steps. `encode` turns a record into ids, and its result can be cached. `shape` turns those ids into
    examples of the wanted length, anew in each epoch.

    To write your own, subclass this or one of the built-in objectives, and use NumPy. It then gets batching, seeds,
    hosts, resuming, caching, `preview` and the deterministic dataset. Its methods may run in several threads at once. A
    cache records the source of `encode` and the object's attributes, and is refused once they change. A subclass of
    `LM` that changes only `shape` shares `LM`'s cache.

    Attributes:
        too_long: What happens to an example that is still too long after `shape`: "truncate" (the default), "drop" or
            "error". Truncated and dropped examples are counted.

    Examples:
        >>> class Backwards(sv.Objective):
        ...     def features(self, tokenizer):
        ...         return {"targets": sv.Feature()}
        ...     def encode(self, record, tokenizer):
        ...         return {"targets": tokenizer.encode(record["text"])[::-1]}
        >>> task = sv.add_task("backwards", {"train": sv.tasks.DEMO_TEXT}, sv.tasks.DEMO_VOCABULARY, Backwards())
        >>> example = next(task.get_dataset(None, shuffle=False).as_numpy_iterator())
        >>> sv.tasks.DEMO_VOCABULARY.decode(example["targets"][::-1])[:19]
        'Twice a day the sea'
    """

    too_long: str = "truncate"

    def fields(self) -> Fields:
        """Returns the fields that `encode` needs of each record, as `{name: kind}`. By default, `{"text": "text"}`.

        A name may be a path, such as `meta.body`. The kinds are "text" for a string, "value" for a string or a number,
        "texts" for a list of strings, "any" for anything, and "optional" for anything that may also be missing.
        """
        return {"text": "text"}

    @abc.abstractmethod
    def features(self, tokenizer: Tokenizer) -> Features:
        """Returns what each of the Task's examples holds, as `{name: Feature}`. A subclass must define this.

        Raises:
            DataError: `tokenizer` doesn't suit the objective, as when it lacks EOS or sentinels.
        """

    def encoded_features(self, tokenizer: Tokenizer) -> Features:
        """Returns what `encode` gives with `tokenizer`, as `{name: Feature}`. By default it is `features`."""
        return self.features(tokenizer)

    @abc.abstractmethod
    def encode(self, record: dict[str, Any], tokenizer: Tokenizer) -> ExampleList:
        """Turns one record into arrays, before the cache. A subclass must define this.

        It must do nothing random, and nothing that depends on a sequence length.

        Args:
            record: The fields that `fields` names.
            tokenizer: The Task's `Tokenizer`.

        Returns:
            A dict of arrays that fits `encoded_features`, a list of such dicts, or None to drop the record.

        Raises:
            BadRecordError: The record can't be used. The Task reports its file and line, or skips it under
                `skip_bad_records`.
        """

    def encode_batch(self, records: Sequence[dict[str, Any]], tokenizer: Tokenizer) -> list[ExampleList] | None:
        """Encodes many `records` with `tokenizer` at once. Override this where that is faster than `encode`.

        Returns:
            What `encode` would give for each record. If the result is None, as it is by default, or if this raises an
            error, the records go to `encode` one by one.
        """
        return None

    def cache_key(self, tokenizer: Tokenizer) -> dict[str, Any]:
        """Returns all that decides what `encode` gives, apart from `tokenizer`. A cache with another key is refused.

        By default the key describes the code of `encode` and the attributes of the objective.
        """
        encoding = {"fields": self.fields(), "encode": self.encode, "encode_batch": self.encode_batch}
        return {"objective": type(self).__name__, **describe(encoding).settings}

    def shape(self, example: Example, lengths: Lengths, tokenizer: Tokenizer, rng: np.random.Generator) -> ExampleList:
        """Turns what `encode` gave into the Task's examples, after the cache and anew in each epoch.

        Args:
            example: One result of `encode`.
            lengths: The sequence length of each feature.
            tokenizer: The Task's `Tokenizer`.
            rng: A NumPy generator. All randomness must come from it, so that a seed gives the same examples again.

        Returns:
            An example, a list of examples, or None to drop it. By default, `example` unchanged.
        """
        return example

    def shape_batch(
        self, examples: Sequence[Example], lengths: Lengths, tokenizer: Tokenizer, rngs: Iterable[np.random.Generator]
    ) -> list[Example]:
        """Calls `shape` on each of `examples`, copies its kept fields to the results, and returns them in one list.

        Override this to join the examples of a stream. `lengths` and `tokenizer` are as for `shape`, and `rngs` has a
        generator for each example.
        """
        encoded_names = self.encoded_features(tokenizer).keys()
        shaped = []
        for example, rng in zip(examples, rngs, strict=False):
            kept = {name: value for name, value in example.items() if name not in encoded_names}
            shaped += [kept | one for one in listed(self.shape(example, lengths, tokenizer, rng))]
        return shaped

    def fitted_to(self, records: Iterable[dict[str, Any]]) -> Self:
        """Returns this objective with any settings that depend on the data filled in. By default, itself.

        Args:
            records: The first records of the source. They are read only if you iterate over them.
        """
        return self

    def evaluation(self) -> dict[str, Any]:
        """Returns the `metric_fns` and `postprocess_fn` of the `seqio.Task`, as a dict. By default it is empty."""
        return {}

    def _later_fields(self) -> tuple[str, ...]:
        """Optional fields that `encode` gets too. Stored cache keys hold `fields`, so new ones are added here."""
        return ()

    def _is_sequence(self, tokenizer: Tokenizer) -> bool:
        """Whether an example is the model's whole sequence, so that no BOS goes before it."""
        return False

    def _lacks_bos(self, tokenizer: Tokenizer) -> bool:
        """Whether `encode` leaves the BOS out because it is id 0, so that the converter must put it back."""
        return False


def listed(made: ExampleList) -> list[Example]:
    if made is None:
        return []
    return list(made) if isinstance(made, Iterable) and not isinstance(made, Mapping) else [made]


def inherits(objective: Objective, owner: type, *methods: str) -> bool:
    """Whether an objective's `methods` are those of `owner`, so that what is known of those holds for it."""
    return isinstance(objective, owner) and all(getattr(type(objective), m) is getattr(owner, m) for m in methods)


def key_of(objective: Objective, owner: type, key: dict[str, Any], tokenizer: Tokenizer) -> dict[str, Any]:
    """Returns `key` for a class of ours. For a subclass that encodes in its own way, adds that code's description."""
    methods = "fields", "encode", "encode_batch"
    is_ours = inherits(objective, owner, *methods) and not describe_members(objective, *methods)
    # At its default an option is left out, so that objectives which lack it still share the cache.
    key = key | without_defaults(describe_options(objective, ["tokens"], only_later=True))
    return key if is_ours else key | Objective.cache_key(objective, tokenizer)


def describe_shaping(objective: Objective) -> Description:
    """Describes all of an objective's options, and any code of the user's that makes examples of the cached tokens."""
    attributes = describe_own_attributes(objective)
    # A stored state may hold a digest of these. A later option that decides the tokens is in the cache's key.
    options = without_defaults(describe_options(objective))
    later = describe_options(objective, ["tokens"], only_later=True)
    settings = (
        {"shaping": type(objective).__name__}
        | {n: x for n, x in options.items() if n not in later}
        | attributes.settings
    )
    return Description(settings | describe_members(objective, *SHAPING_METHODS), attributes.opaque)


def length_of(lengths: Lengths | None, feature: str) -> int:
    length = (lengths or {}).get(feature)
    if not isinstance(length, numbers.Integral) or int(length) < 1:
        raise DataError(
            f"This objective needs a length for {feature!r}, and got {lengths}.", "Add that feature to the lengths."
        )
    return int(length)


def eos_of(tokenizer: Tokenizer) -> int:
    if tokenizer.eos_id is None:
        raise DataError(
            f"Each document ends in EOS, but the files of {tokenizer} name none.",
            "Load the vocabulary with eos_token, such as eos_token='[SEP]' or eos_token='<|endoftext|>'.",
        )
    return tokenizer.eos_id


def encode_texts(texts: Sequence[Any], tokenizer: Tokenizer, add_eos: bool) -> Flat:
    return with_end(tokenizer.encode_flat(texts), eos_of(tokenizer) if add_eos else None)


def with_end(encoded: tuple[np.ndarray, np.ndarray], end: int | None) -> Flat:
    """Adds the id `end`, if there is one, to each text's ids."""
    ids, lengths = encoded
    if end is not None:
        ids = ragged.append_to_each(ids, lengths, end)
    return [ids, lengths.astype(np.int64) + (end is not None)]


def loss_mask(dtype: str, follows: str = "targets") -> Feature:
    return Feature(dtype=dtype, holds_ids=False, follows=follows)


def holds_tokens(name: str, column: Column) -> bool:
    """Whether a cached feature counts toward its document's tokens."""
    return column == ("int32", 1) and not name.endswith(LOSS_MASK)
