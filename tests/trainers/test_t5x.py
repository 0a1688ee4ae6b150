"""Real T5X on the CPU, from the Gin files that docs/t5x.md shows."""

import importlib.util
import itertools
import json
import re
from pathlib import Path

import pytest
import tensorflow as tf

from tests import samples, texts
from tests.helpers import DEMO_MODEL, run_python

pytestmark = [
    pytest.mark.t5x,
    pytest.mark.skipif(not importlib.util.find_spec("t5x"), reason="t5x can't be imported; see docs/t5x.md"),
]

TINY = """
from __gin__ import dynamic_registration
from t5x.examples.{folder} import network
network.{config}:
  emb_dim = 16
  num_heads = 2
  head_dim = 8
  mlp_dim = 32
  dtype = 'float32'
"""
TRAIN = """
from __gin__ import dynamic_registration
import __main__ as train_script
from t5x import utils
include 't5x/configs/runs/pretrain.gin'
train_script.train:
  eval_period = 10
  eval_steps = 1
  random_seed = 0
utils.SaveCheckpointConfig.period = 20
utils.SaveCheckpointConfig.save_dataset = True
utils.RestoreCheckpointConfig.restore_dataset = True
train/utils.DatasetConfig.seed = 1
utils.create_learning_rate_scheduler.factors = 'constant'
utils.create_learning_rate_scheduler.base_learning_rate = 0.1
"""
MODELS = {
    "encoder_decoder": (
        "include 't5x/examples/t5/t5_1_1/tiny.gin'",
        TINY.format(folder="t5", config="T5Config"),
        "t5",
        "span_corruption",
        {"inputs": 32, "targets": 16},
    ),
    "decoder_only": (
        "include '{root}/t5x/examples/decoder_only/models/base.gin'",
        TINY.format(folder="decoder_only", config="TransformerConfig") + "  num_layers = 1\n",
        "qwen",
        "lm",
        {"targets": 16},
    ),
}


def _losses(model_dir, tag="loss"):
    events = itertools.chain(*map(tf.compat.v1.train.summary_iterator, map(str, model_dir.glob("train/events*"))))
    return {e.step: float(tf.make_ndarray(v.tensor)) for e in events for v in e.summary.value if v.tag == tag}


@pytest.mark.parametrize("model", MODELS)
def test_train_resume_infer_and_evaluate(tmp_path, model):
    include, tiny, vocabulary, objective, lengths = MODELS[model]
    records = [{"text": text, "inputs": text[:20], "targets": text[20:30]} for text in texts.english()[:8]]
    data = dict.fromkeys(("train", "validation", "test"), texts.write_jsonl(tmp_path / "a.jsonl", records))
    tokenizer = f"TOKENIZER = {DEMO_MODEL!r}"
    if vocabulary == "qwen":
        tokenizer = f"TOKENIZER = {str(samples.path('qwen'))!r}\nseqio_vocabs.load.encoding = 'qwen2'"

    def run(script, run_config, objective, **macros):
        ours = f"t5x/{model}", f"vocabularies/{vocabulary}", f"objectives/{objective}"
        macros = {"TASK_NAME": "mine", "DATA": data, "DROPOUT_RATE": 0.0, "BATCH_SIZE": 4} | macros
        lines = [*(f"include 'seqio_vocabs/configs/{name}.gin'" for name in ours), tokenizer]
        lines += [f"{name} = {value!r}" for name, value in macros.items()]
        files, root = [], Path(importlib.util.find_spec("t5x").origin).parents[1]
        for index, text in enumerate([include.format(root=root), tiny, run_config, "\n".join(lines)]):
            (tmp_path / f"{index}.gin").write_text(text)
            files.append(f"--gin_file={index}.gin")
        run_python("-m", f"t5x.{script}", *files, cwd=tmp_path)

    def train(folder, steps):
        settings = {"MODEL_DIR": str(tmp_path / folder), "TRAIN_STEPS": steps, "TASK_FEATURE_LENGTHS": lengths}
        run("train", TRAIN, objective, **settings)
        return _losses(tmp_path / folder)

    whole = train("whole", 40)
    assert whole[40] < 0.9 * whole[10]
    assert max(train("resumed", 20)) == 20
    # The same loss shows that the resumed run got the same batches.
    assert train("resumed", 40) == pytest.approx(whole, rel=1e-5)

    settings = {"CHECKPOINT_PATH": str(tmp_path / "whole" / "checkpoint_40")}
    settings["TASK_FEATURE_LENGTHS"] = {"inputs": 24, "targets": 12}
    small = "from __gin__ import dynamic_registration\nfrom t5x import utils\ninclude 't5x/configs/runs/{}.gin'\n"
    small += "utils.DatasetConfig.batch_size = 4\n"
    run("infer", small.format("infer"), "text_to_text", INFER_OUTPUT_DIR=str(tmp_path / "infer"), **settings)
    (output,) = (tmp_path / "infer").glob("mine-predict.jsonl*00001")
    predictions = list(map(json.loads, output.read_text().splitlines()))
    assert [row["inputs"]["inputs_pretokenized"] for row in predictions] == [record["inputs"] for record in records]
    assert all(isinstance(row["prediction"], str) for row in predictions)
    run("eval", small.format("eval"), "text_to_text", EVAL_OUTPUT_DIR=str(tmp_path / "eval"), **settings)
    assert re.search(r'"exact_match": \d', next((tmp_path / "eval").rglob("mine-metrics.jsonl")).read_text())

    texts.write_jsonl(tmp_path / "a.jsonl", [{"inputs": record["inputs"]} for record in records])
    settings |= {"seqio_vocabs.TextToText.targets_optional": True, "INFER_OUTPUT_DIR": str(tmp_path / "bare")}
    run("infer", small.format("infer"), "text_to_text", **settings)
    (output,) = (tmp_path / "bare").glob("mine-predict.jsonl*00001")
    bare = list(map(json.loads, output.read_text().splitlines()))
    assert [row["prediction"] for row in bare] == [row["prediction"] for row in predictions]
