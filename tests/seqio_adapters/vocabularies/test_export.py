import json
import subprocess
import sys

import pytest
import tensorflow as tf

import seqio_vocabs as sv
from tests import references, samples, texts
from tests.editing import tiny

GIVEN = [*texts.AWKWARD, *texts.LANGUAGES.values(), *texts.english()[:3]]
SERVER = """
import json, sys
import tensorflow as tf, tensorflow_text

results = []
for folder in sys.argv[2:]:
    model = tf.saved_model.load(folder)
    encoded = model.signatures["encode"](text=tf.constant(json.loads(sys.argv[1])))
    ids = tf.RaggedTensor.from_row_splits(encoded["ids"], encoded["row_splits"])
    decoded = model.signatures["decode"](ids=ids.to_tensor(-1))["text"]
    results.append([ids.to_list(), [text.decode() for text in decoded.numpy()]])
assert "seqio_vocabs" not in sys.modules
print(json.dumps(results))
"""


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bert")
    samples.load("bert").export_saved_model(folder, template=True)
    return tf.saved_model.load(str(folder))


def strings(tensor):
    return [text.decode() for text in tensor.numpy().ravel()]


@pytest.mark.slow
def test_a_fresh_process_gets_the_librarys_ids_and_texts(tmp_path):
    names = ("gpt2", "mistral", "t5_model")
    for name in names:
        # With sentinels, Mistral's graph has two SentencePiece kernels, which loading must keep apart.
        samples.load(name, extra_ids=8 * (name == "mistral")).export_saved_model(tmp_path / name)
    command = [sys.executable, "-c", SERVER, json.dumps(GIVEN), *names]
    output = subprocess.run(command, cwd=tmp_path, stdout=subprocess.PIPE, check=True).stdout
    for name, (ids, decoded) in zip(names, json.loads(output), strict=True):
        library = references.reference(name)
        assert ids == library.encode(GIVEN)
        assert decoded == list(map(library.decode, ids))


@pytest.mark.slow
def test_the_template_with_mask_and_type_ids(bert):
    library = references.reference("bert")
    (low, tide), (high,) = library.encode(["low tide", "high"])
    single = bert.signatures["encode"](text=tf.constant(["low tide", ""]))
    assert single["input_ids"].numpy().tolist() == [[101, low, tide, 102], [101, 102, 0, 0]]
    assert single["attention_mask"].numpy().tolist() == [[1, 1, 1, 1], [1, 1, 0, 0]]
    pair = bert.signatures["encode_pair"](text=tf.constant(["low tide", ""]), pair=tf.constant(["high", "high"]))
    assert pair["input_ids"].numpy().tolist() == [[101, low, tide, 102, high, 102], [101, 102, high, 102, 0, 0]]
    assert pair["token_type_ids"].numpy().tolist() == [[0, 0, 0, 0, 1, 1], [0, 0, 1, 1, 0, 0]]


def test_words_line_up_with_their_tokens(bert):
    words = bert.signatures["words"](text=tf.constant(["Bladderwrack, drying", ""]))
    assert strings(words["words"]) == ["bladderwrack", ",", "drying"]
    assert words["row_splits"].numpy().tolist() == [0, 3, 3]
    ids = tf.constant(references.reference("bert").encode(["Bladderwrack, drying"]))
    tokens = strings(bert.signatures["tokens"](ids=ids)["tokens"])
    assert " ".join(tokens).replace(" ##", "").split() == strings(words["words"])


@pytest.mark.slow
def test_an_empty_batch(bert):
    assert bert.signatures["encode"](text=tf.constant([], tf.string))["input_ids"].shape == (0, 0)


def test_a_layout_padding_and_overwriting(tmp_path):
    vocabulary = sv.load(tiny.byte_level(tmp_path / "source"), t5_start_tokens=True, engine="python")
    tiny.trained().export_saved_model(tmp_path / "model")
    with pytest.raises(sv.VocabularyError, match="isn't an empty folder"):
        vocabulary.export_saved_model(tmp_path / "model")
    vocabulary.export_saved_model(tmp_path / "model", overwrite=True)
    model = tf.saved_model.load(str(tmp_path / "model"))
    ids = model.signatures["encode"](text=tf.constant(["ab<|end|>", "a"]))["input_ids"]
    assert ids.numpy().tolist() == [[97, 98, 1], [97, 0, 0]]
    assert strings(model.signatures["decode"](ids=ids)["text"]) == ["ab", "a"]


def test_what_the_graph_cannot_run_is_refused(tmp_path):
    source = tiny.byte_level(tmp_path / "source", pre_tokenizer={"type": "UnicodeScripts"})
    with pytest.raises(sv.UnsupportedError, match="UnicodeScripts"):
        sv.load(source, engine="python").export_saved_model(tmp_path / "model")
    assert not (tmp_path / "model").exists()
