"""What the samples in stored/release_0_2/ were made from. `write` made them with release 0.2.0 (commit 211418b).

Never write them anew, nor change a case here. They name ROOT, which is the same on every machine.
"""

import dataclasses
import functools
import hashlib
import itertools
import json
import os
import pickle
import re
import shutil
import textwrap
from pathlib import Path

import numpy as np
import seqio
import tensorflow as tf

import seqio_vocabs as sv
from seqio_vocabs.cli.main import main
from tests.migrations import cases

STORED = Path(__file__).parents[1] / "stored" / "release_0_2"
ROOT = "ram://release_0_2"
LM, BOTH = {"targets": 48}, {"inputs": 48, "targets": 24}

GREETING = "ahoy"
SPELLINGS = {"weed": "kelp", "cold": "cool"}
NUMBERED = {word: number for number, word in enumerate("abcdefghijklmnopqrst")}
SPACES, WRAPPER = re.compile(" +"), textwrap.TextWrapper(width=4000)


def _greeted(text):
    return f"{GREETING} {text}"


def cleaned(record, ending="."):
    """A step with a docstring, a default, a helper, tables and two libraries' objects."""
    words = [SPELLINGS.get(word, word) for word in SPACES.split(record["text"])]
    return {"text": WRAPPER.fill(_greeted(" ".join(words))) + ending * (1 + NUMBERED["b"])}


@dataclasses.dataclass
class Repeated:
    times: int = 2

    def __call__(self, record):
        return {"text": " ".join([record["text"]] * self.times)}


@dataclasses.dataclass(frozen=True)
class Rolled(sv.LM):
    most: int = 5

    def shape(self, example, lengths, tokenizer, rng):
        pieces = super().shape(example, lengths, tokenizer, rng)
        return [{"targets": np.roll(piece["targets"], rng.integers(self.most))} for piece in pieces]


@dataclasses.dataclass(frozen=True)
class Shouted(sv.LM):
    mark: str = "!"

    def encode(self, record, tokenizer):
        return super().encode({self.field: record[self.field] + self.mark}, tokenizer)


def _texts(split, shuffle_files, seed=None):
    return tf.data.Dataset.from_tensor_slices(cases.documents(40))


def records():
    for number, text in enumerate(cases.documents(60)):
        ids = [3 + (number * place) % 200 for place in range(1 + number % 70)]
        yield {
            "id": number,
            "text": " ".join([text] * (1 + number % 9 * (number % 4))),
            "messages": [{"role": "user", "content": text}, {"role": "assistant", "content": text[::-1]}],
            "prompt": text,
            "chosen": " yes",
            "rejected": " no",
            "inputs": text,
            "targets": str(number),
            "input_ids": ids,
            "weights": [id % 3 / 2 for id in ids],
        }


def write_files():
    tf.io.gfile.makedirs(ROOT)
    model = STORED.with_name("caches") / "tokenizer.model"
    tf.io.gfile.copy(model, f"{ROOT}/tokenizer.model", overwrite=True)
    Path("a.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records()))
    tf.io.gfile.copy("a.jsonl", f"{ROOT}/a.jsonl", overwrite=True)


def register(data="a.jsonl"):
    vocabulary = sv.load(f"{ROOT}/tokenizer.model", extra_ids=20, extra_tokens=["<|im_start|>", "<|im_end|>"])
    add = functools.partial(sv.add_task, source={"train": data}, vocabulary=vocabulary)
    add("lm", objective="lm")
    add("spans", objective=sv.SpanCorruption(prefix="[NLU]", noise_density=0.2), cache_name="lm")
    add("prefix", objective=sv.PrefixLM(prefix="[S2S]"), cache_name="lm")
    add("rolled", objective=Rolled(), cache_name="lm")
    add("pairs", objective=sv.TextToText("say {inputs}", targets_eos=False), keep_fields=["id"])
    add("chat", objective=sv.Chat(template="chatml", template_options={"today": "2026-01-01"}, loss_on="last"))
    add("preference", objective="preference")
    add("tokens", objective=sv.Tokens(loss_weights="weights"))
    add("shouted", objective=Shouted())
    add("steps", objective="lm", preprocess=[functools.partial(cleaned, ending="?"), Repeated()])
    add("function", objective="lm", source=seqio.FunctionDataSource(_texts, ["train"]))
    sv.add_mixture("inner", {"chat": 1, "tokens": 2})
    sv.add_mixture("all", {"steps": 3, "inner": 1}, unit="tokens")
    sv.add_mixture("sized", ["lm", "shouted"], temperature=2.0)
    seqio.set_global_cache_dirs(["cache"])


_CHANGES = {"rates_by_step": {3: {"steps": 1, "inner": 1}, 6: {"steps": 1, "inner": 0}}, "batch_size": 4}
# By name: the Task, its lengths, the converter with its options, and the dataset's options.
DATASETS = {
    "lm": ("lm", LM, sv.LMFeatureConverter, {"packing": "best_fit"}, {"seed": 3}),
    "concat": ("steps", LM, sv.LMFeatureConverter, {"packing": "concat", "start": "first_token"}, {}),
    "blocks": ("steps", LM, sv.LMFeatureConverter, {"packing": "best_fit"}, {"shuffle": "blocks", "batch_size": 4}),
    "spans": ("spans", BOTH, sv.EncDecFeatureConverter, {}, {}),
    "prefix": ("prefix", BOTH, sv.EncDecFeatureConverter, {"packing": "best_fit"}, {}),
    "rolled": ("rolled", LM, sv.LMFeatureConverter, {"pad_id": 3}, {}),
    "pairs": ("pairs", BOTH, sv.DecoderFeatureConverter, {"pack": False}, {"shuffle": False}),
    "chat": ("chat", LM, sv.LMFeatureConverter, {"packing": "concat"}, {}),
    "preference": ("preference", LM, sv.PreferenceFeatureConverter, {}, {}),
    "tokens": ("tokens", LM, sv.LMFeatureConverter, {"packing": "concat"}, {}),
    "function": ("function", LM, sv.LMFeatureConverter, {}, {}),
    "rate_changes": ("all", LM, sv.LMFeatureConverter, {"packing": "best_fit"}, _CHANGES),
    "mixed_blocks": ("all", LM, sv.LMFeatureConverter, {}, {"shuffle": "blocks", "batch_size": 4}),
    "finite": ("sized", LM, sv.LMFeatureConverter, {}, {"num_epochs": 4}),
}
SAVED_AT, FIRST_STEP = 5, 100
STREAMS = ("lm", "spans", "prefix", "rolled", "pairs", "chat", "preference", "tokens", "shouted", "steps", "all")


def dataset(name, first_step=0, **more):
    """The release had `rate_changes`, which counted from the data's first step. Each is now a Stage."""
    task, lengths, converter, settings, options = DATASETS[name]
    options = options | more
    stages = [sv.Stage(first_step + step, rates=rates) for step, rates in options.pop("rates_by_step", {}).items()]
    return sv.DeterministicDataset(task, lengths, converter(**settings), stages=stages, **options)


def stream(task):
    task = seqio.get_mixture_or_task(task) if isinstance(task, str) else task
    lengths = BOTH if "inputs" in task.output_features else LM
    return iter(task.get_dataset(lengths, shuffle=True, seed=1, num_epochs=None))


def digest(batches):
    arrays = (np.asarray(batch[name]) for batch in batches for name in sorted(batch))
    return hashlib.sha256(repr([(x.dtype.name, x.tolist()) for x in arrays]).encode()).hexdigest()[:16]


def batches_of(rows):
    return digest(rows.batch(step, 4) for step in range(40))


def write(work_folder):
    from seqio_vocabs.pipeline import t5x

    os.chdir(work_folder)
    write_files()
    register()
    try:
        main(["cache", "--min_shards=2", "--output_cache_dir=cache", "--pipeline_options=--runner=FnApiRunner"])
    except SystemExit as exit:
        assert not exit.code
    samples = {"batches": {}, "states": {}, "reprs": {}, "streams": {}}
    for name in DATASETS:
        rows = dataset(name)
        samples["batches"][name], samples["reprs"][name] = batches_of(rows), repr(rows)
        samples["states"][name] = rows.batches(4, start_step=SAVED_AT).get_state()
        Path(f"t5x/{name}").mkdir(parents=True)
        Path(f"{name}.dataset.pickle").write_bytes(pickle.dumps(rows))
        t5x._Iterator(rows, 4, seqio.ShardInfo(0, 1), f"t5x/{name}", None).starts_at(FIRST_STEP, writes=True)
    for name in STREAMS:
        digest(itertools.islice(iterator := stream(name), SAVED_AT))
        tf.train.Checkpoint(data=iterator).write(f"iterators/{name}")
        samples["streams"][name] = digest(itertools.islice(iterator, 100))
    seqio.TaskRegistry.reset()
    seqio.MixtureRegistry.reset()
    register(f"{ROOT}/a.jsonl")
    for name in STREAMS:
        Path(f"{name}.task.pickle").write_bytes(pickle.dumps(seqio.get_mixture_or_task(name)))
    # These would name this machine's folder.
    for manifest in Path("cache").glob("*/manifest.json"):
        manifest.write_text(manifest.read_text().replace(os.getcwd(), "/data"))
    STORED.mkdir()
    shutil.make_archive(str(STORED / "files"), "xztar", ".", owner="root", group="root")
    lines = (f' "{key}": {json.dumps(value, separators=(",", ":"))}' for key, value in samples.items())
    (STORED / "samples.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
