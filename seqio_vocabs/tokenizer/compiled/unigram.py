"""Unigram: the pieces whose scores have the highest sum.

The library sums in float32 from the start of the text, so rounding decides between near ties, and one word can have
other pieces further on. With a word's pieces the memo therefore holds a LIMIT: the size of the running sum up to which
no rounding can overturn them. Past it, the word is searched again from the running sum.
"""

import numpy as np
from numpy import float32, float64, uintp

from seqio_vocabs.core.compiling import in_place
from seqio_vocabs.tokenizer.compiled.buffers import Buffers
from seqio_vocabs.tokenizer.compiled.model import PieceTable
from seqio_vocabs.tokenizer.compiled.trie import BASE, PARENT, VALUE, build_trie
from seqio_vocabs.tokenizer.compiled.words import COUNT, LIMIT, NO_ENTRY, PIECES, Words, find_cuts
from seqio_vocabs.tokenizer.formats.sentencepiece import Piece

_UNKNOWN_PENALTY = float32(10)
_UNKNOWN = -1
_LARGEST_LIMIT = 2.0**31 - 1


class CompiledUnigram:
    def __init__(self, model: PieceTable) -> None:
        spellings = model.spellings(Piece.NORMAL, Piece.USER_DEFINED)
        self.cuts, trie = find_cuts(spellings), build_trie(spellings)
        sizes = np.zeros(len(model.pieces), np.int32)
        sizes[list(spellings.values())] = list(map(len, spellings))

        # Each step has the precision that it has in the library.
        scores, normal = model.scores.astype(float64), model.scores[model.kinds == Piece.NORMAL]
        highest = max(normal.max(), np.finfo(float32).tiny)
        for number in model.numbers(Piece.USER_DEFINED):
            scores[number] = float(float32(len(model.pieces[number].encode())) * highest) - 0.1
        unknown, byte_pieces = model.unknown, model.byte_pieces()
        # An unknown character scores once, however many bytes stand for it.
        scores[unknown] = scores[byte_pieces] = normal.min() - _UNKNOWN_PENALTY
        scores[byte_pieces[0x80:0xC0]] = 0
        node_scores = np.where(trie[:, VALUE] >= 0, scores[trie[:, VALUE]], -np.inf)
        self._tables = trie, node_scores, scores, sizes, byte_pieces, unknown

    def __call__(self, text: np.ndarray, words: Words, out: np.ndarray, splits: np.ndarray, buffers: Buffers) -> None:
        size = words.longest + 1
        lattice = buffers.get("best", size, float32), buffers.get("second", size, float32)
        _encode(text, *words[:-1], out, splits, *lattice, buffers.get("last", size, np.int32), *self._tables)


@in_place
def _encode(
    text: np.ndarray,
    starts: np.ndarray,
    entries: np.ndarray,
    word_splits: np.ndarray,
    memo: np.ndarray,
    out: np.ndarray,
    splits: np.ndarray,
    best: np.ndarray,
    second: np.ndarray,
    last: np.ndarray,
    trie: np.ndarray,
    node_scores: np.ndarray,
    scores: np.ndarray,
    sizes: np.ndarray,
    byte_pieces: np.ndarray,
    unknown: int,
) -> None:
    count = splits[0] = 0
    for index in range(len(splits) - 1):
        total = float32(0)
        for word in range(word_splits[index], word_splits[index + 1]):
            entry = entries[uintp(word)]
            if abs(total) < memo[uintp(entry + LIMIT)]:
                for at in range(entry + PIECES, entry + PIECES + memo[uintp(entry + COUNT)]):
                    piece = out[uintp(count)] = memo[uintp(at)]
                    total = float32(scores[uintp(piece)] + total)
                    count += 1
                continue

            start, length = starts[word], starts[word + 1] - starts[word]
            steps, reach = _search(text, start, length, total, best, second, last, trie, node_scores, scores[unknown])
            found, margin = _trace(text, start, length, best, second, last, sizes, byte_pieces, unknown, out, count)
            # Each step rounds a sum by at most 2^-24 of its size. Two paths are compared, and both were rounded in this
            # search and would be in a later one. Half of what that allows leaves room for the errors' own errors.
            limit = min(margin * 2.0**22 / (steps + 1) - abs(total) - 2 * reach, _LARGEST_LIMIT)
            if entry != NO_ENTRY and limit >= memo[entry + LIMIT] + 1:
                memo[entry + COUNT], memo[entry + LIMIT] = found, int(limit)
                for at in range(found):
                    memo[entry + PIECES + at] = out[count + at]
            count, total = count + found, best[length]
        splits[index + 1] = count


@in_place
def _search(
    text: np.ndarray,
    start: int,
    length: int,
    total: float32,
    best: np.ndarray,
    second: np.ndarray,
    last: np.ndarray,
    trie: np.ndarray,
    node_scores: np.ndarray,
    unknown_score: float,
) -> tuple[int, float]:
    """Viterbi. For each offset in the word: the best sum up to it, the second best, and the best one's last piece.

    Returns the number of characters, and how far any best sum lies from `total`.
    """
    for at in range(length + 1):
        best[uintp(at)] = second[uintp(at)] = -np.inf
    best[0] = total
    at, steps, reach = 0, 0, 0.0
    while at < length:
        before, lead = best[uintp(at)], text[uintp(start + at)]
        following = min(at + 1 + (lead >= 0xC0) + (lead >= 0xE0) + (lead >= 0xF0), length)
        node, is_known = 0, False
        for end in range(at + 1, length + 1):
            parent, node = node, trie[uintp(node), BASE] + text[uintp(start + end - 1)]
            if trie[uintp(node), PARENT] != parent:
                break
            # Where no piece ends the score is -inf, which changes nothing and needs no branch.
            piece = trie[uintp(node), VALUE]
            _offer(node_scores[uintp(node)] + before, piece, uintp(end), best, second, last)
            is_known |= (end == following) & (piece >= 0)
        if not is_known:
            _offer(float64(float32(unknown_score + before)), _UNKNOWN, uintp(following), best, second, last)
        at, steps = following, steps + 1
        reach = max(reach, abs(float64(best[uintp(at)]) - total))
    return steps, reach


@in_place
def _offer(score: float, piece: int, end: int, best: np.ndarray, second: np.ndarray, last: np.ndarray) -> None:
    """As in the library, a sum is compared before it is rounded, with one that is rounded already."""
    old, old_piece, rounded = best[end], last[end], float32(score)
    last[end] = piece if score > old else old_piece
    second[end] = max(second[end], min(old, rounded))
    best[end] = max(old, rounded)


@in_place
def _trace(
    text: np.ndarray,
    start: int,
    length: int,
    best: np.ndarray,
    second: np.ndarray,
    last: np.ndarray,
    sizes: np.ndarray,
    byte_pieces: np.ndarray,
    unknown: int,
    out: np.ndarray,
    count: int,
) -> tuple[int, float]:
    """Writes the best path's pieces from `out[count]` on. Returns their number, and the least margin of any."""
    at, first, margin = length, count + length, np.inf
    while at > 0:
        margin = min(margin, float64(best[uintp(at)]) - second[uintp(at)])
        piece = last[uintp(at)]
        if piece != _UNKNOWN:
            at, first = at - sizes[uintp(piece)], first - 1
            out[uintp(first)] = piece
            continue
        begins = False
        while not begins:
            at -= 1
            begins = at == 0 or text[start + at] & 0xC0 != 0x80
            if begins or len(byte_pieces):
                first -= 1
                out[first] = byte_pieces[text[start + at]] if len(byte_pieces) else unknown
    found = count + length - first
    for index in range(found):
        out[uintp(count + index)] = out[uintp(first + index)]
    return found, margin
