"""Order version 2, how much is read for it, and a dataset that outlives changes around it."""

import collections
import contextlib
import itertools
import multiprocessing
import os
import pickle
import random
import shutil
import warnings

import grain
import numpy as np
import pytest
import seqio

import seqio_vocabs as sv
from seqio_vocabs.cache.store import scratch
from seqio_vocabs.core import storage
from tests import texts
from tests.deterministic.corpus import LM, Rotated, all_segments, document_ids, documents, segments
from tests.helpers import build_caches, demo, forget_registrations, listed

pytestmark = [pytest.mark.xdist_group("order"), pytest.mark.filterwarnings("ignore:At the lengths")]
TARGETS = "decoder_target_tokens"
LONG = 60_000


def made_up_ids(name):
    rng = random.Random(name)
    lengths = {"even": [64] * 2000, "big": [rng.randint(20, 200) for _ in range(7000)], "long": [LONG] * 4}
    return [[rng.randrange(3, 400) for _ in range(length)] for length in lengths.get(name, lengths["big"][:3000])]


@pytest.fixture(scope="module")
def caches(tmp_path_factory):
    folder = tmp_path_factory.mktemp("order")
    for name in "even", "big", "small", "long":
        records = (
            {"input_ids": ids, "weights": [id % 4 / 2 for id in ids], "id": "x" * 99} for ids in made_up_ids(name)
        )
        texts.write_jsonl(folder / f"{name}.jsonl", records)
        options = (
            {"objective": sv.Tokens(loss_weights="weights"), "keep_fields": ["id"]}
            if name == "long"
            else {"objective": "tokens"}
        )
        sv.add_task(name, {"train": str(folder / f"{name}.jsonl")}, demo(), **options)
    build_caches(folder, "--min_shards=3")
    forget_registrations()
    return folder


@pytest.fixture
def reads(monkeypatch):
    """The size of each read from a cache or a scratch file."""
    sizes, read = [], storage.read_ranges
    monkeypatch.setattr(
        storage, "read_ranges", lambda ranges: sizes.extend(b - a for _, a, b in ranges) or read(ranges)
    )
    return sizes


def shard_bytes(*folders):
    return sum(file.stat().st_size for folder in folders for file in folder.glob("*.tfrecord-*"))


def test_version_2_has_the_rows_of_version_1_where_those_were_right(cached):
    sv.add_mixture("both", {"lm": 3, "chat": 1})
    for name, packing, shuffle in ("lm", "best_fit", True), ("both", "sequential", True), ("chat", "concat", False):
        converter = sv.LMFeatureConverter(packing=packing)
        one, two = (sv.DeterministicDataset(name, LM, converter, shuffle=shuffle, order_version=n) for n in (1, 2))
        np.testing.assert_array_equal(one.batch(77, 32)[TARGETS], two.batch(77, 32)[TARGETS])


def test_steps_keep_the_rates_and_num_epochs_warns(caches):
    rates = {caches / "big": 1, caches / "even": 1}
    rows = sv.open_dataset(rates, {"targets": 256}, batch_size=8, steps=300, tags=True)
    assert len(rows) == 2400 and len(list(rows.batches())) == 300
    assert np.mean([row["task_index"] for row in rows.__getitems__(range(2160, 2400))]) == pytest.approx(0.5, abs=0.02)
    with pytest.warns(
        UserWarning, match=r"are big 8\d\.\d%, even 1\d\.\d%, where the rates ask for big [45].*pass steps"
    ):
        sv.open_dataset(rates, {"targets": 256}, num_epochs=3)


def test_an_epoch_of_blocks_ends_with_other_rows_from_all_over(caches):
    rows = sv.open_dataset(
        caches / "even", {"targets": 64}, packing=None, shuffle="blocks", batch_size=256, start="bos"
    )
    origins = [row[0] for step in range(16) for row in rows.origins_at(step)]
    first, second = ([x.document for x in origins if x.epoch == epoch] for epoch in (0, 1))
    assert sorted(first) == sorted(second) == list(range(2000))
    assert len({*first[-208:]} & {*second[-208:]}) < 60
    assert abs(np.corrcoef(first[-208:], range(208))[0, 1]) < 0.3 and len({n // 200 for n in first[-208:]}) == 10


def test_a_host_of_a_mixture_fetches_its_share_of_the_blocks(caches, reads):
    rates = {caches / "big": 7, caches / "small": 3}
    rows = sv.open_dataset(rates, {"targets": 256}, shuffle="blocks", batch_size=64)
    steps = sum(own["rows"] for own in rows.counts().values()) // 64
    for step in range(steps):
        rows.batch(step, shard_info=(3, 8))
    # Blocks this small overlap, since best fit chooses among several of them.
    assert sum(reads) < 2 * shard_bytes(*rates) / 8
    assert len(reads) < steps * 8


@pytest.mark.parametrize("how", ["by row", "by step", "at random"])
def test_blocks_are_read_about_once(caches, reads, how):
    rates = {caches / "big": 7, caches / "small": 3}
    rows = sv.open_dataset(rates, {"targets": 256}, packing="sequential", shuffle="blocks", batch_size=64)
    count, share = sum(own["rows"] for own in rows.counts().values()) // 64 * 64, 1
    if how == "by step":
        rows.read_steps(0, 1), [rows.batch(step) for step in range(1, count // 64)]
    else:
        numbers, share = (
            (range(count), 1) if how == "by row" else (random.Random(0).sample(range(count), count // 20), 0.05)
        )
        for number in numbers:
            rows[number]
    # Two rows in a row from one block look like a reader that wants all of it.
    assert sum(reads) < (1.3 if share == 1 else 3) * share * shard_bytes(*rates)


@pytest.mark.parametrize("start", ["bos", "first_token"])
def test_concat_cuts_documents_only_at_the_ends_of_rows(folder, start):
    rows = sv.open_dataset(folder / "cache" / "lm", LM, packing="concat", start=start, shuffle=False, num_epochs=1)
    batch, skip = rows.batch(0, len(rows)), start == "first_token"
    has_loss = batch["decoder_loss_weights"] > 0
    assert batch[TARGETS][has_loss].tolist() == [id for ids in document_ids() for id in ids[skip:]]
    assert batch["decoder_input_tokens"][has_loss].tolist() == [
        id for ids in document_ids() for id in [0, *ids][skip:-1]
    ]
    ends = np.cumsum([len(ids) - skip for ids in document_ids()])
    assert batch["decoder_segment_ids"].max(1).sum() == len({*ends, *range(128, ends[-1], 128)})


@pytest.mark.parametrize("packing", ["best_fit", "sequential", "concat"])
def test_max_segments(cached, packing):
    converter, lengths = sv.LMFeatureConverter(packing=packing, max_segments=12), {"targets": 512}
    rows = sv.DeterministicDataset("lm", lengths, converter, num_epochs=1, order_version=2)
    streamed = listed(converter(seqio.TaskRegistry.get("lm").get_dataset(lengths, use_cached=True, seed=0), lengths))
    expected = collections.Counter(itertools.chain(*document_ids()))
    for found in rows.__getitems__(range(len(rows))), streamed:
        assert max(len(segments(row)) for row in found) == 12
        assert collections.Counter(itertools.chain(*all_segments(found))) == expected
        fewest = max(expected.total() / 512, len(document_ids()) / 12)
        assert len(found) < (1.25 if packing == "best_fit" else 1.7) * fewest


@pytest.mark.parametrize("packing", ["best_fit", "concat"])
def test_little_is_read_of_a_long_document_with_weights(caches, reads, packing):
    rows, ids = sv.open_dataset(caches / "long", {"targets": 512}, packing=packing, start="bos"), made_up_ids("long")
    batch = rows.batch(3, 16)
    for place, origins in enumerate(rows.origins_at(3, 16)):
        expected = [id for x in origins for id in ids[x.document][x.start : x.end]]
        assert batch[TARGETS][place, : len(expected)].tolist() == expected
        assert batch["decoder_loss_weights"][place, : len(expected)].tolist() == [id % 4 / 2 for id in expected]
    # A document's first piece also checks the bytes before it, which hold the weights.
    firsts = sum(not x.start for origins in rows.origins_at(3, 16) for x in origins)
    assert firsts < 3 and sum(reads) < LONG * 4 * (firsts + 1)


def test_an_own_shape_isnt_run_again_for_each_row_of_a_long_document(folder, monkeypatch, tmp_path):
    monkeypatch.setenv("SEQIO_VOCABS_SCRATCH", str(tmp_path))
    rows, shaped = sv.open_dataset(folder / "cache" / "lm", LM, objective=Rotated(), shuffle=False, packing=None), []
    own = [number for number, row in enumerate(rows.origins_at(0, 1100)) if row[0].document == 777]
    shape = Rotated.shape
    monkeypatch.setattr(Rotated, "shape", lambda *arguments: shaped.append(1) or shape(*arguments))
    expected = [rows[number][TARGETS].tolist() for number in own]
    assert len(own) > 50 and not shaped
    shutil.rmtree(tmp_path)
    assert [row[TARGETS].tolist() for row in rows.__getitems__(own)] == expected


def test_an_iterator_that_was_used_before_a_fork_goes_on_in_the_child(caches):
    rows = sv.open_dataset(caches / "big", LM, batch_size=4, shuffle="blocks")
    batches, expected = rows.batches(), rows.batch(300)[TARGETS].tolist()
    next(batches)

    def child():
        os._exit(next(itertools.islice(batches, 299, None))[TARGETS].tolist() != expected)

    (process := multiprocessing.get_context("fork").Process(target=child)).start()
    process.join(120)
    process.kill()
    assert process.exitcode == 0


def test_grain_refuses_a_state_of_other_rates(caches):
    def loader(rate):
        rows = sv.open_dataset({caches / "big": rate, caches / "even": 1}, LM, batch_size=4, steps=9)
        return iter(
            grain.DataLoader(
                data_source=rows, sampler=grain.samplers.SequentialSampler(len(rows), grain.sharding.NoSharding())
            )
        )

    state = loader(1).get_state()
    loader(1).set_state(state)
    with pytest.raises(ValueError, match="does not match"):
        loader(2).set_state(state)


def test_a_run_goes_on_when_its_data_is_cached_again_in_other_shards(tmp_path, monkeypatch):
    def cache(lines, *flags):
        forget_registrations()
        texts.write_jsonl(tmp_path / "a.jsonl", lines)
        sv.add_task("t", {"train": str(tmp_path / "a.jsonl")}, demo(), "lm")
        build_caches(tmp_path / "cache", "--overwrite", *flags)

    cache(lines := documents()[:200])
    monkeypatch.chdir(tmp_path)
    seqio.set_global_cache_dirs(["cache"])
    rows = sv.DeterministicDataset("t", LM, converter := sv.LMFeatureConverter())
    expected, state, pickled = (
        rows.batch(9, 4)[TARGETS].tolist(),
        rows.batches(4, start_step=9).get_state(),
        pickle.dumps(rows),
    )
    monkeypatch.chdir("/")
    cache(lines, "--min_shards=7")
    (resumed := sv.DeterministicDataset("t", LM, converter).batches(4)).set_state(state)
    for batch in next(resumed), rows.batch(9, 4), pickle.loads(pickled).batch(9, 4):
        assert batch[TARGETS].tolist() == expected

    cache([lines[1], lines[0], *lines[2:]], "--min_shards=3")
    with pytest.raises(
        sv.DataError, match=r"in Task t, the data has changed, though it is still 200 documents.*Stage\(9"
    ):
        sv.DeterministicDataset("t", LM, converter).batches(4).set_state(state)
    for changed in rows, pickle.loads(pickled):
        with pytest.raises(sv.CacheError, match="replaced"):
            changed.batch(9, 4)


def test_a_damaged_scratch_file_is_noticed_and_computed_again(caches, tmp_path, monkeypatch):
    monkeypatch.setenv("SEQIO_VOCABS_SCRATCH", str(tmp_path))
    monkeypatch.setattr(scratch, "_MANY_DOCUMENTS", 1)

    def epoch():
        rows = sv.open_dataset(caches / "big", LM, num_epochs=1)
        return rows.batch(0, len(rows))[TARGETS].tolist()

    expected = epoch()
    for damage in "zeroed", "empty":
        files = sorted(tmp_path.glob("*/*/*.array" if damage == "zeroed" else "*/*/*.json"))
        for file in (file for file in files if file.stat().st_size > 8192 * (damage == "zeroed")):
            own = file.read_bytes()
            file.write_bytes(own[:4096] + bytes(4096) + own[8192:] if damage == "zeroed" else b"")
        with pytest.warns(UserWarning, match="computed again") if damage == "zeroed" else contextlib.nullcontext():
            assert files and epoch() == expected
        with warnings.catch_warnings(action="error"):
            assert epoch() == expected


def test_cached_float_weights_stay_floats_without_the_option(tmp_path):
    def chat(weight):
        return [{"role": "user", "content": "low"}, {"role": "assistant", "content": "tide", "weight": weight}]

    records = [{"messages": chat(1 if n < 1000 else 0.5), "text": "kelp", "loss_weights": 0.25} for n in range(1200)]
    texts.write_jsonl(tmp_path / "a.jsonl", records)

    def register(**options):
        forget_registrations()
        arguments = {"train": str(tmp_path / "a.jsonl")}, demo(extra_tokens=["<|im_start|>", "<|im_end|>"])
        sv.add_task("chat", *arguments, sv.Chat(template="chatml", **options), keep_fields=["loss_weights"])
        sv.add_task("lm", *arguments, "lm", keep_fields=["loss_weights"])
        seqio.set_global_cache_dirs([str(tmp_path)])

    register(float_weights=True)
    build_caches(tmp_path)
    register()
    passed_on = {"loss_weights": seqio.FeatureConverter.FeatureSpec("float32", rank=0)}
    converter = sv.LMFeatureConverter(pack=False, passthrough_features=passed_on)
    last = sv.DeterministicDataset("chat", LM, converter, shuffle=False)[1199]
    assert last["decoder_loss_weights"].max() == 0.5
    assert sv.DeterministicDataset("lm", LM, converter)[0]["loss_weights"] == last["loss_weights"] == 0.25
    mixed = sv.add_mixture("both", {"chat": 9, "lm": 1}).get_dataset(LM, use_cached=True, seed=0)
    assert 0.5 in next(mixed.take(1500).padded_batch(1500).as_numpy_iterator())["loss_mask"]


def test_a_token_budget_lowers_the_rates_of_tasks_that_would_repeat_too_often(caches):
    tokens = {name: sum(map(len, made_up_ids(name))) for name in ("big", "small", "even")}
    for name in tokens:
        sv.add_task(name, {"train": str(caches / f"{name}.jsonl")}, demo(), "tokens")
    seqio.set_global_cache_dirs([str(caches)])
    # At equal shares, "even" would repeat 4.7 times and "small" 1.8 times. What "even" gives up takes "small" past 2.
    budget = 1_800_000
    expected = {"even": 2, "small": 2, "big": (budget - 2 * tokens["even"] - 2 * tokens["small"]) / tokens["big"]}
    mixture = sv.add_mixture("all", dict.fromkeys(tokens, 1), unit="tokens", token_budget=budget, max_epochs=2)
    rows = sv.DeterministicDataset(mixture, LM, sv.LMFeatureConverter(packing="concat"), batch_size=1, order_version=2)
    assert {name: own["epochs"] for name, own in rows.progress(budget // 128).items()} == pytest.approx(
        expected, rel=0.01
    )
    rates = {task.name: mixture.get_rate(task) / len(made_up_ids(task.name)) for task in mixture.tasks}
    assert {name: 2 * rate / rates["even"] for name, rate in rates.items()} == pytest.approx(expected)
    with pytest.raises(sv.DataError, match="Raise max_epochs"):
        sv.add_mixture("more", list(tokens), token_budget=1e9, max_epochs=2).get_dataset(LM)
