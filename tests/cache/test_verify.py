import hashlib
import json
import shutil
from pathlib import Path

import pytest
import seqio

from tests.cache.helpers import add_task, contents, documents, error_of, vocabulary, write_jsonl

SHARD = "cache/t/train.tfrecord-00001-of-00003"


def flip(path):
    data = Path(path).read_bytes()
    Path(path).write_bytes(data[:-20] + bytes([data[-20] ^ 1]) + data[-19:])


DAMAGE = {
    f"{SHARD} is missing": lambda: Path(SHARD).unlink(),
    f"{SHARD} is short": lambda: Path(SHARD).write_bytes(b""),
    f"{SHARD} is altered": lambda: flip(SHARD),
    "info.train.json is altered": lambda: flip("cache/t/info.train.json"),
    "stats.train.json is missing": lambda: Path("cache/t/stats.train.json").unlink(),
    "00007-of-00003 isn't part of this cache": lambda: shutil.copy(SHARD, SHARD.replace("00001", "00007")),
    "no complete cache": lambda: Path("cache/t/COMPLETED").unlink(),
    "a.jsonl has changed: its checksum": lambda: flip("data/a.jsonl"),
    "a.jsonl has changed: 17 bytes": lambda: write_jsonl("data/a.jsonl", ["kelp"]),
    "c.jsonl is new": lambda: write_jsonl("data/c.jsonl", ["kelp"]),
    "b.jsonl is gone": lambda: Path("data/b.jsonl").unlink(),
    "the source of 'train' can't be read": lambda: shutil.rmtree("data"),
}


@pytest.fixture
def built(build, monkeypatch):
    monkeypatch.setattr("seqio_vocabs.cache.store.manifest.SOURCE_BLOCK_BYTES", 1000)
    Path("data").mkdir()
    write_jsonl("data/a.jsonl", documents(20))
    write_jsonl("data/b.jsonl", documents(3))
    add_task("data/*.jsonl")
    build("--min_shards=3")


@pytest.mark.slow_after_first
@pytest.mark.parametrize("problem", DAMAGE)
def test_verify_finds(problem, built, cache):
    DAMAGE[problem]()
    message = error_of(cache("--verify"))
    assert problem in message and "seqio-vocabs cache" in message
    seqio.TaskRegistry.reset()
    assert problem in error_of(cache("--verify"))


def test_verify_compares_the_task_too(built, cache):
    add_task("data/*.jsonl", vocab=vocabulary(extra_ids=3))
    assert "the vocabulary was" in error_of(cache("--verify"))


def test_a_sound_cache_passes_unchanged_even_after_the_project_moved(built, build, monkeypatch):
    before = contents("cache/t")
    Path("moved").mkdir()
    for name in "data", "cache":
        shutil.move(name, "moved")
    monkeypatch.chdir("moved")
    add_task("data/*.jsonl")
    assert "t: verified" in build("--verify")
    assert contents("cache/t") == before


def test_the_manifest_says_what_the_files_are(built):
    manifest = json.loads(Path("cache/t/manifest.json").read_text())
    assert (manifest["format_version"], manifest["fingerprint"]) == (4, vocabulary().fingerprint)
    split = manifest["splits"]["train"]
    assert sum(shard["examples"] for shard in split["shards"]) == 23
    for shard in split["shards"]:
        assert shard["sha256"] == hashlib.sha256(Path("cache/t", shard["name"]).read_bytes()).hexdigest()
    assert [Path(file["path"]).name for file in split["files"]] == ["a.jsonl", "b.jsonl"]
    for file in split["files"]:
        data = Path(file["path"]).read_bytes()
        assert file["sha256"] == [hashlib.sha256(data[at : at + 1000]).hexdigest() for at in range(0, len(data), 1000)]


def test_running_again_notices_a_source_that_grew(built, cache):
    write_jsonl("data/c.jsonl", ["kelp"])
    assert "c.jsonl is new" in error_of(cache())
