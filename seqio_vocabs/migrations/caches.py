"""The caches of earlier releases. They always open, since a run may be under way, and say where they may be wrong."""

from collections.abc import Callable, Iterator
from typing import Any

from seqio_vocabs.core import storage
from seqio_vocabs.core.errors import DataError
from seqio_vocabs.identity.comparing import Settings
from seqio_vocabs.objectives.base import Objective
from seqio_vocabs.sources import splits
from seqio_vocabs.sources.files import Files
from seqio_vocabs.sources.part import ReadOptions
from seqio_vocabs.sources.patterns import matching, root_of
from seqio_vocabs.sources.source import Source
from seqio_vocabs.store.manifest import Manifest
from seqio_vocabs.tokenizer.tokenizer import Tokenizer

_INSPECTED_BYTES = 4 << 20


def as_that_release_had(settings: Settings, manifest: Manifest) -> Settings:
    """Without the settings that the cache's release didn't know. They give a warning instead."""
    unknown = ("template_for_tools", "legacy") if manifest.format_version == 1 else ()
    return {name: value for name, value in settings.items() if name not in unknown}


def doubts_about_release(
    objective: Objective | None, tokenizer: Any, manifest: Manifest, source: Source | None = None
) -> list[str]:
    """Why an earlier release may have cached other records, ids or masks than this one would.

    Args:
        objective: None where it isn't known.
        tokenizer: A `Tokenizer`, or a cache's stand-in for one.
    """
    if manifest.format_version > 3:
        return []
    doubts = list(_doubts_about_splits(manifest, source))
    if objective is None:
        return doubts
    if count := sum(split.totals.get("left_out_reasoning", 0) for split in manifest.splits.values()):
        from seqio_vocabs.migrations.streams import splits_at_reasoning  # It imports Jinja.

        if splits_at_reasoning(objective, tokenizer):
            doubts.append(f"an earlier release made it, which left out the reasoning of {count:,} answers")
    return doubts + _doubts_about_conversations(objective, tokenizer, manifest, source)


def _doubts_about_splits(manifest: Manifest, source: Source | None) -> Iterator[str]:
    settings = manifest.settings
    if "holdout" in settings and any(name.startswith("preprocess") for name in settings):
        yield (
            "an earlier release made it, so if preprocess makes several records of one, those may lie on both sides of "
            "the holdout"
        )
    if "format" not in settings or (isinstance(source, Files) and source.options.all_files):
        return
    for name, split in manifest.splits.items():
        cached = [file["path"] for file in split.files]
        for pattern in set(split.source[-1]).difference(cached):
            paths = matching(pattern, cached)
            if len(paths) > 1 and _has_several_splits(pattern, paths, ReadOptions(settings["format"])):
                yield f"an earlier release made it, which read the files of several splits in {pattern} as {name!r}"


def _has_several_splits(pattern: str, paths: list[str], options: ReadOptions) -> bool:
    try:
        return len(splits.by_names(root_of(pattern, paths), pattern, paths, options)) > 1
    except DataError:
        return True


def _doubts_about_conversations(
    objective: Objective, tokenizer: Tokenizer, manifest: Manifest, source: Source | None
) -> list[str]:
    """Of releases up to 0.2.0. The source, where there is one, can show that there is no reason for doubt."""
    version = manifest.format_version
    if version > 2:
        return []
    # Imported here, so that a reader of a newer cache doesn't wait for Jinja.
    from seqio_vocabs.migrations import conversations
    from seqio_vocabs.objectives.chat.objective import Chat
    from seqio_vocabs.objectives.preference import Preference

    if not isinstance(objective, Chat | Preference):
        return []
    if version == 1 and isinstance(objective, Chat) and (doubt := objective.doubt_about_release(tokenizer)):
        return [doubt]
    if _is_read_as_released(source, manifest, conversations.may_be_read_otherwise):
        return []
    check = ". `seqio-vocabs cache --verify` compares a sample of them" if version > 1 else ""
    return [f"release 0.{version}.0 made it, and its tokens are wrong if {conversations.WHAT_CHANGED}{check}"]


def _is_read_as_released(source: Source | None, manifest: Manifest, may_differ: Callable[[Any], bool]) -> bool:
    """Whether all the records are plain. Only small local files are read for that, and no step of the user's is run."""
    size = sum(file["bytes"] for split in manifest.splits.values() for file in split.files)
    if not isinstance(source, Files) or source.selection.preprocess or size > _INSPECTED_BYTES:
        return False
    if any(storage.is_remote(pattern) for patterns in source.patterns.values() for pattern in patterns):
        return False
    try:
        return not any(may_differ(record) for x in source.splits for record in source.peek(x))
    except (DataError, OSError):
        return False
