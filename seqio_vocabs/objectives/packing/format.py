"""What a feature converter is set to make, as plain values."""

import dataclasses
import numbers
from collections.abc import Collection, Mapping
from typing import Any, Literal

import numpy as np

from seqio_vocabs.core.errors import DataError
from seqio_vocabs.objectives.base import LOSS_MASK, SIDES

PACKINGS = ("sequential", "best_fit", "concat")
STARTS = ("bos", "first_token")
# Each stands for the feature converter whose name begins so.
ConverterKind = Literal["LM", "EncDec", "Decoder", "Preference"]
Reader = Literal["open_dataset", "converter", "t5x"]
# How examples are framed, cut and weighed. Each version is a stored format, and CHANGELOG.md says how they differ.
ROWS_VERSIONS = (1, 2, 3)
FRAMING_OPTIONS = ("start", "bos_id", "pad_id")


def mask_of(feature: str) -> str:
    return LOSS_MASK if feature == "targets" else f"{feature}_{LOSS_MASK}"


def prefix_of(feature: str) -> str:
    """What comes before the names of the model's features that are made of a Task's."""
    return "" if feature == "targets" else f"{feature}_"


def check_settings(packing: str, start: str | None, max_segments: int | None) -> None:
    for name, value, known in ("packing", packing, PACKINGS), ("start", start or "bos", STARTS):
        if value not in known:
            raise DataError(f"There is no {name} {value!r}.", f"Pass one of {', '.join(known)}.")
    if max_segments is not None and (not isinstance(max_segments, numbers.Integral) or max_segments < 1):
        raise DataError(f"max_segments is {max_segments!r}.", "Pass the most examples that a row may hold, or None.")


def length_of_pairs(lengths: Mapping[str, int]) -> int:
    """The one length of both sides of a preference pair."""
    side_lengths = {lengths.get(side, lengths.get("targets", 0)) for side in SIDES}
    if len(side_lengths) > 1 or not all(side_lengths):
        raise DataError(
            f"Both sides of a preference pair must have one length, and the lengths are {dict(lengths)}.",
            "Pass {'targets': N}.",
        )
    return side_lengths.pop()


@dataclasses.dataclass(frozen=True)
class RowFormat:
    """The rows of one Task at one set of lengths. identity/declared.py lists these fields, which are stored."""

    # Of the Task's features that the rows are made of.
    lengths: Mapping[str, int]
    # Whether the inputs go before the targets, in one sequence.
    is_joined: bool = False
    # None gives each example a row.
    packing: str | None = "sequential"
    start: str = "bos"
    bos_id: int = 0
    pad_id: int = 0
    loss_on_targets_only: bool = True
    passthrough: tuple[str, ...] = ()
    # The most examples in a row.
    max_segments: int | None = None
    # Whether a `bos_id` of 0 is a real BOS, which an example may begin with, and not SeqIO's stand-in for none.
    zero_is_bos: bool = False
    # For an encoder-decoder model: the id that goes before each of the features in `framed`, unless it is there.
    text_start: int | None = None
    framed: tuple[str, ...] = ()
    # In a joined sequence, the EOS that is taken off the end of the inputs.
    dropped_eos: int | None = None

    def __post_init__(self) -> None:
        if self.packing == "concat" and len(self.lengths) > 1:
            raise DataError(
                f"packing='concat' would cut {' from their '.join(self.lengths)}.", "Pass packing='best_fit'."
            )

    @property
    def capacity(self) -> dict[str, int]:
        """How many tokens a row holds, of each of the model's sequences."""
        return {"targets": sum(self.lengths.values())} if self.is_joined else dict(self.lengths)

    @property
    def decoders(self) -> list[str]:
        return [name for name in self.capacity if name != "inputs"]

    @property
    def has_bos(self) -> bool:
        return bool(self.bos_id) or self.zero_is_bos

    def example_lengths(self, lengths: Mapping[str, Any]) -> dict[str, Any]:
        """The lengths at which the Task must make its examples, so that `text_start` still fits before them."""
        return {name: length - 1 if name in self.framed else length for name, length in lengths.items()}

    def skips_first(self, first_ids: Any, lengths: Any) -> Any:
        """Whether each example's first token is only an input: always under "first_token", and where it is the BOS.

        It takes arrays and tensors alike. An example of one token isn't skipped under "bos", since that may be an EOS.
        """
        if self.start == "first_token":
            return lengths > 0
        return (lengths > 1) & (first_ids == self.bos_id) & self.has_bos

    def sizes(self, lengths: Mapping[str, np.ndarray], first_ids: Mapping[str, np.ndarray]) -> np.ndarray:
        """[examples, sequences]: how much of a row each takes. Where its first id isn't known, at most that."""
        lengths, firsts = dict(lengths), dict[str, Any](first_ids)
        for name in self.framed:
            lengths[name] = lengths[name] + (firsts.get(name, -1) != self.text_start)
            firsts[name] = self.text_start
        if self.dropped_eos is not None:
            firsts["inputs"] = np.where(lengths["inputs"] > 1, firsts.get("inputs", -1), np.int64(-1))
            lengths["inputs"] = lengths["inputs"] - (lengths["inputs"] > 0)
        if self.is_joined:
            firsts = {"targets": firsts.get("inputs", -1)}
            lengths = {"targets": lengths["inputs"] + lengths["targets"]}
        sizes = np.empty((len(lengths[self.decoders[0]]), len(self.capacity)), np.int32)
        for column, name in enumerate(self.capacity):
            sizes[:, column] = lengths[name]
            if name in self.decoders and (self.has_bos or self.start != "bos"):
                sizes[:, column] -= self.skips_first(firsts.get(name, -1), sizes[:, column])
        return sizes


@dataclasses.dataclass(frozen=True)
class RowSettings:
    """A feature converter's options, which hold at any lengths. What is None is left to packing/framing.py."""

    model: ConverterKind
    packing: str | None
    start: str | None
    bos_id: int | None
    pad_id: int | None
    loss_on_targets_only: bool = True
    passthrough: tuple[str, ...] = ()
    max_segments: int | None = None
    # Who takes the rows. A converter matches SeqIO's features where it can, and T5X needs id 0 as its padding.
    reader: Reader = "converter"
    # One of ROWS_VERSIONS. A stored record without it is of version 1.
    rows_version: int = 1

    def framing_options(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in FRAMING_OPTIONS}

    def filled_from(self, options: Mapping[str, Any]) -> "RowSettings":
        """Takes from `options` each of `start`, `bos_id` and `pad_id` that is unset here."""
        unset = {name: options[name] for name, value in self.framing_options().items() if value is None}
        return dataclasses.replace(self, **unset)

    def unframed(self, lengths: Mapping[str, int], features: Collection[str]) -> RowFormat:
        """The rows of a Task with these features, as SeqIO frames them. Refuses what the model would lose."""
        converter, names = f"{self.model}FeatureConverter", ("targets",)
        if self.model == "Preference":
            others = {name: length for name, length in lengths.items() if name != "targets"}
            names, lengths = SIDES, dict.fromkeys(SIDES, length_of_pairs(lengths)) | others  # type: ignore[assignment]
        elif self.model == "EncDec" or (self.model == "Decoder" and "inputs" in lengths):
            names = ("inputs", "targets")  # type: ignore[assignment]
        if set(lengths) - {*map(mask_of, names), *self.passthrough} != set(names):
            raise DataError(
                f"{converter} takes lengths for {' and '.join(names)}, and got {dict(lengths)}.",
                "Pass one length for each of those, and no other.",
            )
        if "inputs" in features and "inputs" not in (*names, *self.passthrough):
            raise DataError(
                f"The Task has inputs, which {converter} would drop.",
                "Use EncDecFeatureConverter or DecoderFeatureConverter, with a length for the inputs.",
            )
        if missing := [name for name in (*names, *self.passthrough) if name not in features]:
            raise DataError(
                f"{converter} needs {missing[0]!r}, and the Task has {', '.join(features)}.",
                "Use a converter and lengths that go with the Task's objective.",
            )
        return RowFormat(
            lengths={name: int(lengths[name]) for name in names},
            is_joined=self.model == "Decoder" and len(names) > 1,
            packing=self.packing,
            loss_on_targets_only=self.loss_on_targets_only,
            passthrough=self.passthrough,
            max_segments=int(self.max_segments) if self.max_segments and self.packing else None,
        )
