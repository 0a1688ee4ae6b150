"""Finds the files that a user's pattern means."""

import fnmatch
import os
import re
from collections.abc import Iterator

from seqio_vocabs.core import storage
from seqio_vocabs.core.errors import DataError

_WILD = re.compile(r"[*?\[\\]")
# What lies beside the data in a dataset's folder, such as one that `datasets` has saved.
_NOT_DATA = re.compile(r"(?i:readme|licen[cs]e)(\.(md|txt|rst))?|dataset_infos?\.json|state\.json|cache-\w+\.arrow")


def expand(pattern: str, with_notes: bool = False) -> list[str]:
    """The files that a pattern matches, in which `**` stands for any folders; or all those under a folder.

    Where all files are meant, a README and its like are left out unless `with_notes`.
    """
    try:
        if storage.is_folder(pattern):
            files, is_all = list(_match(pattern, ["**"])), True
        elif storage.exists(pattern):
            return [pattern]
        else:
            fixed = pattern[: pattern.rfind("/", 0, found.start()) + 1] if (found := _WILD.search(pattern)) else ""
            segments = [part for segment in pattern[len(fixed) :].split("/") for part in _parted(segment)]
            files, is_all = list(_match(fixed, segments)) if found else [], segments[-1] in ("*", "**")
    except OSError as error:
        raise DataError(
            f"Can't list {pattern}: {storage.reason(error)}.", "Check the path and its permissions."
        ) from None
    if is_all and not with_notes:
        files = [path for path in files if not _NOT_DATA.fullmatch(os.path.basename(path))]
        for path in files:
            if os.path.basename(path) == "dataset_dict.json":
                raise DataError(f"{os.path.dirname(path)} holds several splits.", "Name one split's folder in it.")
    if not files:
        raise DataError(f"No file matches {pattern}.", f"Check the path; a relative one starts at {os.getcwd()}.")
    return sorted(set(files))


def _parted(segment: str) -> list[str]:
    """`**.jsonl` means `**/*.jsonl`, and a `**` at the end every file below."""
    return ["**", segment[1:]] if segment.startswith("**") and segment != "**" else [segment] if segment else []


def _match(folder: str, segments: list[str]) -> Iterator[str]:
    segment, *rest = segments
    if segment == "**":
        yield from _match(folder, rest or ["*"])
    # TensorFlow's patterns negate with ^ and escape with a backslash.
    wanted = re.sub(r"\\(.)", r"[\1]", segment.replace("[^", "[!"))
    for name in storage.list_names(folder):
        path = os.path.join(folder, name)
        # Hidden files and markers such as _SUCCESS are no data, unless the pattern spells them.
        if name.startswith((".", "_")) and (segment == "**" or (segment == "*" and not rest)):
            continue
        if segment == "**":
            yield from _match(path, segments) if storage.is_folder(path) else ()
        elif fnmatch.fnmatchcase(name, wanted) and storage.is_folder(path) == bool(rest):
            yield from _match(path, rest) if rest else [path]
