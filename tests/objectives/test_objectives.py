import collections
import functools
import itertools

import numpy as np
import pytest
import seqio
import tensorflow as tf

import seqio_vocabs as sv
from seqio_vocabs.sources import pieces, shares
from tests import samples, texts, tiny
from tests.helpers import EOS, demo, examples, function_source, ids_of, listed, t5_preprocessors, targets
from tests.references import reference

DOCUMENTS = [*texts.english()[:60], "kelp", "it spells </s> and <extra_id_0>"]
STREAM = list(itertools.chain(*ids_of(DOCUMENTS)))


@pytest.fixture
def source(tmp_path, monkeypatch):
    """Small batches, so that their edges are tested."""
    monkeypatch.setattr(shares, "BLOCK_BYTES", 5000)
    monkeypatch.setattr(pieces, "BLOCKS_PER_BATCH", 2)
    return {"train": texts.write_jsonl(tmp_path / "a.jsonl", DOCUMENTS)}


def restored(example, vocabulary):
    """The tokens before span corruption."""
    sentinels = set(map(vocabulary.sentinel_id, range(vocabulary.extra_ids)))
    spans, span = {}, None
    for id in example["targets"][:-1]:
        span = spans.setdefault(id, []) if id in sentinels else span
        span += [] if id in sentinels else [id]
    assert list(spans) == list(map(vocabulary.sentinel_id, range(len(spans))))
    assert example["inputs"][-1] == example["targets"][-1] == EOS
    return [token for id in example["inputs"][:-1] for token in spans.get(id, [id])]


def test_lm_splits_long_documents_and_loses_nothing(source):
    rows = targets(sv.add_task("t", source, demo(), "lm"), {"targets": 100})
    assert rows == [ids[at : at + 100] for ids in ids_of(DOCUMENTS) for at in range(0, len(ids), 100)]


def test_span_corruption_loses_nothing(source):
    vocabulary = demo(extra_tokens=["<last>"], sentinels_last=False)
    found = examples(sv.add_task("t", source, vocabulary, "span_corruption"), {"inputs": 64, "targets": 20}, seed=1)
    assert [id for example in found for id in restored(example, vocabulary)] == STREAM
    assert {len(example["inputs"]) for example in found[:-1]} == {64}


@pytest.mark.slow
@pytest.mark.parametrize(("inputs", "density", "span"), [(512, 0.15, 3.0), (100, 0.5, 8.0)])
def test_span_corruption_has_t5s_statistics(source, inputs, density, span):
    t5, vocabulary = t5_preprocessors(), demo()
    window, target_length = t5.random_spans_helper(inputs, density, span, 1, 1)
    task = sv.add_task("t", source, vocabulary, sv.SpanCorruption("text", density, span))
    ours = examples(task, {"inputs": inputs, "targets": target_length}, seed=1, num_epochs=3)[:-1]
    assert {(len(x["inputs"]), len(x["targets"]), len(restored(x, vocabulary))) for x in ours} == {
        (inputs, target_length, window)
    }

    def shares(masks):
        runs = [(noise, min(len(list(run)), 12)) for mask in masks for noise, run in itertools.groupby(mask)]
        return {run: count / len(runs) for run, count in collections.Counter(runs).items()}

    def mask_of(example):
        marked = {"inputs": example["inputs"], "targets": [id if id >= 900 else -1 for id in example["targets"]]}
        return [id == -1 for id in restored(marked | {"targets": [*marked["targets"][:-1], EOS]}, vocabulary)]

    seeds = tf.data.Dataset.random(0).batch(2).batch(2).take(len(ours))
    theirs = shares(seeds.map(lambda seed: t5.random_spans_noise_mask(window, density, seed, span)).as_numpy_iterator())
    found = shares(map(mask_of, ours))
    assert max(abs(found.get(run, 0) - share) for run, share in theirs.items()) < 0.01


def test_span_corruption_refuses_what_would_lose_tokens(source):
    with pytest.raises(sv.DataError, match="extra_ids=100"):
        sv.add_task("none", source, demo(extra_ids=0), "span_corruption")
    task = sv.add_task("t", source, demo(extra_ids=10), "span_corruption")
    with pytest.raises(sv.DataError, match="makes 114 targets"):
        task.get_dataset({"inputs": 512, "targets": 100})
    with pytest.raises(sv.DataError, match="extra_ids=28"):
        task.get_dataset({"inputs": 512, "targets": 114})


def test_prefix_lm_loses_nothing(source):
    found = examples(sv.add_task("t", source, demo(), "prefix_lm"), {"inputs": 40, "targets": 30}, seed=2)
    assert [id for example in found for id in example["inputs"] + example["targets"]] == STREAM
    assert {len(x["targets"]) for x in found} == set(range(1, 31)) and max(len(x["inputs"]) for x in found) <= 40


@pytest.mark.slow
def test_ul2_mixes_its_three_modes(source):
    mixture = sv.add_ul2_mixture("ul2", source, demo())
    assert sv.add_ul2_mixture("ul2", source, demo()) is mixture and isinstance(mixture, seqio.Mixture)
    found = listed(mixture.get_dataset({"inputs": 128, "targets": 128}, seed=1).take(700))
    modes = collections.Counter(demo().decode(example["inputs"])[:5] for example in found)
    assert np.allclose([modes["[NLU]"], modes["[NLG]"], modes["[S2S]"]], [200, 400, 100], atol=40)
    assert max(len(row) for example in found for row in example.values()) == 128


@pytest.mark.slow
def test_ul2s_tasks_do_not_read_in_step(source):
    mixture = sv.add_ul2_mixture("ul2", source, demo(), num_input_examples={"train": 63})
    lengths = {"inputs": np.int64(512), "targets": np.int64(512)}
    firsts = [listed(task.get_dataset(lengths, seed=1).take(1))[0] for task in mixture.tasks if "noise15" in task.name]
    windows = [restored(first | {"inputs": first["inputs"][6:]}, demo())[:9] for first in firsts]
    assert len(set(map(tuple, windows))) == 3
    assert seqio.mixing_rate_num_examples(mixture.tasks[0]) == 63


@pytest.mark.slow
def test_text_to_text_templates_truncation_and_evaluation(tmp_path):
    records = [{"q": "tide {q}", "n": 12, "a": "high"}, {"q": "long " * 30, "n": 1.5, "a": " low "}]
    source = {"train": texts.write_jsonl(tmp_path / "a.jsonl", records)}
    task = sv.add_task("t", source, demo(), sv.TextToText("{{{n}}}: {q}", "{a}"))
    short, long = ids_of(["{12}: tide {q}", "{1.5}: " + "long " * 30])
    found = examples(task, {"inputs": 20, "targets": 8})
    assert [example["inputs"] for example in found] == [short, [*long[:19], EOS]]
    assert task.counts() == {"skipped_records": 0, "truncated_examples": 1, "truncated_tokens": len(long) - 20}

    evaluator = seqio.Evaluator("t", sv.EncDecFeatureConverter(pack=False), "train")
    predictions = [(index, [*ids, *[0] * 9][:9]) for index, ids in enumerate(ids_of(["high", "ebb"]))]
    metrics, _ = evaluator.evaluate(compute_metrics=True, predict_fn=lambda *_, **__: predictions)
    assert metrics.result()["t"] == {"exact_match": 50}


def test_list_of_strings_becomes_a_rank_2_feature(tmp_path):
    records = [{"inputs": ["crab", "", "sea weed"], "targets": "a"}, {"inputs": [], "targets": "b"}]
    task = sv.add_task("t", {"train": texts.write_jsonl(tmp_path / "a.jsonl", records)}, demo(), "text_to_text")
    assert task.output_features["inputs"].rank == 2
    assert [x["inputs"] for x in examples(task)] == [ids_of(records[0]["inputs"]), []]
    cut = examples(task, {"inputs": [2, 1], "targets": 4})
    assert cut[0]["inputs"] == [[EOS], [EOS]] and task.counts()["truncated_examples"] == 1


@pytest.mark.slow
def test_special_tokens_in_a_document_are_text_unless_asked(tmp_path):
    vocabulary = sv.load(tiny.tokenizer_json(tmp_path), eos_token="<end>", t5_start_tokens=True)
    source = function_source([{"text": "a<end>b"}])
    (as_text,) = targets(sv.add_task("text", source, vocabulary, "lm"))
    (parsed,) = targets(sv.add_task("parsed", source, vocabulary, "lm", parse_special_tokens=True))
    assert (as_text.count(1), vocabulary.decode(as_text), parsed.count(1)) == (1, "a<end>b", 2)
    spelled_pad = function_source([{"text": "<|pad|>"}])
    with pytest.raises(tf.errors.OpError, match="id 0"):
        targets(sv.add_task("pad", spelled_pad, vocabulary, "lm", parse_special_tokens=True))


@pytest.mark.slow
@pytest.mark.xdist_group("gpt2")
def test_id_zero_is_refused_or_kept_whole():
    source, (ids,) = function_source([{"text": "go! go!"}] * 2), reference("gpt2").encode(["go! go!"])
    sv.add_task("t", source, samples.load("gpt2"), "lm")
    with pytest.raises(sv.DataError, match=r"'!' has id 0.*t5_start_tokens=True"):
        seqio.get_dataset("t", {"targets": 11}, seqio.LMFeatureConverter())
    (row,) = listed(seqio.get_dataset("t", {"targets": 11}, sv.LMFeatureConverter()))
    assert row["decoder_target_tokens"] == [*ids, 50256, *ids, 50256, 50256] and 0 in ids
    assert row["decoder_input_tokens"] == [50256, *ids, 50256, *ids, 50256]
    assert row["decoder_loss_weights"] == [1] * 10 + [0]


def test_registering_twice(source):
    task = sv.add_task("t", source, demo(), "lm")
    assert sv.add_task("t", dict(source), demo(), sv.LM()) is task
    with pytest.raises(sv.DataError, match="already registered, with another vocabulary"):
        sv.add_task("t", source, demo(extra_ids=3), "lm")
    with pytest.raises(sv.DataError, match="another objective"):
        sv.add_task("t", source, demo(), "prefix_lm")


@pytest.mark.slow_after_first
@pytest.mark.parametrize(
    ("preprocessors", "objective", "lengths"),
    [
        ([sv.preprocessors.tokenize, sv.preprocessors.split_tokens], "lm", {"targets": 50}),
        (
            [sv.preprocessors.tokenize, sv.preprocessors.span_corruption],
            "span_corruption",
            {"inputs": 50, "targets": 20},
        ),
        ([sv.preprocessors.tokenize, sv.preprocessors.prefix_lm], "prefix_lm", {"inputs": 50, "targets": 20}),
    ],
)
def test_preprocessors_in_a_hand_written_task(preprocessors, objective, lengths):
    features = {name: seqio.Feature(demo(), add_eos=name == "targets") for name in lengths}
    task = seqio.Task("t", function_source([{"targets": text} for text in DOCUMENTS]), features, preprocessors)
    found = examples(task, lengths, seed=1)
    tokens = functools.partial(restored, vocabulary=demo()) if objective == "span_corruption" else None
    assert [id for x in found for id in (tokens(x) if tokens else x.get("inputs", []) + x["targets"])] == STREAM


@pytest.mark.slow
def test_stock_tokenize_works_with_every_vocabulary(tmp_path):
    path = tiny.tokenizer_json(tmp_path)
    words = sv.UnigramVocabulary(["kelp"], split_on_space=True)
    for vocabulary in demo(), sv.load(path), sv.load(path, engine="python"), sv.PythonVocabulary(tiny.Bytes()), words:
        source = function_source([{"targets": text} for text in texts.AWKWARD])
        features = {"targets": seqio.Feature(vocabulary, add_eos=False)}
        task = seqio.Task("t", source, features, [seqio.preprocessors.tokenize])
        assert targets(task) == list(map(vocabulary.encode, texts.AWKWARD))


def test_stock_steps_run_on_our_preprocessors(source):
    """SeqIO's tools, such as its caching job, call these and not `get_dataset`."""
    task = sv.add_task("t", source, demo(), "lm")
    dataset = task.preprocess_precache(task.source.get_dataset("train", shuffle=False))
    assert [x["targets"] for x in listed(task.preprocess_postcache(dataset, {"targets": 9999}))] == ids_of(DOCUMENTS)
