"""Finds added tokens as tokenizers 1.0 does, where what is found depends on their flags.

That version goes on after the spaces that `rstrip` takes, and looks inside a token that `single_word` turns down. A
regex can do neither. So this finds the longest token at every character, and then takes the library's path.
"""

from collections.abc import Mapping

import numpy as np
import tensorflow as tf

from seqio_vocabs.core.spec import AddedToken
from seqio_vocabs.graph.resources import constant
from seqio_vocabs.graph.rows import Rows, positions, put, take, walk
from seqio_vocabs.graph.strings import Chars
from seqio_vocabs.tokenizer import reference
from seqio_vocabs.tokenizer.charsets import CODE_POINTS


def needs_scanner(tokens: Mapping[str, AddedToken]) -> bool:
    spaces = reference.WHITESPACE.holds(np.array([ord(text[0]) for text in tokens], int))
    return any(token.single_word or (token.rstrip and spaces.any()) for token in tokens.values())


class TokenScanner:
    def __init__(self, tokens: Mapping[str, AddedToken], parse_special_tokens: bool) -> None:
        """`tokens` goes by the text to look for. Their indices count from 1."""
        # A trie. An edge is a state and a character in one number, and state 0 is the root.
        states: dict[int, int] = {}
        ending: dict[int, int] = {}
        for index, text in enumerate(tokens, 1):
            state = 0
            for character in text:
                state = states.setdefault(state * CODE_POINTS + ord(character), len(states) + 1)
            ending[state] = index
        edges = sorted(states)
        self._edges = constant([*edges, np.iinfo(np.int64).max], tf.int64)
        self._targets = constant([states[edge] for edge in edges])
        self._ending = constant([ending.get(state, 0) for state in range(len(states) + 1)])

        listed, points = list(tokens.values()), np.arange(CODE_POINTS)
        self._lengths = constant([0, *map(len, tokens)])
        self._hidden = constant([False, *(token.special and not parse_special_tokens for token in listed)], tf.bool)
        self._single_word = constant([False, *(token.single_word for token in listed)], tf.bool)
        self._rstrip = constant([False, *(token.rstrip for token in listed)], tf.bool)
        self._begins = constant(np.isin(points, [ord(text[0]) for text in tokens]), tf.bool)
        self._is_space = constant(reference.WHITESPACE.holds(points), tf.bool)
        self._is_word = constant(reference.matching("tokenizers", reference.WORD_CHARACTER).holds(points), tf.bool)

    def cut(self, strings: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """The gaps between tokens, and after each the index of its token, or 0 at a text's end."""
        chars = Chars.of(strings)
        # One more character, so that the end of the batch can be looked up too.
        points, splits = tf.concat([chars.rows.values, [0]], 0), chars.rows.splits
        starts = positions(take(self._begins, chars.rows.values))
        rows = tf.searchsorted(splits, starts, side="right") - 1
        index = self._longest(points, starts, take(splits, rows + 1))
        starts, rows, index = (take(vector, positions(index > 0)) for vector in (starts, rows, index))
        ends, limits = starts + take(self._lengths, index), take(splits, rows + 1)

        after_word = (starts > take(splits, rows)) & take(self._is_word, take(points, tf.maximum(starts - 1, 0)))
        before_word = (ends < limits) & take(self._is_word, take(points, ends))
        hidden = take(self._hidden, index)
        turned_down = take(self._single_word, index) & (after_word | before_word) & ~hidden
        others = positions(~take(self._is_space, points))
        after_spaces = tf.minimum(take(others, tf.searchsorted(others, ends)), limits)
        resumes = tf.where(turned_down, starts + 1, tf.where(take(self._rstrip, index) & ~hidden, after_spaces, ends))
        count = tf.size(starts)
        met = walk(tf.concat([tf.searchsorted(starts, resumes), [count]], 0), tf.zeros([1], tf.int32), count)
        kept = take(met, positions(~take(hidden | turned_down, met)))

        by_text = tf.searchsorted(take(rows, kept), tf.range(tf.size(splits)))

        def each(vector: tf.Tensor) -> Rows:
            return Rows(take(vector, kept), by_text)

        gap_starts = Rows.one_each(splits[:-1]).concat_columns(each(ends)).values
        gap_ends = each(starts).concat_columns(Rows.one_each(splits[1:])).values
        indices = each(index).concat_columns(Rows.one_each(tf.zeros_like(splits[1:]))).values
        return chars.slices(gap_starts, gap_ends), indices

    def _longest(self, points: tf.Tensor, starts: tf.Tensor, limits: tf.Tensor) -> tf.Tensor:
        """The index of the longest token at each of `starts`, or 0. All go down the trie together."""

        def step(depth: tf.Tensor, active: tf.Tensor, states: tf.Tensor, best: tf.Tensor) -> tuple[tf.Tensor, ...]:
            at = take(starts, active) + depth
            edges = tf.cast(states, tf.int64) * CODE_POINTS + tf.cast(take(points, at), tf.int64)
            found = tf.searchsorted(self._edges, edges)
            going = positions(tf.equal(take(self._edges, found), edges) & (at < take(limits, active)))
            active, states = take(active, going), take(self._targets, take(found, going))
            ending = take(self._ending, states)
            return depth + 1, active, states, put(best, active, tf.where(ending > 0, ending, take(best, active)))

        vector, zeros = tf.TensorShape([None]), tf.zeros_like(starts)
        return tf.while_loop(
            lambda _depth, active, _states, _best: tf.size(active) > 0,
            step,
            (tf.constant(0), tf.range(tf.size(starts)), zeros, zeros),
            shape_invariants=(tf.TensorShape([]), vector, vector, vector),
        )[3]
