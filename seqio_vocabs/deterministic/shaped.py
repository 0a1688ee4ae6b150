"""The examples of an objective that has its own `shape`, and which kind of examples an objective has."""

import dataclasses
import warnings
from typing import Any

import numpy as np
import tqdm

from seqio_vocabs.core import ragged
from seqio_vocabs.core.errors import DataError
from seqio_vocabs.core.once import lazy, once
from seqio_vocabs.core.ragged import Block
from seqio_vocabs.deterministic.examples import DRAWS, Examples, Parts, Pieces, Prefixes, Whole, Windows
from seqio_vocabs.objectives import blocks, encoding, fitting
from seqio_vocabs.objectives.base import Objective, inherits
from seqio_vocabs.objectives.denoising import PrefixPlan, SpanCorruption, SpanPlan
from seqio_vocabs.store import scratch
from seqio_vocabs.tokenizer.tokenizer import Tokenizer

_TRIES = 8
_SAMPLED_DOCUMENTS = 256
_DOCUMENTS_AT_ONCE = 256


@dataclasses.dataclass(frozen=True)
class Shaped(Examples):
    """Those of a user's `shape`. Nothing tells their sizes but running it, so it is run over all the data once."""

    objective: Objective
    tokenizer: Tokenizer

    def _shape(self, block: Block, document: int, epoch: int, attempt: int = 0) -> tuple[Block, np.ndarray, Any]:
        """One document's examples, what a layout needs to know of them, and the counts of what was cut."""
        rngs = encoding.generators([int(self.key), epoch, attempt, document], 0)
        shaped = encoding.shape_block(self.objective, self.tokenizer, block, self.lengths, rngs)
        shaped, _, counts = fitting.fit(shaped, self.features, self.lengths, self.too_long, self.task_name)
        flat = {name: shaped[name] for name in self.format.lengths}
        firsts = {name: np.append(ids, -1)[ragged.offsets(own)[:-1]] for name, (ids, own) in flat.items()}
        return shaped, self.format.sizes({name: own for name, (_, own) in flat.items()}, firsts), counts

    def _each(self, documents: np.ndarray) -> Any:
        for first in range(0, len(documents), _DOCUMENTS_AT_ONCE):
            block = self.documents.read(own := documents[first : first + _DOCUMENTS_AT_ONCE])
            for document, row in zip(own.tolist(), ragged.rows_of(block), strict=True):
                yield document, ragged.block_of([row], self.documents.columns)

    def _is_alike(self, sizes: np.ndarray, others: np.ndarray) -> bool:
        return np.array_equal(sizes, others) if self.format.packing else len(sizes) == len(others)

    @lazy
    def draws(self) -> int:
        sample = np.unique(np.linspace(0, self.documents.count - 1, _SAMPLED_DOCUMENTS).astype(np.int64))
        pairs = (
            (self._shape(block, document, epoch)[1] for epoch in range(2)) for document, block in self._each(sample)
        )
        return 1 if all(self._is_alike(*pair) for pair in pairs) else DRAWS

    def facts(self, draw: int) -> Any:
        return [self.digest, int(self.key), draw]

    @lazy
    def _measured(self) -> Any:
        def measure(draw: int) -> scratch.Arrays:
            everything = self._each(np.arange(self.documents.count))
            bar = tqdm.tqdm(
                everything, f"Measuring {self.task_name}", self.documents.count, leave=False, delay=2, unit="doc"
            )
            sizes, counts = [], np.zeros(3, np.int64)
            for document, block in bar:
                _, own, lost = self._shape(block, document, draw)
                sizes.append(own)
                counts += lost
            firsts = ragged.offsets(np.array(list(map(len, sizes))))
            return {"sizes": np.concatenate(sizes), "firsts": firsts, "counts": counts}

        return once(lambda draw: scratch.kept(["measured", self.facts(draw)], lambda: measure(draw), self.is_large))

    def counts(self) -> list[int]:
        return self._measured(0)["counts"].tolist()

    def sizes(self, draw: int) -> np.ndarray:
        return self._measured(draw)["sizes"]

    def parts(self, numbers: np.ndarray, epoch: int) -> Parts:
        return self._whole(self._measured(epoch % self.draws)["firsts"].searchsorted(numbers, "right") - 1)

    def read(self, numbers: np.ndarray, epoch: int) -> Block:
        measured, documents = self._measured(epoch % self.draws), self.parts(numbers, epoch).documents
        firsts, shaped = measured["firsts"], {}
        for document, block in self._each(np.unique(documents)):
            shaped[document] = self._drawn(
                block, document, epoch, measured["sizes"][firsts[document] : firsts[document + 1]]
            )
        places = zip(documents.tolist(), (numbers - firsts[documents])[:, None], strict=True)
        return ragged.concatenate([ragged.take_rows(shaped[document], place) for document, place in places])

    def _drawn(self, block: Block, document: int, epoch: int, sizes: np.ndarray) -> Block:
        """A new draw that fits the document's slots or, failing that, the draw that they were made for."""
        for attempt in range(_TRIES if epoch >= self.draws else 0):
            shaped, own, _ = self._shape(block, document, epoch, attempt)
            if self._is_alike(own, sizes):
                return shaped
        shaped, own, _ = self._shape(block, document, epoch % self.draws)
        name = type(self.objective).__name__
        if not np.array_equal(own, sizes):
            raise DataError(
                f"{name}.shape gave other examples for the same `rng`.", "Take all its randomness from that."
            )
        if epoch >= self.draws:
            warnings.warn(
                f"{name}.shape draws its examples' sizes, so some repeat every {self.draws} epochs.", stacklevel=1
            )
        return shaped


def examples_for(objective: Objective, tokenizer: Tokenizer, *common: Any) -> Examples:
    """`common` are the fields of `Examples`."""
    if not blocks.has_plan(objective):
        if not any(inherits(objective, kind, "shape_batch") for kind in (Objective, SpanCorruption)):
            raise DataError(
                f"{type(objective).__name__}.shape_batch may join documents, so no row could be made by itself.",
                "Override shape instead, and join them with packing='concat'.",
            )
        return Shaped(*common, objective, tokenizer)  # type: ignore[call-arg]
    plan = blocks.plan_of(objective, tokenizer, common[3])
    if isinstance(plan, SpanPlan):
        return Windows(*common, plan)  # type: ignore[call-arg]
    if isinstance(plan, PrefixPlan):
        return Prefixes(*common, plan.piece, plan)  # type: ignore[call-arg]
    return Whole(*common) if plan is None else Pieces(*common, plan)  # type: ignore[call-arg]
