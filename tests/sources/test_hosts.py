"""Every host gets a fair sample of the data, and the hosts together get all of it once."""

import itertools
import tempfile
from pathlib import Path

import hypothesis
import numpy as np
import pytest
import seqio
import tensorflow as tf
from hypothesis import strategies as st

import seqio_vocabs as sv
from seqio_vocabs.seqio_adapters.stream import hosts as graph_hosts
from seqio_vocabs.seqio_adapters.stream.reading import Read
from seqio_vocabs.sources import shares, turns
from tests import texts
from tests.helpers import FILES, build_caches, demo, file_source, ids_of, targets, write

SORTED = [f"{n} crab" for n in range(5000)] + [f"{n}" + " kelp" * 60 for n in range(5000)]


def share_of(source, host, hosts, **options):
    """A host's texts, as its stream reads them."""
    pieces, _ = source.pieces(
        source.list_parts("train"), Read("train", shard_info=seqio.ShardInfo(host, hosts), **options)
    )
    return [text.decode() for n in range(pieces.count) for block in pieces.blocks(n) for text in block["text"][0]]


@pytest.mark.slow_after_first
@pytest.mark.parametrize("hosts", [4, 16])
@pytest.mark.parametrize("name", ["a.jsonl", "a.jsonl.gz", "a.parquet", "a.csv"])
def test_equal_draws_from_a_sorted_file_have_its_proportions(tmp_path, name, hosts):
    source = file_source(write(tmp_path, name, SORTED))
    own = [share_of(source, host, hosts) for host in range(hosts)]
    assert sorted(itertools.chain(*own)) == sorted(SORTED)
    assert [np.mean(["crab" in text for text in one]) for one in own] == pytest.approx([0.5] * hosts, abs=0.005)


def test_large_data_is_dealt_in_blocks_and_still_fairly(tmp_path, monkeypatch):
    monkeypatch.setattr(turns, "SMALL_BYTES", 0)
    monkeypatch.setattr(shares, "_SMALLEST_BLOCK_BYTES", 1000)
    source = file_source(write(tmp_path, "a.jsonl", SORTED))
    own = [share_of(source, host, 4) for host in range(4)]
    assert sorted(itertools.chain(*own)) == sorted(SORTED)
    assert [np.mean(["crab" in text for text in one]) for one in own] == pytest.approx([0.5] * 4, abs=0.01)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["cache", "lines"])
def test_caches_and_seqios_files_are_shared_fairly(tmp_path, kind):
    files = [write(tmp_path, f"{n}.txt", SORTED[n * 2500 : (n + 1) * 2500 : 5]) for n in range(4)]
    source = {"train": files} if kind == "cache" else seqio.TextLineDataSource({"train": str(tmp_path / "*.txt")})
    task = sv.add_task("t", source, demo(), "lm")
    if kind == "cache":
        build_caches(tmp_path / "cache", "--min_shards=4")
    own = [targets(task, shard_info=seqio.ShardInfo(host, 4), use_cached=kind == "cache") for host in range(4)]
    assert sorted(itertools.chain(*own)) == sorted(ids_of(SORTED[::5]))
    assert [np.mean([len(ids) < 20 for ids in one]) for one in own] == pytest.approx([0.5] * 4, abs=0.01)


def test_every_host_gets_rows_or_an_error(tmp_path):
    path = write(tmp_path, "a.jsonl", ["crab " * 1600, *SORTED[:40]])
    assert [len(share_of(file_source(path), host, 4, is_endless=True)) for host in range(4)] in [
        list(counts) for counts in itertools.permutations([11, 10, 10, 10])
    ]
    task = sv.add_task("t", {"train": texts.write_jsonl(tmp_path / "b.jsonl", SORTED[:3])}, demo(), "lm")
    for host in range(4):
        with pytest.raises(sv.DataError, match="too few records"):
            task.get_dataset({"targets": 8}, shard_info=seqio.ShardInfo(host, 4), num_epochs=None)


@hypothesis.settings(max_examples=60)
@hypothesis.given(
    files=st.lists(
        st.tuples(st.sampled_from(FILES[:5] + FILES[6:9]), st.lists(st.integers(0, 400), max_size=30)),
        min_size=1,
        max_size=5,
    ),
    hosts=st.integers(1, 9),
    small=st.sampled_from([0, 1 << 30]),
    block=st.integers(50, 3000),
)
def test_any_files_on_any_hosts_give_each_record_once(files, hosts, small, block):
    with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patch:
        patch.setattr(turns, "SMALL_BYTES", small)
        patch.setattr(shares, "BLOCK_BYTES", block)
        patch.setattr(shares, "_SMALLEST_BLOCK_BYTES", block)
        expected = []
        for number, (name, sizes) in enumerate(files):
            expected += (own := [f"{number}.{n}{'é' * size}" for n, size in enumerate([1, *sizes])])
            write(Path(folder), f"{number}{name}", own)
        source = file_source(folder)
        assert sorted(text for host in range(hosts) for text in share_of(source, host, hosts)) == sorted(expected)


@pytest.mark.parametrize("turn", [turns.Turn(0, 1), turns.Turn(2, 7, 5), turns.Turn(63, 64, 1000)])
def test_the_ways_to_take_a_turn_agree(turn):
    in_graph = graph_hosts.pick(tf.data.Dataset.range(1500), tf.constant(turn[:3], tf.int64))
    assert list(turn.pick(range(1500))) == turn.among(1500).tolist() == list(in_graph.as_numpy_iterator())
