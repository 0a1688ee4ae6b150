"""The WordPiece and WordLevel models."""

import tensorflow as tf
import tensorflow_text as tf_text

from seqio_vocabs.core.spec import WordLevel, WordPiece
from seqio_vocabs.graph.resources import table
from seqio_vocabs.graph.rows import Rows


class WordLevelGraph:
    def __init__(self, model: WordLevel, hidden: frozenset[str]) -> None:
        visible = {token: id for token, id in model.vocab.items() if token not in hidden}
        self._ids = table(visible, default=model.vocab[model.unk_token])

    def __call__(self, words: tf.Tensor) -> Rows:
        return Rows.one_each(self._ids.lookup(words))


class WordPieceGraph:
    # No text holds these bytes, so no token matches them.
    _UNKNOWN = b"\xff"

    def __init__(self, model: WordPiece, hidden: frozenset[str]) -> None:
        self._model = model
        self._ids = table({token: id for token, id in model.vocab.items() if token not in hidden}, dtype=tf.int64)

    def __call__(self, words: tf.Tensor) -> Rows:
        model = self._model
        max_bytes = 4 * model.max_input_chars_per_word
        # The kernel limits a word's bytes and the library its characters.
        too_long = tf.strings.length(words, unit="UTF8_CHAR") > model.max_input_chars_per_word
        kernel = tf_text.WordpieceTokenizer(
            self._ids, model.continuing_subword_prefix, max_bytes, token_out_type=tf.int32, unknown_token=self._UNKNOWN
        )
        pieces = Rows.of(kernel.tokenize(tf.where(too_long, "?" * (max_bytes + 1), words)))
        return Rows(tf.where(pieces.values < 0, model.vocab[model.unk_token], pieces.values), pieces.splits)
