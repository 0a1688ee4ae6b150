"""Every sample tokenizer against its source library."""

import functools

import hypothesis
import pytest
import tensorflow as tf
from hypothesis import strategies

from seqio_vocabs.testing import awkward_texts, check_vocabulary
from tests import parity, samples, texts
from tests.references import reference

# Each kind of file and of model. The other samples are of these kinds, and mostly larger.
KINDS = ("gpt2", "t5", "bert", "t5_model", "mistral", "qwen")
each = functools.partial(samples.each, library=("gpt2", "t5", "bert", "olmo1"))
LARGE = ("gemma", "gemma3", "gemma4", "llama2", "qwen3", "deepseek", "cl100k", "o200k")


@pytest.mark.slow_after_first
@each(*(name for name in samples.NAMES if name not in LARGE))
def test_graph_gives_the_librarys_ids_and_texts(name):
    batch = [
        *texts.mixed(),
        *parity.shuffled_tokens(reference(name), 100),
        *parity.code_point_texts(step=101),
        *parity.random_texts(500),
    ]
    assert parity.mismatches(samples.load(name, engine="graph"), reference(name), batch) == []


@pytest.mark.slow
@each(*LARGE)
def test_both_engines_give_the_librarys_ids_for_the_large_samples(name):
    test_graph_gives_the_librarys_ids_and_texts(name)
    test_python_engine_gives_the_librarys_ids(name)


@pytest.mark.slow_after_first
@each(*KINDS, "smollm2", "olmo1", "olmo2", "xlmr", "tekken", "llama3")
def test_python_engine_gives_the_librarys_ids(name):
    vocabulary, batch = samples.load(name, engine="python"), texts.mixed()
    assert vocabulary.encode_tf(tf.constant(batch)).to_list() == reference(name).encode(batch)
    assert list(map(vocabulary.encode, batch)) == reference(name).encode(batch)


@pytest.mark.slow_after_first
@each(*KINDS, "roberta", "olmo1", "tekken")
def test_text_full_of_special_tokens(name):
    vocabulary = samples.load(name, engine="graph")
    added = vocabulary.as_tokenizer()._spec.added
    tokens = [token.content for token in added[:4] + added[-4:]]
    # tiktoken's reference knows no special tokens, so there they are text.
    parses = name not in (*samples.ENCODINGS, "tekken")

    @hypothesis.settings(max_examples=15)
    @hypothesis.given(strategies.lists(awkward_texts(tokens), min_size=1, max_size=30))
    def check(batch):
        assert vocabulary.encode_tf(tf.constant(batch), parses).to_list() == reference(name).encode(batch)
        other_way = [vocabulary.encode(text, not parses) for text in batch]
        assert vocabulary.encode_tf(tf.constant(batch), not parses).to_list() == other_way

    check()


# A Unigram .model has no fast path in the graph: TensorFlow Text's kernel is its only one.
@pytest.mark.slow_after_first
@each(*(name for name in KINDS if name != "t5_model"), "llama3", "olmo1")
def test_fast_path_equals_its_plain_twin(name):
    vocabulary, batch = samples.load(name, engine="graph"), tf.constant([*texts.mixed(), *texts.english()[1:9]])
    expected = vocabulary._graph.ops.encode_plainly(batch).ragged().to_list()
    # The second time, the words are remembered.
    assert vocabulary.encode_tf(batch).to_list() == vocabulary.encode_tf(batch).to_list() == expected


@each("t5_model")
def test_unigram_kernel_equals_the_library_with_sentinels(name):
    vocabulary, library = samples.load(name, engine="graph", extra_ids=2), reference(name)
    ids = vocabulary.encode_tf(tf.constant(["Kelp <extra_id_1> ------- sways"])).to_list()
    assert ids == [[*library.encode(["Kelp"])[0], 32000, *library.encode(["------- sways"])[0]]]


@pytest.mark.slow
@each(*KINDS)
@pytest.mark.parametrize("engine", ["graph", "python"])
def test_conformance(name, engine):
    check_vocabulary(samples.load(name, engine=engine), max_examples=5)
