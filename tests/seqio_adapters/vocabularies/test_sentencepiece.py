"""SentencePieceVocabulary beside SeqIO's class."""

import pickle

import pytest
import sentencepiece
import seqio
import tensorflow as tf
from sentencepiece import sentencepiece_model_pb2

import seqio_vocabs as sv
from tests import samples, texts, tiny


def _proto(vocabulary):
    return sentencepiece_model_pb2.ModelProto.FromString(vocabulary.sp_model)


@pytest.mark.slow_after_first
@pytest.mark.parametrize("name", ["t5_model", "mistral"])
@pytest.mark.parametrize("arguments", [(), (100,), (20, None, False)])
def test_same_as_stock(name, arguments):
    path = str(samples.path(name))
    ours, stock = sv.SentencePieceVocabulary(path, *arguments), seqio.SentencePieceVocabulary(path, *arguments)
    batch = tf.constant([*texts.mixed(), "crab <extra_id_3>, then", "<extra_id_0> a </s> <extra_id_1>"])
    assert ours.encode_tf(batch).to_list() == stock.encode_tf(batch).to_list()
    assert ours.tf_tokenizer.tokenize(batch).to_list() == stock.encode_tf(batch).to_list()
    assert ours == stock and stock == ours and not ours != stock  # noqa: SIM202
    assert ours != seqio.SentencePieceVocabulary(path, 7)
    for member in "sp_model", "vocab_size", "extra_ids", "pad_id", "eos_id", "unk_id", "sentencepiece_model_file":
        assert getattr(ours, member) == getattr(stock, member), member
    assert ours.tokenizer.encode("slow green wave") == stock.encode("slow green wave")


def test_normalizer_overrides_and_the_fast_kernel_are_stocks():
    path, batch = str(samples.path("t5_model")), tf.constant(texts.mixed())
    overrides = sentencepiece_model_pb2.NormalizerSpec(add_dummy_prefix=False, remove_extra_whitespaces=False)
    for options in {"normalizer_spec_overrides": overrides}, {"use_fast_tokenizer": True}:
        ours, stock = sv.SentencePieceVocabulary(path, **options), seqio.SentencePieceVocabulary(path, **options)
        expected = stock.encode_tf(batch).to_list()
        assert pickle.loads(pickle.dumps(ours)).encode_tf(batch).to_list() == expected
        assert list(map(ours.encode, texts.mixed())) == expected


def test_fast_tokenizer_never_gives_bpe_wrong_ids():
    path = str(samples.path("mistral"))
    ids = sv.SentencePieceVocabulary(path, use_fast_tokenizer=True).encode_tf(texts.mixed()).to_list()
    assert ids == sentencepiece.SentencePieceProcessor(model_file=path).encode(texts.mixed())


@pytest.mark.parametrize("model_type", ["unigram", "bpe"])
def test_special_token_glued_to_a_word_is_one_id(tmp_path, model_type):
    path = tiny.sentencepiece_model(tmp_path, model_type=model_type)
    vocabulary = sv.SentencePieceVocabulary(path, 4, extra_tokens=["<im_start>"])
    for token, id in ("<extra_id_0>", 504), ("<im_start>", 500):
        ids = vocabulary.encode(f"a{token}b {token}")
        assert ids.count(id) == 2 and vocabulary.encode_tf(f"a{token}b {token}").numpy().tolist() == ids
        assert id not in vocabulary.encode_tf(f"a{token}b {token}", parse_special_tokens=False)
    assert _proto(vocabulary).pieces[500].piece == "▁<im_start>"


def test_sp_model_shows_t5_start_tokens():
    vocabulary = sv.SentencePieceVocabulary(str(samples.path("mistral")), hack_to_t5_start_tokens=True)
    proto = _proto(vocabulary)
    assert [piece.piece for piece in proto.pieces[:3]] == ["<s>", "</s>", "<unk>"]
    assert (proto.trainer_spec.bos_id, proto.trainer_spec.eos_id, proto.trainer_spec.unk_id) == (0, 1, 2)
    assert (vocabulary.pad_id, vocabulary.bos_id, vocabulary.eos_id, vocabulary.unk_id) == (0, 0, 1, 2)


def test_reads_any_gfile_path_on_first_use(tmp_path):
    vocabulary = sv.SentencePieceVocabulary("ram://models/tiny.model")
    path = tiny.sentencepiece_model(tmp_path)
    tf.io.gfile.makedirs("ram://models")
    tf.io.gfile.copy(path, "ram://models/tiny.model", overwrite=True)
    assert vocabulary == seqio.SentencePieceVocabulary(path)


def test_folder_gives_its_model_file():
    vocabulary = sv.SentencePieceVocabulary(samples.path("t5"), 100)
    assert vocabulary == seqio.SentencePieceVocabulary(str(samples.path("t5_model")), 100)
