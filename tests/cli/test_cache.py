import json
import sys
from pathlib import Path

import pytest
import seqio
import tensorflow as tf

import seqio_vocabs as sv
from tests import references, samples
from tests.cache.conftest import build, cache, in_own_folder, runner, texts  # noqa: F401
from tests.cache.helpers import (
    BEAM,
    add_task,
    as_lists,
    contents,
    error_of,
    expected_ids,
    read,
    vocabulary,
    write_gin,
    write_jsonl,
)

# Each test takes the fixtures above by name.
# ruff: noqa: F811


def caches(root="cache"):
    return sorted(path.parent.name for path in Path(root).glob("*/COMPLETED"))


def test_every_run_ends_with_the_totals(cache):
    texts = ["kelp and 海藻", "a crab {walks}"]
    write_jsonl("train.jsonl", [*texts, {"txt": "bad"}])
    add_task(vocab=samples.load("t5_model"), skip_bad_records=True)
    reference = references.reference("t5_model")
    ids = [id for row in reference.encode(texts) for id in (*row, 1)]
    size, unknown = len("".join(texts).encode()), ids.count(reference.native.unk_id())
    totals = ["train", "2", str(len(ids)), f"{size / len(ids):.2f}", f"{unknown / len(ids):.3%}", "1"]
    status, output, messages = cache()
    assert (status, output.splitlines()[-1].split()) == (0, totals) and unknown
    assert "100%" in messages
    before = contents("cache/t")
    status, output, _ = cache()
    assert (status, output.splitlines()[-1].split()) == (0, totals) and "already cached" in output
    assert contents("cache/t") == before


def test_an_eos_that_is_also_unk_is_not_counted_as_unknown(texts, build):
    add_task(vocab=samples.load("gpt2"), allow_id_zero=True)
    assert "0.000%" in build()


def test_a_conversation_with_half_a_character_is_cached_as_it_is_read(build):
    messages = json.dumps([{"role": "user", "content": "a\ud800"}, {"role": "assistant", "content": "b"}])
    source = seqio.FunctionDataSource(lambda split, shuffle_files: tf.data.Dataset.from_tensors(messages), ["train"])
    task = add_task(source, "t", sv.Chat(template="chatml"), vocabulary(extra_tokens=["<|im_start|>", "<|im_end|>"]))
    build()
    assert read(task) == [example["targets"] for example in as_lists(task.get_dataset(shuffle=False))]


def test_a_filter_that_drops_every_record_is_an_error_that_spares_other_tasks(texts, cache):
    def filtered(split, shuffle_files):
        return tf.data.Dataset.from_tensor_slices(texts).filter(lambda text: tf.equal(split, "train"))

    add_task(seqio.FunctionDataSource(filtered, ["train", "validation"]), "filtered")
    add_task(name="sound")
    assert "Task filtered, split 'validation' is empty" in error_of(cache())
    assert caches() == ["sound"]


@pytest.mark.parametrize(
    "records, why", [([], "no documents"), (["", ""], "2 records were dropped"), ([{}], "1 bad records were skipped")]
)
def test_an_empty_result_is_an_error(records, why, cache):
    add_task(write_jsonl("train.jsonl", records), skip_bad_records=True)
    assert why in error_of(cache())
    assert caches() == []


@pytest.mark.parametrize("engine", ["graph", "python"])
def test_a_failure_inside_tensorflow_is_one_line(engine, texts, cache):
    add_task(vocab=vocabulary(max_document_bytes=10, engine=engine))
    message = error_of(cache())
    assert message.startswith("Task t, split 'train': ") and "max_document_bytes" in message
    assert message.count("\n") == 1


def test_tasks_are_chosen_by_regular_expressions(texts, build):
    for name in "a1", "a2", "a22", "b":
        add_task(name=name)
    build("--tasks", "a.*,b", "--excluded_tasks=a2")
    assert caches() == ["a1", "a22", "b"]


@pytest.mark.slow
def test_a_mixture_stands_for_its_tasks_and_ul2_is_cached_once(texts, build):
    add_task(name="other")
    mixture = sv.add_ul2_mixture("ul2", {"train": "train.jsonl"}, vocabulary(extra_ids=100, t5_start_tokens=True))
    build("--tasks=ul2")
    assert caches() == ["ul2"]
    seqio.set_global_cache_dirs(["cache"])
    for task in mixture.tasks[0], mixture.tasks[-1]:
        lengths = {"inputs": 64, "targets": 64}
        cached, uncached = (task.get_dataset(lengths, use_cached=c, shuffle=False, seed=1) for c in (True, False))
        assert as_lists(cached) == as_lists(uncached) != []


def test_tasks_that_share_a_cache_must_share_their_tokens(texts, cache):
    add_task(name="a", cache_name="both")
    add_task(name="b", cache_name="both", field="body")
    assert "Give each its own cache_name" in error_of(cache())


def test_a_task_without_a_placeholder_is_left_out(texts, cache):
    add_task()
    seqio.TaskRegistry.add("stock", seqio.TextLineDataSource({"train": "train.jsonl"}), {})
    assert "no CacheDatasetPlaceholder: stock" in error_of(cache("--tasks=stock"))
    status, _, messages = cache()
    assert status == 0 and "no CacheDatasetPlaceholder: stock. They are left out." in messages


def test_a_source_that_forbids_caching_is_not_cached(texts, cache):
    def records(split, shuffle_files):
        return tf.data.Dataset.from_tensor_slices(texts)

    add_task()
    add_task(seqio.FunctionDataSource(records, ["train"], caching_permitted=False), "live")
    assert "caching_permitted=False" in error_of(cache("--tasks=live"))
    status, _, messages = cache()
    assert (status, caches()) == (0, ["t"]) and "live. They are left out" in messages


def test_a_mixture_may_hold_a_task_that_isnt_registered(texts, cache):
    ours = add_task()
    stock = seqio.Task("stock", seqio.TextLineDataSource({"train": "train.jsonl"}), ours.output_features)
    seqio.MixtureRegistry.add("both", [ours, stock], default_rate=1)
    assert "no CacheDatasetPlaceholder" in error_of(cache("--tasks=both"))
    assert (cache("--tasks=both", "--excluded_tasks=stock")[0], caches()) == (0, ["t"])


@pytest.mark.parametrize("value", ["--streaming=false", "--overwrite=true", "--gin.A=1"])
def test_the_word_after_pipeline_options_is_beams(value, cli, monkeypatch):
    monkeypatch.setattr("seqio_vocabs.cli.cache.run", lambda args: print(args.pipeline_options))
    assert cli("cache", "--output_cache_dir=cache", "--pipeline_options", value)[:2] == (0, f"{[value]}\n")
    assert cli("cache", "--output_cache_dir=cache", "--pipeline_options")[0] == 2


def test_caches_in_other_folders(texts, cache, build):
    add_task()
    build("--output_cache_dir=shared")
    assert "already cached" in build("--tasks_additional_cache_dirs=shared")
    assert "--ignore_other_caches" in error_of(cache("--tasks_additional_cache_dirs=shared", "--overwrite"))
    assert "shared/t" in build("--tasks_additional_cache_dirs=shared", "--verify")
    assert caches() == []
    build("--tasks_additional_cache_dirs=shared", "--ignore_other_caches")
    assert contents("cache/t") == contents("shared/t")


@pytest.mark.slow_after_first
@pytest.mark.parametrize(
    "flags, shards", [((), 3), (("--min_shards=7",), 7), (("--max_shards=2",), 2), (("--min_shards=0",), 1)]
)
def test_the_number_of_shards(flags, shards, build):
    texts = ["kelp " * 20_000] * 8
    task = add_task(write_jsonl("train.jsonl", texts))
    build(*flags)
    assert json.loads(Path("cache/t/info.train.json").read_text())["num_shards"] == shards
    assert read(task) == expected_ids(texts)


def test_tfds_data_dir(build, monkeypatch):
    import tensorflow_datasets as tfds

    monkeypatch.setattr(seqio.utils, "_TFDS_DATA_DIR_OVERRIDE", None)
    folder = Path("tfds/sea/1.0.0")
    folder.mkdir(parents=True)
    features = tfds.features.FeaturesDict({"text": tfds.features.Text()})
    with tf.io.TFRecordWriter(str(folder / "sea-train.tfrecord-00000-of-00001")) as writer:
        writer.write(features.serialize_example({"text": "kelp"}))
    split = tfds.core.SplitInfo("train", shard_lengths=[1], num_bytes=0)
    tfds.folder_dataset.write_metadata(data_dir=str(folder), features=features, split_infos=[split], check_data=False)
    task = add_task(seqio.TfdsDataSource("sea:1.0.0", splits=["train"], read_only=True))
    build("--tfds_data_dir=tfds")
    assert read(task) == expected_ids(["kelp"])
    seqio.set_tfds_data_dir_override(None)
    assert read(add_task(seqio.TfdsDataSource("sea:1.0.0", "elsewhere", ["train"]))) == expected_ids(["kelp"])


@pytest.mark.parametrize(
    "flags, message",
    [
        (["--tasks=u"], "No Task or Mixture matches 'u'. Give --tasks one of t."),
        (["--tasks=*"], "isn't a regular expression"),
        (["--excluded_tasks=t"], "leaves no Task"),
        (["--min_shards=3", "--max_shards=2"], "is above --max_shards"),
        (["--verify", "--overwrite"], "Pass one of them"),
        ([BEAM], "--workers is for a job without Beam"),
        (["--verify"], "no complete cache"),
        (["--output_cache_dir=train.jsonl"], "Can't write"),
        (["--gin.DATA={'train': 'missing.jsonl'}"], "No file matches"),
    ],
)
def test_bad_flags(flags, message, texts, cache):
    assert message in error_of(cache("--gin_file", write_gin(), *flags))
    assert caches() == []


@pytest.mark.beam
def test_an_unknown_runner(texts, cli):
    flags = "--gin_file", write_gin(), "--output_cache_dir=cache", "--pipeline_options=--runner=Sprinter"
    assert "Unexpected pipeline runner: Sprinter" in error_of(cli("cache", *flags))


def test_no_task(cache):
    assert "or --gin_file, or --module_import" in error_of(cache())


def test_only_pipeline_options_need_beam(texts, cli, monkeypatch):
    task = add_task()
    monkeypatch.setitem(sys.modules, "apache_beam", None)
    assert "seqio-vocabs[cache]" in error_of(cli("cache", "--output_cache_dir=cache", BEAM))
    assert cli("cache", "--output_cache_dir=cache")[0] == 0
    assert read(task) == expected_ids(texts)


def test_a_folders_name_stays_text(texts, build):
    add_task()
    assert "\x1b" not in build("--output_cache_dir", "a\x1b[2Jb")
