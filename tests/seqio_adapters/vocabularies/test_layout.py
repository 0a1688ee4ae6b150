import json

import numpy as np
import pytest
import tensorflow as tf

import seqio_vocabs as sv
from seqio_vocabs.testing import check_vocabulary
from tests import samples, texts, tiny
from tests.references import reference


@pytest.fixture(params=["unigram", "bpe", "json graph", "json python", "object"])
def make(request, tmp_path):
    """Loads a tiny tokenizer of each kind."""
    if request.param == "object":
        return lambda **options: sv.PythonVocabulary(tiny.Bytes(), **options)
    if request.param.startswith("json"):
        path = tiny.tokenizer_json(tmp_path, added_tokens=[tiny.added("</s>")])
        (tmp_path / "tokenizer_config.json").write_text(json.dumps({"eos_token": "</s>"}))
        return lambda **options: sv.load(path, engine=request.param.split()[1], **options)
    path = tiny.sentencepiece_model(tmp_path, model_type=request.param, unk_id=0, bos_id=1, eos_id=2, pad_id=-1)
    return lambda **options: sv.load(path, **options)


@pytest.mark.parametrize(
    ("options", "order"),
    [
        ({}, ["<b>", "<a>", "<extra_id_1>", "<extra_id_0>"]),
        ({"sentinels_last": False}, ["<extra_id_1>", "<extra_id_0>", "<b>", "<a>"]),
        ({"reverse_extra_ids": False}, ["<b>", "<a>", "<extra_id_0>", "<extra_id_1>"]),
    ],
)
def test_new_tokens_lie_alike_in_every_tokenizer(make, options, order):
    size = make().vocab_size
    vocabulary = make(extra_ids=2, extra_tokens=["<b>", "<a>"], **options)
    assert (vocabulary.vocab_size, vocabulary.extra_ids, vocabulary.num_extra_tokens) == (size + 4, 2, 2)
    assert [vocabulary.token_to_id(token) for token in order] == list(range(size, size + 4))
    assert vocabulary.encode_tf("x" + "".join(order)).numpy().tolist()[-4:] == list(range(size, size + 4))
    assert vocabulary.sentinel_id(0) == size + order.index("<extra_id_0>")
    assert vocabulary.decode([vocabulary.sentinel_id(1)]) == "<extra_id_1>"
    assert vocabulary.decode([size + order.index("<a>")], skip_special_tokens=True) == ""


@pytest.mark.slow_after_first
def test_t5_start_tokens_only_renumber(make):
    plain, moved = make(), make(t5_start_tokens=True, extra_ids=3)
    assert (moved.pad_id, moved.eos_id) == (0, 1) and moved.unk_id in (None, 2)
    assert moved.sentinel_id(0) == moved.vocab_size - 1
    batch = [*texts.mixed(), "\x00\x01\x02"]
    ids = moved.encode_tf(batch)
    assert 0 not in ids.values.numpy()
    assert moved.to_source_ids(ids).to_list() == list(map(plain.encode, batch))
    assert moved.from_source_ids(plain.encode(batch[-2])) == moved.encode(batch[-2])
    check_vocabulary(moved, max_examples=10)


def test_fingerprint_follows_the_ids_alone(make):
    assert make(embedding_size=9999) == make() and hash(make()) == hash(make(max_document_bytes=5))
    options = [{}, {"extra_ids": 2}, {"extra_ids": 2, "reverse_extra_ids": False}, {"extra_tokens": ["<a>"]}]
    assert len({make(**each).fingerprint for each in options}) == len(options)


@pytest.mark.xdist_group("gpt2")
def test_gpt2_moves_as_few_tokens_as_it_can():
    vocabulary = samples.load("gpt2", t5_start_tokens=True, extra_ids=100)
    assert [vocabulary.token_to_id(token) for token in ("!", '"', "<|endoftext|>", "#")] == [50256, 50257, 1, 2]
    ids = np.array(vocabulary.encode('Go! "Now"'))
    assert vocabulary.to_source_ids(ids).tolist() == reference("gpt2").encode(['Go! "Now"'])[0]


@pytest.mark.xdist_group("t5")
def test_t5_stays_as_it_is():
    vocabulary = samples.load("t5", extra_ids=100, t5_start_tokens=True)
    assert vocabulary == samples.load("t5")
    assert (vocabulary.vocab_size, vocabulary.embedding_size, vocabulary.sentinel_id(0)) == (32100, 32128, 32099)


@pytest.mark.parametrize("engine", ["graph", "python"])
def test_qwen_style(tmp_path, engine):
    markers = ["<|im_start|>", "[breath]", "<strong>"]
    roles = {"eos_token": "<|end|>", "pad_token": "<|end|>"}
    vocabulary = sv.load(
        tiny.tokenizer_json(tmp_path), extra_tokens=markers, embedding_size=640, engine=engine, **roles
    )
    size = vocabulary.vocab_size
    assert vocabulary.eos_id == vocabulary.pad_id == vocabulary.eos_token_id == size - 1
    assert vocabulary.encode_tf("".join(markers)).numpy().tolist() == [size - 4, size - 3, size - 2]
    ids = [ord("a"), 600, -1, ord("b"), size - 1, ord("c")]
    assert vocabulary.decode(ids) == vocabulary.decode_tf(ids).numpy().decode() == "ab"
    assert vocabulary.decode(ids, truncate_at_eos=False) == "abc"
    with pytest.raises(sv.VocabularyError, match=f"{size} or more"):
        sv.load(tmp_path, extra_tokens=markers, embedding_size=100, **roles)


def test_id_past_the_vocabulary_decodes_as_unk(tmp_path):
    vocabulary = sv.load(tiny.sentencepiece_model(tmp_path), extra_ids=20)
    assert (vocabulary.vocab_size, vocabulary.embedding_size) == (520, 640)
    assert (vocabulary.sentinel_id(0), vocabulary.sentinel_id(1)) == (519, 518)
    expected = vocabulary.tokenizer.decode([17, 2, 23])
    assert vocabulary.decode([17, 600, 23]) == vocabulary.decode_tf([17, 600, 23]).numpy().decode() == expected


@pytest.mark.parametrize("engine", ["graph", "python"])
def test_gap_before_an_added_token_counts(tmp_path, engine):
    tokens = [tiny.added("<a>", id=300), tiny.added("<b>", id=305)]
    path = tiny.tokenizer_json(tmp_path, tiny.byte_bpe(count=44), tokens, pre_tokenizer=tiny.BYTE_LEVEL)
    vocabulary = sv.load(path, engine=engine)
    assert vocabulary.vocab_size == 306 and vocabulary.encode_tf("<a><b>").numpy().tolist() == [300, 305]
    assert vocabulary.id_to_token(303) is None and vocabulary.decode_tf([303]) == ""


def test_a_set_of_extra_tokens_is_sorted(tmp_path):
    tokens = [f"<{letter}>" for letter in "abcdefgh"]
    vocabulary = sv.load(tiny.tokenizer_json(tmp_path), extra_tokens=set(tokens))
    assert [vocabulary.id_to_token(id) for id in range(vocabulary.vocab_size)][-8:] == tokens


@pytest.mark.xdist_group("gpt2")
def test_leading_bos_that_is_eos_does_not_end_the_text():
    vocabulary = samples.load("gpt2")
    ids = [50256, *vocabulary.encode("kelp"), 50256, 64]
    assert vocabulary.decode(ids) == vocabulary.decode_tf(tf.constant(ids)).numpy().decode() == "kelp"


@pytest.mark.xdist_group("bert")
def test_words_line_up_with_their_subwords():
    vocabulary = samples.load("bert")
    words = vocabulary.words_tf(["Limpets cling, [SEP] don't"])
    assert words.to_list() == [[b"limpets", b"cling", b",", b"[SEP]", b"don", b"'", b"t"]]
    assert vocabulary.tokens_tf(vocabulary.encode_tf(words))[0][0].numpy().tolist() == [b"limp", b"##ets"]
    with pytest.raises(sv.VocabularyError, match="eos_token"):
        samples.load("bert", t5_start_tokens=True)
