"""The Tasks that are measured, ours and stock SeqIO's, and one pass over a Task. Another checkout runs this too."""

import functools
import itertools
from pathlib import Path
from typing import NamedTuple

import numpy as np
import seqio
import tensorflow as tf

import seqio_vocabs as sv
from benchmarks import harness
from tests import samples
from tests.references import Tokenizers

LABELS = {"t5_model": "T5", "mistral": "Mistral", "gemma3": "Gemma 3", "gpt2": "GPT-2", "qwen3": "Qwen 3"}
ROWS = 32
_numbers = itertools.count()


class Sample(NamedTuple):
    """A real tokenizer. T5's does span corruption, and the others language modelling."""

    name: str
    path: Path

    @classmethod
    def named(cls, name):
        path = samples.path(name)
        return cls(name, path / "tokenizer.json" if path.is_dir() else path)

    def __str__(self):
        return LABELS.get(self.name, self.name)

    @property
    def has_spans(self):
        return self.name == "t5_model"

    @property
    def lengths(self):
        return {"inputs": 512, "targets": 114} if self.has_spans else {"targets": 1024}

    @property
    def peer(self):
        return "stock SeqIO" if self.name in samples.MODELS else "a callback around tokenizers"

    def ours(self, **options):
        return sv.load(self.path, t5_start_tokens=True, extra_ids=100 * self.has_spans, **options)

    def stock(self):
        if self.name in samples.MODELS:
            return seqio.SentencePieceVocabulary(str(self.path), 100 * self.has_spans)
        return Callback(Tokenizers(self.path.read_bytes()).native)


class Callback(seqio.PassThroughVocabulary):
    """The usual wrapper: one `numpy_function` for each example."""

    def __init__(self, library):
        super().__init__(200_000, eos_id=1)
        self._encode_one = lambda text: np.asarray(
            library.encode(text.decode(), add_special_tokens=False).ids, np.int32
        )

    def encode_tf(self, text):
        return tf.ensure_shape(tf.numpy_function(self._encode_one, [text], tf.int32, stateful=False), [None])


def new_name():
    return f"task_{next(_numbers)}"


def add_ours(files, vocabulary, objective="lm"):
    return sv.add_task(new_name(), {"train": files}, vocabulary, objective, format="jsonl")


def add_stock(records, features, steps, name=None):
    """Stock SeqIO can't parse JSON in the graph, so it gets TFRecords."""
    source = seqio.TFExampleDataSource({"train": str(records)}, {"targets": tf.io.FixedLenFeature([], tf.string)})
    tokenize = functools.partial(seqio.preprocessors.tokenize, copy_pretokenized=False)
    return seqio.TaskRegistry.add(name or new_name(), source, features, [tokenize, *steps])


def batches_of(task, lengths, converter, **options):
    return seqio.get_dataset(task.name, lengths, converter, shuffle=True, seed=1, **options).batch(ROWS)


def time_pass(batches):
    with harness.timed() as seconds:
        for _ in batches:
            pass
    return seconds


def count_tokens(batches):
    """Those that are no padding, and all."""
    counts = [(np.count_nonzero(x := batch["decoder_segment_ids"]), np.size(x)) for batch in batches]
    return np.sum(counts, 0).tolist()
