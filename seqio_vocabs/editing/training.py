"""Trains a SentencePiece model."""

import io
import random
import re
import sys
from collections.abc import Iterable, Iterator

import sentencepiece

from seqio_vocabs.core.errors import DataError, VocabularyError
from seqio_vocabs.core.text import clean
from seqio_vocabs.tokenizer.formats.files import TokenizerFiles
from seqio_vocabs.tokenizer.formats.huggingface import MAX_IDS
from seqio_vocabs.tokenizer.formats.sentencepiece import ModelProto, from_proto
from seqio_vocabs.tokenizer.saving import render

MAX_LINES = 1_000_000
# The trainer skips a long line, so lines are cut, before a space where there is one.
_LINE_CHARACTERS = 1000
_LINE = re.compile(rf"[^\r\n]{{1,{_LINE_CHARACTERS}}}(?![^ \r\n])|[^\r\n]{{1,{_LINE_CHARACTERS}}}")
# Pad, EOS, UNK and the bytes.
_FIXED_PIECES = 3 + 256


def train_model(
    texts: Iterable[str],
    vocab_size: int,
    model_type: str,
    character_coverage: float,
    split_digits: bool,
    max_lines: int,
) -> TokenizerFiles:
    """See `train_sentencepiece`."""
    if isinstance(texts, str | bytes):
        raise DataError("texts takes the documents, not one string or a path.", "For files, use `seqio-vocabs train`.")
    if model_type not in ("unigram", "bpe"):
        raise VocabularyError(f"There is no model_type {model_type!r}.", "Pass 'unigram' or 'bpe'.")
    if vocab_size <= _FIXED_PIECES:
        raise VocabularyError(
            f"vocab_size={vocab_size} leaves nothing to learn after the {_FIXED_PIECES} fixed pieces, which are the "
            "special tokens and the bytes.",
            "Pass a larger vocab_size.",
        )
    if vocab_size > MAX_IDS:
        raise VocabularyError(
            f"vocab_size={vocab_size} is over the limit of {MAX_IDS:,} ids.", "Pass a smaller vocab_size."
        )
    if not 0.98 <= character_coverage <= 1:
        raise VocabularyError(f"character_coverage is {character_coverage}.", "Pass a share from 0.98 to 1.")
    if max_lines < 1:
        raise VocabularyError(f"max_lines is {max_lines}.", "Pass 1 or more.")
    lines = _sample(_lines(texts), max_lines)
    if not any(line.strip() for line in lines):
        raise DataError("There is no text to train on.", "Check the files, and the name of the text's field.")
    model = io.BytesIO()
    try:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(lines),
            model_writer=model,
            model_type=model_type,
            vocab_size=vocab_size,
            character_coverage=character_coverage,
            split_digits=split_digits,
            pad_id=0,
            eos_id=1,
            unk_id=2,
            bos_id=-1,
            byte_fallback=True,
            normalization_rule_name="identity",
            remove_extra_whitespaces=False,
            allow_whitespace_only_pieces=True,
            max_sentence_length=4 * _LINE_CHARACTERS,
            train_extremely_large_corpus=sum(map(len, lines)) > 1 << 30,
            minloglevel=2,
        )
    except RuntimeError as error:
        raise _explain(str(error), vocab_size) from None
    return TokenizerFiles(None, *render(from_proto(ModelProto.FromString(model.getvalue()))))


def _lines(texts: Iterable[str]) -> Iterator[str]:
    for text in texts:
        yield from _LINE.findall(clean(text, sys.maxsize))


def _sample(lines: Iterable[str], count: int) -> list[str]:
    """A reservoir sample. The trainer has its own, but would hide the errors that reading raises."""
    sample: list[str] = []
    choices = random.Random(0)
    for index, line in enumerate(lines):
        if index < count:
            sample.append(line)
        elif (place := choices.randrange(index + 1)) < count:
            sample[place] = line
    return sample


def _explain(message: str, vocab_size: int) -> DataError:
    """Turns the trainer's error into ours. Only its message says which sizes would work."""
    if most := re.search(r"set it to a value <= (\d+)", message):
        return DataError(
            f"The data is too small for {vocab_size:,} pieces.", f"Pass a vocab_size up to {most[1]}, or more data."
        )
    if least := re.search(r"smaller than required_chars\. \d+ vs (\d+)", message):
        return DataError(
            f"The data's characters don't fit in {vocab_size:,} pieces.",
            f"Pass a vocab_size of {least[1]} or more, or a lower character_coverage.",
        )
    return DataError(f"SentencePiece couldn't train on this data: {message}")
