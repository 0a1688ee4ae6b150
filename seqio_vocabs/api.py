"""The public names. Beside them, only `seqio_vocabs.testing`, `.tasks` and `.configs` are kept stable."""

import sys

import gin

from seqio_vocabs import preprocessors
from seqio_vocabs.core.errors import BadRecordError, CacheError, DataError, Error, UnsupportedError, VocabularyError
from seqio_vocabs.deterministic import opening
from seqio_vocabs.deterministic.batches import Batches, StepDataset
from seqio_vocabs.deterministic.dataset import Origin, RowSource
from seqio_vocabs.deterministic.stage import Stage
from seqio_vocabs.deterministic.views import View, group_by
from seqio_vocabs.editing.embeddings import carry_embedding
from seqio_vocabs.editing.extending import extend
from seqio_vocabs.objectives.base import Feature, Objective
from seqio_vocabs.objectives.chat.objective import Chat, encode_chat
from seqio_vocabs.objectives.denoising import PrefixLM, SpanCorruption
from seqio_vocabs.objectives.lm import LM
from seqio_vocabs.objectives.metrics import exact_match, strip_text
from seqio_vocabs.objectives.preference import Preference
from seqio_vocabs.objectives.prompts import Prompts
from seqio_vocabs.objectives.text_to_text import TextToText
from seqio_vocabs.objectives.tokens import Tokens
from seqio_vocabs.seqio_adapters.caching.building import build_cache
from seqio_vocabs.seqio_adapters.converters.classes import (
    DecoderFeatureConverter,
    EncDecFeatureConverter,
    LMFeatureConverter,
    PreferenceFeatureConverter,
)
from seqio_vocabs.seqio_adapters.registering import hook
from seqio_vocabs.seqio_adapters.registering.deterministic import DeterministicDataset
from seqio_vocabs.seqio_adapters.registering.guarding import guard_cache
from seqio_vocabs.seqio_adapters.registering.mixture import BatchedMixture, add_mixture
from seqio_vocabs.seqio_adapters.registering.registry import (
    add_task,
    add_ul2_mixture,
    bos_id_of,
    embedding_size_of,
    name_of,
    start_of,
)
from seqio_vocabs.seqio_adapters.registering.steps import adopt
from seqio_vocabs.seqio_adapters.registering.task import BatchedTask
from seqio_vocabs.seqio_adapters.vocabularies.base import Vocabulary
from seqio_vocabs.seqio_adapters.vocabularies.huggingface import HuggingFaceVocabulary
from seqio_vocabs.seqio_adapters.vocabularies.loading import load
from seqio_vocabs.seqio_adapters.vocabularies.python import PythonVocabulary
from seqio_vocabs.seqio_adapters.vocabularies.sentencepiece import SentencePieceVocabulary
from seqio_vocabs.seqio_adapters.vocabularies.simple import PassThroughVocabulary, UnigramVocabulary
from seqio_vocabs.seqio_adapters.vocabularies.tiktoken import TiktokenVocabulary
from seqio_vocabs.seqio_adapters.vocabularies.tokenizer import TokenizerVocabulary
from seqio_vocabs.seqio_adapters.vocabularies.training import train_sentencepiece
from seqio_vocabs.tokenizer.streaming import StreamDecoder
from seqio_vocabs.tokenizer.tokenizer import Extension, Tokenizer
from seqio_vocabs.trainers.maxtext import as_maxtext
from seqio_vocabs.trainers.maxtext_run import train_with_maxtext
from seqio_vocabs.trainers.t5x import cool_down, get_t5x_dataset, note_t5x_start
from seqio_vocabs.trainers.t5x_generation import decode_answers
from seqio_vocabs.trainers.transformers import as_transformers, collator
from seqio_vocabs.trainers.trl import as_trl

hook.install()
# Their modules don't import Gin, which would load TensorFlow. A class is made configurable in place.
for _kind in Stage, View, LM, SpanCorruption, PrefixLM, TextToText, Chat, Preference, Prompts, Tokens:
    gin.configurable(module="seqio_vocabs")(_kind)
for _function in encode_chat, as_transformers, as_trl, collator, group_by, train_with_maxtext:
    gin.external_configurable(_function, module="seqio_vocabs")
open_dataset = gin.external_configurable(opening.open_dataset, module="seqio_vocabs")
# Once Gin is imported, `seqio_vocabs.open_dataset` takes Gin's bindings too.
vars(sys.modules["seqio_vocabs"])["open_dataset"] = open_dataset

__all__ = [
    "LM",
    "BadRecordError",
    "BatchedMixture",
    "BatchedTask",
    "Batches",
    "CacheError",
    "Chat",
    "DataError",
    "DecoderFeatureConverter",
    "DeterministicDataset",
    "EncDecFeatureConverter",
    "Error",
    "Extension",
    "Feature",
    "HuggingFaceVocabulary",
    "LMFeatureConverter",
    "Objective",
    "Origin",
    "PassThroughVocabulary",
    "Preference",
    "PreferenceFeatureConverter",
    "PrefixLM",
    "Prompts",
    "PythonVocabulary",
    "RowSource",
    "SentencePieceVocabulary",
    "SpanCorruption",
    "Stage",
    "StepDataset",
    "StreamDecoder",
    "TextToText",
    "TiktokenVocabulary",
    "Tokenizer",
    "TokenizerVocabulary",
    "Tokens",
    "UnigramVocabulary",
    "UnsupportedError",
    "View",
    "Vocabulary",
    "VocabularyError",
    "add_mixture",
    "add_task",
    "add_ul2_mixture",
    "adopt",
    "as_maxtext",
    "as_transformers",
    "as_trl",
    "bos_id_of",
    "build_cache",
    "carry_embedding",
    "collator",
    "cool_down",
    "decode_answers",
    "embedding_size_of",
    "encode_chat",
    "exact_match",
    "extend",
    "get_t5x_dataset",
    "group_by",
    "guard_cache",
    "load",
    "name_of",
    "note_t5x_start",
    "open_dataset",
    "preprocessors",
    "start_of",
    "strip_text",
    "train_sentencepiece",
    "train_with_maxtext",
]
