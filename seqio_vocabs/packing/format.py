"""What a feature converter is set to make, as plain values."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np

from seqio_vocabs.core.errors import DataError
from seqio_vocabs.objectives.base import LOSS_MASK

PACKINGS = ("sequential", "best_fit", "concat")
STARTS = ("bos", "first_token")


def mask_of(feature: str) -> str:
    return LOSS_MASK if feature == "targets" else f"{feature}_{LOSS_MASK}"


def prefix_of(feature: str) -> str:
    """What comes before the names of the model's features that are made of a Task's."""
    return "" if feature == "targets" else f"{feature}_"


def check_settings(packing: str, start: str) -> None:
    for name, value, known in ("packing", packing, PACKINGS), ("start", start, STARTS):
        if value not in known:
            raise DataError(f"There is no {name} {value!r}.", f"Pass one of {', '.join(known)}.")


@dataclasses.dataclass(frozen=True)
class RowFormat:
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

    def __post_init__(self) -> None:
        if self.packing == "concat" and len(self.lengths) > 1:
            raise DataError(
                f"packing='concat' would cut {' from their '.join(self.lengths)}.", "Pass packing='best_fit'."
            )

    @property
    def rooms(self) -> dict[str, int]:
        return {"targets": sum(self.lengths.values())} if self.is_joined else dict(self.lengths)

    @property
    def decoders(self) -> list[str]:
        return [name for name in self.rooms if name != "inputs"]

    def skips_first(self, first_ids: Any, lengths: Any) -> Any:
        """Whether each example's first token is only an input: always under "first_token", and where it is the BOS.

        It takes arrays and tensors alike. A BOS of 0 is SeqIO's stand-in for none, and a lone one may be an EOS.
        """
        if self.start == "first_token":
            return lengths > 0
        return (lengths > 1) & (first_ids == self.bos_id) if self.bos_id else lengths < 0

    def sizes(self, lengths: Mapping[str, np.ndarray], first_ids: Mapping[str, np.ndarray]) -> np.ndarray:
        """[examples, rooms]: the room that examples take. Where their first ids aren't known, at most that."""
        if self.is_joined:
            first_ids = {"targets": first_ids["inputs"]} if "inputs" in first_ids else {}
            lengths = {"targets": lengths["inputs"] + lengths["targets"]}
        sizes = np.empty((len(lengths[self.decoders[0]]), len(self.rooms)), np.int32)
        for column, name in enumerate(self.rooms):
            sizes[:, column] = lengths[name]
            if name in self.decoders and (self.bos_id or self.start != "bos"):
                sizes[:, column] -= self.skips_first(first_ids.get(name, -1), sizes[:, column])
        return sizes
