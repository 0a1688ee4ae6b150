"""Runs a model with the sentencepiece library."""

from collections.abc import Sequence

import numpy as np
import sentencepiece

from seqio_vocabs.core.errors import LibraryError
from seqio_vocabs.core.once import lazy
from seqio_vocabs.tokenizer.engines.base import Encoded, LibraryEngine, flatten
from seqio_vocabs.tokenizer.engines.cutting import encode_cut
from seqio_vocabs.tokenizer.formats.sentencepiece import (
    TrainerSpec,
    cuts_of,
    for_decoding,
    for_encoding,
    load_processor,
    model_of,
)

# Later versions break Unigram ties unlike TensorFlow Text's standard kernel, whose ids SeqIO trains on.
_AGREES_WITH_KERNEL = sentencepiece.__version__ in ("0.2.0", "0.2.1")


class SentencePieceEngine(LibraryEngine):
    @property
    def refusal(self) -> str | None:
        model = model_of(self.spec)
        has_ties = model.proto.trainer_spec.model_type == TrainerSpec.UNIGRAM
        if has_ties and (model.fast_kernel or not _AGREES_WITH_KERNEL):
            return f"sentencepiece {sentencepiece.__version__} breaks ties unlike this vocabulary's TensorFlow kernel."
        return None

    def encode(self, texts: Sequence[str], parse_special_tokens: bool) -> Encoded:
        if self.refusal:
            raise LibraryError(self.refusal, "Use engine='graph', or leave use_fast_tokenizer out.")
        processor, ids = self._parsing if parse_special_tokens else self._plain
        cuts = cuts_of(self.spec, parse_special_tokens)
        return encode_cut(cuts, texts, lambda texts: flatten([processor.encode(text) for text in texts], ids))

    def decode(self, ids: Sequence[int]) -> str:
        return self._decoding.decode(list(ids)) if ids else ""

    def _load(self, parse_special_tokens: bool) -> tuple[sentencepiece.SentencePieceProcessor, np.ndarray]:
        proto, ids = for_encoding(self.spec, parse_special_tokens)
        return load_processor(proto), np.array(ids, np.int32)

    @lazy
    def _parsing(self) -> tuple[sentencepiece.SentencePieceProcessor, np.ndarray]:
        return self._load(parse_special_tokens=True)

    @lazy
    def _plain(self) -> tuple[sentencepiece.SentencePieceProcessor, np.ndarray]:
        return self._load(parse_special_tokens=False)

    @lazy
    def _decoding(self) -> sentencepiece.SentencePieceProcessor:
        return load_processor(for_decoding(self.spec))
