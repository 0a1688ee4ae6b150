"""Cuts normalized text into words, and finds each word's entry in a memo, where a model leaves the word's pieces.

A word here is a stretch between two places that no piece reaches across, so its pieces are found without the rest.
"""

from collections.abc import Collection
from typing import Any, NamedTuple

import numpy as np
from numpy import uint64, uintp

from seqio_vocabs.core import ragged
from seqio_vocabs.core.compiling import in_place
from seqio_vocabs.tokenizer.compiled.buffers import Buffers

# An entry's fields. A COUNT of 0 means no pieces yet, and LIMIT is Unigram's. There is room for a piece for each byte.
# The word itself lies before the entry, 8 bytes at a time and backwards.
_LENGTH, COUNT, LIMIT, PIECES = range(4)
# So many pieces are copied from an entry without looking at its count, which spares a mispredicted branch.
COPIED = 4
# Stands for each word that has no entry. Its fields stay 0.
NO_ENTRY = 4
_FIRST_ENTRY = 8
_LONGEST_WORD = 96
_SLOT_BITS = 19
_MEMO_VALUES = 6 << 20
_PROBES = 8
_GROUP = 512
_MASKS = np.array([(1 << 8 * max(count, 0)) - 1 for count in range(-8, 9)], uint64)
_MIXER = uint64(0x9E3779B97F4A7C15)


class Words(NamedTuple):
    # Where each word begins in the text, and where the last ends.
    starts: np.ndarray
    # Where each word's entry is in `memo`.
    entries: np.ndarray
    # Each text's first word, and the number of words.
    splits: np.ndarray
    memo: np.ndarray
    longest: int


class Memo:
    """For one thread at a time. It starts anew when it is full, so its size is fixed."""

    def __init__(self, slot_bits: int = _SLOT_BITS, values: int = _MEMO_VALUES) -> None:
        self._slots, self._values = np.full(1 << slot_bits, NO_ENTRY, np.int32), np.zeros(values, np.int32)
        self._used = _FIRST_ENTRY

    def words(self, text: np.ndarray, splits: np.ndarray, cuts: np.ndarray, buffers: Buffers) -> Words:
        if self._used + 4 * _LONGEST_WORD > len(self._values):
            self._slots[:], self._used = NO_ENTRY, _FIRST_ENTRY
        starts, word_splits = buffers.get("starts", len(text), np.int32), np.empty_like(splits)
        count = _cut(text, splits, cuts, starts, word_splits)
        starts, entries = starts[: count + 1], buffers.get("entries", count, np.int32)
        # The 8 bytes from each offset on.
        chunks = np.ndarray(len(text) - 7, "<u8", text, strides=(1,))
        memo = self._values
        self._used, longest = _look_up(chunks, starts, entries, self._slots, memo, memo.view(uint64), self._used)
        return Words(starts, entries, word_splits, memo, longest)


def find_cuts(pieces: Collection[bytes]) -> np.ndarray:
    """By a byte and the next, 1 if a character begins with the second and no piece holds the two."""
    data = np.frombuffer(b"".join(pieces), np.uint8).astype(np.int32)
    ends = ragged.offsets(np.fromiter(map(len, pieces), np.int64, len(pieces)))[1:-1]
    cuts = np.ones((256, 256), np.uint8)
    cuts[:, 0x80:0xC0] = 0
    cuts.ravel()[np.delete(data[:-1] << 8 | data[1:], ends - 1)] = 0
    return cuts.ravel()


@in_place
def _cut(text: np.ndarray, splits: np.ndarray, cuts: np.ndarray, starts: np.ndarray, word_splits: np.ndarray) -> int:
    count = word_splits[0] = 0
    for index in range(len(splits) - 1):
        start, end = splits[index], splits[index + 1]
        starts[count] = start
        count += start < end
        for at in range(start + 1, end):
            starts[uintp(count)] = at
            count += cuts[uintp(text[uintp(at - 1)] * 256 + text[uintp(at)])]
        word_splits[index + 1] = count
    starts[count] = splits[-1]
    return count


@in_place
def _look_up(
    chunks: np.ndarray,
    starts: np.ndarray,
    entries: np.ndarray,
    slots: np.ndarray,
    memo: np.ndarray,
    keys: np.ndarray,
    used: int,
) -> tuple[int, int]:
    """Makes an entry for each new word. `keys` is `memo` again, 8 bytes at a time.

    Most words are short, and in the first slot tried. The first two passes find those without a branch, so that the
    processor waits for many words' memory at once.
    """
    longest = 0
    for group in range(0, len(entries), _GROUP):
        low, high = uintp(group), uintp(min(group + _GROUP, len(entries)))
        for word in range(low, high):
            start, length = _span(starts, word)
            digest = _digest(_chunk(chunks, start, length, 0), _chunk(chunks, start, length, 1))
            entries[word] = slots[_slot(digest, 0, slots)]
        for word in range(low, high):
            start, length = _span(starts, word)
            entry = np.int64(entries[word])
            is_found = _begins_alike(chunks, start, length, memo, keys, entry) & (length <= 16)
            entries[word] = entry | (np.int64(is_found) - 1)
            longest = max(longest, length)
        for word in range(low, high):
            if entries[word] < 0:
                start, length = _span(starts, word)
                entries[word], used = _find(chunks, start, length, slots, memo, keys, used)
    return used, longest


@in_place
def _find(
    chunks: np.ndarray, start: int, length: int, slots: np.ndarray, memo: np.ndarray, keys: np.ndarray, used: int
) -> tuple[int, int]:
    """A word's entry, and how much of the memo is used then."""
    if length > _LONGEST_WORD:
        return NO_ENTRY, used
    width = max((length + 7) >> 3, 2)
    digest = _chunk(chunks, start, length, 0)
    for index in range(1, width):
        digest = _digest(digest, _chunk(chunks, start, length, index))
    for probe in range(_PROBES):
        slot = _slot(digest, probe, slots)
        entry: Any = np.int64(slots[slot])
        if entry == NO_ENTRY:
            entry = used + 2 * width
            if entry + PIECES + length + COPIED > len(memo):
                break
            for index in range(width):
                keys[_key(entry, index)] = _chunk(chunks, start, length, index)
            memo[entry + _LENGTH], memo[entry + COUNT], memo[entry + LIMIT] = length, 0, 0
            slots[slot] = entry
            return entry, (entry + PIECES + length + 1) & ~1
        if _begins_alike(chunks, start, length, memo, keys, entry):
            index = 2
            while index < width and keys[_key(entry, index)] == _chunk(chunks, start, length, index):
                index += 1
            if index == width:
                return entry, used
    return NO_ENTRY, used


@in_place
def _span(starts: np.ndarray, word: int) -> tuple[Any, Any]:
    return np.int64(starts[word]), starts[word + uintp(1)] - starts[word]


@in_place
def _chunk(chunks: np.ndarray, start: int, length: int, index: int) -> np.uint64:
    """A word's 8 bytes from `8 * index` on, with zeros past its end."""
    return chunks[uintp(start + 8 * index)] & _MASKS[uintp(min(length - 8 * index + 8, 16))]


@in_place
def _digest(first: np.uint64, second: np.uint64) -> np.uint64:
    mixed = first * _MIXER + second
    return (mixed ^ mixed >> uint64(32)) * _MIXER


@in_place
def _slot(digest: np.uint64, probe: int, slots: np.ndarray) -> np.unsignedinteger:
    return ((digest >> uint64(36)) + uintp(probe)) & uintp(len(slots) - 1)


@in_place
def _key(entry: int, index: int) -> np.unsignedinteger:
    return uintp((entry >> 1) - 1 - index)


@in_place
def _begins_alike(chunks: np.ndarray, start: int, length: int, memo: np.ndarray, keys: np.ndarray, entry: int) -> bool:
    """Whether the entry's word has this one's length and first 16 bytes."""
    first = keys[_key(entry, 0)] ^ _chunk(chunks, start, length, 0)
    second = keys[_key(entry, 1)] ^ _chunk(chunks, start, length, 1)
    return first | second | uint64(memo[uintp(entry + _LENGTH)] ^ length) == uint64(0)
