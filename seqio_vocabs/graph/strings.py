"""Vectors of strings, seen as one run of bytes or of code points."""

import re
from collections.abc import Callable
from typing import Any, NamedTuple

import tensorflow as tf

from seqio_vocabs.core.errors import VocabularyError, remember
from seqio_vocabs.core.text import too_long
from seqio_vocabs.graph.rows import Rows, flags_at, offsets, positions, spread, take

# Marks places in a text. It isn't UTF-8, so no character is reserved.
MARK = b"\xff"
# Offsets are int32, and a space can grow to three bytes.
_MAX_BATCH_BYTES = 512 << 20
# Without the exception RE2 would also accept surrogates and overlong sequences.
CHARACTER = r"[^\x{D800}-\x{DFFF}]"


class FlatStrings(NamedTuple):
    text: tf.Tensor
    # Where each string begins in `text`, and where the last ends.
    splits: tf.Tensor

    @classmethod
    def of(cls, strings: tf.Tensor) -> "FlatStrings":
        return cls(tf.strings.reduce_join(strings), offsets(tf.strings.length(strings)))

    def bytes(self) -> tf.Tensor:
        return tf.cast(tf.io.decode_raw(self.text, tf.uint8), tf.int32)

    def byte_pairs(self) -> tf.Tensor:
        """For each offset, the end included, the byte before it times 256 plus the byte at it."""
        # In 16 bits, since touching new memory costs more than the arithmetic.
        before, after = (tf.io.decode_raw(text, tf.uint8) for text in ("\0" + self.text, self.text + "\0"))
        return tf.cast(tf.bitwise.left_shift(tf.cast(before, tf.uint16), 8) | tf.cast(after, tf.uint16), tf.int32)

    def slices(self, starts: tf.Tensor, ends: tf.Tensor) -> tf.Tensor:
        return tf.reshape(tf.strings.substr(tf.expand_dims(self.text, 0), starts, ends - starts), [-1])

    def cut(self, is_bound: tf.Tensor) -> Rows:
        """Each string's pieces. `is_bound` has an entry for each offset, the end included."""
        bounds = positions(is_bound | flags_at(self.splits, tf.size(is_bound)))
        return Rows(self.slices(bounds[:-1], bounds[1:]), tf.searchsorted(bounds, self.splits))


class Chars(NamedTuple):
    flat: FlatStrings
    # The code points of each string.
    rows: Rows
    # The offset of each character in `flat`, and of the end.
    starts: tf.Tensor

    @classmethod
    def of(cls, strings: tf.Tensor) -> "Chars":
        """Decodes valid UTF-8, several times faster than `unicode_decode` where most of it is ASCII."""
        flat = FlatStrings.of(strings)
        data = tf.concat([flat.bytes(), [0, 0, 0]], 0)
        starts = positions(tf.not_equal(data[:-2] & 0xC0, 0x80))
        points = take(data, starts[:-1])
        wide = positions(points > 0x7F)
        at, lead = take(starts, wide), take(points, wide)
        point = lead
        for index in (1, 2, 3):
            point = point * 64 + (take(data, at + index) & 0x3F)
        of_two, of_three = tf.bitwise.right_shift(point, 12) & 0x7FF, tf.bitwise.right_shift(point, 6) & 0xFFFF
        point = tf.where(lead < 0xE0, of_two, tf.where(lead < 0xF0, of_three, point & 0x1FFFFF))
        points += spread(wide, point - lead, tf.size(points), 0)
        return cls(flat, Rows(points, tf.searchsorted(starts, flat.splits)), starts)

    def slices(self, starts: tf.Tensor, ends: tf.Tensor) -> tf.Tensor:
        return self.flat.slices(take(self.starts, starts), take(self.starts, ends))


def from_code_points(rows: Rows) -> tf.Tensor:
    return tf.raw_ops.UnicodeEncode(input_values=rows.values, input_splits=rows.splits, output_encoding="UTF-8")


def join_rows(rows: Rows) -> tf.Tensor:
    flat = FlatStrings.of(rows.values)
    bounds = take(flat.splits, rows.splits)
    return flat.slices(bounds[:-1], bounds[1:])


def is_utf8(strings: tf.Tensor) -> tf.Tensor:
    return tf.strings.regex_full_match(strings, CHARACTER + "*")


def is_ascii(strings: tf.Tensor) -> tf.Tensor:
    """For valid UTF-8. Counting its characters takes a tenth of a regex's time."""
    return tf.equal(tf.strings.length(strings), tf.strings.length(strings, unit="UTF8_CHAR"))


def repair(strings: tf.Tensor) -> tf.Tensor:
    """Puts U+FFFD for each sequence that isn't UTF-8."""
    return tf.cond(
        tf.reduce_all(is_utf8(strings)),
        lambda: strings,
        lambda: tf.strings.unicode_transcode(strings, "UTF-8", "UTF-8"),
    )


def within_limits(strings: tf.Tensor, max_bytes: int) -> tf.Tensor:
    lengths = tf.cast(tf.strings.length(strings), tf.int64)
    too_large = VocabularyError(f"A batch is over the limit of {_MAX_BATCH_BYTES:,} bytes.", "Use smaller batches.")
    checks = [
        tf.raw_ops.Assert(condition=tf.reduce_max(lengths) <= max_bytes, data=[remember(too_long(max_bytes))]),
        tf.raw_ops.Assert(condition=tf.reduce_sum(lengths) <= _MAX_BATCH_BYTES, data=[remember(too_large)]),
    ]
    with tf.control_dependencies(checks):
        return tf.identity(strings)


def escape(text: str) -> str:
    """`text` as an RE2 literal."""
    return re.sub(r"[^0-9A-Za-z]", lambda found: rf"\x{{{ord(found[0]):x}}}", text)


def replace(strings: tf.Tensor, old: str, new: str) -> tf.Tensor:
    return tf.strings.regex_replace(strings, escape(old), new.replace("\\", "\\\\"))


def prepend(prefix: str, strings: tf.Tensor, where: tf.Tensor | bool = True) -> tf.Tensor:
    """Leaves empty strings empty."""
    return tf.where(tf.not_equal(strings, "") & where, prefix, "") + strings


def cut_between(strings: tf.Tensor, pairs: tf.Tensor) -> Rows:
    """Cuts between the bytes a and b wherever `pairs[a * 256 + b]`."""
    flat = FlatStrings.of(strings)
    return flat.cut(take(pairs, flat.byte_pairs()))


def encode_distinct(strings: tf.Tensor, encode: Callable[[tf.Tensor], Rows], known: Any = None) -> Rows:
    """The ids of each string: one from the table `known`, or else from `encode`, which sees each string once."""
    if known is None:
        distinct, which = tf.unique(strings)
        return encode(distinct).pick(which)
    ids = known.lookup(strings)
    missing = positions(ids < 0)
    distinct, which = tf.unique(take(strings, missing))
    return Rows.one_each(ids).replaced(missing, encode(distinct), which)
