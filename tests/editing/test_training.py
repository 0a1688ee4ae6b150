import pytest
import sentencepiece
import tensorflow_text

import seqio_vocabs as sv
from tests import texts
from tests.editing import tiny


@pytest.mark.parametrize("model_type", ["unigram", "bpe"])
def test_t5_layout_with_nothing_lost(model_type):
    vocabulary = tiny.trained(model_type, extra_ids=10)
    library = sentencepiece.SentencePieceProcessor(model_proto=vocabulary.sp_model)
    assert (library.pad_id(), library.eos_id(), library.unk_id(), library.bos_id()) == (0, 1, 2, -1)
    assert (vocabulary.vocab_size, vocabulary.sentinel_id(0), vocabulary.engine) == (610, 609, "graph")
    given = [text for text in texts.mixed() if "▁" not in text]
    kernel = tensorflow_text.SentencepieceTokenizer(vocabulary.sp_model)
    assert vocabulary.encode_tf(given).to_list() == kernel.tokenize(given).to_list()
    assert [vocabulary.decode(ids) for ids in library.encode(given)] == given


def test_a_long_line_is_learned_from():
    vocabulary = sv.train_sentencepiece(["潮汐珊瑚" * 5000, "holdfast " * 5000], 290, model_type="bpe")
    assert len(vocabulary.encode("holdfast")) == 1
    assert len(vocabulary.encode("潮汐珊瑚" * 10)) < 30


def test_the_sample_is_the_same_in_every_run_and_reaches_the_end():
    def train():
        lines = iter(["kelp crab"] * 500 + ["щука ёрш"] * 500)
        return sv.train_sentencepiece(lines, 285, model_type="bpe", max_lines=50)

    assert train() == train()
    assert train().token_to_id("щ")


@pytest.mark.parametrize(
    ("given", "options", "message"),
    [
        (["kelp"], {}, r"too small for 32,000 pieces. Pass a vocab_size up to \d+"),
        (["the quick brown fox"], {"vocab_size": 262}, r"Pass a vocab_size of \d+ or more"),
        (["kelp"], {"vocab_size": 100}, "nothing to learn"),
        (["kelp"], {"vocab_size": 1 << 33}, "smaller vocab_size"),
        (["", " \n"], {}, "no text"),
        ("data.txt", {}, "not one string"),
        (["kelp"], {"model_type": "word"}, "'unigram' or 'bpe'"),
        (["kelp"], {"character_coverage": 0.5}, "from 0.98 to 1"),
        (["kelp"], {"extra_ids": -1}, "number of sentinels"),
    ],
)
def test_refusals(given, options, message):
    with pytest.raises(sv.Error, match=message):
        sv.train_sentencepiece(given, **options)
