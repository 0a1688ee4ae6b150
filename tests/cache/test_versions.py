"""Files whose time or inode changes, with their bytes and without."""

import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import seqio

import seqio_vocabs as sv
from seqio_vocabs.core.storage import versions
from seqio_vocabs.sources import shares
from seqio_vocabs.sources.pieces import Pieces
from seqio_vocabs.sources.readers import lines
from tests.cache.helpers import add_task, error_of, expected_ids, read, write_jsonl
from tests.helpers import file_source


def touch(path):
    os.utime(path, ns=(0, os.stat(path).st_mtime_ns + 1))


def copy_over(path):
    os.replace(shutil.copy2(path, f"{path}.copy"), path)


def edit(path):
    """One letter, in the middle."""
    data = Path(path).read_bytes()
    Path(path).write_bytes(data[: len(data) // 2] + data[len(data) // 2 :].replace(b"e", b"a", 1))
    touch(path)


@pytest.mark.filterwarnings("ignore:The cache in")
@pytest.mark.parametrize("has_manifest", [True, False])
def test_a_shard_is_judged_by_its_bytes(texts, build, has_manifest):
    add_task()
    build("--min_shards=1")
    if not has_manifest:  # As SeqIO's own job leaves a cache, which ours then indexes.
        os.remove("cache/t/manifest.json")
        Path("cache/t/COMPLETED").write_bytes(b"")
        build()
    seqio.set_global_cache_dirs(["cache"])
    rows = sv.DeterministicDataset("t", {"targets": 64}, sv.LMFeatureConverter(packing="best_fit"))
    before, (shard,) = rows[0]["decoder_target_tokens"], Path("cache/t").glob("*.tfrecord-*")
    for change in touch, copy_over:
        change(shard)
        assert np.array_equal(rows[0]["decoder_target_tokens"], before)
    edit(shard)
    with pytest.raises(sv.CacheError, match=f"{shard.name} is altered"):
        rows[0]


@pytest.fixture
def pieces(texts, monkeypatch):
    def make():
        source = file_source("train.jsonl")
        return Pieces(source, source.list_parts("train"), joins_small_parts=True)

    monkeypatch.setattr(shares, "BLOCK_BYTES", 2000)
    return make


def texts_of(pieces):
    return [text.decode() for n in range(pieces.count) for block in pieces.blocks(n) for text in block["text"][0]]


@pytest.mark.parametrize("change", [touch, copy_over])
def test_a_stream_judges_a_file_by_its_bytes(texts, pieces, change):
    stream = pieces()
    change("train.jsonl")
    assert texts_of(stream) == texts
    edit("train.jsonl")
    with pytest.raises(sv.DataError, match=r"train\.jsonl was changed"):
        texts_of(stream)


def test_a_stream_judges_a_large_file_by_samples_and_says_so(texts, pieces, monkeypatch, caplog):
    monkeypatch.setattr(versions, "_SMALL_BYTES", 0)
    monkeypatch.setattr(versions, "_SAMPLE_BYTES", 16)
    stream = pieces()
    assert texts_of(stream) == texts
    touch("train.jsonl")
    assert texts_of(stream) == texts and caplog.text.count("samples of its bytes") == 1
    write_jsonl("train.jsonl", texts[::-1])
    with pytest.raises(sv.DataError, match=r"train\.jsonl was changed"):
        texts_of(stream)


@pytest.fixture
def half_written_once(monkeypatch):
    """The next read of lines meets a file that is being copied over with its own bytes."""
    read_stretches = lines.read_stretches

    def meanwhile(part, size):
        monkeypatch.setattr(lines, "read_stretches", read_stretches)
        data = Path(part.path).read_bytes()
        Path(part.path).write_bytes(data[: data.index(b"\n") + 1])
        found = list(read_stretches(part, size))
        Path(part.path).write_bytes(data)
        touch(part.path)
        return found

    return lambda: monkeypatch.setattr(lines, "read_stretches", meanwhile)


def test_what_was_read_of_a_half_written_file_is_read_again(texts, pieces, build, half_written_once):
    stream, task = pieces(), add_task()
    half_written_once()
    assert texts_of(stream) == texts
    half_written_once()
    build("--min_shards=1")
    assert read(task) == expected_ids(texts)


@pytest.mark.parametrize("change", [touch, copy_over, edit])
def test_a_job_judges_a_source_by_its_bytes(texts, cache, monkeypatch, change):
    task, read_columns = add_task(), lines.read_columns
    monkeypatch.setattr(versions, "_SMALL_BYTES", 0)
    monkeypatch.setattr(lines, "read_columns", lambda *given: (read_columns(*given), change("train.jsonl"))[0])
    result = cache("--min_shards=1")
    if change is edit:
        assert "changed while Task t was cached" in error_of(result)
    else:
        assert result[0] == 0 and read(task) == expected_ids(texts)


def test_finished_shards_of_a_source_that_was_touched_are_kept(texts, cache, build):
    add_task({"train": "train.jsonl", "test": write_jsonl("empty.jsonl", [])})
    error_of(cache("--min_shards=2"))
    touch("train.jsonl")
    task = add_task()
    assert "keeping 2 finished shards" in build("--min_shards=2") and read(task) == expected_ids(texts)
