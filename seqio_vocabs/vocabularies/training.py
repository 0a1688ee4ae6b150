"""Trains a vocabulary."""

from collections.abc import Iterable
from typing import Literal

from seqio_vocabs.core.layout import LayoutOptions
from seqio_vocabs.editing.training import MAX_LINES, train_model
from seqio_vocabs.tokenizer.tokenizer import MAX_DOCUMENT_BYTES
from seqio_vocabs.vocabularies.sentencepiece import from_files
from seqio_vocabs.vocabularies.tokenizer import TokenizerVocabulary, every_option


def train_sentencepiece(
    texts: Iterable[str],
    vocab_size: int = 32_000,
    *,
    model_type: Literal["unigram", "bpe"] = "unigram",
    extra_ids: int = 0,
    character_coverage: float = 0.9995,
    split_digits: bool = False,
    max_lines: int = MAX_LINES,
) -> TokenizerVocabulary:
    """A new vocabulary in T5's layout (pad 0, EOS 1, UNK 2), with byte fallback, that keeps all whitespace.

    Args:
        texts: The documents. They are read once.
        vocab_size: The number of pieces. The `extra_ids` sentinels come on top.
        character_coverage: The share of the text whose characters get pieces. Rarer ones are written in bytes.
        split_digits: Makes each digit a piece of its own.
        max_lines: Of more lines than this, a random sample is used, the same in every run.
    """
    options = every_option(LayoutOptions(extra_ids), "auto", MAX_DOCUMENT_BYTES)
    return from_files(train_model(texts, vocab_size, model_type, character_coverage, split_digits, max_lines), options)
