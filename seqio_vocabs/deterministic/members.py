"""Collects a run's Tasks, as its rates and its stages name them."""

import dataclasses
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, ClassVar

import numpy as np

from seqio_vocabs.cache.recipes.rates import Rates
from seqio_vocabs.core import storage
from seqio_vocabs.core.errors import DataError
from seqio_vocabs.core.identity import comparing
from seqio_vocabs.core.once import fill
from seqio_vocabs.deterministic import choosing
from seqio_vocabs.deterministic.examples import NO_DOCUMENTS
from seqio_vocabs.deterministic.stage import Stage
from seqio_vocabs.deterministic.task import OpenTask
from seqio_vocabs.deterministic.view_data import ViewData
from seqio_vocabs.deterministic.views import View, registered_task
from seqio_vocabs.objectives.base import LOSS_MASK, Lengths


class Members:
    # Opens a `seqio.Task` for a split and some lengths. The module that knows SeqIO sets it, once SeqIO is imported.
    open_task: ClassVar[Callable[[Any, str, Sequence[Lengths]], OpenTask]]

    def __init__(self, open_folder: Callable[[str], list[OpenTask]], split: str, lengths: Sequence[Lengths]) -> None:
        """`open_folder` gives a cache's Task, or UL2's seven. `lengths` are all those that the run will have."""
        self.tasks: dict[str, OpenTask] = {}
        self._open_folder, self._split, self._lengths = open_folder, split, lengths
        # By a View, a cache's folder or a name: that name, and the rates of its Tasks if it has several.
        self._known: dict[Any, tuple[str, Rates | None]] = {}
        # By a folder or a `seqio.Task`. Many Views may share one, and the run needn't have it as a Task.
        self._caches: dict[Any, list[OpenTask]] = {}

    def add(self, task: OpenTask) -> None:
        first, same = next(iter(self.tasks.values()), task), self.tasks.setdefault(task.name, task)
        if isinstance(same.data, ViewData) or isinstance(task.data, ViewData):
            if not comparing.is_same(same.data.identity, task.data.identity):
                raise DataError(f"A View and other documents are both named {task.name}.", "Rename the View.")
        elif same.data.cache.folder != task.data.cache.folder:
            raise DataError(
                f"The caches in {same.data.cache.folder} and {task.data.cache.folder} are both named {task.name}.",
                "Cache one of them under another name, since a Task's name decides its order.",
            )
        _check_alike(first, task)

    def find(self, key: Any) -> tuple[str, Rates | None] | None:
        """The name of a member that the run has had, and its own rates if it is a Mixture."""
        if not isinstance(key, str | os.PathLike):
            return self._known.get(key) if isinstance(key, View) else None
        if key in self.tasks:
            return str(key), None
        folder = storage.absolute(key).rstrip("/")
        whole = (task for task in self.tasks.values() if not isinstance(task.data, ViewData))
        same_folder = ((task.name, None) for task in whole if task.data.cache.folder == folder)
        return self._known.get(os.fspath(key)) or self._known.get(folder) or next(same_folder, None)

    def open(self, key: Any) -> tuple[str, Rates | None]:
        """`find`, but a new member is opened."""
        if found := self.find(key):
            return found
        if not isinstance(key, str | os.PathLike | View):
            raise DataError(f"{key!r:.80} names no cache.", "Pass a cache's folder, such as 'cache/web', or a View.")
        key = key if isinstance(key, View) else storage.absolute(key).rstrip("/")
        tasks = self.of_view(key) if isinstance(key, View) else self._of_cache(key)
        for task in tasks:
            self.add(task)
        inner = Rates({task.name: 1.0 for task in tasks}, "examples") if tasks[1:] else None
        self._known[key] = self._known[_name_of(tasks)] = _name_of(tasks), inner
        return _name_of(tasks), inner

    def _of_cache(self, cache: Any) -> list[OpenTask]:
        if task := registered_task(cache):
            return fill(self._caches, task, lambda: [Members.open_task(task, self._split, self._lengths)])
        return fill(self._caches, folder := storage.absolute(cache).rstrip("/"), lambda: self._open_folder(folder))

    def of_view(self, view: View) -> list[OpenTask]:
        """The Task of its first cache, under the View's name and with its documents."""
        tasks, *others = map(self._of_cache, view.caches)
        for other in others:
            _check_alike(tasks[0], other[0])
            first, second = (
                {**x[0].settings, "the features": x[0].data.columns, "Tasks": len(x)} for x in (tasks, other)
            )
            if clauses := comparing.differences(comparing.as_json(first), second):
                raise DataError(
                    f"View {view.name} can't be one corpus, since from {tasks[0].name} to {other[0].name} "
                    f"{comparing.listed(clauses)}.",
                    "Make a View of each, and mix those.",
                )
        members = [of_cache[0].data for of_cache in (tasks, *others)]
        sources, found = vars(view).get("_found", (None, None))
        data = ViewData(
            members, view._choice(self._split), found if sources and sources == choosing.sources_of(members) else None
        )
        names = (view.name + task.name.removeprefix(_name_of(tasks)) for task in tasks)
        return [
            dataclasses.replace(x, name=name, data=data, opened_draws={}) for x, name in zip(tasks, names, strict=True)
        ]

    def rates(self, given: Mapping[Any, float], unit: str) -> Rates:
        found = [self.open(key) for key in given]
        by_name = {name: float(rate) for (name, _), rate in zip(found, given.values(), strict=True)}
        if len(by_name) < len(given):
            raise DataError(f"The rates {dict(given)} name a Task twice.", "Name each cache once.")
        return Rates(by_name, unit, {name: inner for name, inner in found if inner})

    def by_size(self, keys: Iterable[Any]) -> Rates:
        """Rates in proportion to the caches' tokens."""
        keys = list(keys) if isinstance(keys, Iterable) else [keys]
        if not keys:
            raise DataError("No cache is given.", "Pass a cache's folder, such as 'cache/web'.")
        if len(set(keys)) < len(keys):
            raise DataError(f"{keys} names a cache twice.", "Name each cache once.")
        rates = self.rates(dict.fromkeys(keys, 1), "tokens")

        def size_of(name: str) -> int:
            """UL2's Tasks all read the same documents."""
            datas = [
                self.tasks[task].data for task in (rates.inner[name].task_names() if name in rates.inner else [name])
            ]
            return sum({(data.key, data.selection): data.tokens for data in datas}.values())

        return dataclasses.replace(rates, by_name={name: size_of(name) for name in rates.by_name}, size_power=1)

    def task_names(self, key: Any, step: int) -> list[str]:
        """The Tasks that a key of a Stage's `exclude` or `restart` stands for."""
        if not (found := self.find(key)):
            raise DataError(
                f"The Stage at step {step} names {getattr(key, 'name', key)!r}, which the run doesn't have by then.",
                f"Name one of {', '.join(self.tasks)}.",
            )
        return list(found[1].task_names()) if found[1] else [found[0]]

    def excluded_by(self, stage: Stage) -> dict[str, np.ndarray]:
        """By Task, those of its documents that the Stage excludes."""
        excluded: dict[str, np.ndarray] = {}
        for key, given in (stage.exclude or {}).items():
            of_view = self.of_view(given)[0].data if isinstance(given, View) else None
            numbers: Any = given if of_view is None else of_view.chosen if of_view.selection else range(of_view.count)
            documents, where = np.array(numbers, np.int64), f"The Stage at step {stage.step} excludes"
            for name in self.task_names(key, stage.step):
                data = self.tasks[name].data
                if of_view and of_view.key != data.key:
                    raise DataError(f"{where} a View of other caches than Task {name}'s.", "Give it the same caches.")
                if (last := documents.max(initial=-1)) >= data.count:
                    raise DataError(
                        f"{where} document {last:,} of Task {name}, which has {data.count:,}.",
                        "Pass the numbers that `origins_at` gives.",
                    )
                excluded[name] = np.union1d(data.among_chosen(documents), excluded.get(name, NO_DOCUMENTS))
        return excluded


def _name_of(tasks: Sequence[OpenTask]) -> str:
    """That of a lone Task, or what the names of UL2's begin with."""
    return tasks[0].name.rpartition("_span")[0] if tasks[1:] else tasks[0].name


def _check_alike(first: OpenTask, task: OpenTask) -> None:
    if task.tokenizer.fingerprint != first.tokenizer.fingerprint:
        raise DataError(
            f"{first.name} was cached with {first.tokenizer}, and {task.name} with {task.tokenizer}, whose ids differ.",
            "Mix only caches that have the same vocabulary.",
        )
    if task.tokenizer.of_inputs != first.tokenizer.of_inputs:
        raise DataError(
            f"The inputs of {first.name} and of {task.name} were cached with different vocabularies.",
            "Mix only caches that have the same vocabularies.",
        )
    features = [sorted(member.features.keys() - {LOSS_MASK}) for member in (first, task)]
    if features[0] != features[1]:
        raise DataError(
            f"{first.name} has the features {features[0]}, and {task.name} has {features[1]}.",
            "Mix Tasks with the same features.",
        )
