"""Cached data equals uncached data, and a cache that doesn't fit is refused."""

import gzip
import json
import shlex
from pathlib import Path

import pytest
import seqio
import tensorflow as tf

import seqio_vocabs as sv
from seqio_vocabs.sources import shares
from tests import references, samples
from tests.cache.helpers import (
    DATA,
    add_task,
    as_lists,
    documents,
    expected_ids,
    read,
    vocabulary,
    write_gin,
    write_jsonl,
)

LISTS = [
    {"question": "Which walks sideways?", "options": ["the crab", "", "kelp"]},
    {"question": "", "options": []},
    {"question": "What grips?", "options": ["a holdfast"]},
]
OBJECTIVES = {
    "lm": ("lm", "train.jsonl"),
    "span_corruption": ("span_corruption", "train.jsonl"),
    "prefix_lm": ("prefix_lm", "train.jsonl"),
    "text_to_text": (sv.TextToText("q: {question}", "{answer}"), DATA / "questions.jsonl"),
    "ragged": (sv.TextToText("{question} {options}", "{question}"), "lists.jsonl"),
    "chat": (sv.Chat(template="chatml"), DATA / "questions.jsonl"),
}


@pytest.mark.slow_after_first
@pytest.mark.parametrize("name", OBJECTIVES)
def test_one_cache_equals_the_uncached_data_at_every_length_and_seed(name, texts, build):
    write_jsonl("lists.jsonl", LISTS)
    objective, source = OBJECTIVES[name]
    vocab = vocabulary(extra_ids=100, extra_tokens=["<|im_start|>", "<|im_end|>"], t5_start_tokens=True)
    task = add_task(source, objective=objective, vocab=vocab)
    build("--min_shards=5")
    seqio.set_global_cache_dirs(["cache"])
    for length, seed in (24, 1), (64, 2):
        lengths = {"inputs": [2, length] if name == "ragged" else length, "targets": length}
        cached, uncached = (task.get_dataset(lengths, use_cached=c, shuffle=False, seed=seed) for c in (True, False))
        assert cached.element_spec == uncached.element_spec
        assert as_lists(cached) == as_lists(uncached) != []


@pytest.mark.slow_after_first
@pytest.mark.parametrize("name", ["gpt2", "t5", "t5_model", "qwen"])
def test_ids_are_the_source_librarys(name, build):
    texts = ["Title\n\nBody\r\n\r\n  end", "海藻 and kelp!", "--- - ---", *documents(20)]
    options = {"eos_token": "<|endoftext|>"} if name == "qwen" else {}
    vocab = samples.load(name, **options)
    task = add_task(write_jsonl("train.jsonl", texts), vocab=vocab)
    build()
    assert read(task) == [[*ids, vocab.eos_id] for ids in references.reference(name).encode(texts)]


def test_an_engine_that_was_named_stays():
    assert samples.load("gpt2", engine="graph")._on_faster_engine().engine == "graph"
    assert (samples.load("gpt2").engine, samples.load("gpt2")._on_faster_engine().engine) == ("graph", "python")


def test_many_batches_of_one_compressed_file_stay_in_order(build, monkeypatch):
    monkeypatch.setattr(shares, "BLOCK_BYTES", 1000)
    texts = documents(300)
    Path("train.jsonl.gz").write_bytes(gzip.compress(Path(write_jsonl("plain", texts)).read_bytes()))
    task = add_task("train.jsonl.gz")
    build()
    assert read(task) == expected_ids(texts)
    build("--overwrite", "--min_shards=3")
    assert len(list(Path("cache/t").glob("train.tfrecord-*"))) == 3
    assert sorted(read(task)) == sorted(expected_ids(texts))


def test_other_sources_are_cached_by_their_own_shards(build):
    texts = [text.replace("\n", " ") for text in documents(9)]
    for index in range(3):
        Path(f"{index}.txt").write_text("\n".join(texts[3 * index : 3 * index + 3]))
    lines = add_task(seqio.TextLineDataSource({"train": str(Path("*.txt").absolute())}), "lines")
    made = add_task(
        seqio.FunctionDataSource(lambda split, shuffle_files: tf.data.Dataset.from_tensor_slices(texts), ["train"])
    )
    build()
    assert read(lines) == read(made) == expected_ids(texts)
    assert len(list(Path("cache/lines").glob("train.tfrecord-*"))) == 3


@pytest.mark.slow_after_first
@pytest.mark.parametrize("shards, hosts", [(4, 2), (1, 3), (5, 3), (100, 4)])
def test_hosts_share_the_examples(shards, hosts, texts, build):
    task = add_task()
    build(f"--min_shards={shards}")
    shares = [read(task, shuffle=True, shard_info=seqio.ShardInfo(host, hosts)) for host in range(hosts)]
    assert all(shares)
    assert sorted(ids for share in shares for ids in share) == sorted(expected_ids(texts))


@pytest.mark.slow
def test_a_shuffled_read_follows_its_seed_and_resumes_from_a_checkpoint(texts, build):
    task = add_task()
    build("--min_shards=4")
    first = read(task, shuffle=True, seed=1)
    assert read(task, shuffle=True, seed=1) == first != read(task, shuffle=True, seed=2)
    dataset = task.get_dataset({"targets": 1 << 20}, use_cached=True, seed=1)
    iterator, resumed = iter(dataset), iter(dataset)
    next(iterator)
    tf.train.Checkpoint(data=resumed).read(tf.train.Checkpoint(data=iterator).write("checkpoint"))
    assert [example["targets"].numpy().tolist() for example in resumed] == first[1:]


def test_a_host_needs_only_the_cache(texts, build):
    add_task()
    build()
    Path("train.jsonl").unlink()
    assert read(add_task(vocab=vocabulary(engine="python"))) == expected_ids(texts)


@pytest.mark.parametrize(
    "change, difference",
    [
        (lambda: {"vocab": vocabulary(extra_ids=3)}, r"the vocabulary was .* and is .*extra_ids=3"),
        (lambda: {"field": "body"}, "field was 'text' and is 'body'"),
        (lambda: {"parse_special_tokens": True, "allow_id_zero": True}, "parse_special_tokens was False and is True"),
        (lambda: {"skip_bad_records": True}, "skip_bad_records was False and is True"),
        (lambda: {"source": "other.jsonl"}, r"the source of 'train' was \['train.jsonl'\] and is \['other.jsonl'\]"),
    ],
)
def test_other_settings_are_refused(change, difference, texts, build):
    add_task()
    build()
    with pytest.raises(sv.CacheError, match=f"{difference}.*seqio-vocabs cache .* --overwrite"):
        read(add_task(**change()))


def test_the_command_in_a_refusal_rebuilds_the_cache(texts, build, cli):
    build("--gin_file", write_gin("my file.gin"))
    seqio.TaskRegistry.reset()
    with open("my file.gin", "a") as file:
        file.write("seqio_vocabs.add_task.skip_bad_records = True\n")
    assert cli("cache", "--gin_file", "my file.gin", "--output_cache_dir=cache", "--workers=1")[0] == 1
    task = seqio.TaskRegistry.get("t")
    with pytest.raises(sv.CacheError) as refusal:
        read(task)
    assert cli(*shlex.split(str(refusal.value).partition("seqio-vocabs ")[2]), "--workers=1")[0] == 0
    assert len(read(task)) == len(texts)


def test_a_cache_that_nobody_built_is_an_error_with_the_command(texts):
    with pytest.raises(sv.CacheError, match=r"seqio-vocabs cache .*--tasks t --output_cache_dir cache"):
        read(add_task())


@pytest.mark.parametrize(
    "name, data, message",
    [
        ("train.tfrecord-00000-of-00001", None, "is missing"),
        ("train.tfrecord-00000-of-00001", b"half", "is short"),
        ("info.train.json", b"{", "no usable split 'train'"),
        ("manifest.json", b"[]", "is damaged"),
        ("manifest.json", json.dumps({"format_version": 99}).encode(), "newer seqio-vocabs"),
        ("COMPLETED", b"", "doesn't belong to the manifest"),
    ],
)
def test_damage_is_refused_before_any_data_is_read(name, data, message, texts, build):
    task = add_task()
    build()
    path = Path("cache/t", name)
    path.unlink() if data is None else path.write_bytes(data)
    with pytest.raises(sv.CacheError, match=message):
        read(task)


def test_a_cache_that_is_replaced_during_a_run_stops_it(texts, build):
    task = add_task()
    build()
    seqio.set_global_cache_dirs(["cache"])
    dataset = task.get_dataset({"targets": 512}, use_cached=True)
    assert len(list(dataset)) == len(texts)
    add_task(vocab=vocabulary(extra_ids=3))
    build("--overwrite")
    with pytest.raises(tf.errors.InvalidArgumentError, match="was replaced while this run read it"):
        list(dataset)
