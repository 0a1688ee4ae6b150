"""Whether a data file still has the bytes that it had when it was listed.

A `touch`, a copy that is put in its place, and a remounted bucket all change a file's version and not its bytes. So a
checksum is taken before a file is first read, and decides once its version has changed.
"""

import logging
from collections.abc import Sequence
from typing import NamedTuple

import google_crc32c

from seqio_vocabs.core import storage
from seqio_vocabs.core.storage import FileInfo
from seqio_vocabs.sources.streams import changed, unreadable

# Of files up to this size in all, every byte counts. Reading more would hold up the start, so of those a few samples.
_SMALL_BYTES = 32 << 20
_SAMPLES = 8
_SAMPLE_BYTES = 4 << 10
_log = logging.getLogger("seqio_vocabs")


class _Checksum(NamedTuple):
    value: int
    is_whole: bool


# Both are keyed by the file as it was listed. The second has the last version that was found to have its bytes.
_checksums: dict[FileInfo, _Checksum] = {}
_latest: dict[FileInfo, FileInfo] = {}


def _checksum(file: FileInfo, is_whole: bool) -> _Checksum:
    is_whole, checksum = is_whole or file.size <= _SAMPLES * _SAMPLE_BYTES, google_crc32c.Checksum()
    try:
        with storage.open_file(file.path) as stream:
            if is_whole:
                while data := stream.read(1 << 20):
                    checksum.update(data)
            else:
                for index in range(_SAMPLES):
                    stream.seek((file.size - _SAMPLE_BYTES) * index // (_SAMPLES - 1))
                    checksum.update(stream.read(_SAMPLE_BYTES))
    except FileNotFoundError:
        raise changed(file.path) from None
    except OSError as error:
        raise unreadable(file.path, error) from None
    return _Checksum(int.from_bytes(checksum.digest()), is_whole)


def remember(file: FileInfo, is_whole: bool = False) -> FileInfo:
    """Takes the file's checksum, once. Returns its last known version."""
    if file not in _checksums and not storage.is_remote(file.path):  # There, each sample would cost a request.
        _checksums[file] = _checksum(file, is_whole)
    return _latest.get(file, file)


def remember_if_small(files: Sequence[FileInfo]) -> None:
    """Also covers the files that are touched before they are first read."""
    if sum(max(file.size, _SAMPLES * _SAMPLE_BYTES) for file in files) <= _SMALL_BYTES:
        for file in files:
            remember(file, is_whole=True)


def is_as_remembered(file: FileInfo) -> bool | None:
    """None if no checksum was taken."""
    return _checksum(file, known.is_whole) == known if (known := _checksums.get(file)) else None


def check_unchanged(path: str, size: int, version: tuple[object, ...]) -> FileInfo:
    """Returns the file's last known version, which is the same as before unless it was touched or replaced."""
    file = FileInfo(path, size, version)
    latest = _latest.get(file, file)
    try:
        now = storage.stat(path)
        # What follows the first two values also changes with a file's permissions or links.
        if (now.size, now.version[:2]) == (size, latest.version[:2]):
            return latest
        is_known = storage.has_same_bytes(latest, now)
    except FileNotFoundError:
        raise changed(path) from None
    except OSError as error:
        raise unreadable(path, error) from None
    if now.size != size:
        raise changed(path)
    is_same = is_as_remembered(file)
    if not (is_known if is_same is None else is_same):
        raise changed(path)
    if not is_known and not _checksums[file].is_whole:
        _log.warning(
            "%s was touched or replaced. Its size and samples of its bytes are unchanged, so reading goes on.", path
        )
    _latest[file] = now
    return now
