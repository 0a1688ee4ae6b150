"""tokenizer.json's Unigram model: Viterbi over all words at once.

SentencePiece's kernel can't serve here. It sums scores in float32 and the library in float64, so ties fall otherwise.
"""

import numpy as np
import tensorflow as tf

from seqio_vocabs.core.spec import Unigram
from seqio_vocabs.core.text import byte_token
from seqio_vocabs.graph.resources import constant, table
from seqio_vocabs.graph.rows import Rows, either, positions, previous, repeat, spread, take, walk
from seqio_vocabs.graph.strings import Chars, FlatStrings
from seqio_vocabs.tokenizer.engines.library import parsed_scores

UNKNOWN_PENALTY = 10.0
_CODE_POINT_BITS = 21
_VECTOR = tf.TensorShape([None])


class Lattice:
    """Finds the pieces that occur in words, through a trie."""

    def __init__(self, scores: dict[str, float], unknown_score: float) -> None:
        nodes = {"": 0}
        children = {}
        for piece in scores:
            for end in range(1, len(piece) + 1):
                if piece[:end] not in nodes:
                    children[nodes[piece[: end - 1]] << _CODE_POINT_BITS | ord(piece[end - 1])] = len(nodes)
                    nodes[piece[:end]] = len(nodes)
        self._children = table(children, tf.int64, tf.int64)
        self._scores = constant([scores.get(prefix, -np.inf) for prefix in nodes], tf.float64)
        self._unknown_score = unknown_score

    def edges(self, words: Rows) -> tuple[tf.Tensor, tf.Tensor]:
        """[characters, longest]: the score of the piece that ends at each character, the longest in column 0.

        Also, for each word, how far pieces of several characters reach. Past that there is nothing to choose.
        """
        points = tf.cast(words.values, tf.int64)
        count = tf.size(points)
        goes_on = tf.concat([~words.is_start(), [False]], 0)

        def extend(length: tf.Tensor, at: tf.Tensor, node: tf.Tensor, *found: tf.Tensor) -> tuple[tf.Tensor, ...]:
            node = self._children.lookup(node * (1 << _CODE_POINT_BITS) + take(points, at))
            alive = positions(node >= 0)
            at, node = take(at, alive), take(node, alive)
            score = take(self._scores, node)
            pieces = positions(score > -np.inf)
            new = take(at, pieces), tf.fill(tf.shape(pieces), length), take(score, pieces)
            further = positions(take(goes_on, at + 1))
            found = tuple(tf.concat(pair, 0) for pair in zip(found, new, strict=True))
            return length + 1, take(at, further) + 1, take(node, further), *found

        nothing = tf.zeros([0], tf.int32)
        _, _, _, ends, lengths, scores = tf.while_loop(
            lambda _, at, *__: tf.size(at) > 0,
            extend,
            (tf.constant(1), tf.range(count), tf.zeros([count], tf.int64), nothing, nothing, tf.zeros([0], tf.float64)),
            shape_invariants=(tf.TensorShape([]), *[_VECTOR] * 5),
        )
        longest = tf.maximum(tf.reduce_max(lengths), 1)
        empty_row = tf.one_hot(longest - 1, longest, np.float64(self._unknown_score), np.float64(-np.inf))
        edges = tf.tensor_scatter_nd_update(
            tf.broadcast_to(empty_row, [count, longest]), tf.stack([ends, longest - lengths], 1), scores
        )
        long_ends = take(ends, positions(lengths > 1))
        last = tf.math.unsorted_segment_max(long_ends + 1, take(words.row_ids, long_ends), words.nrows)
        return edges, tf.maximum(last, words.splits[:-1]) - words.splits[:-1]


def best_lengths(edges: tf.Tensor, starts: tf.Tensor, reach: tf.Tensor) -> tf.Tensor:
    """For each character, the length of the last piece on the best path to it. Of equals, the longest wins."""
    count, longest = tf.unstack(tf.shape(edges))
    reach, order = tf.math.top_k(reach, tf.size(reach))
    starts = take(starts, order)
    steps = tf.maximum(tf.reduce_max(reach), 0)
    # Sorted by their reach, the words that still have a step to take come first.
    active = tf.searchsorted(-reach, -tf.range(steps))

    def advance(step: tf.Tensor, recent: tf.Tensor, choices: tf.TensorArray) -> tuple[object, ...]:
        words = active[step]
        paths = recent[:words] + tf.gather(edges, starts[:words] + step)
        recent = tf.concat([recent[:words, 1:], tf.reduce_max(paths, 1, keepdims=True)], 1)
        return step + 1, recent, choices.write(step, tf.argmax(paths, 1, tf.int32))

    choices = tf.TensorArray(tf.int32, steps + 1, infer_shape=False, element_shape=_VECTOR)
    _, _, choices = tf.while_loop(
        lambda step, *_: step < steps,
        advance,
        (
            tf.constant(0),
            tf.zeros([tf.size(starts), longest], tf.float64),
            choices.write(steps, tf.zeros([0], tf.int32)),
        ),
        shape_invariants=(tf.TensorShape([]), tf.TensorShape([None, None]), None),
    )
    visits = tf.ragged.range(active).values
    places = take(starts, visits) + repeat(tf.range(steps), active)
    return spread(places, longest - choices.concat(), count, 1)


class UnigramGraph:
    def __init__(self, model: Unigram, hidden: frozenset[str]) -> None:
        scores = dict(zip(model.scores, parsed_scores(list(model.scores.values())), strict=True))
        pieces = {piece: score for piece, score in scores.items() if piece and piece not in hidden}
        self._lattice = Lattice(pieces, min(scores.values()) - UNKNOWN_PENALTY)
        self._ids = table({piece: model.vocab[piece] for piece in pieces})
        self._unk_id = model.vocab[str(model.unk_token)]
        byte_ids = [model.vocab.get(byte_token(byte), -1) for byte in range(256)]
        self._byte_ids = constant(byte_ids) if model.byte_fallback else None

    def __call__(self, words: tf.Tensor) -> Rows:
        chars = Chars.of(words)
        splits = chars.rows.splits
        edges, reach = self._lattice.edges(chars.rows)
        back = tf.range(1, splits[-1] + 1) - best_lengths(edges, splits[:-1], reach)
        back = tf.concat([[0], tf.where(take(chars.rows.is_start(), back), 0, back)], 0)
        ends = walk(back, tf.where(chars.rows.lengths > 0, splits[1:], 0), 0)
        starts = previous(ends, 0)

        ids = self._ids.lookup(chars.slices(starts, ends))
        is_known = (ids >= 0) & tf.not_equal(ids, self._unk_id)
        # Unknown neighbours fuse, and the library looks their text up again.
        starts = take(starts, positions(is_known | previous(is_known, True) | take(chars.rows.is_start(), starts)))
        bounds = tf.concat([starts, splits[-1:]], 0)
        texts = chars.slices(starts, bounds[1:])
        ids = self._ids.lookup(texts)
        by_word = tf.searchsorted(starts, splits)
        if self._byte_ids is None:
            return Rows(tf.where(ids < 0, self._unk_id, ids), by_word)
        pieces = either(ids < 0, lambda at: self._as_bytes(take(texts, at)), lambda at: Rows.one_each(take(ids, at)))
        return pieces.grouped(by_word)

    def _as_bytes(self, texts: tf.Tensor) -> Rows:
        flat = FlatStrings.of(texts)
        ids = Rows(take(self._byte_ids, flat.bytes()), flat.splits)
        lacks_byte = ids.keep(ids.values < 0).lengths > 0
        return either(lacks_byte, lambda at: Rows.one_each(tf.fill(tf.shape(at), self._unk_id)), ids.pick)
