"""Finds a regex's matches in a batch of strings."""

from typing import NamedTuple

import tensorflow as tf

from seqio_vocabs.core.once import once
from seqio_vocabs.graph.plan.automaton import FIRST_LETTER, Automaton
from seqio_vocabs.graph.resources import constant
from seqio_vocabs.graph.rows import Rows, following, positions, previous, take
from seqio_vocabs.graph.strings import Chars, from_code_points

_OPEN, _CLOSE, _END = 1, 2, 3


class MatchedParts(NamedTuple):
    """The matches and the text between them, in order and none empty. Offsets count characters of the whole batch."""

    chars: Chars
    starts: tf.Tensor
    ends: tf.Tensor
    is_match: tf.Tensor

    def strings(self, starts: tf.Tensor, ends: tf.Tensor) -> Rows:
        return Rows(self.chars.slices(starts, ends), tf.searchsorted(starts, self.chars.rows.splits))


@once
def _codes(automaton: Automaton) -> tf.Tensor:
    return constant(automaton.codes)


def find_segments(strings: tf.Tensor, automaton: Automaton) -> MatchedParts:
    chars = Chars.of(strings)
    codes = take(_codes(automaton), chars.rows.values)
    seen_ahead = following(tf.where(chars.rows.is_start(), 0, tf.bitwise.right_shift(codes, 8)), 0)
    letters = from_code_points(Rows((codes & 0xFF) + seen_ahead, chars.rows.splits))
    marked = tf.strings.regex_replace(letters, automaton.regex, rf"{chr(_OPEN)}\0{chr(_CLOSE)}")
    data = tf.io.decode_raw(tf.strings.reduce_join(marked, separator=chr(_END)) + chr(_END), tf.uint8)
    marks = positions(data < FIRST_LETTER)
    ends = marks - tf.range(tf.size(marks))
    starts = previous(ends, 0)
    filled = positions(ends > starts)
    return MatchedParts(
        chars, take(starts, filled), take(ends, filled), tf.equal(take(data, take(marks, filled)), _CLOSE)
    )


def split_covered(text: tf.Tensor, automaton: Automaton) -> tf.Tensor:
    """The matches in one text, in far fewer ops. The automaton must leave no gaps between them."""
    splits, points = tf.raw_ops.UnicodeDecode(input=text, input_encoding="UTF-8", Tsplits=tf.int32)
    codes = tf.gather(_codes(automaton), points)
    seen_ahead = tf.pad(tf.bitwise.right_shift(codes, 8)[1:], [[0, 1]])
    letters = from_code_points(Rows((codes & 0xFF) + seen_ahead, splits))
    marked = tf.strings.regex_replace(letters, automaton.regex, rf"\0{chr(_CLOSE)}")
    # The empty part after the last match gives the last split.
    lengths = tf.strings.length(tf.raw_ops.StringSplitV2(input=marked, sep=chr(_CLOSE)).values)
    return from_code_points(Rows(points, tf.cumsum(lengths, exclusive=True)))
