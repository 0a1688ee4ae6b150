"""stored_cache/v2 has manifests of version 2 and indexes of version 1. Beside them lie the deterministic order, its
state, T5X's record and saved iterators, each of version 1.

All must hold forever: `write` made them with release 0.2.0, and must not run again.
"""

import hashlib
import itertools
import json
import pickle
from pathlib import Path

import pytest
import seqio
import tensorflow as tf

import seqio_vocabs as sv
from seqio_vocabs.trainers import t5x_start
from tests.deterministic.corpus import all_segments
from tests.helpers import build_caches
from tests.migrations import test_stored_cache

LM, BOTH = {"targets": 48}, {"inputs": 48, "targets": 24}
# By name: the Task, its lengths, the converter with its packing, and the dataset's options.
DATASETS = {
    "sequential": ("lm", LM, sv.LMFeatureConverter, "sequential", {}),
    "concat": ("long", LM, sv.LMFeatureConverter, "concat", {"seed": 7}),
    "blocks": ("long", LM, sv.LMFeatureConverter, "best_fit", {"shuffle": "blocks", "batch_size": 4}),
    "spans": ("spans", BOTH, sv.EncDecFeatureConverter, "best_fit", {}),
    "prefix": ("prefix", BOTH, sv.EncDecFeatureConverter, "best_fit", {}),
    "pairs": ("text_to_text", BOTH, sv.DecoderFeatureConverter, "best_fit", {}),
    "mixture": (
        "all",
        {"targets": 96},
        sv.LMFeatureConverter,
        "best_fit",
        {"batch_size": 4},
    ),
}
STREAMS = {"files": ("lm", False, (1, 2)), "cache": ("long", True, (0, 1)), "mixed": ("all", True, (0, 2))}


def lengthened(record):
    """Past the size from which the index has stretches."""
    return {"text": record["text"] * 3}


def register():
    vocabulary = test_stored_cache.register(extra_ids=20)[0].output_features["targets"].vocabulary
    for name, objective in ("spans", "span_corruption"), ("prefix", "prefix_lm"):
        sv.add_task(name, {"train": "text.jsonl"}, vocabulary, objective, cache_name="lm")
    sv.add_task("long", {"train": "*.jsonl"}, vocabulary, "lm", format="text_file", preprocess=lengthened)
    sv.add_mixture("all", {"lm": 3, "chat": 1}, unit="tokens")


def dataset(name, first_step=0, **versions):
    task, lengths, converter, packing, options = DATASETS[name]
    # The release had this as `rate_changes`, which counted from the data's first step.
    stages = [sv.Stage(first_step + 2, rates={"lm": 1, "chat": 2})] if name == "mixture" else []
    return sv.DeterministicDataset(task, lengths, converter(packing=packing), stages=stages, **options, **versions)


def stream(name):
    task, cached, host = STREAMS[name]
    options = {"shuffle": True, "seed": 1, "num_epochs": None, "shard_info": seqio.ShardInfo(*host)}
    return iter(seqio.get_dataset(task, {"targets": 96}, sv.LMFeatureConverter(), use_cached=cached, **options))


def digest(batches):
    data = b"".join(tf.constant(batch[name]).numpy().tobytes() for batch in batches for name in sorted(batch))
    return hashlib.sha256(data).hexdigest()[:16]


def facts_of(rows):
    origins = [list(origin) for origin in rows.origins(10**10)]
    return {"origins": origins, "batches": digest(rows.batch(step, 4) for step in (0, 1, 5, 99, 10**9))}


def write():
    from seqio_vocabs.pipeline import t5x

    register()
    build_caches("v2", "--min_shards=2")
    seqio.set_global_cache_dirs(["v2"])
    samples = {name: facts_of(dataset(name)) for name in DATASETS}
    samples["state"] = dataset("mixture").batches(4, start_step=5).get_state()
    t5x._Iterator(dataset("mixture"), 4, seqio.ShardInfo(0, 1), "v2/runs", None).starts_at(100, writes=True)
    Path("v2/runs/spans.pickle").write_bytes(pickle.dumps(dataset("spans")))
    for name in STREAMS:
        digest(itertools.islice(iterator := stream(name), 9))
        tf.train.Checkpoint(data=iterator).write(f"v2/runs/{name}")
        samples[name] = digest(itertools.islice(iterator, 150))
    Path("v2/runs/samples.json").write_text(json.dumps(samples, indent=1))


@pytest.fixture
def samples(monkeypatch):
    monkeypatch.chdir(test_stored_cache.FOLDER)
    seqio.set_global_cache_dirs(["v2"])
    register()
    return json.loads(Path("v2/runs/samples.json").read_text())


def test_the_caches_open_and_verify(samples, cli):
    rows = sv.DeterministicDataset("lm", {"targets": 4096}, sv.LMFeatureConverter(), shuffle=False, num_epochs=1)
    assert all_segments(rows[n] for n in range(len(rows))) == test_stored_cache.expected("text.jsonl", "{text}")
    assert cli("cache", "--verify", "--output_cache_dir=v2")[1].count("verified") == 4


@pytest.mark.parametrize("name", DATASETS)
def test_the_order(samples, name):
    rows = dataset(name, order_version=1, rows_version=1)
    assert facts_of(rows._resumed(samples["state"], 4)[0] if name == "mixture" else rows) == samples[name]


def test_a_state_and_t5xs_record(samples):
    batches = dataset("mixture").batches(4)
    expected = digest([dataset("mixture")._resumed(samples["state"], 4)[0].batch(5, 4)])
    batches.set_state(samples["state"])
    resumed = t5x_start.begin(dataset("mixture", 100)._run, t5x_start.Restored("v2/runs", 105, is_own=True))
    assert digest([next(batches)]) == digest([resumed.rows.batch(105)]) == expected


@pytest.mark.slow_after_first
@pytest.mark.parametrize("name", STREAMS)
def test_a_saved_iterator(samples, name):
    tf.train.Checkpoint(data=(iterator := stream(name))).read(f"v2/runs/{name}").assert_consumed()
    assert digest(itertools.islice(iterator, 150)) == samples[name]
