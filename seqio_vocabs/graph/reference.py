"""The reference for a SentencePiece model, where the installed library breaks ties in another way than SeqIO does."""

from collections.abc import Sequence

import numpy as np
import tensorflow_text as tf_text

from seqio_vocabs.core.once import once_per_owner
from seqio_vocabs.tokenizer.engines.base import Encoded, Engine, flatten
from seqio_vocabs.tokenizer.engines.cutting import encode_cut
from seqio_vocabs.tokenizer.formats.sentencepiece import cuts_of, for_encoding, serialize_quietly


class KernelEngine(Engine):
    """Gives each text whole to TensorFlow Text's kernel, with none of the graph engine's shortcuts."""

    def encode(self, texts: Sequence[str], parse_special_tokens: bool) -> Encoded:
        kernel, ids = self._load(parse_special_tokens)
        cuts = cuts_of(self.spec, parse_special_tokens)
        return encode_cut(cuts, texts, lambda texts: flatten(kernel.tokenize(np.array(texts, object)).to_list(), ids))

    @once_per_owner
    def _load(self, parse_special_tokens: bool) -> tuple[tf_text.SentencepieceTokenizer, np.ndarray]:
        proto, ids = for_encoding(self.spec, parse_special_tokens)
        return tf_text.SentencepieceTokenizer(serialize_quietly(proto)), np.array(ids, np.int32)
