import re

import pytest

import seqio_vocabs as sv
from tests import texts
from tests.editing import tiny


@pytest.fixture
def extend(cli, tmp_path):
    def run(words, *arguments):
        (tmp_path / "words.txt").write_bytes(words.encode())
        source = tiny.byte_level(tmp_path / "source")
        return cli("extend", source, "--words", tmp_path / "words.txt", "--output", tmp_path / "new", *arguments)

    return run


def test_sizes_counts_special_tokens_and_the_saving(extend, tmp_path):
    status, output, _ = extend("\ufeff珊瑚礁\r\nthe\r\n\r\na<|end|>\r\n珊瑚礁", "--text", "大珊瑚礁区")
    output = re.sub(" +", " ", output)
    assert status == 0
    for line in "vocab_size 260 261", "words added 1", "already there 1 the", "unreachable 1", "259 <|end|> pad, eos":
        assert line in output.splitlines()
    assert "a<|end|> can't be one token: it holds the special token" in output
    assert "15 tokens before, 7 after, a saving of 53.3%" in output
    assert sv.load(tmp_path / "new").encode("珊瑚礁") == [260]


def test_the_change_to_other_text_is_measured_and_shown(extend, tmp_path):
    data = texts.write_jsonl(tmp_path / "data.jsonl", ["café", "cab", "kelp"])
    _, output, _ = extend("café", "--data", data)
    assert "12 tokens before, 7 after" in output
    assert "Of 2 documents without a new word, 1 got other ids (50.0%)" in output
    assert "\nca |b\n" in output


def test_unmeasured_steps_are_pointed_out(extend):
    assert "Pass --data to measure" in extend("café")[1]


def test_bad_data_writes_nothing(extend, tmp_path):
    status, _, messages = extend("珊瑚礁", "--data", tmp_path / "missing.jsonl")
    assert (status, "missing.jsonl" in messages, (tmp_path / "new").exists()) == (1, True, False)


def test_the_output_is_replaced_only_on_request(extend):
    assert [extend("潮汐", *flags)[0] for flags in ((), (), ("--overwrite",))] == [0, 1, 0]
