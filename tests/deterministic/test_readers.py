"""Grain, PyTorch, MaxText and worker processes."""

import json
import pickle
import runpy
import sys
import types

import grain
import jax
import numpy as np
import pytest

import seqio_vocabs as sv
from tests import samples
from tests.deterministic.corpus import BOTH, LM
from tests.helpers import run_python

pytestmark = [pytest.mark.usefixtures("cached"), pytest.mark.filterwarnings("ignore:At the lengths")]
TARGETS = "decoder_target_tokens"


def dataset(name="lm", **options):
    return sv.DeterministicDataset(name, LM, sv.LMFeatureConverter(packing="best_fit"), **options)


def test_a_worker_gets_a_small_pickle_and_imports_no_tensorflow(tmp_path):
    sv.add_mixture("both", {"spans": 1, "pairs": 1, "prefix": 1})
    datasets = [dataset(), sv.DeterministicDataset("both", BOTH, sv.EncDecFeatureConverter(packing="best_fit"))]
    (tmp_path / "rows").write_bytes(data := pickle.dumps(datasets))
    code = f"""
import json, pickle, sys
found = [rows.batch(99, 6)[{TARGETS!r}].tolist() for rows in pickle.load(open("rows", "rb"))]
print(json.dumps([found, sorted({{"tensorflow", "seqio", "gin"}} & set(sys.modules))]))
"""
    assert json.loads(run_python("-c", code, cwd=tmp_path)) == [
        [x.batch(99, 6)[TARGETS].tolist() for x in datasets],
        [],
    ]
    assert len(data) < 10_000


def test_it_is_a_grain_source():
    rows = dataset(num_epochs=2)
    batches = iter(grain.MapDataset.source(rows).batch(4).to_iter_dataset())
    for _ in range(3):
        next(batches)
    other = iter(grain.MapDataset.source(dataset(num_epochs=2)).batch(4).to_iter_dataset())
    other.set_state(batches.get_state())
    np.testing.assert_array_equal(next(other)[TARGETS], rows.batch(3, 4)[TARGETS])


def test_grain_fetches_a_batch_in_one_read_and_refuses_the_state_of_other_rows(monkeypatch):
    def loader(rows):
        steps = rows.by_step(8, (1, 2))
        sampler = grain.samplers.SequentialSampler(len(steps), grain.sharding.NoSharding())
        return iter(grain.DataLoader(data_source=steps, sampler=sampler))

    rows, sizes = dataset(num_epochs=2), []
    expected, read = rows.batch(1, 8, (1, 2))[TARGETS], rows._read
    monkeypatch.setattr(rows, "_read", lambda *given: sizes.append(len(given[1])) or read(*given))
    np.testing.assert_array_equal(grain.MapDataset.source(rows.by_step(8, (1, 2)))[1][TARGETS], expected)
    assert sizes == [4]
    first, again, other = (loader(dataset(num_epochs=2, seed=seed)) for seed in (0, 0, 1))
    next(first)
    again.set_state(first.get_state())
    np.testing.assert_array_equal(next(again)[TARGETS], expected)
    with pytest.raises(ValueError, match="DataSource in checkpoint does not match"):
        other.set_state(first.get_state())


@pytest.mark.slow
def test_grains_worker_processes():
    rows = dataset(num_epochs=1)
    sampler = grain.samplers.SequentialSampler(len(rows), grain.sharding.NoSharding())
    loader = grain.DataLoader(data_source=rows, sampler=sampler, worker_count=1)
    np.testing.assert_array_equal([row[TARGETS] for row in loader], rows.batch(0, len(rows))[TARGETS])


@pytest.mark.transformers
def test_pytorchs_data_loader():
    import torch

    rows = dataset(num_epochs=1)
    loader = torch.utils.data.DataLoader(rows, batch_size=50, num_workers=2, multiprocessing_context="spawn")
    np.testing.assert_array_equal(torch.cat([batch[TARGETS] for batch in loader]), rows.batch(0, len(rows))[TARGETS])


def test_maxtexts_names():
    row = sv.DeterministicDataset("pairs", BOTH, sv.DecoderFeatureConverter())[0]
    with pytest.raises(sv.DataError, match="LMFeatureConverter"):
        sv.as_maxtext(row)
    with pytest.raises(sv.DataError, match="other than 0 and 1"):
        sv.as_maxtext(dataset("chat")[0])
    row = dataset()[0] | {"decoder_loss_weights": np.arange(128) % 2}
    found = sv.as_maxtext(row)
    assert found["inputs"] is row["decoder_input_tokens"] and found["targets"] is row[TARGETS]
    np.testing.assert_array_equal(
        found["targets_segmentation"] != 0, row["decoder_loss_weights"] * row["decoder_segment_ids"] != 0
    )


@pytest.mark.slow
def test_through_maxtexts_own_iterator(monkeypatch):
    # Only this module of MaxText is run, and it takes nothing from the others but a logger.
    monkeypatch.setitem(sys.modules, "maxtext.utils", types.SimpleNamespace(max_logging=None))
    module = runpy.run_path(
        str(samples.from_package("maxtext==0.2.7", "maxtext/input_pipeline/multihost_dataloading.py"))
    )
    kind = module["MultiHostDataLoadIterator"]
    # Closing one would also end any orphaned worker process on the machine.
    kind.close = lambda self: None
    rows, mesh = dataset(), jax.sharding.Mesh(jax.devices(), ["data"])
    batch = next(kind(map(sv.as_maxtext, rows.batches(4, start_step=7)), mesh))
    assert batch.keys() == {
        f"{side}{end}" for side in ("inputs", "targets") for end in ("", "_position", "_segmentation")
    }
    np.testing.assert_array_equal(batch["targets"], rows.batch(7, 4)[TARGETS])
