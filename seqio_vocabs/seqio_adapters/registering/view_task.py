"""Lets a `View` stand where SeqIO and T5X want a Task: in a Mixture, and in the registry."""

from typing import Any, NoReturn

import seqio

from seqio_vocabs.cache.recipes.rates import Size
from seqio_vocabs.core import storage
from seqio_vocabs.core.errors import DataError
from seqio_vocabs.core.once import lazy
from seqio_vocabs.deterministic import folders
from seqio_vocabs.deterministic.members import Members
from seqio_vocabs.deterministic.views import View, registered_task
from seqio_vocabs.seqio_adapters.stream.features import SeqioFeatures, as_seqio
from seqio_vocabs.seqio_adapters.vocabularies.tokenizer import TokenizerVocabulary
from seqio_vocabs.tokenizer.tokenizer import Tokenizer


class ViewTask(seqio.Task):
    """Only a deterministic dataset reads it. It shows SeqIO no split but "train", so T5X doesn't evaluate on it."""

    splits = ("train",)

    def __init__(self, view: View) -> None:
        self.view, self._name = view, view.name
        self._preprocessors, self._metric_fns, self._metric_objs = (), (), ()

    def __reduce__(self) -> tuple[Any, ...]:
        return ViewTask, (self.view,)

    @property
    def base_tasks(self) -> list[seqio.Task]:
        """Those of its caches that are given as Tasks."""
        return list(filter(None, map(registered_task, self.view.caches)))

    @lazy
    def output_features(self) -> SeqioFeatures:
        if self.base_tasks:
            return self.base_tasks[0].output_features
        task = folders.open_folder(storage.absolute(self.view.caches[0]), "train", None, None)[0]
        vocabulary = _OfCache(task.tokenizer.loaded)
        return {name: as_seqio(feature, vocabulary) for name, feature in task.features.items()}

    @lazy
    def size(self) -> Size:
        data = Members(lambda x: folders.open_folder(x, "train", None, None), "train", ()).of_view(self.view)[0].data
        return Size(data.chosen_count, data.tokens)

    def get_dataset(self, *arguments: Any, **options: Any) -> NoReturn:
        raise DataError(
            f"{self.name} is a View, which only a deterministic dataset reads.",
            "Use open_dataset or DeterministicDataset. Under T5X, include seqio_vocabs/configs/t5x/deterministic.gin.",
        )


class _OfCache(TokenizerVocabulary):
    """A cache's copy of its tokenizer, for T5X to compare with the model's vocabulary."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        super().__init__(str(tokenizer), engine="auto", max_document_bytes=tokenizer.max_document_bytes)
        self.__dict__["_core"] = tokenizer

    def _origin(self) -> Any:
        return self._core.origin

    def __repr__(self) -> str:
        return self._name


def task_of(view: View) -> ViewTask:
    """Registers the View under its name. Gin makes a View anew at each reference, so an equal one may be there."""
    if view.name not in seqio.TaskRegistry.names() and view.name not in seqio.MixtureRegistry.names():
        seqio.TaskRegistry.add_provider(view.name, ViewTask(view))
    task = seqio.get_mixture_or_task(view.name)
    if not isinstance(task, ViewTask) or task.view != view:
        raise DataError(f"Another Task, Mixture or View is named {view.name}.", "Give the View another name.")
    return task
