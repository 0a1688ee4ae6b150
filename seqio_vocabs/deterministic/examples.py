"""A Task's examples by their numbers: their sizes beforehand, from the index, and their tokens in any epoch."""

import abc
import dataclasses
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, Self

import numpy as np

from seqio_vocabs.cache.store import index, mapping, masks, scratch
from seqio_vocabs.cache.store.documents import CachedDocuments
from seqio_vocabs.core import hashing, ragged
from seqio_vocabs.core.errors import DataError
from seqio_vocabs.core.identity.comparing import digest
from seqio_vocabs.core.once import lazy, once_per_owner
from seqio_vocabs.core.ragged import Block
from seqio_vocabs.deterministic.data import CachedData
from seqio_vocabs.deterministic.layout import Layout, LayoutSettings
from seqio_vocabs.deterministic.spans import Parts, Spans
from seqio_vocabs.objectives import blocks, fitting
from seqio_vocabs.objectives.base import LOSS_MASK, Features, with_end
from seqio_vocabs.objectives.denoising import PrefixPlan, SpanPlan
from seqio_vocabs.objectives.packing.features import Segments
from seqio_vocabs.objectives.packing.format import RowFormat

# Where examples have random sizes, a layout fits only one outcome of that chance, which is called a draw. The epochs
# cycle through this many draws.
DRAWS = 8
NO_DOCUMENTS = np.zeros(0, np.int64)
_PAIRS_AT_ONCE = 1024
# A seed's rows depend on this number.
_SAMPLED_SPANS = 1 << 20


@dataclasses.dataclass(frozen=True, eq=False)
class Examples(abc.ABC):
    """The examples of one Task at one set of lengths.

    Attributes:
        digest: Of all that decides the examples of a whole epoch, beside the key.
        key: The Task's seed.
        mixes: Whether examples from all over the data share a row, or neighbours do.
        excluded: The numbers of documents to leave out, sorted.
        drops_ties: Whether a preference pair is dropped if truncation makes its two sides equal.
        part: For examples that are made of only a part of an epoch, a digest of which part, and its spans.
    """

    task_name: str
    data: CachedData
    features: Features
    lengths: Mapping[str, Any]
    format: RowFormat
    too_long: str
    digest: str
    key: np.uint64
    mixes: bool
    _: dataclasses.KW_ONLY
    excluded: np.ndarray = dataclasses.field(default_factory=lambda: NO_DOCUMENTS)
    drops_ties: bool = False
    part: tuple[str, Spans] | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}

    @property
    def documents(self) -> CachedDocuments:
        return self.data.documents

    @property
    def shelf(self) -> scratch.Shelf:
        return self.data.shelf(self.task_name)

    @property
    def draws(self) -> int:
        """The number of epochs after which the examples' sizes repeat."""
        return 1

    def of_epoch(self, epoch: int) -> "Examples":
        """The examples that this epoch is read from. They are others only where each draw has its own cache."""
        return self

    @lazy
    def selection(self) -> str | None:
        """A digest of which tokens these examples are made of, or None for all."""
        if self.part:
            return self.part[0]
        excluded = digest(self.excluded.tobytes()) if len(self.excluded) else None
        return digest([self.data.selection, excluded]) if self.data.selection else excluded

    def sizes_key(self, draw: int) -> Any:
        """Returns all that decides `sizes(draw)`."""
        return [self.digest, self.selection, *([int(self.key), draw] if self.draws > 1 else ())]

    @abc.abstractmethod
    def sizes(self, draw: int) -> Iterator[np.ndarray]:
        """In pieces of [examples, features], how much of a row each example takes."""

    @abc.abstractmethod
    def parts(self, numbers: np.ndarray, epoch: int) -> Parts:
        """The tokens that these examples are made of."""

    @abc.abstractmethod
    def holding(self, document: int, epoch: int) -> np.ndarray:
        """The numbers of the examples that hold any of a document."""

    @abc.abstractmethod
    def read(self, numbers: np.ndarray, segments: Segments, epoch: int) -> tuple[Block, Segments]:
        """These examples, and where they lie in their rows."""

    def losses(self) -> fitting.Losses:
        """Those of the first epoch."""
        return fitting.Losses()

    def begins_text(self, numbers: np.ndarray, epoch: int) -> np.ndarray:
        """Whether each example's targets begin where a text does, and not in the middle of one."""
        return np.zeros(len(numbers), bool)

    def _first_targets(self, parts: Parts, epoch: int) -> np.ndarray:
        """Under "concat", where in its unit each example's first target lies. A token before that is only an input."""
        raise NotImplementedError

    def given(self, numbers: np.ndarray, segments: Segments, epoch: int) -> Parts:
        """Like `parts`, but only the tokens that are in these rows, since "concat" cuts examples."""
        parts = self.parts(numbers, epoch)
        if segments.starts is None or segments.ends is None:
            return parts
        firsts = self._first_targets(parts, epoch)
        starts = np.where(segments.starts > 0, firsts + segments.starts, parts.starts)
        return Parts.one_each(parts.units, starts, firsts + segments.ends - starts)

    def origins(self, numbers: np.ndarray, segments: Segments, epoch: int) -> Parts:
        """Like `given`, in terms of documents."""
        return self.given(numbers, segments, epoch)

    def _unit_lengths(self, draw: int) -> np.ndarray:
        return self.documents.lengths("targets")

    def _units_of(self, documents: np.ndarray, draw: int) -> np.ndarray:
        return documents

    @once_per_owner
    def _spans(self, draw: int) -> Spans:
        """The tokens that an epoch of these examples consists of."""
        if self.part:
            return self.part[1]
        whole = Spans({"lengths": self._unit_lengths(draw)}, are_whole=True)
        if not self.selection:
            return whole

        def select() -> Iterator[scratch.Arrays]:
            """A View's documents, or all, without those that a Stage excludes."""
            chosen = self.data.chosen
            for piece in mapping.pieces(self.data.chosen_count):
                documents = np.arange(piece.start, piece.stop) if chosen is None else chosen[piece]
                spans = whole.at(self._units_of(np.setdiff1d(documents, self.excluded, assume_unique=True), draw))
                yield spans.as_spans(spans.lengths > 0)

        return Spans(self.shelf.keep(["spans", self.sizes_key(draw)], select))

    def remainder_of(self, old: "Examples", epoch: int, key: Any, given: Callable[[], Iterable[Parts]]) -> Self:
        """Returns such examples of what `old` hasn't given of an epoch. `key` is all that decides `given()`."""
        draw = epoch % old.draws
        name = digest([old.sizes_key(draw), key, self.selection])

        def subtract() -> Iterator[scratch.Arrays]:
            yield old._spans(draw).without(given(), old._units_of(self.excluded, draw), old._unit_lengths(draw))

        spans = self.shelf.keep(["remainder", name], subtract, after=old.part[1].arrays if old.part else None)
        return dataclasses.replace(self, part=(name, Spans(spans)))

    def sample(self) -> tuple[Self, float]:
        """Examples like these, of few enough documents to lay them out quickly, and how many times more there are."""
        spans = self._spans(0)
        if (count := len(spans)) <= _SAMPLED_SPANS:
            return self, 1

        def choose() -> Iterator[scratch.Arrays]:
            numbers = hashing.shuffled_all(hashing.key_of("sample"), np.arange(_SAMPLED_SPANS), count)
            yield spans.at(np.sort(numbers)).as_spans()

        part = digest(["sample", self.selection]), Spans(self.shelf.keep(["sample", self.sizes_key(0)], choose))
        return dataclasses.replace(self, part=part), count / _SAMPLED_SPANS

    def _key_of(self, purpose: str, epoch: int) -> np.uint64:
        return hashing.key_of(int(self.key), purpose, epoch)

    def _first_ids(self, name: str) -> np.ndarray:
        return self.documents.arrays[index.first_column(name)]

    def _with_passthrough(self, block: Block, documents: np.ndarray) -> Block:
        columns = {name: self.data.columns[name] for name in self.format.passthrough if name not in block}
        return block | self.documents.read(documents, columns) if columns else block

    def _read_parts(self, documents: np.ndarray, starts: np.ndarray, lengths: np.ndarray) -> Block:
        """Some of each document's targets, with their loss weights. Of a long one, little more than that is read."""
        block = {"targets": [self.documents.read_targets(documents, starts, lengths), lengths]}
        if LOSS_MASK in self.data.columns:
            block[LOSS_MASK] = [masks.read(self.documents, documents, starts, lengths), lengths]
        return self._with_passthrough(block, documents)


class OnePerUnit(Examples):
    """Each unit is one example. Only "concat" cuts one, and so leaves a part of it for the remainder of an epoch."""

    @abc.abstractmethod
    def _unit_sizes(self, units: np.ndarray, draw: int) -> np.ndarray:
        """[units, features]: how much of a row each whole unit takes."""

    @abc.abstractmethod
    def _target_counts(self, units: np.ndarray, draw: int) -> np.ndarray:
        """Under "concat", the length of each unit's "targets" once they are fitted."""

    def _chosen(self, draw: int) -> Spans:
        """The span of each example."""
        return self._spans(draw)

    def _skipped(self, units: np.ndarray, draw: int) -> np.ndarray:
        """1 for each unit whose first token is only an input, and else 0."""
        return self._target_counts(units, draw).astype(np.int32) - self._unit_sizes(units, draw)[:, 0]

    def sizes(self, draw: int) -> Iterator[np.ndarray]:
        for _, units, starts, lengths in self._chosen(draw).pieces():
            if self.format.packing != "concat" or not self.part:
                yield self._unit_sizes(units, draw)
            else:
                ends = np.minimum(starts + lengths, self._target_counts(units, draw))
                yield np.maximum(ends - np.maximum(starts, self._skipped(units, draw)), 0)[:, None]

    def parts(self, numbers: np.ndarray, epoch: int) -> Parts:
        return self._chosen(epoch % self.draws).at(numbers)

    def holding(self, document: int, epoch: int) -> np.ndarray:
        return self._chosen(draw := epoch % self.draws).find(self._units_of(np.array([document]), draw))

    def begins_text(self, numbers: np.ndarray, epoch: int) -> np.ndarray:
        return np.ones(len(numbers), bool)

    def _first_targets(self, parts: Parts, epoch: int) -> np.ndarray:
        return np.maximum(parts.starts, self._skipped(parts.units, epoch % self.draws))

    def _in_whole_units(self, parts: Parts, segments: Segments, epoch: int) -> Segments:
        """The segments as they lie in whole units, where these examples may be only parts of them."""
        if segments.starts is None or segments.ends is None or not self.part:
            return segments
        before = np.maximum(parts.starts - self._skipped(parts.units, epoch % self.draws), 0)
        return Segments(segments.bounds, segments.starts + before, segments.ends + before)

    def _documents_of(self, units: np.ndarray, draw: int) -> np.ndarray:
        return units

    def origins(self, numbers: np.ndarray, segments: Segments, epoch: int) -> Parts:
        given = self.given(numbers, segments, epoch)
        documents = self._documents_of(given.units, epoch % self.draws)
        if segments.starts is not None:
            return given._replace(units=documents)
        return Parts.one_each(documents, np.zeros_like(documents), self._tokens_given(documents))

    def _tokens_given(self, documents: np.ndarray) -> np.ndarray:
        return self.data.tokens_in(documents)


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class Whole(OnePerUnit):
    """Each document is an example, cut to its lengths, unless it is dropped.

    Attributes:
        appended: By feature, an EOS that the cache lacks.
        later_draws: The examples of the epochs after the first, where each draw has its own cache.
    """

    appended: Mapping[str, int] = dataclasses.field(default_factory=dict)
    later_draws: tuple["Whole", ...] = ()

    @property
    def draws(self) -> int:
        return 1 + len(self.later_draws)

    def of_epoch(self, epoch: int) -> Examples:
        return (self, *self.later_draws)[epoch % self.draws]

    def _lengths(self, name: str, units: np.ndarray) -> np.ndarray:
        """A feature's length in each of these documents, before it is cut."""
        lengths = self.documents.lengths(name)[units]
        return lengths + 1 if name in self.appended else lengths

    def _tokens_given(self, documents: np.ndarray) -> np.ndarray:
        limits = self.format.example_lengths(self.format.lengths).items()
        return sum((np.minimum(self._lengths(name, documents), n) for name, n in limits), np.zeros_like(documents))

    def _unit_lengths(self, draw: int) -> np.ndarray:
        # Without "concat" a document is given whole or not at all, and so counts as one token.
        if self.format.packing != "concat":
            return np.broadcast_to(np.uint32(1), self.data.count)
        return (
            self.documents.lengths("targets") + 1 if "targets" in self.appended else self.documents.lengths("targets")
        )

    @lazy
    def _fitted(self) -> scratch.Arrays:
        return self.shelf.keep(["fitted", self.sizes_key(0)], self._find_fitted)

    def _find_fitted(self) -> Iterator[scratch.Arrays]:
        """The spans of the documents that aren't dropped, and the counts of what is lost."""
        counts = np.zeros(len(fitting.Losses()), np.int64)
        for spans in self._spans(0).pieces():
            lost, is_kept = self._find_losses(spans.units)
            counts += fitting.losses_of(lost, is_kept)
            yield spans.as_spans(is_kept)
        yield {"counts": counts}

    def _find_losses(self, documents: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """For each document, how many of its tokens are cut off, and whether it is kept."""
        limits = {name: limit[0] for name, limit in fitting.limits_of(self.features, self.lengths).items() if limit}
        lost = np.zeros(len(documents), np.int64)
        for name, limit in limits.items():
            if not self.features[name].follows and self.features[name].rank == 1:
                lost += np.maximum(self._lengths(name, documents), limit) - limit
            elif self.features[name].rank == 1:
                self._check_aligned(name, documents, limit)
        if self.too_long == "error" and lost.any():
            raise fitting.too_long_error(self.task_name, self.lengths)
        is_kept = lost == 0 if self.too_long == "drop" else np.ones(len(lost), bool)
        for name in fitting.masks_in(self.features):
            is_kept &= (lost == 0) | (self._first_ids(name)[documents] < limits.get(name, np.inf))
        # The index doesn't say where the two sides of a pair differ, so the truncated pairs are read.
        truncated = np.flatnonzero(is_kept & (lost > 0) & self.drops_ties)
        for first in range(0, len(truncated), _PAIRS_AT_ONCE):
            some = truncated[first : first + _PAIRS_AT_ONCE]
            is_kept[some] = self._fit(documents[some]).is_kept
        return lost, is_kept

    def _check_aligned(self, name: str, units: np.ndarray, limit: int) -> None:
        """Nothing has checked that in the cache of a hand-written Task."""
        leader = str(self.features[name].follows)
        if not np.array_equal(*(np.minimum(self._lengths(feature, units), limit) for feature in (name, leader))):
            raise DataError(
                f"Task {self.task_name} has an example whose {name} isn't as long as its {leader}.",
                "Give it a value for each token, EOS included.",
            )

    def _chosen(self, draw: int) -> Spans:
        return Spans(self._fitted)

    def losses(self) -> fitting.Losses:
        return fitting.Losses(*self._fitted["counts"].tolist())

    def _target_counts(self, units: np.ndarray, draw: int) -> np.ndarray:
        return np.minimum(self._lengths("targets", units), self.format.lengths["targets"])

    def _unit_sizes(self, units: np.ndarray, draw: int) -> np.ndarray:
        limits = self.format.example_lengths(self.format.lengths)
        lengths = {name: np.minimum(self._lengths(name, units), limit) for name, limit in limits.items()}
        # The first id counts only in an example of several tokens, where it isn't an appended EOS.
        return self.format.sizes(lengths, {name: self._first_ids(name)[units] for name in limits})

    def _fit(self, documents: np.ndarray) -> fitting.Fitted:
        columns = {name: self.data.columns[name] for name in (*self.features, *self.format.passthrough)}
        block = self.documents.read(documents, columns)
        block |= {name: with_end((block[name][0], block[name][1]), id) for name, id in self.appended.items()}
        return fitting.fit(block, self.features, self.lengths, "truncate", self.task_name, self.drops_ties)

    def read(self, numbers: np.ndarray, segments: Segments, epoch: int) -> tuple[Block, Segments]:
        parts = self.parts(numbers, epoch)
        return self._fit(parts.units).block, self._in_whole_units(parts, segments, epoch)


class Joined(OnePerUnit):
    """For "concat": each document is an example however long it is, so that only the ends of rows cut it."""

    def _target_counts(self, units: np.ndarray, draw: int) -> np.ndarray:
        return self.documents.lengths("targets")[units]

    def _unit_sizes(self, units: np.ndarray, draw: int) -> np.ndarray:
        first_ids = {"targets": self._first_ids("targets")[units]}
        return self.format.sizes({"targets": self._target_counts(units, draw)}, first_ids)

    def read(self, numbers: np.ndarray, segments: Segments, epoch: int) -> tuple[Block, Segments]:
        _, documents, starts, lengths = self.given(numbers, segments, epoch)
        # A part that goes on from another row has the token before it as its first input.
        goes_on = starts > 0
        block = self._read_parts(documents, starts - goes_on, lengths + goes_on)
        return block, Segments(segments.bounds, goes_on=goes_on)


@dataclasses.dataclass(frozen=True, eq=False)
class SplitExamples(Examples):
    """A long document is split into several examples, each of at most `size` tokens."""

    size: int

    @lazy
    def _firsts(self) -> scratch.Arrays:
        """The number of each span's first piece."""

        def count() -> Iterator[scratch.Arrays]:
            firsts = np.zeros(1, np.int64)
            yield {"firsts": firsts}
            for spans in self._spans(0).pieces():
                yield {"firsts": (firsts := firsts[-1] + self._count_pieces(spans.lengths).cumsum())}

        return self.shelf.keep(["pieces", self.selection, self.size], count)

    def _count_pieces(self, lengths: np.ndarray) -> np.ndarray:
        return (lengths + (self.size - 1)) // self.size

    def _piece_lengths(self, spans: Parts) -> tuple[np.ndarray, np.ndarray]:
        """The lengths of these spans' pieces, and where among them each span's begin."""
        firsts, has_any = ragged.offsets(self._count_pieces(spans.lengths)), spans.lengths > 0
        lengths = np.full(firsts[-1], self.size, np.int32)
        lengths[firsts[1:][has_any] - 1] = (spans.lengths[has_any] - 1) % self.size + 1
        return lengths, firsts[:-1]

    def sizes(self, draw: int) -> Iterator[np.ndarray]:
        for spans in self._spans(0).pieces():
            (lengths, firsts), first_ids = self._piece_lengths(spans), {}
            if self.format.has_bos:
                # The index has only the first id of each document.
                is_known = (spans.lengths > 0) & (spans.starts == 0)
                first_ids["targets"] = np.full(len(lengths), -1, np.int32)
                first_ids["targets"][firsts[is_known]] = self._first_ids("targets")[spans.units[is_known]]
            yield self.format.sizes({"targets": lengths}, first_ids)

    def parts(self, numbers: np.ndarray, epoch: int) -> Parts:
        firsts = self._firsts["firsts"]
        spans = firsts.searchsorted(numbers, "right") - 1
        _, documents, starts, lengths = self._spans(0).at(spans)
        before = (numbers - firsts[spans]) * self.size
        return Parts.one_each(documents, starts + before, np.minimum(lengths - before, self.size))

    def holding(self, document: int, epoch: int) -> np.ndarray:
        firsts, spans = self._firsts["firsts"], self._spans(0).find(np.array([document]))
        return ragged.ranges(firsts[spans], firsts[spans + 1] - firsts[spans])

    def begins_text(self, numbers: np.ndarray, epoch: int) -> np.ndarray:
        return self.parts(numbers, epoch).starts == 0

    def _first_targets(self, parts: Parts, epoch: int) -> np.ndarray:
        first_ids = np.where(parts.starts == 0, self._first_ids("targets")[parts.units].astype(np.int64), -1)
        return parts.starts + self.format.skips_first(first_ids, parts.lengths)

    def read(self, numbers: np.ndarray, segments: Segments, epoch: int) -> tuple[Block, Segments]:
        parts = self.parts(numbers, epoch)
        return self._read_parts(parts.units, parts.starts, parts.lengths), segments


@dataclasses.dataclass(frozen=True, eq=False)
class Prefixes(SplitExamples):
    """Each piece is cut at a random place into inputs and targets."""

    plan: PrefixPlan

    @property
    def draws(self) -> int:
        return DRAWS if self.format.packing and not self.format.is_joined else 1

    def _keys(self, numbers: np.ndarray, epoch: int) -> np.ndarray:
        return hashing.mixed(self._key_of("pivots", epoch % DRAWS if self.draws > 1 else epoch), numbers)

    def sizes(self, draw: int) -> Iterator[np.ndarray]:
        done = 0
        for spans in self._spans(0).pieces():
            lengths, _ = self._piece_lengths(spans)
            keys, done = self._keys(done + np.arange(len(lengths)), draw), done + len(lengths)
            yield self.format.sizes(blocks.split_lengths(self.plan, lengths, keys), {})

    def begins_text(self, numbers: np.ndarray, epoch: int) -> np.ndarray:
        return np.zeros(len(numbers), bool)

    def read(self, numbers: np.ndarray, segments: Segments, epoch: int) -> tuple[Block, Segments]:
        block, _ = super().read(numbers, segments, epoch)
        ids, lengths = block["targets"]
        return block | blocks.split(self.plan, ids, lengths, self._keys(numbers, epoch)), segments


@dataclasses.dataclass(frozen=True, eq=False)
class Windows(Examples):
    """Documents are joined and cut into windows, which get new noise in each epoch."""

    plan: SpanPlan

    @lazy
    def _layout(self) -> Layout:
        def sizes() -> Iterator[np.ndarray]:
            return (spans.lengths[:, None] for spans in self._spans(0).pieces())

        return Layout(self.shelf, [self.selection], sizes, LayoutSettings("concat", (self.plan.window,), self.mixes))

    def sizes(self, draw: int) -> Iterator[np.ndarray]:
        tokens, window = self._layout.tokens, self.plan.window
        for piece in mapping.pieces(-(-tokens // window)):
            lengths = np.minimum(tokens - window * np.arange(piece.start, piece.stop), window)
            yield self.format.sizes(blocks.corrupted_lengths(self.plan, lengths), {})

    def parts(self, numbers: np.ndarray, epoch: int) -> Parts:
        spans, (bounds, starts, ends, _) = self._layout.slots(numbers, self._key_of("windows", epoch))
        assert starts is not None and ends is not None
        whole = self._spans(0).at(spans)
        return Parts(bounds, whole.units, whole.starts + starts, ends - starts)

    def holding(self, document: int, epoch: int) -> np.ndarray:
        return self._layout.rows_of(self._spans(0).find(np.array([document])), self._key_of("windows", epoch))

    def read(self, numbers: np.ndarray, segments: Segments, epoch: int) -> tuple[Block, Segments]:
        bounds, documents, starts, lengths = self.parts(numbers, epoch)
        ids = self.documents.read_targets(documents, starts, lengths)
        keys = hashing.mixed(self._key_of("noise", epoch), numbers)
        block = blocks.corrupt(self.plan, ids, np.diff(ragged.offsets(lengths)[bounds]), keys)
        return self._with_passthrough(block, documents[bounds[:-1]]), segments
