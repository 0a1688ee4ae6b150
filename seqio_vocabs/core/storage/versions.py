"""Whether a file still has the bytes that it had when it was listed.

A `touch`, a copy that is put in its place, another upload and a remounted bucket all change a file's version and not
its bytes. So where a version differs, the file system's own checksum decides, or else checksums that we have taken.
"""

import hashlib
import itertools
import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from seqio_vocabs.core.once import fill
from seqio_vocabs.core.storage.folders import is_unwritten
from seqio_vocabs.core.storage.paths import ChangedError, FileInfo, Range, Span, is_remote
from seqio_vocabs.core.storage.systems import in_bucket, system_of
from seqio_vocabs.core.storage.threads import count_cores

T = TypeVar("T")
# Some spans of a file, each with the SHA-256 of its bytes.
Checksums = Sequence[tuple[Span, str]]

# Of files up to this size in all, every byte counts. Reading more would hold up the start, so of those a few samples.
_SMALL_BYTES = 32 << 20
_SAMPLES, _SAMPLE_BYTES = 8, 4 << 10
_READ_BYTES = 4 << 20
# A read is tried again after its files were found to be touched, and still intact.
_READ_TRIES = 4
_log = logging.getLogger("seqio_vocabs")

# Both are keyed by the file as it was listed. The second has the last version that was found to have its bytes.
_remembered: dict[FileInfo, Callable[[], Checksums]] = {}
_latest: dict[FileInfo, FileInfo] = {}
# Comparing two versions may take a download, so it is done once.
_compared: dict[tuple[FileInfo, FileInfo], bool] = {}


def sha256(file: FileInfo, span: Span | None = None) -> str:
    """Of a span of the file, or of all of it."""
    system, digest, (start, end) = system_of(file.path), hashlib.sha256(), span or (0, file.size)
    spans = [(at, min(at + _READ_BYTES, end)) for at in range(start, end, _READ_BYTES)]
    for first in range(0, len(spans), 4):
        for data in system.read_spans(file, spans[first : first + 4]):
            digest.update(data)
    return digest.hexdigest()


def fits_checksums(file: FileInfo, checksums: Checksums) -> bool:
    with ThreadPoolExecutor(count_cores()) as pool:
        return all(pool.map(lambda pair: sha256(file, pair[0]) == pair[1], checksums))


def has_same_bytes(then: FileInfo, now: FileInfo, checksums: Checksums = ()) -> bool:
    """Whether two versions are shown to have the same bytes, by their file system or by `checksums` of the first."""
    if then.size != now.size:
        return False
    if not now.size or then.version == now.version or system_of(now.path).shows_same_bytes(then, now):
        return True
    return bool(checksums) and fits_checksums(now, checksums)


def remember(file: FileInfo, checksums: Callable[[], Checksums]) -> None:
    """`checksums` is called only once the file has another version."""
    _remembered[file] = checksums


def remembered(file: FileInfo) -> Checksums:
    return _remembered[file]() if file in _remembered else ()


def take_checksums(file: FileInfo, is_whole: bool = False) -> None:
    """Remembers a file by its present bytes, once. In a bucket, each sample would cost a request."""
    if file in _remembered or is_remote(file.path):
        return
    spans = [(0, file.size)]
    if not is_whole and file.size > _SAMPLES * _SAMPLE_BYTES:
        starts = ((file.size - _SAMPLE_BYTES) * number // (_SAMPLES - 1) for number in range(_SAMPLES))
        spans = [(start, start + _SAMPLE_BYTES) for start in starts]
    now = _stat(file.path)
    checksums = [(span, sha256(now, span)) for span in spans]
    remember(file, lambda: checksums)


def take_checksums_if_small(files: Sequence[FileInfo]) -> None:
    """This also covers the files that are touched before they are first read."""
    if sum(max(file.size, _SAMPLES * _SAMPLE_BYTES) for file in files) <= _SMALL_BYTES:
        for file in files:
            take_checksums(file, is_whole=True)


def _stat(path: str) -> FileInfo:
    try:
        return system_of(path).stat(path)
    except FileNotFoundError:
        raise ChangedError(path) from None


def present_version(file: FileInfo) -> FileInfo:
    """The version that the file has now. Raises `ChangedError` if it is gone, or has other bytes."""
    latest, now = _latest.get(file, file), _stat(file.path)
    if is_unwritten(latest, now):
        return latest

    def compare() -> bool:
        if has_same_bytes(latest, now):
            return True
        checksums = remembered(file)
        is_same = now.size == file.size and bool(checksums) and fits_checksums(now, checksums)
        if is_same and sum(end - start for (start, end), _ in checksums) < file.size:
            _log.warning("%s was touched. Its size and samples of its bytes are unchanged, so we read on.", file.path)
        return is_same

    if not fill(_compared, (file, now), compare):
        raise ChangedError(file.path)
    _latest[file] = now
    return now


def read_ranges(ranges: Sequence[Range]) -> list[bytes]:
    """The bytes between two offsets of each file, which must still be those that it had when it was listed."""
    tries = 0
    while True:
        present = [(_latest.get(file, file), start, end) for file, start, end in ranges] if _latest else ranges
        try:
            return system_of(ranges[0][0].path).read_ranges(present) if ranges else []
        except (ChangedError, FileNotFoundError):
            for file in {file for file, _, _ in ranges}:
                present_version(file)
            if (tries := tries + 1) == _READ_TRIES:
                raise


def read_unchanged(files: Iterable[FileInfo], read: Callable[[], Iterator[T]]) -> Iterator[T]:
    """Gives the items of `read()`, each once its files are shown to be unchanged. They must be the same at each call.

    A file that is copied over with its own bytes is cut short for a while, so what was read meanwhile is read again.
    """
    files = [file for file in set(files) if not in_bucket(file.path)]  # There, each request is checked.
    for file in files:
        take_checksums(file)
    versions, items = [_latest.get(file, file) for file in files], read()
    given, may_read_again = 0, True
    while True:
        try:
            found, failure = list(itertools.islice(items, 1)), None
        except Exception as error:  # A file that was cut short or replaced may end early, or fail in any way.
            found, failure = [], error
        before, versions = versions, list(map(present_version, files))
        was_written = any(old.version[:1] != new.version[:1] for old, new in zip(before, versions, strict=True))
        was_unmounted = bool(files and failure and isinstance(failure.__context__, OSError))
        if may_read_again and (was_written or was_unmounted):
            items, may_read_again = itertools.islice(read(), given, None), False
        elif failure:
            raise failure
        elif found:
            given, may_read_again = given + 1, True
            yield found[0]
        else:
            return
