"""A View: some of a cache's documents, as a Task of their own."""

import dataclasses
import os
import sys
from collections.abc import Sequence
from typing import Any

from seqio_vocabs.cache.recipes import finding
from seqio_vocabs.cache.store.columns import identifier, literal
from seqio_vocabs.core import storage
from seqio_vocabs.core.errors import DataError
from seqio_vocabs.core.numbers import whole_number
from seqio_vocabs.deterministic import choosing
from seqio_vocabs.deterministic.choosing import Choice
from seqio_vocabs.deterministic.data import CachedData

_MOST_GROUPS = 10_000


@dataclasses.dataclass(frozen=True)
class View:
    """Some of the documents of one or more caches, as a Task. No token is copied.

    It goes wherever a cache's folder or a Task goes: in `open_dataset`, `DeterministicDataset`, a Mixture for those,
    and a Stage's `rates`. The documents are chosen when the dataset is opened, and a saved state refuses another
    result. An origin's `document` is the document's number in the cache.

    Args:
        caches: A cache's folder or a registered Task, or a list of them. A list is one corpus, whose documents are
            numbered through.
        name: The Task's name, which also decides its order.
        where: A condition on the cache's columns in DuckDB's SQL, such as `"score >= 3"`. It may read local files, as
            in `"id not in (select id from 'bad.csv')"`.
        tokens: Take a random subset of about so many tokens of the train split. For one seed, a smaller subset lies
            inside a larger one.
        seed: Decides that subset.

    Raises:
        DataError: An argument is wrong. Opening the View raises it for bad SQL, an unknown column, or no document.

    Examples:
        >>> short = sv.View("cache/web", name="short", where="tokens < 200")
        >>> rows = sv.open_dataset({short: 3, "cache/web": 1}, {"targets": 64}, batch_size=8)
        >>> rows.task_names
        ['short', 'web']
    """

    caches: Any
    _: dataclasses.KW_ONLY
    name: str
    where: str | None = None
    tokens: int | None = None
    seed: int = 0

    def __post_init__(self) -> None:
        caches = tuple(self.caches) if isinstance(self.caches, list | tuple) else (self.caches,)
        if not isinstance(self.name, str) or not self.name:
            raise DataError(f"A View's name is {self.name!r}.", "Pass a text, such as 'good'.")
        if not caches or not all(isinstance(x, str | os.PathLike) or hasattr(x, "cache_dir") for x in caches):
            raise DataError(
                f"View {self.name}: caches is {self.caches!r:.80}.",
                "Pass a cache's folder or a Task, or a list of them. To narrow a View, join its conditions with `and`.",
            )
        if self.where is not None and not (isinstance(self.where, str) and self.where.strip()):
            raise DataError(f"View {self.name}: where is {self.where!r}.", "Pass SQL, such as 'score >= 3', or None.")
        tokens = round(self.tokens) if isinstance(self.tokens, float) and abs(self.tokens) < 2**63 else self.tokens
        vars(self).update(
            caches=caches,
            tokens=None if tokens is None else whole_number(f"In View {self.name}, tokens", tokens, 1),
            seed=whole_number(f"In View {self.name}, seed", self.seed, 0),
        )

    def _choice(self, split: str) -> Choice:
        """A subset of tokens is about the training data, as a Mixture's budget is."""
        return Choice(self.name, self.where, self.tokens if split == "train" else None, self.seed, os.getcwd())


def registered_task(cache: Any) -> Any:
    """The `seqio.Task` that one of a View's caches is or names, or None for a folder."""
    registry = getattr(sys.modules.get("seqio"), "TaskRegistry", None)
    if isinstance(cache, str) and registry and cache in registry.names():
        return registry.get(cache)
    return None if isinstance(cache, str | os.PathLike) else cache


def _data_of(cache: Any) -> CachedData:
    if (task := registered_task(cache)) and not task.cache_dir:
        raise finding.no_cache(task.name, sys.modules["seqio"].get_global_cache_dirs(), "Build it")
    return CachedData(finding.open_split(storage.absolute(task.cache_dir if task else cache).rstrip("/"), "train")[0])


def group_by(caches: Any, column: str, *, where: str | None = None) -> dict[Any, View]:
    """Returns a `View` for each value that a column has in the train split, by that value.

    Documents without a value are under None. Each View is named as in "web/language=de".

    Args:
        caches: As for `View`.
        column: The column's name.
        where: Only documents that meet this condition count.

    Raises:
        DataError: There is no such column, the condition is wrong or leaves nothing, or there are over 10,000 values.

    Examples:
        >>> by_file = sv.group_by("cache/web", "file")
        >>> rows = sv.open_dataset(dict.fromkeys(by_file.values(), 1), {"targets": 64})
    """
    whole = View(caches, name=f"{column} groups", where=where)
    members: Sequence[CachedData] = list(map(_data_of, whole.caches))
    corpus, views = os.path.basename(members[0].cache.folder), {}
    for value, numbers in choosing.groups_of(members, whole._choice("train"), column, _MOST_GROUPS).items():
        condition = f"{identifier(column)} {'is null' if value is None else f'= {literal(str(value))}'}"
        # A line break ends any comment in `where`.
        condition = condition if where is None else f"({where}\n) and {condition}"
        name = f"{corpus}/no_{column}" if value is None else f"{corpus}/{column}={value}"
        views[value] = view = View(whole.caches, name=name, where=condition)
        vars(view)["_found"] = choosing.sources_of(members), numbers
    return views
