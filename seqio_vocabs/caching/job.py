"""Builds the caches of the chosen Tasks."""

import contextlib
import os
import warnings
from collections.abc import Iterator

from seqio_vocabs.caching import selection
from seqio_vocabs.caching.lock import locked
from seqio_vocabs.caching.pipeline import Job
from seqio_vocabs.caching.plan import Plan, make_plan
from seqio_vocabs.caching.request import Outcome, Request
from seqio_vocabs.caching.sealing import seal
from seqio_vocabs.caching.staging import Staging, publish, recover, replaced_files, staging_for, writing
from seqio_vocabs.caching.verify import find_problems
from seqio_vocabs.data import cached
from seqio_vocabs.data.manifest import Manifest
from seqio_vocabs.data.task import BatchedTask
from seqio_vocabs.errors import CacheError, DataError

_LISTED_PROBLEMS = 10


def build(request: Request) -> Iterator[Outcome]:
    """One Beam job writes all the caches that are missing."""
    tasks = selection.select_tasks(request.tasks, request.excluded_tasks)
    job = Job(request.pipeline_options)
    plans: dict[Staging, Plan] = {}
    with contextlib.ExitStack() as locks:
        for task in tasks:
            folder = request.folder_of(task.recipe.cache_name)
            locks.enter_context(locked(folder))
            with writing(folder):
                recover(folder)
            if existing := _existing(task, request):
                yield existing
                continue
            plan = make_plan(task.recipe, request.min_shards, request.max_shards, request.tfds_data_dir)
            _check_replaceable(folder, plan, request)
            plans[staging_for(folder, plan.key())] = plan
        for staging in plans:
            with writing(staging.folder):
                staging.prepare()
        earlier = {staging: staging.list_receipts() for staging in plans}
        if plans:
            job.run(plans)
        # One Task's empty split mustn't cost the others their caches.
        failures = []
        for staging, plan in plans.items():
            folder = request.folder_of(plan.recipe.cache_name)
            try:
                with writing(folder):
                    manifest = seal(plan, staging, request.flags)
                    shards = [shard.name for split in manifest.splits.values() for shard in split.shards]
                    kept = len(earlier[staging] & staging.list_receipts(shards))
                    publish(staging, folder)
            except DataError as error:
                failures.append(error)
                continue
            event = f"cached, keeping {kept:,} finished shard{'s' * (kept > 1)}, in" if kept else "cached in"
            yield Outcome(plan.recipe.cache_name, folder, event, manifest)
        if failures:
            raise DataError(" ".join(map(str, failures)))


def _existing(task: BatchedTask, request: Request) -> Outcome | None:
    """The cache that makes building one needless. One that doesn't fit is an error, unless it is to be replaced."""
    name = task.recipe.cache_name
    folder = request.folder_of(name)
    if cached.is_complete(folder):
        if request.overwrite:
            return None
        mend = f"Rebuild it: {request.command(task.name, overwrite=True)}"
    else:
        other = request.other_cache(name)
        if other is None:
            return None
        folder, mend = (
            other,
            f"Build one in {request.output_cache_dir}: {request.command(task.name)} --ignore_other_caches",
        )
        if request.overwrite:
            raise CacheError(f"The cache of {task.name} is in {folder}, which --overwrite leaves alone. {mend}")
    manifest = Manifest.read(folder)
    if manifest is None:
        warnings.warn(f"The cache in {folder} has no manifest, so nothing shows that it fits. {mend}", stacklevel=2)
    elif problems := find_problems(folder, manifest, task.recipe, thorough=False):
        raise CacheError(f"The cache in {folder} doesn't fit Task {task.name}: {_listed(problems)}. {mend}")
    return Outcome(name, folder, "already cached in", manifest)


def _check_replaceable(folder: str, plan: Plan, request: Request) -> None:
    """Data in TFRecords is often named as a cache's shards are."""
    task, names = plan.recipe.name, replaced_files(folder)
    if not names:
        return
    replaced = {_resolved(os.path.join(folder, name)) for name in names}
    for file in (file for split in plan.splits.values() for file in split.files):
        if _resolved(file.path) in replaced:
            raise CacheError(
                f"The cache of {task} would replace its source file {file.path}. Choose another --output_cache_dir."
            )
    if not request.overwrite:
        more = f" and {len(names) - 1:,} more" if names[1:] else ""
        raise CacheError(
            f"{folder} holds no complete cache, but files that one would replace: {names[0]}{more}. "
            f"Choose another --output_cache_dir, or replace them: {request.command(task, overwrite=True)}"
        )


def _resolved(path: str) -> str:
    path = path.removeprefix("file://")
    return path if "://" in path else os.path.realpath(path)


def _listed(problems: list[str]) -> str:
    more = len(problems) - _LISTED_PROBLEMS
    return "; ".join(problems[:_LISTED_PROBLEMS]) + (f"; and {more:,} more" if more > 0 else "")
