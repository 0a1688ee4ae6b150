"""From rows of ids to texts."""

import numpy as np
import tensorflow as tf

from seqio_vocabs.engines.graph.resources import constant
from seqio_vocabs.engines.graph.strings import CHARACTER, escape, is_utf8, join_rows, repair
from seqio_vocabs.engines.plan.surfaces import Surfaces
from seqio_vocabs.rows import Rows, offsets, positions, previous, repeat, take


class Decoder:
    def __init__(self, surfaces: Surfaces) -> None:
        self._surfaces = surfaces
        self._size = len(surfaces.later)
        self._bytes = constant([*surfaces.later, *surfaces.first], tf.string)
        self._is_byte = constant(np.isin(np.arange(self._size), list(surfaces.byte_ids)), tf.bool)
        self._ends_start = constant(~np.isin(np.arange(self._size), list(surfaces.keeps_start)) * 1)

    def __call__(self, ids: Rows) -> tf.Tensor:
        ended = offsets(take(self._ends_start, ids.values))
        at_start = tf.equal(ended[:-1], repeat(take(ended, ids.splits[:-1]), ids.lengths))
        pieces = Rows(take(self._bytes, tf.where(at_start, ids.values + self._size, ids.values)), ids.splits)
        texts = repair(join_rows(self._with_valid_runs(pieces, ids) if self._surfaces.byte_ids else pieces))
        if count := self._surfaces.strip_count:
            texts = tf.strings.regex_replace(texts, f"^(?:{escape(self._surfaces.strip)}){{1,{count}}}", "")
        return texts

    def _with_valid_runs(self, pieces: Rows, ids: Rows) -> Rows:
        is_byte = take(self._is_byte, ids.values)
        starts = positions(ids.is_start() | ~(is_byte & previous(is_byte, False)))
        runs = Rows(pieces.values, tf.concat([starts, [tf.size(is_byte)]], 0))
        texts = join_rows(runs)
        is_valid = is_utf8(texts)
        if self._surfaces.repair == "run":
            return Rows(tf.where(take(is_valid, runs.row_ids), pieces.values, "\ufffd"), pieces.splits)
        texts = tf.cond(tf.reduce_all(is_valid), lambda: texts, lambda: _replace_each_bad_byte(texts))
        return Rows(texts, tf.searchsorted(starts, pieces.splits))


def _replace_each_bad_byte(texts: tf.Tensor) -> tf.Tensor:
    # A surrogate goes after each character and in place of each other byte. Those after a character go again.
    marked = tf.strings.regex_replace(texts, rf"({CHARACTER})|\C", rb"\1" + "\ud800".encode(errors="surrogatepass"))
    marked = tf.strings.regex_replace(marked, rf"({CHARACTER})\x{{D800}}", r"\1")
    return tf.strings.regex_replace(marked, r"\x{D800}", "\ufffd")
