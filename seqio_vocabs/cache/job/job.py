"""Builds the caches of the chosen Tasks."""

import contextlib
import dataclasses
import itertools
import logging
import os
import signal
import threading
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from seqio_vocabs.cache.job import local
from seqio_vocabs.cache.job.adding_columns import add_columns
from seqio_vocabs.cache.job.cacheable import Cacheable, FromRecipe
from seqio_vocabs.cache.job.columns import check_names
from seqio_vocabs.cache.job.plan import Plan, make_plan, watching_state
from seqio_vocabs.cache.job.request import Outcome, Request
from seqio_vocabs.cache.job.rerunning import rerun_problems
from seqio_vocabs.cache.job.sealing import seal
from seqio_vocabs.cache.job.source_files import resumed
from seqio_vocabs.cache.job.verify import cache_problems, source_problems
from seqio_vocabs.cache.recipes.finding import advice_on_new_files
from seqio_vocabs.cache.store import cache
from seqio_vocabs.cache.store.columns import BUILT_IN, Columns
from seqio_vocabs.cache.store.indexing import add_index, index_problems
from seqio_vocabs.cache.store.lock import check_leases, locked
from seqio_vocabs.cache.store.manifest import Manifest
from seqio_vocabs.cache.store.staging import Staging, publish, recover, replaced_files, staging_for, writing
from seqio_vocabs.core import storage
from seqio_vocabs.core.errors import CacheError, DataError
from seqio_vocabs.core.identity import comparing
from seqio_vocabs.core.identity.comparing import as_json
from seqio_vocabs.core.identity.walk import is_closed
from seqio_vocabs.core.silence import without_logging
from seqio_vocabs.core.text import visible
from seqio_vocabs.sources.readers import ids

_SHOWN_IDS = 100
# Writes all the shards of some plans, each into its staging folder.
Runner = Callable[[Mapping[Staging, Plan]], None]


def build(request: Request, tasks: Sequence[Cacheable]) -> Iterator[Outcome]:
    """Writes all the caches and indexes that are missing, in one job."""
    if taken := [name for name in request.columns if name in BUILT_IN and name != "record"]:
        raise DataError(
            f"Every cache has a column {taken[0]!r} of its own.",
            "Leave it out, or give your field another name with preprocess. To give an earlier release's cache only "
            "the built-in columns, name the column record.",
        )
    names, folders = check_names(request.columns), []
    for outcome in _build(request, [task.storing(names) for task in tasks], _runner(request)):
        yield outcome
        folders.append(outcome.folder)
        # The workers may have run on other machines, so what they had to say of the records comes from the manifest.
        remarks: dict[str, str] = {}
        for split in outcome.manifest.splits.values() if outcome.manifest else ():
            remarks = split.remarks | remarks
        for remark in remarks.values():
            warnings.warn(remark, stacklevel=1)
    if request.columns:
        _check_stored(request.columns, folders)


def _check_stored(names: Sequence[str], folders: Sequence[str]) -> None:
    """Only all the records show that none has a field, and by then the cache is worth keeping."""
    found = {folder: Columns.read(folder) for folder in folders}
    for name in names:
        lacking = [folder for folder, columns in found.items() if not columns or name not in columns.types]
        cause = f"No record of the cache in {', '.join(lacking)} has a field {name!r}, so it has no such column."
        if len(lacking) == len(folders):
            raise DataError(
                cause,
                "Check the name, and run this again: the tokens are kept. A hand-written Task must have it among its "
                "cached features, and a Task with a seqio.DataSource among its keep_fields.",
            )
        if lacking:
            warnings.warn(cause, stacklevel=1)


def _runner(request: Request) -> Runner:
    if not request.pipeline_options:
        return lambda plans: local.run(plans, request.workers or storage.count_cores())
    # Beam warns of each cloud library that it doesn't find, and so gives the root logger a handler.
    handlers = list(logging.root.handlers)
    try:
        with without_logging():
            from seqio_vocabs.cache.job.beam_job import Job
    except ImportError as error:
        raise CacheError(
            f"--pipeline_options needs Apache Beam ({error}).",
            "Install the extra seqio-vocabs[cache], or leave that option out to run on this machine.",
        ) from None
    finally:
        logging.root.handlers[:] = handlers
    return Job(request.pipeline_options).run


class _Terminated(KeyboardInterrupt):
    """SIGTERM has come, as it does before a machine is preempted."""


@contextlib.contextmanager
def _tidying_up_at_sigterm() -> Iterator[None]:
    """Makes SIGTERM unwind the job as Ctrl-C does, and only then end the process. A user's own handler stays."""

    def interrupt(*_: Any) -> None:
        raise _Terminated

    if threading.current_thread() is not threading.main_thread() or signal.getsignal(signal.SIGTERM) != signal.SIG_DFL:
        yield
        return
    signal.signal(signal.SIGTERM, interrupt)
    try:
        yield
    except _Terminated:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        signal.raise_signal(signal.SIGTERM)
        raise  # The first process of a container isn't ended by that.
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)


def _build(request: Request, tasks: Sequence[Cacheable], run: Runner) -> Iterator[Outcome]:
    plans: dict[Staging, Plan] = {}
    with _tidying_up_at_sigterm(), contextlib.ExitStack() as locks, storage.sharing_listings():
        for task in tasks:
            folder = request.folder_of(task.cache_name)
            locks.enter_context(locked(folder))
            with writing(folder):
                recover(folder)
            existing, needs_index = _existing(task, request)
            own = existing.manifest if existing and existing.folder == folder else None
            if own and (manifest := task.with_present_steps(own)) != own:
                with writing(folder):
                    manifest.write(folder)
            if existing:
                added = ["indexed"] if needs_index else []
                with writing(folder):
                    if needs_index:
                        add_index(folder, request.command(task.name, overwrite=True))
                    added += ["with its columns"] if own and add_columns(folder, manifest, task, request) else []
                event = f"already cached, and now {' and '.join(added)}, in"
                yield dataclasses.replace(existing, event=event) if added else existing
            else:
                task = _with_columns_of(folder, task)
                plan = make_plan(task, request.min_shards, request.max_shards, request.tfds_data_dir)
                _check_replaceable(folder, plan, request)
                _warn_of_closed_objects(task)
                _show_first_document(plan)
                plans[staging_for(folder, plan.key())] = plan
        for staging in plans:
            with writing(staging.folder):
                staging.prepare()
                plans[staging] = resumed(plans[staging], staging)
        earlier = {staging: staging.list_receipts() for staging in plans}
        with contextlib.ExitStack() as watches:
            for staging, plan in plans.items():
                watches.enter_context(watching_state(plan))
                watches.enter_context(staging.in_use())
            if plans:
                run(plans)
        yield from _put_in_place(plans, earlier, request)


def _with_columns_of(folder: str, task: Cacheable) -> Cacheable:
    """A cache that replaces another keeps its columns, which Views may use."""
    present, asked = cache.is_complete(folder) and Columns.read(folder), {name.lower() for name in task.stored_fields}
    more = [name for name in present.types if name.lower() not in asked and name not in BUILT_IN] if present else []
    return task.storing([*task.stored_fields, *more]) if more else task


def _put_in_place(plans: dict[Staging, Plan], earlier: dict[Staging, set[Any]], request: Request) -> Iterator[Outcome]:
    # One Task's empty split mustn't cost the others their caches.
    failures = []
    for staging, plan in plans.items():
        folder = request.folder_of(plan.task.cache_name)
        try:
            with writing(folder):
                manifest = seal(plan, staging, request.flags or [])
                shards = {shard.name for split in manifest.splits.values() for shard in split.shards}
                kept = sum(os.path.basename(file.path) in shards for file in earlier[staging] & staging.list_receipts())
                check_leases()
                publish(staging, folder)
        except DataError as error:
            failures.append(error)
            continue
        event = f"cached, keeping {kept:,} finished shard{'s' if kept > 1 else ''}, in" if kept else "cached in"
        yield Outcome(plan.task.cache_name, folder, event, manifest)
    if failures:
        raise DataError(" ".join(map(str, failures)))


def _existing(task: Cacheable, request: Request) -> tuple[Outcome | None, bool]:
    """The cache that makes building one needless, and whether it needs an index.

    One that doesn't fit is an error, unless it is to be replaced.
    """
    folder = own_folder = request.folder_of(task.cache_name)
    if cache.is_complete(folder):
        if request.overwrite:
            return None, False
        hint = f"Rebuild it: {request.command(task.name, overwrite=True)}"
    elif other := request.other_cache(task.cache_name):
        folder, hint = (
            other,
            f"Build one in {request.output_cache_dir}: {request.command(task.name)} --ignore_other_caches",
        )
        if request.overwrite:
            raise CacheError(f"The cache of {task.name} is in {folder}, which --overwrite leaves alone.", hint)
    else:
        return None, False
    manifest, needs_index = Manifest.read(folder), folder == own_folder and index_problems(folder) != []
    if manifest is None:
        warnings.warn(f"The cache in {folder} has no manifest, so nothing shows that it fits. {hint}", stacklevel=2)
    else:
        task.read_as(manifest)
        changes, unreadable = source_problems(manifest, task, thorough=False)
        # An index is made of the shards alone, so the source may be long gone.
        problems = (
            cache_problems(folder, manifest, task, thorough=False) + changes + ([] if needs_index else unreadable)
        )
        if not problems and not unreadable:
            problems = rerun_problems(folder, manifest, task, thorough=False)
        if problems:
            lost = " and ".join(repr(split) for split in manifest.splits if split not in task.source.splits)
            loss = (
                f"Rebuilding it would remove its split {lost}, which this Task lacks. To keep that, cache this under "
                "another name, or give the Task that split too. "
            )
            raise CacheError(
                f"The cache in {folder} doesn't fit Task {task.name}: "
                f"{comparing.listed(list(dict.fromkeys(problems)))}.",
                advice_on_new_files(task.name, problems) + (loss if lost else "") + hint,
            )
        for doubt in *unreadable, *task.doubts(manifest):
            warnings.warn(f"The cache in {folder} may be out of date: {doubt}. {hint}", stacklevel=2)
    return Outcome(task.cache_name, folder, "already cached in", manifest), needs_index


def _show_first_document(plan: Plan) -> None:
    """A file of ids doesn't say which tokenizer made it, so only a person can tell that the vocabulary is right."""
    task, (split, planned) = plan.task, next(iter(plan.splits.items()))
    if isinstance(task, FromRecipe) and task.notes_records and planned.parts[0].format in ids.FORMATS:
        records = itertools.islice(task.source.records(split), 2)  # llm.c puts an EOS first.
        document: list[int] = next((x for record in records for x in record.values() if len(x) > 1), [])
        text = visible(task.recipe.tokenizer.decode(document[:_SHOWN_IDS], truncate_at_eos=False))
        logging.getLogger("seqio_vocabs").warning("With this vocabulary, %s begins: %s", planned.parts[0].path, text)


def _warn_of_closed_objects(task: Cacheable) -> None:
    contents = task.contents()
    settings = as_json(contents.settings | contents.source_code)
    if closed := [f"{name} is {value}" for name, value in settings.items() if is_closed(value)]:
        warnings.warn(
            f"The cache of Task {task.name} can't see inside an object that its code uses, and so won't notice when "
            f"that changes: {comparing.listed(closed)}. Give the step or the object a `fingerprint`, as in "
            "step.fingerprint = 'v1', and change that whenever its results change.",
            stacklevel=3,
        )


def _check_replaceable(folder: str, plan: Plan, request: Request) -> None:
    """Data in TFRecords is often named as a cache's shards are."""
    task, names = plan.task.name, replaced_files(folder)
    if not names:
        return
    replaced = {_resolved(os.path.join(folder, name)) for name in names}
    for file in (file for split in plan.splits.values() for file in split.files):
        if _resolved(file.path) in replaced:
            raise CacheError(
                f"The cache of {task} would replace its source file {file.path}.", "Choose another --output_cache_dir."
            )
    if not request.overwrite:
        more = f" and {len(names) - 1:,} more" if names[1:] else ""
        raise CacheError(
            f"{folder} holds no complete cache, but files that one would replace: {names[0]}{more}.",
            f"Choose another --output_cache_dir, or replace them: {request.command(task, overwrite=True)}",
        )


def _resolved(path: str) -> str:
    path = path.removeprefix("file://")
    return path if "://" in path else os.path.realpath(path)
