"""The BPE model, on bytes or on characters."""

import operator
from collections.abc import Mapping

import numpy as np
import tensorflow as tf

from seqio_vocabs.core.spec import BPE
from seqio_vocabs.core.text import BYTE_ALPHABET, byte_token, spelled_bytes
from seqio_vocabs.graph.memo import GraphMemo
from seqio_vocabs.graph.merges import Merger
from seqio_vocabs.graph.resources import constant, table
from seqio_vocabs.graph.rows import Rows, either, previous, ranges, take
from seqio_vocabs.graph.strings import Chars, FlatStrings, encode_distinct
from seqio_vocabs.graph.word_cutter import WordCutter
from seqio_vocabs.tokenizer.charsets import CODE_POINTS


class BPEGraph:
    def __init__(
        self, model: BPE, hidden: frozenset[str] = frozenset(), ranks: Mapping[str, int] | None = None
    ) -> None:
        """`ranks` orders the merges by the token that they make, ties allowed, in place of the list's order."""
        self._model = model
        vocab = model.vocab
        self._unk_id = -1 if model.unk_token is None else vocab[model.unk_token]
        if model.byte_level:
            singles = np.array([vocab.get(letter, -1) for letter in BYTE_ALPHABET], np.int32)
            texts = {spelled_bytes(token): id for token, id in vocab.items() if token not in hidden}
        else:
            singles = np.full(CODE_POINTS, -1, np.int32)
            characters = {ord(token): id for token, id in vocab.items() if len(token) == 1}
            singles[list(characters)] = list(characters.values())
            texts = {token.encode(): id for token, id in vocab.items() if token not in hidden}
        tokens = {text: id for text, id in texts.items() if text}
        byte_ids = [vocab.get(byte_token(byte), -1) for byte in range(256)] if model.byte_fallback else []
        self._singles, self._byte_ids = constant(singles), constant(byte_ids)
        self._lacks_some = bool((singles < 0).any())

        lefts, rights = [left for left, _ in model.merges], [right for _, right in model.merges]
        joined = list(map(operator.add, lefts, rights))
        left, right, made = (np.fromiter(map(vocab.__getitem__, side), np.int64) for side in (lefts, rights, joined))
        order = np.fromiter(map(ranks.__getitem__, joined), np.int64) if ranks else np.arange(len(joined))
        is_visible = ~np.isin([left, right, made], [vocab[token] for token in hidden]).any(axis=0)
        merges = np.stack([left, right, order, made])[:, is_visible]
        symbols = np.setdiff1d([*singles[singles >= 0], *byte_ids, self._unk_id], [-1]).astype(np.int32)
        with tf.init_scope():
            spelled = self._symbols(constant(list(tokens), tf.string))
            self.merger = Merger(merges, symbols, spelled, np.array(list(tokens.values()), np.int32))
        reachable = {text: id for (text, id), forms in zip(tokens.items(), self.merger.reachable, strict=True) if forms}
        # The words that are one token.
        self.whole_words = tokens if model.ignore_merges else reachable
        self._reachable = table(reachable)
        self.whole_word_ids = self._reachable if len(self.whole_words) == len(reachable) else table(self.whole_words)
        self._cutter = WordCutter(list(reachable), self._allowed_cuts(singles))

    def __call__(self, words: tf.Tensor, memo: GraphMemo | None = None) -> Rows:
        return encode_distinct(words, lambda distinct: self.merge(distinct, memo), self.whole_word_ids)

    def merge(self, words: tf.Tensor, memo: GraphMemo | None = None) -> Rows:
        parts = self._cutter.cut(words)
        merge = memo.around(self._merge_parts, are_parts=True) if memo else self._merge_parts
        ids = encode_distinct(parts.values, merge, self._reachable)
        return ids.grouped(parts.splits)

    def by_kernel(self, words: tf.Tensor) -> Rows:
        """The same as `merge`, and faster for a few words."""
        return self.merger.by_kernel(self._symbols(words))

    def _merge_parts(self, parts: tf.Tensor) -> Rows:
        return self.merger(self._symbols(parts))

    def _allowed_cuts(self, singles: np.ndarray) -> np.ndarray:
        cuts = np.ones((256, 256), bool)
        if not self._model.byte_level:
            cuts[:, 0x80:0xC0] = False
        if not self._model.byte_fallback:
            # An unknown character may be dropped or fused, and then its neighbours meet.
            known = singles[:256] >= 0
            known[128:] &= self._model.byte_level
            cuts &= np.outer(known, known)
        return cuts

    def _symbols(self, words: tf.Tensor) -> Rows:
        if self._model.byte_level:
            flat = FlatStrings.of(words)
            symbols = Rows(take(self._singles, flat.bytes()), flat.splits)
        else:
            chars = Chars.of(words)
            symbols = Rows(take(self._singles, chars.rows.values), chars.rows.splits)
            if self._model.byte_fallback:
                return self._with_bytes(symbols, chars)
        if not self._lacks_some:
            return symbols
        is_known = symbols.values >= 0
        if self._unk_id < 0:
            return symbols.keep(is_known)
        symbols = Rows(tf.where(is_known, symbols.values, self._unk_id), symbols.splits)
        return (
            symbols.keep(is_known | previous(is_known, True) | symbols.is_start()) if self._model.fuse_unk else symbols
        )

    def _with_bytes(self, symbols: Rows, chars: Chars) -> Rows:
        def as_bytes(unknown: tf.Tensor) -> Rows:
            places = ranges(take(chars.starts, unknown), take(chars.starts, unknown + 1))
            return Rows(take(self._byte_ids, take(chars.flat.bytes(), places.values)), places.splits)

        ids = either(symbols.values < 0, as_bytes, lambda known: Rows.one_each(take(symbols.values, known)))
        return ids.grouped(symbols.splits)
