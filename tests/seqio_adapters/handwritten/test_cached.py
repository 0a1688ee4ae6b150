"""`seqio-vocabs cache` and `guard_cache` with a `seqio.Task` that knows nothing of this package."""

import importlib
import json

import pytest
import seqio
import tensorflow as tf

import seqio_vocabs as sv
from tests import tiny
from tests.helpers import DEMO_MODEL, build_caches, examples, run_python

LINES = [f"Otter {n} sleeps in the kelp" + " and wakes" * (n % 5) for n in range(60)]
LENGTHS = {"inputs": 12, "targets": 12}


@seqio.map_over_dataset
def parse(line, prompt="repeat: "):
    words = tf.strings.split(line)
    return {
        "inputs": prompt + line,
        "targets": line,
        "words": words,
        "weight": tf.cast(tf.size(words), tf.float32) / 4,
        "is_long": tf.size(words) > 8,
        "letters": tf.strings.unicode_decode(words, "UTF-8"),
        "box": tf.fill([2, 2], tf.size(words, tf.int64)),
    }


@pytest.fixture
def register(tmp_path):
    for index in range(2):
        (tmp_path / f"{index}.txt").write_text("\n".join(LINES[index::2]))

    def register(vocabulary=None, first=parse, tokenize=seqio.preprocessors.tokenize):
        """In place of any that was registered before."""
        seqio.TaskRegistry.reset()
        seqio.MixtureRegistry.reset()
        steps = [first, tokenize, seqio.CacheDatasetPlaceholder(), seqio.preprocessors.append_eos_after_trim]
        features = dict.fromkeys(LENGTHS, seqio.Feature(vocabulary or seqio.SentencePieceVocabulary(DEMO_MODEL)))
        return seqio.TaskRegistry.add("mine", seqio.TextLineDataSource({"train": f"{tmp_path}/*.txt"}), features, steps)

    return register


def contents(task, **options):
    return sorted(examples(task, LENGTHS, **options), key=lambda example: example["targets_pretokenized"])


def cache(cli, root, *flags):
    return cli("cache", f"--output_cache_dir={root}", "--workers=1", *flags)


@pytest.mark.slow
def test_stock_seqio_reads_the_cache_as_it_reads_the_source(register, tmp_path):
    task = register()
    build_caches(tmp_path / "cache")
    assert contents(task, use_cached=True) == contents(task) and len(contents(task)) == 60
    ids = list(map(task.output_features["targets"].vocabulary.encode, LINES))
    stats = task.get_cached_stats("train")
    assert (stats["examples"], stats["targets_tokens"]) == (60, sum(map(len, ids)))
    assert stats["targets_max_tokens"] == max(map(len, ids))
    assert json.loads((tmp_path / "cache" / "mine" / "manifest.json").read_text())["splits"].keys() == {"train"}


def test_verify_finds_a_flipped_byte_and_an_edited_source(register, tmp_path, cli):
    register()
    assert cache(cli, tmp_path / "cache")[0] == 0 and cache(cli, tmp_path / "cache", "--verify")[0] == 0
    shard = next((tmp_path / "cache" / "mine").glob("train.tfrecord*"))
    data = shard.read_bytes()
    shard.write_bytes(data[:99] + bytes([data[99] ^ 1]) + data[100:])
    status, *messages = cache(cli, tmp_path / "cache", "--verify")
    assert status == 1 and shard.name in "".join(messages)
    shard.write_bytes(data)
    (tmp_path / "0.txt").write_text("\n".join(LINES[::2]).replace("Otter", "Eider"))
    assert cache(cli, tmp_path / "cache", "--verify")[0] == 1


@pytest.mark.slow
def test_a_step_that_fails_leaves_the_old_cache_whole(register, tmp_path, cli):
    @seqio.map_over_dataset
    def fail(line):
        with tf.control_dependencies([tf.Assert(line != LINES[41], ["a bad line"])]):
            return {"inputs": tf.identity(line), "targets": line}

    expected = contents(register())
    build_caches(tmp_path / "cache")
    register(first=fail)
    status, _, message = cache(cli, tmp_path / "cache", "--overwrite")
    assert status == 1 and "a bad line" in message
    assert contents(sv.guard_cache(register()), use_cached=True) == expected


@pytest.mark.slow
@pytest.mark.parametrize("ours", [False, True], ids=["stock", "ours"])
def test_a_guarded_task_refuses_another_vocabulary_and_other_steps(register, tmp_path, ours):
    def vocabulary(path):
        return sv.load(path) if ours else seqio.SentencePieceVocabulary(path)

    @seqio.map_over_dataset
    def edited(line):
        return {"inputs": "say: " + line, "targets": line}

    register(vocabulary(DEMO_MODEL))
    build_caches(tmp_path / "cache")
    task = sv.guard_cache(register(vocabulary(DEMO_MODEL)))
    assert contents(task, use_cached=True) == contents(task)
    other = register(vocabulary(tiny.sentencepiece_model(tmp_path)))
    assert ours or contents(other, use_cached=True) != contents(other)
    seqio.MixtureRegistry.add("mixed", ["mine"], default_rate=1)
    with pytest.raises(sv.CacheError, match=r"the vocabulary was .*seqio-vocabs cache.*--overwrite"):
        sv.guard_cache("mixed").get_dataset(LENGTHS, use_cached=True)
    with pytest.raises(sv.CacheError, match="preprocessors"):
        sv.guard_cache(register(vocabulary(DEMO_MODEL), edited)).get_dataset(LENGTHS, use_cached=True)


def test_a_guarded_task_refuses_a_cache_that_says_nothing_of_itself(register, tmp_path):
    register()
    build_caches(tmp_path / "cache")
    (tmp_path / "cache" / "mine" / "manifest.json").unlink()
    with pytest.raises(sv.CacheError, match="no manifest"):
        sv.guard_cache(register()).get_dataset(LENGTHS, use_cached=True)


_MODULE = """
import functools, seqio, seqio_vocabs as sv
steps = [
    seqio.map_over_dataset(lambda line: {{"targets": line}}),
    functools.partial(sv.preprocessors.tokenize, with_eos=False),
    seqio.CacheDatasetPlaceholder(),
]
source = seqio.TextLineDataSource({{"train": {pattern!r}}})
TASK = sv.guard_cache(seqio.TaskRegistry.add("mine", source, {{"targets": seqio.Feature(sv.load({model!r}))}}, steps))
"""


@pytest.mark.slow
def test_a_cache_that_another_process_made_fits(register, tmp_path, monkeypatch):
    module = _MODULE.format(pattern=f"{tmp_path}/*.txt", model=DEMO_MODEL)
    (tmp_path / "my_tasks.py").write_text(module)
    flags = "--module_import=my_tasks", "--output_cache_dir=cache", "--workers=1"
    run_python("-m", "seqio_vocabs", "cache", *flags, cwd=tmp_path)
    seqio.set_global_cache_dirs([str(tmp_path / "cache")])
    monkeypatch.syspath_prepend(tmp_path)
    task = importlib.import_module("my_tasks").TASK
    assert contents(task, use_cached=True) == contents(task)
