import pytest

import seqio_vocabs as sv
from tests import texts
from tests.editing import tiny


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_train(cli, tmp_path):
    data = texts.write_jsonl(tmp_path / "data.jsonl", [{"body": text} for text in texts.english()[:40]])
    options = ("--field=body", "--vocab_size=600", "--model_type=bpe", "--extra_ids=10")
    status, output, _ = cli("train", "--data", data, "--output", tmp_path / "new", *options)
    assert status == 0
    assert "SentencePiece BPE, 610 ids" in output
    assert sv.load(tmp_path / "new") == tiny.trained("bpe", extra_ids=10)
    status, _, messages = cli("train", "--data", tmp_path / "not read", "--output", tmp_path / "new")
    assert (status, "already holds" in messages) == (1, True)


@pytest.mark.parametrize(("records", "message"), [(["kelp"], "too small"), (["kelp", {"body": "x"}], "line 2")])
def test_bad_data_writes_nothing(cli, tmp_path, records, message):
    data = texts.write_jsonl(tmp_path / "data.jsonl", records)
    status, _, messages = cli("train", "--data", data, "--output", tmp_path / "new")
    assert (status, message in messages, (tmp_path / "new").exists()) == (1, True, False)
