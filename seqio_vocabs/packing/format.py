"""What a feature converter is set to make, as plain values."""

import dataclasses
import numbers
import warnings
from collections.abc import Collection, Iterable, Mapping
from typing import Any, Literal

import numpy as np

from seqio_vocabs.core.errors import DataError
from seqio_vocabs.objectives.base import LOSS_MASK, SIDES

PACKINGS = ("sequential", "best_fit", "concat")
STARTS = ("bos", "first_token")
# Each stands for the feature converter whose name begins so.
Model = Literal["LM", "EncDec", "Decoder", "Preference"]


def mask_of(feature: str) -> str:
    return LOSS_MASK if feature == "targets" else f"{feature}_{LOSS_MASK}"


def prefix_of(feature: str) -> str:
    """What comes before the names of the model's features that are made of a Task's."""
    return "" if feature == "targets" else f"{feature}_"


def check_settings(packing: str, start: str, max_segments: int | None) -> None:
    for name, value, known in ("packing", packing, PACKINGS), ("start", start, STARTS):
        if value not in known:
            raise DataError(f"There is no {name} {value!r}.", f"Pass one of {', '.join(known)}.")
    if max_segments is not None and (not isinstance(max_segments, numbers.Integral) or max_segments < 1):
        raise DataError(f"max_segments is {max_segments!r}.", "Pass the most examples that a row may hold, or None.")


def length_of_pairs(lengths: Mapping[str, int]) -> int:
    """The one length of both sides of a preference pair."""
    own = {lengths.get(side, lengths.get("targets", 0)) for side in SIDES}
    if len(own) > 1 or not all(own):
        raise DataError(
            f"Both sides of a preference pair must have one length, and the lengths are {dict(lengths)}.",
            "Pass {'targets': N}.",
        )
    return own.pop()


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

    def skips_first(self, first_ids: Any, lengths: Any) -> Any:
        """Whether each example's first token is only an input: always under "first_token", and where it is the BOS.

        It takes arrays and tensors alike. A BOS of 0 is SeqIO's stand-in for none, and a lone one may be an EOS.
        """
        if self.start == "first_token":
            return lengths > 0
        return (lengths > 1) & (first_ids == self.bos_id) if self.bos_id else lengths < 0

    def sizes(self, lengths: Mapping[str, np.ndarray], first_ids: Mapping[str, np.ndarray]) -> np.ndarray:
        """[examples, sequences]: how much of a row each takes. Where its first id isn't known, at most that."""
        if self.is_joined:
            first_ids = {"targets": first_ids["inputs"]} if "inputs" in first_ids else {}
            lengths = {"targets": lengths["inputs"] + lengths["targets"]}
        sizes = np.empty((len(lengths[self.decoders[0]]), len(self.capacity)), np.int32)
        for column, name in enumerate(self.capacity):
            sizes[:, column] = lengths[name]
            if name in self.decoders and (self.bos_id or self.start != "bos"):
                sizes[:, column] -= self.skips_first(first_ids.get(name, -1), sizes[:, column])
        return sizes


@dataclasses.dataclass(frozen=True)
class RowSettings:
    """A feature converter's options, which hold at any lengths."""

    model: Model
    packing: str | None
    start: str
    bos_id: int
    pad_id: int
    loss_on_targets_only: bool = True
    passthrough: tuple[str, ...] = ()
    max_segments: int | None = None

    def warn_of_missing_bos(self, needed: Iterable[int | None]) -> None:
        """`needed` has the tokenizer's BOS for each Task of plain documents. One of 0 is the converter's default."""
        bos_id = next(filter(None, needed), None)
        if bos_id and (self.start, self.bos_id) != ("bos", bos_id):
            begins = f"id {self.bos_id}" if self.start == "bos" else "its own first token"
            warnings.warn(
                f"The tokenizer's BOS is id {bos_id}, and the converter begins each document with {begins}. A "
                f"pretrained model expects its BOS, so to train one, pass bos_id={bos_id} and start='bos'.",
                stacklevel=1,
            )

    def format(self, lengths: Mapping[str, int], features: Collection[str], lacks_bos: bool = False) -> RowFormat:
        """The rows of a Task that has these features. Refuses lengths or features that the model would lose."""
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
        start, bos_id = ("bos", 0) if lacks_bos and self.start == "first_token" else (self.start, self.bos_id)
        return RowFormat(
            {name: int(lengths[name]) for name in names},
            self.model == "Decoder" and len(names) > 1,
            self.packing,
            start,
            int(bos_id),
            int(self.pad_id),
            self.loss_on_targets_only,
            self.passthrough,
            int(self.max_segments) if self.max_segments and self.packing else None,
        )
