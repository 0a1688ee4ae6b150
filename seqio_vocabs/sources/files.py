"""Files as a source."""

import contextlib
import dataclasses
import itertools
import logging
import os
import warnings
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from seqio_vocabs.core import ragged, storage
from seqio_vocabs.core.errors import BadRecordError, DataError
from seqio_vocabs.core.identity.comparing import always_stored
from seqio_vocabs.core.identity.describing import Description, whole_options
from seqio_vocabs.core.text import visible
from seqio_vocabs.sources import chunks, holdout, readers, shares, splits
from seqio_vocabs.sources.chunks import Chunk
from seqio_vocabs.sources.part import Entry, Part, ReadOptions
from seqio_vocabs.sources.patterns import expand, matching
from seqio_vocabs.sources.readers import arrow, ids, lines
from seqio_vocabs.sources.selection import STORED, RecordValues, Selection, StoredRow, in_blocks
from seqio_vocabs.sources.source import Block, Source, Tally
from seqio_vocabs.sources.streams import check_not_a_pointer, compression_of, damaged, reading_data

Patterns = str | os.PathLike[str] | Sequence[str | os.PathLike[str]]

BLOCK_RECORDS = 8192
# A cache gets SeqIO's default of 64 shards, which suits many cores and hosts, unless they'd be outside these sizes.
_USUAL_SHARDS = 64
_SMALLEST_SHARD_BYTES = 256 << 10
_LARGEST_SHARD_BYTES = 64 << 20
# A file that must be read through to count its records is counted only up to this size.
_COUNTED_BYTES = 1 << 20
_log = logging.getLogger("seqio_vocabs")


def patterns_by_split(patterns: Sequence[str], options: ReadOptions) -> dict[str, list[str]]:
    """For each split that these files, folders and patterns hold, those that hold it. Train is the first."""
    found: dict[str, list[str]] = {splits.TRAIN: []}
    with storage.sharing_listings():
        for given in patterns:
            with reading_data():
                pattern = storage.pinned(storage.absolute(given), [])
            paths = [file.path for file in expand(pattern, with_notes=options.format == "text_file")]
            groups = splits.by_split(pattern, paths, options)
            for split in [splits.TRAIN] if splits.is_obeyed(pattern, groups) else groups:
                found.setdefault(split, []).append(given)
    return {split: split_patterns for split, split_patterns in found.items() if split_patterns}


class Files(Source):
    def __init__(self, patterns: Mapping[str, Patterns], selection: Selection, options: ReadOptions) -> None:
        Source.__init__(self, selection)
        if options.format not in (None, *readers.FORMATS):
            raise DataError(f"There is no format {options.format!r}.", f"Pass one of {', '.join(readers.FORMATS)}.")
        if options.delimiter is not None and len(options.delimiter) != 1:
            raise DataError(
                f"The delimiter {options.delimiter!r} isn't one character.", "Pass a single character, such as ';'."
            )
        self.given_patterns = {
            split: [os.fspath(p) for p in ([given] if isinstance(given, str | os.PathLike) else given)]
            for split, given in patterns.items()
        }
        if options.holdout is not None:
            self.given_patterns = holdout.with_validation(self.given_patterns, options.holdout)
        self.patterns = {split: list(map(storage.absolute, given)) for split, given in self.given_patterns.items()}
        self.options = options
        # The files of an existing cache. A dataset on the hub is read at their commit.
        self.cached_files: list[str] = []

    def __repr__(self) -> str:
        return f"FileSource({self.given_patterns})"

    @property
    def splits(self) -> Sequence[str]:
        return tuple(self.patterns)

    def identity(self) -> Description:
        return Description(dict(self.patterns))

    def names(self, split: str) -> list[Any]:
        return [self.given_patterns.get(split), self.patterns.get(split)]

    def read_settings(self) -> dict[str, Any]:
        quoted = {"quoted": self.options.quoted is not False}
        return whole_options(self.options) | quoted | always_stored(all_files=self.options.all_files)

    def list_parts(self, split: str) -> list[Part]:
        """Each file, whole."""
        if split not in self.patterns:
            raise DataError(
                f"There is no split {split!r}, only {', '.join(self.patterns)}.",
                "Pass one of those, or add the split to the source.",
            )
        with storage.sharing_listings():
            files = self._files_of_split(split)
            if not files:
                raise DataError(f"The split {split!r} names no file.", "Give it a file pattern.")
            self._check_shared_files(split, files.keys())
        parts = storage.side_by_side(self._whole, files.values(), next(iter(files)))
        if self.options.holdout and split in (holdout.TRAIN, holdout.VALIDATION):
            return [dataclasses.replace(part, is_held_out=split == holdout.VALIDATION) for part in parts]
        return parts

    def _pinned(self, patterns: Sequence[str]) -> list[str]:
        with reading_data():
            return [storage.pinned(pattern, self.cached_files) for pattern in patterns]

    def _expand(self, pattern: str) -> dict[str, storage.FileInfo]:
        return {file.path: file for file in expand(pattern, with_notes=self.options.format == "text_file")}

    def _files_of_split(self, split: str) -> dict[str, storage.FileInfo]:
        split = self._split_of_files(split)
        files: dict[str, storage.FileInfo] = {}
        for pattern in self._pinned(self.patterns[split]):
            found = self._expand(pattern)
            paths = self._without_evaluation(list(found)) if split == splits.TRAIN else list(found)
            chosen = splits.files_of(split, pattern, splits.by_split(pattern, paths, self.options))
            if len(chosen) < len(found):
                _log.info("The split %r reads %d of the %d files of %s.", split, len(chosen), len(found), pattern)
            files |= {path: found[path] for path in chosen}
        return files

    def _split_of_files(self, split: str) -> str:
        """A holdout's two splits read the same files."""
        return holdout.TRAIN if self.options.holdout and split == holdout.VALIDATION else split

    def _patterns_of_others(self, split: str) -> dict[str, list[str]]:
        return {name: self._pinned(x) for name, x in self.patterns.items() if self._split_of_files(name) != split}

    def _without_evaluation(self, paths: list[str]) -> list[str]:
        """Of the files that a pattern of the train split matches, leaves out those that the user gave to evaluation."""
        others = self._patterns_of_others(splits.TRAIN)
        patterns = [
            pattern
            for name, split_patterns in others.items()
            if splits.is_for_evaluation(name)
            for pattern in split_patterns
        ]
        # A pattern that matches them all is the same folder, of which each split takes its own files.
        parts = [matched for pattern in patterns if len(matched := matching(pattern, paths)) < len(paths)]
        left = sorted(set(paths).difference(*parts))
        return left if left and not self.options.all_files else paths

    def _check_shared_files(self, split: str, paths: Collection[str]) -> None:
        for other, patterns in self._patterns_of_others(self._split_of_files(split)).items():
            # Listing another split costs requests, so it is done only if one of its patterns could reach these files.
            if not any(matching(pattern, list(paths)) for pattern in patterns):
                continue
            try:
                others = self._files_of_split(other).keys()
            except DataError:  # Reading that split reports it.
                continue
            if not (shared := sorted(others & paths)):
                continue
            first, second = sorted((split, other))
            cause = f"The splits {first!r} and {second!r} both read {splits.named(shared)}."
            is_named_twice = others == set(paths) or {*shared} <= {*patterns} & {*self.patterns[split]}
            is_leak = splits.TRAIN in (split, other) and any(map(splits.is_for_evaluation, (split, other)))
            if is_leak and not is_named_twice and not self.options.all_files:
                raise DataError(cause, "Give each split files of its own or, if that is meant, pass all_files=True.")
            warnings.warn(visible(f"{cause} To hold data out, give each split files of its own."), stacklevel=1)

    def _whole(self, file: storage.FileInfo) -> Part:
        path, size, version = file
        check_not_a_pointer(file)
        format = self.options.format or readers.format_of(file)
        if not size and (compression_of(path) or not readers.FORMATS[format].can_be_blank):
            raise damaged(path, "it has no bytes")
        return Part(path, format, size, 0, size, version=version)

    def files_of(self, parts: Sequence[Part]) -> list[storage.FileInfo]:
        return [part.file for part in parts]

    def count_shards(self, parts: Sequence[Part], at_least: int | None, usual: int = _USUAL_SHARDS) -> int:
        """Unless more are asked for, a number for which no file has to be read twice."""
        size, streams = sum(part.size for part in parts), sum(not part.is_seekable for part in parts)
        wanted = min(size // _SMALLEST_SHARD_BYTES, usual) if at_least is None else at_least
        count = max(wanted, -(-size // _LARGEST_SHARD_BYTES), 1)
        return max(min(streams, count) if streams else count, at_least or 1)

    def count_records(self, part: Part) -> int | None:
        """Bad ones too. None if that would take long."""
        if part.is_seekable and part.format not in ids.FORMATS:
            return lines.count_lines(part) if part.is_lines else arrow.count_parquet(part)
        if part.format == "text_file":
            return 1
        return sum(1 for _ in self._entries(part)) if part.size <= _COUNTED_BYTES else None

    def shard_sizes(self, parts: Sequence[Part], count: int) -> list[int]:
        return shares.contiguous_sizes(parts, count)

    def read_chunks(self, split: str, parts: Sequence[Part], index: int, count: int, tally: Tally) -> Iterator[Chunk]:
        share = shares.contiguous_share(parts, index, count)
        return chunks.joined(stretch for part in share for stretch in self._stretches(part, tally))

    def for_cache_job(self, stored_fields: Sequence[str]) -> "Files":
        """A copy whose blocks also have each record's file, its number there, and these fields. It needs no SeqIO."""
        copy = Files({}, dataclasses.replace(self.selection, stored_fields=tuple(stored_fields)), ReadOptions())
        copy.options = self.options
        copy.given_patterns, copy.patterns, copy.cached_files = self.given_patterns, self.patterns, self.cached_files
        vars(copy).update({name: value for name, value in vars(self).items() if name == "kept_columns"})
        return copy

    def blocks_of(self, chunk: Chunk, tally: Tally) -> Iterator[Block]:
        rows: list[RecordValues] = []
        # Of each row: its file, its number, and its stored fields.
        stored: list[Sequence[Any]] = []
        for stretch in chunk:
            part = stretch.part
            if isinstance(stretch, chunks.Ids):
                yield self._block_of_ids(stretch)
                continue
            if isinstance(stretch, chunks.Lines) and (columns := self.plain_columns(part, stretch.data)):
                columns, more = columns[: len(self.selection.fields)], columns[len(self.selection.fields) :]
                more = more and [[part.path] * len(more[0]), [stretch.number + line for line in more[0]], *more[1:]]
                if len(chunk) == 1:  # The usual case, in which the columns needn't be turned into rows and back.
                    yield from [self.as_block(columns) | self._stored_block(more)] if columns[0] else []
                    return
                rows += map(list, zip(*columns, strict=True))
                stored += zip(*more, strict=True)
            else:
                for number, entry in stretch.entries(self.selection):
                    rows += (made := list(self.rows(part, tally, [entry])))
                    stored += ((part.path, number, *row.stored) for row in made if isinstance(row, StoredRow))
        done = 0
        for block in self.in_blocks(iter(rows), 2 * shares.BLOCK_BYTES):
            more = list(map(list, zip(*stored[done : (done := done + len(block[0]))], strict=True)))
            yield self.as_block(block) | self._stored_block(more)

    def _stored_block(self, columns: Sequence[Sequence[Any]]) -> Block:
        names = "file", "record", *(self.selection.stored_fields or ())
        return {STORED + name: [np.fromiter(x, object, len(x))] for name, x in zip(names, columns, strict=False)}

    def _block_of_ids(self, stretch: chunks.Ids) -> Block:
        """The ids stay numbers, and not JSON as in a row."""
        part, values, lengths, _ = stretch.documents
        no_values = ([None] * len(lengths) for _ in self.selection.stored_fields or ())
        more = [[part.path] * len(lengths), stretch.numbers.tolist(), *no_values]
        return {next(iter(self.selection.fields)): [values, lengths]} | self._stored_block(more)

    def start_of(self, chunk: Chunk) -> Chunk:
        return [chunk[0].start()]

    def plain_columns(self, part: Part, data: bytes | None = None) -> list[list[Any]] | None:
        """The lines of a part, or those in `data`, by column. None where the records must be read one by one."""
        columns = lines.read_columns(part, self.selection, data)
        if not columns or part.is_held_out is None:
            return columns
        is_taken = [
            bool(self._on_side([row], part)) for row in zip(*columns[: len(self.selection.fields)], strict=True)
        ]
        return [list(itertools.compress(column, is_taken)) for column in columns]

    def _on_side(self, rows: list[Any], part: Part) -> list[Any]:
        """Those of one record's rows that belong to the side of the holdout that is being read."""
        if part.is_held_out is None:
            return rows
        groups, share = [rows] if self.selection.is_corrected else [[row] for row in rows], self.options.holdout or 0
        taken = (group for group in groups if holdout.is_held_out(group, self.selection, share) == part.is_held_out)
        return [row for group in taken for row in group]

    def _stretches(self, part: Part, tally: Tally) -> Iterator[chunks.Stretch]:
        """A part that begins inside a file of lines or a flat file numbers its records from its own start."""

        def of_lines() -> Iterator[chunks.Lines]:
            count = 0
            for offset, data in lines.read_stretches(part, shares.BLOCK_BYTES):
                yield chunks.Lines(part, offset, data, count + 1)
                count += lines.count_line_feeds(data)
            tally.numbered_by_file[part.path] = count if part.is_lines else 0

        def of_ids() -> Iterator[chunks.Ids]:
            count = 0
            for documents in ids.read_stretches(part, self.selection):
                in_part = count + 1 + np.arange(len(documents.lengths))
                yield chunks.Ids(documents, in_part if part.format == "flat" else documents.places)
                count += len(in_part)
            tally.numbered_by_file[part.path] = count if part.format == "flat" else 0

        def read() -> Iterator[chunks.Stretch]:
            selection = self.selection
            if part.format in ids.FORMATS:
                if selection.takes_plain_ids and part.is_held_out is None:
                    return of_ids()
                entries = (entry for stretch in of_ids() for entry in stretch.entries(selection))
            elif part.format in ("jsonl", "text"):
                if part.turn.readers == 1:
                    return of_lines()
                entries = (entry for stretch in of_lines() for entry in stretch.entries(selection))
            else:
                entries = (
                    (entry[0], entry) for entry in readers.FORMATS[part.format].read(part, selection, self.options)
                )
            return chunks.parsed(part, part.turn.pick(entries), BLOCK_RECORDS)

        with reading_data():
            yield from storage.read_unchanged([part.file], read)

    def in_blocks(self, rows: Iterator[RecordValues], max_bytes: float) -> Iterator[list[Sequence[Any]]]:
        """Each block as its columns' values."""
        blocks = in_blocks(rows, max_bytes, BLOCK_RECORDS, has_origin=not self.selection.is_plain)
        return (list(zip(*block, strict=True)) for block in blocks)

    def as_block(self, columns: Sequence[Sequence[Any]]) -> Block:
        pairs = zip(self.columns.items(), columns or itertools.repeat(()), strict=False)
        return {name: ragged.flatten(values, column) for (name, column), values in pairs}

    def _entries(self, part: Part) -> Iterator[Entry]:
        return part.turn.pick(readers.FORMATS[part.format].read(part, self.selection, self.options))

    def rows(self, part: Part, tally: Tally, entries: Iterable[Entry] | None = None) -> Iterator[RecordValues]:
        """Of the whole part, or of those `entries` of it that have been read."""
        file = os.fsencode(f"{part.format} {part.path}")
        for place, parse in self._entries(part) if entries is None else entries:
            origin = b"%d %b" % (place, file)
            try:
                yield from self._on_side(self.rows_of(parse(), origin, tally), part)
            except BadRecordError as error:
                self.reject(origin, error, tally)

    def records(self, split: str) -> Iterator[Any]:
        for file in self.list_parts(split):
            for _, parse in self._entries(file):
                with contextlib.suppress(BadRecordError):
                    yield parse()

    def why_not_once_in_order(self, parts: Sequence[Part], shards: int) -> DataError | None:
        if self.options.holdout:
            return DataError("holdout reads each record twice", "Give the source a validation split of its own.")
        streams = sum(not part.is_seekable for part in parts)
        if shards > 1 and streams and (streams < len(parts) or streams < shards):
            return DataError("the shards don't take these files in order", "Pass --max_shards 1.")
        return None

    def place_of(self, origin: bytes) -> str:
        place, format, path = os.fsdecode(origin).split(" ", 2)
        return readers.describe_place(path, format, int(place))

    def reject(self, origin: bytes, error: BadRecordError, tally: Tally) -> None:
        if not self.options.skip_bad_records:
            hint = f"{error.hint} To leave such records out, set skip_bad_records."
            raise DataError(
                f"{self.place_of(origin)}: {error.cause}", hint.lstrip(), error.options
            ) from error.__cause__
        if len(tally.skipped) < tally.logged_skips and origin not in tally.skipped:
            _log.warning("Skipped %s", visible(f"{self.place_of(origin)}: {error}"))
        tally.skipped.add(origin)
