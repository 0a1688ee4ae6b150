"""Makes a vocabulary of this package out of any `seqio.Vocabulary`, with the same ids."""

from collections.abc import Sequence
from typing import Any

import seqio

from seqio_vocabs.core.layout import LayoutOptions, sentinel_name
from seqio_vocabs.seqio_adapters.vocabularies.python import PythonVocabulary
from seqio_vocabs.seqio_adapters.vocabularies.sentencepiece import SentencePieceVocabulary
from seqio_vocabs.seqio_adapters.vocabularies.tokenizer import TokenizerVocabulary, every_option
from seqio_vocabs.tokenizer.tokenizer import MAX_DOCUMENT_BYTES


def adopted(vocabulary: seqio.Vocabulary) -> TokenizerVocabulary:
    """A Task works on a Tokenizer. Where only the vocabulary's own code knows its ids, that is called for each text."""
    if isinstance(vocabulary, TokenizerVocabulary) and not vocabulary._is_overridden("_encode"):
        return vocabulary
    if type(vocabulary) is seqio.SentencePieceVocabulary:
        settings = vocabulary.extra_ids, vocabulary._normalizer_spec_overrides, vocabulary._reverse_extra_ids
        return SentencePieceVocabulary(vocabulary.sentencepiece_model_file, *settings)
    options = every_option(LayoutOptions(), "auto", MAX_DOCUMENT_BYTES)
    wrapper = AdoptedVocabulary(_AsTokenizer(vocabulary), vocab_size=None, **options)
    wrapper._name = type(vocabulary).__name__
    return wrapper


class _AsTokenizer:
    """The members that `PythonVocabulary` looks for."""

    def __init__(self, vocabulary: seqio.Vocabulary) -> None:
        self.vocabulary, self.vocab_size = vocabulary, vocabulary.vocab_size
        self.pad_id, self.eos_id, self.unk_id = vocabulary.pad_id, vocabulary.eos_id, vocabulary.unk_id
        # SeqIO's base class raises an error for it.
        self.bos_id = None if type(vocabulary).bos_id is seqio.Vocabulary.bos_id else vocabulary.bos_id

    def encode(self, text: str) -> Sequence[int]:
        return self.vocabulary.encode(text)

    def decode(self, ids: Sequence[int]) -> Any:
        return self.vocabulary.decode(ids)

    def id_to_token(self, id: int) -> str:
        if isinstance(self.vocabulary, TokenizerVocabulary):
            return self.vocabulary.id_to_token(id) or f"<id_{id}>"
        # As in T5, the first sentinel has the last id.
        if (index := self.vocab_size - 1 - id) < self.vocabulary.extra_ids:
            return sentinel_name(index)
        is_special = id in (self.pad_id, self.eos_id, self.unk_id, self.bos_id)
        text = None if is_special else self.decode([id])
        return text if text and isinstance(text, str) else f"<id_{id}>"


class AdoptedVocabulary(PythonVocabulary):
    """It is equal to the vocabulary that it stands for, since T5X compares a Task's with its model's."""

    def __eq__(self, other: object) -> bool:
        return super().__eq__(other) or self._tokenizer.vocabulary == other

    __hash__ = PythonVocabulary.__hash__
