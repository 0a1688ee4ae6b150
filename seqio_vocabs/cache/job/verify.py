"""Compares a cache with its manifest, its source and its Task."""

import os
import warnings
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from seqio_vocabs.cache.job.cacheable import Cacheable
from seqio_vocabs.cache.job.request import Outcome, Request, choose
from seqio_vocabs.cache.job.rerunning import rerun_problems
from seqio_vocabs.cache.recipes.finding import advice_on_new_files, differences
from seqio_vocabs.cache.store import cache, draws
from seqio_vocabs.cache.store.columns import Columns
from seqio_vocabs.cache.store.indexing import index_problems
from seqio_vocabs.cache.store.manifest import COMPLETED, FILE_NAME, Manifest, Split, build_command, source_blocks
from seqio_vocabs.cache.store.staging import replaced_files
from seqio_vocabs.core import storage
from seqio_vocabs.core.errors import CacheError, expected_errors, recover
from seqio_vocabs.sources import holdout
from seqio_vocabs.sources.files import Files
from seqio_vocabs.sources.part import ReadOptions
from seqio_vocabs.sources.selection import Selection
from seqio_vocabs.sources.source import Source


def verify(request: Request, chosen: Sequence[Cacheable]) -> Iterator[Outcome]:
    """Reads every shard and source file. With no Task, it takes the caches that it finds."""
    tasks: dict[str, Cacheable | None] = {task.cache_name: task for task in chosen}
    tasks = tasks or dict.fromkeys(choose(_caches_in(request), request.tasks, request.excluded_tasks, "cache"))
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
        for folder, files in storage.walk(root)
        if {FILE_NAME, COMPLETED} & set(files) and "/." not in folder.removeprefix(root)
    ]
    if not any(names):
        raise CacheError(f"There is no cache in {root}.", "Give --output_cache_dir the folder above a Task's own.")
    return {name: [name] for name in sorted(names) if name}


def _verified(name: str, task: Cacheable | None, request: Request) -> Outcome:
    folder = request.folder_of(name)
    if not cache.is_complete(folder):
        folder = request.other_cache(name) or folder
    manifest = Manifest.read(folder)
    flags = request.flags or (manifest.flags if manifest else None)
    root = folder.removesuffix(cache.folder_of("", name)) if folder != request.folder_of(name) else None
    command = build_command(
        task.name if task and not draws.flags_for(name) else name,
        root or request.output_cache_dir,
        flags,
        overwrite=True,
    )
    if not cache.is_complete(folder):
        command = command if replaced_files(folder) else command.removesuffix(" --overwrite")
        raise CacheError(f"There is no complete cache in {folder}.", f"Build it: {command}")
    if manifest is None:
        raise CacheError(f"The cache in {folder} has no manifest to verify it by.", f"Rebuild it: {command}")
    if task:
        task.read_as(manifest)
    changes, unreadable = source_problems(manifest, task, thorough=True)
    problems = cache_problems(folder, manifest, task, thorough=True) + changes + unreadable
    if task and not problems:
        problems = rerun_problems(folder, manifest, task, thorough=True)
    of_index = index_problems(folder)
    if problems or of_index:
        hint = (
            f"Rebuild it: {command}" if problems else f"Build the index again: {command.removesuffix(' --overwrite')}"
        )
        listed = (f"  {problem}" for problem in problems + (of_index or []))
        raise CacheError(
            "\n".join([f"The cache in {folder} is wrong:", *listed, advice_on_new_files(name, problems) + hint])
        )
    if (columns := Columns.read(folder)) and (problems := columns.problems(folder)):
        raise CacheError(
            f"{problems[0]}.", f"Store the columns again: {command.removesuffix(' --overwrite')} --columns record"
        )
    for doubt in task.doubts(manifest) if task else ():
        warnings.warn(f"The cache in {folder} may be out of date: {doubt}. Rebuild it: {command}", stacklevel=2)
    return Outcome(name, folder, "verified in", manifest)


def cache_problems(folder: str, manifest: Manifest, task: Cacheable | None, thorough: bool) -> list[str]:
    """Unless `thorough`, shards are judged by their sizes."""
    problems = differences(task.contents(), task.source, manifest, task.source.splits) if task else []
    problems += filter(None, [cache.stamp_problem(folder, manifest)])
    for name, checksum in manifest.tokenizer_checksums().items():
        problems += filter(None, [cache.content_problem(os.path.join(folder, name), checksum)])
    for name, split in manifest.splits.items():
        problems += _shard_problems(folder, name, split, thorough)
    return problems


def source_problems(manifest: Manifest, task: Cacheable | None, thorough: bool) -> tuple[list[str], list[str]]:
    """What has changed in the source, and what of it can't be read. Without a Task, the manifest names the source."""
    changes: list[str] = []
    unreadable = []
    if task:
        task.contents()  # Before the user's code runs, and changes any state of its own.
    for name, split in manifest.splits.items():
        if task is None or name in task.source.splits:
            try:
                changes += _file_problems(
                    split.files, _files_now(name, manifest, task.source if task else None), thorough
                )
                if task and split.first_records not in (None, task.source.first_records_digest(name)):
                    changes.append(f"the first records of {name!r} have changed, or come in another order each time")
            except expected_errors() as error:
                unreadable.append(f"the source of {name!r} can't be read ({recover(error)})")
    return changes, unreadable


def _shard_problems(folder: str, name: str, split: Split, thorough: bool) -> Iterator[str]:
    expected = dict(split.summaries)
    sized = cache.size_problems(folder, split.shards)
    for shard, problem in zip(split.shards, sized, strict=True):
        if problem:
            yield problem
        elif thorough:
            expected[shard.name] = shard.sha256
    with ThreadPoolExecutor(storage.count_cores()) as pool:
        paths = [os.path.join(folder, file) for file in expected]
        yield from filter(None, pool.map(cache.content_problem, paths, expected.values()))
    # SeqIO's own reader takes every file that is named like a shard.
    prefix, listed = cache.shard_prefix(name), {shard.name for shard in split.shards}
    for file in storage.list_names(folder):
        if file.startswith(f"{prefix}-") and file not in listed:
            yield f"{os.path.join(folder, file)} isn't part of this cache"


def _files_now(split: str, manifest: Manifest, source: Source | None) -> list[storage.FileInfo]:
    recorded = manifest.splits[split]
    if source is None and "format" in manifest.settings:
        settings, patterns = manifest.settings, {name: cached.source[-1] for name, cached in manifest.splits.items()}
        if "holdout" in settings:
            patterns.pop(holdout.VALIDATION, None)
        known = {name: settings[name] for name in ("format", "holdout", "subset", "all_files") if name in settings}
        source = Files(patterns, Selection({}), ReadOptions(**known))
        source.cached_files = [file["path"] for file in recorded.files]
    if source is None:
        return list(filter(None, storage.stat_all([file["path"] for file in recorded.files])))
    return source.files_of(source.list_parts(split))


def _file_problems(
    recorded: Sequence[dict[str, Any]], files: Sequence[storage.FileInfo], thorough: bool
) -> Iterator[str]:
    """Unless `thorough`, a file is read only if its file system says that it may have been written to."""
    then = {file["path"]: file for file in recorded}
    if [os.path.basename(file["path"]) for file in recorded] == [os.path.basename(file.path) for file in files]:
        # The project may have moved.
        then = {file.path: old for file, old in zip(files, recorded, strict=True)}
    for path in sorted(then.keys() - {file.path for file in files}):
        yield f"the source file {path} " + ("is no longer one of the split's" if storage.exists(path) else "is gone")

    def problem(file: storage.FileInfo) -> str | None:
        if (old := then.get(file.path)) is None:
            return "is new"
        if file.size != old["bytes"]:
            return f"has changed: {file.size:,} bytes, not {old['bytes']:,}"
        checksums = list(zip(source_blocks(file.size), old["sha256"], strict=False))
        if thorough and checksums:
            is_same = storage.fits_checksums(file, checksums)
        else:
            is_same = storage.has_same_bytes(file._replace(version=tuple(old.get("version", ()))), file, checksums)
        return None if is_same else "has changed: its checksum differs"

    with ThreadPoolExecutor(storage.count_cores()) as pool:
        problems = list(pool.map(problem, files))
    yield from (f"the source file {file.path} {found}" for file, found in zip(files, problems, strict=True) if found)
