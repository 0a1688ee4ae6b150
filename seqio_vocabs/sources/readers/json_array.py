"""A JSON file that is one array of records, or indented objects. It is read a record at a time, at any size.

ijson is a little faster. But it refuses the NaN and the large integers that Python writes, and it turns half a
surrogate pair into "?".
"""

import itertools
import json
import re
from collections.abc import Iterator
from typing import IO, Any

from seqio_vocabs.core.errors import DataError
from seqio_vocabs.core.storage import FileInfo
from seqio_vocabs.sources.part import MAX_RECORD_BYTES, Entry, Part, ReadOptions
from seqio_vocabs.sources.selection import Selection
from seqio_vocabs.sources.streams import open_text

_READ_CHARACTERS = 1 << 18
_SPACE = re.compile(r"[ \t\r\n]*")
_OPEN_OBJECT = re.compile(r"\{([^\r\n]*[,{\[])?[ \t]*[\r\n]\s*?(\"|[ \t]+\S)")


def is_whole(file: FileInfo) -> bool:
    """Whether a file is an array, or begins with an object that goes on in the next line. Else it is JSON Lines."""
    with open_text(file, (0, 0)) as stream:
        start = stream.read(4096).lstrip()
    return start.startswith("[") or bool(_OPEN_OBJECT.match(start))


class _Scanner:
    def __init__(self, stream: IO[str]) -> None:
        self._stream, self._text, self._at = stream, "", 0
        self._decode = json.JSONDecoder().raw_decode

    def _read_more(self) -> bool:
        """Doubles what is held, so that a long record is parsed only a few times."""
        left = self._text[self._at :]
        more = self._stream.read(max(len(left), _READ_CHARACTERS)) if len(left) <= MAX_RECORD_BYTES else ""
        self._text, self._at = left + more, 0
        return bool(more)

    def peek(self) -> str:
        """The next character that isn't a space; none at the end."""
        while True:
            self._at = _SPACE.match(self._text, self._at).end()  # type: ignore[union-attr]
            if self._at < len(self._text) or not self._read_more():
                return self._text[self._at : self._at + 1]

    def take(self, character: str) -> bool:
        is_there = self.peek() == character
        self._at += is_there
        return is_there

    def value(self) -> Any:
        self.peek()
        while True:
            try:
                value, end = self._decode(self._text, self._at)
            except json.JSONDecodeError:
                if not self._read_more():
                    raise
                continue
            # A number that reaches the end of what is held may go on.
            if end < len(self._text) or isinstance(value, dict):
                self._at = end
                return value
            if not self._read_more():
                raise json.JSONDecodeError("Expecting ']'", "", 0)


def read(part: Part, selection: Selection, options: ReadOptions) -> Iterator[Entry]:
    with open_text(part.file) as stream:
        scanner = _Scanner(stream)
        is_array = scanner.take("[")
        if not is_array and scanner.peek() != "{":
            raise DataError(f"{part.path} isn't a JSON array or object.", "Check the file, or pass its format.")
        for number in itertools.count(1):
            if scanner.take("]") if is_array else not scanner.peek():
                break
            try:
                if is_array and number > 1 and not scanner.take(","):
                    raise json.JSONDecodeError("Expecting ',' or ']'", "", 0)
                record = scanner.value()
            except (ValueError, RecursionError) as error:
                # Not a record to skip: nobody knows where the next one starts.
                raise DataError(
                    f"{part.path}, record {number}: cut off or not JSON ({getattr(error, 'msg', error)}).",
                    "Fix the file, or copy it again.",
                ) from None
            yield number, lambda record=record: record  # type: ignore[misc]
        if scanner.peek():
            raise DataError(
                f"{part.path} has more text after its array.", "Save one array, or one object on each line."
            )
