"""A Task's examples, made in NumPy a buffer at a time. It needs no graph, so a thousand Tasks start as one does."""

import dataclasses
import itertools
import sys
import threading
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import seqio

from seqio_vocabs.cache.recipes import finding
from seqio_vocabs.core import hashing, ragged, storage
from seqio_vocabs.core.once import lazy
from seqio_vocabs.core.ragged import Block
from seqio_vocabs.objectives import blocks, encoding, fitting
from seqio_vocabs.objectives.denoising import SpanCorruption
from seqio_vocabs.seqio_adapters.stream import id_zero
from seqio_vocabs.seqio_adapters.stream.cached import cache_pieces, cache_settings
from seqio_vocabs.seqio_adapters.stream.file_source import FileSource
from seqio_vocabs.seqio_adapters.stream.reading import Read, TaskRecipe
from seqio_vocabs.sources.ahead import PIECES_AHEAD, one_ahead
from seqio_vocabs.sources.source import Tally


class BufferId(NamedTuple):
    """A buffer: block `block` of each piece in a group of the epoch's order."""

    epoch: int = 0
    group: int = 0
    block: int = 0


def can_stream(recipe: TaskRecipe, use_cached: bool) -> bool:
    """Whether NumPy can read this Task. Other sources are datasets, which only tf.data reads."""
    return (use_cached and recipe.source.data_source.caching_permitted) or isinstance(recipe.source, FileSource)


class NumpyStream:
    def __init__(
        self,
        recipe: TaskRecipe,
        lengths: Mapping[str, Any] | None,
        read: Read,
        use_cached: bool,
        pieces_at_once: int,
        trims: bool = True,
        is_counted: bool = True,
    ) -> None:
        """Unless `is_counted`, what the objective leaves out doesn't show in the Task's counts."""
        self.recipe, self._lengths, self._trims = recipe, dict(lengths or {}), trims
        self._read = read = dataclasses.replace(read, rules=recipe.stream._replace(shares_fairly=True))
        recipe.describe_before_running()
        source: Any = recipe.source
        self._cache = finding.open_cache(recipe, read.split, seqio.get_global_cache_dirs()) if use_cached else None
        if self._cache:
            self._pieces: Any = cache_pieces(self._cache, read)
        else:
            self._files = source.list_parts(read.split)
            self._pieces = source.pieces(self._files, read, joins_small_parts=True)[0]
        self._at_once = pieces_at_once if read.shuffle else 1
        self._groups = -(-self._pieces.count // self._at_once)
        is_remote = storage.is_remote(self._cache.folder if self._cache else self._files[0].path)
        # One among many Tasks reads one piece at once, and mustn't hold many more.
        groups_ahead = PIECES_AHEAD // self._at_once if pieces_at_once > 1 else 1
        self._groups_ahead = groups_ahead if is_remote else 0
        # By the seed and the place, the readers that are there.
        self._open: dict[tuple[int, BufferId], list[Iterator[Block]]] = {}
        self._lock = threading.Lock()
        self._tally: Tally = source.tally if is_counted else Tally()
        self._is_counted = is_counted

    @lazy
    def settings(self) -> dict[str, Any]:
        if self._cache:
            return cache_settings(self._cache, getattr(self._pieces, "is_spread", False))
        source: Any = self.recipe.source
        return source.settings_of(self._files)

    @property
    def columns(self) -> dict[str, ragged.Column]:
        objective, tokenizer = self.recipe.objective, self.recipe.tokenizer
        if self._cache:
            encoded = self._pieces.columns
        else:
            encoded = encoding.columns_of(objective.encoded_features(tokenizer)) | self.recipe.source.kept_columns
        if blocks.has_plan(objective) and encoded.keys() >= objective.features(tokenizer).keys():
            return encoded
        return encoding.shaped_columns(objective, tokenizer, encoded)

    def buffer(self, place: BufferId, seed: int, end_epoch: float) -> tuple[BufferId, Block | None]:
        """The first buffer from `place` on that has any example; None once `end_epoch` is reached."""
        with self._lock:
            first_epoch = place.epoch
            while place.epoch < end_epoch and self._groups:
                if place.epoch > first_epoch + 1:
                    raise fitting.all_dropped_error(self.recipe.name)
                if not (read := self._blocks(place, seed)):
                    is_last = place.group + 1 == self._groups
                    place = BufferId(place.epoch + 1) if is_last else BufferId(place.epoch, place.group + 1)
                elif ragged.count(block := self._examples(ragged.concatenate(read), self._key(seed, *place))):
                    return place, block
                else:
                    place = place._replace(block=place.block + 1)
        return place, None

    def __iter__(self) -> Iterator[Block]:
        """Yields the buffers of one epoch."""
        place, block = self.buffer(BufferId(), 0, 1)
        while block is not None:
            yield block
            place, block = self.buffer(place._replace(block=place.block + 1), 0, 1)

    def _key(self, seed: int, *more: Any) -> np.uint64:
        return hashing.key_of(seed, self.recipe.name, self._read.host, *more)

    def _blocks(self, place: BufferId, seed: int) -> list[Block]:
        opened, self._open = self._open, {}
        readers = opened.get((seed, place)) or self._readers(place, seed)
        groups = range(place.group + 1, min(place.group + 1 + self._groups_ahead, self._groups))
        later = (BufferId(place.epoch, group) for group in groups)
        coming = {(seed, ahead): opened.get((seed, ahead)) or self._readers(ahead, seed) for ahead in later}
        found = list(filter(None, (next(reader, None) for reader in readers)))
        self._open = coming | {(seed, place._replace(block=place.block + 1)): readers}
        return found

    def _readers(self, place: BufferId, seed: int) -> list[Iterator[Block]]:
        pieces = np.arange(place.group * self._at_once, min((place.group + 1) * self._at_once, self._pieces.count))
        if self._read.shuffle:
            pieces = hashing.shuffled_all(self._key(seed, place.epoch), pieces, self._pieces.count)
        readers = (itertools.islice(self._pieces.blocks(piece), place.block, None) for piece in pieces.tolist())
        return [one_ahead(reader) if self._groups_ahead else reader for reader in readers]

    @lazy
    def _tokenizer(self) -> Any:
        return self.recipe.vocabulary._fastest_tokenizer().parsing(self.recipe.parse_special_tokens)

    def _examples(self, block: Block, key: np.uint64) -> Block:
        recipe, objective, tokenizer = self.recipe, self.recipe.objective, self.recipe.tokenizer
        features = objective.features(tokenizer)
        if not self._cache:
            block = encoding.encode_block(objective, self._tokenizer, block, recipe.source, self._tally)
        id_zero.check_block(recipe, block)
        if self._read.shuffle and isinstance(objective, SpanCorruption):
            block = ragged.take_rows(block, hashing.order(np.uint64(hashing.mix(key, 0)), ragged.count(block)))
        block = blocks.shape(objective, tokenizer, block, self._lengths, np.uint64(hashing.mix(key, 1)))
        if self._trims and self._lengths:
            block, _, counts = fitting.fit(
                block, features, self._lengths, objective.too_long, recipe.name, drops_ties=recipe.stream.drops_ties
            )
            for index, verb in (0, "truncates examples to"), (2, "drops examples that don't fit"):
                if counts[index] and self._is_counted and not self._tally.fitted[index]:
                    print(fitting.notice(recipe.name, verb, self._lengths), file=sys.stderr)
            self._tally.fitted = [old + new for old, new in zip(self._tally.fitted, counts, strict=True)]
        return ragged.take_rows(block, hashing.order(key, ragged.count(block))) if self._read.shuffle else block
