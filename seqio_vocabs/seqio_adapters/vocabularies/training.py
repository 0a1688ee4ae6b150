"""Trains a vocabulary."""

from collections.abc import Iterable
from typing import Literal

from seqio_vocabs.core.layout import LayoutOptions
from seqio_vocabs.editing.training import MAX_LINES, train_model
from seqio_vocabs.seqio_adapters.vocabularies.sentencepiece import from_files
from seqio_vocabs.seqio_adapters.vocabularies.tokenizer import TokenizerVocabulary, every_option
from seqio_vocabs.tokenizer.tokenizer import MAX_DOCUMENT_BYTES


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
    """Trains a new SentencePiece vocabulary.

    The result has T5's ids (padding 0, EOS 1, UNK 2) and no BOS. It writes rare characters as bytes, normalizes nothing
    and keeps all whitespace. No piece spans a line break. Call its `save` to keep it.

    Args:
        texts: The documents. They are read once.
        vocab_size: The number of pieces. Padding, EOS, UNK and the bytes take 259 of them.
        model_type: "unigram" or "bpe".
        extra_ids: The number of sentinels, which come on top of `vocab_size`.
        character_coverage: The share of the text whose characters get pieces. Rarer characters are written as bytes.
        split_digits: Make each digit a piece of its own.
        max_lines: The most lines to train on, by default a million. Of more, a random sample is used, which is the same
            in every run.

    Returns:
        A `SentencePieceVocabulary`.

    Raises:
        VocabularyError: An argument is wrong, or there is too little text for `vocab_size`.

    Examples:
        >>> import json, pathlib
        >>> texts = [json.loads(line)["text"] for line in pathlib.Path(sv.tasks.DEMO_TEXT).read_text().splitlines()]
        >>> trained = sv.train_sentencepiece(texts, 500, model_type="bpe")
        >>> trained.vocab_size, trained.decode(trained.encode("  two spaces"))
        (500, '  two spaces')
    """
    options = every_option(LayoutOptions(extra_ids), "auto", MAX_DOCUMENT_BYTES)
    return from_files(train_model(texts, vocab_size, model_type, character_coverage, split_digits, max_lines), options)
