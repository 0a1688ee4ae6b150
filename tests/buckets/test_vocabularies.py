"""Tokenizers, saved vocabularies and SavedModels in a bucket."""

import pickle
from pathlib import Path

import pytest
import tensorflow as tf

import seqio_vocabs as sv
from seqio_vocabs.tokenizer.formats.files import open_files
from tests.helpers import DEMO_MODEL, demo, ids_of

pytestmark = [pytest.mark.buckets, pytest.mark.filterwarnings("ignore:.*(transformers|tokenizer.json)")]

MODEL = Path(DEMO_MODEL).read_bytes()


def test_save_and_load(bucket):
    folder = f"{bucket.url}/models/saved"
    demo().save(folder)
    assert sv.load(folder) == pickle.loads(pickle.dumps(sv.load(f"{folder}/"))) == demo()
    with pytest.raises(sv.VocabularyError, match="already holds"):
        demo(extra_ids=3).save(folder)
    demo(extra_ids=3).save(folder, overwrite=True)
    assert sv.load(folder) == demo(extra_ids=3)
    assert not [name for name in bucket.names() if "partial" in name]


def test_a_saved_model(bucket, cli, tmp_path):
    assert cli("export", DEMO_MODEL, "--output", f"{bucket.url}/served")[0] == 0
    for name, data in bucket.contents("served").items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(data)
    encoded = tf.saved_model.load(str(tmp_path)).signatures["encode"](tf.constant(["a crab"]))
    assert encoded["ids"].numpy().tolist() == ids_of(["a crab"])[0][:-1]


def test_a_folder_has_its_configs_and_templates(bucket):
    contents = {"tokenizer.model": MODEL, "config.json": b"{}", "additional_chat_templates/tool_use.jinja": b"x"}
    assert open_files(bucket.put_all("model", contents | {"weights": b"1"})).contents == contents


def test_a_bucket_that_may_not_be_listed(bucket):
    path = bucket.put("model/spiece.model", MODEL)
    bucket.put("model/config.json", b'{"vocab_size": 4096}')

    def only_what_exists(request, number):
        return None if "/model/spiece.model" in request.url or "/model/config.json" in request.url else 403

    bucket.proxy.reset(only_what_exists)
    with pytest.warns(UserWarning, match="permitted.*tokenizer_config.json"):
        vocabulary = sv.SentencePieceVocabulary(path)
        assert vocabulary.encode("a crab") == ids_of(["a crab"])[0][:-1] and vocabulary.embedding_size == 4096


@pytest.mark.parametrize("status", [401, 403, 503])
def test_a_config_that_cannot_be_read_is_not_left_out(bucket, status):
    path = bucket.put_all("model", {"tokenizer.model": MODEL, "config.json": b'{"vocab_size": 4096}'})
    bucket.proxy.reset(lambda request, number: status if "/config.json" in request.url else None)
    with pytest.raises(sv.VocabularyError, match=f"Can't read {path}: .*{status}"):
        sv.load(path)
