import numpy as np
import pytest
import safetensors
import tensorflow as tf

import seqio_vocabs as sv
from tests import references, samples
from tests.editing import tiny
from tests.tiny import added, sentencepiece_model, tokenizer_json

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def random_rows(count, dtype=np.float32):
    return np.random.default_rng(0).normal(size=(count, 4)).astype(dtype)


@pytest.mark.slow
def test_t5s_real_weights_keep_their_logits():
    weights = samples.from_hub(samples.HUB["t5"], "model.safetensors") / "model.safetensors"
    with safetensors.safe_open(weights, "numpy") as file:
        matrix = file.get_tensor("shared.weight")
    old = samples.load("t5")
    new = sv.extend(old, [f"bladderwrack{letter}" for letter in "abcdefghijklmnopqrstuvwxyz"])
    carried = sv.carry_embedding(matrix, old, new)
    assert carried.shape == (32_256, 512)
    states = matrix[old.encode("The tide is out.")].astype(np.float64)
    np.testing.assert_allclose((states @ carried.T)[:, :32_100], (states @ matrix.T)[:, :32_100], rtol=1e-12)
    (word,), (pieces,) = new.encode("bladderwracka"), references.reference("t5").encode(["bladderwracka"])
    np.testing.assert_allclose(carried[word], matrix[pieces].mean(0), atol=1e-4)


def test_rows_move_with_a_layout_and_back():
    old, new = samples.load("gpt2"), samples.load("gpt2", t5_start_tokens=True)
    matrix = random_rows(50_257)
    carried = sv.carry_embedding(matrix, old, new)
    assert carried.shape == (50_304, 4)
    np.testing.assert_array_equal(carried[[1, 50_256, 50_257, 2]], matrix[[50_256, 0, 1, 2]])
    np.testing.assert_allclose(carried[[0, -1]], [matrix.mean(0)] * 2, atol=1e-6)
    np.testing.assert_array_equal(sv.carry_embedding(carried, new, old), matrix)


def test_a_word_starts_at_its_pieces_without_the_dummy_prefix():
    old = samples.load("mistral")
    new = sv.extend(old, ["潮汐"])
    matrix = random_rows(32_000)
    ((space, *pieces),) = references.reference("mistral").encode(["潮汐"])
    assert old.id_to_token(space) == "▁"
    np.testing.assert_allclose(sv.carry_embedding(matrix, old, new)[32_000], matrix[pieces].mean(0), atol=1e-6)


def test_a_step_that_holds_part_of_a_character(tmp_path):
    old = sv.load(tiny.byte_level(tmp_path))
    new = sv.extend(old, ["café"])
    matrix = random_rows(old.vocab_size)
    carried = sv.carry_embedding(matrix, old, new)
    np.testing.assert_allclose(carried[new.token_to_id("cafÃ")], matrix[list(b"caf\xc3")].mean(0), atol=1e-6)


def test_between_families_tokens_go_by_their_text_and_their_role(tmp_path):
    old, new = sv.load(tiny.byte_level(tmp_path)), sv.extend(tiny.trained(), ["é"])
    matrix = random_rows(old.vocab_size)
    carried = sv.carry_embedding(matrix, old, new)
    np.testing.assert_array_equal(carried[new.token_to_id("▁the")], matrix[old.token_to_id("Ġthe")])
    np.testing.assert_array_equal(carried[new.eos_id], matrix[old.eos_id])
    np.testing.assert_allclose(carried[new.token_to_id("é")], matrix[list("é".encode())].mean(0), atol=1e-6)


@pytest.mark.parametrize("dtype", [np.float16, tf.bfloat16.as_numpy_dtype])
def test_axes_dtypes_and_old_padding(dtype):
    old = tiny.trained()
    new = sv.extend(old, ["潮汐"])
    matrix = random_rows(640, dtype)
    carried = sv.carry_embedding(matrix, old, new)
    assert carried.dtype == dtype
    assert (carried != matrix).any(1).nonzero()[0].tolist() == [600]
    assert (sv.carry_embedding(matrix.T, old, new, axis=1) == carried.T).all()
    assert (sv.carry_embedding(matrix[:, 0], old, new) == carried[:, 0]).all()


def test_refusals():
    vocabulary = tiny.trained()
    with pytest.raises(sv.VocabularyError, match="Check the axis"):
        sv.carry_embedding(random_rows(640).T, vocabulary, vocabulary)
    with pytest.raises(sv.VocabularyError, match="int8"):
        sv.carry_embedding(random_rows(640, np.int8), vocabulary, vocabulary)


@pytest.mark.parametrize("kind", ["tokenizer.json", "sentencepiece"])
def test_a_token_that_is_named_as_special_keeps_its_row(kind, tmp_path):
    if kind == "sentencepiece":
        path = sentencepiece_model(tmp_path, control_symbols="<a>", user_defined_symbols="▁<b>,<c>")
    else:
        path = tokenizer_json(tmp_path, added_tokens=[added(name, special=False) for name in ("<a>", "<b>", "<c>")])
    old, new = sv.load(path, engine="python"), sv.load(path, extra_tokens=["<a>", "<b>", "<c>"], engine="python")
    matrix = random_rows(old.embedding_size)
    np.testing.assert_array_equal(sv.carry_embedding(matrix, old, new), matrix)
    np.testing.assert_array_equal(sv.carry_embedding(matrix, new, old), matrix)
