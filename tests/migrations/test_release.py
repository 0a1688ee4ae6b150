"""What was written against release 0.1.0, or stored with it, keeps working."""

import json
import pickle
import shutil
import sys

import pytest
import seqio
import tensorflow as tf

import seqio_vocabs as sv
from tests.migrations import cases

pytestmark = pytest.mark.xdist_group("release")
SAMPLES = json.loads((cases.STORED / "samples.json").read_text())
# The release gave these hosts unfair shares, so their rows have changed.
RESHARED = ["two_hosts", "cached_two_hosts"]
# Beside those, this source's batches had no bound in bytes, and bounding them takes other ops.
NEED_THE_STEP = [*RESHARED, "function"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder := tmp_path_factory.mktemp("release"))
        cases.write_files()
    shutil.unpack_archive(cases.STORED / "iterators.tar.xz", folder / "saved")
    tf.io.gfile.copy(folder / "a.jsonl", f"{cases.TOKENIZERS}/a.jsonl", overwrite=True)
    return folder


@pytest.fixture(autouse=True)
def in_the_folder(folder, monkeypatch):
    monkeypatch.chdir(folder)


@pytest.mark.parametrize("name", SAMPLES["vocabularies"])
def test_pickled_vocabulary(name, monkeypatch):
    # The "python" sample names the module that its own class was in.
    monkeypatch.setitem(sys.modules, "tests.release", cases)
    monkeypatch.setitem(sys.modules, "tests.release.cases", cases)
    vocabulary = pickle.loads((cases.STORED / f"{name}.pickle").read_bytes())
    assert cases.facts_of(vocabulary) == SAMPLES["vocabularies"][name]
    if name != "pass_through":
        assert vocabulary.encode_tf(cases.TEXT).numpy().tolist() == SAMPLES["vocabularies"][name][-1]
    if name == "extended":
        assert list(vocabulary.extension.added) == ["珊瑚礁"]


@pytest.mark.slow_after_first
@pytest.mark.parametrize("run", [run for run in cases.RUNS if run not in RESHARED])
def test_a_seed_gives_the_same_rows(run):
    cases.register()
    batches = iter(cases.dataset(run))
    first = next(batches)
    assert {name: rows[0].numpy().tolist() for name, rows in first.items()} == SAMPLES["first_rows"][run]
    assert cases.digests(batches, cases.READ - 1) == SAMPLES["batches"][run][1:]


def check_resuming(run):
    iterator = iter(cases.dataset(run))
    tf.train.Checkpoint(data=iterator).read(f"saved/{run}").assert_consumed()
    # The release didn't always save how many orders of a cache it had drawn, so only the saved epoch can be the same.
    end = 20 if "cached" in run else cases.READ
    assert cases.digests(iterator, end - cases.SAVED_AT) == SAMPLES["batches"][run][cases.SAVED_AT : end]


@pytest.mark.slow_after_first
@pytest.mark.parametrize("run", [run for run in cases.RUNS if run not in NEED_THE_STEP])
def test_saved_iterator_resumes_at_its_next_batch(run):
    cases.register()
    check_resuming(run)


@pytest.mark.slow_after_first
@pytest.mark.parametrize("run", NEED_THE_STEP)
def test_saved_iterator_is_refused_until_the_step_is_taken(run):
    cases.register()
    with pytest.raises(sv.DataError, match="stream_version=1"):
        check_resuming(run)
    seqio.TaskRegistry.reset()
    seqio.MixtureRegistry.reset()
    cases.register(stream_version=1)
    check_resuming(run)
