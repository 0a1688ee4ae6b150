"""From rows of ids to texts."""

import numpy as np
import tensorflow as tf

from seqio_vocabs.graph.resources import constant
from seqio_vocabs.graph.rows import Rows, offsets, positions, previous, repeat, take
from seqio_vocabs.graph.strings import CHARACTER, escape, is_utf8, join_rows, repair
from seqio_vocabs.tokenizer.token_bytes import TokenBytes


class Decoder:
    def __init__(self, token_bytes: TokenBytes) -> None:
        self._token_bytes = token_bytes
        self._size = len(token_bytes.later)
        self._bytes = constant([*token_bytes.later, *token_bytes.first], tf.string)
        self._is_byte = constant(np.isin(np.arange(self._size), list(token_bytes.byte_ids)), tf.bool)
        self._ends_start = constant(~np.isin(np.arange(self._size), list(token_bytes.keeps_start)) * 1)

    def __call__(self, ids: Rows) -> tf.Tensor:
        ended = offsets(take(self._ends_start, ids.values))
        at_start = tf.equal(ended[:-1], repeat(take(ended, ids.splits[:-1]), ids.lengths))
        pieces = Rows(take(self._bytes, tf.where(at_start, ids.values + self._size, ids.values)), ids.splits)
        texts = repair(join_rows(self._with_valid_runs(pieces, ids) if self._token_bytes.byte_ids else pieces))
        if count := self._token_bytes.strip_count:
            texts = tf.strings.regex_replace(texts, f"^(?:{escape(self._token_bytes.strip)}){{1,{count}}}", "")
        return texts

    def _with_valid_runs(self, pieces: Rows, ids: Rows) -> Rows:
        is_byte = take(self._is_byte, ids.values)
        starts = positions(ids.is_start() | ~(is_byte & previous(is_byte, False)))
        runs = Rows(pieces.values, tf.concat([starts, [tf.size(is_byte)]], 0))
        texts = join_rows(runs)
        is_valid = is_utf8(texts)
        if self._token_bytes.repair == "run":
            return Rows(tf.where(take(is_valid, runs.row_ids), pieces.values, "\ufffd"), pieces.splits)
        texts = tf.cond(tf.reduce_all(is_valid), lambda: texts, lambda: _replace_each_bad_byte(texts))
        return Rows(texts, tf.searchsorted(starts, pieces.splits))


def _replace_each_bad_byte(texts: tf.Tensor) -> tf.Tensor:
    # A surrogate goes after each character and in place of each other byte. Those after a character go again.
    marked = tf.strings.regex_replace(texts, rf"({CHARACTER})|\C", rb"\1" + "\ud800".encode(errors="surrogatepass"))
    marked = tf.strings.regex_replace(marked, rf"({CHARACTER})\x{{D800}}", r"\1")
    return tf.strings.regex_replace(marked, r"\x{D800}", "\ufffd")
