"""CSV and TSV."""

import csv
import dataclasses
import itertools
import warnings
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

from seqio_vocabs.core.errors import BadRecordError, DataError
from seqio_vocabs.sources.part import MAX_RECORD_BYTES, Entry, Part, ReadOptions, bounded
from seqio_vocabs.sources.records import no_field
from seqio_vocabs.sources.selection import Selection
from seqio_vocabs.sources.streams import open_text

_DELIMITERS = {",": "commas", ";": "semicolons", "\t": "tabs", "|": "bars"}
# The header must be among this many lines that aren't blank.
_HEAD_LINES = 5


class _Header(NamedTuple):
    delimiter: str
    # How many lines, blank ones too, lie above it.
    above: int
    # As they are written, and as the Task calls them.
    cells: list[str]
    names: list[str]
    # Whether a space follows each delimiter, as in "id, text". It is then no part of the values either.
    is_spaced: bool = False


def _rows(lines: Iterable[str], delimiter: str, quoted: bool | None, strict: bool, is_spaced: bool = False) -> Any:
    quoting: Any = csv.QUOTE_NONE if quoted is False else csv.QUOTE_MINIMAL
    return csv.reader(lines, delimiter=delimiter, strict=strict, quoting=quoting, skipinitialspace=is_spaced)


def _stripped(row: list[str]) -> list[str]:
    # Files that were joined with `cat` have a BOM at each seam, which also keeps a quote from being read as one.
    return [(cell[1:].strip('"') if cell.startswith("\ufeff") else cell).strip() for cell in row]


def _candidates(head: list[str], delimiter: str, selection: Selection, quoted: bool | None) -> Iterator[_Header]:
    """The first line, and each that has only titles above it. A title is one cell."""
    fields = *(selection.stored_fields or ()), *selection.later_fields, *selection.fields, *selection.keep_fields
    wanted = {name.lower(): name for name in fields}
    rows, above = _rows(head, delimiter, quoted, strict=False), 0
    for row in rows:
        if any(cells := _stripped(row)):
            alike = [wanted.get(cell.lower(), cell) for cell in cells]
            names = [cell if name in cells else name for cell, name in zip(cells, alike, strict=True)]
            is_spaced = len(row) > 1 and all(cell.startswith(" ") for cell in row[1:])
            yield _Header(delimiter, above, cells, cells if selection.preprocess else names, is_spaced)
            if sum(map(bool, cells)) > 1:
                return
        above = rows.line_num


def _find_header(head: list[str], part: Part, selection: Selection, options: ReadOptions) -> _Header:
    """The usual reading if it has the Task's fields, or else the only other one that has."""
    usual = options.delimiter or ("\t" if part.format == "tsv" else ",")
    delimiters = [usual] if options.delimiter else list(dict.fromkeys([usual, *_DELIMITERS]))
    candidates = [list(_candidates(head, delimiter, selection, options.quoted)) for delimiter in delimiters]
    first = next(iter(candidates[0]), _Header(usual, 0, [], []))

    def fits(header: _Header) -> bool:
        if selection.preprocess:  # Nobody knows which fields the steps need.
            return header.above == first.above and len(header.names) > 1
        names = set(header.names)
        return selection.required.keys() <= names and not names.isdisjoint([*selection.fields, *selection.later_fields])

    if fits(first):
        return first
    readings: dict[tuple[Any, ...], _Header] = {}
    for header in filter(fits, itertools.chain(*candidates)):
        # A header of one column reads the same with every delimiter.
        readings.setdefault((header.above, *header.names), header)
    place = f"{part.path}, line {first.above + 1}"
    if len(readings) > 1:
        ways = " or ".join(
            f"line {h.above + 1} with {_DELIMITERS.get(h.delimiter, h.delimiter)}" for h in readings.values()
        )
        raise DataError(
            f"{place}: the header could be {ways}.", "Pass delimiter, and remove the lines above the header."
        )
    if readings or selection.preprocess:
        return next(iter(readings.values()), first)
    for other, called in _DELIMITERS.items():
        if other != usual and other in "".join(first.cells):
            if options.delimiter:
                raise DataError(
                    f"{place}: the columns are separated by {called}.",
                    f"Pass delimiter={other!r}.",
                    {"delimiter": other},
                )
            first = candidates[delimiters.index(other)][0]
            break
    fields = {**selection.fields, **selection.required}
    name = next(name for name in (*selection.required, *fields) if name not in first.names)
    error = no_field(name, fields[name], first.cells)
    raise DataError(f"{place}: {error.cause}", f"{error.hint} The first line must name the columns.", error.options)


def _refuse(cause: str, hint: str) -> Callable[[], Any]:
    def parse() -> None:
        raise BadRecordError(cause, hint)

    return parse


def read(part: Part, selection: Selection, options: ReadOptions) -> Iterator[Entry]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_RECORD_BYTES))
    with open_text(part.file) as text:
        lines, head = iter(lambda: bounded(text.readline, part.path), ""), []
        for text_line in lines:
            head.append(text_line)
            if text_line.strip(" \t\n,;") and sum(bool(line.strip(" \t\n,;")) for line in head) == _HEAD_LINES:
                break
        if not "".join(head).strip(" \t\n,;"):
            return
        header = _find_header(head, part, selection, options)
        for name in filter(None, selection.wanted_among(header.names)):
            if header.names.count(name) > 1:
                raise DataError(f'{part.path}, line {header.above + 1}: two columns are named "{name}".', "Rename one.")
        if title := "".join(head[: header.above]).strip(" \t\n,;"):
            warnings.warn(f"{part.path}: {title[:60]!r} is above the header, and is left out.", stacklevel=1)
        yield from _entries(itertools.chain(head[header.above :], lines), part, header, selection, options)


def _entries(
    lines: Iterable[str], part: Part, header: _Header, selection: Selection, options: ReadOptions
) -> Iterator[Entry]:
    rows = _rows(lines, header.delimiter, options.quoted, strict=True, is_spaced=header.is_spaced)
    width = len(header.names)
    # A row that lacks only a stored column is still a document, since columns decide no tokens.
    wanted = set(dataclasses.replace(selection, stored_fields=None).wanted_among(header.names))
    header_cells = sorted(cell.lower() for cell in header.cells)
    longest = max(map(len, header.cells)) + 8
    while True:
        line = header.above + rows.line_num + 1
        try:
            row = next(rows)
        except StopIteration:
            return
        except csv.Error as error:
            # Not a record to skip: after a stray quote, nobody knows where the next one starts.
            raise DataError(
                f"{part.path}, line {line}: a quote is out of place ({error}).",
                "Fix that line or, if the file's quotes are plain text, pass quoted=False.",
                {"quoted": False},
            ) from None
        if line == header.above + 1 or not any(cell.strip() for cell in row):
            continue
        if options.quoted is None and header.delimiter == "\t" and any("\t" in cell and "\n" in cell for cell in row):
            raise DataError(
                f"{part.path}, line {line}: quotes enclose both a tab and a line break. That is either one value, or "
                "several records whose text has quotes.",
                "Pass quoted=False if the file's quotes are plain text, and quoted=True if they enclose values.",
                {"quoted": False},
            )
        if max(map(len, row)) <= longest and sorted(cells := [cell.lower() for cell in _stripped(row)]) == header_cells:
            if cells != [cell.lower() for cell in header.cells]:
                raise DataError(
                    f"{part.path}, line {line}: a second header has the columns in another order.",
                    "If several files were joined into this one, pass them separately.",
                )
            yield line, _refuse("the header appears again, as when files are joined.", "Remove that line.")
        elif any(row[width:]) or not wanted.isdisjoint(header.names[len(row) :]):
            hint = f"Quote any text that holds {header.delimiter!r}."
            yield line, _refuse(f"{len(row)} columns, but the header has {width}.", hint)
        else:
            yield line, dict(zip(header.names, row, strict=False)).copy
