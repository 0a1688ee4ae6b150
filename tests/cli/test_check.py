import re

import pytest

from seqio_vocabs.graph.stages import StageGraph
from tests import samples, texts, tiny


@pytest.mark.xdist_group("t5")
def test_reports_lost_whitespace_and_unknown_tokens(cli, tmp_path):
    data = texts.write_jsonl(tmp_path / "a.jsonl", ["plain text", "if ok:\n\t\tgo()", "a {b}"])
    status, output, _ = cli("check", samples.path("t5"), "--data", data)
    assert status == 0 and re.search("Differ from tokenizers +0 documents", output)
    assert re.search("Don't round-trip +2 documents\n +first +document 2, character 7", output)
    assert r'"if ok:\n\t\tgo()"' in output and '"if ok: go()"' in output
    assert re.search(r"Unknown tokens +2 .*\n +mostly for +[{}] [{}]\n", output)


def test_mismatch_is_shown_and_fails(cli, tmp_path, monkeypatch):
    path = tiny.tokenizer_json(tmp_path, normalizer=tiny.replace("crab", "kelp"))
    monkeypatch.setattr(StageGraph, "_normalize", staticmethod(lambda strings: strings))
    status, output, _ = cli("check", path, "--data", texts.write_jsonl(tmp_path / "a.jsonl", ["fine", "crab", "crab"]))
    assert status == 1 and re.search("2 documents\n +first +document 2, token 1\n +graph +c.*\n +library +k", output)
