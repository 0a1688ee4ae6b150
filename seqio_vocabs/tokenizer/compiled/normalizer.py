"""SentencePiece's normalizer: the model's rules, its handling of spaces, and the space before the first word."""

import numpy as np
from numpy import uintp  # Numba tests a signed index for being negative, which shows in the hottest loops.

from seqio_vocabs.core.compiling import in_place
from seqio_vocabs.core.text import SPACE_MARK
from seqio_vocabs.tokenizer.compiled.buffers import Buffers
from seqio_vocabs.tokenizer.compiled.model import DeclinedError, PieceTable
from seqio_vocabs.tokenizer.compiled.trie import BASE, PARENT, VALUE, build_trie
from seqio_vocabs.tokenizer.formats import charsmap
from seqio_vocabs.tokenizer.formats.sentencepiece import EMPTY_CHARSMAP, Piece

# Bytes after the last text's end that later loops may read, and then ignore.
PADDING = 16
_SPACE = ord(" ")
_MARK = tuple(SPACE_MARK.encode())
# No byte of UTF-8.
_LOOK_CLOSER = 0xFF
_DONE, _OUT_OF_SPACE, _CUT_CHARACTER = range(3)


class CompiledNormalizer:
    def __init__(self, model: PieceTable) -> None:
        settings = model.normalizer
        self._settings = settings.add_dummy_prefix, settings.remove_extra_whitespaces
        units, bases, texts = charsmap.unpack(model.rules or EMPTY_CHARSMAP)
        if not model.rules:
            units = units | 0xFF  # A label that no text holds. With 0, NUL would lead from the root back to it.
        self._rules = units.astype(np.uint32), np.frombuffer(texts, np.uint8)
        # User-defined pieces pass as they are. That makes a difference only where other text doesn't.
        changes_text = model.rules or settings.remove_extra_whitespaces
        kept = {model.pieces[n].encode(): n for n in model.numbers(Piece.USER_DEFINED) if changes_text}
        self._kept = build_trie(kept)
        self._shortcuts = _shortcuts(units, bases, texts, [*kept, bytes(_MARK)])

    def __call__(self, data: np.ndarray, splits: np.ndarray, buffers: Buffers) -> tuple[np.ndarray, np.ndarray]:
        """The normalized texts with PADDING, and their splits. `data` is valid UTF-8, and one more byte."""
        capacity, new_splits = len(data) + len(data) // 8 + len(splits), np.empty_like(splits)
        tables = self._shortcuts, self._kept, *self._rules, *self._settings
        while True:
            text = buffers.get("text", capacity + PADDING, np.uint8)
            outcome = _normalize(data, splits, text[:capacity], new_splits, *tables)
            if outcome == _DONE:
                return text[: new_splits[-1] + PADDING], new_splits
            if outcome == _CUT_CHARACTER:
                raise DeclinedError("A damaged rule cuts a character in two.")
            capacity *= 2


def _shortcuts(units: np.ndarray, bases: np.ndarray, texts: bytes, special: list[bytes]) -> np.ndarray:
    """By a byte and the next, what the first becomes, or _LOOK_CLOSER where a rule or `special` may begin."""
    every = np.arange(256)
    table = np.repeat(every.astype(np.uint8), 256).reshape(256, 256)
    for byte in np.flatnonzero(units[bases[0] ^ every] & 0x800000FF == every).tolist():
        node = bases[0] ^ byte
        if units[node] & 0x100:
            start = units[bases[node]] & 0x7FFFFFFF
            table[byte] = texts[start] if byte < 0x80 and texts.index(0, start) == start + 1 else _LOOK_CLOSER
        table[byte, units[bases[node] ^ every] & 0x800000FF == every] = _LOOK_CLOSER
    for text in special:
        table[tuple(text[:2])] = _LOOK_CLOSER
    # Nothing begins in the middle of a character.
    table[0x80:0xC0] = every[0x80:0xC0, None]
    return table.ravel()


@in_place
def _normalize(
    data: np.ndarray,
    splits: np.ndarray,
    out: np.ndarray,
    out_splits: np.ndarray,
    shortcuts: np.ndarray,
    kept: np.ndarray,
    units: np.ndarray,
    replacements: np.ndarray,
    adds_prefix: bool,
    squeezes: bool,
) -> int:
    """Normalizes into `out`, which is always large enough for the rest of `data` and a space before each text."""
    size = out_splits[0] = 0
    for index in range(len(splits) - 1):
        at, end, first = splits[index], splits[index + 1], size
        if adds_prefix and at < end:
            out[size] = _SPACE
            size += 1
        after_space = squeezes
        while at < end:
            byte = shortcuts[uintp(data[uintp(at)] * 256 + data[uintp(at + 1)])]
            if byte != _LOOK_CLOSER:
                out[uintp(size)] = byte
                is_space = squeezes & (byte == _SPACE)
                size += 1 - (is_space & after_space)
                after_space = is_space
                at += 1
                continue

            length, replacement = _longest_kept(data, at, end, kept), -1
            if not length:
                length, replacement = _longest_rule(data, at, end, units)
            if not length:
                length = min(1 + (data[at] >= 0xC0) + (data[at] >= 0xE0) + (data[at] >= 0xF0), end - at)
            if at + length < end and data[at + length] & 0xC0 == 0x80:
                return _CUT_CHARACTER
            source, start, stop = data, at, at + length
            at += length
            if replacement >= 0:
                source, start, stop = replacements, replacement, replacement
                while replacements[stop]:
                    stop += 1
                if size + stop - start + len(data) - at + len(splits) - index > len(out):
                    return _OUT_OF_SPACE
            while after_space and start < stop and source[start] == _SPACE:
                start += 1
            if start < stop:
                after_space = squeezes and source[stop - 1] == _SPACE
                size = _copy(source, start, stop, out, size)
        while squeezes and size > first and out[size - 1] == _SPACE:
            size -= 1
        out_splits[index + 1] = size
    return _DONE


@in_place
def _copy(source: np.ndarray, at: int, stop: int, out: np.ndarray, size: int) -> int:
    """A space mark that the text itself holds becomes a space too."""
    while at < stop:
        byte = source[uintp(at)]
        if byte == _MARK[0] and at + 2 < stop and source[at + 1] == _MARK[1] and source[at + 2] == _MARK[2]:
            byte, at = _SPACE, at + 2
        out[uintp(size)] = byte
        at, size = at + 1, size + 1
    return size


@in_place
def _longest_kept(data: np.ndarray, start: int, end: int, trie: np.ndarray) -> int:
    node = length = 0
    for at in range(start, end):
        parent, node = node, trie[uintp(node), BASE] + data[uintp(at)]
        if trie[uintp(node), PARENT] != parent:
            break
        if trie[uintp(node), VALUE] >= 0:
            length = at + 1 - start
    return length


@in_place
def _longest_rule(data: np.ndarray, start: int, end: int, units: np.ndarray) -> tuple[int, int]:
    """Its length, and where its replacement begins. formats/charsmap.py has checked where the units point."""
    length, replacement = 0, -1
    unit = np.int64(units[0])
    base = (unit >> 10) << ((unit & 0x200) >> 6)
    for at in range(start, end):
        node = base ^ data[uintp(at)]
        unit = np.int64(units[uintp(node)])
        if unit & 0x800000FF != data[uintp(at)]:
            break
        base = node ^ ((unit >> 10) << ((unit & 0x200) >> 6))
        if unit & 0x100:
            length, replacement = at + 1 - start, np.int64(units[base]) & 0x7FFFFFFF  # type: ignore[assignment]
    return length, replacement


@in_place
def is_utf8(data: np.ndarray, splits: np.ndarray) -> bool:
    """Whether each text is valid by itself."""
    for index in range(len(splits) - 1):
        at, end = splits[index], splits[index + 1]
        while at < end:
            lead = data[uintp(at)]
            if lead < 0x80:
                at += 1
                continue
            length = 2 + (lead >= 0xE0) + (lead >= 0xF0)
            if not 0xC2 <= lead <= 0xF4 or at + length > end:
                return False
            # The second byte rules out overlong forms, surrogates, and what lies past U+10FFFF.
            low = 0xA0 if lead == 0xE0 else 0x90 if lead == 0xF0 else 0x80
            high = 0x9F if lead == 0xED else 0x8F if lead == 0xF4 else 0xBF
            if not low <= data[uintp(at + 1)] <= high:
                return False
            if data[uintp(at + length - 1)] & 0xC0 != 0x80 or data[uintp(at + length // 2)] & 0xC0 != 0x80:
                return False
            at += length
    return True
