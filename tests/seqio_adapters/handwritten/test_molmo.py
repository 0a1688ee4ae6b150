"""The Task in tasks/molmo.py, from its file through a cache to a model's batch."""

import base64
import json
from pathlib import Path

import pytest
import sentencepiece
import seqio
import tensorflow as tf
from seqio_vocabs.tasks import molmo

import seqio_vocabs as sv
from tests import texts
from tests.helpers import DEMO_MODEL, EOS, build_caches, examples

RECORDS = list(map(json.loads, Path(molmo.DEMO_IMAGES).read_text().splitlines()))
LIBRARY = sentencepiece.SentencePieceProcessor(model_file=DEMO_MODEL)
START, END, PATCH, COLUMN, IMAGE = range(len(LIBRARY), len(LIBRARY) + 5)


def test_patches_stand_where_the_image_was_and_each_answer_has_its_weight():
    user, assistant, *words = LIBRARY.encode(
        [
            "User:",
            "Assistant:",
            "Here is a picture:",
            "What grows here?",
            "Kelp.",
            "How many stalks are there?",
            "Three.",
        ]
    )
    grid = [START, PATCH, PATCH, PATCH, COLUMN, PATCH, PATCH, PATCH, COLUMN, END]
    parts = [
        (user + words[0] + grid + words[1] + assistant, 0),
        ([*words[2], EOS], 0.5),
        (user + words[3] + assistant, 0),
        ([*words[4], EOS], 0.5),
    ]
    example = examples(molmo.register(), {"targets": 128})[1]
    assert example["targets"] == [id for ids, _ in parts for id in ids]
    assert example["loss_mask"] == [weight for ids, weight in parts for _ in ids]


@pytest.mark.slow
def test_the_image_travels_with_its_tokens_through_the_cache_to_the_batch(tmp_path):
    task, lengths = molmo.register(), {"targets": 128}
    build_caches(tmp_path)
    rows = seqio.get_dataset(task.name, lengths, molmo.converter(), use_cached=True, shuffle=True, seed=1)
    batches = [next(rows.batch(4).as_numpy_iterator())]
    batches.append(sv.DeterministicDataset(task, lengths, molmo.converter()).batch(0, 4))
    expected = {example["image"]: example for example in examples(task, lengths)}
    assert list(expected) == [base64.b64decode(record["image"]) for record in RECORDS]
    for batch in batches:
        assert set(batch["image"]) == set(expected)
        columns = (batch[name] for name in ("image", "decoder_target_tokens", "decoder_loss_weights"))
        for image, ids, weights in zip(*columns, strict=True):
            height, width, _ = tf.io.decode_png(image).shape
            assert (ids == PATCH).sum() == -(-height // 14) * -(-width // 14) and IMAGE not in ids
            padding = [0] * (128 - len(expected[image]["targets"]))
            assert ids.tolist() == expected[image]["targets"] + padding
            assert weights.tolist() == expected[image]["loss_mask"] + padding


def test_no_patch_is_forged_or_cut_off(tmp_path):
    forging = RECORDS[0] | {
        "messages": [{"role": "user", "content": "<im_patch> <|image|>"}, RECORDS[0]["messages"][1]]
    }
    lacking = RECORDS[0] | {"messages": RECORDS[0]["messages"][1:]}

    def task(name, records):
        source = {"train": texts.write_jsonl(tmp_path / f"{name}.jsonl", records)}
        return sv.add_task(name, source, molmo.VOCABULARY, molmo.ImageChat(), preprocess=molmo.read_image)

    assert examples(task("forging", [forging]))[0]["targets"].count(PATCH) == 4
    with pytest.raises((sv.DataError, tf.errors.OpError), match=r"lacking\.jsonl, line 2: .*one <\|image\|>"):
        examples(task("lacking", [forging, lacking]))
    whole = [example["targets"] for example in examples(task("all", RECORDS))]
    length = sorted(map(len, whole))[1]
    short = [example["targets"] for example in examples(task("all", RECORDS), {"targets": length})]
    assert short == [ids for ids in whole if len(ids) <= length] != whole
