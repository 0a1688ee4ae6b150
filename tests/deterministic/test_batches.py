"""Steps, hosts, Mixtures and saved states."""

import collections
import itertools
import json

import numpy as np
import pytest
import seqio

import seqio_vocabs as sv
from seqio_vocabs.core import storage
from tests.deterministic.corpus import BOTH, LM, all_segments, document_ids

pytestmark = [
    pytest.mark.usefixtures("cached"),
    pytest.mark.filterwarnings("ignore:At the lengths", "ignore:Under order version 1"),
]


def dataset(name="lm", lengths=LM, **options):
    return sv.DeterministicDataset(name, lengths, sv.LMFeatureConverter(packing="best_fit"), **options)


def plain(batch):
    return {name: values.tolist() for name, values in batch.items()}


def tasks_of(rows, start, count):
    return [rows.origins(number)[0].task for number in range(start, start + count)]


@pytest.mark.parametrize("shuffle", [True, "blocks"])
@pytest.mark.parametrize("step", [0, 7, 10**9])
def test_the_global_batch_is_the_same_on_any_number_of_hosts(step, shuffle):
    sv.add_mixture("both", {"lm": 3, "chat": 1})
    rows = dataset("both", shuffle=shuffle, batch_size=192)
    whole = plain(rows.batch(step, 192))
    assert whole["decoder_target_tokens"][5] == rows[step * 192 + 5]["decoder_target_tokens"].tolist()
    for hosts in 3, 64:
        parts = [rows.batch(step, 192, seqio.ShardInfo(host, hosts)) for host in range(hosts)]
        assert {name: np.concatenate([part[name] for part in parts]).tolist() for name in whole} == whole


def test_a_host_reads_only_its_part(monkeypatch):
    rows, read, sizes = dataset(), storage.read_ranges, []
    monkeypatch.setattr(
        storage, "read_ranges", lambda ranges: sizes.extend(b - a for _, a, b in ranges) or read(ranges)
    )
    rows.batch(3, 256)
    whole = sum(sizes)
    sizes.clear()
    rows.batch(3, 256, seqio.ShardInfo(2, 8))
    assert 0 < sum(sizes) < whole / 4


def test_an_iterator_resumes_from_its_state_on_other_hosts():
    rows = dataset()
    batches = rows.batches(12, start_step=5)
    assert [plain(x) for x in itertools.islice(batches, 30)] == [plain(rows.batch(step, 12)) for step in range(5, 35)]
    resumed = dataset().batches(12, seqio.ShardInfo(1, 3))
    resumed.set_state(json.dumps(batches.get_state()))
    assert plain(next(resumed)) == {name: values[4:8] for name, values in plain(next(batches)).items()}


@pytest.mark.parametrize(
    ("change", "size", "named"),
    [
        ({"seed": 1}, 12, "seed was 0"),
        ({"lengths": {"targets": 64}}, 12, "lengths"),
        ({"name": "tokens"}, 12, "rates was {.lm.: 1.0} and is {.tokens.: 1.0}"),
        ({"shuffle": False}, 12, "shuffle"),
        ({}, 6, "batch_size was 12"),
    ],
)
def test_a_state_of_other_data_or_settings_is_refused(change, size, named):
    state = dataset().batches(12, start_step=3).get_state()
    with pytest.raises(sv.DataError, match=named):
        dataset(**change).batches(size).set_state(state)


def test_a_finite_dataset_gives_every_host_as_many_batches():
    rows, size = dataset(num_epochs=1, shuffle=False), 250
    assert len(rows) % size
    hosts = [list(rows.batches(size, seqio.ShardInfo(host, 5))) for host in range(5)]
    assert set(map(len, hosts)) == {-(-len(rows) // size)}
    weights = np.concatenate([batch["decoder_loss_weights"] for host in hosts for batch in host])
    assert weights.sum() == sum(map(len, document_ids())) and weights.any(1).sum() == len(rows)
    assert plain(rows[-1]) == plain(rows[len(rows) - 1])
    with pytest.raises(IndexError):
        rows[len(rows)]


def test_a_mixture_keeps_its_rates_over_any_stretch():
    sv.add_mixture("inner", {"chat": 1, "tokens": 1}, unit="tokens")
    sv.add_mixture("all", {"lm": 8, "inner": 2}, unit="tokens")
    rows = dataset("all")
    for start in 0, 10**11:
        counts = collections.Counter(tasks_of(rows, start, 2000))
        tokens = {name: counts[name] * own["tokens"] / own["rows"] for name, own in rows.counts().items()}
        shares = {name: count / sum(tokens.values()) for name, count in tokens.items()}
        assert shares == pytest.approx({"lm": 0.8, "chat": 0.1, "tokens": 0.1}, rel=0.01)
    assert rows[0]["decoder_loss_weights"].dtype == np.float32


def test_rates_in_examples_hold_for_examples_and_not_for_rows():
    seqio.MixtureRegistry.add("stock", [("lm", 1), ("cropped", 3)])
    rows = dataset("stock")
    counts = collections.Counter(x.task for number in range(1500) for x in rows.origins(number))
    assert counts["cropped"] / counts["lm"] == pytest.approx(3, rel=0.05)


def test_rates_change_without_changing_an_earlier_batch_or_repeating_data():
    sv.add_mixture("both", {"lm": 1, "tokens": 1})
    before, after = dataset("both"), dataset("both", stages=[sv.Stage(10, rates={"lm": 1})], batch_size=8)
    assert all(plain(before.batch(step, 8)) == plain(after.batch(step, 8)) for step in range(10))
    tasks, alone = tasks_of(after, 0, 200), dataset()
    assert set(tasks[:80]) == {"lm", "tokens"} and set(tasks[80:]) == {"lm"}
    own = [after[number] for number, task in enumerate(tasks) if task == "lm"]
    assert all_segments(own) == all_segments(alone[number] for number in range(len(own)))
    after.batches(8).set_state(before.batches(8, start_step=10).get_state())
    with pytest.raises(sv.DataError, match="rates"):
        after.batches(8).set_state(before.batches(8, start_step=11).get_state())


def test_a_finite_mixture_gives_every_row_of_every_task():
    sv.add_mixture("both", {"lm": 9, "chat": 1})
    rows = dataset("both", num_epochs=2)
    expected = {name: 2 * counts["rows"] for name, counts in rows.counts().items()}
    assert collections.Counter(tasks_of(rows, 0, len(rows))) == expected


def test_numpys_numbers_serve():
    batches = dataset(lengths={"targets": np.int64(128)}, seed=np.int32(0)).batches(np.int64(4), start_step=np.int64(5))
    assert json.loads(json.dumps(batches.get_state())) == dataset().batches(4, start_step=5).get_state()


def test_wrong_use_names_the_mend():
    with pytest.raises(sv.DataError, match="must divide"):
        dataset().batch(0, 10, seqio.ShardInfo(0, 3))
    with pytest.raises(sv.DataError, match="so small"):
        dataset(sv.add_mixture("m", {"lm": 1, "tokens": 1e-13}), num_epochs=1)[0]
    with pytest.raises(TypeError, match="num_epochs"):
        len(dataset())
    with pytest.raises(sv.DataError, match="would drop"):
        dataset("pairs")
    with pytest.raises(sv.DataError, match="best_fit"):
        sv.DeterministicDataset("pairs", BOTH, sv.EncDecFeatureConverter(packing="concat"))
    seqio.set_global_cache_dirs(["nowhere"])
    with pytest.raises(sv.CacheError, match=r"seqio-vocabs cache .* --tasks lm --output_cache_dir nowhere"):
        dataset()
