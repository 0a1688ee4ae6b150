"""The python engine: a tokenizer run by its source library."""

from seqio_vocabs.engines.python.base import PythonEngine
from seqio_vocabs.engines.python.foreign import ForeignEngine
from seqio_vocabs.engines.python.huggingface import HuggingFaceEngine
from seqio_vocabs.engines.python.sentencepiece import SentencePieceEngine
from seqio_vocabs.engines.python.tiktoken import TiktokenEngine
from seqio_vocabs.spec import Spec

__all__ = ["PythonEngine", "python_engine"]


def python_engine(spec: Spec) -> PythonEngine:
    engines: dict[str, type[PythonEngine]] = {
        "tokenizers": HuggingFaceEngine,
        "tiktoken": TiktokenEngine,
        "sentencepiece": SentencePieceEngine,
        "python": ForeignEngine,
    }
    return engines[spec.library](spec)
