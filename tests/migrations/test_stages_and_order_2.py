"""Stored samples of manifest 3, order 2, state 2, T5X record 2, saved iterators 2 and the hash of `holdout`.

`write` made them when those formats were new. Never write them anew, nor change a case here.
"""

import itertools
import json
import os
import shutil
from pathlib import Path

import pytest
import seqio
import tensorflow as tf

import seqio_vocabs as sv
from seqio_vocabs.trainers import t5x_record, t5x_start
from tests.helpers import build_caches
from tests.migrations import cases_0_2
from tests.migrations.cases_0_2 import BOTH, LM, digest

pytestmark = [pytest.mark.xdist_group("order_2"), pytest.mark.filterwarnings("ignore::UserWarning")]
STORED = Path(__file__).parents[1] / "stored" / "order_2"
SAVED_AT = 14
# By name: the lengths, and the other options of `open_dataset`.
RUNS = {
    "best_fit": (LM, {"max_segments": 3}),
    "concat": (LM, {"packing": "concat", "tags": True}),
    "blocks": (LM, {"packing": "sequential", "shuffle": "blocks"}),
    "spans": (BOTH, {"objective": "span_corruption"}),
}


def register():
    cases_0_2.write_files()
    vocabulary = sv.load(f"{cases_0_2.ROOT}/tokenizer.model", extra_ids=20)
    sv.add_task("held", {"train": "a.jsonl"}, vocabulary, "lm", holdout=0.2)
    sv.add_task("steps", {"train": "a.jsonl"}, vocabulary, "lm", preprocess=[cases_0_2.cleaned, cases_0_2.Repeated()])
    seqio.set_global_cache_dirs(["cache"])


def dataset(name, **more):
    lengths, options = RUNS[name]
    stages = [
        sv.Stage(3, rates={"held": 1, "cache/steps": 2}),
        sv.Stage(6, batch_size=6, lengths={feature: length + 16 for feature, length in lengths.items()}),
        sv.Stage(9, skip_steps=2, exclude={"steps": range(0, 60, 7)}),
        sv.Stage(12, restart=["held"]),
    ]
    return sv.open_dataset("cache/held", lengths, seed=5, batch_size=4, stages=stages, **options, **more)


def write(work_folder):
    os.chdir(work_folder)
    register()
    build_caches("cache")
    samples = {}
    for name in RUNS:
        rows = dataset(name)
        state = rows.batches(start_step=SAVED_AT).get_state()
        samples[name] = {"batches": digest(rows.read_steps(0, 60)), "state": state, "repr": repr(rows)}
        Path(f"t5x/{name}").mkdir(parents=True)
        t5x_record.write(f"t5x/{name}", t5x_start.begin(rows._run, None).starts)
    digest(itertools.islice(iterator := cases_0_2.stream("steps"), SAVED_AT))
    tf.train.Checkpoint(data=iterator).write("iterators/steps")
    samples["stream"] = digest(itertools.islice(iterator, 100))
    samples["held out"] = digest(seqio.TaskRegistry.get("held").get_dataset(LM, "validation", shuffle=False))
    # These would name this machine's folder.
    for file in Path().glob("*/*/*.json"):
        file.write_text(file.read_text().replace(os.getcwd(), "/data"))
    STORED.mkdir()
    shutil.make_archive(str(STORED / "files"), "xztar", ".", owner="root", group="root")
    lines = (f' "{key}": {json.dumps(value, separators=(",", ":"))}' for key, value in samples.items())
    (STORED / "samples.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


@pytest.fixture
def stored(tmp_path, monkeypatch):
    shutil.unpack_archive(STORED / "files.tar.xz", tmp_path)
    monkeypatch.chdir(tmp_path)
    register()
    return json.loads((STORED / "samples.json").read_text())


@pytest.mark.parametrize("name", RUNS)
def test_a_runs_rows_state_and_t5x_record(stored, name):
    old, rows = dataset(name, rows_version=1), dataset(name)
    assert (digest(old.read_steps(0, 60)), repr(old)) == (stored[name]["batches"], stored[name]["repr"])
    batches = rows.batches()
    batches.set_state(stored[name]["state"])
    resumed = t5x_start.begin(rows._run, t5x_start.Restored(f"t5x/{name}", SAVED_AT, is_own=True)).rows
    rest = digest(old.read_steps(SAVED_AT, 40))
    assert digest(itertools.islice(batches, 40)) == digest(resumed.read_steps(SAVED_AT, 40)) == rest
    # Grain restores by this comparison alone.
    assert digest(rows.read_steps(SAVED_AT, 40)) != rest
    assert repr(rows) == stored[name]["repr"] and digest(rows.read_steps(SAVED_AT, 40)) == rest


def test_a_saved_iterator_and_the_held_out_records(stored):
    tf.train.Checkpoint(data=(iterator := cases_0_2.stream("steps"))).read("iterators/steps").assert_consumed()
    assert digest(itertools.islice(iterator, 100)) == stored["stream"]
    assert digest(seqio.TaskRegistry.get("held").get_dataset(LM, "validation", shuffle=False)) == stored["held out"]


def test_the_caches_fit_their_tasks_and_hold_their_tokenizer(stored, cli):
    status, output, messages = cli("cache", "--verify", "--output_cache_dir=cache")
    assert (status, output.count("verified")) == (0, 2), messages
    ids = json.loads(cli("inspect", "cache/held", "low tide", "--json")[1])["ids"]
    assert ids == seqio.SentencePieceVocabulary(f"{cases_0_2.ROOT}/tokenizer.model").encode("low tide")
