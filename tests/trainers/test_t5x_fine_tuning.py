"""Real T5X trains a model, `carry` moves it to more words, and T5X fine-tunes it on a Gin Mixture from its caches."""

import json

import pytest

import seqio_vocabs as sv
from tests import texts
from tests.helpers import DEMO_MODEL, run_python
from tests.trainers import test_t5x

pytestmark = [*test_t5x.pytestmark, pytest.mark.filterwarnings("ignore::UserWarning")]

MODEL = (
    test_t5x.TINY.format(folder="t5", config="T5Config")
    + """
# From this width on, Adafactor keeps its state for a matrix in two vectors.
network.T5Config.emb_dim = 128
include 'seqio_vocabs/configs/t5x/encoder_decoder.gin'
include 'seqio_vocabs/configs/vocabularies/t5.gin'
TASK_FEATURE_LENGTHS = {'inputs': 32, 'targets': 16}
DROPOUT_RATE = 0.0
BATCH_SIZE = 8
"""
)
RUN = """
from __gin__ import dynamic_registration
import __main__ as train_script
from t5x import utils
include 't5x/configs/runs/{run}.gin'
train_script.train:
  eval_period = 10
  eval_steps = 1
  random_seed = 0
  use_orbax = {use_orbax}
utils.SaveCheckpointConfig.period = 100
train/utils.DatasetConfig.seed = 1
utils.create_learning_rate_scheduler.factors = 'constant'
utils.create_learning_rate_scheduler.base_learning_rate = 0.1
"""
STEPS = """
def only_checked(record):
    return record if record["checked"] else None

def with_answers(text, example=None, is_target=False):
    return [answer.decode() for answer in example["answers"]] if is_target else text.strip()

def any_answer(targets, predictions):
    right = [prediction in answers for answers, prediction in zip(targets, predictions)]
    return {"any_answer": 100 * sum(right) / len(right), "answers": sum(map(len, targets))}
"""
MIXTURE = """
from __gin__ import dynamic_registration
import my_steps
import seqio_vocabs
include 'seqio_vocabs/configs/vocabularies/t5.gin'
include 'seqio_vocabs/configs/mixture.gin'
TOKENIZER = 'extended'
MIXTURE_NAME = 'mine'
TASKS = [(@filtered/seqio_vocabs.add_task(), 1), (@templated/seqio_vocabs.add_task(), 3)]
filtered/seqio_vocabs.add_task:
  name = 'filtered'
  source = {'train': 'pairs.jsonl', 'validation': 'pairs.jsonl'}
  objective = 'text_to_text'
  preprocess = @my_steps.only_checked
templated/seqio_vocabs.add_task:
  name = 'templated'
  source = {'train': 'questions.jsonl', 'validation': 'questions.jsonl'}
  objective = @questions/seqio_vocabs.TextToText()
  keep_fields = ['answers']
questions/seqio_vocabs.TextToText:
  inputs = 'question: {question}'
  targets = '{answer}'
  postprocess_fn = @my_steps.with_answers
  metric_fns = [@my_steps.any_answer]
"""


@pytest.mark.parametrize("use_orbax", [True, False], ids=["orbax", "msgpack"])
def test_a_carried_checkpoint_is_fine_tuned_on_a_mixture_from_its_caches(cli, tmp_path, monkeypatch, use_orbax):
    monkeypatch.chdir(tmp_path)

    def train(run, task, *flags, **macros):
        parts = ["include 't5x/examples/t5/t5_1_1/tiny.gin'", RUN.format(run=run, use_orbax=use_orbax), MODEL, task]
        parts.append("\n".join(f"{name} = {value!r}" for name, value in macros.items()))
        for index, text in enumerate(parts):
            (tmp_path / f"{index}.gin").write_text(text)
        files = [f"--gin_file={index}.gin" for index in range(len(parts))]
        run_python("-m", "t5x.train", *files, *flags, f"--gin.MODEL_DIR='{tmp_path / run}'", cwd=tmp_path)
        return test_t5x._losses(tmp_path / run)

    data = dict.fromkeys(("train", "validation"), str(texts.write_jsonl(tmp_path / "a.jsonl", texts.english()[:8])))
    task = "include 'seqio_vocabs/configs/objectives/span_corruption.gin'"
    settings = {"TASK_FEATURE_LENGTHS": {"inputs": 32, "targets": 16}, "TRAIN_STEPS": 10}
    train("pretrain", task, TOKENIZER=DEMO_MODEL, TASK_NAME="first", DATA=data, **settings)

    old = sv.Tokenizer.load(DEMO_MODEL, extra_ids=100)
    new = sv.extend(old, [chr(0x6D77) + chr(0x85FB + number) for number in range(200)])
    new.save("extended")
    flags = "--old", DEMO_MODEL, "--old_options=--extra_ids=100", "--new=extended", "--output=carried"
    status, output, _ = cli("carry", "pretrain/checkpoint_10", *flags)
    layers = "token_embedder.embedding", "decoder.logits_dense.kernel"
    changed = {name for layer in layers for name in (f"target.{layer}", f"state.param_states.{layer}.v_col")}
    assert status == 0 and {word for word in output.split() if word.startswith(("target.", "state."))} == changed
    assert new.embedding_size > old.embedding_size

    # The answer is a new word, and it is right only by the last of the answers that the field keeps.
    questions = [{"question": f"what is {n}?", "answer": "海藻", "answers": ["kelp", "weed", "海藻"]} for n in range(8)]
    pairs = [{"inputs": f"say {n}", "targets": "海藻", "checked": n % 3 == 0} for n in range(12)]
    files = (
        texts.write_jsonl(tmp_path / "questions.jsonl", questions),
        texts.write_jsonl(tmp_path / "pairs.jsonl", pairs),
    )
    (tmp_path / "my_steps.py").write_text(STEPS)
    (tmp_path / "mixture.gin").write_text(MIXTURE)
    flags = "--gin_file=mixture.gin", "--output_cache_dir=cache", "--workers=1"
    run_python("-m", "seqio_vocabs", "cache", *flags, cwd=tmp_path)
    assert json.loads((tmp_path / "cache" / "filtered" / "stats.train.json").read_text())["examples"] == 4
    for file in files:
        (tmp_path / file).unlink()

    settings = {"INITIAL_CHECKPOINT_PATH": str(tmp_path / "carried" / "checkpoint_10"), "TRAIN_STEPS": 70}
    losses = train("finetune", MIXTURE, "--seqio_additional_cache_dirs=cache", USE_CACHED_TASKS=True, **settings)
    assert min(losses) == 20 and losses[70] < losses[20] / 2
    metrics = (tmp_path / "finetune" / "inference_eval" / "templated-metrics.jsonl").read_text().splitlines()
    assert json.loads(metrics[-1]) == {"step": 70, "any_answer": 100, "answers": 24}
