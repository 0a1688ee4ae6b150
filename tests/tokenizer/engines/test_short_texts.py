"""The short cut for one text gives the library's ids."""

import random

import pytest
import tensorflow as tf

import seqio_vocabs as sv
from tests import parity, samples, texts
from tests.helpers import demo
from tests.references import Tiktoken, reference


@pytest.mark.slow
@pytest.mark.library
@pytest.mark.parametrize("name", ["t5", "gpt2", "roberta", "olmo1", "qwen3", "llama3", "xlmr", "mistral", "t5_model"])
def test_one_text_at_a_time(name):
    vocabulary, library, dice = samples.load(name), reference(name), random.Random(0)
    prose = " ".join(texts.english() + texts.source_code())[:100_000]
    letters = "abe \n\t\xa0'’-.=1é×ßАё海、ǆͺ…かゞ한글بאệ"
    batch = [
        *(prose[at : at + 200] for at in range(0, len(prose), 200)),
        *("".join(dice.choices(letters, k=dice.randrange(40))) for _ in range(400)),
        *(f"a {letter * count} b" for letter in "-=.1*a" for count in range(2, 40, 3)),
        *parity.random_texts(100, [token.content for token in vocabulary.as_tokenizer()._spec.added[-1:]]),
        *parity.shuffled_tokens(library, 200),
        *parity.code_point_texts(step=1)[:24],
        prose[:5000],
    ]
    parses = not isinstance(library, Tiktoken)
    assert parity.one_by_one(vocabulary, batch, parses) == library.encode(batch)
    cut = vocabulary._graph.ops.short_cut(parses)
    plain = tf.constant(["The otters' unbrushed paws\nare wet."])
    assert cut.applies(plain) and cut.encode(plain)[1]


def test_one_text_is_repaired_and_limited_as_in_a_batch():
    vocabulary = demo(max_document_bytes=20)
    assert parity.one_by_one(vocabulary, [b"a\xffb", b""]) == [vocabulary.encode("a\ufffdb"), []]
    with pytest.raises(tf.errors.InvalidArgumentError, match="max_document_bytes"):
        parity.one_by_one(vocabulary, ["kelp " * 5])


@pytest.mark.slow
@pytest.mark.parametrize("name", ["t5", "gpt2"])
def test_with_other_ids_and_with_special_tokens_as_text(name):
    vocabulary = sv.load(samples.path(name), t5_start_tokens=True, extra_ids=100, extra_tokens=["otter"])
    batch = ["Go! Now", "an otter", "a <extra_id_3> b", "</s> <|endoftext|>", " ", ""]
    for parses in True, False:
        assert parity.one_by_one(vocabulary, batch, parses) == [vocabulary.encode(text, parses) for text in batch]
