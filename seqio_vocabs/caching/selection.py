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
    members = {name: [name] for name in seqio.TaskRegistry.names()}
    if not members:
        raise CacheError("No Task is registered. Pass --gin_file or --module_import.")
    for name in seqio.MixtureRegistry.names():
        members[name] = [task.name for task in seqio.MixtureRegistry.get(name).tasks]
    tasks = list(map(seqio.TaskRegistry.get, choose(members, patterns, excluded, "Task or Mixture")))
    if stock := [task.name for task in tasks if not isinstance(task, BatchedTask)]:
        problem = f"Only seqio_cache_tasks can cache Tasks that add_task didn't make: {', '.join(stock)}."
        if patterns or len(stock) == len(tasks):
            raise CacheError(f"{problem} Use that, or leave them out with --excluded_tasks.")
        warnings.warn(f"{problem} They are left out.", stacklevel=2)
    by_cache: dict[str, BatchedTask] = {}
    for task in tasks:
        if isinstance(task, BatchedTask):
            first = by_cache.setdefault(task.recipe.cache_name, task)
            if not _share_tokens(first.recipe, task.recipe):
                raise CacheError(
                    f"The Tasks {first.name} and {task.name} share the cache {task.recipe.cache_name}, but differ in "
                    "their vocabulary, settings or source. Give each its own cache_name."
                )
    return list(by_cache.values())


def _share_tokens(one: Recipe, other: Recipe) -> bool:
    def facts(recipe: Recipe) -> tuple:
        sources = {split: recipe.source_names(split)[-1] for split in recipe.source.splits}
        return recipe.vocabulary.fingerprint, recipe.token_settings(), sources

    return one is other or facts(one) == facts(other)
