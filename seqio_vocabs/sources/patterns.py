"""Finds the files that a user's pattern means."""

import collections
import contextlib
import fnmatch
import os
import re
from collections.abc import Iterable, Iterator, Sequence

from seqio_vocabs.core import storage
from seqio_vocabs.core.errors import DataError
from seqio_vocabs.sources.readers.ids import without_companions
from seqio_vocabs.sources.streams import unreadable

_WILD = re.compile(r"[*?\[\\]")
# What lies beside the data in a dataset's folder, such as one that `datasets` has saved.
_NOT_DATA = re.compile(
    r"(?i:readme|licen[cs]e)(\.(md|txt|rst))?|dataset_(infos?|dict)\.json|state\.json|cache-\w+\.arrow"
)


def expand(pattern: str, with_notes: bool = False) -> list[storage.FileInfo]:
    """The files that a pattern matches, in which `**` stands for any folders; or all those under a folder.

    Where all files are meant, a README and its like are left out unless `with_notes`.
    """
    wild = _WILD.search(pattern)
    try:
        tree = _listed_tree(pattern, wild.start() if wild else None) if storage.in_bucket(pattern) else _Tree()
        if tree.is_file(pattern):
            return [tree.stat(pattern)]
        paths, is_all = _paths_under(tree, pattern)
        if is_all and not with_notes:
            paths = _without_notes(paths)
        files = list(map(tree.stat, without_companions(sorted(set(paths)))))
    except OSError as error:
        raise DataError(f"Can't list {pattern}: {storage.reason(error)}.", storage.advice(error)) from None
    if not files:
        hint = ", and that its bucket exists" if storage.in_bucket(pattern) else ""
        hint += "" if storage.is_url(pattern) else f"; a relative one starts at {os.getcwd()}"
        raise DataError(f"No file matches {pattern}.", f"Check the path{hint}.")
    return files


def _paths_under(tree: "_Tree", pattern: str) -> tuple[list[str], bool]:
    """What a folder or a pattern with wildcards matches, and whether all the files there are meant."""
    if tree.is_folder(pattern):
        return list(_match(tree, pattern, ["**"])), True
    if not (wild := _WILD.search(pattern)):
        return [], False
    fixed = pattern[: pattern.rfind("/", 0, wild.start()) + 1]
    segments = [part for segment in pattern[len(fixed) :].split("/") for part in _parted(segment)]
    return list(_match(tree, fixed, segments)), segments[-1] in ("*", "**")


def matching(pattern: str, paths: Sequence[str]) -> list[str]:
    """Those of some absolute paths that a pattern matches. It asks no file system."""
    fixed = pattern[: wild.start()] if (wild := _WILD.search(pattern)) else pattern
    # As objects in a bucket, which `_ListedTree` takes.
    bucket = "" if "://" in pattern else "any://bucket"
    tree = _ListedTree(storage.FileInfo(bucket + path, 1, ()) for path in paths if path.startswith(fixed))
    found = [bucket + pattern] if tree.is_file(bucket + pattern) else _paths_under(tree, bucket + pattern)[0]
    return sorted({path.removeprefix(bucket) for path in found})


def root_of(pattern: str, paths: Sequence[str]) -> str:
    """The folder that a pattern starts from, with a slash at its end. `paths` are what it matches."""
    folder = pattern.removesuffix("/") + "/"
    wild = None if paths[0].startswith(folder) else _WILD.search(pattern)
    return pattern[: pattern.rfind("/", 0, wild.start()) + 1] if wild else folder


def _without_notes(paths: list[str]) -> list[str]:
    data = [path for path in paths if not _NOT_DATA.fullmatch(os.path.basename(path))]
    # Among text files, a license.txt is as likely a document as a note.
    has_texts = any(path.endswith(".txt") for path in data)
    return data + [path for path in paths if has_texts and path.endswith(".txt")]


class _Tree:
    """Asks the file system at each step."""

    def names(self, folder: str) -> Iterable[str]:
        return storage.list_names(folder)

    def is_folder(self, path: str) -> bool:
        return storage.is_folder(path)

    def is_file(self, path: str) -> bool:
        return storage.is_file(path)

    def is_leaf(self, path: str) -> bool:
        """A link to nothing is one too, so that it is refused and not left out."""
        return not self.is_folder(path)

    def stat(self, path: str) -> storage.FileInfo:
        try:
            return storage.stat(path)
        except OSError as error:
            raise unreadable(path, error) from None


class _ListedTree(_Tree):
    """Answers from a bucket's listing, in which one name can be both an object's and a folder's."""

    def __init__(self, files: Iterable[storage.FileInfo]) -> None:
        self._files = {file.path: file for file in files}
        self._names: dict[str, set[str]] = collections.defaultdict(set)
        for path in self._files:
            while path.count("/") > 2:
                path, _, name = path.rpartition("/")
                self._names[path].add(name)

    def names(self, folder: str) -> Iterable[str]:
        names = self._names.get(folder.removesuffix("/"), set())
        if "" in names:
            raise DataError(f"{folder} holds objects with two slashes in a row in their names.", "Rename them.")
        return names

    def is_folder(self, path: str) -> bool:
        return path.removesuffix("/") in self._names

    def is_file(self, path: str) -> bool:
        # Some tools mark a folder with an empty object of its name.
        return path in self._files and bool(self._files[path].size or not self.is_folder(path))

    is_leaf = is_file

    def stat(self, path: str) -> storage.FileInfo:
        return self._files[path]


def _listed_tree(pattern: str, first_wild: int | None) -> _ListedTree:
    """Lists only what starts as the pattern does. Without a wildcard, a file needs no permission to list."""
    if first_wild is None:
        found = list(filter(None, storage.stat_all([pattern])))
        if not (found and found[0].size):
            with contextlib.suppress(*([PermissionError] if found else [])):
                found += storage.list_prefix(pattern.removesuffix("/") + "/", is_deep=True).files
        return _ListedTree(found)
    if pattern.count("/", 0, first_wild) < 3:
        raise DataError(f"{pattern} has a wildcard in its bucket's name.", "Give each bucket a pattern of its own.")
    rest = pattern[first_wild:]
    files, folders = storage.list_prefix(pattern[:first_wild], is_deep="/" in rest or "**" in rest)
    # A folder's own name may have brackets.
    return _ListedTree(storage.list_prefix(f"{pattern}/", is_deep=True).files if pattern in folders else files)


def _parted(segment: str) -> list[str]:
    """`**.jsonl` means `**/*.jsonl`, and a `**` at the end every file below."""
    return ["**", segment[1:]] if segment.startswith("**") and segment != "**" else [segment] if segment else []


def _match(tree: _Tree, folder: str, segments: list[str]) -> Iterator[str]:
    segment, *rest = segments
    if segment == "**":
        yield from _match(tree, folder, rest or ["*"])
    # TensorFlow's patterns negate with ^ and escape with a backslash.
    wanted = re.sub(r"\\(.)", r"[\1]", segment.replace("[^", "[!"))
    for name in tree.names(folder):
        path = os.path.join(folder, name)
        # Hidden files and markers such as _SUCCESS are no data, unless the pattern spells them.
        if name.startswith((".", "_")) and (segment == "**" or (segment == "*" and not rest)):
            continue
        if segment == "**":
            yield from _match(tree, path, segments) if tree.is_folder(path) else ()
        elif fnmatch.fnmatchcase(name, wanted) and (tree.is_folder(path) if rest else tree.is_leaf(path)):
            yield from _match(tree, path, rest) if rest else [path]
