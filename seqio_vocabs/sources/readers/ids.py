"""Files of token ids: Megatron's .bin with its .idx, and the flat files of OLMo, datatrove and llm.c."""

import functools
import itertools
import re
import struct
from collections.abc import Iterator
from typing import IO, NamedTuple

import numpy as np

from seqio_vocabs.core import ragged, storage
from seqio_vocabs.core.errors import DataError
from seqio_vocabs.sources.part import MAX_RECORD_BYTES, Entry, Part, ReadOptions
from seqio_vocabs.sources.selection import IdField, Selection
from seqio_vocabs.sources.streams import compression_of, damaged, open_stream

FORMATS = ("megatron", "flat")
_STRETCH_BYTES = 2 << 20
# The mark, the version, the type of the ids, and the numbers of sequences and of document boundaries.
_MEGATRON_HEADER = struct.Struct("<9sQBQQ")
_MEGATRON_TYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}
# llm.c writes a header of 256 int32: one of these marks, a version, and the number of ids.
_LLM_C_TYPES, _LLM_C_BYTES = {20240520: "<u2", 20240801: "<u4"}, 1024
_ABOVE_EVERY_ID = 1 << 21
# What these tools write beside the ids. Each alternative is named after the suffix of the file that has the ids.
_COMPANION = re.compile(r"(?P<bin>\.idx)$|(?P<ds>\.ds\.(index|metadata|loss))$|(?P<npy>\.csv\.gz)$")


class Documents(NamedTuple):
    """Some consecutive documents of a file."""

    part: Part
    ids: np.ndarray
    lengths: np.ndarray
    # In Megatron's files each document's number, from 1. In a flat file, its offset in bytes.
    places: np.ndarray


def without_companions(paths: list[str]) -> list[str]:
    present = set(paths)

    def is_companion(path: str) -> bool:
        found = _COMPANION.search(path)
        return bool(found and f"{path[: found.start()]}.{found.lastgroup}" in present)

    return list(itertools.filterfalse(is_companion, paths))


def index_of(path: str) -> str:
    return path.removesuffix(".bin") + ".idx"


def read(part: Part, selection: Selection, options: ReadOptions) -> Iterator[Entry]:
    return (entry for documents in read_stretches(part, selection) for entry in entries_of(documents, selection))


def entries_of(documents: Documents, selection: Selection) -> Iterator[Entry]:
    name, each = _field_of(documents.part, selection).name, ragged.unflatten([documents.ids, documents.lengths])
    return zip(documents.places.tolist(), (functools.partial(_record, name, ids) for ids in each), strict=True)


def _record(name: str, ids: np.ndarray) -> dict[str, list[int]]:
    return {name: ids.tolist()}


def _field_of(part: Part, selection: Selection) -> IdField:
    if selection.id_field is None:
        raise DataError(f"{part.path} holds token ids, not text.", 'Pass objective="tokens".', {"objective": "tokens"})
    return selection.id_field


def read_stretches(part: Part, selection: Selection) -> Iterator[Documents]:
    field = _field_of(part, selection)
    if compression_of(part.path):
        raise DataError(f"{part.path} holds token ids, and is compressed.", "Unpack it.")
    for documents in _of_megatron(part) if part.format == "megatron" else _of_flat(part, field.eos_id):
        ids = documents.ids
        if len(ids) and not 0 <= ids.min() <= ids.max() < field.vocab_size:
            raise DataError(
                f"{part.path} holds the id {ids[(ids < 0) | (ids >= field.vocab_size)][0]}, and the vocabulary has "
                f"{field.vocab_size:,} ids.",
                "Pass the vocabulary that made the file.",
            )
        yield documents._replace(ids=ids.astype(np.int32))


def _values(stream: IO[bytes], path: str, offset: int, dtype: str, count: int) -> np.ndarray:
    stream.seek(int(offset))
    if len(data := stream.read(size := int(count) * np.dtype(dtype).itemsize)) < size:
        raise damaged(path, "it ends early")
    return np.frombuffer(data, dtype)


def _of_megatron(part: Part) -> Iterator[Documents]:
    """A part's share of the bytes stands for the same share of the documents. One may be several sequences."""
    with open_stream(path := index_of(part.path), (0, 0)) as index:
        header = _values(index, path, 0, "u1", _MEGATRON_HEADER.size).tobytes()
        mark, version, code, sequences, boundaries = _MEGATRON_HEADER.unpack(header)
        if (mark, version) != (b"MMIDIDX\0\0", 1) or code not in _MEGATRON_TYPES:
            raise DataError(f"{path} isn't Megatron's index of token ids, in its version 1.", "Check the file.")
        dtype, count = _MEGATRON_TYPES[code], max(boundaries - 1, 0)
        width, first, end = np.dtype(dtype).itemsize, count * part.start // part.size, count * part.end // part.size
        at_lengths, at_offsets, at_bounds = (len(header) + size * sequences for size in (0, 4, 12))

        def offsets_of(low: int, high: int) -> np.ndarray:
            """Where the sequences from `low` up to `high` begin in the .bin, and where the last one ends."""
            lengths = _values(index, path, at_lengths + 4 * low, "<i4", high - low)
            offsets = _values(index, path, at_offsets + 8 * low, "<i8", high - low)
            found = (offsets[0] if len(offsets) else 0) + width * ragged.offsets(lengths.astype(np.int64))
            if (lengths < 0).any() or (found[:-1] != offsets).any():
                raise damaged(path, "its sequences don't follow each other")
            return found

        size = offsets_of(max(sequences - 1, 0), sequences)[-1]
        if size != part.size:
            raise DataError(
                f"{path} describes {size:,} bytes, and {part.path} has {part.size:,}.", "Copy both files again."
            )
        bounds = _values(index, path, at_bounds + 8 * first, "<i8", end - first + 1)
        is_whole = (first or not bounds[0]) and (end < count or bounds[-1] == sequences)
        if not is_whole or (np.diff(bounds) < 0).any() or not 0 <= bounds[0] <= bounds[-1] <= sequences:
            raise damaged(path, "its documents don't cover its sequences")
        offsets = offsets_of(bounds[0], bounds[-1])[bounds - bounds[0]]
    cuts = np.unique([0, *np.flatnonzero(np.diff(offsets // _STRETCH_BYTES)) + 1, end - first]).tolist()
    with open_stream(part.file, (int(offsets[0]), int(offsets[-1]))) as stream:
        for low, high in itertools.pairwise(cuts):
            lengths = np.diff(offsets[low : high + 1]) // width
            ids = _values(stream, part.path, offsets[low], dtype, lengths.sum())
            yield Documents(part, ids, lengths, first + 1 + np.arange(low, high))


def _flat_layout(part: Part) -> tuple[int, str]:
    """Where a flat file's ids begin, and their type."""
    if part.path.endswith(".ds") and storage.is_file(f"{part.path}.loss"):
        raise DataError(f"{part.path}.loss masks the loss, and can't be read.", "To train on every id, remove it.")
    with open_stream(part.file, (0, 1 << 16)) as stream:
        head = stream.read(1 << 16)
        if head.startswith(np.lib.format.MAGIC_PREFIX):
            stream.seek(0)
            is_first = np.lib.format.read_magic(stream) == (1, 0)
            read_header = np.lib.format.read_array_header_1_0 if is_first else np.lib.format.read_array_header_2_0
            shape, _, kind = read_header(stream)
            if len(shape) != 1 or kind.kind not in "iu":
                raise DataError(f"{part.path} holds {kind} of the shape {shape}.", "Save the ids as one flat array.")
            start, dtype, count = stream.tell(), kind.str, shape[0]
        elif llm_c_type := _LLM_C_TYPES.get(int.from_bytes(head[:4], "little")):
            start, dtype, count = _LLM_C_BYTES, llm_c_type, int.from_bytes(head[8:12], "little")
        else:  # Read as a wider type than their own, ids come out far too large.
            samples = (np.frombuffer(head, f"<u{size}", len(head) // size) for size in (8, 4))
            width = next((ids.itemsize for ids in samples if len(ids) and ids.max() < _ABOVE_EVERY_ID), 2)
            start, dtype, count = 0, f"<u{width}", part.size // width
    if (size := start + count * np.dtype(dtype).itemsize) != part.size:
        raise damaged(part.path, f"{count:,} ids take {size:,} bytes, and it has {part.size:,}")
    return start, dtype


def _of_flat(part: Part, eos_id: int | None) -> Iterator[Documents]:
    """The documents that begin in the part. Each ends after an EOS, or with the file."""
    header, dtype = _flat_layout(part)
    width = np.dtype(dtype).itemsize
    first, end, total = (-(-max(offset - header, 0) // width) for offset in (part.start, part.end, part.size))
    # `held` has the ids from `at` on. The id before the part shows whether a document begins with it.
    at, held, is_at_document = max(first - 1, 0), np.zeros(0, dtype), not first
    with open_stream(part.file, (header + at * width, part.end)) as stream:
        while at + (not is_at_document) < end and first < end:
            done = at + len(held)
            count = min(max(_STRETCH_BYTES // width, len(held)), total - done)
            held = np.concatenate([held, _values(stream, part.path, header + done * width, dtype, count)])
            bounds = np.flatnonzero(held == eos_id) + 1
            is_last = done + count == total
            if not len(bounds) and (held.nbytes > MAX_RECORD_BYTES or (is_last and not at and is_at_document)):
                where = "" if is_last else f" in {MAX_RECORD_BYTES >> 20} MiB"
                raise DataError(
                    f"{part.path} has no EOS (id {eos_id}){where}, so it can't be cut into documents.",
                    "Pass the vocabulary that made it. If another token parts its documents, name that as eos_token.",
                )
            bounds = np.unique([*([0] if is_at_document else []), *bounds.tolist(), *([len(held)] if is_last else [])])
            bounds = bounds[: bounds.searchsorted(end - at) + 1].astype(np.int64)
            if len(bounds) > 1:
                yield Documents(
                    part, held[bounds[0] : bounds[-1]], np.diff(bounds), header + (at + bounds[:-1]) * width
                )
            used, is_at_document = (bounds[-1], True) if len(bounds) else (len(held), False)
            at, held = at + int(used), held[used:]
