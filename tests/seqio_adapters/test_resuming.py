"""A saved iterator goes on where it was, or is refused."""

import itertools
import os
import tempfile
from pathlib import Path

import hypothesis
import pytest
import seqio
import tensorflow as tf
from hypothesis import strategies as st

import seqio_vocabs as sv
from seqio_vocabs.sources import shares
from tests.helpers import build_caches, demo, forget_registrations, ids_of, listed, write

LINES = [f"{n} " + "crab kelp " * (n % 9) for n in range(400)]


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr(shares, "BLOCK_BYTES", 500)


def rows(source, vocabulary=None, length=32, packing="sequential", host=(0, 2), num_epochs=None, cached=False, **task):
    seqio.TaskRegistry.reset()
    sv.add_task("t", source, vocabulary or demo(), "lm", **task)
    options = {"shuffle": True, "seed": 1, "shard_info": seqio.ShardInfo(*host), "num_epochs": num_epochs}
    converter = sv.LMFeatureConverter(packing=packing)
    return iter(seqio.get_dataset("t", {"targets": length}, converter, use_cached=cached, **options))


def save(iterator, folder):
    tf.train.Checkpoint(data=iterator).write(f"{folder}/saved")


def restored(iterator, folder):
    tf.train.Checkpoint(data=iterator).read(f"{folder}/saved").assert_consumed()
    return iterator


def take(iterator, count):
    return listed(itertools.islice(iterator, count))


@pytest.mark.slow_after_first
@pytest.mark.parametrize(
    ("change", "named"),
    [
        (lambda folder: write(folder, "a.jsonl", ["new"]) and {}, "the file a.jsonl is new"),
        (lambda folder: write(folder, "b.jsonl", LINES[::-1]) and {}, "the file b.jsonl was"),
        (lambda _: {"vocabulary": demo(extra_ids=3)}, "the vocabulary was"),
        (lambda _: {"host": (3, 4)}, "'host 0 of 2' and is 'host 3 of 4'"),
        (lambda _: {"num_epochs": 3}, "num_epochs was"),
        (lambda _: {"length": 16}, "the lengths was"),
        (lambda _: {"packing": "best_fit"}, "packing was"),
        (lambda _: {"parse_special_tokens": True, "allow_id_zero": True}, "parse_special_tokens was"),
    ],
)
def test_a_change_is_refused_and_named(tmp_path, change, named):
    write(tmp_path, "b.jsonl", LINES)
    source = {"train": tmp_path / "*.jsonl"}
    take(iterator := rows(source), 3)
    save(iterator, tmp_path)
    with pytest.raises(sv.DataError, match=named):
        restored(rows(source, **change(tmp_path)), tmp_path)


@pytest.mark.slow
def test_files_may_move(tmp_path):
    (tmp_path / "old").mkdir()
    take(iterator := rows({"train": write(tmp_path / "old", "a.jsonl", LINES)}), 30)
    save(iterator, tmp_path)
    expected = take(iterator, 200)
    (tmp_path / "old").rename(tmp_path / "new")
    assert take(restored(rows({"train": tmp_path / "new"}), tmp_path), 200) == expected


@pytest.mark.slow_after_first
@pytest.mark.parametrize("kind", ["ours", "seqio"])
@pytest.mark.parametrize("change", ["replaced", "shortened"])
def test_a_file_that_changes_in_a_later_epoch_is_an_error(tmp_path, kind, change):
    path = write(tmp_path, "a.txt", LINES)
    iterator = rows({"train": path} if kind == "ours" else seqio.TextLineDataSource({"train": str(path)}), host=(0, 1))
    take(iterator, 200)
    os.replace(write(tmp_path, "b.txt", LINES[::-1]), path) if change == "replaced" else os.truncate(path, 999)
    with pytest.raises((sv.DataError, tf.errors.OpError), match=r"a\.txt was changed"):
        take(iterator, 20_000)


@pytest.mark.slow
def test_a_cached_run_that_is_restored_early_has_the_unbroken_runs_later_epochs(tmp_path):
    source = {"train": write(tmp_path, "a.jsonl", LINES * 8)}
    sv.add_task("t", source, demo(), "lm")
    build_caches(tmp_path / "cache", "--min_shards=6")
    take(iterator := rows(source, length=512, host=(0, 1), cached=True), 2)
    save(iterator, tmp_path)
    assert take(restored(rows(source, length=512, host=(0, 1), cached=True), tmp_path), 400) == take(iterator, 400)


@pytest.mark.slow
@hypothesis.settings(max_examples=8, suppress_health_check=list(hypothesis.HealthCheck))
@hypothesis.given(
    names=st.lists(st.sampled_from(["a.jsonl", "b.txt.zst", "c.csv", "d.parquet"]), min_size=1, unique=True),
    hosts=st.integers(1, 3),
    length=st.integers(3, 70),
    packing=st.sampled_from(["sequential", "best_fit", "concat"]),
    stop=st.integers(0, 300),
)
def test_every_token_comes_once_in_each_epoch_wherever_a_run_is_broken(names, hosts, length, packing, stop):
    with tempfile.TemporaryDirectory() as folder:
        lines = [line.strip() for line in LINES]
        source = {"train": [write(Path(folder), n, lines[i :: len(names)]) for i, n in enumerate(names)]}
        found = []
        for host in range(hosts):
            settings = {"length": length, "packing": packing, "host": (host, hosts), "num_epochs": 2}
            found += take(iterator := rows(source, **settings), stop)
            save(iterator, folder)
            found += (rest := listed(restored(rows(source, **settings), folder)))
            assert rest == listed(iterator)
        ids = [id for row in found for id in row["decoder_target_tokens"] if id]
        assert sorted(ids) == sorted(itertools.chain(*ids_of(lines) * 2))
        forget_registrations()
