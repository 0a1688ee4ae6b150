"""Text and bytes: repair of invalid input, and the alphabet in which byte-level tokens are spelled."""

import codecs
import itertools
import operator
import re
from collections.abc import Sequence
from typing import Any

from seqio_vocabs.core.errors import VocabularyError

SPACE_MARK = "▁"

_NAMED = {"\n": r"\n", "\t": r"\t", "\r": r"\r"}
_SURROGATE = re.compile("[\ud800-\udfff]")
_PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_SHIFTED = [byte for byte in range(256) if byte not in _PRINTABLE]
BYTE_ALPHABET = "".join(chr(256 + _SHIFTED.index(byte) if byte in _SHIFTED else byte) for byte in range(256))
_BYTES = {ord(letter): byte for byte, letter in enumerate(BYTE_ALPHABET)}


def clean(text: str | bytes, max_bytes: int) -> str:
    """Returns `text` with U+FFFD for whatever isn't valid Unicode."""
    if not isinstance(text, str | bytes):
        raise VocabularyError(f"Expected one str or bytes, got {type(text).__name__}.", "For many, use encode_batch.")
    try:
        size = len(text) if isinstance(text, bytes) or text.isascii() else len(text.encode())
    except UnicodeError:
        text = _SURROGATE.sub("\ufffd", str(text))
        size = len(text.encode())
    if size > max_bytes:
        raise too_long(max_bytes)
    return text.decode(errors="replace") if isinstance(text, bytes) else text


def visible(text: str) -> str:
    """Spells out each character that a terminal would obey, hide or reorder the line for."""
    return "".join(c if c.isprintable() else _NAMED.get(c) or c.encode("unicode_escape").decode() for c in text)


def shared_length(one: Sequence[Any], other: Sequence[Any]) -> int:
    """Returns the length of the common prefix of two texts, or of two rows of ids."""
    return next(itertools.compress(itertools.count(), map(operator.ne, one, other)), min(len(one), len(other)))


def too_long(max_bytes: int) -> VocabularyError:
    return VocabularyError(
        f"A document is over the limit of {max_bytes:,} bytes.", "Split it, or raise max_document_bytes."
    )


def spell_bytes(data: bytes) -> str:
    return codecs.charmap_decode(data, "strict", BYTE_ALPHABET)[0]


def spelled_bytes(token: str) -> bytes | None:
    """The bytes that a byte-level token stands for; None if it holds a letter outside the alphabet."""
    data = codecs.charmap_encode(token, "ignore", _BYTES)[0]
    return data if len(data) == len(token) else None


def byte_token(byte: int) -> str:
    """The token that stands for one byte under byte fallback."""
    return f"<0x{byte:02X}>"
