"""Opens a cache by its folder alone, as a Task."""

import contextlib
import dataclasses
import warnings
from collections.abc import Sequence
from typing import Any

from seqio_vocabs.cache.recipes import finding
from seqio_vocabs.cache.recipes.shaping import Shaping
from seqio_vocabs.cache.store.cache import CachedSplit, is_complete
from seqio_vocabs.cache.store.draws import cache_name, first_folders, task_name
from seqio_vocabs.cache.store.manifest import Manifest
from seqio_vocabs.cache.store.tokenizer import CachedTokenizer
from seqio_vocabs.core.errors import CacheError, Error
from seqio_vocabs.core.identity import comparing, declared
from seqio_vocabs.core.text import visible
from seqio_vocabs.deterministic import draws
from seqio_vocabs.deterministic.data import CachedData
from seqio_vocabs.deterministic.task import OpenTask
from seqio_vocabs.migrations.caches import doubts_about_release, guessed_objectives, settings_changed
from seqio_vocabs.objectives import named
from seqio_vocabs.objectives.base import Lengths, Objective
from seqio_vocabs.objectives.tokens import Tokens

# The settings in a manifest that aren't its objective's.
_OF_THE_SOURCE = (
    *declared.OPTIONS["ReadOptions"],
    *("parse_special_tokens", "keep_fields", "preprocess", "has_corrected_records"),
)


def tokenizer_of(folder: str, manifest: Manifest, given: Any = None) -> CachedTokenizer:
    """The cache's tokenizer. `given` is a vocabulary, a `Tokenizer` or a name to load, and is checked against it."""
    # A hand-written Task may have several vocabularies, and then its rows go by that of its targets.
    fingerprint = (manifest.tokenizer or {}).get("fingerprint", manifest.fingerprint)
    if given is None:
        if manifest.tokenizer is None:
            raise CacheError(
                f"The cache in {folder} doesn't say which special tokens it has. Its vocabulary was "
                f"{manifest.vocabulary}.",
                "Pass that vocabulary as tokenizer=, as in tokenizer=Tokenizer.load(...).",
            )
        return CachedTokenizer(manifest.tokenizer, fingerprint, manifest.vocabulary, folder)
    from seqio_vocabs.tokenizer.tokenizer import Tokenizer

    tokenizer = given.as_tokenizer() if hasattr(given, "as_tokenizer") else Tokenizer.load(given)
    if tokenizer.fingerprint != fingerprint:
        raise CacheError(
            f"The cache in {folder} was made with {manifest.vocabulary}, and the tokenizer is {given}, whose ids "
            "differ.",
            "Pass the tokenizer that the cache was made with, with the same options."
            + (" Or leave tokenizer out." if manifest.tokenizer else ""),
        )
    if "fingerprint" in (manifest.tokenizer or {}):
        return CachedTokenizer(manifest.tokenizer or {}, fingerprint, manifest.vocabulary, tokenizer)
    return CachedTokenizer.of(tokenizer, manifest)


def open_folder(
    folder: str, split: str, objective: Objective | str | None, given_tokenizer: Any, lengths: Sequence[Lengths] = ()
) -> list[OpenTask]:
    """The cache in `folder` as a Task, or as the seven of UL2. `lengths` are all those that the run will have."""
    try:
        cache, manifest = finding.open_split(folder, split)
        found = draws.find([folder], lengths) if _lacks_objective(manifest) else []
        base: Manifest | None = manifest
    except CacheError:  # A Task without a placeholder has nothing but draws.
        found, base = [], None
        with contextlib.suppress(OSError):
            found = draws.find([folder], lengths) or list(filter(is_complete, first_folders(folder)))
        if not found:
            raise
    if found:
        last = finding.open_split(found[-1], split)[1].task
        cache, manifest = finding.open_split(folder := found[0], split)
        if base:
            draws.check_fit(folder, manifest, base, split, finding.command_for(last, folder, manifest, overwrite=True))
    if _lacks_objective(manifest) and objective is None:
        wanted = lengths[0] if lengths else {"inputs": 512, "targets": 114}
        command = finding.command_for(cache_name(manifest.task, wanted, 0), folder, manifest)
        if manifest.tokenizer:
            raise draws.missing(manifest.task, wanted, command)
        raise CacheError(
            f"The cache in {folder} doesn't record the later steps of its hand-written Task.",
            f"Read it through that Task with DeterministicDataset, or build it again: {command} --overwrite",
        )
    tokenizer, data = tokenizer_of(folder, manifest, given_tokenizer), CachedData(cache)
    parses = manifest.settings.get("parse_special_tokens", False)
    stored = manifest.objective or {}
    objective = objective or stored.get("mixture")
    if objective == named.UL2:
        objectives = named.ul2_objectives(manifest.task, manifest.settings.get("field", "text"))
    elif stored and objective in (None, _name_of(stored["name"])):
        shaping = Shaping.from_json(stored)
        shaping.check()
        if "is_sequence" not in stored:
            shaping = _completed(shaping, cache, manifest, tokenizer)
        return [OpenTask(task_name(manifest.task), data, shaping, tokenizer, shaping.settings())]
    else:
        objectives = {manifest.task: _objective_for(folder, manifest, objective, tokenizer)}
    for candidate in objectives.values():
        if clauses := _differences(manifest, candidate, tokenizer):
            raise CacheError(
                f"The cache in {folder} doesn't hold the tokens of {type(candidate).__name__}: "
                f"{comparing.listed(clauses)}.",
                "Leave objective out, pass one that uses the same tokens as the cache, or cache the data again for "
                "this objective.",
            )
    _warn_of_doubts(next(iter(objectives.values())), cache, manifest, tokenizer)
    return [OpenTask.of(name, data, chosen, tokenizer, parses) for name, chosen in objectives.items()]


def _lacks_objective(manifest: Manifest) -> bool:
    return "objective" not in manifest.settings and not manifest.objective


def _warn_of_doubts(objective: Objective | None, cache: CachedSplit, manifest: Manifest, tokenizer: Any) -> None:
    for doubt in doubts_about_release(objective, tokenizer, manifest)[:1]:
        message = f"The cache in {cache.folder} may be out of date: {doubt}. To rebuild it: {cache.command}"
        warnings.warn(visible(message), stacklevel=1)


def _completed(shaping: Shaping, cache: CachedSplit, manifest: Manifest, tokenizer: CachedTokenizer) -> Shaping:
    """Adds what a manifest doesn't say of its examples, if it can be told from its settings."""
    name = manifest.settings["objective"]
    guesses = guessed_objectives(manifest.settings) if name in ("chat", "prompts", "preference", "tokens") else ()
    objective = next((guess for guess in guesses if not _differences(manifest, guess, tokenizer)), None)
    _warn_of_doubts(objective, cache, manifest, tokenizer)
    if objective:
        known = Shaping.of(objective, tokenizer)
        return dataclasses.replace(shaping, is_sequence=known.is_sequence, truncates=known.truncates)
    # The user gave a template, of which only a digest is stored, or wrote a subclass.
    is_rendered = "template" in manifest.settings
    return dataclasses.replace(shaping, is_sequence=is_rendered and not shaping.lacks_bos)


def _name_of(class_name: str) -> str | None:
    return next((name for name, path in named.OBJECTIVES.items() if path.endswith(f".{class_name}")), None)


def _objective_for(
    folder: str, manifest: Manifest, given: Objective | str | None, tokenizer: CachedTokenizer
) -> Objective:
    """The objective that was asked for, with what it leaves open filled in from the cache."""
    settings = manifest.settings
    if given is None or given == settings.get("objective"):
        fitting = (guess for guess in guessed_objectives(settings) if not _differences(manifest, guess, tokenizer))
        if found := next(fitting, None):
            return found
        raise CacheError(
            f"The cache in {folder} doesn't record all the settings of its objective, {settings.get('objective')!r}.",
            "Pass the objective that it was made with, as objective=.",
        )
    objective = named.objective_of(given)
    if isinstance(objective, Tokens):
        objective = objective._fitted_to_cache(settings)
    # It doesn't matter to a reader which field of the source was read.
    if (
        "field" in settings
        and "field" in declared.options_of(type(objective))
        and declared.is_at_default(objective, "field")
    ):
        return dataclasses.replace(objective, field=settings["field"])  # type: ignore[type-var]
    return objective


def _differences(manifest: Manifest, objective: Objective, tokenizer: Any) -> list[str]:
    """How the objective's tokens would differ from the cache's."""
    stored = {name: x for name, x in manifest.settings.items() if name.partition(".")[0] not in _OF_THE_SOURCE}
    try:
        now = objective.cache_key(tokenizer)
    except Error as error:  # Such as a chat objective with a tokenizer that has no template.
        return [error.cause.rstrip(".")]
    if stored.get("objective") != now.get("objective"):
        return comparing.differences({"objective": stored.get("objective")}, {"objective": now.get("objective")})
    return settings_changed(manifest, stored, now, lambda: objective.cache_key(tokenizer))
