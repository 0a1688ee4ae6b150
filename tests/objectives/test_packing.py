"""Best fit and concat, in a stream."""

import itertools
import random

import hypothesis
import numpy as np
import pytest
import tensorflow as tf
from hypothesis import strategies as st

import seqio_vocabs as sv
from seqio_vocabs.objectives.packing import plans
from tests.deterministic.corpus import all_segments
from tests.helpers import listed


def web_like(count, length, seed=0):
    rng = random.Random(seed)
    return [
        rng.choices(range(2, 99), k=min(int(rng.lognormvariate(np.log(length / 5), 1)) + 1, length))
        for _ in range(count)
    ]


def pack(converter, lengths, **columns):
    ragged = {
        name: tf.RaggedTensor.from_row_lengths(list(itertools.chain(*x)), list(map(len, x)))
        for name, x in columns.items()
    }
    return listed(converter(tf.data.Dataset.from_tensor_slices(ragged).map(dict), lengths))


def padding(rows, side="decoder"):
    return np.mean([np.array(row[f"{side}_segment_ids"]) == 0 for row in rows])


@pytest.mark.slow
def test_best_fit_fills_rows_cuts_nothing_and_doesnt_order_them():
    examples, lengths = web_like(5000, 256), {"targets": 256}
    best, usual = (
        pack(sv.LMFeatureConverter(packing=x), lengths, targets=examples) for x in ("best_fit", "sequential")
    )
    assert sorted(all_segments(best)) == sorted(examples)
    assert padding(best) < 0.01 and padding(usual) > 0.15
    counts = [max(row["decoder_segment_ids"]) for row in best[:400]]
    assert abs(np.corrcoef(counts, range(400))[0, 1]) < 0.15


def test_best_fit_keeps_inputs_with_their_targets():
    columns, lengths = {"inputs": web_like(2000, 128), "targets": web_like(2000, 32, 1)}, {"inputs": 128, "targets": 32}
    best, usual = (pack(sv.EncDecFeatureConverter(packing=x), lengths, **columns) for x in ("best_fit", "sequential"))
    pairs = zip(all_segments(best, "encoder_input_tokens"), all_segments(best), strict=True)
    assert sorted(pairs) == sorted(zip(*columns.values(), strict=True))
    assert len(best) < 0.85 * len(usual)


@pytest.mark.slow_after_first
@pytest.mark.parametrize("start", ["bos", "first_token"])
def test_under_concat_every_target_has_the_token_before_it_as_input(start):
    examples = web_like(1500, 100)
    rows = pack(sv.LMFeatureConverter(packing="concat", start=start), {"targets": 37}, targets=examples)
    found = [
        (a, b)
        for row in rows
        for a, b in zip(row["decoder_input_tokens"], row["decoder_target_tokens"], strict=True)
        if b
    ]
    assert found == [pair for ids in examples for pair in itertools.pairwise([0] * (start == "bos") + ids)]
    assert padding(rows[:-1]) == 0


@hypothesis.given(st.lists(st.tuples(st.integers(0, 9), st.integers(1, 5)), max_size=80), st.sampled_from([0, 2, 8]))
def test_a_plan_takes_each_example_once_and_overfills_no_row(sizes, window):
    sizes, rooms = np.array(sizes, np.int32).reshape(-1, 2), np.array([9, 5])
    for order, bounds in (
        plans.best_fit(sizes, rooms, window, 0),
        (np.arange(len(sizes)), plans.sequential(sizes, rooms, 0)),
    ):
        assert sorted(order) == list(range(len(sizes))) and (bounds[0], bounds[-1]) == (0, len(sizes))
        assert all(a < b and (sizes[order[a:b]].sum(0) <= rooms).all() for a, b in itertools.pairwise(bounds))
