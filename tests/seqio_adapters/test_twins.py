"""The steps that run in TensorFlow, held to their twins in NumPy."""

import numpy as np
import pytest
import tensorflow as tf

import seqio_vocabs as sv
from seqio_vocabs.core import ragged
from seqio_vocabs.graph.rows import Rows
from seqio_vocabs.objectives import blocks
from seqio_vocabs.objectives.denoising import PrefixPlan, SpanPlan
from seqio_vocabs.seqio_adapters.stream import denoising
from seqio_vocabs.seqio_adapters.stream.numpy_stream import NumpyStream
from seqio_vocabs.seqio_adapters.stream.reading import Read
from tests import texts
from tests.helpers import demo, examples

LENGTHS = {"inputs": 40, "targets": 24}


def pieces(most):
    rng = np.random.default_rng(most)
    rows = [rng.integers(3, 500, size, np.int32) for size in [*range(1, most + 1), *[most] * 50]]
    return rows, Rows.of(tf.RaggedTensor.from_row_lengths(np.concatenate(rows), list(map(len, rows)))), rng


def as_columns(found):
    return {name: [example[name].tolist() for example in found] for name in found[0]}


@pytest.mark.parametrize("objective", [sv.SpanCorruption(prefix="the"), sv.SpanCorruption("text", 0.5, 2, "", True)])
def test_span_corruption(objective):
    plan = SpanPlan(objective, demo().as_tokenizer(), LENGTHS)
    rows, tensors, rng = pieces(plan.window)
    keys = rng.random((len(rows), plan.window + plan.most_noise), np.float32)
    in_graph = {name: x.to_list() for name, x in denoising.corrupt_windows(tensors, tf.constant(keys), plan).items()}
    assert in_graph == as_columns(list(map(plan.corrupt, rows, keys)))


def test_the_compiled_span_corruption_masks_each_place_as_often():
    plan, count = SpanPlan(sv.SpanCorruption(), demo().as_tokenizer(), LENGTHS), 8000
    ids, rng = np.arange(3, 3 + plan.window, dtype=np.int32), np.random.default_rng(0)
    plain = np.concatenate([plan.corrupt_all(ids, rng)[0]["targets"] for _ in range(count)])
    fast = blocks.corrupt(
        plan, np.tile(ids, count), np.full(count, plan.window), rng.integers(2**63, size=count, dtype=np.uint64)
    )
    assert np.bincount(fast["targets"][0]) / count == pytest.approx(np.bincount(plain) / count, abs=0.025)


def test_prefix_lm():
    plan = PrefixPlan([7, 8], 0.25, LENGTHS)
    rows, tensors, rng = pieces(plan.piece)
    keys = rng.random(len(rows), np.float32)
    in_graph = {name: x.to_list() for name, x in denoising.cut_pieces(tensors, tf.constant(keys), plan).items()}
    assert in_graph == as_columns(list(map(plan.cut, rows, keys)))


@pytest.mark.slow_after_first
@pytest.mark.parametrize(
    "objective", [sv.LM(), sv.TextToText("say {text}", "{text}"), sv.TextToText("{text}", "{list}")]
)
def test_encoding_splitting_and_truncating(tmp_path, objective):
    records = [{"text": text[: 7 * n], "list": [text, text[:n]]} for n, text in enumerate(texts.mixed())]
    task = sv.add_task(
        "t", {"train": texts.write_jsonl(tmp_path / "a.jsonl", records)}, demo(engine="graph"), objective
    )
    lengths = LENGTHS | ({"targets": [2, 9]} if task.output_features["targets"].rank == 2 else {})
    stream = NumpyStream(task.recipe, lengths, Read("train"), False, 1)
    in_numpy = [row for block in stream for row in ragged.rows_of(block)]
    for found, expected in zip(examples(task, lengths), in_numpy, strict=True):
        for name in task.output_features:
            assert found[name] == [x.tolist() for x in expected[name]]
