"""Warns where a split's files look like those of several splits, as when a dataset's whole folder is named."""

import os
import re
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

from seqio_vocabs.core import storage
from seqio_vocabs.core.text import shared_length, visible
from seqio_vocabs.sources.patterns import matching, root_of

# The words by which the hub tells a file's split from its name.
_SPLITS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("validation", "valid", "val", "dev"), "validation"),
    **dict.fromkeys(("test", "testing", "eval", "evaluation"), "test"),
}
_MAX_CARD_BYTES = 1 << 20
_NAMED_FILES = 3


def warn_of_shared_files(split: str, paths: Sequence[str], others: Mapping[str, Sequence[str]]) -> None:
    """`others` are the patterns of the other splits. They are matched, and not listed, which would cost requests."""
    for other, patterns in others.items():
        if shared := sorted({path for pattern in patterns for path in matching(pattern, paths)}):
            one, two = sorted((split, other))
            _warn(f"The splits {one!r} and {two!r} both read {_named(shared)}. Give each split files of its own.")


def warn_of_other_splits(split: str, pattern: str, paths: Sequence[str]) -> None:
    """`paths` are what the pattern matches. The dataset's card says which split each is of, or else their names do."""
    if len(paths) < 2:
        return
    root, wanted = root_of(pattern, paths), _SPLITS.get(split.lower(), split)
    card = _patterns_in_card(root)
    found = {name: sorted({p for own in patterns for p in matching(own, paths)}) for name, patterns in card.items()}
    found, source = {name: own for name, own in found.items() if own}, "the dataset's README.md"
    if len(found) < 2:
        found, source, card = {}, "their names", {}
        for path in paths:
            found.setdefault(_split_in_name(path.removeprefix(root)) or wanted, []).append(path)
    own = next((name for name in found if _SPLITS.get(name.lower(), name) == wanted), None)
    others = {name: files for name, files in found.items() if name != own}
    if len(found) < 2:
        return
    listed = "; ".join(f"{_named(files)} to {name!r}" for name, files in others.items())
    advice = card.get(own or "") or _pattern_for(root, found.get(own or "", []), paths)
    _warn(
        f"The split {split!r} reads all of {pattern}, with files that belong to other splits by {source}: {listed}. "
        + (f"To leave them out, pass {advice[0] if len(advice) == 1 else advice!r}. " if advice else "")
        + "If you do want them, give the split a list with a pattern for each group of files."
    )


def _split_in_name(name: str) -> str | None:
    """The last such word decides, so a file's name comes before its folder's."""
    return next((_SPLITS[word] for word in reversed(re.findall("[a-z]+", name.lower())) if word in _SPLITS), None)


def _pattern_for(root: str, own: Sequence[str], paths: Sequence[str]) -> list[str]:
    """A pattern that matches just `own`, or else the files themselves if they are few."""
    names = [path.removeprefix(root) for path in own]
    start = min(names)[: shared_length(min(names), max(names))] if names else ""
    words = {word for name in names for word in re.findall("[A-Za-z]+", name) if word.lower() in _SPLITS}
    guesses = [f"{start.rstrip('0123456789')}*", f"{start}**"] * bool(start)
    guesses += [guess for word in sorted(words) for guess in (f"**/*{word}*", f"**/{word}/**")]
    fitting = (root + guess for guess in guesses if matching(root + guess, paths) == sorted(own))
    return [found] if (found := next(fitting, None)) else list(own) * (len(own) <= _NAMED_FILES)


def _patterns_in_card(root: str) -> dict[str, list[str]]:
    """By split, the patterns that `configs` gives in the header of a dataset's card."""
    import yaml

    found: dict[str, list[str]] = {}
    try:
        if storage.stat(path := os.path.join(root, "README.md")).size > _MAX_CARD_BYTES:
            return {}
        header = re.match(r"\s*---\s*\n(.*?)\n---", storage.read_bytes(path).decode("utf-8-sig"), re.DOTALL)
        for config in yaml.safe_load(header[1])["configs"] if header else ():
            files: Any = config.get("data_files") or []
            entries = [{"split": x, "path": y} for x, y in files.items()] if isinstance(files, dict) else files
            for entry in (entry for entry in entries if isinstance(entry, dict)):
                patterns = [entry["path"]] if isinstance(entry["path"], str) else entry["path"]
                found.setdefault(str(entry["split"]), []).extend(os.path.join(root, own) for own in patterns)
    except (OSError, ValueError, LookupError, TypeError, AttributeError, yaml.YAMLError):
        return {}  # There is no card, or it says nothing of splits.
    return found


def _named(paths: Sequence[str]) -> str:
    more = len(paths) - _NAMED_FILES
    return ", ".join(paths[:_NAMED_FILES]) + f" and {more:,} more" * (more > 0)


def _warn(message: str) -> None:
    warnings.warn(visible(message), stacklevel=1)
