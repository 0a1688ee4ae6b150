"""Cuts words where no token can span, which leaves short parts that recur."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from seqio_vocabs.graph.resources import constant
from seqio_vocabs.graph.rows import Rows, positions, spread, take
from seqio_vocabs.graph.strings import FlatStrings

_CUT, _LOOK_CLOSER = 1, 2
# The first byte of a character of three or four bytes.
_WIDE = 0xE0
# How many bytes before and after a place are compared. Each joint in a token is filed under the first that fits it.
_CONTEXTS = ((3, 3), (3, 2), (1, 3))
_SLOT_BITS = 22
_MIXER = 0x2545F4914F6CDD1D


def _slot(around: Any, context: tuple[int, int], shift: Callable[[Any, int], Any]) -> Any:
    """A hash of the six bytes around a place. Where two collide, a cut is missed, which changes no result."""
    before, after = context
    compared = around & (256 ** (before + after) - 1) << 8 * (3 - after)
    return shift((compared + (after << 48)) * _MIXER, 64 - _SLOT_BITS) & (1 << _SLOT_BITS) - 1


class WordCutter:
    """Mostly the two bytes at a place decide. In Chinese nearly any two can meet in a token, so there up to six do."""

    def __init__(self, tokens: Sequence[bytes], allowed: np.ndarray) -> None:
        """`allowed` is [256, 256]: the pairs of bytes between which the model permits a cut at all."""
        lengths = np.array(list(map(len, tokens)), int)
        data = np.frombuffer(b"\0\0\0" + b"".join(tokens) + b"\0\0\0", np.uint8)
        bytes_before = np.arange(lengths.sum()) - np.repeat(np.cumsum(lengths) - lengths, lengths)
        at = np.flatnonzero(bytes_before)
        bytes_before, bytes_after, at = bytes_before[at], (np.repeat(lengths, lengths) - bytes_before)[at], at + 3

        pairs = np.full((256, 256), _CUT, np.int8)
        pairs[data[at - 1], data[at]] = _LOOK_CLOSER
        joined, is_filed = np.zeros(1 << _SLOT_BITS, bool), np.zeros(len(at), bool)
        for context in _CONTEXTS:
            fits = ~is_filed & (data[at] >= _WIDE) & (bytes_before >= context[0]) & (bytes_after >= context[1])
            around = data[at[fits, None] + np.arange(-3, 3)] @ 256 ** np.arange(5, -1, -1)
            joined[_slot(around, context, np.right_shift)] = True
            is_filed |= fits
        pairs[data[at - 1][~is_filed], data[at][~is_filed]] = 0
        pairs *= allowed
        self._pairs = constant(pairs.ravel(), tf.int8)
        self._joined = constant(joined, tf.bool) if (pairs == _LOOK_CLOSER).any() else None

    def cut(self, words: tf.Tensor) -> Rows:
        flat = FlatStrings.of(words)
        kinds = take(self._pairs, flat.byte_pairs())
        is_cut = tf.equal(kinds, _CUT)
        if self._joined is None:
            return flat.cut(is_cut)
        at = positions(tf.equal(kinds, _LOOK_CLOSER))
        # Eight bytes, of which the first two aren't compared.
        eight = tf.strings.substr(tf.strings.join(["\0" * 5, flat.text, "\0" * 3])[None], at, tf.fill(tf.shape(at), 8))
        around = tf.reshape(tf.io.decode_raw(eight, tf.int64, little_endian=False), [-1])
        first, second, third = (take(self._joined, _slot(around, c, tf.bitwise.right_shift)) for c in _CONTEXTS)
        return flat.cut(is_cut | spread(at, ~(first | second | third), tf.size(is_cut), False))
