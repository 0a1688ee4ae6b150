"""An adopted Task gives the examples that it gave before."""

import functools

import pytest
import seqio
import tensorflow as tf

import seqio_vocabs as sv
from seqio_vocabs.seqio_adapters.stream.batches import has_batches
from tests import samples
from tests.helpers import DEMO_MODEL, build_caches, demo, examples, t5_preprocessors
from tests.seqio_adapters.handwritten.tasks import APPEND, CACHE, LINES, TOKENIZE, TRIM_AND_APPEND, as_pair, register

LENGTHS = {"inputs": 20, "targets": 12}
AWKWARD = [*LINES, "The <extra_id_0> sleeps </s> <|endoftext|>", " ", "naïve 海藻 🦀", "last"]


@seqio.map_over_dataset
def with_matrix(example):
    return example | {"matrix": tf.ones([tf.size(example["words"]), tf.size(example["words"])], tf.int32)}


STEPS = {
    "trim": lambda: [TOKENIZE, TRIM_AND_APPEND],
    "append": lambda: [functools.partial(TOKENIZE, copy_pretokenized=False), APPEND],
    "both at once": lambda: [seqio.preprocessors.tokenize_and_append_eos],
    "a matrix": lambda: [with_matrix, TOKENIZE, TRIM_AND_APPEND],
    "spans": lambda: [TOKENIZE, t5_preprocessors().span_corruption, TRIM_AND_APPEND],
}
VOCABULARIES = {
    "model": demo,
    "stock": lambda: seqio.SentencePieceVocabulary(DEMO_MODEL, 100),
    "bytes": seqio.ByteVocabulary,
    "gpt2": lambda: sv.load(samples.path("gpt2"), t5_start_tokens=True, extra_ids=100),
}


@pytest.mark.slow_after_first
@pytest.mark.parametrize(
    ("steps", "vocabulary"), [*((x, "model") for x in STEPS), *(("trim", x) for x in list(VOCABULARIES)[1:])]
)
def test_the_same_examples(tmp_path, steps, vocabulary):
    task = register(tmp_path, [as_pair, *STEPS[steps]()], VOCABULARIES[vocabulary](), lines=AWKWARD)
    before, spec = examples(task, LENGTHS, shuffle=True, seed=3), task.get_dataset(LENGTHS).element_spec
    assert sv.adopt("mine") is task
    assert examples(task, LENGTHS, shuffle=True, seed=3) == before and task.get_dataset(LENGTHS).element_spec == spec


@pytest.mark.slow
def test_a_mixtures_tasks_work_in_batches_and_keep_their_caches(tmp_path):
    task = register(tmp_path, [as_pair, TOKENIZE, CACHE, TRIM_AND_APPEND])
    build_caches(tmp_path / "cache")
    records, cached = task.source.get_dataset("train"), examples(task, LENGTHS, use_cached=True)
    assert not has_batches(task.preprocess_precache(records))
    assert sv.adopt(seqio.Mixture("mixed", [task], default_rate=1)) is seqio.get_mixture_or_task("mixed")
    assert has_batches(task.preprocess_precache(records)) and examples(task, LENGTHS, use_cached=True) == cached


def in_memory(texts, vocabulary, steps):
    records = tf.data.Dataset.from_tensor_slices({"targets": texts})
    source = seqio.FunctionDataSource(lambda split, shuffle_files: records, ["train"])
    return seqio.Task("in_memory", source, {"targets": seqio.Feature(vocabulary)}, steps)


def test_seqios_class_keeps_its_own_ids():
    task = in_memory([b"x=<extra_id_0>", b"caf\xe9 au lait"], VOCABULARIES["stock"](), [TOKENIZE])
    expected = [task.output_features["targets"].vocabulary.encode_tf(b"x=<extra_id_0>").numpy().tolist()]
    before = [x["targets"].tolist() for x in task.get_dataset(None, shuffle=False).as_numpy_iterator()]
    after = [x["targets"].tolist() for x in sv.adopt(task).get_dataset(None, shuffle=False).as_numpy_iterator()]
    assert after == before and after[:1] == expected


def test_a_later_step_knows_the_number_of_examples():
    steps = [TOKENIZE, TRIM_AND_APPEND, lambda dataset: dataset.take(len(dataset) // 2)]
    assert len(examples(sv.adopt(in_memory(LINES, demo(), steps)), {"targets": 8})) == len(LINES) // 2


def test_errors_may_be_ignored_after_a_batch_of_the_users_own():
    steps = [lambda dataset: dataset.batch(7).unbatch().ignore_errors(), TOKENIZE]
    assert len(examples(sv.adopt(in_memory(LINES, demo(), steps)))) == len(LINES)


@seqio.map_over_dataset
def failing_on_bad(example):
    with tf.control_dependencies([tf.debugging.assert_none_equal(example["targets"], "bad")]):
        return {"targets": tf.identity(example["targets"])}


def ignoring(dataset):
    return dataset.ignore_errors()


IN_BATCHES = {
    "adopted": lambda steps: sv.adopt(in_memory(["bad", *LINES, "bad"], demo(), steps(TOKENIZE))),
    "our step": lambda steps: in_memory(["bad", *LINES, "bad"], demo(), steps(sv.preprocessors.tokenize)),
}


@pytest.mark.parametrize("make", IN_BATCHES.values(), ids=IN_BATCHES)
def test_an_error_that_is_ignored_before_the_batches_costs_one_example(make):
    assert len(examples(make(lambda tokenize: [failing_on_bad, ignoring, tokenize]))) == len(LINES)


@pytest.mark.parametrize("make", IN_BATCHES.values(), ids=IN_BATCHES)
def test_errors_cant_be_ignored_after_the_batches(make):
    with pytest.raises(sv.DataError, match="whole batch"):
        make(lambda tokenize: [failing_on_bad, tokenize, ignoring]).get_dataset(None)
    seqio.TaskRegistry.remove("in_memory")
    dataset = make(lambda tokenize: [failing_on_bad, tokenize]).get_dataset(None)
    with pytest.raises(sv.DataError, match="whole batch"):
        dataset.repeat().apply(tf.data.experimental.ignore_errors())


def test_errors_may_be_ignored_before_our_converter_but_not_after_it():
    dataset = in_memory([*LINES, "bad"], demo(), [failing_on_bad, TOKENIZE]).get_dataset({"targets": 8})
    converter = sv.LMFeatureConverter(pack=False)
    assert sum(1 for _ in converter(dataset.ignore_errors(), {"targets": 8})) == len(LINES)
    with pytest.raises(sv.DataError, match="whole batch"):
        converter(dataset, {"targets": 8}).ignore_errors()
