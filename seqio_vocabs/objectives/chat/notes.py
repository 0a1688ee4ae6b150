"""Notes that travel through a template inside its text, and are taken out afterwards.

A note is all digits, so that no filter such as `upper`, `trim` or `tojson` changes it. It begins with a secret that is
drawn anew in each process, which no data can hold.
"""

import bisect
import itertools
import re
import secrets
from collections.abc import Callable
from typing import NamedTuple

# Around the text of message n; around a `{% generation %}` block; and in place of the character n.
OPENS, CLOSES, BLOCK_OPENS, BLOCK_CLOSES, CHARACTER = range(5)
# Before or after the marker with id n, which a message spells; and at an end of a string that is being followed.
BEFORE_MARKER, AFTER_MARKER, TRACE = range(5, 8)

SECRET = str(10**23 + secrets.randbelow(9 * 10**23))
_PLACE = re.compile(rf"{SECRET}([0-3])(\d{{7}})")
_DISGUISE = re.compile(rf"{SECRET}([4-6])(\d{{7}})")
_TRACE = re.compile(rf"{SECRET}{TRACE}(\d{{7}})")


class Note(NamedTuple):
    offset: int
    kind: int
    number: int


def note(kind: int, number: int = 0) -> str:
    return f"{SECRET}{kind}{number:07d}"


def take_places(noted: str) -> tuple[str, list[Note]]:
    """The text without the notes that mark places, and where they were in it."""
    parts = _PLACE.split(noted)
    places, offset = [], 0
    for text, kind, number in zip(parts[::3], parts[1::3], parts[2::3], strict=False):
        offset += len(text)
        places.append(Note(offset, int(kind), int(number)))
    return "".join(parts[::3]), places


def take_traces(noted: str) -> tuple[str, dict[int, int]]:
    """The text without the notes that follow strings, and by their numbers, the order in which those first came."""
    parts = _TRACE.split(noted)
    return "".join(parts[::2]), {int(number): order for order, number in enumerate(dict.fromkeys(parts[1::2]))}


def _undisguised(found: re.Match[str]) -> str:
    return chr(int(found[2])) if int(found[1]) == CHARACTER else ""


def with_characters(noted: str) -> str:
    """The text as it was before its markers were disguised."""
    return _DISGUISE.sub(_undisguised, noted) if SECRET in noted else noted


def offsets_with_characters(noted: str) -> Callable[[int], int]:
    """From an offset in `noted` to the same place in `with_characters(noted)`."""
    found = list(_DISGUISE.finditer(noted))
    ends = [one.end() for one in found]
    shorter = list(itertools.accumulate((len(one[0]) - len(_undisguised(one)) for one in found), initial=0))
    return lambda offset: offset - shorter[bisect.bisect_right(ends, offset)]
