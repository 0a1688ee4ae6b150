"""The python engine: a tokenizer run by its source library."""

from seqio_vocabs.core.spec import Spec
from seqio_vocabs.tokenizer.engines.base import LibraryEngine
from seqio_vocabs.tokenizer.engines.foreign import ForeignEngine
from seqio_vocabs.tokenizer.engines.huggingface import HuggingFaceEngine
from seqio_vocabs.tokenizer.engines.sentencepiece import SentencePieceEngine
from seqio_vocabs.tokenizer.engines.tiktoken import TiktokenEngine

__all__ = ["LibraryEngine", "library_engine"]


def library_engine(spec: Spec) -> LibraryEngine:
    engines: dict[str, type[LibraryEngine]] = {
        "tokenizers": HuggingFaceEngine,
        "tiktoken": TiktokenEngine,
        "sentencepiece": SentencePieceEngine,
        "python": ForeignEngine,
    }
    return engines[spec.library](spec)
