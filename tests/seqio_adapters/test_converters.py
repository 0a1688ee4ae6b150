"""Our feature converters beside SeqIO's."""

import random

import pytest
import seqio
import tensorflow as tf

import seqio_vocabs as sv
from tests import texts
from tests.helpers import demo, listed

BOTH = {"inputs": 13, "targets": 9}


def _examples(lengths, count=50):
    dice = random.Random(0)
    columns = {
        name: [dice.choices(range(1, 99), k=dice.randint(1, length)) for _ in range(count)]
        for name, length in lengths.items()
    }
    return tf.data.Dataset.from_tensor_slices({k: tf.ragged.constant(v) for k, v in columns.items()}).map(dict)


def _unpacked(rows):
    """Each feature's values without the padding."""
    return {
        name: [
            x for row in rows for x, segment in zip(row[name], row[f"{name[:7]}_segment_ids"], strict=True) if segment
        ]
        for name in rows[0]
        if "segment" not in name
    }


@pytest.mark.slow_after_first
@pytest.mark.parametrize("pack", [True, False])
@pytest.mark.parametrize(
    ("name", "lengths", "options"),
    [
        ("LMFeatureConverter", {"targets": 9}, {}),
        ("LMFeatureConverter", {"targets": 9}, {"bos_id": 7}),
        ("EncDecFeatureConverter", BOTH, {}),
        ("DecoderFeatureConverter", {"targets": 9}, {}),
        ("DecoderFeatureConverter", BOTH, {}),
        ("DecoderFeatureConverter", BOTH, {"loss_on_targets_only": False}),
    ],
)
def test_same_rows_as_seqios(name, lengths, options, pack):
    ours, stock = (getattr(package, name)(pack=pack, **options) for package in (sv, seqio))
    # SeqIO closes a row after as many examples as the longest length.
    dataset = _examples(lengths, count=9)
    found, expected = ours(dataset, lengths), stock(dataset, lengths)
    assert listed(found) == listed(expected) and found.element_spec == expected.element_spec
    assert pack or len(found) == 9
    assert ours.get_model_feature_lengths(lengths) == stock.get_model_feature_lengths(lengths)


@pytest.mark.slow
def test_packing_keeps_every_example_across_batches_and_wastes_no_more():
    dataset = _examples(BOTH, count=1300)
    ours, stock = (listed(package.EncDecFeatureConverter()(dataset, BOTH)) for package in (sv, seqio))
    assert _unpacked(ours) == _unpacked(stock) and len(ours) < len(stock)


def test_pad_1_and_start_0():
    dataset = tf.data.Dataset.from_tensors({"inputs": [0, 1, 2], "targets": [5, 0, 1]})
    (row,) = listed(sv.EncDecFeatureConverter(pad_id=1, bos_id=0)(dataset, {"inputs": 4, "targets": 5}))
    assert row["encoder_input_tokens"] == [0, 1, 2, 1] and row["encoder_segment_ids"] == [1, 1, 1, 0]
    assert row["decoder_input_tokens"][:3] == [0, 5, 0] and row["decoder_target_tokens"] == [5, 0, 1, 1, 1]
    assert row["decoder_loss_weights"] == [1, 1, 1, 0, 0]


def test_prompt_without_targets_as_at_inference():
    dataset = tf.data.Dataset.from_tensors({"inputs": [3, 4], "targets": tf.zeros([0], tf.int32)})
    ours, stock = (package.DecoderFeatureConverter(pack=False)(dataset, BOTH) for package in (sv, seqio))
    assert listed(ours) == listed(stock)


def test_empty_example_between_others():
    columns = {"inputs": [[3], [], [4, 5]], "targets": [[6], [], [7]]}
    dataset = tf.data.Dataset.from_tensor_slices({k: tf.ragged.constant(v) for k, v in columns.items()}).map(dict)
    (row,) = listed(sv.DecoderFeatureConverter()(dataset, {"inputs": 3, "targets": 3}))
    assert (row["decoder_target_tokens"], row["decoder_loss_weights"]) == ([3, 6, 4, 5, 7, 0], [0, 1, 0, 0, 1, 0])


def test_nothing_is_dropped_silently():
    with pytest.raises(tf.errors.InvalidArgumentError, match="over 8 targets"):
        listed(sv.LMFeatureConverter()(_examples({"targets": 9}), {"targets": 8}))
    with pytest.raises(sv.DataError, match="would drop"):
        sv.LMFeatureConverter()(_examples(BOTH), {"targets": 9})


@pytest.mark.slow
@pytest.mark.parametrize(
    ("objective", "name", "lengths"),
    [
        ("lm", "LMFeatureConverter", {"targets": 300}),
        ("span_corruption", "EncDecFeatureConverter", {"inputs": 128, "targets": 64}),
        ("prefix_lm", "DecoderFeatureConverter", {"inputs": 128, "targets": 64}),
    ],
)
def test_stock_converters_work_on_our_tasks(tmp_path, objective, name, lengths):
    sv.add_task("t", {"train": texts.write_jsonl(tmp_path / "a.jsonl", texts.mixed())}, demo(), objective)
    ours, stock = (
        seqio.get_dataset("t", lengths, getattr(package, name)(), shuffle=True, seed=1, batch_size=1)
        for package in (sv, seqio)
    )
    assert _unpacked(listed(ours.unbatch())) == _unpacked(listed(stock.unbatch()))
    assert all(spec.shape.is_fully_defined() and spec.dtype == tf.int32 for spec in ours.element_spec.values())
