"""Real T5X learns a few answers by heart, and gives them under infer_eval, t5x.eval and t5x.infer."""

import importlib.util
import json
from pathlib import Path

from tests import texts
from tests.helpers import DEMO_MODEL, run_python
from tests.trainers import test_t5x

pytestmark = test_t5x.pytestmark
ANSWERS = {"crab": "sand", "the weed": "low tide", "a rock pool": "water", "shell": "the shore"}
# ChatML's end of turn isn't this vocabulary's EOS.
SHARED = f"""
include 'seqio_vocabs/configs/t5x/decoder_only.gin'
include 'seqio_vocabs/configs/vocabularies/llama.gin'
TOKENIZER = {DEMO_MODEL!r}
seqio_vocabs.load.extra_tokens = ['<|im_start|>', '<|im_end|>']
seqio_vocabs.Chat.template = 'chatml'
seqio_vocabs.Prompts.template = 'chatml'
TASK_NAME = 'mine'
DATA = {{'train': 'a.jsonl', 'validation': 'a.jsonl', 'test': 'a.jsonl'}}
DROPOUT_RATE = 0.0
"""
TRAIN = """
from __gin__ import dynamic_registration
import __main__ as train_script
from t5x import utils
include 't5x/configs/runs/pretrain.gin'
include 'shared.gin'
include 'seqio_vocabs/configs/objectives/chat.gin'
include 'seqio_vocabs/configs/t5x/infer_eval.gin'
PROMPTS = 'a.jsonl'
PROMPT_LENGTHS = {'inputs': 32, 'targets': 8}
TASK_FEATURE_LENGTHS = {'targets': 40}
BATCH_SIZE = 8
TRAIN_STEPS = 600
train_script.train.eval_period = 600
train_script.train.random_seed = 0
train_script.train.train_eval_dataset_cfg = None
utils.SaveCheckpointConfig.period = 600
utils.create_learning_rate_scheduler.factors = 'constant'
utils.create_learning_rate_scheduler.base_learning_rate = 0.02
"""
GENERATE = """
from __gin__ import dynamic_registration
from t5x import utils
include 't5x/configs/runs/{script}.gin'
include 'shared.gin'
include 'seqio_vocabs/configs/objectives/prompts.gin'
include 'seqio_vocabs/configs/t5x/generate.gin'
TASK_FEATURE_LENGTHS = {{'inputs': 32, 'targets': 8}}
utils.DatasetConfig.batch_size = 4
"""


def test_a_model_that_has_learnt_the_answers_gives_them(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    turns = ([{"role": "user", "content": x}, {"role": "assistant", "content": y}] for x, y in ANSWERS.items())
    texts.write_jsonl(tmp_path / "a.jsonl", [{"messages": messages} for messages in turns])
    include, tiny, *_ = test_t5x.MODELS["decoder_only"]
    Path("model.gin").write_text(include.format(root=Path(importlib.util.find_spec("t5x").origin).parents[1]))
    Path("tiny.gin").write_text(tiny.replace("emb_dim = 16", "emb_dim = 32"))
    Path("shared.gin").write_text(SHARED)

    def run(script, text, **folders):
        Path("run.gin").write_text(text + "".join(f"{x} = '{tmp_path / path}'\n" for x, path in folders.items()))
        run_python("-m", f"t5x.{script}", *(f"--gin_file={name}.gin" for name in ("model", "tiny", "run")))

    def exact_match(folder, task):
        return json.loads(next(Path(folder).rglob(f"{task}-metrics.jsonl")).read_text().splitlines()[-1])["exact_match"]

    run("train", TRAIN, MODEL_DIR="model")
    assert exact_match("model", "answers") == 100
    run("eval", GENERATE.format(script="eval"), CHECKPOINT_PATH="model/checkpoint_600", EVAL_OUTPUT_DIR="eval")
    assert exact_match("eval", "mine") == 100
    texts.write_jsonl(tmp_path / "a.jsonl", [{"prompt": question} for question in ANSWERS])
    run("infer", GENERATE.format(script="infer"), CHECKPOINT_PATH="model/checkpoint_600", INFER_OUTPUT_DIR="infer")
    lines = next(Path("infer").glob("mine-predict.jsonl*00001")).read_text().splitlines()
    assert [json.loads(line)["prediction"].strip() for line in lines] == list(ANSWERS.values())
