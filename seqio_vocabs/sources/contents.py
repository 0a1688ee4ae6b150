"""Facts about data files by which a saved iterator knows them, also after they were copied to another machine."""

import hashlib
import os
from collections.abc import Sequence

from seqio_vocabs.core import storage
from seqio_vocabs.core.text import shared_length
from seqio_vocabs.sources.streams import reading_data

# Of data up to this size every byte counts. Of more, samples of this size in all.
_READ_BYTES = 256 << 20
_SAMPLE_BYTES = 4 << 10
_SAMPLES_PER_FILE = 256


def settings_of(files: Sequence[storage.FileInfo]) -> dict[str, str]:
    folder = os.path.dirname((first := min(files).path)[: shared_length(first, max(files).path)])
    is_small = sum(file.size for file in files) <= _READ_BYTES
    samples = None if is_small else min(max(_READ_BYTES // _SAMPLE_BYTES // len(files), 2), _SAMPLES_PER_FILE)
    return {
        f"the file {file.path.removeprefix(folder).lstrip('/')}": f"{file.size:,} bytes, {_digest(file, samples)}"
        for file in files
    } | {
        "the files' order": _short(" ".join(file.path.removeprefix(folder) for file in files).encode(errors="replace"))
    }


def _short(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:12]


def _digest(file: storage.FileInfo, samples: int | None) -> str:
    if storage.local_path(file.path) is None:
        # Reading every file would cost a request each, and an object store knows its objects' checksums.
        return _short(repr(file.version[:1]).encode())
    digest = hashlib.sha256()
    with storage.open_file(file.path) as stream:
        if samples is None or file.size <= samples * _SAMPLE_BYTES:
            digest = hashlib.file_digest(stream, "sha256")  # type: ignore[call-overload]
        else:
            for index in range(samples):
                stream.seek((file.size - _SAMPLE_BYTES) * index // (samples - 1))
                digest.update(stream.read(_SAMPLE_BYTES))
    with reading_data():
        storage.present_version(file)
    return digest.hexdigest()[:12]
