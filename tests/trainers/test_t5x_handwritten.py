"""Real T5X on hand-written Tasks: a stream that is killed, and a deterministic Mixture through a Stage and a fork."""

import collections
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from tests import texts
from tests.helpers import DEMO_MODEL, ROOT, run_python
from tests.trainers import test_t5x, test_t5x_deterministic

pytestmark = test_t5x.pytestmark

TASKS = f"""
import functools, seqio, seqio_vocabs as sv, tensorflow as tf
from tests.helpers import t5_preprocessors

t5, vocabulary = t5_preprocessors(), sv.load({DEMO_MODEL!r}, extra_ids=100)
features = dict.fromkeys(("inputs", "targets"), seqio.Feature(vocabulary))


def add(name, fields, before, after=()):
    steps = [seqio.map_over_dataset(fields), *before, seqio.preprocessors.tokenize, seqio.CacheDatasetPlaceholder()]
    steps += [*after, seqio.preprocessors.append_eos_after_trim]
    seqio.TaskRegistry.add(name, seqio.TextLineDataSource({{"train": name + ".txt"}}), features, steps)


glue = functools.partial(t5.glue, benchmark_name="cola", label_names=["no", "yes"])
add("glue", lambda line: {{"sentence": line, "label": 1, "idx": 0}}, [glue])
add("squad", lambda x: {{"question": x, "context": "kelp", "id": "", "answers": {{"text": x[None]}}}}, [t5.squad])
add("spans", lambda line: {{"targets": line}}, [], [t5.span_corruption])
seqio.MixtureRegistry.add("mixed", ["glue", "squad", "spans"], default_rate=1)
seqio.MixtureRegistry.add("supervised", ["glue", "squad"], default_rate=1)
"""
RUN = """
from __gin__ import dynamic_registration
import __main__ as train_script
import my_tasks
import seqio_vocabs
import spy
from t5x import utils
include 't5x/configs/runs/pretrain.gin'
include 'seqio_vocabs/configs/t5x/encoder_decoder.gin'
train_script.train:
  eval_period = 10
  random_seed = 0
utils.SaveCheckpointConfig.period = 20
VOCABULARY = @seqio_vocabs.load()
seqio_vocabs.load.source = {model!r}
seqio_vocabs.load.extra_ids = 100
TASK_FEATURE_LENGTHS = {{'inputs': 48, 'targets': 16}}
DROPOUT_RATE = 0.0
BATCH_SIZE = 4
"""
STAGED = """
include 'seqio_vocabs/configs/t5x/deterministic.gin'
longer/seqio_vocabs.Stage:
  step = 33
  batch_size = 6
  lengths = {'inputs': 64, 'targets': 24}
  restart = ['spans']
seqio_vocabs.DeterministicDataset.stages = [@longer/seqio_vocabs.Stage()]
"""
# Writes down the examples that the model gets at each step, and can kill the run at one.
SPY = """
import json, os, signal
import numpy as np
from t5x import trainer

def spied(self, batches, num_steps, start_step, train=trainer.BaseTrainer.train):
    def logged():
        for step in range(start_step, start_step + num_steps):
            if step == int(os.environ.get("KILL_AT", -1)):
                os.kill(os.getpid(), signal.SIGKILL)
            batch = next(batches)
            names = "encoder_input_tokens", "encoder_segment_ids"
            ids, segments = (np.asarray(batch[name].addressable_data(0)) for name in names)
            examples = [row[at == n].tolist() for row, at in zip(ids, segments) for n in range(1, at.max() + 1)]
            with open(os.environ["LOG"], "a") as log:
                print(json.dumps([step, batch["encoder_input_tokens"].shape, examples]), file=log)
            yield batch
    return train(self, logged(), num_steps, start_step=start_step)

trainer.BaseTrainer.train = spied
"""


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    words = sorted({word for text in texts.english() for word in text.split() if word.isalpha()})
    rng = np.random.default_rng(0)
    for name, count in ("glue", 3), ("squad", 3), ("spans", 20):
        Path(f"{name}.txt").write_text("\n".join(" ".join(rng.choice(words, count)) for _ in range(1500)))
    include, tiny, *_ = test_t5x.MODELS["encoder_decoder"]
    files = {"0.gin": include, "1.gin": tiny, "2.gin": RUN.format(model=DEMO_MODEL), "staged.gin": STAGED}
    for name, text in (files | {"my_tasks.py": TASKS, "spy.py": SPY}).items():
        Path(name).write_text(text)


def command(name, mixture, steps, *flags):
    macros = {"MODEL_DIR": str(Path(name).absolute()), "TRAIN_STEPS": steps, "MIXTURE_OR_TASK_NAME": mixture}
    settings = [*(f"--gin.{macro}={value!r}" for macro, value in macros.items()), "--seqio_additional_cache_dirs=cache"]
    return ["-m", "t5x.train", *(f"--gin_file={n}.gin" for n in range(3)), *settings, *flags]


def run(arguments, log, **more):
    env = os.environ | {"PYTHONPATH": os.pathsep.join([str(ROOT), *sys.path]), "LOG": log} | more
    return subprocess.run([sys.executable, *arguments], env=env, capture_output=True, text=True, timeout=500)


def got(log, steps):
    """By step, the batch's shape and the inputs of its examples, from all hosts."""
    found = collections.defaultdict(list)
    for step, shape, examples in map(json.loads, Path(log).read_text().splitlines()):
        if step in steps:
            found[step, tuple(shape)] += map(tuple, examples)
    return found


def assert_none_twice(*logs):
    examples = [example for log in logs for batch in log.values() for example in batch]
    assert len(set(examples)) == len(examples) > 150


def test_a_stream_without_a_validation_split_goes_on_after_a_kill():
    arguments = command("run", "supervised", 40)
    killed = run(arguments, "killed.log", KILL_AT="27")
    assert killed.returncode == -9, killed.stderr[-3000:]
    resumed = run(arguments, "resumed.log")
    assert resumed.returncode == 0, resumed.stderr[-3000:]
    assert got("killed.log", range(20, 27)) == got("resumed.log", range(27))
    assert_none_twice(got("killed.log", range(20)), got("resumed.log", range(40)))


def test_a_mixture_is_killed_stops_at_a_stage_on_two_hosts_goes_on_and_is_forked():
    for lengths in "inputs=48,targets=16", "inputs=64,targets=24":
        flags = "--module_import=my_tasks", "--output_cache_dir=cache", f"--lengths={lengths}", "--workers=1"
        run_python("-m", "seqio_vocabs", "cache", *flags)
    arguments = command("run", "mixed", 50, "--gin_file=staged.gin")
    killed = run(arguments, "killed.log", KILL_AT="27")
    assert killed.returncode == -9, killed.stderr[-3000:]
    code = f"from {test_t5x_deterministic.__name__} import on_two_hosts; on_two_hosts({arguments})"
    run_python("-c", code, isolated=True, timeout=500)
    assert Path("run/checkpoint_33").exists() and not Path("run/checkpoint_40").exists()
    shutil.copytree("run", "changed")
    last = run(arguments, "last.log")
    assert last.returncode == 0 and "UserWarning: Task spans has a random" not in last.stderr, last.stderr[-3000:]
    logs = got("killed.log", range(20)), got("two.log", range(50)), got("last.log", range(50))
    shapes = [(step, (4, 48) if step < 33 else (6, 64)) for step in range(50)]
    assert sorted(key for log in logs for key in log) == shapes
    assert_none_twice(*logs)

    Path("cool.gin").write_text("include 'seqio_vocabs/configs/t5x/cool_down.gin'\nCOOL_DOWN_STEP = 33\n")
    fork = (
        "--gin_file=staged.gin",
        "--gin_file=cool.gin",
        f"--gin.INITIAL_CHECKPOINT_PATH='{Path.cwd()}/run/checkpoint_33'",
    )
    cooled = run(command("fork", "mixed", 53, *fork), "fork.log")
    assert cooled.returncode == 0, cooled.stderr[-3000:]
    assert got("fork.log", range(50)) == logs[2]
    # T5X's schedule is 0.01 here, and it reports the mean over ten steps.
    assert test_t5x._losses(Path("fork"), "learning_rate") == pytest.approx({43: 0.00775, 53: 0.00275}, rel=1e-3)

    Path("staged.gin").write_text(STAGED.replace("step = 33", "step = 30"))
    refused = run(command("changed", "mixed", 50, "--gin_file=staged.gin"), "refused.log")
    assert "at_33/seqio_vocabs.Stage:\n  step = 33\n  batch_size = 6\n" in refused.stderr, refused.stderr[-3000:]
    assert "stages = [@longer/seqio_vocabs.Stage(), @at_33/seqio_vocabs.Stage()]" in refused.stderr
