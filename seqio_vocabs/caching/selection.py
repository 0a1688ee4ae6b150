"""Which of the registered Tasks a command is about."""

import re
import warnings
from collections.abc import Collection, Sequence

import seqio

from seqio_vocabs.data.task import BatchedTask, Recipe
from seqio_vocabs.errors import CacheError


def matching(pattern: str, names: Collection[str]) -> list[str]:
    try:
        return [name for name in names if name == pattern or re.fullmatch(pattern, name)]
    except re.error as error:
        raise CacheError(f"{pattern!r} isn't a regular expression ({error}). For any text, write .*") from None


def choose(members: dict[str, list[str]], patterns: Sequence[str], excluded: Sequence[str], kind: str) -> list[str]:
    """`members` holds what each name stands for. Without `patterns`, all are meant."""
    chosen: dict[str, None] = {}
    for pattern in patterns or [".*"]:
        if not (names := matching(pattern, members)):
            raise CacheError(f"No {kind} matches {pattern!r}. Give --tasks one of {', '.join(sorted(members))}.")
        chosen |= {member: None for name in names for member in members[name]}
    unwanted = {member for pattern in excluded for name in matching(pattern, members) for member in members[name]}
    if not chosen.keys() - unwanted:
        raise CacheError(f"--excluded_tasks leaves no {kind}. Exclude fewer.")
    return [name for name in chosen if name not in unwanted]


def select_tasks(patterns: Sequence[str], excluded: Sequence[str]) -> list[BatchedTask]:
    """One Task for each cache. A Mixture's name stands for its Tasks."""
    known = {name: seqio.TaskRegistry.get(name) for name in seqio.TaskRegistry.names()}
    if not known:
        raise CacheError("No Task is registered. Pass --gin_file or --module_import.")
    members = {name: [name] for name in known}
    for name in seqio.MixtureRegistry.names():
        for task in (mixed := seqio.MixtureRegistry.get(name).tasks):
            # A Mixture can hold a Task that isn't registered.
            known.setdefault(task.name, task)
            members.setdefault(task.name, [task.name])
        members[name] = [task.name for task in mixed]
    chosen = [known[name] for name in choose(members, patterns, excluded, "Task or Mixture")]
    by_cache: dict[str, BatchedTask] = {}
    for task in _cacheable(chosen, were_named=bool(patterns)):
        first = by_cache.setdefault(task.recipe.cache_name, task)
        if not _share_tokens(first.recipe, task.recipe):
            raise CacheError(
                f"The Tasks {first.name} and {task.name} share the cache {task.recipe.cache_name}, but differ in "
                "their vocabulary, settings or source. Give each its own cache_name."
            )
    return list(by_cache.values())


def _cacheable(tasks: list[seqio.Task], were_named: bool) -> list[BatchedTask]:
    ours = [task for task in tasks if isinstance(task, BatchedTask)]
    cacheable = [task for task in ours if task.source.caching_permitted]
    for problem, names in (
        ("Only seqio_cache_tasks can cache Tasks that add_task didn't make", [t.name for t in tasks if t not in ours]),
        ("These Tasks have a source with caching_permitted=False", [t.name for t in ours if t not in cacheable]),
    ):
        if names and (were_named or not cacheable):
            raise CacheError(f"{problem}: {', '.join(names)}. Leave them out with --excluded_tasks.")
        if names:
            warnings.warn(f"{problem}: {', '.join(names)}. They are left out.", stacklevel=3)
    return cacheable


def _share_tokens(one: Recipe, other: Recipe) -> bool:
    def facts(recipe: Recipe) -> tuple:
        sources = {split: recipe.source_names(split)[-1] for split in recipe.source.splits}
        return recipe.vocabulary.fingerprint, recipe.token_settings(), sources

    return one is other or facts(one) == facts(other)
