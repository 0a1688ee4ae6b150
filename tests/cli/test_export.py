import pytest
import tensorflow as tf

from tests.editing import tiny


@pytest.mark.slow
def test_export(cli, tmp_path):
    arguments = ("export", tiny.byte_level(tmp_path / "source"), "--output", tmp_path / "model", "--template")
    status, output, _ = cli(*arguments)
    model = tf.saved_model.load(str(tmp_path / "model"))
    assert status == 0
    assert sorted(model.signatures) == ["decode", "encode", "encode_pair", "tokens", "words"]
    assert all(name in output for name in model.signatures)
    assert model.signatures["encode"](text=tf.constant(["a the"]))["ids"].numpy().tolist() == [97, 258]
    status, _, messages = cli(*arguments)
    assert (status, "--overwrite" in messages) == (1, True)


def test_a_refusal_names_the_part_and_offers_no_other_engine(cli, tmp_path):
    source = tiny.byte_level(tmp_path / "source", pre_tokenizer={"type": "UnicodeScripts"})
    status, _, messages = cli("export", source, "--output", tmp_path / "model")
    assert (status, "UnicodeScripts" in messages, "python" in messages) == (1, True, False)
