"""A Task's examples by their numbers: their lengths beforehand, from the index, and their tokens in any epoch."""

import abc
import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from seqio_vocabs.core import hashing, ragged
from seqio_vocabs.core.once import lazy
from seqio_vocabs.core.ragged import Block
from seqio_vocabs.deterministic.layout import Layout, Settings
from seqio_vocabs.objectives import blocks, fitting
from seqio_vocabs.objectives.base import LOSS_MASK, Feature
from seqio_vocabs.objectives.denoising import PrefixPlan, SpanPlan
from seqio_vocabs.packing.format import RowFormat
from seqio_vocabs.store import index, scratch
from seqio_vocabs.store.documents import LARGE, Documents

# Where chance decides an example's size, a layout holds for one draw only. The epochs take turns at this many.
DRAWS = 8


class Parts(NamedTuple):
    """Example i is made of the parts from `bounds[i]` up to `bounds[i + 1]`, each some tokens of a document."""

    bounds: np.ndarray
    documents: np.ndarray
    starts: np.ndarray
    lengths: np.ndarray


@dataclasses.dataclass(frozen=True)
class Examples(abc.ABC):
    task_name: str
    documents: Documents
    features: Mapping[str, Feature]
    lengths: Mapping[str, Any]
    format: RowFormat
    too_long: str
    # A digest of all that decides the examples, beside the key.
    digest: str
    key: np.uint64
    mixes: bool

    def __getstate__(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}

    @property
    def is_large(self) -> bool:
        return self.documents.count >= LARGE

    @property
    def draws(self) -> int:
        return 1

    def facts(self, draw: int) -> Any:
        """All that decides `sizes(draw)`."""
        return self.digest

    @abc.abstractmethod
    def sizes(self, draw: int) -> np.ndarray:
        """[examples, rooms]."""

    @abc.abstractmethod
    def parts(self, numbers: np.ndarray, epoch: int) -> Parts: ...

    @abc.abstractmethod
    def read(self, numbers: np.ndarray, epoch: int) -> Block: ...

    def counts(self) -> list[int]:
        """Truncated examples, truncated tokens and dropped examples, in the first epoch."""
        return [0, 0, 0]

    def _key_of(self, purpose: str, epoch: int) -> np.uint64:
        return hashing.key_of(int(self.key), purpose, epoch)

    def _first_ids(self, name: str) -> np.ndarray:
        return self.documents.arrays[index.first_column(name)]

    def _with_passthrough(self, block: Block, documents: np.ndarray) -> Block:
        columns = {name: self.documents.columns[name] for name in self.format.passthrough if name not in block}
        return block | self.documents.read(documents, columns) if columns else block

    def _whole(self, documents: np.ndarray) -> Parts:
        names = [
            name for name, x in self.documents.columns.items() if x == ("int32", 1) and not name.endswith(LOSS_MASK)
        ]
        lengths = sum((self.documents.lengths(name)[documents].astype(np.int64) for name in names), 0 * documents)
        return Parts(np.arange(len(documents) + 1), documents, np.zeros_like(documents), lengths)


class Whole(Examples):
    """Each document is an example, cut to its lengths, unless it is dropped."""

    @lazy
    def _kept(self) -> scratch.Arrays:
        return scratch.kept(["kept", self.digest], self._find_kept, self.is_large)

    def _find_kept(self) -> scratch.Arrays:
        limits = {name: limit[0] for name, limit in fitting.limits_of(self.features, self.lengths).items() if limit}
        lost = np.zeros(self.documents.count, np.int64)
        for name, limit in limits.items():
            if not self.features[name].follows and self.features[name].rank == 1:
                lost += np.maximum(self.documents.lengths(name), limit) - limit
        if self.too_long == "error" and lost.any():
            raise fitting.too_long_error(self.task_name, self.lengths)
        is_kept = lost == 0 if self.too_long == "drop" else np.ones(len(lost), bool)
        for name in fitting.masks_in(self.features):
            is_kept &= (lost == 0) | (self._first_ids(name) < limits.get(name, np.inf))
        counts = np.count_nonzero(lost[is_kept]), lost[is_kept].sum(), np.count_nonzero(~is_kept)
        return {"documents": np.flatnonzero(is_kept), "counts": np.array(counts)}

    def counts(self) -> list[int]:
        return self._kept["counts"].tolist()

    def sizes(self, draw: int) -> np.ndarray:
        kept, own = self._kept["documents"], self.format.lengths
        lengths = {name: np.minimum(self.documents.lengths(name)[kept], limit) for name, limit in own.items()}
        return self.format.sizes(lengths, {name: self._first_ids(name)[kept] for name in own})

    def parts(self, numbers: np.ndarray, epoch: int) -> Parts:
        return self._whole(self._kept["documents"][numbers])

    def read(self, numbers: np.ndarray, epoch: int) -> Block:
        columns = {name: self.documents.columns[name] for name in (*self.features, *self.format.passthrough)}
        block = self.documents.read(self._kept["documents"][numbers], columns)
        return fitting.fit(block, self.features, self.lengths, "truncate", self.task_name).block


@dataclasses.dataclass(frozen=True)
class Pieces(Examples):
    """A long document is split into several examples."""

    size: int

    @lazy
    def _firsts(self) -> np.ndarray:
        """The number of each document's first piece."""

        def count() -> scratch.Arrays:
            return {"firsts": ragged.offsets((self.documents.lengths("targets") + (self.size - 1)) // self.size)}

        return scratch.kept(["pieces", self.documents.digest, self.size], count, self.is_large)["firsts"]

    def _piece_lengths(self) -> np.ndarray:
        own, firsts = self.documents.lengths("targets"), self._firsts
        lengths = np.full(firsts[-1], self.size, np.int32)
        lengths[firsts[1:][own > 0] - 1] = (own[own > 0] - 1) % self.size + 1
        return lengths

    def sizes(self, draw: int) -> np.ndarray:
        lengths, first_ids = self._piece_lengths(), {}
        if self.format.bos_id:
            is_filled = self.documents.lengths("targets") > 0
            first_ids["targets"] = np.full(len(lengths), -1, np.int32)
            first_ids["targets"][self._firsts[:-1][is_filled]] = self._first_ids("targets")[is_filled]
        return self.format.sizes({"targets": lengths}, first_ids)

    def parts(self, numbers: np.ndarray, epoch: int) -> Parts:
        documents = self._firsts.searchsorted(numbers, "right") - 1
        starts = (numbers - self._firsts[documents]) * self.size
        lengths = np.minimum(self.documents.lengths("targets")[documents] - starts, self.size)
        return Parts(np.arange(len(numbers) + 1), documents, starts, lengths)

    def read(self, numbers: np.ndarray, epoch: int) -> Block:
        _, documents, starts, lengths = self.parts(numbers, epoch)
        if LOSS_MASK not in self.documents.columns:
            block = {"targets": [self.documents.read_targets(documents, starts, lengths), lengths]}
        else:
            whole = self.documents.read(
                documents, {name: self.documents.columns[name] for name in ("targets", LOSS_MASK)}
            )
            block = {
                n: [ragged.slices(x, ragged.offsets(own)[:-1] + starts, lengths), lengths]
                for n, (x, own) in whole.items()
            }
        return self._with_passthrough(block, documents)


@dataclasses.dataclass(frozen=True)
class Prefixes(Pieces):
    """Each piece is cut at a random place into inputs and targets."""

    plan: PrefixPlan

    @property
    def draws(self) -> int:
        return DRAWS if self.format.packing and not self.format.is_joined else 1

    def facts(self, draw: int) -> Any:
        return [self.digest, int(self.key), draw] if self.draws > 1 else self.digest

    def _keys(self, numbers: np.ndarray, epoch: int) -> np.ndarray:
        return hashing.mixed(self._key_of("pivots", epoch % DRAWS if self.draws > 1 else epoch), numbers)

    def sizes(self, draw: int) -> np.ndarray:
        lengths = self._piece_lengths()
        return self.format.sizes(
            blocks.split_lengths(self.plan, lengths, self._keys(np.arange(len(lengths)), draw)), {}
        )

    def read(self, numbers: np.ndarray, epoch: int) -> Block:
        block = super().read(numbers, epoch)
        return block | blocks.split(self.plan, *block["targets"], self._keys(numbers, epoch))  # type: ignore[call-arg]


@dataclasses.dataclass(frozen=True)
class Windows(Examples):
    """Documents are joined and cut into windows, which get new noise in each epoch."""

    plan: SpanPlan

    @lazy
    def _layout(self) -> Layout:
        def sizes() -> np.ndarray:
            return self.documents.lengths("targets").astype(np.int32)[:, None]

        return Layout(
            self.documents.digest, sizes, Settings("concat", (self.plan.window,), self.mixes, 0), self.is_large
        )

    def sizes(self, draw: int) -> np.ndarray:
        lengths = blocks.cut(np.array([self._layout.tokens]), self.plan.window)[2]
        return self.format.sizes(blocks.corrupted_lengths(self.plan, lengths), {})

    def parts(self, numbers: np.ndarray, epoch: int) -> Parts:
        documents, (bounds, starts, ends) = self._layout.slots(numbers, self._key_of("windows", epoch))
        return Parts(bounds, documents, starts, ends - starts)  # type: ignore[arg-type, operator]

    def read(self, numbers: np.ndarray, epoch: int) -> Block:
        bounds, documents, starts, lengths = self.parts(numbers, epoch)
        ids, keys = (
            self.documents.read_targets(documents, starts, lengths),
            hashing.mixed(self._key_of("noise", epoch), numbers),
        )
        block = blocks.corrupt(self.plan, ids, np.diff(ragged.offsets(lengths)[bounds]), keys)
        return self._with_passthrough(block, documents[bounds[:-1]])
