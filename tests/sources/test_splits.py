"""A folder or a pattern that holds several splits gives each its own files. Where that is unclear, it is refused."""

import json
import os

import pyarrow
import pyarrow.ipc
import pytest
import seqio

import seqio_vocabs as sv
from tests import texts
from tests.helpers import DEMO_MODEL, demo, ids_of, targets

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
PUSHED = ["data/train-00000-of-00001.jsonl", "data/test-00000-of-00001.jsonl"]
POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'5' * 64}\nsize 12345\n"


def write_folder(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        texts.write_jsonl(folder / name, [{"text": name}])


def write_card(folder, **subsets):
    configs = [
        {"config_name": name, "data_files": [{"split": split, "path": path} for split, path in paths.items()]}
        for name, paths in subsets.items()
    ]
    (folder / "README.md").write_text(f"---\nconfigs: {json.dumps(configs)}\n---\nAbout.")


def task_of(source, **options):
    seqio.TaskRegistry.reset()
    return sv.add_task("t", source, demo(), "lm", **options)


def read(source, split="train", **options):
    return targets(task_of(source if isinstance(source, dict) else {split: source}, **options), split=split)


@pytest.mark.parametrize(
    ("train", "split", "other"),
    [
        (PUSHED[:1], "test", PUSHED[1]),
        (["en/train/0.jsonl", "fr/train/0.jsonl"], "validation", "en/validation/0.jsonl"),
        (["a_train.jsonl"], "validation", "a.dev.jsonl"),
        (PUSHED[:1], "held", "data/held-00000-of-00001.jsonl"),
    ],
)
def test_each_split_reads_its_own_files(train, split, other, tmp_path):
    write_folder(tmp_path, *train, other)
    for source in tmp_path, tmp_path / "**" / "*.jsonl":
        assert read(source) == ids_of(train)
        assert read(source, split) == ids_of([other])


def test_files_that_are_named_are_obeyed(tmp_path):
    write_folder(tmp_path, *PUSHED)
    assert sorted(read([tmp_path / name for name in PUSHED])) == sorted(ids_of(PUSHED))
    assert sorted(read(tmp_path, all_files=True)) == sorted(ids_of(PUSHED))
    assert read(tmp_path / "data" / "test-*") == ids_of(PUSHED[1:])


@pytest.mark.parametrize(
    ("clear", "unclear"),
    [
        ("all_test.jsonl", "all.jsonl"),
        ("train.jsonl", "heldout.jsonl"),
        ("train/0.jsonl", "unsupervised/0.jsonl"),
        (PUSHED[0], "raw/train.jsonl"),
        ("train.jsonl", "train.json"),
    ],
)
def test_unclear_files_are_refused_by_name(clear, unclear, tmp_path):
    write_folder(tmp_path, clear, unclear)
    with pytest.raises(sv.DataError, match=rf"{clear}.*unclear.*{unclear}.*all_files=True"):
        read(tmp_path)


def test_a_folder_of_test_files_is_no_train_split(tmp_path):
    write_folder(tmp_path, PUSHED[1])
    assert read(tmp_path, "test") == ids_of(PUSHED[1:])
    with pytest.raises(sv.DataError, match="none is 'train'"):
        read(tmp_path)


def test_files_that_a_card_lists_must_be_there(tmp_path):
    write_folder(tmp_path, "a.jsonl")
    write_card(tmp_path, default={"train": ["a.jsonl", "b.jsonl"]})
    with pytest.raises(sv.DataError, match=r"lists b\.jsonl for the split 'train'"):
        read(tmp_path)
    write_card(tmp_path, default={"train": "b*"}, sample={"train": "a*"})
    with pytest.raises(sv.DataError, match="subset='sample'"):
        read(tmp_path)


def test_a_split_that_the_folder_lacks_is_refused(tmp_path):
    write_folder(tmp_path, *PUSHED)
    with pytest.raises(sv.DataError, match=r"none is 'validation'.*test-00000"):
        read(tmp_path, "validation")


def test_the_command_caches_each_split(cli, tmp_path):
    write_folder(tmp_path / "set", *PUSHED)
    flags = "--vocab", DEMO_MODEL, "--data", tmp_path / "set", "--name=t", "--workers=1"
    status, _, messages = cli("cache", *flags, "--output_cache_dir", tmp_path)
    assert status == 0 and "warning" not in messages, messages
    for split, name in zip(("train", "test"), PUSHED, strict=True):
        rows = sv.open_dataset(tmp_path / "t", {"targets": 64}, split=split, num_epochs=1)
        assert [rows.document(origin)["targets"].tolist() for origin in rows.origins(0)] == ids_of([name])


def test_a_card_says_which_split_and_subset_a_file_is_of(tmp_path):
    write_folder(tmp_path, "a.jsonl", "b.jsonl", "sample/a.jsonl")
    write_card(tmp_path, default={"train": "a*", "held": "b*"}, sample={"train": "sample/*"})
    assert read(tmp_path) == ids_of(["a.jsonl"])
    for line_end in b"\r\n", b"\r":
        (tmp_path / "README.md").write_bytes(line_end.join((tmp_path / "README.md").read_bytes().splitlines()))
        assert read(tmp_path) == ids_of(["a.jsonl"])
    assert read(tmp_path, "held") == ids_of(["b.jsonl"])
    assert read(tmp_path, subset="sample") == ids_of(["sample/a.jsonl"])
    with pytest.raises(sv.DataError, match="lists default, sample"):
        read(tmp_path, subset="tiny")
    write_card(tmp_path, en={"train": "a*"}, fr={"train": "b*"})
    with pytest.raises(sv.DataError, match=r"subsets en, fr.*subset='en'"):
        read(tmp_path)


def save_to_disk(folder, *shards):
    folder.mkdir(exist_ok=True)
    names = [f"data-{number:05}-of-{len(shards):05}.arrow" for number in range(len(shards))]
    for name, text in zip(names, shards, strict=True):
        table = pyarrow.table({"text": [text]})
        with pyarrow.ipc.new_stream(os.fspath(folder / name), table.schema) as writer:
            writer.write(table)
    (folder / "state.json").write_text(json.dumps({"_data_files": [{"filename": name} for name in names]}))
    (folder / "dataset_info.json").write_text("{}")


def test_a_saved_dataset_that_was_written_over_an_older_one(tmp_path):
    save_to_disk(tmp_path / "train", "old", "older")
    save_to_disk(tmp_path / "train", "new")
    save_to_disk(tmp_path / "other", "kept apart")
    (tmp_path / "dataset_dict.json").write_text('{"splits": ["train", "other"]}')
    assert read(tmp_path / "train") == read(tmp_path) == ids_of(["new"])
    assert read(tmp_path, "other") == ids_of(["kept apart"])
    save_to_disk(tmp_path, "newest")
    with pytest.raises(sv.DataError, match="written over the other"):
        read(tmp_path)


def test_training_gives_way_to_a_file_that_is_named_for_evaluation(tmp_path):
    write_folder(tmp_path, "a.jsonl", "b.jsonl")
    assert read({"train": tmp_path / "*.jsonl", "validation": tmp_path / "b*"}) == ids_of(["a.jsonl"])


@pytest.mark.parametrize("name", ["b.txt", "b.jsonl", "b.parquet", "b.jsonl.gz", "b.csv"])
@pytest.mark.parametrize("skip_bad_records", [False, True])
def test_a_git_lfs_pointer_is_refused(name, skip_bad_records, tmp_path):
    (tmp_path / name).write_text(POINTER)
    with pytest.raises(sv.DataError, match=rf"{name}.*Git LFS pointer"):
        read(tmp_path, skip_bad_records=skip_bad_records)
