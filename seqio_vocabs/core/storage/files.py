"""What the rest of the package does with files, wherever they lie."""

import bisect
import collections
import contextlib
import contextvars
import errno
import functools
import io
import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from typing import IO

from seqio_vocabs.core.storage.ahead import BUFFER_BYTES, ReadingAhead
from seqio_vocabs.core.storage.folders import hidden_beside
from seqio_vocabs.core.storage.paths import FileInfo, Listing, Span, in_temporary_folder, is_url, local_path, path_of
from seqio_vocabs.core.storage.systems import buckets_of, in_bucket, system_of
from seqio_vocabs.core.storage.threads import side_by_side
from seqio_vocabs.core.text import shared_length

# For more files than this, a listing is likely to take fewer requests than asking for each.
_FEW_FILES = 8
# The files by which transformers, TensorFlow, T5X and Orbax take a folder for a whole model.
_MARKS = ("config.json", "saved_model.pb", "checkpoint", "_CHECKPOINT_METADATA", "commit_success.txt")
# By their prefix, and whether they went all the way down, the listings that are being shared.
_listings = contextvars.ContextVar[dict[tuple[str, bool], Listing] | None]("listings", default=None)


def exists(path: str) -> bool:
    return is_file(path) or is_folder(path)


def is_file(path: str) -> bool:
    """Whether the path is a file. Unlike `exists`, this needs no permission to list a bucket."""
    return system_of(path).is_file(path)


def is_folder(path: str) -> bool:
    return system_of(path).is_folder(path)


def stat(path: str) -> FileInfo:
    return system_of(path).stat(path)


def stat_all(paths: Sequence[str]) -> list[FileInfo | None]:
    """Describes each file, and gives None for one that is gone."""

    def stat_one(path: str) -> FileInfo | None:
        try:
            return stat(path)
        except FileNotFoundError:
            return None

    if not paths:
        return []
    prefix = paths[0][: shared_length(min(paths), max(paths))]
    # Files that have only their bucket in common may be few among millions.
    if len(paths) > _FEW_FILES and len(prefix.rstrip("/").split("/")) > 3 and in_bucket(prefix):
        with contextlib.suppress(PermissionError):  # Reading may be allowed where listing isn't.
            is_deep = any("/" in path[len(prefix) :] for path in paths)
            listed = {file.path: file for file in buckets_of(prefix).list_prefix(prefix, is_deep).files}
            return list(map(listed.get, paths))
    return side_by_side(stat_one, paths, paths[0])


def modified_at(path: str) -> float:
    """Returns when the file was last written, in seconds since 1970, by the clock of whatever holds it."""
    return system_of(path).modified_at(path)


def list_names(folder: str) -> list[str]:
    """The sorted names in a folder; none if there is no such folder."""
    return sorted(system_of(folder).list_names(folder))


def list_files(folder: str) -> list[FileInfo]:
    return system_of(folder).list_folder(folder).files


@contextlib.contextmanager
def sharing_listings() -> Iterator[None]:
    """Shares the results of `list_prefix` within the block. None outlives it, so a later dataset sees new files."""
    known = _listings.get()
    token = _listings.set({} if known is None else known)
    try:
        yield
    finally:
        _listings.reset(token)


def list_prefix(prefix: str, is_deep: bool) -> Listing:
    """The objects whose paths start with `prefix`. Unless `is_deep`, those past the next slash may show as folders."""
    if (known := _listings.get()) is None:
        known = {}
    for length in range(len(prefix) + 1):
        # A wider listing holds the answer, if it went as far down.
        can_be_flat = not is_deep and "/" not in prefix[length:]
        if wider := known.get((prefix[:length], True)) or (can_be_flat and known.get((prefix[:length], False))):
            first = bisect.bisect_left(wider.files, prefix, key=lambda file: file.path)
            end = bisect.bisect_right(wider.files, prefix, first, key=lambda file: file.path[: len(prefix)])
            return Listing(wider.files[first:end], [folder for folder in wider.folders if folder.startswith(prefix)])
    return known.setdefault((prefix, is_deep), buckets_of(prefix).list_prefix(prefix, is_deep))


def walk(folder: str) -> Iterator[tuple[str, list[str]]]:
    """Each folder from `folder` down, with the names of its files."""
    files, folders = system_of(folder).list_folder(folder)
    yield folder, sorted(os.path.basename(file.path) for file in files)
    for inner in folders:
        yield from walk(inner)


def open_file(file: str | FileInfo, span: Span | None = None) -> IO[bytes]:
    """Opens a file to read. In a bucket all that is read is of one version, which is that of `file` if it has one.

    `span` says what is worth fetching ahead, by default everything. A reader that jumps about passes (0, 0).
    """
    if not in_bucket(path := path_of(file)):
        return system_of(path).open(path)
    return io.BufferedReader(ReadingAhead(stat(file) if isinstance(file, str) else file, span), BUFFER_BYTES)


def read_bytes(path: str) -> bytes:
    return system_of(path).read_bytes(path)


def on_disk(file: FileInfo) -> str:
    """A path for a library that opens only local files."""
    return local_path(file.path) or _copy_of(file).name


@functools.lru_cache(2)
def _copy_of(file: FileInfo) -> IO[bytes]:
    """Returns a local copy, which is kept for the read that soon follows, and removed once nothing refers to it."""
    copy = tempfile.NamedTemporaryFile(prefix="seqio_vocabs.")  # noqa: SIM115
    with in_temporary_folder(), open_file(file) as stream:
        shutil.copyfileobj(stream, copy, 1 << 20)
        copy.flush()
    return copy


@contextlib.contextmanager
def written_on_disk(folder: str) -> Iterator[str]:
    """A folder for a library that may not reach a bucket. What it writes there ends up in `folder`."""
    if not in_bucket(folder):
        yield folder
        return
    with in_temporary_folder(), tempfile.TemporaryDirectory(prefix="seqio_vocabs.") as local:
        yield local
        for path in (os.path.join(inner, name) for inner, names in walk(local) for name in names):
            write_bytes(folder + path.removeprefix(local), read_bytes(path))


def make_folder(path: str) -> None:
    system_of(path).make_folder(path)


def rename(source: str, destination: str) -> None:
    """Replaces what is at `destination`. For a folder that may lie in a mounted bucket, use `rename_folder`."""
    system_of(source).rename(source, destination)


def copy_in_bucket(copies: Sequence[tuple[str, str]]) -> None:
    """Has the store copy each file to the path that is paired with it, several at once."""
    if copies:
        side_by_side(lambda pair: buckets_of(pair[1]).copy(*pair), copies, copies[0][1])


def remove(path: str) -> None:
    """Removes a file, or a folder with all its contents. It may be gone already."""
    system_of(path).remove(path)


def remove_files(folder: str, names: Iterable[str]) -> None:
    side_by_side(system_of(folder).remove_file, (os.path.join(folder, name) for name in names), folder)


def flush_to_disk(path: str) -> None:
    """Flushes to the disk. Without this, a power cut can leave a file's new name with none of its data."""
    if not is_url(path):
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        except OSError as error:
            if error.errno not in (errno.EINVAL, errno.ENOTSUP, errno.ENOSYS):  # Some mounts have nothing to flush.
                raise
        finally:
            os.close(descriptor)


@contextlib.contextmanager
def staged(path: str) -> Iterator[str]:
    """Gives a hidden name beside `path`, and removes what is left under it at the end."""
    temporary = hidden_beside(path)
    make_folder(os.path.dirname(temporary))
    try:
        yield temporary
    finally:
        remove(temporary)


def writing_whole(path: str, temporary: str) -> contextlib.AbstractContextManager[IO[bytes]]:
    """A reader sees all of the new file or none of it. Until then it is `temporary`, where that is needed."""
    return system_of(path).writing_whole(path, temporary)


def write_bytes(path: str, data: bytes) -> None:
    make_folder(os.path.dirname(path))
    with writing_whole(path, hidden_beside(path)) as file:
        file.write(data)


def move_folder(source: str, destination: str) -> None:
    """Moves the contents of `source`, file by file. Those that mark a folder as whole come last, inner ones first."""
    stages = collections.defaultdict(list)
    for folder, names in walk(source):
        inner = folder.removeprefix(source).lstrip("/")
        make_folder(os.path.join(destination, inner))
        for name in names:
            path = os.path.join(inner, name)
            stages[(_MARKS.index(name), -path.count("/")) if name in _MARKS else ()].append(path)
    for _, paths in sorted(stages.items()):
        side_by_side(lambda path: rename(os.path.join(source, path), os.path.join(destination, path)), paths, source)
