"""What the cache job is asked, and what it answers for each cache."""

import dataclasses
import os
import re
from collections.abc import Collection, Mapping, Sequence

from seqio_vocabs.cache.store import cache, draws
from seqio_vocabs.cache.store.manifest import Manifest, build_command
from seqio_vocabs.core import storage
from seqio_vocabs.core.errors import CacheError


@dataclasses.dataclass(frozen=True)
class Request:
    """The command's flags or the arguments of `build_cache`, by their names."""

    output_cache_dir: str
    tasks: Sequence[str] = ()
    excluded_tasks: Sequence[str] = ()
    tasks_additional_cache_dirs: Sequence[str] = ()
    columns: Sequence[str] = ()
    lengths: Mapping[str, int] | None = None
    draws: int = 1
    overwrite: bool = False
    ignore_other_caches: bool = False
    min_shards: int | None = None
    max_shards: int | None = None
    tfds_data_dir: str | None = None
    workers: int | None = None
    pipeline_options: Sequence[str] = ()
    # The flags that registered the Tasks, or None where `build_cache` was called.
    flags: list[str] | None = None

    def __post_init__(self) -> None:
        dashes = "" if self.flags is None else "--"
        if not self.output_cache_dir:
            raise CacheError(f"{dashes}output_cache_dir is empty.", "Name a folder.")
        if self.workers is not None and (not isinstance(self.workers, int) or self.workers < 1):
            raise CacheError(f"{dashes}workers is {self.workers!r}.", "Pass a whole number above 0.")
        if not isinstance(self.draws, int) or self.draws < 1:
            raise CacheError(f"{dashes}draws is {self.draws!r}.", "Pass a whole number above 0.")
        if self.draws > 1 and not self.lengths:
            raise CacheError(f"A draw is made at fixed lengths, so {dashes}draws needs {dashes}lengths.", "Pass both.")
        if self.workers and self.pipeline_options:
            raise CacheError(
                f"{dashes}workers is for a job without Beam, and {dashes}pipeline_options runs it on Beam.",
                "Pass one of them.",
            )
        if self.max_shards and self.max_shards < (self.min_shards or 0):
            raise CacheError(
                f"{dashes}min_shards {self.min_shards} is above {dashes}max_shards {self.max_shards}.",
                f"Lower {dashes}min_shards.",
            )

    def folder_of(self, cache_name: str) -> str:
        folder = cache.folder_of(storage.absolute(self.output_cache_dir), cache_name)
        # A cache is built beside its place, which a link may put on another disk.
        return os.path.realpath(folder) if os.path.islink(folder) else folder

    def other_cache(self, cache_name: str) -> str | None:
        """The folder of a complete cache under another root, unless those are ignored."""
        roots = [] if self.ignore_other_caches else self.tasks_additional_cache_dirs
        folders = (cache.folder_of(storage.absolute(root), cache_name) for root in roots)
        return next(filter(cache.is_complete, folders), None)

    def command(self, task_name: str, overwrite: bool = False) -> str:
        """What builds the Task's cache, in the form that the user called the job in."""
        if self.flags is not None:
            name = draws.cache_name(task_name, self.lengths, self.draws - 1) if self.lengths else task_name
            columns = ["--columns", ",".join(self.columns)] if self.columns else []
            return build_command(name, self.output_cache_dir, [*self.flags, *columns] if self.flags else [], overwrite)
        options = f", lengths={self.lengths}, draws={self.draws}" if self.lengths else ""
        options += f", columns={list(self.columns)}" if self.columns else ""
        options += ", overwrite=True" if overwrite else ""
        return f"build_cache({task_name!r}, {self.output_cache_dir!r}{options})"


@dataclasses.dataclass(frozen=True)
class Outcome:
    name: str
    folder: str
    # What happened, as in "cached in".
    event: str
    manifest: Manifest | None


def _matching(pattern: str, names: Collection[str]) -> list[str]:
    try:
        return [name for name in names if name == pattern or re.fullmatch(pattern, name)]
    except re.error as error:
        raise CacheError(f"{pattern!r} isn't a regular expression ({error}).", "For any text, write .*") from None


def choose(members: dict[str, list[str]], patterns: Sequence[str], excluded: Sequence[str], kind: str) -> list[str]:
    """`members` holds what each name stands for. Without `patterns`, all are meant."""
    chosen: dict[str, None] = {}
    for pattern in patterns or [".*"]:
        if not (names := _matching(pattern, members)):
            raise CacheError(f"No {kind} matches {pattern!r}.", f"Give --tasks one of {', '.join(sorted(members))}.")
        chosen |= {member: None for name in names for member in members[name]}
    unwanted = {member for pattern in excluded for name in _matching(pattern, members) for member in members[name]}
    if not chosen.keys() - unwanted:
        raise CacheError(f"--excluded_tasks leaves no {kind}.", "Exclude fewer.")
    return [name for name in chosen if name not in unwanted]
