"""Turns a regex into one that RE2 runs exactly, over a text in which each character is replaced by its class.

RE2 has no look-ahead and its own Unicode tables. So the characters that the regex can't tell apart get one ASCII
letter, in several variants that say which look-ahead sets hold the next character.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from seqio_vocabs.core.errors import UnsupportedError
from seqio_vocabs.core.once import lazy
from seqio_vocabs.graph.plan.syntax import Chain, Char, Choice, Node, Repeat, can_be_empty
from seqio_vocabs.tokenizer.charsets import CODE_POINTS, CharSet

# The letters below this one mark matches and the ends of texts.
FIRST_LETTER = 4


class CutEffects(NamedTuple):
    """For each pair of neighbouring bytes, what cutting a text between them does. Both are [256, 256]."""

    # The matches on both sides stay the same.
    harmless: np.ndarray
    # Harmless, and a match begins or ends there anyway.
    certain: np.ndarray


class Automaton:
    def __init__(self, node: Node, name: str) -> None:
        if can_be_empty(node):
            raise UnsupportedError(f"{name}, which can match an empty text")
        self._node = node
        chars = list(_chars(node))
        self._ahead = list({id(char.before): char.before for char in chars if char.before is not None}.values())
        sets = [char.chars for char in chars] + self._ahead
        starts = np.unique(np.concatenate([[0], *(chars.flips for chars in sets)]))
        starts = starts[starts < CODE_POINTS]
        membership = np.stack([chars.holds(starts) for chars in sets], axis=1)
        _, first, classes = np.unique(membership, axis=0, return_index=True, return_inverse=True)
        self._examples = starts[first]
        self._variants = 1 << len(self._ahead)
        if FIRST_LETTER + len(first) * self._variants > 128:
            raise UnsupportedError(f"{name}, which distinguishes too many kinds of character")
        self._classes = np.repeat(classes.ravel().astype(np.int32), np.diff(starts, append=CODE_POINTS))
        self.regex = self._write(node)

    @property
    def codes(self) -> np.ndarray:
        """By code point: its letter in the low byte, and above it what it adds to the letter before it."""
        adds = sum((self._members(chars).astype(np.int32) << bit for bit, chars in enumerate(self._ahead)), 0)
        return (FIRST_LETTER + np.arange(len(self._examples)) * self._variants + adds * 256)[self._classes]

    def _members(self, chars: CharSet) -> np.ndarray:
        return chars.holds(self._examples)

    def _write(self, node: Node) -> str:
        match node:
            case Char(chars, before, negated):
                variants = list(range(self._variants))
                if before is not None:
                    bit = self._ahead.index(before)
                    variants = [variant for variant in variants if variant >> bit & 1 != negated]
                bases = FIRST_LETTER + np.flatnonzero(self._members(chars)) * self._variants
                letters = "".join(rf"\x{base + variant:02x}" for base in bases for variant in variants)
                return f"[{letters}]" if letters else r"\x00"
            case Chain(items):
                return f"(?:{''.join(map(self._write, items))})"
            case Choice(options):
                return f"(?:{'|'.join(map(self._write, options))})"
            case Repeat(item, least, most, is_lazy):
                return f"(?:{self._write(item)}{{{least},{'' if most is None else most}}}{'?' * is_lazy})"

    @lazy
    def leaves_no_gaps(self) -> bool:
        """Whether every character of every text lies in a match."""
        return bool(self._alone(self._node).all())

    @lazy
    def cut_effects(self) -> CutEffects:
        joined = np.zeros((len(self._examples),) * 2, bool)
        self._ends(self._node, joined)
        for char in _chars(self._node):
            if char.before is not None:
                joined |= np.outer(self._members(char.chars), self._members(char.before))
        alone = self._alone(self._node)
        last_bytes, first_bytes = self._classes_by_byte()

        def for_bytes(holds: np.ndarray) -> np.ndarray:
            return ~(last_bytes @ ~holds @ first_bytes.T) & first_bytes.any(axis=1)

        return CutEffects(for_bytes(~joined), for_bytes(~joined & (alone[:, None] | alone)))

    def _ends(self, node: Node, joined: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The classes that can begin and end `node`. Those that can be neighbours within it go into `joined`."""
        first = last = np.zeros(len(self._examples), bool)
        match node:
            case Char(chars):
                first = last = self._members(chars)
            case Chain(items):
                for index, item in enumerate(items):
                    item_first, item_last = self._ends(item, joined)
                    joined |= np.outer(last, item_first)
                    first = first | item_first if can_be_empty(Chain(items[:index])) else first
                    last = last | item_last if can_be_empty(item) else item_last
            case Choice(options):
                first, last = np.any([self._ends(option, joined) for option in options], axis=0)
            case Repeat(item, _, most):
                first, last = self._ends(item, joined)
                if most != 1:
                    joined |= np.outer(last, first)
        return first, last

    def _alone(self, node: Node) -> np.ndarray:
        """The classes of which one character matches `node`, whatever follows."""
        alone = np.zeros(len(self._examples), bool)
        match node:
            case Char(chars, None):
                alone = self._members(chars)
            case Chain(items):
                for index, item in enumerate(items):
                    if can_be_empty(Chain(items[:index] + items[index + 1 :])):
                        alone = alone | self._alone(item)
            case Choice(options):
                alone = np.any([self._alone(option) for option in options], axis=0)
            case Repeat(item, least, most) if least <= 1 and most != 0:
                alone = self._alone(item)
        return alone

    def _classes_by_byte(self) -> tuple[np.ndarray, np.ndarray]:
        """Which classes have a character that ends in each byte, and one that begins with it."""
        points = np.arange(CODE_POINTS)
        first = np.concatenate(
            [
                points[:0x80],
                0xC0 | points[0x80:0x800] >> 6,
                0xE0 | points[0x800:0x10000] >> 12,
                0xF0 | points[0x10000:] >> 18,
            ]
        )
        last = np.where(points < 0x80, points, 0x80 | points & 0x3F)
        tables = np.zeros((2, 256, len(self._examples)), bool)
        tables[0, last, self._classes] = tables[1, first, self._classes] = True
        return tables[0], tables[1]


def _chars(node: Node) -> Iterator[Char]:
    match node:
        case Char():
            yield node
        case Chain(children) | Choice(children):
            for child in children:
                yield from _chars(child)
        case Repeat(item):
            yield from _chars(item)
