"""The caches of earlier releases. They always open, since a run may be under way, and say where they may be wrong."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

from seqio_vocabs.cache.store.manifest import Manifest, Split
from seqio_vocabs.core import storage
from seqio_vocabs.core.errors import DataError
from seqio_vocabs.core.identity import comparing, declared
from seqio_vocabs.core.identity.comparing import Settings
from seqio_vocabs.migrations import descriptions
from seqio_vocabs.migrations.streams import splits_at_reasoning
from seqio_vocabs.objectives import named
from seqio_vocabs.objectives.base import Objective
from seqio_vocabs.objectives.chat import switches
from seqio_vocabs.objectives.chat.messages import ROLES, from_json
from seqio_vocabs.sources import splits
from seqio_vocabs.sources.files import Files
from seqio_vocabs.sources.part import ReadOptions
from seqio_vocabs.sources.patterns import matching, root_of
from seqio_vocabs.sources.source import Source


def settings_changed(
    manifest: Manifest, stored: Settings, now: Settings, describe: Callable[[], Settings]
) -> list[str]:
    """Compares some of a manifest's settings with the present ones, which `describe` gives again."""
    if manifest.format_version < 3:
        stored, now = descriptions.comparable(stored, now, describe)
    if manifest.format_version == 1:  # It didn't know these. They give a warning instead.
        now = {name: value for name, value in now.items() if name not in ("template_for_tools", "legacy")}
    return comparing.differences(stored, now)


def can_be_rerun(manifest: Manifest) -> bool:
    """Whether today's job gives each shard the same records. The first shared them out in another way."""
    return manifest.format_version > 1


def guessed_objectives(settings: Settings) -> Iterator[Objective]:
    """The built-in objectives that a manifest may have been made for, if it doesn't name all their options."""
    name = {"documents": "lm"}.get(settings["objective"], settings["objective"])
    if name not in named.OBJECTIVES:
        return
    options = declared.options_of(type(named.objective_of(name)))
    known = {option: settings[option] for option in options if option in settings and option != "template"}
    # A manifest has the later options as text.
    known |= {option: value == "True" for option, value in known.items() if value in ("True", "False")}
    known |= {"ragged": ()} if "ragged" in options else {}
    yield named.objective_of(name, **known)
    if "template" in options:
        yield named.objective_of(name, **known, template="chatml")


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
    count = sum(split.totals.get("left_out_reasoning", 0) for split in manifest.splits.values())
    if count and objective and splits_at_reasoning(objective, tokenizer):
        doubts.append(f"an earlier release made it, which left out the reasoning of {count:,} answers")
    is_old_chat = manifest.format_version < 3 and manifest.settings.get("objective") in ("chat", "preference")
    if is_old_chat and not _has_plain_conversations(source, manifest):
        doubts.append("an earlier release made it, which read some conversations otherwise, as CHANGELOG.md lists")
    return doubts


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


def _has_plain_conversations(source: Source | None, manifest: Manifest) -> bool:
    """Whether every release reads the source alike. Only small local files are read for that."""
    size = sum(file["bytes"] for split in manifest.splits.values() for file in split.files)
    if not isinstance(source, Files) or source.selection.preprocess or size > 4 << 20:
        return False
    if any(storage.is_remote(pattern) for patterns in source.patterns.values() for pattern in patterns):
        return False
    try:
        return all(_is_plain(record) for split in source.splits for record in source.peek(split))
    except (DataError, OSError):
        return False


def _is_plain(value: Any) -> bool:
    """Whether a record, or a value in one, has only roles and texts, with no tools and no switches for the loss."""
    value = from_json(value)
    if isinstance(value, list):
        return all(map(_is_plain, value))
    if not isinstance(value, Mapping):
        return not (isinstance(value, str) and "<tool_response>" in value)
    keys = (switches.KEYS - {"weight"}) | {"system", "tools", "functions", "tool_calls", "function_call"}
    if any(value.get(key) is not None for key in keys) or value.get("from") == "function_call":
        return False
    has_text = value.get("role", ROLES[0]) in ROLES and not isinstance(value.get("content"), list)
    return has_text and all(map(_is_plain, value.values()))


def source_file_of(split: Split, document: int) -> str | None:
    """The file that a document came from, as far as the manifest of a cache without columns tells."""
    if len(split.files) == 1:
        return split.files[0]["path"]
    for shard in split.shards:
        if document < shard.examples:
            for file, count in shard.sources or ():
                if (document := document - count) < 0:
                    return split.files[file]["path"]
            break
        document -= shard.examples
    return None
