"""Real T5X on a deterministic Mixture: killed, resumed, resumed on two hosts, and fine-tuned."""

import collections
import importlib.util
import json
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest

from tests import test_t5x, texts
from tests.data.helpers import DEMO_MODEL, run_python

pytestmark = test_t5x.pytestmark

TASKS = f"""
include 'seqio_vocabs/configs/vocabularies/llama.gin'
include 'seqio_vocabs/configs/mixture.gin'
TOKENIZER = {DEMO_MODEL!r}
MIXTURE_NAME = 'mine'
TASKS = [(@a/seqio_vocabs.add_task(), 3), (@b/seqio_vocabs.add_task(), 1)]
seqio_vocabs.add_task.objective = 'lm'
a/seqio_vocabs.add_task.name = 'a'
a/seqio_vocabs.add_task.source = {{'train': 'a.jsonl', 'validation': 'a.jsonl'}}
b/seqio_vocabs.add_task.name = 'b'
b/seqio_vocabs.add_task.source = {{'train': 'b.jsonl', 'validation': 'b.jsonl'}}
"""
RUN = """
from __gin__ import dynamic_registration
import __main__ as train_script
import spy
from t5x import utils
include 't5x/configs/runs/{run}.gin'
train_script.train:
  eval_period = 10
  random_seed = 0
  train_eval_dataset_cfg = None
  infer_eval_dataset_cfg = None
utils.SaveCheckpointConfig.period = 20
utils.create_learning_rate_scheduler.factors = 'constant'
utils.create_learning_rate_scheduler.base_learning_rate = 0.1
"""
OURS = """
include 'seqio_vocabs/configs/t5x/pretrained.gin'
include 'tasks.gin'
include 'seqio_vocabs/configs/t5x/deterministic.gin'
TASK_FEATURE_LENGTHS = {'targets': 32}
DROPOUT_RATE = 0.0
BATCH_SIZE = 4
"""
# Writes down each batch that T5X gets, and can kill the run at one.
SPY = """
import json, os, signal, time
from seqio_vocabs.deterministic.batches import Batches

def spied(self, take=Batches.__next__):
    step, batch = self.step, take(self)
    while step == int(os.environ.get("KILL_AT", -1)):
        if os.path.exists(os.environ["LOG"].removesuffix(".log") + "/checkpoint_20"):
            os.kill(os.getpid(), signal.SIGKILL)
        time.sleep(0.1)
    with open(os.environ["LOG"], "a") as log:
        print(json.dumps([step, self._shard_info.index, batch["decoder_target_tokens"].tolist()]), file=log)
    return batch

Batches.__next__ = spied
"""


def command(name, steps, *flags, run="pretrain"):
    root = Path(importlib.util.find_spec("t5x").origin).parents[1]
    include, tiny, *_ = test_t5x.MODELS["decoder_only"]
    for index, text in enumerate([include.format(root=root), tiny, RUN.format(run=run), OURS]):
        Path(f"{index}.gin").write_text(text)
    settings = f"--gin.MODEL_DIR='{Path(name).absolute()}'", f"--gin.TRAIN_STEPS={steps}", *flags
    return [
        "-m",
        "t5x.train",
        *(f"--gin_file={n}.gin" for n in range(4)),
        "--seqio_additional_cache_dirs=cache",
        *settings,
    ]


def train(name, steps, *flags, run="pretrain"):
    run_python(*command(name, steps, *flags, run=run), env={"LOG": f"{name}.log"})
    return test_t5x._losses(Path(name))


def batches(name):
    """By step, the global batch that a run got last."""
    parts = collections.defaultdict(dict)
    for step, host, rows in map(json.loads, Path(f"{name}.log").read_text().splitlines()):
        parts[step][host] = rows
    return {step: [row for host in sorted(own) for row in own[host]] for step, own in parts.items()}


def on_two_hosts(arguments):
    flags = "--multiprocess_gpu", "--coordinator_address=127.0.0.1:8476", "--process_count=2"
    env = os.environ | {"LOG": "two.log", "JAX_CPU_COLLECTIVES_IMPLEMENTATION": "gloo"}
    hosts = [subprocess.Popen([sys.executable, *arguments, *flags, f"--process_index={n}"], env=env) for n in range(2)]
    try:
        while None in (codes := [host.poll() for host in hosts]) and not any(codes):
            time.sleep(0.2)
        sys.exit(codes != [0, 0])
    finally:
        for host in hosts:
            host.kill()


def test_a_mixture_is_killed_resumed_and_fine_tuned(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, documents in ("a", texts.english()[:8]), ("b", texts.source_code()[:2]):
        texts.write_jsonl(tmp_path / f"{name}.jsonl", documents)
    Path("tasks.gin").write_text(TASKS)
    Path("spy.py").write_text(SPY)
    assert (
        cli("cache", "--gin_file=tasks.gin", "--output_cache_dir=cache", "--pipeline_options=--runner=FnApiRunner")[0]
        == 0
    )
    losses, whole = train("whole", 40), batches("whole")
    assert losses[40] < 0.9 * losses[10]

    env = os.environ | {"LOG": "killed.log", "KILL_AT": "27"}
    assert subprocess.run([sys.executable, *command("killed", 40)], env=env, capture_output=True).returncode == -9
    shutil.copytree("killed", "two")
    assert train("killed", 40) == pytest.approx(losses, rel=1e-5)
    assert batches("killed") == whole

    code = f"from {__name__} import on_two_hosts; on_two_hosts({command('two', 40)})"
    run_python("-c", code, isolated=True, timeout=500)
    assert batches("two") == {step: batch for step, batch in whole.items() if step >= 20}
    assert test_t5x._losses(Path("two"))[40] == pytest.approx(losses[40], rel=1e-3)

    start = f"--gin.INITIAL_CHECKPOINT_PATH='{tmp_path}/whole/checkpoint_40'"
    for steps in 60, 70:
        assert max(train("tuned", steps, start, run="finetune")) == steps
    assert batches("tuned").items() >= {step: whole[step] for step in range(30)}.items() and max(batches("tuned")) < 35
