"""What was stored with release 0.2.0 keeps opening, and its seeds keep their rows."""

import dataclasses
import itertools
import json
import shutil

import pytest
import seqio
import tensorflow as tf

import seqio_vocabs as sv
from seqio_vocabs.migrations.streams import rules_of
from seqio_vocabs.trainers import t5x_start
from tests.migrations import cases_0_2 as cases

pytestmark = [pytest.mark.xdist_group("release_0_2"), pytest.mark.filterwarnings("ignore::UserWarning")]
SAMPLES = json.loads((cases.STORED / "samples.json").read_text())


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    shutil.unpack_archive(cases.STORED / "files.tar.xz", folder := tmp_path_factory.mktemp("release_0_2"))
    return folder


@pytest.fixture(autouse=True)
def registered(folder, monkeypatch):
    monkeypatch.chdir(folder)
    cases.write_files()
    cases.register()


def check_dataset(name):
    rows = cases.dataset(name, order_version=1, rows_version=1)
    if name == "rate_changes":  # Only a state can say that its Stages were those.
        rows, _ = rows._resumed(SAMPLES["states"][name], 4)
    assert cases.batches_of(rows) == SAMPLES["batches"][name]
    # Grain's loader compares this with the text in its state.
    assert not SAMPLES["reprs"][name] != repr(cases.dataset(name))  # noqa: SIM202
    batches = cases.dataset(name).batches(4)
    batches.set_state(SAMPLES["states"][name])
    checkpoint = t5x_start.Restored(f"t5x/{name}", cases.FIRST_STEP + cases.SAVED_AT, is_own=True)
    resumed = t5x_start.begin(cases.dataset(name, cases.FIRST_STEP, batch_size=4)._run, checkpoint).rows
    found = next(batches), resumed.batch(checkpoint.step), rows.batch(cases.SAVED_AT, 4)
    assert len({cases.digest([batch]) for batch in found}) == 1


def check_stream(name):
    task = seqio.get_mixture_or_task(name)
    if name == "preference":  # The error names this argument.
        task = sv.BatchedTask(dataclasses.replace(task.recipe, stream=rules_of(2, "t")))
    tf.train.Checkpoint(data=(iterator := cases.stream(task))).read(f"iterators/{name}").assert_consumed()
    assert cases.digest(itertools.islice(iterator, 100)) == SAMPLES["streams"][name]


@pytest.mark.parametrize("name", cases.DATASETS)
def test_a_datasets_rows_state_and_t5x_record(name):
    check_dataset(name)


@pytest.mark.slow_after_first
@pytest.mark.parametrize("name", cases.STREAMS)
def test_a_saved_iterator(name):
    check_stream(name)


def test_the_caches_verify(cli):
    status, output, messages = cli("cache", "--verify", "--output_cache_dir=cache")
    assert (status, output.count("verified")) == (0, 8), messages
