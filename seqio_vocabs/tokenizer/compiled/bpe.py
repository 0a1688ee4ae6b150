"""BPE: joins the two neighbours that make the piece with the highest score, the leftmost of equals, until none do.

A symbol is known by its node in the trie of pieces, so that a pair is looked up by walking on from the left one.
"""

import numpy as np
from numpy import uintp

from seqio_vocabs.core.compiling import in_place
from seqio_vocabs.tokenizer.compiled.buffers import Buffers
from seqio_vocabs.tokenizer.compiled.model import PieceTable
from seqio_vocabs.tokenizer.compiled.trie import BASE, PARENT, VALUE, build_trie
from seqio_vocabs.tokenizer.compiled.words import COPIED, COUNT, NO_ENTRY, PIECES, Words, find_cuts
from seqio_vocabs.tokenizer.formats.sentencepiece import Piece

# The rank of a pair that makes no piece.
_NEVER = np.iinfo(np.int32).max
# By the offset at which a symbol begins: its node, where it ends, and where the one before it begins.
_NODE, _END, _BEFORE = range(3)
# The node of a text that no piece begins with. Those below stand for user-defined pieces, which are never joined.
_NO_NODE = -1
_WHOLE = -2


class CompiledBPE:
    def __init__(self, model: PieceTable) -> None:
        normal, whole = model.spellings(Piece.NORMAL), model.spellings(Piece.USER_DEFINED)
        self.cuts, trie = find_cuts([*normal, *whole]), build_trie(normal)
        ranks = np.unique(-model.scores, return_inverse=True)[1]
        node_ranks = np.where(trie[:, VALUE] >= 0, ranks[trie[:, VALUE]], _NEVER).astype(np.int32)
        self._tables = trie, node_ranks, build_trie(whole), model.byte_pieces(), model.unknown

    def __call__(self, text: np.ndarray, words: Words, out: np.ndarray, splits: np.ndarray, buffers: Buffers) -> None:
        symbols = buffers.get("symbols", 3 * words.longest, np.int32).reshape(-1, 3)
        tree = buffers.get("tree", 2 << max(words.longest - 1, 0).bit_length(), np.int32)
        _encode(text, *words[:-1], out, splits, symbols, tree, *self._tables)


@in_place
def _encode(
    text: np.ndarray,
    starts: np.ndarray,
    entries: np.ndarray,
    word_splits: np.ndarray,
    memo: np.ndarray,
    out: np.ndarray,
    splits: np.ndarray,
    symbols: np.ndarray,
    tree: np.ndarray,
    trie: np.ndarray,
    ranks: np.ndarray,
    whole: np.ndarray,
    byte_pieces: np.ndarray,
    unknown: int,
) -> None:
    count = splits[0] = 0
    for index in range(len(splits) - 1):
        for word in range(word_splits[index], word_splits[index + 1]):
            entry = entries[uintp(word)]
            found = memo[uintp(entry + COUNT)]
            if found:
                for at in range(COPIED):
                    out[uintp(count + at)] = memo[uintp(entry + PIECES + at)]
                for at in range(COPIED, found):
                    out[uintp(count + at)] = memo[uintp(entry + PIECES + at)]
            else:
                spelling = text[starts[word] : starts[word + 1]]
                _split(spelling, symbols, trie, whole)
                _merge(spelling, symbols, tree, trie, ranks)
                found = _write(spelling, symbols, trie, byte_pieces, unknown, out, count)
                if entry != NO_ENTRY:
                    memo[entry + COUNT] = found
                    for at in range(found):
                        memo[entry + PIECES + at] = out[count + at]
            count += found
        splits[index + 1] = count


@in_place
def _walk(word: np.ndarray, start: int, end: int, node: int, trie: np.ndarray) -> int:
    for at in range(start, end):
        parent, node = node, trie[uintp(node), BASE] + word[uintp(at)]
        if trie[uintp(node), PARENT] != parent:
            return _NO_NODE
    return node


@in_place
def _split(word: np.ndarray, symbols: np.ndarray, trie: np.ndarray, whole: np.ndarray) -> None:
    """The first symbols: at each place the longest user-defined piece, or else one character."""
    at, before = 0, -1
    while at < len(word):
        lead = word[uintp(at)]
        end = min(at + 1 + (lead >= 0xC0) + (lead >= 0xE0) + (lead >= 0xF0), len(word))
        node, reached = _walk(word, at, end, np.int64(0), trie), np.int64(0)
        for last in range(at, len(word)):
            reached = _walk(word, last, last + 1, reached, whole)
            if reached == _NO_NODE:
                break
            if whole[reached, VALUE] >= 0:
                node, end = _WHOLE - whole[reached, VALUE], last + 1
        symbols[uintp(at), _NODE], symbols[uintp(at), _END], symbols[uintp(at), _BEFORE] = node, end, before
        at, before = end, at


@in_place
def _rank(word: np.ndarray, left: int, symbols: np.ndarray, trie: np.ndarray, ranks: np.ndarray) -> int:
    """Of the symbol at `left` and the next."""
    node, right = np.int64(symbols[uintp(left), _NODE]), np.int64(symbols[uintp(left), _END])
    if node < 0 or right == len(word) or symbols[uintp(right), _NODE] <= _WHOLE:
        return _NEVER
    node = _walk(word, right, np.int64(symbols[uintp(right), _END]), node, trie)
    return _NEVER if node == _NO_NODE else ranks[uintp(node)]


@in_place
def _merge(word: np.ndarray, symbols: np.ndarray, tree: np.ndarray, trie: np.ndarray, ranks: np.ndarray) -> None:
    """`tree[leaves + offset]` is the rank of the pair there, and `tree[n]` the lower of `tree[2n]` and `tree[2n + 1]`.

    So a merge takes logarithmic time, also in a word of many megabytes.
    """
    leaves = 1
    while leaves < len(word):
        leaves *= 2
    for at in range(leaves, 2 * leaves):
        tree[uintp(at)] = _NEVER
    at = 0
    while at < len(word):
        tree[uintp(leaves + at)] = _rank(word, at, symbols, trie, ranks)
        at = symbols[uintp(at), _END]
    for at in range(leaves - 1, 0, -1):
        tree[uintp(at)] = min(tree[uintp(2 * at)], tree[uintp(2 * at + 1)])

    while tree[1] != _NEVER:
        at, lowest = 1, tree[1]
        while at < leaves:
            at = 2 * at + (tree[uintp(2 * at)] != lowest)
        left = at - leaves
        right, before = np.int64(symbols[uintp(left), _END]), np.int64(symbols[uintp(left), _BEFORE])
        end = np.int64(symbols[uintp(right), _END])
        symbols[uintp(left), _NODE] = _walk(word, right, end, np.int64(symbols[uintp(left), _NODE]), trie)
        symbols[uintp(left), _END] = end
        if end < len(word):
            symbols[uintp(end), _BEFORE] = left
        _set(tree, leaves + right, np.int64(_NEVER))
        _set(tree, leaves + left, _rank(word, left, symbols, trie, ranks))
        if before >= 0:
            _set(tree, leaves + before, _rank(word, before, symbols, trie, ranks))


@in_place
def _set(tree: np.ndarray, at: int, rank: int) -> None:
    tree[uintp(at)] = rank
    while at > 1:
        rank = min(rank, tree[uintp(at ^ 1)])
        at >>= 1
        tree[uintp(at)] = rank


@in_place
def _write(
    word: np.ndarray,
    symbols: np.ndarray,
    trie: np.ndarray,
    byte_pieces: np.ndarray,
    unknown: int,
    out: np.ndarray,
    first: int,
) -> int:
    at, count = 0, first
    while at < len(word):
        node, end = symbols[uintp(at), _NODE], symbols[uintp(at), _END]
        piece = trie[uintp(node), VALUE] if node >= 0 else _WHOLE - node
        if piece >= 0 or not len(byte_pieces):
            out[uintp(count)] = piece if piece >= 0 else unknown
            count += 1
        else:
            for offset in range(at, end):
                out[count] = byte_pieces[word[offset]]
                count += 1
        at = end
    return count - first
