"""Makes a vocabulary of a Spec, by way of the files that `save` would write."""

import dataclasses
from typing import Any

from seqio_vocabs.errors import VocabularyError
from seqio_vocabs.formats.files import TokenizerFiles
from seqio_vocabs.layout import LayoutOptions
from seqio_vocabs.spec import SentencePiece, Spec
from seqio_vocabs.vocabularies.huggingface import HuggingFaceVocabulary
from seqio_vocabs.vocabularies.saving import render
from seqio_vocabs.vocabularies.sentencepiece import SentencePieceVocabulary
from seqio_vocabs.vocabularies.tokenizer import MAX_DOCUMENT_BYTES, TokenizerVocabulary


def checked(vocabulary: object, function: str) -> TokenizerVocabulary:
    if not isinstance(vocabulary, TokenizerVocabulary):
        raise VocabularyError(
            f"{function} takes a tokenizer's vocabulary, not a {type(vocabulary).__name__}. Pass the result of load()."
        )
    return vocabulary


def vocabulary_of(spec: Spec, like: TokenizerVocabulary | None = None, extra_ids: int = 0) -> TokenizerVocabulary:
    """`like` gives the engine and the limit on documents."""
    files = TokenizerFiles(None, *render(spec))
    # Every option is given, since Gin would fill the others with the user's bindings for another vocabulary.
    options: dict[str, Any] = dataclasses.asdict(LayoutOptions(extra_ids)) | {
        "engine": like._engine if like else "auto",
        "max_document_bytes": like._max_document_bytes if like else MAX_DOCUMENT_BYTES,
    }
    if not isinstance(spec.model, SentencePiece):
        return HuggingFaceVocabulary(files, **options)
    return SentencePieceVocabulary(
        files, normalizer_spec_overrides=None, use_fast_tokenizer=False, hack_to_t5_start_tokens=False, **options
    )
