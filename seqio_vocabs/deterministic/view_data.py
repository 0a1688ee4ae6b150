"""What a View reads: its caches as one corpus, and which of the documents it has."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from seqio_vocabs.cache.store import scratch
from seqio_vocabs.cache.store.documents import CachedDocuments
from seqio_vocabs.cache.store.held import ShardRange
from seqio_vocabs.cache.store.index import SplitIndex
from seqio_vocabs.core import ragged
from seqio_vocabs.core.errors import CacheError, DataError
from seqio_vocabs.core.identity import comparing
from seqio_vocabs.core.once import lazy
from seqio_vocabs.deterministic import choosing
from seqio_vocabs.deterministic.choosing import Choice
from seqio_vocabs.deterministic.data import CachedData


class ViewData(CachedData):
    """`count` is that of all the corpus' documents, and `tokens` that of the chosen ones."""

    def __init__(self, members: Sequence[CachedData], choice: Choice, found: np.ndarray | None = None) -> None:
        """`found` is the documents that meet the condition, if they are known already."""
        if len({member.key for member in members}) < len(members):
            raise DataError(f"View {choice.name} has the same documents in two of its caches.", "Name each cache once.")
        self.members, self.choice = list(members), choice
        self.cache, self.columns, self.count = members[0].cache, members[0].columns, sum(x.count for x in members)
        self.key = comparing.digest([member.key for member in members]) if members[1:] else members[0].key
        numbers = self._choose(found)
        self.chosen_count, self.tokens = len(numbers), int(self.tokens_in(numbers).sum())
        self.selection = None if len(numbers) == self.count else comparing.digest(numbers.tobytes())
        label = f"{len(numbers):,} documents, {self.tokens:,} tokens"
        self.identity = comparing.labelled(label, comparing.digest([self.key, self.selection]))
        if self.selection:
            self.computed["chosen"] = self._kept(lambda: [{"numbers": numbers}])
            len(self.computed["chosen"])  # That saves them, and a worker process then finds them.

    def arguments(self) -> dict[str, Any]:
        """Those of a `View` that has these documents."""
        given = {name: getattr(self.choice, name) for name in ("name", "where", "tokens", "seed")}
        return {"caches": [member.cache.folder for member in self.members]} | {n: x for n, x in given.items() if x}

    def _choose(self, found: np.ndarray | None) -> np.ndarray:
        numbers = choosing.meeting(self.members, self.choice) if found is None else found
        return choosing.subset(numbers, self.tokens_in(numbers), self.choice) if self.choice.tokens else numbers

    def _kept(self, compute: scratch.Compute) -> scratch.Arrays:
        return scratch.Shelf(self.key, self.count).keep(["chosen", self.selection], compute)

    def _choose_again(self) -> Iterator[scratch.Arrays]:
        if comparing.digest((numbers := self._choose(None)).tobytes()) != self.selection:
            raise DataError(
                f"View {self.choice.name} now has other documents than when the dataset was opened.",
                "Restore the files that its condition reads.",
            )
        yield {"numbers": numbers}

    @property
    def chosen(self) -> np.ndarray | None:
        if self.selection and "chosen" not in self.computed:
            self.computed["chosen"] = self._kept(self._choose_again)
        return self.computed["chosen"]["numbers"] if self.selection else None

    @lazy
    def documents(self) -> CachedDocuments:
        return _JoinedDocuments([member.documents for member in self.members])

    def _opened_again(self) -> CachedDocuments:
        return _JoinedDocuments([member._opened_again() for member in self.members])

    def record_of(self, document: int) -> dict[str, Any]:
        firsts = ragged.offsets(np.array([member.count for member in self.members]))
        number = firsts.searchsorted(document, "right") - 1
        return self.members[number].record_of(int(document - firsts[number])) | {"document": document}


class _JoinedDocuments(CachedDocuments):
    """The shards of one cache after those of another. Each View has its own, and so holds its own blocks."""

    def __init__(self, members: Sequence[CachedDocuments]) -> None:
        self._members, self.cache, self.columns = members, members[0].cache, members[0].columns
        self.digest, self.count = comparing.digest([x.digest for x in members]), sum(x.count for x in members)
        shards = [shard for member in members for shard in member._index.shards]
        vars(self)["_index"] = SplitIndex(members[0]._index.columns, shards)
        # For each shard, its cache and its number there.
        self._homes = [(member, number) for member in members for number in range(len(member._index.shards))]
        if len(members) == 1:
            vars(self)["arrays"] = members[0].arrays

    def _index_files(self) -> Iterator[tuple[dict[str, np.ndarray], np.ndarray]]:
        return itertools.chain.from_iterable(member._index_files() for member in self._members)

    def _read_runs(self, runs: Sequence[ShardRange]) -> list[bytes]:
        found = []
        for member, own in itertools.groupby(runs, lambda run: self._homes[run[0]][0]):
            found += member._read_runs([(self._homes[shard][1], start, end) for shard, start, end in own])
        return found

    def _damaged(self, number: int) -> CacheError:
        member, own_shard = self._homes[shard := self.firsts.searchsorted(number, "right") - 1]
        return member._damaged(member.firsts[own_shard] + number - self.firsts[shard])
