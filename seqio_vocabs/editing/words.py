"""The words to add, from a list, a text file or a SentencePiece model."""

import os
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import regex

from seqio_vocabs.core.errors import DataError
from seqio_vocabs.core.storage import absolute, read_bytes
from seqio_vocabs.core.text import SPACE_MARK
from seqio_vocabs.tokenizer.formats.files import TokenizerFiles
from seqio_vocabs.tokenizer.formats.sentencepiece import Piece, model_of, read

WordSource = str | os.PathLike[str] | Iterable[str]

_UNSPACED = regex.compile(r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}\p{Tibetan}]")
# A list joined from several files has a byte order mark at the start of each.
_EDGES = regex.compile(r"\A[\s\ufeff]+|[\s\ufeff]+\Z")
_NOT_IN_A_WORD = regex.compile(r"[\p{Cc}\p{Cs}]")


class Word(NamedTuple):
    name: str
    # The texts that must each become one token: the word bare, after a space, or both.
    forms: tuple[str, ...]


def is_unspaced(text: str) -> bool:
    """Whether `text` begins in a script that puts no spaces between words."""
    return bool(_UNSPACED.match(text))


def read_words(source: WordSource) -> list[Word]:
    """Each word once, in the order given."""
    if isinstance(source, set | frozenset):
        # A set's order differs from process to process, and so would the ids.
        source = sorted(source, key=str)
    if isinstance(source, str | os.PathLike):
        words, name = list(_from_file(os.fspath(source))), os.fspath(source)
    else:
        words, name = list(_from_lines(source, "The list of words, entry")), "The list"
    if not words:
        raise DataError(f"{name} holds no words.", "Give at least one.")
    return list(dict.fromkeys(words))


def _from_file(path: str) -> Iterator[Word]:
    try:
        data = read_bytes(absolute(path))
    except OSError:
        raise DataError(
            f"Can't read the file {path!r}.", "Check the path; to add one word, pass it in a list."
        ) from None
    # A model begins with a piece and that piece's text, and has NUL bytes in its scores.
    if data[0:3:2] == b"\n\n" and b"\0" in data:
        return _from_model(path, data)
    try:
        text = data.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise DataError(f"{path}, line {line}: not UTF-8.", "Save it as UTF-8, with one word on each line.") from None
    return _from_lines(text.splitlines(), f"{path}, line")


def _from_lines(lines: Iterable[str], place: str) -> Iterator[Word]:
    for number, line in enumerate(lines, 1):
        if not isinstance(line, str):
            raise DataError(f"{place} {number}: {line!r} isn't a string.", "Pass each word as str.")
        word = _EDGES.sub("", line)
        if found := _NOT_IN_A_WORD.search(word):
            raise DataError(
                f"{place} {number}: {word[:40]!r} holds {found[0]!r}.",
                "Give one word on each line, in UTF-8, without counts or other columns.",
            )
        if SPACE_MARK in word:
            yield from _from_pieces([word])
        elif word:
            yield Word(word, (word,) if is_unspaced(word) else (word, f" {word}"))


def _from_model(path: str, data: bytes) -> Iterator[Word]:
    pieces = model_of(read(TokenizerFiles(None, path, {os.path.basename(path): data}))).proto.pieces
    return _from_pieces(piece.piece for piece in pieces if piece.type in (Piece.NORMAL, Piece.USER_DEFINED))


def _from_pieces(pieces: Iterable[str]) -> Iterator[Word]:
    """A piece says itself whether a space comes first. One of whitespace alone is no word."""
    for piece in pieces:
        if (text := piece.replace(SPACE_MARK, " ")).strip():
            yield Word(piece, (text,))
