"""Folders saved in format version 1 must load equal for ever. Never write them anew, nor change a value here."""

from pathlib import Path

import pytest

import seqio_vocabs as sv
from tests import references

STORED = Path(__file__).parents[1] / "stored" / "vocabularies"
TEXT = "The otters sleep in the 珊瑚礁 <extra_id_0> <|tool|>"


@pytest.mark.parametrize(
    ("name", "fingerprint", "size", "first_sentinel", "source_ids"),
    [
        ("sentencepiece_v1", "v1-ad755af497c297c8203b2cf1c1167223", 316, 314, [0, 1, 2]),
        ("byte_level_v1", "v1-0775a9b03012ded7c2cc14a86653b5f9", 267, 265, [265, 259, 2]),
    ],
)
def test_version_1_loads_equal(name, fingerprint, size, first_sentinel, source_ids):
    vocabulary = sv.load(STORED / name)
    assert (vocabulary.fingerprint, vocabulary.vocab_size, vocabulary.embedding_size) == (fingerprint, size, 384)
    assert (vocabulary.pad_id, vocabulary.eos_id, vocabulary.sentinel_id(0)) == (0, 1, first_sentinel)
    assert (vocabulary.extra_ids, vocabulary.num_extra_tokens) == (4, 1)
    assert vocabulary.to_source_ids([0, 1, 2]) == source_ids
    if name == "sentencepiece_v1":
        library = references.SentencePiece(STORED / name / "tokenizer.model")
    else:
        library = references.Tokenizers((STORED / name / "tokenizer.json").read_bytes())
    assert vocabulary.encode_tf([TEXT]).to_list() == [vocabulary.encode(TEXT)] == library.encode([TEXT])
