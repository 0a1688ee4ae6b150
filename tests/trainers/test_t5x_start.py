"""Where a T5X run begins in its data. tests/test_t5x_deterministic.py has the same inside real T5X."""

import json
import os
import shutil

import pytest

import seqio_vocabs as sv
from seqio_vocabs.trainers import t5x_record, t5x_start
from seqio_vocabs.trainers.t5x_start import Restored
from tests.deterministic.corpus import LM

pytestmark = pytest.mark.filterwarnings("ignore:At the lengths")


@pytest.fixture
def launch(folder, tmp_path, monkeypatch):
    """Starts a run as the adapter does, and gives the number of the row that T5X gets first, and the dataset."""
    monkeypatch.chdir(tmp_path)

    def launch(model_dir, step=None, parent=None, cache="lm", bound=None, **options):
        rows = sv.open_dataset(folder / "cache" / cache, **{"lengths": LM, "batch_size": 4} | options)
        checkpoint = None if step is None else Restored(parent or model_dir, step, not parent)
        beginning = t5x_start.begin(rows._run, checkpoint, **bound or {})
        os.makedirs(model_dir, exist_ok=True)
        t5x_record.write(model_dir, beginning.starts)
        first = beginning.rows.origins_at(beginning.step)[0]
        return next(number for number in range(999) if beginning.rows.origins(number) == first), beginning.rows

    return launch


def test_a_fork_goes_on_with_the_same_data_and_begins_other_data(launch, caplog):
    assert launch("old")[0] == 0 and launch("old", 8)[0] == 32
    assert launch("same", 8, "old")[0] == 32 and "goes on at its position" in caplog.text
    assert launch("same", 12)[0] == 48
    assert launch("other", 8, "old", "tokens")[0] == 0 and "starts from its beginning" in caplog.text
    assert launch("other", 12, cache="tokens")[0] == 16
    assert launch("again", 8, "old", bound={"continue_data": False})[0] == 0
    assert launch("forced", 8, "old", "tokens", bound={"continue_data": True})[0] == 32
    assert launch("forced", 9, cache="tokens", bound={"continue_data": True})[0] == 36


def test_a_stage_acts_at_t5xs_step(launch):
    launch("old")
    _, rows = launch("new", 8, "old", "tokens", stages=[sv.Stage(10, batch_size=2)])
    assert [len(rows.origins_at(step)) for step in (8, 9, 10)] == [4, 4, 2]
    # T5X's own batch size is now the Stage's.
    assert launch("new", 11, cache="tokens", batch_size=2, stages=[sv.Stage(10, batch_size=2)])[0] == 10
    with pytest.raises(sv.DataError, match=r"Stage\(11, batch_size=6\)"):
        launch("new", 11, cache="tokens", batch_size=6)


def test_checkpoints_without_a_record_are_refused_and_rolling_back_goes_on(launch):
    launch("run")
    os.remove(f"run/{t5x_record.FILE_NAME}")
    with pytest.raises(sv.DataError, match=r"checkpoint at step 8, and no seqio_vocabs_data.json.*first_step"):
        launch("run", 8, cache="tokens")
    assert launch("run", 8, cache="tokens", bound={"first_step": 8})[0] == 0
    assert launch("run", 12, cache="tokens")[0] == 16
    for step in 4, 8:
        shutil.copytree("run", f"back_{step}")
        assert launch(f"back_{step}", step)[0] == 4 * step
        assert launch(f"back_{step}", 12)[0] == 48
    with pytest.raises(sv.DataError, match=r"first_step = 4"):
        launch("run", 4, cache="tokens")
    assert launch("run", 4, cache="tokens", bound={"first_step": 4})[0] == 0
    assert launch("run", 6, cache="tokens", bound={"first_step": 4})[0] == 8
    assert launch("lost", 8, bound={"first_step": 0})[0] == 32


def test_rolling_back_leaves_later_stages_free_to_change(launch):
    launch("run", stages=[sv.Stage(6, skip_steps=1)])
    with pytest.raises(sv.DataError, match="skip_steps was 1 and is 3"):
        launch("run", 8, stages=[sv.Stage(6, skip_steps=3)])
    launch("run", 4, stages=[sv.Stage(6, skip_steps=3)])
    launch("run", 8, stages=[sv.Stage(6, skip_steps=3)])


def test_preview_shows_a_runs_batch_from_its_record(launch, folder, cli):
    launch("old")
    stages = [
        sv.Stage(10, lengths={"targets": 32}, rates={folder / "cache" / "lm": 1, "tokens": 1}, exclude={"lm": [3]})
    ]
    _, rows = launch("run", 8, "old", "tokens", seed=5, stages=stages)
    status, output, messages = cli("preview", "--model_dir=run", "--step=11")
    assert status == 0, messages
    assert "Step 11, with the seed 5 and the lengths {'targets': 32}" in output and "sorted.jsonl" in output
    shown = [line.split()[:3:2] for line in output.splitlines() if " document " in line]
    assert shown == [[x.task, f"{x.document:,}"] for row in rows.origins_at(11) for x in row]
    assert "began at step 8" in cli("preview", "--model_dir=run", "--step=3")[2]
    assert "doesn't go with" in cli("preview", "--model_dir=run", "--step=11", "--seed=1")[2]


def test_a_newer_or_damaged_record_is_refused(launch, tmp_path):
    launch("run")
    for text, message in (json.dumps({"format_version": 99}), "newer"), ("{", "damaged"):
        (tmp_path / "run" / t5x_record.FILE_NAME).write_text(text)
        with pytest.raises(sv.DataError, match=message):
            launch("run", 4)
