"""One split of a cache, known by its documents and not by its files."""

import contextlib
import dataclasses
import warnings
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

import numpy as np

from seqio_vocabs.cache.store import columns, scratch, scratch_folder
from seqio_vocabs.cache.store.cache import CachedSplit
from seqio_vocabs.cache.store.columns import Columns
from seqio_vocabs.cache.store.documents import CachedDocuments, open_documents
from seqio_vocabs.cache.store.index import Index
from seqio_vocabs.cache.store.indexing import write_index_files
from seqio_vocabs.cache.store.manifest import Manifest
from seqio_vocabs.core import storage
from seqio_vocabs.core.errors import CacheError
from seqio_vocabs.core.identity import comparing
from seqio_vocabs.core.once import fill, lazy
from seqio_vocabs.migrations.caches import source_file_of
from seqio_vocabs.objectives.base import holds_tokens

T = TypeVar("T")
_NOT_PICKLED = ("documents", "manifest", "stored_columns", "computed")


class CachedData:
    """It pickles small, and goes on if the same documents have been cached again in other shards.

    Attributes:
        tokens: Those of all the documents, or 0 for a cache without a manifest.
        identity: What a saved state is compared by.
        key: What anything that is computed from the documents is kept under.
        selection: For a View that has only some of the documents, a digest of which.
        chosen_count: How many documents an epoch has.
    """

    selection: str | None = None

    def __init__(self, cache: CachedSplit, documents: CachedDocuments | None = None) -> None:
        documents = vars(self)["documents"] = documents or _open(cache)
        cached = cache.manifest.splits[cache.split] if cache.manifest else None
        content, self.tokens = (cached.content_digest(), cached.totals["tokens"]) if cached else (None, 0)
        tokens = f", {self.tokens:,} tokens" if cached else ""
        self.cache = dataclasses.replace(cache, folder=storage.absolute(cache.folder), manifest=None)
        self.count, self.chosen_count, self.columns = documents.count, documents.count, documents.columns
        self.identity = comparing.labelled(f"{self.count:,} documents{tokens}", documents.digest, content)
        self.key = content or documents.digest

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in _NOT_PICKLED}

    @lazy
    def computed(self) -> dict[Hashable, Any]:
        """A store for what this process has computed from the documents, which several phases share."""
        return {}

    def shelf(self, task_name: str) -> scratch.Shelf:
        return fill(self.computed, ("shelf", task_name), lambda: scratch.Shelf(self.key, self.count))

    @property
    def chosen(self) -> np.ndarray | None:
        """The numbers of the documents that an epoch has, sorted. None stands for all."""
        return None

    def among_chosen(self, documents: np.ndarray) -> np.ndarray:
        if (chosen := self.chosen) is None:
            return documents
        return documents[chosen.take(chosen.searchsorted(documents), mode="clip") == documents]

    def tokens_in(self, documents: np.ndarray) -> np.ndarray:
        """How many tokens each of these documents has, in all its features."""
        names = [name for name, x in self.columns.items() if holds_tokens(name, x)]
        return sum((self.documents.lengths(name)[documents] for name in names), np.zeros(len(documents), np.int64))

    @lazy
    def manifest(self) -> Manifest | None:
        return Manifest.read(self.cache.folder)

    @lazy
    def documents(self) -> CachedDocuments:
        return self._opened_again()

    def _opened_again(self) -> CachedDocuments:
        manifest = Manifest.read(self.cache.folder)
        if not storage.exists(self.cache.folder):
            raise CacheError(
                f"There is no cache in {self.cache.folder}.",
                "Put the cache back, or open the dataset again from where it is now.",
            )
        if manifest and self.cache.split not in manifest.splits:
            raise self.cache.replaced()
        now = CachedData(dataclasses.replace(self.cache, manifest=manifest))
        if not comparing.is_same(self.identity, now.identity):
            raise self.cache.replaced()
        return now.documents

    def reading(self, read: Callable[[], T]) -> T:
        """Returns `read()`. If the cache is replaced by one of the same documents meanwhile, it reads that one."""
        documents = self.documents
        try:
            return read()
        except CacheError:
            with contextlib.suppress(CacheError, OSError):
                vars(self)["documents"] = self._opened_again()
            if self.documents.digest == documents.digest:
                raise
        return read()

    @lazy
    def stored_columns(self) -> Columns | None:
        return Columns.read(self.cache.folder)

    def record_of(self, document: int) -> dict[str, Any]:
        """A document's columns. Of a cache without any, what is known of the built-in ones."""
        if self.stored_columns:
            return columns.row_of(self.cache, self.stored_columns, document)
        tokens = int(self.tokens_in(np.array([document]))[0])
        file = source_file_of(self.manifest.splits[self.cache.split], document) if self.manifest else None
        return {"document": document, "tokens": tokens, "file": file, "record": None}


def _open(cache: CachedSplit) -> CachedDocuments:
    if documents := open_documents(cache):
        return documents
    hint = f"This command adds one, without tokenizing again: {cache.command.removesuffix(' --overwrite')}"
    if cache.manifest is None:
        raise CacheError(f"The cache in {cache.folder} has no index.", hint)
    stamp = cache.manifest.stamp().decode()
    folder = scratch_folder.path_for(stamp, ["index files", cache.split])
    if (found := Index.read(folder)) is None:
        warnings.warn(
            f"The cache in {cache.folder} has no index, so each machine reads all of it once to make its own. {hint}",
            stacklevel=1,
        )
        cache.check_sizes(cache.shards())
        found = Index(stamp, {cache.split: write_index_files(cache, folder)})
        found.write(folder)
    return CachedDocuments(cache, found, folder)
