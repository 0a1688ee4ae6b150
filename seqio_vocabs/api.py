"""The public names. Beside them, only `seqio_vocabs.testing`, `.tasks` and `.configs` are kept stable."""

from seqio_vocabs import preprocessors
from seqio_vocabs.data.converters import DecoderFeatureConverter, EncDecFeatureConverter, LMFeatureConverter
from seqio_vocabs.data.metrics import exact_match, strip_text
from seqio_vocabs.data.objectives import LM, Chat, PrefixLM, SpanCorruption, TextToText
from seqio_vocabs.data.registry import add_task, add_ul2_mixture, embedding_size_of, name_of
from seqio_vocabs.editing.embeddings import carry_embedding
from seqio_vocabs.editing.extending import extend
from seqio_vocabs.editing.training import train_sentencepiece
from seqio_vocabs.errors import CacheError, DataError, Error, UnsupportedError, VocabularyError
from seqio_vocabs.vocabularies.base import Vocabulary
from seqio_vocabs.vocabularies.huggingface import HuggingFaceVocabulary
from seqio_vocabs.vocabularies.loading import load
from seqio_vocabs.vocabularies.python import PythonVocabulary
from seqio_vocabs.vocabularies.sentencepiece import SentencePieceVocabulary
from seqio_vocabs.vocabularies.simple import PassThroughVocabulary, UnigramVocabulary
from seqio_vocabs.vocabularies.tiktoken import TiktokenVocabulary

__all__ = [
    "LM",
    "CacheError",
    "Chat",
    "DataError",
    "DecoderFeatureConverter",
    "EncDecFeatureConverter",
    "Error",
    "HuggingFaceVocabulary",
    "LMFeatureConverter",
    "PassThroughVocabulary",
    "PrefixLM",
    "PythonVocabulary",
    "SentencePieceVocabulary",
    "SpanCorruption",
    "TextToText",
    "TiktokenVocabulary",
    "UnigramVocabulary",
    "UnsupportedError",
    "Vocabulary",
    "VocabularyError",
    "add_task",
    "add_ul2_mixture",
    "carry_embedding",
    "embedding_size_of",
    "exact_match",
    "extend",
    "load",
    "name_of",
    "preprocessors",
    "strip_text",
    "train_sentencepiece",
]
