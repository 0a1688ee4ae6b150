"""Finds a Task's cache, and checks all of it that can be checked without opening the source."""

import contextlib
import logging
import os
import warnings
from collections.abc import Callable, Sequence
from typing import NamedTuple

from seqio_vocabs.cache.recipes.recipe import Recipe
from seqio_vocabs.cache.store.cache import CachedSplit, folder_of, is_complete, stamp_problem
from seqio_vocabs.cache.store.manifest import MODULE_FLAGS, Manifest, build_command
from seqio_vocabs.core import storage
from seqio_vocabs.core.errors import CacheError, DataError
from seqio_vocabs.core.identity import comparing
from seqio_vocabs.core.identity.comparing import Settings
from seqio_vocabs.core.text import visible
from seqio_vocabs.migrations.caches import doubts_about_release, settings_changed
from seqio_vocabs.sources.files import Files
from seqio_vocabs.sources.source import Source

_log = logging.getLogger("seqio_vocabs")


class Contents(NamedTuple):
    """What a Task would put in a cache, as its manifest has it."""

    fingerprint: str
    vocabulary: str
    # The settings that decide the tokens, and the description of the source's code, from before any of it ran.
    settings: Settings
    source_code: Settings
    # Gives those two again.
    describe: Callable[[], tuple[Settings, Settings]]


def find_cache(names: Sequence[str], roots: Sequence[str]) -> tuple[str, str] | None:
    """The root and the folder of the first complete cache with one of the names."""
    for name in dict.fromkeys(names):
        for root in roots:
            try:
                if is_complete(folder_of(root, name)):
                    return root, folder_of(root, name)
            except PermissionError as error:  # The folders are often shared, and SeqIO goes on too.
                _log.warning("Task %s: can't look in %s: %s", name, root, storage.reason(error))
            except OSError as error:
                cause = f"Task {name}: can't look in {root}: {storage.reason(error)}."
                raise CacheError(cause, storage.advice(error)) from None
    return None


def cached_settings(names: Sequence[str], roots: Sequence[str]) -> Settings:
    """Those of the first cache with one of the names. What is wrong with a cache is reported when it is read."""
    with contextlib.suppress(CacheError, OSError):
        if (found := find_cache(names, roots)) and (manifest := Manifest.read(found[1])):
            return manifest.settings
    return {}


def no_cache(
    task_name: str,
    roots: Sequence[str],
    instead: str = "Turn use_cached off, or build it",
    flags: list[str] | None = None,
) -> CacheError:
    anywhere = "any folder: name one with seqio.add_global_cache_dirs or T5X's --seqio_additional_cache_dirs"
    for root in roots:
        try:
            is_complete(folder_of(root, task_name))
        except PermissionError as error:
            cause = f"Task {task_name} has no cache that can be read. Can't look in {root}: {storage.reason(error)}."
            return CacheError(cause, storage.advice(error))
    return CacheError(
        f"Task {task_name} has no cache in {', '.join(roots) or anywhere}.",
        f"{instead}: {build_command(task_name, roots[0] if roots else 'DIR', flags)}",
    )


def open_cache(recipe: Recipe, split: str, roots: Sequence[str]) -> CachedSplit:
    # SeqIO's own job knows no `cache_name`, and writes under the Task's.
    if not (found := find_cache([recipe.cache_name, recipe.name], roots)):
        raise no_cache(recipe.name, roots)
    # The run may change its working directory, and a pickle may be opened in another.
    root, folder = found[0], storage.absolute(found[1])
    manifest = Manifest.read(folder)
    command = build_command(recipe.name, root, manifest.flags if manifest else None, overwrite=True)
    if manifest is None:
        warnings.warn(
            f"The cache in {folder} has no manifest, so it can't be checked against this vocabulary. To get one: "
            f"{command}",
            stacklevel=4,
        )
        return CachedSplit(folder, split, None, command)
    check_fit(recipe.name, contents_of(recipe), recipe.source, folder, manifest, split, command)
    doubts = doubts_about_release(recipe.objective, recipe.tokenizer, manifest, recipe.source)
    if doubts := doubts + _changed_files(recipe.source, manifest, split):
        warnings.warn(
            f"The cache in {folder} may be out of date: {visible(doubts[0])}. "
            f"{advice_on_new_files(recipe.name, doubts)}To rebuild it: {command}",
            stacklevel=4,
        )
    recipe.source.tally.cached[split] = manifest.splits[split].totals
    return CachedSplit(folder, split, manifest, command)


def contents_of(recipe: Recipe) -> Contents:
    def describe() -> tuple[Settings, Settings]:
        return recipe.identity().tokens.settings, recipe.identity().source_code.settings

    return Contents(recipe.tokenizer.fingerprint, str(recipe.vocabulary), *describe(), describe)


def check_fit(
    task_name: str, contents: Contents, source: Source, folder: str, manifest: Manifest, split: str, command: str
) -> None:
    if clauses := differences(contents, source, manifest, (split,)):
        raise CacheError(
            f"The cache in {folder} doesn't fit Task {task_name}: {comparing.listed(clauses)}.",
            "Rebuild it, with the flags that register the Task as it is now. The flags of the last build give this "
            f"command: {command}",
        )


def differences(contents: Contents, source: Source, manifest: Manifest, splits: Sequence[str]) -> list[str]:
    """Says in what a cache differs from the one that the Task would make now."""
    found = []
    if manifest.fingerprint != contents.fingerprint:
        found.append(
            f"the vocabulary was {manifest.vocabulary} ({manifest.fingerprint}) "
            f"and is {contents.vocabulary} ({contents.fingerprint})"
        )
    found += settings_changed(manifest, manifest.settings, contents.settings, lambda: contents.describe()[0])
    if manifest.source_code is not None:
        found += settings_changed(manifest, manifest.source_code, contents.source_code, lambda: contents.describe()[1])
    for split in splits:
        names = source.names(split)
        if split not in manifest.splits:
            found.append(f"the split {split!r} wasn't cached")
        elif not any(name in names for name in manifest.splits[split].source):
            found.append(f"the source of {split!r} was {manifest.splits[split].source[0]} and is {names[0]}")
    return found


def advice_on_new_files(task_name: str, problems: Sequence[str]) -> str:
    """A cache never grows, and rebuilding it would change the order under a run. So new files make a Task."""
    if not problems or not all(
        problem.startswith("the source file") and problem.endswith(" is new") for problem in problems
    ):
        return ""
    both = [f"DIR/{task_name}", f"DIR/{task_name}_new"]
    return (
        "To add new files to a running job, leave this cache as it is, and cache them as a Task of their own, with the "
        f"same vocabulary and objective: `seqio-vocabs cache --vocab ... --data NEW_FILES --name {task_name}_new "
        f"--output_cache_dir DIR`. From some step on, Stage(STEP, rates={both}) mixes the two by their sizes. "
    )


def _changed_files(source: Source, manifest: Manifest, split: str) -> list[str]:
    """What a listing of this machine's disks shows. A host needs only the cache, so files may be missing."""
    then = {file["path"]: file["bytes"] for file in manifest.splits[split].files if not storage.is_url(file["path"])}
    now = {path: storage.stat(path).size for path in then if os.path.isfile(path)}
    left_out: list[str] = []
    if now and isinstance(source, Files) and not any(map(storage.is_url, source.patterns[split])):
        with contextlib.suppress(DataError):
            listed = {part.path: part.size for part in source.list_parts(split)}
            # With none in common, these are copies in another folder.
            if listed.keys() & now.keys():
                left_out, now = sorted(now.keys() - listed.keys()), now | listed
    changed = (path for path, size in now.items() if then.get(path) != size)
    return [
        *(f"the source file {path} {'has changed' if path in then else 'is new'}" for path in changed),
        *(f"the source file {path} is no longer one of the split's" for path in left_out),
    ]


def read_manifest(folder: str) -> Manifest:
    """Returns the manifest of a complete cache, or says what the folder is instead."""
    try:
        if not is_complete(folder):
            inside = [name for name in storage.list_names(folder)[:100] if is_complete(os.path.join(folder, name))]
            hint = (
                f"Pass the folder of a single cache, such as {os.path.join(folder, inside[0])}."
                if inside
                else "Check the path, or build one with `seqio-vocabs cache`."
            )
            raise CacheError(f"There is no complete cache in {folder}.", hint)
        manifest = Manifest.read(folder)
    except OSError as error:
        raise CacheError(f"Can't read {folder}: {storage.reason(error)}.", storage.advice(error)) from None
    if manifest is None:
        raise CacheError(
            f"The cache in {folder} has no manifest, so its contents are unknown. SeqIO's own cache job writes none.",
            "Build it with `seqio-vocabs cache`, or read it through its Task with DeterministicDataset.",
        )
    return manifest


def open_split(folder: str, split: str) -> tuple[CachedSplit, Manifest]:
    manifest = read_manifest(folder)
    cache = CachedSplit(folder, split, manifest, command_for(manifest.task, folder, manifest, overwrite=True))
    if split not in manifest.splits:
        raise CacheError(f"The cache in {folder} has no split {split!r}.", f"Pass one of {', '.join(manifest.splits)}.")
    if problem := stamp_problem(folder, manifest):
        raise cache.error(problem)
    return cache, manifest


def command_for(cache_name: str, folder: str, manifest: Manifest, overwrite: bool = False) -> str:
    """Builds that cache as the one in `folder` was built: with the same flags, and under the same root."""
    name = folder_of("", manifest.task)
    flags = manifest.flags or (None if "objective" in manifest.settings else MODULE_FLAGS)
    if f"/{folder}".endswith(f"/{name}"):
        return build_command(cache_name, folder.removesuffix(name).rstrip("/") or "/", flags, overwrite)
    return (
        f"rename its folder to {name}, and run {build_command(cache_name, os.path.dirname(folder), flags, overwrite)}"
    )
