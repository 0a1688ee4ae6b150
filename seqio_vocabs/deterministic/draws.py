"""Opens the draws of a hand-written Task whose later steps only tf.data can run. The epochs take them in turn."""

import itertools
from collections.abc import Iterable, Mapping

from seqio_vocabs.cache.recipes import finding
from seqio_vocabs.cache.store import draws
from seqio_vocabs.cache.store.cache import is_complete
from seqio_vocabs.cache.store.manifest import Manifest
from seqio_vocabs.core.errors import CacheError
from seqio_vocabs.core.identity import comparing
from seqio_vocabs.deterministic.data import CachedData


def folders_at(task_folder: str, lengths: Mapping[str, int]) -> list[str]:
    folders = (draws.folder_for(task_folder, lengths, draw) for draw in itertools.count())
    return list(itertools.takewhile(is_complete, folders))


def find(task_folders: Iterable[str], all_lengths: Iterable[Mapping[str, int]]) -> list[str]:
    """The folders of the first draws that there are, at any of these lengths."""
    found = (folders_at(folder, lengths) for lengths, folder in itertools.product(all_lengths, task_folders))
    return next(filter(None, found), [])


def missing(task_name: str, lengths: Mapping[str, int], command: str) -> CacheError:
    return CacheError(
        f"Task {task_name} has steps that only tf.data can run, and no cache of what they give at the lengths "
        f"{dict(lengths)}.",
        f"Make one, with a draw for each epoch if a step is random: {command} (or, in Python, pass lengths and draws "
        "to build_cache).",
    )


def open_like(known: CachedData, lengths: Mapping[str, int]) -> tuple[CachedData, ...]:
    """The draws at these lengths. They must be of the same Task as `known`, which is a draw that has been checked."""
    manifest, split = known.manifest, known.cache.split
    assert manifest
    name, folders = draws.task_name(manifest.task), folders_at(draws.task_folder(known.cache.folder), lengths)
    last = draws.cache_name(name, lengths, max(len(folders) - 1, 0))
    command = finding.command_for(last, known.cache.folder, manifest, overwrite=bool(folders))
    if not folders:
        raise missing(name, lengths, command)
    caches = [finding.open_split(folder, split) for folder in folders]
    for cache, other in caches:
        check_fit(cache.folder, other, manifest, split, command)
    return tuple(known if cache.folder == known.cache.folder else CachedData(cache) for cache, _ in caches)


def check_fit(folder: str, draw: Manifest, known: Manifest, split: str, command: str) -> None:
    """Refuses a draw that wasn't made as `known` was, which is another draw or the Task's own cache."""
    then, now = _made_of(draw, split), _made_of(known, split)
    if "draw" not in known.settings:  # That cache knows nothing of the later steps.
        then = {name: value for name, value in then.items() if name in now}
    clauses, splits = comparing.differences(then, now), (draw.splits[split], known.splits[split])
    # A file has a checksum for each shard's part of it.
    checksums = [[file["sha256"] for file in one.files] for one in splits]
    if not clauses and len(splits[0].shards) == len(splits[1].shards) and checksums[0] != checksums[1]:
        clauses = ["its source files had other contents"]
    if clauses:
        raise CacheError(
            f"The cache in {folder} doesn't fit Task {draws.task_name(known.task)}: {comparing.listed(clauses)}.",
            f"Rebuild it: {command}",
        )


def _made_of(manifest: Manifest, split: str) -> comparing.Settings:
    settings = {name: value for name, value in manifest.settings.items() if name not in ("lengths", "draw")}
    source = {"the source's bytes": sum(file["bytes"] for file in manifest.splits[split].files)}
    return {"the vocabulary": manifest.fingerprint, **settings, **(manifest.source_code or {}), **source}
