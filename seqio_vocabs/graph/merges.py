"""BPE's merge step, on words given as rows of single-character ids.

There are two ways, with the same result. A loop merges one pair in every word of a batch at once: it is fast for
many short words, and quadratic in a word's length. SentencePiece's kernel takes the rest.
"""

import numpy as np
import tensorflow as tf

from seqio_vocabs.graph.resources import constant, sentencepiece_kernel, table_of
from seqio_vocabs.graph.rows import Rows, either, following, positions, previous, spread, take
from seqio_vocabs.graph.strings import from_code_points
from seqio_vocabs.tokenizer.formats.sentencepiece import ModelProto, Piece, TrainerSpec

# A merge is one int64, so that a word's minimum is its best and leftmost: rank, position, the id that it makes.
_ID_BITS, _POSITION_BITS = 21, 22
_RANK_SHIFT = _ID_BITS + _POSITION_BITS
_NO_MERGE = ((1 << 20) - 1) << _RANK_SHIFT
_LOOP_MAX_SYMBOLS = 1 << _POSITION_BITS
_LOOP_MIN_SYMBOLS = 2000
_LOOP_MAX_WORD = 24


class Merger:
    def __init__(self, merges: np.ndarray, symbols: np.ndarray, tokens: Rows, ids: np.ndarray) -> None:
        """`merges` has four rows: left id, right id, rank, joined id. `tokens` spells the tokens `ids` in `symbols`."""
        left, right, rank, joined = merges
        # Of a pair that is listed twice, the last counts.
        pairs, last = np.unique((left << _ID_BITS | right)[::-1], return_index=True)
        self._merges = table_of(pairs, (rank << _RANK_SHIFT | joined)[::-1][last], tf.int64, tf.int64, _NO_MERGE)

        # Wherever a token forms, it forms by the same merges as from its own characters. So the kernel, which joins
        # any two neighbours that spell a piece, follows the merge list if its pieces are the tokens that form from
        # their own characters, each scored by its last merge.
        self.reachable, last_ranks = self._form_alone(tokens, ids)
        letters = np.zeros(max(symbols.max(initial=0), ids.max(initial=0)) + 1, np.int32)
        points = np.arange(len(symbols)) + 0x100
        letters[symbols] = np.where(points < 0xD800, points, points + 0x2800)
        self._letters = constant(letters)
        merged = np.flatnonzero(self.reachable & (tokens.lengths.numpy() > 1))
        pieces = self._spell(tokens.pick(tf.constant(merged, tf.int32))).numpy()
        proto = ModelProto(trainer_spec={"model_type": TrainerSpec.BPE})
        proto.normalizer_spec.add_dummy_prefix = proto.normalizer_spec.remove_extra_whitespaces = False
        proto.normalizer_spec.escape_whitespaces = False
        proto.pieces.add(piece="<unk>", type=Piece.UNKNOWN)
        for letter in letters[symbols].tolist():
            proto.pieces.add(piece=chr(letter))
        for piece, score in zip(pieces, (-last_ranks[merged]).tolist(), strict=True):
            proto.pieces.add(piece=piece, score=score)
        self._kernel = sentencepiece_kernel(proto)
        self._piece_ids = constant(np.concatenate([[0], symbols, ids[merged]]))

    def __call__(self, words: Rows) -> Rows:
        def both() -> Rows:
            return either(
                words.lengths <= _LOOP_MAX_WORD,
                lambda short: self.by_loop(words.pick(short))[0],
                lambda long: self.by_kernel(words.pick(long)),
            )

        size = tf.size(words.values)
        return tf.cond((size >= _LOOP_MIN_SYMBOLS) & (size < _LOOP_MAX_SYMBOLS), both, lambda: self.by_kernel(words))

    def by_kernel(self, words: Rows) -> Rows:
        pieces = Rows.of(self._kernel.tokenize(self._spell(words)))
        return Rows(take(self._piece_ids, pieces.values), pieces.splits)

    def _spell(self, words: Rows) -> tf.Tensor:
        return from_code_points(Rows(take(self._letters, words.values), words.splits))

    def by_loop(self, words: Rows) -> tuple[Rows, tf.Tensor]:
        """The merged words, and the rank of each one's last merge."""
        count = words.nrows

        def merge_once(ids: tf.Tensor, word: tf.Tensor, done: tf.Tensor, last: tf.Tensor) -> tuple[tf.Tensor, ...]:
            merge = self._merges.lookup(ids * (1 << _ID_BITS) + following(ids, 0))
            merge = tf.where(tf.equal(word, following(word, -1)), merge, _NO_MERGE)
            merge += tf.range(tf.size(ids, tf.int64)) * (1 << _ID_BITS)
            best_by_word = tf.math.unsorted_segment_min(merge, word, count)
            best = take(best_by_word, word)
            is_best, is_done = tf.equal(merge, best), best >= _NO_MERGE
            finished = positions(is_done)
            done = tf.concat([done, take(ids, finished) + tf.cast(take(word, finished), tf.int64) * (1 << _ID_BITS)], 0)
            kept = positions(~(is_done | previous(is_best & ~is_done, False)))
            ids = take(tf.where(is_best, merge & ((1 << _ID_BITS) - 1), ids), kept)
            return ids, take(word, kept), done, tf.where(best_by_word < _NO_MERGE, best_by_word, last)

        _, _, done, last = tf.while_loop(
            lambda ids, *_: tf.size(ids) > 0,
            merge_once,
            (tf.cast(words.values, tf.int64), words.row_ids, tf.zeros([0], tf.int64), tf.zeros([count], tf.int64)),
            shape_invariants=(tf.TensorShape([None]),) * 4,
        )
        # `done` holds whole words in the order in which they ended. An empty word gets the empty row at the end.
        word = tf.cast(tf.bitwise.right_shift(done, _ID_BITS), tf.int32)
        starts = positions(tf.not_equal(word, previous(word, -1)))
        ended = Rows(tf.cast(done & (1 << _ID_BITS) - 1, tf.int32), tf.concat([starts, [tf.size(done)] * 2], 0))
        order = spread(take(word, starts), tf.range(tf.size(starts)), count, tf.size(starts))
        return ended.pick(order), last // (1 << _RANK_SHIFT)

    def _form_alone(self, tokens: Rows, ids: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        reachable, last_ranks = np.zeros(len(ids), bool), np.zeros(len(ids), np.int64)
        vector = tf.TensorSpec([None], tf.int32)
        by_loop = tf.function(self.by_loop, autograph=False).get_concrete_function(Rows(vector, vector))
        # The few long tokens take many rounds, which the others needn't be carried through.
        shares = tokens.splits.numpy()[:-1] // (_LOOP_MAX_SYMBOLS // 2) * 2 + (tokens.lengths.numpy() > 12)
        for share in np.unique(shares):
            indices = np.flatnonzero(shares == share)
            merged, last = by_loop(tokens.pick(tf.constant(indices, tf.int32)))
            first_ids = np.append(merged.values, -1)[merged.splits[:-1]]
            reachable[indices] = (merged.lengths.numpy() == 1) & (first_ids == ids[indices])
            last_ranks[indices] = last
        return reachable, last_ranks
