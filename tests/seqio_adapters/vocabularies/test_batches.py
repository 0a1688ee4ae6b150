import numpy as np
import pytest
import tensorflow as tf

import seqio_vocabs as sv
from tests import references, samples

TEXTS = ["slow green wave", "", "kelp"]


def expected(name, given=TEXTS):
    return references.reference(name).encode(given)


@pytest.mark.parametrize("side", ["left", "right"])
def test_padding(side):
    ids, lengths = samples.load("gpt2").encode_batch(TEXTS, side=side, pad_id=-1, multiple=4)
    assert (ids.dtype, lengths.dtype, ids.shape) == (np.int32, np.int32, (3, 4))
    for row, length, want in zip(ids.tolist(), lengths, expected("gpt2"), strict=True):
        padding = [-1] * (4 - len(want))
        assert (row, length) == (want + padding if side == "right" else padding + want, len(want))


def test_truncation_keeps_bos_and_eos():
    mistral, (want,) = samples.load("mistral"), expected("mistral", TEXTS[:1])
    options = {"max_length": 4, "add_bos": True, "add_eos": True}
    assert mistral.encode_batch(TEXTS[0], **options)[0].tolist() == [[1, *want[:2], 2]]
    assert mistral.encode_batch(TEXTS[0], truncation_side="left", **options)[0].tolist() == [[1, *want[-2:], 2]]
    assert mistral.encode_batch(TEXTS[0], truncation_side="left", **options | {"max_length": 2})[0].tolist() == [[1, 2]]


def test_a_single_string_is_a_batch_of_one():
    for text in "kelp", b"kelp", np.array("kelp"), tf.constant("kelp"), tf.constant(["kelp"]):
        assert samples.load("gpt2").encode_batch(text)[0].tolist() == expected("gpt2", ["kelp"]), repr(text)


def test_an_empty_batch():
    ids, lengths = samples.load("gpt2").encode_batch([])
    assert (ids.shape, lengths.shape, samples.load("gpt2").decode_batch(ids, lengths)) == ((0, 0), (0,), [])


def test_role_names_on_request():
    mistral, prompt = samples.load("mistral"), "<BOS>low tide<EOS>"
    (words,) = expected("mistral", ["low tide"])
    assert mistral.encode_batch(prompt, parse_role_names=True)[0].tolist() == [[1, *words, 2]]
    assert mistral.encode_batch(prompt)[0].tolist() == expected("mistral", [prompt])


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("name", ["gpt2", "mistral"])
def test_decoding_with_and_without_lengths(name, side):
    vocabulary = samples.load(name)
    ids, lengths = vocabulary.encode_batch(TEXTS, side=side, add_bos=True, add_eos=True)
    assert vocabulary.decode_batch(ids, lengths, side=side) == vocabulary.decode_batch(ids, side=side) == TEXTS
    ids, lengths = vocabulary.encode_batch(TEXTS, side=side, pad_id=500)
    assert vocabulary.decode_batch(ids, lengths, side=side) == TEXTS


@pytest.mark.parametrize(("module", "function"), [("tensorflow", "constant"), ("jax.numpy", "asarray")])
def test_arrays_of_other_libraries(module, function):
    convert, gpt2 = getattr(pytest.importorskip(module), function), samples.load("gpt2")
    assert gpt2.decode_batch(*map(convert, gpt2.encode_batch(TEXTS, pad_id=0))) == TEXTS
    assert gpt2.decode_batch(tf.ragged.constant(expected("gpt2"))) == TEXTS


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda v: v.encode_batch(TEXTS, side="top"), "isn't a side"),
        (lambda v: v.encode_batch(TEXTS, max_length=6, multiple=4), "don't fit"),
        (lambda v: v.encode_batch(TEXTS, add_bos=True), "no BOS"),
        (lambda v: v.encode_batch("<BOS>a", parse_role_names=True), "no BOS"),
        (lambda v: v.encode_batch(None), "a string or a list"),
        (lambda v: v.encode_batch([None], parse_role_names=True), "NoneType"),
        (lambda v: v.decode_batch([5, 6]), "texts, width"),
        (lambda v: v.decode_batch(v.encode_batch(TEXTS)), "as one argument"),
        (lambda v: v.decode_batch([[5, 6]], [3]), "length 3 doesn't fit"),
        (lambda v: v.decode_batch([[5, 6]], [[1, 1]]), "doesn't fit"),
        (lambda v: v.decode_batch([[5, 6]], [1, 1]), "2 lengths for 1 rows"),
    ],
)
def test_refusals(call, message):
    with pytest.raises(sv.VocabularyError, match=message):
        call(samples.load("t5_model"))
