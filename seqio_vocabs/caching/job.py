"""Builds or verifies the caches of the chosen Tasks."""

import contextlib
import dataclasses
import os
import warnings
from collections.abc import Iterator, Sequence

import seqio
import tensorflow as tf

from seqio_vocabs import storage
from seqio_vocabs.caching import selection
from seqio_vocabs.caching.lock import locked
from seqio_vocabs.caching.plan import Plan, make_plan
from seqio_vocabs.caching.sealing import seal
from seqio_vocabs.caching.staging import Staging, publish, recover, replaced_files, staging_for, writing
from seqio_vocabs.caching.verify import find_problems
from seqio_vocabs.data import cached
from seqio_vocabs.data.manifest import COMPLETED, FILE_NAME, Manifest, build_command
from seqio_vocabs.data.task import BatchedTask
from seqio_vocabs.errors import CacheError, DataError

_LISTED_PROBLEMS = 10


@dataclasses.dataclass(frozen=True)
class Request:
    """The command's flags, by their names."""

    output_cache_dir: str
    tasks: Sequence[str]
    excluded_tasks: Sequence[str]
    tasks_additional_cache_dirs: Sequence[str]
    pipeline_options: Sequence[str]
    overwrite: bool
    ignore_other_caches: bool
    min_shards: int | None
    max_shards: int | None
    tfds_data_dir: str | None
    # Those that registered the Tasks.
    flags: list[str]

    def folder_of(self, cache_name: str) -> str:
        folder = cached.folder_of(storage.absolute(self.output_cache_dir), cache_name)
        # A cache is built beside its place, which a link may put on another disk.
        return os.path.realpath(folder) if os.path.islink(folder) else folder

    def command(self, task_name: str, overwrite: bool = False) -> str:
        return build_command(task_name, self.output_cache_dir, self.flags, overwrite)


@dataclasses.dataclass(frozen=True)
class Outcome:
    name: str
    folder: str
    # What happened, as in "cached in".
    event: str
    manifest: Manifest | None


def build(request: Request) -> Iterator[Outcome]:
    """One Beam job writes all the caches that are missing."""
    from seqio_vocabs.caching.pipeline import Job  # Verifying needs no Beam.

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
        other = None if request.ignore_other_caches else _other_cache(name, request)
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


def _other_cache(name: str, request: Request) -> str | None:
    roots = [*seqio.get_global_cache_dirs(), *request.tasks_additional_cache_dirs]
    return next(filter(cached.is_complete, (cached.folder_of(storage.absolute(root), name) for root in roots)), None)


def _listed(problems: list[str]) -> str:
    more = len(problems) - _LISTED_PROBLEMS
    return "; ".join(problems[:_LISTED_PROBLEMS]) + (f"; and {more:,} more" if more > 0 else "")


def verify(request: Request) -> Iterator[Outcome]:
    """Reads every shard and source file. With no Task registered, it takes the caches that it finds."""
    tasks: dict[str, BatchedTask | None]
    if seqio.TaskRegistry.names():
        tasks = {t.recipe.cache_name: t for t in selection.select_tasks(request.tasks, request.excluded_tasks)}
    else:
        tasks = dict.fromkeys(selection.choose(_caches_in(request), request.tasks, request.excluded_tasks, "cache"))
    failures = []
    for name, task in tasks.items():
        try:
            yield _verified(name, task, request)
        except CacheError as error:
            failures.append(str(error))
    if failures:
        raise CacheError("\n".join(failures))


def _caches_in(request: Request) -> dict[str, list[str]]:
    root = storage.absolute(request.output_cache_dir).rstrip("/")
    names = [
        folder.removeprefix(root).strip("/").replace("/", ":")
        for folder, _, files in tf.io.gfile.walk(root)
        if {FILE_NAME, COMPLETED} & set(files) and "/." not in folder.removeprefix(root)
    ]
    if not any(names):
        raise CacheError(f"There is no cache in {root}. Give --output_cache_dir the folder above a Task's own.")
    return {name: [name] for name in sorted(names) if name}


def _verified(name: str, task: BatchedTask | None, request: Request) -> Outcome:
    folder = request.folder_of(name)
    if not cached.is_complete(folder) and not request.ignore_other_caches:
        folder = _other_cache(name, request) or folder
    manifest = Manifest.read(folder)
    flags = request.flags or (manifest.flags if manifest else None)
    root = folder.removesuffix(seqio.get_task_dir_from_name(name)) if folder != request.folder_of(name) else None
    command = build_command(task.name if task else name, root or request.output_cache_dir, flags, overwrite=True)
    if not cached.is_complete(folder):
        command = command if replaced_files(folder) else command.removesuffix(" --overwrite")
        raise CacheError(f"There is no complete cache in {folder}. Build it: {command}")
    if manifest is None:
        raise CacheError(f"The cache in {folder} has no manifest to verify it by. Rebuild it: {command}")
    if problems := find_problems(folder, manifest, task.recipe if task else None, thorough=True):
        raise CacheError(
            "\n".join([f"The cache in {folder} is wrong:", *(f"  {p}" for p in problems), f"Rebuild it: {command}"])
        )
    return Outcome(name, folder, "verified in", manifest)
