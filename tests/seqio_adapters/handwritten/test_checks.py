"""A hand-written Task gets the checks with no further call."""

import functools

import pytest
import seqio
import tensorflow as tf

import seqio_vocabs as sv
from seqio_vocabs.seqio_adapters.stream.batches import resumable
from tests import samples, tiny
from tests.helpers import DEMO_MODEL, EOS, build_caches, demo, examples, ids_of, listed, t5_preprocessors
from tests.seqio_adapters.handwritten.tasks import (
    APPEND,
    CACHE,
    LINES,
    TOKENIZE,
    TRIM_AND_APPEND,
    as_pair,
    as_targets,
    register,
)

SPANS = {"inputs": 64, "targets": 32}


def corrupting(folder, vocabulary):
    return register(folder, [as_targets, TOKENIZE, t5_preprocessors().span_corruption, TRIM_AND_APPEND], vocabulary)


@pytest.mark.slow_after_first
@pytest.mark.parametrize(
    ("load", "lengths", "message"),
    [
        (lambda: demo(extra_ids=0), SPANS, "has none.*extra_ids=100"),
        (lambda: sv.load(samples.path("gpt2"), t5_start_tokens=True), SPANS, "has none.*extra_ids=100"),
        (
            lambda: sv.load(samples.path("t5"), extra_ids=100, extra_tokens=["<im_start>"]),
            SPANS,
            "id 32100 is '<im_start>', and sentinel 0 has id 32099",
        ),
        (lambda: demo(reverse_extra_ids=False), SPANS, "is '<extra_id_99>'"),
        (demo, {"inputs": 2048, "targets": 512}, "needs 114, and the vocabulary has 100.*extra_ids=114"),
    ],
    ids=["none", "gpt2", "not last", "reversed", "too few"],
)
def test_a_step_that_takes_other_tokens_for_sentinels_is_refused(tmp_path, load, lengths, message):
    with pytest.raises(sv.DataError, match=message):
        corrupting(tmp_path, load()).get_dataset(lengths)


def test_seqios_own_sentinels_are_checked_too(tmp_path):
    register(tmp_path, [as_pair, TOKENIZE, TRIM_AND_APPEND], demo(extra_ids=0))
    seqio.experimental.add_task_with_sentinels("mine")
    with pytest.raises(sv.DataError, match="extra_ids=100"):
        seqio.get_mixture_or_task("mine_1_sentinel").get_dataset(SPANS)


@pytest.mark.slow
def test_with_sentinels_t5s_step_gives_what_it_gives_with_seqios_class(tmp_path):
    ours = examples(corrupting(tmp_path, demo()), SPANS, seed=1)
    assert ours == examples(corrupting(tmp_path, seqio.SentencePieceVocabulary(DEMO_MODEL, 100)), SPANS, seed=1)


def test_a_step_may_use_the_size_for_something_else(tmp_path):
    @seqio.map_over_dataset
    def clip(example, output_features):
        return {"targets": tf.minimum(example["targets"], output_features["targets"].vocabulary.vocab_size - 1)}

    task = register(tmp_path, [as_targets, TOKENIZE, clip], demo(extra_ids=0), features=["targets"])
    assert len(examples(task)) == len(LINES)


@pytest.mark.slow
@pytest.mark.filterwarnings("error::UserWarning")
def test_a_task_with_another_vocabulary_is_untouched(tmp_path):
    stock = seqio.SentencePieceVocabulary(DEMO_MODEL)
    last_token = stock.vocab_size - 1
    assert last_token in examples(corrupting(tmp_path, stock), SPANS)[0]["inputs"]

    steps = [as_pair, seqio.preprocessors.tokenize_and_append_eos, CACHE, APPEND]
    expected = examples(register(tmp_path, steps, stock))
    assert expected[0]["targets"][-2:] == [EOS, EOS]
    build_caches(tmp_path / "cache")
    other = register(tmp_path, steps, seqio.SentencePieceVocabulary(tiny.sentencepiece_model(tmp_path)))
    assert sorted(x["targets"][:-1] for x in examples(other, use_cached=True)) == sorted(
        x["targets"][:-1] for x in expected
    )


@pytest.mark.slow
def test_a_cache_of_another_vocabulary_is_refused_and_one_of_seqios_class_fits(tmp_path):
    steps = [as_pair, TOKENIZE, CACHE, TRIM_AND_APPEND]
    register(tmp_path, steps, seqio.SentencePieceVocabulary(DEMO_MODEL, 100))
    build_caches(tmp_path / "cache")
    assert sorted(x["targets"] for x in examples(register(tmp_path, steps), use_cached=True)) == sorted(ids_of(LINES))
    other = register(tmp_path, steps, sv.load(tiny.sentencepiece_model(tmp_path)))
    with pytest.raises(sv.CacheError, match=r"the vocabulary was .*--module_import YOUR_MODULE.*--overwrite"):
        other.get_dataset(None, use_cached=True)
    (tmp_path / "cache" / "mine" / "manifest.json").unlink()
    with pytest.warns(UserWarning, match="no manifest"):
        assert len(examples(register(tmp_path, steps), use_cached=True)) == len(LINES)


@pytest.mark.slow_after_first
@pytest.mark.parametrize("last", [TRIM_AND_APPEND, APPEND])
@pytest.mark.parametrize("tokenize", [sv.preprocessors.tokenize, functools.partial(sv.preprocessors.tokenize)])
def test_a_text_gets_one_eos(tmp_path, tokenize, last):
    task = register(tmp_path, [as_targets, tokenize, last], features=["targets"])
    expected = [[*ids[:-1][:15], EOS] if last is TRIM_AND_APPEND else ids[:16] for ids in ids_of(LINES)]
    assert sorted(x["targets"] for x in examples(task, {"targets": 16})) == sorted(expected)


@pytest.mark.slow
def test_corrupted_spans_and_lists_of_texts_get_one_eos(tmp_path):
    steps = [as_targets, sv.preprocessors.tokenize, sv.preprocessors.span_corruption]
    assert examples(register(tmp_path, [*steps, TRIM_AND_APPEND]), SPANS, seed=1) == examples(
        register(tmp_path, steps), SPANS, seed=1
    )
    texts = tf.data.Dataset.from_tensors({"targets": ["kelp", "", "the tide"]})
    source = seqio.FunctionDataSource(lambda split, shuffle_files: texts, ["train"])
    task = seqio.Task("lists", source, {"targets": seqio.Feature(demo(), rank=2)}, [sv.preprocessors.tokenize, APPEND])
    assert examples(task)[0]["targets"] == ids_of(["kelp", "", "the tide"])


@pytest.mark.parametrize("parse", [None, False, True])
def test_a_spelled_sentinel_is_parsed_or_said(tmp_path, capfd, parse):
    steps = [as_targets, functools.partial(sv.preprocessors.tokenize, parse_special_tokens=parse)]
    task = register(tmp_path, steps, features=["targets"], lines=["The <extra_id_0> sleeps"] * 2)
    found = examples(task) + examples(task)
    assert (demo().sentinel_id(0) in found[0]["targets"]) == bool(parse)
    assert capfd.readouterr().err.count("parse_special_tokens=True") == (parse is None)


@pytest.mark.slow_after_first
@pytest.mark.parametrize("tokenize", [TOKENIZE, sv.preprocessors.tokenize])
def test_an_iterator_that_was_saved_without_the_hook_resumes(tmp_path, monkeypatch, tokenize):
    def iterator():
        # As with SeqIO's own class, tf.data takes SentencePiece's kernel for state unless it is told not to.
        task = register(tmp_path, [as_pair, tokenize, TRIM_AND_APPEND])
        return iter(resumable(task.get_dataset(SPANS, shuffle=False)))

    with monkeypatch.context() as unhooked:
        unhooked.setattr(seqio.Task, "_preprocess_dataset", seqio.Task._preprocess_dataset.__wrapped__)
        next(first := iterator())
        path = tf.train.Checkpoint(iterator=first).write(str(tmp_path / "saved"))
    tf.train.Checkpoint(iterator=(second := iterator())).read(path)
    assert [x["targets_pretokenized"] for x in listed(second)] == [x["targets_pretokenized"] for x in listed(first)]


@pytest.mark.slow
@pytest.mark.xdist_group("roberta")
def test_a_special_token_at_id_zero_is_refused_where_a_text_can_get_it(tmp_path):
    def rows(tokenize):
        register(tmp_path, [as_targets, tokenize], samples.load("roberta"), features=["targets"])
        return seqio.get_dataset("mine", {"targets": 32}, seqio.LMFeatureConverter())

    for parsing in TOKENIZE, functools.partial(sv.preprocessors.tokenize, parse_special_tokens=True):
        with pytest.raises(sv.DataError, match="'<s>' has id 0"):
            rows(parsing)
    assert next(iter(rows(sv.preprocessors.tokenize)))["decoder_loss_weights"][0] == 1
