"""Tries of bytes, as double arrays.

A trie is int32 of shape [nodes, 3], with the root in row 0. A byte leads from `node` to `trie[node, BASE] + byte`, if
that row's PARENT is `node`. The row exists for every node and byte, so a walk needs no test of bounds.
"""

from collections.abc import Mapping

import numpy as np

from seqio_vocabs.core import ragged
from seqio_vocabs.core.compiling import in_place

# VALUE is -1 where no key ends.
BASE, PARENT, VALUE = range(3)
# A node's children look for free rows no further back than this, so that building takes linear time.
_SEARCHED_ROWS = 1024


def build_trie(values: Mapping[bytes, int]) -> np.ndarray:
    """Builds a trie. No key may be empty."""
    keys = sorted(values)
    data = np.frombuffer(b"".join(keys), np.uint8)
    splits = ragged.offsets(np.fromiter(map(len, keys), np.int64, len(keys)))
    numbers = np.array([values[key] for key in keys], np.int32)
    rows = len(data) // 2 + 1024
    while True:
        trie = np.tile(np.array([0, -1, -1], np.int32), (rows, 1))
        pending, children = np.empty((len(keys) + 1, 4), np.int64), np.empty((257, 2), np.int64)
        if used := _fill(trie, data, splits, numbers, pending, children):
            return trie[:used].copy()
        rows *= 2


@in_place
def _fill(
    trie: np.ndarray,
    data: np.ndarray,
    splits: np.ndarray,
    values: np.ndarray,
    pending: np.ndarray,
    children: np.ndarray,
) -> int:
    """Returns the rows used, or 0 if there are too few. A node is a range of the sorted keys, and a depth."""
    pending[0, 0], pending[0, 1], pending[0, 2], pending[0, 3] = 0, 0, len(values), 0
    waiting, first_free, top = 1, 256, 256
    while waiting:
        waiting -= 1
        node, low, high, depth = pending[waiting, 0], pending[waiting, 1], pending[waiting, 2], pending[waiting, 3]
        if low < high and splits[low + 1] - splits[low] == depth:
            trie[node, VALUE] = values[low]
            low += 1
        count = 0
        for key in range(low, high):
            byte = data[splits[key] + depth]
            if count == 0 or byte != children[count - 1, 0]:
                children[count, 0], children[count, 1] = byte, key
                count += 1
        if count == 0:
            continue
        children[count, 1] = high
        # All rows from `top` on are free, so the search ends there at the latest.
        if top + 512 > len(trie):
            return 0
        first_free = max(first_free, top - _SEARCHED_ROWS)
        while trie[first_free, PARENT] >= 0:
            first_free += 1
        base, fitted = first_free - children[0, 0], 0
        while fitted < count:
            if trie[base + children[fitted, 0], PARENT] < 0:
                fitted += 1
            else:
                base, fitted = base + 1, 0
        trie[node, BASE] = base
        top = max(top, base + children[count - 1, 0] + 1)
        for index in range(count):
            child = base + children[index, 0]
            trie[child, PARENT] = node
            pending[waiting, 0], pending[waiting, 3] = child, depth + 1
            pending[waiting, 1], pending[waiting, 2] = children[index, 1], children[index + 1, 1]
            waiting += 1
    return top + 256
