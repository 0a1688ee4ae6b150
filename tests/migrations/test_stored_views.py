"""The samples of columns.json 1, a View's subset, rows version 3, and the records of T5X and MaxText with Views."""

import json
import shutil
from pathlib import Path

import pytest

import seqio_vocabs as sv
from seqio_vocabs.trainers import maxtext_start, t5x_record, t5x_start
from tests.migrations.cases_0_2 import digest

STORED = Path(__file__).parents[1] / "stored" / "views"
SAVED_AT = 8


def dataset():
    good = sv.View("cache/web", name="good", where="score >= 2")
    some = sv.View("cache/web", name="some", tokens=900, seed=3)
    stages = [sv.Stage(5, lengths={"targets": 64}), sv.Stage(12, exclude={"good": [2, 3]})]
    return sv.open_dataset({good: 3, some: 1}, {"targets": 16}, batch_size=4, steps=30, stages=stages)


@pytest.fixture(autouse=True)
def sample(tmp_path, monkeypatch):
    shutil.unpack_archive(STORED / "files.tar.xz", tmp_path)
    monkeypatch.chdir(tmp_path)
    return json.loads((STORED / "samples.json").read_text())


def test_the_columns_are_those_of_the_source():
    rows = sv.open_dataset("cache/web", {"targets": 16})
    found = [rows.record(sv.Origin("web", number, 0, 0, 0)) for number in range(100)]
    assert [(x["record"], x["id"], x["score"]) for x in found] == [(n + 1, f"d{n}", n % 5) for n in range(100)]


def test_a_state_goes_on_with_the_same_rows(sample):
    (batches := dataset().batches()).set_state(sample["state"])
    assert digest(batches) == sample["rest"]


def test_t5xs_record(sample, tmp_path):
    resumed = t5x_start.begin(dataset()._run, t5x_start.Restored("t5x", SAVED_AT, is_own=True)).rows
    for path in Path("t5x").iterdir():
        path.write_text(path.read_text().replace("/data", str(tmp_path)))
    for rows in resumed, t5x_record.reopen("t5x", SAVED_AT, None, {}):
        assert digest(rows.batches(start_step=SAVED_AT)) == sample["rest"]


def test_maxtexts_record(sample):
    maxtext_start.go_on(batches := dataset().batches(), 100 + SAVED_AT, "maxtext/checkpoints/108")
    assert digest(batches) == sample["rest"]
