"""Lets a hand-written `seqio.Task` know its cache, as a Task from `add_task` does."""

import hashlib
import warnings
from collections.abc import Callable
from typing import Any

import gin
import seqio

from seqio_vocabs.cache.recipes import finding
from seqio_vocabs.cache.store.cache import CachedSplit
from seqio_vocabs.cache.store.manifest import MODULE_FLAGS, Manifest, build_command
from seqio_vocabs.core import fingerprint, storage
from seqio_vocabs.core.errors import CacheError
from seqio_vocabs.core.identity import describing
from seqio_vocabs.core.identity.comparing import Settings
from seqio_vocabs.seqio_adapters.stream.foreign_source import ForeignSource
from seqio_vocabs.seqio_adapters.vocabularies.base import Vocabulary
from seqio_vocabs.sources.selection import Selection

_PROBE = "Kelp forests shelter 12 otters: naïve Ёж, 潮汐, 🦀"
_NEEDS_MANIFEST = "_seqio_vocabs_needs_manifest"
_CONTENTS = "_seqio_vocabs_cache_contents"


@gin.configurable(module="seqio_vocabs")
def guard_cache(task: Any) -> Any:
    """Makes a hand-written `seqio.Task` check its cache before reading it, as a Task from `add_task` does.

    A Task that holds one of this package's vocabularies does that without this call. Reading raises `CacheError` if the
    cache was made with another vocabulary, another source, or other steps before the `CacheDatasetPlaceholder`. After
    this call, it also does so for a cache that `seqio-vocabs cache` didn't write, which has no manifest to check.

    Args:
        task: A Task, a Mixture, or the name of one. Of a Mixture, every Task is guarded.

    Returns:
        The Task or the Mixture.
    """
    provider = seqio.get_mixture_or_task(task) if isinstance(task, str) else task
    for one in seqio.get_subtasks(provider):
        setattr(one, _NEEDS_MANIFEST, True)
    return provider


def is_guarded(task: seqio.Task) -> bool:
    vocabularies = (getattr(feature, "vocabulary", None) for feature in task.output_features.values())
    return hasattr(task, _NEEDS_MANIFEST) or any(isinstance(vocabulary, Vocabulary) for vocabulary in vocabularies)


def open_cache(task: seqio.Task, split: str) -> CachedSplit:
    """The cache of the steps before the Task's placeholder, once it is shown to fit."""
    if not task.cache_dir:
        raise finding.no_cache(task.name, seqio.get_global_cache_dirs(), flags=MODULE_FLAGS)
    folder, manifest = storage.absolute(task.cache_dir), Manifest.read(task.cache_dir)
    root = task.cache_dir.removesuffix(seqio.get_task_dir_from_name(task.name)).rstrip("/")
    command = build_command(task.name, root, (manifest and manifest.flags) or MODULE_FLAGS, overwrite=True)
    if manifest is None:
        cause = f"The cache in {folder} has no manifest, so it can't be checked against Task {task.name}."
        if hasattr(task, _NEEDS_MANIFEST):
            raise CacheError(cause, f"To get one: {command}")
        warnings.warn(f"{cause} To get one: {command}", stacklevel=1)
    else:
        check_cache(task, contents_of_task(task), folder, manifest, split, command)
    return CachedSplit(folder, split, manifest, command)


def check_cache(
    task: seqio.Task, contents: finding.Contents, folder: str, manifest: Manifest, split: str, command: str
) -> None:
    """A cache of `seqio.SentencePieceVocabulary` also fits this package's class for the same model."""
    if manifest.fingerprint != contents.fingerprint and manifest.fingerprint == _fingerprint_of_task(task, _as_seqios):
        contents = contents._replace(fingerprint=manifest.fingerprint)
    finding.check_fit(task.name, contents, source_of(task), folder, manifest, split, command)


def source_of(task: seqio.Task) -> ForeignSource:
    return ForeignSource(task.source, Selection({}), task.name)


def describe_steps(task: seqio.Task, all_steps: bool) -> describing.Description:
    """Describes all the steps, or those before the cache."""
    steps = task.preprocessors if all_steps else task.preprocessors[: task._cache_step_idx]
    running = [step for step in steps if not isinstance(step, seqio.CacheDatasetPlaceholder)]
    return describing.describe({"preprocessors": running})


def contents_of_task(task: seqio.Task, draw: Settings | None = None) -> finding.Contents:
    """Describes what the Task caches, or with the "lengths" and the "draw" in `draw`, what that draw holds.

    The steps are described once, before they can change any state of their own.
    """
    features = {name: x for name, x in task.output_features.items() if hasattr(x, "vocabulary")}

    def describe() -> tuple[Settings, Settings]:
        ends = {f"{name}.add_eos": feature.add_eos for name, feature in features.items()}
        return ends | describe_steps(task, all_steps=bool(draw)).settings, source_of(task).code().settings

    described = vars(task).setdefault(_CONTENTS, {})
    if bool(draw) not in described:
        name = " and ".join(dict.fromkeys(str(feature.vocabulary) for feature in features.values()))
        fingerprint = _fingerprint_of_task(task, fingerprint_of)
        described[bool(draw)] = finding.Contents(fingerprint, name, *describe(), describe)
    contents = described[bool(draw)]
    return contents._replace(settings=contents.settings | (draw or {}))


def _fingerprint_of_task(task: seqio.Task, of_vocabulary: Callable[[seqio.Vocabulary], str]) -> str:
    prints = {name: of_vocabulary(x.vocabulary) for name, x in task.output_features.items() if hasattr(x, "vocabulary")}
    return next(iter(prints.values())) if len(set(prints.values())) == 1 else fingerprint.digest(prints)


def _as_seqios(vocabulary: seqio.Vocabulary) -> str:
    """The fingerprint of SeqIO's class for the same SentencePiece model."""
    if not hasattr(vocabulary, "sp_model"):
        return fingerprint_of(vocabulary)
    return fingerprint.digest("seqio", hashlib.sha256(vocabulary.sp_model).hexdigest())


def fingerprint_of(vocabulary: seqio.Vocabulary) -> str:
    if hasattr(vocabulary, "fingerprint"):
        return vocabulary.fingerprint
    if isinstance(vocabulary, seqio.SentencePieceVocabulary):
        return _as_seqios(vocabulary)
    sizes = type(vocabulary).__name__, vocabulary.vocab_size, vocabulary.eos_id, vocabulary.unk_id
    if isinstance(vocabulary, seqio.PassThroughVocabulary):
        return fingerprint.digest(*sizes)
    # No more can be known of any other class than what it does.
    tokens = [str(vocabulary.decode([id])) for id in range(0, vocabulary.vocab_size, -(-vocabulary.vocab_size // 4096))]
    return fingerprint.digest(*sizes, tokens, list(map(int, vocabulary.encode(_PROBE))))
