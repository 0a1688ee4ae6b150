"""Many Stages, many caches and large caches: the shares, the memory, the open files and the scratch folder."""

import collections
import os
import random
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import seqio_vocabs as sv
from seqio_vocabs.cache.store import mapping, scratch, scratch_folder
from seqio_vocabs.deterministic import layout
from tests import texts
from tests.cache.helpers import ENVIRONMENT
from tests.deterministic.corpus import BOTH, LM, WORDS
from tests.helpers import build_caches, demo, forget_registrations

pytestmark = [pytest.mark.xdist_group("long runs"), pytest.mark.filterwarnings("ignore::UserWarning")]
# By name, how many documents a cache has, and their fewest and most words.
CACHES = {"long": (400, 300, 900), "short": (9000, 5, 40), "twin": (9000, 5, 40)}


@pytest.fixture(scope="module")
def caches(tmp_path_factory):
    folder = tmp_path_factory.mktemp("long_runs")
    for name, (count, fewest, most) in CACHES.items():
        rng = random.Random(name)
        records = ({"text": " ".join(rng.choices(WORDS, k=rng.randint(fewest, most)))} for _ in range(count))
        sv.add_task(name, {"train": str(texts.write_jsonl(folder / f"{name}.jsonl", records))}, demo(), "lm")
    build_caches(folder, "--min_shards=2")
    forget_registrations()
    return folder


@pytest.fixture(autouse=True)
def own_scratch_folder(tmp_path, monkeypatch):
    """Every result is kept, as for a large cache."""
    monkeypatch.setenv("SEQIO_VOCABS_SCRATCH", str(tmp_path / "scratch"))
    monkeypatch.setattr(scratch, "_MANY_DOCUMENTS", 1)
    monkeypatch.setattr(scratch_folder, "_BYTES_BETWEEN_TRIMS", 1 << 18)
    return tmp_path / "scratch"


def tokens_by_task(rows, steps):
    counts = collections.Counter()
    for step in steps:
        batch = rows.batch(step)
        for task, weights in zip(batch["task_index"], batch["decoder_loss_weights"], strict=True):
            counts[rows.task_names[task]] += int(weights.sum())
    return counts


@pytest.mark.parametrize("packing", [None, "best_fit", "sequential", "concat"])
def test_the_shares_of_tokens_hold_across_a_change_of_length(caches, packing):
    def opened(*stages):
        mix = {caches / "long": 1, caches / "short": 1}
        return sv.open_dataset(mix, {"targets": 64}, packing=packing, batch_size=16, tags=True, stages=stages)

    half = next(step for step in range(0, 2000, 10) if opened().progress(step)["long"]["epochs"] > 0.5)
    longer = sv.Stage(half, lengths={"targets": 2048})
    end = next(step for step in range(half, 2000, 2) if opened(longer).progress(step)["long"]["epochs"] > 0.95)
    # The second Stage begins a new schedule inside the remainder.
    rows = opened(longer, sv.Stage((half + end) // 2, rates={"long": 1.001, "short": 1}))
    for steps in range(half, end), range(end, end + 300 if packing is None else end + 20):
        counts = tokens_by_task(rows, steps)
        assert counts["long"] / counts.total() == pytest.approx(0.5, abs=0.04)


def test_a_list_of_caches_is_weighed_by_what_is_not_excluded(caches):
    stage = sv.Stage(0, exclude={"twin": [number for number in range(9000) if number % 10]})
    rows = sv.open_dataset([caches / "short", caches / "twin"], LM, batch_size=16, stages=[stage])
    progress = rows.progress(1000)
    assert progress["twin"]["epochs"] == pytest.approx(progress["short"]["epochs"], rel=0.02)


@pytest.mark.parametrize(
    "options",
    [
        {"packing": "best_fit", "shuffle": "blocks"},
        {"packing": "best_fit", "max_segments": 3},
        {"packing": "sequential"},
        {"packing": "concat", "max_segments": 3},
        {"packing": None},
        {"objective": "prefix_lm"},
        {"objective": "span_corruption"},
    ],
)
def test_the_rows_do_not_depend_on_the_size_of_the_pieces(caches, options, own_scratch_folder, monkeypatch):
    def batches():
        lengths = BOTH if "objective" in options else LM
        stage = sv.Stage(20, lengths={name: 2 * length for name, length in lengths.items()}, exclude={"short": [5]})
        rows = sv.open_dataset(caches / "short", lengths, batch_size=16, stages=[stage], **options)
        return [batch["decoder_target_tokens"].tolist() for batch in rows.read_steps(0, 200)]

    at_once = batches()
    shutil.rmtree(own_scratch_folder)
    monkeypatch.setattr(mapping, "PIECE", 701)
    monkeypatch.setattr(layout, "_SORTED_AT_ONCE", 1000)
    assert batches() == at_once


def with_stages(caches, count):
    stages = [sv.Stage(number, lengths={"targets": 64 + number}) for number in range(1, count + 1)]
    return sv.open_dataset(caches / "short", {"targets": 64}, batch_size=2, stages=stages)


def mapped_files(folder):
    return [line.split()[5] for line in Path("/proc/self/maps").read_text().splitlines() if str(folder) in line]


def test_past_stages_are_neither_held_nor_kept_nor_computed_again(caches, own_scratch_folder, monkeypatch):
    rows = with_stages(caches, 150)
    last, progress = rows.batch(150)["decoder_target_tokens"], rows.progress(151)
    assert len({os.path.dirname(path) for path in mapped_files(own_scratch_folder)}) <= 14
    assert len({file.parent for file in own_scratch_folder.rglob("*.array")}) < 80
    with monkeypatch.context() as patched:
        patched.setattr(scratch.Kept, "_compute_alone", None)
        again = with_stages(caches, 150)
        assert np.array_equal(again.batch(150)["decoder_target_tokens"], last) and again.progress(151) == progress
    # Without the arrays, the whole chain is computed again, from its start.
    for file in own_scratch_folder.rglob("*.array"):
        file.unlink()
    assert np.array_equal(with_stages(caches, 150).batch(150)["decoder_target_tokens"], last)


def test_the_bound_spares_what_a_process_holds_and_the_users_own_files(caches, own_scratch_folder, monkeypatch):
    def arrays():
        return set(map(str, own_scratch_folder.glob("*/*/*.array")))

    def in_another_process(name, **settings):
        program = "from seqio_vocabs.cache.store import scratch; scratch._MANY_DOCUMENTS = 1; import seqio_vocabs as sv"
        program += f"\nsv.open_dataset({str(caches / name)!r}, {LM}).batch(0, 4)"
        settings["SEQIO_VOCABS_SCRATCH"] = str(own_scratch_folder)
        subprocess.run([sys.executable, "-c", program], env=ENVIRONMENT | settings, check=True)

    in_another_process("twin")
    unused = arrays()
    (rows := sv.open_dataset(caches / "short", LM)).batch(0, 4)
    held = arrays() - unused
    (left_by_a_kill := Path(min(held)).with_name("0.partial")).write_text("half")
    (notes := own_scratch_folder / "mine" / "notes").mkdir(parents=True)
    in_another_process("long", SEQIO_VOCABS_SCRATCH_GB="0.00001")
    assert unused and held and arrays() & (held | unused) == held
    assert notes.exists() and not left_by_a_kill.exists()
    del rows


def test_many_caches_keep_no_file_open(caches, tmp_path):
    before = len(os.listdir("/proc/self/fd"))
    opened = [sv.open_dataset(caches / "short", {"targets": length}) for length in range(64, 84)]
    for rows in opened:
        rows.batch(0, 4)
    assert len(mapped_files(tmp_path)) > 100 and len(os.listdir("/proc/self/fd")) <= before + 2


def test_a_scratch_folder_that_cannot_be_written(caches, own_scratch_folder):
    expected = with_stages(caches, 3).batch(9)["decoder_target_tokens"]
    shutil.rmtree(own_scratch_folder)
    own_scratch_folder.write_text("a file")
    with pytest.warns(UserWarning, match="Set SEQIO_VOCABS_SCRATCH"):
        assert np.array_equal(with_stages(caches, 3).batch(9)["decoder_target_tokens"], expected)
