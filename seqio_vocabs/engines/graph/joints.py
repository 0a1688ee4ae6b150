"""Cuts words where no token can span, which leaves short parts that recur."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from seqio_vocabs.engines.graph.resources import constant
from seqio_vocabs.engines.graph.strings import Flat
from seqio_vocabs.rows import Rows, positions, put, take

_CUT, _LOOK_CLOSER = 1, 2
# The first byte of a character of three or four bytes.
_WIDE = 0xE0
# How many bytes before and after a place are compared. A token's joint is filed under the first that it can fill.
_CONTEXTS = ((3, 3), (3, 2), (1, 3))
_SLOTS = 4_194_301


def _slot(before: Any, after: Any, context: tuple[int, int]) -> Any:
    """A hash of the bytes around a place. Where two collide, a cut is missed, which changes no result."""
    before, after = before & (256 ** context[0] - 1), after // 256 ** (3 - context[1])
    return (before * 2_654_435_761 + after * 97 + sum(context) + context[0] * 8) % _SLOTS


class Joints:
    """Mostly the two bytes at a place decide. In Chinese nearly any two can meet in a token, so there up to six do."""

    def __init__(self, tokens: Sequence[bytes], allowed: np.ndarray) -> None:
        """`allowed` is [256, 256]: the pairs of bytes between which the model permits a cut at all."""
        lengths = np.array(list(map(len, tokens)), int)
        data = np.frombuffer(b"\0\0\0" + b"".join(tokens) + b"\0\0\0", np.uint8).astype(np.int64)
        room_before = np.arange(lengths.sum()) - np.repeat(np.cumsum(lengths) - lengths, lengths)
        at = np.flatnonzero(room_before)
        room_before, room_after, at = room_before[at], (np.repeat(lengths, lengths) - room_before)[at], at + 3
        before, after = (data[start] * 65536 + data[start + 1] * 256 + data[start + 2] for start in (at - 3, at))

        pairs = np.full((256, 256), _CUT, np.int8)
        pairs[data[at - 1], data[at]] = _LOOK_CLOSER
        joined, is_filed = np.zeros(_SLOTS, bool), np.zeros(len(at), bool)
        for context in _CONTEXTS:
            fits = ~is_filed & (data[at] >= _WIDE) & (room_before >= context[0]) & (room_after >= context[1])
            joined[_slot(before[fits], after[fits], context)] = True
            is_filed |= fits
        pairs[data[at - 1][~is_filed], data[at][~is_filed]] = 0
        pairs *= allowed
        self._pairs = constant(pairs.ravel(), tf.int8)
        self._joined = constant(joined, tf.bool) if (pairs == _LOOK_CLOSER).any() else None

    def cut(self, words: tf.Tensor) -> Rows:
        flat = Flat.of(words)
        kinds = take(self._pairs, flat.byte_pairs())
        is_cut = tf.equal(kinds, _CUT)
        if self._joined is None:
            return flat.cut(is_cut)
        at = positions(tf.equal(kinds, _LOOK_CLOSER))
        six = tf.strings.substr(tf.strings.join(["\0\0\0", flat.text, "\0\0\0"])[None], at, tf.fill(tf.shape(at), 6))
        around = tf.io.decode_raw(six, tf.int64, little_endian=False, fixed_length=8)[:, 0]
        before, after = (tf.bitwise.right_shift(around, bits) & 0xFFFFFF for bits in (40, 16))
        is_joined = tf.reduce_any([take(self._joined, _slot(before, after, context)) for context in _CONTEXTS], 0)
        return flat.cut(put(is_cut, at, ~is_joined))
