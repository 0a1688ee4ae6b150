"""Lets a hand-written `seqio.Task` know its cache, as a Task from `add_task` does."""

import hashlib
from typing import Any

import gin
import seqio

from seqio_vocabs.cache.recipes import finding
from seqio_vocabs.cache.store.manifest import Manifest, build_command
from seqio_vocabs.core import fingerprint
from seqio_vocabs.core.errors import CacheError
from seqio_vocabs.core.identity import describing
from seqio_vocabs.core.identity.comparing import Settings
from seqio_vocabs.seqio_adapters.registering.task import BatchedTask
from seqio_vocabs.seqio_adapters.stream.foreign_source import ForeignSource
from seqio_vocabs.sources.selection import Selection

_PROBE = "Kelp forests shelter 12 otters: naïve Ёж, 潮汐, 🦀"
_CONTENTS = "_seqio_vocabs_cache_contents"


@gin.configurable(module="seqio_vocabs")
def guard_cache(task: Any) -> Any:
    """Makes a hand-written `seqio.Task` check its cache before reading it, as a Task from `add_task` does.

    SeqIO reads a cache of another vocabulary without a warning. After this call, reading raises `CacheError` if the
    cache was made with another vocabulary, another source, or other steps before the `CacheDatasetPlaceholder`. It also
    does so for a cache that `seqio-vocabs cache` didn't write, which has no manifest to check.

    Args:
        task: A Task, a Mixture, or the name of one. Of a Mixture, every Task is guarded.

    Returns:
        The Task or the Mixture.
    """
    provider = seqio.get_mixture_or_task(task) if isinstance(task, str) else task
    for one in seqio.get_subtasks(provider):
        if not isinstance(one, BatchedTask):
            # SeqIO reads a Task's cache through this method alone.
            one._get_cached_source = _Guard(one)
    return provider


class _Guard:
    def __init__(self, task: seqio.Task) -> None:
        self._task = task

    def __call__(self, split: str, *args: Any, **kwargs: Any) -> seqio.DataSource:
        task = self._task
        if not task.cache_dir:
            raise finding.no_cache(task.name, seqio.get_global_cache_dirs())
        root = task.cache_dir.removesuffix(seqio.get_task_dir_from_name(task.name)).rstrip("/")
        manifest = Manifest.read(task.cache_dir)
        command = build_command(task.name, root, manifest.flags if manifest else None, overwrite=True)
        if manifest is None:
            raise CacheError(
                f"The cache in {task.cache_dir} has no manifest, so it can't be checked against Task {task.name}.",
                f"To get one: {command}",
            )
        finding.check_fit(task.name, contents_of_task(task), source_of(task), task.cache_dir, manifest, split, command)
        return type(task)._get_cached_source(task, split, *args, **kwargs)


def source_of(task: seqio.Task) -> ForeignSource:
    return ForeignSource(task.source, Selection({}), task.name)


def describe_steps(task: seqio.Task) -> describing.Description:
    """Describes those before the cache."""
    return describing.describe({"preprocessors": list(task.preprocessors[: task._cache_step_idx])})


def contents_of_task(task: seqio.Task) -> finding.Contents:
    """Describes what the Task caches. It runs once, before the user's steps can change any state of their own."""
    if _CONTENTS not in vars(task):
        features = {name: x for name, x in task.output_features.items() if hasattr(x, "vocabulary")}
        prints = {name: _fingerprint(feature.vocabulary) for name, feature in features.items()}

        def describe() -> tuple[Settings, Settings]:
            ends = {f"{name}.add_eos": feature.add_eos for name, feature in features.items()}
            return ends | describe_steps(task).settings, source_of(task).code().settings

        vars(task)[_CONTENTS] = finding.Contents(
            next(iter(prints.values())) if len(set(prints.values())) == 1 else fingerprint.digest(prints),
            " and ".join(dict.fromkeys(str(feature.vocabulary) for feature in features.values())),
            *describe(),
            describe,
        )
    return vars(task)[_CONTENTS]


def _fingerprint(vocabulary: seqio.Vocabulary) -> str:
    if hasattr(vocabulary, "fingerprint"):
        return vocabulary.fingerprint
    if isinstance(vocabulary, seqio.SentencePieceVocabulary):
        return fingerprint.digest("seqio", hashlib.sha256(vocabulary.sp_model).hexdigest())
    sizes = type(vocabulary).__name__, vocabulary.vocab_size, vocabulary.eos_id, vocabulary.unk_id
    if isinstance(vocabulary, seqio.PassThroughVocabulary):
        return fingerprint.digest(*sizes)
    # No more can be known of any other class than what it does.
    tokens = [str(vocabulary.decode([id])) for id in range(0, vocabulary.vocab_size, -(-vocabulary.vocab_size // 4096))]
    return fingerprint.digest(*sizes, tokens, list(map(int, vocabulary.encode(_PROBE))))
