"""Notes that travel through a template inside its text, and are taken out afterwards.

A note is all digits, so that no filter such as `upper`, `trim` or `tojson` changes it. It begins with a secret that is
drawn anew in each process, which no data can hold.
"""

import re
import secrets
from typing import NamedTuple

# Around the text of message n; around a `{% generation %}` block; and in place of the character n.
OPENS, CLOSES, BLOCK_OPENS, BLOCK_CLOSES, CHARACTER = range(5)

SECRET = str(10**23 + secrets.randbelow(9 * 10**23))
_PLACE = re.compile(rf"{SECRET}([0-3])(\d{{7}})")
_CHARACTER = re.compile(rf"{SECRET}{CHARACTER}(\d{{7}})")


class Place(NamedTuple):
    offset: int
    kind: int
    number: int


def note(kind: int, number: int = 0) -> str:
    return f"{SECRET}{kind}{number:07d}"


def take_places(noted: str) -> tuple[str, list[Place]]:
    """The text without the notes that mark places, and where they were in it."""
    parts = _PLACE.split(noted)
    places, offset = [], 0
    for text, kind, number in zip(parts[::3], parts[1::3], parts[2::3], strict=False):
        offset += len(text)
        places.append(Place(offset, int(kind), int(number)))
    return "".join(parts[::3]), places


def with_characters(noted: str) -> str:
    return _CHARACTER.sub(lambda found: chr(int(found[1])), noted) if SECRET in noted else noted
