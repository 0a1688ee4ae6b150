"""SeqIO reads our caches, and its job caches our Tasks."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import seqio
import tensorflow as tf

import seqio_vocabs as sv
from tests.cache.helpers import (
    BEAM,
    ENVIRONMENT,
    REFERENCE,
    TOKENIZER,
    add_task,
    as_lists,
    error_of,
    expected_ids,
    write_gin,
    write_jsonl,
)


def stock_task(name, **ranks):
    vocabulary = seqio.SentencePieceVocabulary(str(TOKENIZER))
    features = {name: seqio.Feature(vocabulary, rank=rank) for name, rank in ranks.items()}
    source = seqio.FunctionDataSource(lambda split, shuffle_files: tf.data.Dataset.range(0), ["train"])
    return seqio.Task(name, source, features, [seqio.CacheDatasetPlaceholder()])


def test_a_stock_task_reads_our_cache(texts, build):
    add_task()
    records = [{"inputs": ["kelp", "a crab"], "targets": "sea"}, {"inputs": [], "targets": ""}]
    add_task(write_jsonl("lists.jsonl", records), "lists", "text_to_text")
    build("--min_shards=3")
    seqio.set_global_cache_dirs(["cache"])
    flat, ragged = stock_task("t", targets=1), stock_task("lists", inputs=2, targets=1)
    examples = as_lists(flat.get_dataset(None, use_cached=True, shuffle=False))
    assert sorted(example["targets"] for example in examples) == sorted(expected_ids(texts))
    lengths = list(map(len, REFERENCE.encode(texts)))
    assert flat.get_cached_stats() == {
        "examples": 60,
        "targets_tokens": sum(lengths),
        "targets_max_tokens": max(lengths),
    }
    examples = as_lists(ragged.get_dataset(None, use_cached=True, shuffle=False))
    assert [example["inputs"] for example in examples] == [expected_ids(["kelp", "a crab"]), []]


@pytest.mark.slow
@pytest.mark.beam
def test_the_stock_job_caches_our_tasks_and_they_open_with_a_warning(texts, cache, build):
    write_jsonl("lists.jsonl", [{"inputs": ["kelp", "a crab"], "targets": "sea"}, {"inputs": ["x"], "targets": ""}])
    Path("more.py").write_text(
        "import seqio_vocabs as sv\n"
        "from seqio_vocabs.tasks import DEMO_VOCABULARY\n"
        "sv.add_task('lists', {'train': 'lists.jsonl'}, DEMO_VOCABULARY, 'text_to_text', cache_name='l')\n"
    )
    names = ["t", "lists"]
    command = [sys.executable, "-m", "seqio.scripts.cache_tasks_main", "--output_cache_dir=stock", "--min_shards=4"]
    command += ["--module_import=seqio_vocabs.tasks.from_gin", "--module_import=more", "--tasks=t,lists", BEAM]
    result = subprocess.run(command, env={**ENVIRONMENT, "SEQIO_VOCABS_GIN_FILES": write_gin()}, capture_output=True)
    assert result.returncode == 0, result.stderr.decode()[-3000:]

    exec(Path("more.py").read_text(), {})
    build("--gin_file=my.gin", "--tasks=t,lists")
    for name, ours in zip(names, ["t", "l"], strict=True):
        task, lengths = seqio.TaskRegistry.get(name), {"targets": 512}
        seqio.set_global_cache_dirs(["stock"])
        with pytest.warns(UserWarning, match="has no manifest.*seqio-vocabs cache"):
            cached = as_lists(task.get_dataset(lengths, use_cached=True, shuffle=False))
        uncached = as_lists(task.get_dataset(lengths, shuffle=False))
        assert sorted(cached, key=lambda x: x["targets"]) == sorted(uncached, key=lambda x: x["targets"])
        info = [
            json.loads(Path(folder, "info.train.json").read_text()) for folder in (f"stock/{name}", f"cache/{ours}")
        ]
        assert info[0] | {"num_shards": 1} == info[1]
    assert json.loads(Path("stock/t/stats.train.json").read_text()) == json.loads(
        Path("cache/t/stats.train.json").read_text()
    )

    assert "no manifest" in error_of(cache("--tasks=t", "--output_cache_dir=stock", "--verify"))
    status, output, messages = cache("--tasks=t", "--output_cache_dir=stock")
    assert status == 0 and "already cached" in output and "no manifest" in messages
    next(Path("stock/t").glob("train.tfrecord-00002*")).unlink()
    with pytest.warns(UserWarning), pytest.raises(sv.CacheError, match="A shard is missing"):
        seqio.TaskRegistry.get("t").get_dataset(lengths, use_cached=True)
