"""The samples of manifest 4, the holdout hash 2, state and T5X's record 3, rows version 2 and stream version 3."""

import itertools
import json
import shutil

import pytest
import tensorflow as tf

from seqio_vocabs.cache.job import shuffling
from seqio_vocabs.trainers import t5x_start
from tests.migrations import cases_0_3 as cases
from tests.migrations.cases_0_2 import digest
from tests.migrations.test_release_0_3 import RUNS, dataset

pytestmark = [pytest.mark.xdist_group("release_0_4"), pytest.mark.filterwarnings("ignore::UserWarning")]
STORED = cases.STORED.with_name("release_0_4")
SAMPLES = json.loads((STORED / "samples.json").read_text())


@pytest.fixture(autouse=True)
def stored(tmp_path, monkeypatch):
    shutil.unpack_archive(STORED / "files.tar.xz", tmp_path)
    monkeypatch.chdir(tmp_path)
    cases.register()


def test_the_rows_states_and_t5x_records():
    for name in RUNS:
        rows, sample = dataset(name), SAMPLES[name]
        (batches := rows.batches()).set_state(sample["state"])
        resumed = t5x_start.begin(rows._run, t5x_start.Restored(f"runs/{name}", cases.SAVED_AT, is_own=True)).rows
        assert digest(rows._in_versions(batches._rows._versions).batches()) == sample["all"], name
        assert digest(batches) == digest(resumed.batches(start_step=cases.SAVED_AT)) == sample["rest"], name


@pytest.mark.slow_after_first
@pytest.mark.parametrize("name", ["many", "mixed", "held", "bart", "preference"])
def test_a_saved_iterator(name):
    tf.train.Checkpoint(data=(iterator := cases.stream(name))).read(f"iterators/{name}").assert_consumed()
    assert digest(itertools.islice(iterator, 100)) == SAMPLES[f"stream/{name}"]


def test_the_holdout_takes_the_same_records(cli):
    status, _, messages = cli("cache", "--verify", "--tasks=held", "--output_cache_dir=cache")
    assert status == 0, messages


def test_the_order_of_a_shuffled_shard():
    assert shuffling.order_of("train.tfrecord-00000-of-00001", 2000)[:6].tolist() == [
        1540,
        1004,
        1185,
        1425,
        1614,
        1603,
    ]
