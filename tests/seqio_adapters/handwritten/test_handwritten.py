"""Tasks that are written by hand with `sv.preprocessors`, and SeqIO's helpers on ours."""

import functools

import numpy as np
import pytest
import seqio
import tensorflow as tf

import seqio_vocabs as sv
from seqio_vocabs.core.errors import recover
from tests import texts
from tests.helpers import EOS, demo, examples, function_source, ids_of, listed

LONG = "The otters sleep in the kelp forest until the tide goes out"


def task_of(records, steps, features=("targets",), name="t", **more):
    source = records if isinstance(records, seqio.DataSource) else function_source(records)
    return seqio.Task(name, source, dict.fromkeys(features, seqio.Feature(demo())) | more, steps)


@pytest.mark.parametrize("beside", [{}, {"image": b"PNG"}])
def test_split_tokens_splits_the_loss_mask_too(beside):
    record = {"targets": list(range(3, 11)), "loss_mask": [0, 0, 0, 0, 1, 1, 1, 1], "id": 7} | beside
    assert examples(task_of([record], [sv.preprocessors.split_tokens]), {"targets": 4}) == [
        record | {"targets": [3, 4, 5, 6], "loss_mask": [0, 0, 0, 0]},
        record | {"targets": [7, 8, 9, 10], "loss_mask": [1, 1, 1, 1]},
    ]
    with pytest.raises(tf.errors.InvalidArgumentError) as caught:
        examples(task_of([record | {"loss_mask": [1]}], [sv.preprocessors.split_tokens]), {"targets": 4})
    assert recover(caught.value).cause == "An example's loss_mask isn't as long as its targets."


@pytest.mark.slow_after_first
@pytest.mark.parametrize("packing", ["sequential", "best_fit", "concat"])
@pytest.mark.parametrize(
    "mask", [np.float32([0, 0.25, 2]), np.array([False, True, True]), np.int64([0, 1, 3])], ids=str
)
def test_a_packed_loss_mask_of_any_type_gives_its_weights(mask, packing):
    task = task_of([{"targets": [3, 4, 5], "loss_mask": mask}] * 2, [])
    (row,) = listed(sv.LMFeatureConverter(packing=packing)(task.get_dataset(None), {"targets": 7}))
    assert row["decoder_loss_weights"] == [*mask.tolist() * 2, 0]


@pytest.mark.slow_after_first
@pytest.mark.parametrize("kind", ["pixels", "file"])
@pytest.mark.parametrize("steps", [1, 2, 3], ids=["tokenize", "split", "convert"])
def test_images_of_several_sizes_stay_as_they_were_and_few_are_read_ahead(kind, steps):
    read = []
    name, spec = ("x", ([None, None, 3], tf.uint8)) if kind == "pixels" else ("jpeg", ([], tf.string))

    def image(n):
        return np.full((2 + n % 3, 5 - n % 2, 3), n % 256, np.uint8) if kind == "pixels" else b"\xff" * n

    def records():
        for n in range(5000):
            read.append(n)
            yield {"targets": "the tide", name: image(n)}

    signature = {"targets": tf.TensorSpec([], tf.string), name: tf.TensorSpec(*spec)}
    dataset = tf.data.Dataset.from_generator(records, output_signature=signature)
    dataset = sv.preprocessors.tokenize(dataset, {"targets": seqio.Feature(demo())})
    dataset = sv.preprocessors.split_tokens(dataset, {"targets": 50}) if steps > 1 else dataset
    assert dataset.element_spec[name] == signature[name]
    dataset = sv.LMFeatureConverter(pack=False)(dataset, {"targets": 50}) if steps > 2 else dataset
    for n, example in zip(range(4), dataset, strict=False):
        if steps < 3:
            assert np.array_equal(example[name], image(n)) and [example["targets"].numpy().tolist()] == ids_of(
                ["the tide"]
            )
    assert 4 <= len(read) < 200


def test_a_trimmed_text_ends_in_exactly_one_eos():
    steps = [functools.partial(sv.preprocessors.tokenize, with_eos=False), seqio.preprocessors.append_eos_after_trim]
    long, short = ids_of([LONG, "the"])
    found = examples(task_of([{"targets": LONG}, {"targets": "the"}], steps), {"targets": 6})
    assert [example["targets"] for example in found] == [[*long[:5], EOS], short]


@pytest.mark.slow_after_first
@pytest.mark.parametrize("length", [6, 64])
@pytest.mark.parametrize("options", [{}, {"keep_fields": ["id"], "preprocess": dict}], ids=["plain", "with steps"])
def test_add_task_with_sentinels_puts_the_sentinel_before_eos(tmp_path, length, options):
    path = texts.write_jsonl(tmp_path / "a.jsonl", [{"inputs": LONG, "targets": "the", "id": 1}])
    sv.add_task("t", {"train": path}, demo(), "text_to_text", **options)
    seqio.experimental.add_task_with_sentinels("t")
    (example,) = examples(seqio.get_mixture_or_task("t_1_sentinel"), {"inputs": length, "targets": 8})
    (inputs, targets), sentinel = ids_of([LONG, "the"]), demo().sentinel_id(0)
    assert example["inputs"] == [*inputs[:-1][: length - 2], sentinel, EOS]
    assert example["targets"] == [sentinel, *targets]


@pytest.mark.parametrize("step", [sv.preprocessors.span_corruption, sv.preprocessors.prefix_lm])
def test_a_step_that_makes_inputs_asks_for_them_to_be_declared(step):
    with pytest.raises(sv.DataError, match='Add "inputs" to its output_features'):
        task_of([{"targets": LONG}], [sv.preprocessors.tokenize, step]).get_dataset({"inputs": 16, "targets": 16})


def test_mixing_rate_num_examples_gets_counts(tmp_path):
    files = sv.add_task("files", {"train": texts.write_jsonl(tmp_path / "a.jsonl", ["the"] * 30)}, demo(), "lm")
    other = sv.add_task("other", function_source([{"text": "kelp"}] * 10), demo(), "lm")
    mixture = seqio.Mixture("m", [files, other], default_rate=seqio.mixing_rate_num_examples)
    assert [mixture.get_rate(task) for task in (files, other)] == [30, 10]
