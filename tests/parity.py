"""Holds an engine to a source library. The tests run a share of it, and benchmarks/parity.py all."""

import functools
import random

import pytest
import tensorflow as tf

from seqio_vocabs.tokenizer.compiled.engine import CompiledEngine
from seqio_vocabs.tokenizer.engines.sentencepiece import SentencePieceEngine
from tests import texts
from tests.references import Tiktoken

_FRAGMENTS = [*texts.AWKWARD, *" \n\t\r'\x000123aS-", "  ", "'s", "'re", "\r\n", "é", "e\u0301", "海", "🦀", "\xa0"]


def code_point_texts(step=1):
    """Each `step`-th code point between letters, digits and spaces, 64 to a text."""
    points = [chr(point) for point in range(0, 0x110000, step) if not 0xD800 <= point < 0xE000]
    return ["".join(f"a{c}b 1{c}2 {c} " for c in points[at : at + 64]) for at in range(0, len(points), 64)]


def random_texts(count, tokens=()):
    dice = random.Random(0)
    return ["".join(dice.choices([*_FRAGMENTS, *tokens], k=dice.randrange(12))) for _ in range(count)]


def shuffled_tokens(reference, count):
    """Random tokens side by side, which meet at joints that no ordinary text has."""
    dice = random.Random(0)
    return [reference.decode(dice.choices(range(1000, reference.size), k=50)) for _ in range(count)]


def texts_with_ties():
    """A run of one character has several best splits, and the score of the text before it decides between them."""
    dice = random.Random(0)
    words = [letter * count for letter in "-=.1*a海" for count in range(3, 24, 2)] + [
        "the",
        "kelp",
        "https://a.b/c",
    ] * 9
    return [" ".join(dice.choices(words, k=int(1.3**power))) for power in range(10, 40)]


def compiled(vocabulary):
    """A tokenizer with a new engine, whose library refuses to stand in."""
    tokenizer = vocabulary.as_tokenizer()
    library = SentencePieceEngine(tokenizer._spec)
    library.encode = lambda *_: pytest.fail("The library was called.")
    return tokenizer._running_on(CompiledEngine(library, starts_after=0))


def one_by_one(vocabulary, batch, parse_special_tokens=True):
    """As a hand-written Task encodes, which takes the short cut wherever that applies."""
    encode = functools.partial(vocabulary.encode_tf, parse_special_tokens=parse_special_tokens)
    return tf.data.Dataset.from_tensor_slices(batch).map(encode).ragged_batch(len(batch)).get_single_element().to_list()


def mismatches(vocabulary, reference, batch, decode=True):
    """The texts for which `encode_tf` or `decode_tf` differs from the reference."""
    expected = reference.encode(batch)
    # tiktoken's reference knows no special tokens, so there they are text.
    found = vocabulary.encode_tf(tf.constant(batch), not isinstance(reference, Tiktoken)).to_list()
    wrong = [text for text, ours, theirs in zip(batch, found, expected, strict=True) if ours != theirs]
    if decode:
        silent = {vocabulary.pad_id, vocabulary.bos_id, vocabulary.eos_id}
        rows = [[id for id in row if id not in silent] for row in expected]
        ragged = tf.RaggedTensor.from_row_lengths(
            tf.constant([id for row in rows for id in row], tf.int32), list(map(len, rows))
        )
        decoded = vocabulary.decode_tf(ragged).numpy()
        wrong += [
            text for text, row, ours in zip(batch, rows, decoded, strict=True) if ours.decode() != reference.decode(row)
        ]
    return wrong
