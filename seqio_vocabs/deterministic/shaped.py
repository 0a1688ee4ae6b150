"""The examples of an objective that has its own `shape`."""

import dataclasses
import warnings
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import numpy as np
import tqdm

from seqio_vocabs.cache.store import examples, parsing, scratch
from seqio_vocabs.core import ragged, tfrecord
from seqio_vocabs.core.errors import DataError
from seqio_vocabs.core.once import fill, lazy
from seqio_vocabs.core.ragged import Block
from seqio_vocabs.deterministic.examples import DRAWS, OnePerUnit
from seqio_vocabs.objectives import encoding, fitting
from seqio_vocabs.objectives.base import Objective
from seqio_vocabs.objectives.packing.features import Segments

if TYPE_CHECKING:
    from seqio_vocabs.tokenizer.tokenizer import Tokenizer

_TRIES = 8
_SAMPLED_DOCUMENTS = 256
_DOCUMENTS_AT_ONCE = 256
# If one document makes this many examples, they are kept on disk, since reading one would otherwise make them all.
_MANY_EXAMPLES = 8


class _Outcome(NamedTuple):
    """What `shape` made of one document."""

    block: Block
    sizes: np.ndarray
    losses: fitting.Losses
    is_random: bool


@dataclasses.dataclass(frozen=True, eq=False)
class Shaped(OnePerUnit):
    """Examples whose sizes are known only by running the user's `shape`, so it is run over all the data once."""

    objective: Objective
    tokenizer: "Tokenizer"

    def _shape(self, block: Block, document: int, epoch: int, attempt: int = 0) -> _Outcome:
        rng = next(encoding.generators([int(self.key), epoch, attempt, document], 0))
        before = _state_of(rng)
        shaped = encoding.shape_block(self.objective, self.tokenizer, block, self.lengths, iter([rng]))
        shaped, _, counts = fitting.fit(
            shaped, self.features, self.lengths, self.too_long, self.task_name, self.drops_ties
        )
        flat = {name: shaped[name] for name in self.format.lengths}
        firsts = {name: np.append(ids, -1)[ragged.offsets(id_counts)[:-1]] for name, (ids, id_counts) in flat.items()}
        sizes = self.format.sizes({name: id_counts for name, (_, id_counts) in flat.items()}, firsts)
        return _Outcome(shaped, sizes, counts, _state_of(rng) != before)

    def _each(self, documents: np.ndarray) -> Iterator[tuple[int, Block]]:
        for first in range(0, len(documents), _DOCUMENTS_AT_ONCE):
            block = self.documents.read(numbers := documents[first : first + _DOCUMENTS_AT_ONCE])
            for document, row in zip(numbers.tolist(), ragged.rows_of(block), strict=True):
                yield document, ragged.block_of([row], self.data.columns)

    def _is_alike(self, sizes: np.ndarray, others: np.ndarray) -> bool:
        return np.array_equal(sizes, others) if self.format.packing else len(sizes) == len(others)

    @lazy
    def draws(self) -> int:
        return fill(self.data.computed, ("variants", self.digest, self.key), self._count_draws)

    def _count_draws(self) -> int:
        sample = np.unique(np.linspace(0, self.data.count - 1, _SAMPLED_DOCUMENTS).astype(np.int64))
        pairs = ((self._shape(block, at, epoch).sizes for epoch in range(2)) for at, block in self._each(sample))
        return 1 if all(self._is_alike(*pair) for pair in pairs) else DRAWS

    def sizes_key(self, draw: int) -> Any:
        return [self.digest, self.selection, int(self.key), draw]

    def sample(self) -> tuple[Self, float]:
        return self, 1

    def _measured(self, draw: int) -> scratch.Arrays:
        key = "measured", self.digest, int(self.key), draw
        return fill(self.data.computed, key, lambda: self.shelf.keep(key, lambda: self._measure(draw)))

    def _measure(self, draw: int) -> Iterator[scratch.Arrays]:
        """Each example's "sizes", "targets" and place among the kept "records", and each document's first example."""
        everything = self._each(np.arange(self.data.count))
        bar = tqdm.tqdm(everything, f"Measuring {self.task_name}", self.data.count, leave=False, delay=2, unit="doc")
        sizes, targets, stored, is_random, counts = [], [], [], [], np.zeros(3, np.int64)
        for document, block in bar:
            made = self._shape(block, document, draw)
            stored.append(np.zeros(len(made.sizes), np.int64))
            if len(made.sizes) >= _MANY_EXAMPLES:
                records = examples.serialize(made.block)
                stored[-1] += np.array(list(map(len, records))) + tfrecord.FRAME_BYTES
                yield {"records": np.frombuffer(tfrecord.frame(records), np.uint8)}
            sizes.append(made.sizes)
            targets.append(made.block[self.format.decoders[0]][1])
            is_random.append(made.is_random)
            counts += made.losses
        yield {
            "sizes": np.concatenate(sizes),
            "targets": np.concatenate(targets).astype(np.uint32),
            "offsets": ragged.offsets(np.concatenate(stored)),
            "firsts": ragged.offsets(np.array(list(map(len, sizes)))),
            "is_random": np.array(is_random),
            "counts": counts,
        }

    def losses(self) -> fitting.Losses:
        return fitting.Losses(*self._measured(0)["counts"].tolist())

    def _unit_lengths(self, draw: int) -> np.ndarray:
        return np.maximum(self._measured(draw)["targets"], 1)

    def _units_of(self, documents: np.ndarray, draw: int) -> np.ndarray:
        firsts = self._measured(draw)["firsts"]
        return ragged.ranges(firsts[documents], firsts[documents + 1] - firsts[documents])

    def _documents_of(self, units: np.ndarray, draw: int) -> np.ndarray:
        return self._measured(draw)["firsts"].searchsorted(units, "right") - 1

    def _unit_sizes(self, units: np.ndarray, draw: int) -> np.ndarray:
        return self._measured(draw)["sizes"][units]

    def _target_counts(self, units: np.ndarray, draw: int) -> np.ndarray:
        return self._measured(draw)["targets"][units]

    def begins_text(self, numbers: np.ndarray, epoch: int) -> np.ndarray:
        units, draw = self.parts(numbers, epoch).units, epoch % self.draws
        return self._measured(draw)["firsts"][self._documents_of(units, draw)] == units

    def read(self, numbers: np.ndarray, segments: Segments, epoch: int) -> tuple[Block, Segments]:
        parts, measured = self.parts(numbers, epoch), self._measured(draw := epoch % self.draws)
        documents, firsts = self._documents_of(parts.units, draw), measured["firsts"]
        found = self._read_stored(parts.units[(epoch == draw) | ~measured["is_random"][documents]], draw)
        is_wanted = ~np.isin(parts.units, list(found))
        for document, block in self._each(np.unique(documents[is_wanted])):
            made = self._shaped_to_fit(
                block, document, epoch, measured["sizes"][firsts[document] : firsts[document + 1]]
            )
            for unit in parts.units[is_wanted & (documents == document)].tolist():
                found[unit] = ragged.take_rows(made, np.array([unit - firsts[document]]))
        block = ragged.concatenate([found[unit] for unit in parts.units.tolist()])
        return block, self._in_whole_units(parts, segments, epoch)

    def _read_stored(self, units: np.ndarray, draw: int) -> dict[int, Block]:
        """Those of the examples whose records were kept."""
        offsets = self._measured(draw)["offsets"]
        units = units[offsets[units] < offsets[units + 1]]
        if not len(units):
            return {}
        columns = encoding.shaped_columns(self.objective, self.tokenizer, self.data.columns)
        block = parsing.parse(self._measured(draw)["records"], offsets[units], offsets[units + 1], columns)
        return {unit: ragged.take_rows(block, np.array([place])) for place, unit in enumerate(units.tolist())}

    def _shaped_to_fit(self, block: Block, document: int, epoch: int, sizes: np.ndarray) -> Block:
        """Shapes the document again so that it fits its slots or, failing that, as when the slots were made."""
        for attempt in range(_TRIES if epoch >= self.draws else 0):
            made = self._shape(block, document, epoch, attempt)
            if self._is_alike(made.sizes, sizes):
                return made.block
        made, name = self._shape(block, document, epoch % self.draws), type(self.objective).__name__
        if not np.array_equal(made.sizes, sizes):
            raise DataError(
                f"{name}.shape gave other examples for the same `rng`.", "Take all its randomness from that argument."
            )
        if epoch >= self.draws:
            warnings.warn(
                f"{name}.shape gives its examples random sizes, so some examples repeat every {self.draws} epochs.",
                stacklevel=1,
            )
        return made.block


def _state_of(rng: np.random.Generator) -> Any:
    return rng.bit_generator.state, getattr(rng.bit_generator.seed_seq, "n_children_spawned", 0)
