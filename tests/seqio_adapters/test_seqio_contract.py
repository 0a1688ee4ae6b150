"""What code that was written for SeqIO's own classes relies on."""

import pickle
import warnings

import numpy as np
import pytest
import seqio
import tensorflow as tf

import seqio_vocabs as sv
from tests import samples, texts
from tests.helpers import DEMO_MODEL, build_caches, demo, targets

TEXTS = ["low tide", "naïve 海藻 </s>"]
LM = {"targets": 64}


class Shouting:
    def _encode(self, s):
        return super()._encode(s.upper())

    def _encode_tf(self, s):
        return super()._encode_tf(tf.strings.upper(s, "utf-8"))

    def _decode(self, ids):
        return super()._decode(ids).lower()

    def _decode_tf(self, ids):
        return tf.strings.lower(super()._decode_tf(ids), "utf-8")


class OurShouting(Shouting, sv.SentencePieceVocabulary):
    pass


class StockShouting(Shouting, seqio.SentencePieceVocabulary):
    pass


@pytest.mark.parametrize(
    "kinds", [(sv.SentencePieceVocabulary, seqio.SentencePieceVocabulary), (OurShouting, StockShouting)]
)
def test_private_methods_go_through_eos_and_the_public_ones_call_a_subclasss(kinds):
    def results(vocabulary):
        ids = [*vocabulary.encode("low tide"), 1, *vocabulary.encode("crab")]
        tensors = vocabulary.encode_tf(tf.constant("low tide")), vocabulary.decode_tf(tf.constant(ids))
        through = vocabulary._decode(ids), vocabulary._decode_tf(tf.constant(ids)).numpy()
        return ids, vocabulary.decode(ids), [np.array(x).tolist() for x in tensors], through

    ours, stock = (results(kind(DEMO_MODEL)) for kind in kinds)
    assert ours == stock and ours[1] == "low tide" and ours[3][0] == "low tide crab"


@pytest.mark.parametrize(
    "make",
    [
        lambda: seqio.ByteVocabulary(100),
        lambda: seqio.SentencePieceVocabulary(DEMO_MODEL, 100),
        lambda: OurShouting(DEMO_MODEL, 100),
    ],
)
def test_add_task_takes_any_vocabulary(make, tmp_path):
    source, vocabulary = {"train": texts.write_jsonl(tmp_path / "a.jsonl", TEXTS)}, make()
    task = sv.add_task("t", source, vocabulary, "lm")
    expected = [[*vocabulary.encode(text), 1] for text in TEXTS]
    assert targets(task) == targets(pickle.loads(pickle.dumps(task))) == expected
    assert task.output_features["targets"].vocabulary == vocabulary and sv.add_task("t", source, make(), "lm") is task
    spans = sv.add_task("spans", source, vocabulary, "span_corruption", cache_name="t")
    assert vocabulary.vocab_size - 1 in next(iter(spans.get_dataset({"inputs": 64, "targets": 64})))["inputs"].numpy()
    build_caches(tmp_path)
    row = sv.open_dataset(tmp_path / "t", LM, start="bos", shuffle=False, packing=None)[1]
    assert row["decoder_target_tokens"][: len(expected[1])].tolist() == expected[1]


def test_a_mask_that_seqios_converter_would_drop_is_refused(tmp_path):
    source = {"train": texts.write_jsonl(tmp_path / "a.jsonl", [{"input_ids": [5, 6], "weights": [0, 1]}])}
    sv.add_task("t", source, demo(), sv.Tokens(loss_weights="weights"))
    sv.add_mixture("m", {"t": 1})
    for name in "t", "m":
        with pytest.raises(sv.DataError, match=r"has a loss_mask, which seqio.*LMFeatureConverter doesn't take"):
            seqio.get_dataset(name, LM, seqio.LMFeatureConverter())
    with warnings.catch_warnings(action="error", category=UserWarning):
        seqio.get_dataset("t", LM, sv.LMFeatureConverter())


def test_preview_shows_how_the_inputs_begin(tmp_path, cli):
    sv.add_task("t", {"train": texts.write_jsonl(tmp_path / "a.jsonl", ["Plain"])}, samples.load("mistral"), "lm")
    assert "inputs begin:  ⟦<s>⟧ ▁Pl" in cli("preview")[1]


def with_one_bad_line(folder, **options):
    """Registers a Task with 3,000 good records and a bad one among them, and a Mixture of it."""
    lines = [f'{{"text": "crab {n}"}}\n' for n in range(3000)]
    path = folder / "a.jsonl"
    path.write_text("".join([*lines[:1500], "{broken\n", *lines[1500:]]))
    sv.add_task("t", {"train": str(path)}, demo(), "lm", **options)
    sv.add_mixture("mix", {"t": 1})


@pytest.mark.parametrize("name", ["t", "mix"])
@pytest.mark.parametrize(
    "then",
    [lambda dataset: dataset, lambda dataset: dataset.repeat(2), lambda dataset: sv.LMFeatureConverter()(dataset, LM)],
    ids=["at once", "after a step", "after a converter"],
)
def test_ignoring_errors_would_lose_good_records_and_is_refused(name, then, tmp_path):
    with_one_bad_line(tmp_path)
    dataset = then(seqio.get_mixture_or_task(name).get_dataset(LM, num_epochs=1))
    with pytest.raises(sv.DataError, match="skip_bad_records=True"):
        dataset.ignore_errors()


def test_skipping_a_bad_record_loses_no_other(tmp_path):
    with_one_bad_line(tmp_path, skip_bad_records=True)
    assert len(targets(seqio.get_mixture_or_task("t"), LM)) == 3000
