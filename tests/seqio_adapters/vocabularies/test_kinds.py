"""The vocabularies without files, live tokenizers, and the conformance suite itself."""

import concurrent.futures
import pickle

import gin
import pytest
import seqio
import tensorflow as tf
import tokenizers
from hypothesis import strategies

import seqio_vocabs as sv
from seqio_vocabs.testing import check_vocabulary
from tests import samples, texts, tiny
from tests.references import Tokenizers, reference


def test_python_vocabulary():
    vocabulary = sv.PythonVocabulary(tiny.Bytes())
    assert vocabulary.encode_tf(["海", ""]).to_list() == [tiny.Bytes().encode("海"), []]
    assert (vocabulary.vocab_size, vocabulary.eos_id, vocabulary.engine) == (258, 1, "python")
    check_vocabulary(vocabulary)
    with pytest.raises(sv.VocabularyError, match="vocab_size"):
        sv.PythonVocabulary(tiny.Bytes(), vocab_size=100).encode("z")


@pytest.mark.parametrize("split_on_space", [False, True])
def test_unigram_vocabulary(split_on_space):
    words = ["the", "a", "海"]
    ours, stock = sv.UnigramVocabulary(words, split_on_space), seqio.UnigramVocabulary(words, split_on_space)
    assert ours == stock and ours != sv.UnigramVocabulary(words[:2], split_on_space)
    for text in "the", "a 海 crab":
        assert ours.encode_tf(text).numpy().tolist() == stock.encode(text)
    check_vocabulary(ours)


@pytest.mark.parametrize("eos_id", [None, 1])
def test_pass_through_vocabulary(eos_id):
    vocabulary = sv.PassThroughVocabulary(50, eos_id)
    assert vocabulary == seqio.PassThroughVocabulary(50, eos_id) and vocabulary != sv.PassThroughVocabulary(51, eos_id)
    check_vocabulary(vocabulary, strategies.lists(strategies.integers(0, 49), min_size=1))


class _Lossy(sv.PythonVocabulary):
    def encode_tf(self, s):
        return super().encode_tf(tf.strings.strip(s))


def test_conformance_suite_finds_a_fault():
    with pytest.raises(AssertionError, match="encode_tf gave"):
        check_vocabulary(_Lossy(tiny.Bytes()))


@pytest.mark.slow_after_first
@pytest.mark.library
@samples.each("gpt2", "t5")
def test_live_tokenizers_object(name):
    vocabulary = sv.HuggingFaceVocabulary(tokenizers.Tokenizer.from_file(str(samples.path(name) / "tokenizer.json")))
    copied = pickle.loads(pickle.dumps(vocabulary))
    assert copied.encode_tf(texts.mixed()).to_list() == reference(name).encode(texts.mixed())


@pytest.mark.transformers
def test_live_transformers_object():
    tokenizer = pytest.importorskip("transformers").AutoTokenizer.from_pretrained(samples.path("smollm2"))
    tokenizer.add_special_tokens({"additional_special_tokens": ["[breath]"]})
    batch = [*texts.mixed(), "in[breath] out<|im_end|>"]
    for vocabulary in sv.HuggingFaceVocabulary(tokenizer), sv.PythonVocabulary(tokenizer):
        assert vocabulary.encode_tf(batch).to_list() == tokenizer(batch, add_special_tokens=False)["input_ids"]
        assert vocabulary.eos_id == tokenizer.eos_token_id


@pytest.mark.parametrize("header", ["", "from __gin__ import dynamic_registration\nimport seqio_vocabs\n"])
@pytest.mark.parametrize("name", ["load", "SentencePieceVocabulary"])
def test_gin(tmp_path, header, name):
    path = tiny.sentencepiece_model(tmp_path)
    source = "source" if name == "load" else "sentencepiece_model_file"
    gin.parse_config(
        f"{header}V = @seqio_vocabs.{name}()\nseqio_vocabs.{name}:\n  {source} = {path!r}\n  extra_tokens = ['<a>']\n"
    )
    vocabulary = gin.get_bindings("V/gin.macro")["value"]
    gin.clear_config()
    assert vocabulary == pickle.loads(pickle.dumps(vocabulary)) == sv.load(path, extra_tokens=("<a>",))


def test_pickle_is_small_and_notices_a_changed_file(tmp_path):
    path = tiny.tokenizer_json(tmp_path)
    pickled = pickle.dumps(sv.load(path))
    assert len(pickled) < 1500
    tiny.tokenizer_json(tmp_path, added_tokens=[tiny.added("<a>")])
    sv.formats.files._opened.clear()
    with pytest.raises(sv.VocabularyError, match="has changed"):
        pickle.loads(pickled)


@pytest.mark.slow
@pytest.mark.parametrize("engine", ["graph", "python"])
def test_sixteen_threads_on_a_cold_vocabulary(tmp_path, engine):
    path = tiny.tokenizer_json(tmp_path, added_tokens=[tiny.added(f"<cold {engine}>")])
    vocabulary, batch = sv.load(path, engine=engine), texts.mixed()[:16]

    def work(text):
        mapped = tf.data.Dataset.from_tensors(text).map(vocabulary.encode_tf).get_single_element()
        return mapped.numpy().tolist(), vocabulary.encode(text), vocabulary.decode_tf(mapped).numpy().decode()

    with concurrent.futures.ThreadPoolExecutor(16) as pool:
        results = list(pool.map(work, batch))
    expected = Tokenizers(path.read_bytes()).encode(batch)
    assert results == list(zip(expected, expected, batch, strict=True))
