"""Compares a cache with its manifest, its source and its Task."""

import itertools
import os
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import seqio
import tensorflow as tf

from seqio_vocabs import storage
from seqio_vocabs.caching import checksums, selection
from seqio_vocabs.caching.checksums import SourceFile
from seqio_vocabs.caching.plan import files_of, list_parts
from seqio_vocabs.caching.request import Outcome, Request
from seqio_vocabs.caching.staging import replaced_files
from seqio_vocabs.data import cached
from seqio_vocabs.data.manifest import COMPLETED, FILE_NAME, Manifest, Split, build_command
from seqio_vocabs.data.readers import Reading
from seqio_vocabs.data.sources import FileSource
from seqio_vocabs.data.task import BatchedTask, Recipe
from seqio_vocabs.errors import CacheError, DataError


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
    if not cached.is_complete(folder):
        folder = request.other_cache(name) or folder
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


def find_problems(folder: str, manifest: Manifest, recipe: Recipe | None, thorough: bool) -> list[str]:
    """Unless `thorough`, files are judged by their names and sizes. Without a Task, the manifest names the source."""
    problems = recipe.differences(manifest, tuple(recipe.source.splits)) if recipe else []
    problems += filter(None, [cached.stamp_problem(folder, manifest)])
    for name, split in manifest.splits.items():
        problems += _shard_problems(folder, name, split, thorough)
        if recipe is None or name in recipe.source.splits:
            try:
                problems += _source_problems(split.files, _files_now(name, manifest, recipe), thorough)
            except DataError as error:
                problems.append(f"the source of {name!r} can't be read ({error})")
    return problems


def _shard_problems(folder: str, name: str, split: Split, thorough: bool) -> Iterator[str]:
    expected = dict(split.summaries)
    for shard in split.shards:
        if problem := cached.size_problem(folder, shard):
            yield problem
        elif thorough:
            expected[shard.name] = shard.sha256
    with ThreadPoolExecutor(checksums.count_cores()) as pool:
        paths = [os.path.join(folder, file) for file in expected]
        yield from filter(None, pool.map(_content_problem, paths, expected.values()))
    # SeqIO's own reader takes every file that is named like a shard.
    prefix, listed = seqio.get_cached_tfrecord_prefix("", name), {shard.name for shard in split.shards}
    for file in sorted(tf.io.gfile.listdir(folder)):
        if file.startswith(f"{prefix}-") and file not in listed:
            yield f"{os.path.join(folder, file)} isn't part of this cache"


def _content_problem(path: str, checksum: str) -> str | None:
    if not tf.io.gfile.exists(path):
        return f"{path} is missing"
    return None if checksums.sha256(path) == checksum else f"{path} is altered: its checksum differs"


def _files_now(split: str, manifest: Manifest, recipe: Recipe | None) -> list[SourceFile]:
    recorded = manifest.splits[split]
    if recipe:
        source = recipe.source
    elif "format" in manifest.settings:
        source = FileSource({split: recorded.source[-1]}, Reading({}), manifest.settings["format"], False)
    else:
        return [checksums.stat(file["path"]) for file in recorded.files]
    return files_of(source, list_parts(source, split))


def _source_problems(recorded: Sequence[dict[str, Any]], files: Sequence[SourceFile], thorough: bool) -> Iterator[str]:
    then = {file["path"]: file for file in recorded}
    if [os.path.basename(file["path"]) for file in recorded] == [os.path.basename(file.path) for file in files]:
        # The project may have moved.
        then = {file.path: old for file, old in zip(files, recorded, strict=True)}
    yield from (f"the source file {path} is gone" for path in sorted(then.keys() - {file.path for file in files}))
    same_size = []
    for file in files:
        if file.path not in then:
            yield f"the source file {file.path} is new"
        elif file.size != (size := then[file.path]["bytes"]):
            yield f"the source file {file.path} has changed: {file.size:,} bytes, not {size:,}"
        elif thorough:
            same_size.append(file)
    found = iter(checksums.of_blocks(checksums.blocks(same_size), checksums.count_cores()))
    for file in same_size:
        if list(itertools.islice(found, len(checksums.block_starts(file.size)))) != then[file.path]["sha256"]:
            yield f"the source file {file.path} has changed: its checksum differs"
