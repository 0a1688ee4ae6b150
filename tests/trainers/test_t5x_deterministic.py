"""Real T5X on a deterministic Mixture: killed, resumed, on two hosts, fine-tuned, changed halfway and forked."""

import collections
import importlib.util
import json
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest

import seqio_vocabs as sv
from tests import texts
from tests.helpers import DEMO_MODEL, run_python
from tests.trainers import test_t5x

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
  stats_period = 10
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
        print(json.dumps([step, self._shard_info[0], batch["decoder_target_tokens"].tolist()]), file=log)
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


def on_two_hosts(arguments, second_only=()):
    flags = "--multiprocess_gpu", "--coordinator_address=127.0.0.1:8476", "--process_count=2"
    env = os.environ | {"LOG": "two.log", "JAX_CPU_COLLECTIVES_IMPLEMENTATION": "gloo"}
    commands = ([sys.executable, *arguments, *flags, f"--process_index={n}", *second_only * n] for n in range(2))
    hosts = [subprocess.Popen(command, env=env) for command in commands]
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
    assert cli("cache", "--gin_file=tasks.gin", "--output_cache_dir=cache", "--workers=1")[0] == 0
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
    # It is the same data, so it goes on at the checkpoint's place.
    assert min(tuned := batches("tuned")) == 40 and not [x for x in range(40, 70) if tuned[x] == whole[x - 40]]


def test_hosts_that_read_other_caches_stop_before_the_first_step(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("tasks.gin").write_text(TASKS)
    Path("spy.py").write_text(SPY)
    texts.write_jsonl(tmp_path / "b.jsonl", texts.source_code()[:2])
    for folder, count in ("stale", 7), ("cache", 8):
        texts.write_jsonl(tmp_path / "a.jsonl", texts.english()[:count])
        assert cli("cache", "--gin_file=tasks.gin", f"--output_cache_dir={folder}", "--workers=1")[0] == 0
    arguments = command("two", 10), ["--seqio_additional_cache_dirs=stale"]
    with pytest.raises(AssertionError, match=r"Host 1 has other data than host 0.*stale"):
        run_python("-c", f"from {__name__} import on_two_hosts; on_two_hosts{arguments}", isolated=True, timeout=500)
    assert not Path("two.log").exists()


# Each id stands once in the three corpora, so a batch shows which tokens it has.
FIRST_ID, TOKENS = 3000, {"a": 3000, "b": 9000, "c": 9000}
NUMBERED = f"""
include 'seqio_vocabs/configs/vocabularies/llama.gin'
include 'seqio_vocabs/configs/mixture.gin'
TOKENIZER = {DEMO_MODEL!r}
seqio_vocabs.load.extra_ids = 24000
MIXTURE_NAME = 'mine'
TASKS = [(@a/seqio_vocabs.add_task(), 3), (@b/seqio_vocabs.add_task(), 1)]
seqio_vocabs.add_task.objective = 'tokens'
a/seqio_vocabs.add_task.name = 'a'
a/seqio_vocabs.add_task.source = {{'train': 'a.jsonl', 'validation': 'held_a.jsonl'}}
b/seqio_vocabs.add_task.name = 'b'
b/seqio_vocabs.add_task.source = {{'train': 'b.jsonl', 'validation': 'held_b.jsonl'}}
"""
# After a BOS, every token is a target.
MORE = """
from __gin__ import dynamic_registration
import __main__ as train_script
import seqio_vocabs
from t5x import utils
seqio_vocabs.DecoderFeatureConverter.start = 'bos'
utils.SaveCheckpointConfig.period = 10
train_script.train.train_eval_dataset_cfg = @train_eval/utils.DatasetConfig()
train_script.train.eval_steps = 2
"""
LONGER = """
BATCH_SIZE = 8
TASK_FEATURE_LENGTHS = {'targets': 48}
longer/seqio_vocabs.Stage.step = 30
longer/seqio_vocabs.Stage.batch_size = 8
longer/seqio_vocabs.Stage.lengths = {'targets': 48}
corpus/seqio_vocabs.Stage.step = 35
corpus/seqio_vocabs.Stage.rates = {'a': 2, 'b': 1, 'cache/c': 1}
skip/seqio_vocabs.Stage.step = 44
skip/seqio_vocabs.Stage.skip_steps = 3
STAGES = [@longer/seqio_vocabs.Stage(), @corpus/seqio_vocabs.Stage(), @skip/seqio_vocabs.Stage()]
seqio_vocabs.DeterministicDataset.stages = %STAGES
"""
COOLER = """
cool/seqio_vocabs.Stage.step = 40
cool/seqio_vocabs.Stage.rates = {'b': 1, 'c': 3}
STAGES = [@longer/seqio_vocabs.Stage(), @corpus/seqio_vocabs.Stage(), @cool/seqio_vocabs.Stage()]
"""


def ids_by_task(batches):
    """Each Task's ids, in the order in which they came."""
    ids = np.concatenate([np.ravel(batch) for batch in batches]) - FIRST_ID
    ends = np.cumsum(list(TOKENS.values()))
    return {
        name: ids[(end - count <= ids) & (ids < end)] for (name, count), end in zip(TOKENS.items(), ends, strict=True)
    }


def assert_once_in_each_epoch(batches):
    for name, ids in ids_by_task(batches).items():
        for start in range(0, len(ids), TOKENS[name]):
            assert len(set(epoch := ids[start : start + TOKENS[name]])) == len(epoch)


def test_a_run_goes_on_through_stages_and_a_fork_cools_down(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rng, first = np.random.default_rng(0), FIRST_ID
    for name, count in TOKENS.items():
        cuts = np.sort(rng.choice(np.arange(1, count), count // 25, replace=False))
        records = [{"input_ids": own.tolist()} for own in np.split(np.arange(first, first + count), cuts)]
        texts.write_jsonl(tmp_path / f"{name}.jsonl", records)
        texts.write_jsonl(tmp_path / f"held_{name}.jsonl", records[:9])
        first += count
    for name, text in {"tasks": NUMBERED, "more": MORE, "longer": LONGER, "cooler": COOLER}.items():
        Path(f"{name}.gin").write_text(text)
    Path("spy.py").write_text(SPY)
    caching = "cache", "--output_cache_dir=cache", "--workers=1"
    assert cli(*caching, "--gin_file=tasks.gin")[0] == 0
    flags = ("--gin_file=more.gin",)

    env = os.environ | {"LOG": "run.log", "KILL_AT": "27"}
    killed = subprocess.run([sys.executable, *command("run", 30, *flags)], env=env, capture_output=True, text=True)
    assert killed.returncode == -9, killed.stderr[-3000:]
    train("run", 30, *flags)

    corpus = (
        "--vocab",
        DEMO_MODEL,
        "--extra_ids=24000",
        "--t5_start_tokens",
        "--data=c.jsonl",
        "--objective=tokens",
        "--name=c",
    )
    assert cli(*caching, *corpus)[0] == 0
    flags += ("--gin_file=longer.gin",)
    code = f"from {__name__} import on_two_hosts; on_two_hosts({command('run', 50, *flags)})"
    run_python("-c", code, isolated=True, timeout=900)
    train("run", 60, *flags)
    got = {step: rows for step, rows in batches("run").items() if not 30 <= step < 50 and step < 60}
    got |= {step: rows for step, rows in batches("two").items() if step < 50}
    assert [np.shape(got[step]) for step in range(60)] == [(4, 32)] * 30 + [(8, 48)] * 30

    # What was skipped is what a run without the skip has at those steps.
    stages = [sv.Stage(30, batch_size=8, lengths={"targets": 48}), sv.Stage(35, rates={"a": 2, "b": 1, "cache/c": 1})]
    options = {"start": "bos", "batch_size": 4, "stages": stages}
    unskipped = sv.open_dataset({"cache/a": 3, "cache/b": 1}, {"targets": 32}, **options)
    skipped = [unskipped.batch(step)["decoder_target_tokens"] for step in range(44, 47)]
    in_order = [got[step] for step in range(60)]
    assert_once_in_each_epoch([*in_order[:44], *skipped, *in_order[44:]])
    assert len(ids_by_task(in_order)["a"]) > 2 * TOKENS["a"]
    assert not len(ids_by_task(in_order[:35])["c"]) and len(ids_by_task(in_order)["c"])
    tokens = test_t5x._losses(Path("run"), "data/tokens/b")
    assert tokens[60] == pytest.approx(len(ids_by_task(in_order)["b"]), rel=0.1)
    status, output, _ = cli("preview", "--model_dir=run", "--step=55")
    assert status == 0 and "b.jsonl" in output

    start = f"--gin.INITIAL_CHECKPOINT_PATH='{tmp_path}/run/checkpoint_40'"
    train("fork", 50, *flags, "--gin_file=cooler.gin", start, run="finetune")
    cooled = [batches("fork")[step] for step in range(40, 50)]
    assert_once_in_each_epoch([*in_order[:40], *cooled])
    counts = {name: len(ids) for name, ids in ids_by_task(cooled).items()}
    assert counts["a"] == 0 and counts["c"] / counts["b"] == pytest.approx(3, rel=0.15)
