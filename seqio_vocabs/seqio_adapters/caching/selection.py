"""Which of the registered Tasks a command is about."""

import warnings
from collections.abc import Sequence

import seqio

from seqio_vocabs.cache.job.cacheable import Cacheable, FromRecipe
from seqio_vocabs.cache.job.request import Request, choose
from seqio_vocabs.cache.store.cache import is_complete
from seqio_vocabs.core.errors import CacheError
from seqio_vocabs.core.identity.comparing import as_json, without_defaults
from seqio_vocabs.seqio_adapters.caching.handwritten import Draw, FromTask
from seqio_vocabs.seqio_adapters.registering.handwritten import shaping_of
from seqio_vocabs.seqio_adapters.registering.task import BatchedTask
from seqio_vocabs.seqio_adapters.registering.view_task import ViewTask


def select_tasks(request: Request) -> list[Cacheable]:
    """One Task for each cache. A Mixture's name stands for its Tasks."""
    known = {name: seqio.TaskRegistry.get(name) for name in seqio.TaskRegistry.names()}
    if not known:
        raise CacheError(
            "No Task is registered.", "Pass --vocab, --data and --name, or --gin_file, or --module_import."
        )
    members = {name: [name] for name in known}
    for name in seqio.MixtureRegistry.names():
        for task in (mixed := seqio.MixtureRegistry.get(name).tasks):
            # A Mixture can hold a Task that isn't registered.
            known.setdefault(task.name, task)
            members.setdefault(task.name, [task.name])
        members[name] = [task.name for task in mixed]
    chosen = [known[name] for name in choose(members, request.tasks, request.excluded_tasks, "Task or Mixture")]
    return one_for_each_cache(chosen, request, were_named=bool(request.tasks))


def one_for_each_cache(tasks: Sequence[seqio.Task], request: Request, were_named: bool = True) -> list[Cacheable]:
    """A Task that can't be cached is an error if the user named it, and is otherwise left out with a warning."""
    by_cache: dict[str, Cacheable] = {}
    tasks = list(
        dict.fromkeys(x for task in tasks for x in (task.base_tasks if isinstance(task, ViewTask) else [task]))
    )
    drawn = [task for task in tasks if request.lengths and _needs_draws(task)]
    for task in drawn:
        if not task.supports_caching and is_complete(folder := request.folder_of(task.name)):
            raise CacheError(
                f"Task {task.name} has no CacheDatasetPlaceholder, so the cache in {folder} is of another Task by that "
                "name. Readers would take it in place of the draws.",
                "Move or remove that folder, or choose another --output_cache_dir.",
            )
    tasks = [task for task in tasks if task.supports_caching or task not in drawn]
    # A cache is made for the objective of its first Task, and the one that has its name comes first.
    for task in sorted(_cacheable(tasks, were_named), key=lambda task: task.name != task.cache_name):
        first = by_cache.setdefault(task.cache_name, task)
        if not _share_tokens(first, task):
            raise CacheError(
                f"The Tasks {first.name} and {task.name} share the cache {task.cache_name}, but differ in "
                "their vocabulary, settings or source.",
                "Give each its own cache_name.",
            )
    all_draws = (Draw(task, request.lengths or {}, number) for task in drawn for number in range(request.draws))
    return list((by_cache | {draw.cache_name: draw for draw in all_draws}).values())


def _is_handwritten(task: seqio.Task) -> bool:
    return not (isinstance(task, BatchedTask) and task._is_as_made)


def _needs_draws(task: seqio.Task) -> bool:
    if not _is_handwritten(task) or not task.source.caching_permitted:
        return False
    for one in FromTask(task), Draw(task, {}, 0):
        one.contents()  # Before tracing the steps changes any state of theirs.
    return not shaping_of(task, task.output_features) or not FromTask(task).shaping()


def _cacheable(tasks: Sequence[seqio.Task], were_named: bool) -> list[Cacheable]:
    cacheable = [task for task in tasks if task.supports_caching]
    others = [task for task in tasks if not task.supports_caching]
    for problem, is_permitted in ("no CacheDatasetPlaceholder", True), ("a source with caching_permitted=False", False):
        if names := ", ".join(task.name for task in others if task.source.caching_permitted == is_permitted):
            if were_named or not cacheable:
                raise CacheError(
                    f"These Tasks have {problem}: {names}.",
                    "Leave them out. The command's flag for that is --excluded_tasks."
                    + (" Or, for a deterministic dataset, give the lengths to cache them at." if is_permitted else ""),
                )
            warnings.warn(f"These Tasks have {problem}: {names}. They are left out.", stacklevel=3)
    return [
        FromTask(task) if _is_handwritten(task) else FromRecipe(task.recipe, task.recipe.vocabulary._engine)
        for task in cacheable
    ]


def _share_tokens(one: Cacheable, other: Cacheable) -> bool:
    def identity(task: Cacheable) -> tuple:
        contents, sources = task.contents(), {split: task.source.names(split)[-1] for split in task.source.splits}
        return (
            contents.fingerprint,
            as_json([without_defaults(contents.settings), without_defaults(contents.source_code)]),
            sources,
        )

    return one is other or identity(one) == identity(other)
