"""A bucket that is mounted as a folder. With TEST_FUSE=1 these run on a real FUSE file system."""

import itertools
import os
from pathlib import Path

import numpy as np
import pytest
import seqio

import seqio_vocabs as sv
from seqio_vocabs.cache.job import job
from seqio_vocabs.sources import shares
from seqio_vocabs.sources.pieces import Pieces
from tests.buckets import mounts
from tests.cache.helpers import add_task, contents, documents, error_of, expected_ids, read, vocabulary, write_jsonl
from tests.editing.test_carry import model  # noqa: F401
from tests.helpers import file_source

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.fixture
def mount(tmp_path, monkeypatch):
    (folder := tmp_path / "mount").mkdir()
    made = (mounts.Fuse if os.environ.get("TEST_FUSE") else mounts.Imitated)(folder, monkeypatch)
    yield made
    made.close()


def test_a_cache_is_built_and_overwritten(mount, texts, build):
    task, root = add_task(), mount.folder / "cache"
    build("--output_cache_dir", root, "--min_shards=3")
    write_jsonl("train.jsonl", texts[::-1])
    for folder in root, "cache":
        build("--output_cache_dir", folder, "--min_shards=2", "--overwrite")
    assert contents(root / "t") == contents("cache/t") and read(task, root) == expected_ids(texts[::-1])
    assert not (root / ".t.building").exists()
    with pytest.raises(OSError, match="Too many open files"):
        os.rename(root / "t", root / "u")


def test_save_and_carry(mount, cli, model):  # noqa: F811
    for folder in mount.folder, Path():
        vocabulary(extra_ids=3).save(folder / "saved")
        assert cli("carry", model, "--t5_start_tokens", "--output", folder / "carried")[0] == 0
    assert sorted(os.listdir(mount.folder)) == ["carried", "saved"]
    assert all(contents(mount.folder / name) == contents(name) for name in ("saved", "carried"))


def test_a_deterministic_dataset_goes_on_after_a_remount(mount, texts, build):
    add_task()
    build("--output_cache_dir", mount.folder)
    seqio.set_global_cache_dirs([str(mount.folder)])
    rows = sv.DeterministicDataset("t", {"targets": 64}, sv.LMFeatureConverter(packing="best_fit"))
    before = rows[0]["decoder_target_tokens"]
    mount.remount()
    assert np.array_equal(rows[0]["decoder_target_tokens"], before)


@pytest.mark.parametrize("name", ["a.jsonl", "a.csv"])
def test_a_stream_goes_on_after_a_remount(mount, monkeypatch, name):
    monkeypatch.setattr(shares, "BLOCK_BYTES", 2000)
    lines = [f"kelp {number:040d}" for number in range(8000)]
    path = mount.folder / name
    write_jsonl(path, lines) if name == "a.jsonl" else path.write_text("\n".join(["text", *lines]))
    source = file_source(str(path))
    pieces = Pieces(source, source.list_parts("train"), joins_small_parts=True)
    blocks = (block for piece in range(pieces.count) for block in pieces.blocks(piece))
    found = [next(blocks)]
    mount.remount()
    assert [text.decode() for block in itertools.chain(found, blocks) for text in block["text"][0]] == lines


def test_a_job_goes_on_after_a_remount(mount, build, monkeypatch):
    texts, seal = documents(60), job.seal
    task = add_task(write_jsonl(mount.folder / "a.jsonl", texts))
    monkeypatch.setattr(job, "seal", lambda *arguments: mount.remount() or seal(*arguments))
    build("--min_shards=2")
    mount.remount()
    assert "already cached" in build() and read(task) == expected_ids(texts)


def test_a_job_keeps_its_shards_after_a_remount(mount, cache, build):
    source = write_jsonl(mount.folder / "a.jsonl", documents(60))
    add_task({"train": source, "test": write_jsonl("empty.jsonl", [])})
    error_of(cache("--min_shards=2"))
    mount.remount()
    add_task(source)
    assert "keeping 2 finished shards" in build("--min_shards=2")
