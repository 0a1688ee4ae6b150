"""The index, and the caches of sources that are code."""

import functools
import shutil
from pathlib import Path

import pytest
import seqio
import tensorflow as tf

import seqio_vocabs as sv
from tests.cache.helpers import add_task, contents, error_of, expected_ids, read, write_jsonl
from tests.deterministic.corpus import all_segments
from tests.migrations import test_stored_cache


def rows_of(task, root="cache", length=4096):
    seqio.set_global_cache_dirs([root])
    rows = sv.DeterministicDataset(task, {"targets": length}, sv.LMFeatureConverter(), shuffle=False, num_epochs=1)
    return all_segments(rows[number] for number in range(len(rows)))


def flip(path, place):
    data = bytearray(Path(path).read_bytes())
    data[place] ^= 1
    Path(path).write_bytes(data)


@pytest.mark.slow
def test_a_cache_of_the_release_gets_its_index_without_its_source(build):
    shutil.copytree(test_stored_cache.FOLDER / "v1", "cache")
    shutil.copy(test_stored_cache.FOLDER / "tokenizer.model", ".")
    task, before = test_stored_cache.register()[0], contents("cache/lm")
    with pytest.warns(UserWarning, match="without tokenizing again: seqio-vocabs cache"):
        assert rows_of(task) == test_stored_cache.expected("text.jsonl", "{text}")
    assert build().count("now indexed") == 3
    assert before.items() < contents("cache/lm").items()
    assert rows_of(task) == test_stored_cache.expected("text.jsonl", "{text}")


def test_a_damaged_index_is_found_and_mended(texts, build, cache):
    task = add_task()
    build()
    flip("cache/t/train.index-00000-of-00001", 9)
    assert "train.index-00000-of-00001 is altered" in error_of(cache("--verify"))
    with pytest.raises(sv.CacheError, match="Build the index again"):
        rows_of(task)
    assert "now indexed" in build()
    assert rows_of(task) == expected_ids(texts)


@pytest.mark.parametrize("long", [False, True])
def test_a_damaged_record_names_its_shard_and_the_mend(texts, build, long):
    task = add_task(write_jsonl("train.jsonl", [" ".join(texts)] if long else texts))
    build()
    flip("cache/t/train.tfrecord-00000-of-00001", 3000)
    for reader in functools.partial(rows_of, length=64), read:
        with pytest.raises((sv.CacheError, tf.errors.DataLossError), match=r"00000-of-00001 is damaged.*--overwrite"):
            reader(task)


def test_a_cache_that_is_replaced_under_a_deterministic_dataset(texts, build):
    task = add_task()
    build()
    seqio.set_global_cache_dirs(["cache"])
    rows = sv.DeterministicDataset(task, {"targets": 64}, sv.LMFeatureConverter())
    rows[0]
    write_jsonl("train.jsonl", texts[::-1])
    build("--overwrite")
    with pytest.raises(sv.CacheError, match="was replaced"):
        rows[1]


def numbers(split, shuffle_files, seed=None, count=3):
    return tf.data.Dataset.from_tensor_slices([f"crab {n}" for n in range(count)])


def from_a_file(split, shuffle_files, seed=None):
    return tf.data.TextLineDataset("train.jsonl")


def defined(body):
    namespace = {"tf": tf, "__name__": "mine"}
    exec(f"def load(split, shuffle_files, seed=None): return tf.data.Dataset.from_tensors({body!r})", namespace)
    return namespace["load"]


@pytest.mark.parametrize(
    ("old", "new", "named"),
    [
        (functools.partial(numbers, count=3), functools.partial(numbers, count=4), "count was 3 and is 4"),
        (defined("crab"), defined("kelp"), "code has changed"),
    ],
)
def test_a_source_whose_function_changed_is_refused(build, cache, old, new, named):
    add_task(seqio.FunctionDataSource(old, ["train"]))
    build()
    task = add_task(seqio.FunctionDataSource(new, ["train"]))
    assert named in error_of(cache()) and named in error_of(cache("--verify"))
    with pytest.raises(sv.CacheError, match=named):
        read(task)


def test_a_function_that_reads_other_data_is_known_by_its_first_records(texts, build, cache):
    add_task(seqio.FunctionDataSource(from_a_file, ["train"]))
    build()
    write_jsonl("train.jsonl", texts[::-1])
    assert "first records" in error_of(cache()) and "first records" in error_of(cache("--verify"))


def test_a_file_edited_to_the_same_size_is_noticed(texts, build, cache):
    add_task()
    build()
    write_jsonl("train.jsonl", texts[::-1])
    assert "its checksum differs" in error_of(cache())


def test_a_host_with_only_the_cache_knows_a_features_rank(build):
    write_jsonl("train.jsonl", [{"inputs": "a", "targets": ["b", "c"]}])
    add_task(objective="text_to_text")
    build()
    Path("train.jsonl").unlink()
    seqio.set_global_cache_dirs(["cache"])
    assert add_task(objective="text_to_text").output_features["targets"].rank == 2


def test_a_chat_cache_of_the_release_warns_where_it_would_now_differ(build):
    template = "{% for m in messages %}{{ m.content }}{{ m.tool_calls }}{{ eos_token }}{% endfor %}"
    messages = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b", "tool_calls": []}]
    write_jsonl("train.jsonl", [{"messages": messages}])
    task = add_task(objective=sv.Chat(template=template))
    build()
    manifest = Path("cache/t/manifest.json")
    manifest.write_text(manifest.read_text().replace('"format_version": 4', '"format_version": 1'))
    with pytest.warns(UserWarning, match="conversations otherwise.*--overwrite"):
        assert len(read(task)) == 1
