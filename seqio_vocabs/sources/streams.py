"""Opens data files as streams of bytes or text, wherever they lie and however they are compressed."""

import bz2
import codecs
import contextlib
import gzip
import io
import lzma
import sys
import zlib
from collections.abc import Iterator
from typing import IO, Any

from seqio_vocabs.core import storage
from seqio_vocabs.core.errors import DataError

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

COMPRESSIONS: dict[str, Any] = {".gz": gzip, ".gzip": gzip, ".zst": zstd, ".zstd": zstd, ".xz": lzma, ".bz2": bz2}
_SIGNATURES = {".gz": b"\x1f\x8b", ".zst": b"\x28\xb5\x2f\xfd", ".xz": b"\xfd7zXZ\0", ".bz2": b"BZh91AY&SY"}
# A pointer has a version, a SHA-256 and a size, on three lines.
_POINTER_SIZES = range(124, 144)


def compression_of(path: str) -> str | None:
    return next((suffix for suffix in COMPRESSIONS if path.lower().endswith(suffix)), None)


def damaged(path: str, why: object) -> DataError:
    return DataError(f"{path} is cut off or damaged ({why}).", "Copy it again.")


def unreadable(path: str, error: OSError) -> DataError:
    if isinstance(error, storage.ChangedError):
        return DataError(
            f"{path} was changed or removed while it was being read.",
            "Don't change the data during a run. Start the run again.",
        )
    hint = storage.advice(error, "Check the file and its permissions.")
    return DataError(f"Can't read {path}: {storage.reason(error)}.", hint)


@contextlib.contextmanager
def open_stream(file: str | storage.FileInfo, span: storage.Span | None = None) -> Iterator[IO[bytes]]:
    """The arguments are those of `storage.open_file`. A compressed file is always read from its start."""
    path = storage.path_of(file)
    suffix = compression_of(path)
    try:
        with storage.open_file(file, None if suffix else span) as stream:
            if suffix:
                with COMPRESSIONS[suffix].open(stream) as unpacked:
                    yield unpacked
            else:
                yield stream
    except (EOFError, zlib.error, zstd.ZstdError, lzma.LZMAError) as error:
        raise damaged(path, error) from None
    except OSError as error:
        # gzip and bz2 report bad data as an OSError that has no number.
        raise damaged(path, error) if suffix and error.errno is None else unreadable(path, error) from None


def check_not_a_pointer(file: storage.FileInfo) -> None:
    """A clone without Git LFS has a few lines of text in place of each large file."""
    if file.size not in _POINTER_SIZES:
        return
    with reading_data():
        is_pointer = storage.read_bytes(file.path).startswith(b"version https://git-lfs")
    if is_pointer:
        raise DataError(f"{file.path} is a Git LFS pointer, not the data.", "Run `git lfs pull` in its folder.")


def check_encoding(stream: IO[bytes], path: str) -> None:
    """Refuses a file that isn't UTF-8 text, as far as its first bytes show."""
    head = stream.read(10)
    stream.seek(0)
    for suffix, signature in _SIGNATURES.items():
        if head.startswith(signature):
            raise DataError(f"{path} is compressed.", f"Give it the suffix {suffix}.")
    if head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) or head[:4].count(0) >= 2:
        raise DataError(f"{path} is saved as UTF-16 or UTF-32.", "Save it as UTF-8.")


@contextlib.contextmanager
def open_text(file: str | storage.FileInfo, span: storage.Span | None = None) -> Iterator[IO[str]]:
    with open_stream(file, span) as stream:
        check_encoding(stream, storage.path_of(file))
        # A bad byte is kept, so that its record is the one refused.
        yield io.TextIOWrapper(stream, "utf-8-sig", errors="surrogateescape")


@contextlib.contextmanager
def reading_data() -> Iterator[None]:
    """Turns a failure to read a data file, or a change of it, into a `DataError`."""
    try:
        yield
    except OSError as error:
        raise unreadable(error.filename, error) from None
