import json

import pytest

from tests import references, samples, texts


def test_json(cli):
    status, output, _ = cli("inspect", samples.path("gpt2"), "--json", "Go! 海藻")
    facts = json.loads(output)
    assert status == 0
    assert [facts["ids"]] == references.reference("gpt2").encode(["Go! 海藻"])
    assert (facts["kind"], facts["engine"], facts["vocab_size"]) == ("byte-level BPE (tokenizers)", "graph", 50_257)
    assert facts["roles"]["eos"] == {"id": 50_256, "token": "<|endoftext|>"}
    assert facts["fingerprint"] == samples.load("gpt2").fingerprint


def test_it_names_the_engine_of_a_task_over_files(cli):
    assert "compiled in a Task over files" in cli("inspect", samples.path("mistral"))[1]
    assert "compiled" not in cli("inspect", samples.path("mistral"), "--engine=graph")[1]


@pytest.mark.parametrize(
    ("name", "flags", "verdict"),
    [
        ("t5_model", (), "can use it as it is"),
        ("gpt2", (), "id 0 is '!', which T5X would drop as padding. Pass --t5_start_tokens."),
        ("gpt2", ("--t5_start_tokens",), "can use it as it is"),
        ("bert", (), "it has no EOS. Pass --eos_token."),
    ],
)
def test_whether_t5x_can_use_it(cli, name, flags, verdict):
    assert verdict in cli("inspect", samples.path(name), *flags)[1]


def test_tokens_stand_above_their_ids_and_characters_stay_whole(cli, monkeypatch):
    monkeypatch.delenv("FORCE_COLOR", raising=False)
    ((go, *crab),) = references.reference("gpt2").encode(["Go🦀"])
    upper, lower = cli("inspect", samples.path("gpt2"), "Go🦀")[1].splitlines()[-2:]
    assert [cell.strip() for cell in upper.split("|")] == ["Go", "🦀"]
    assert lower == f"{go}|{' '.join(map(str, crab))}"


def test_colour_is_ours_and_users_text_stays_text(cli, monkeypatch):
    monkeypatch.delenv("NO_COLOR", raising=False)
    monkeypatch.setenv("FORCE_COLOR", "1")
    output = cli("inspect", samples.path("mistral"), "a\x1b[2J\x07\u202e\r\udcff", "--extra_tokens=<\x1b[2J>")[1]
    assert "\x1b[38;5;16;48;5;" in output
    assert not any(control in output for control in ("\x1b[2J", "\x07", "\u202e", "\r"))
    assert r"\x1b" in output


def test_lost_text_is_pointed_out(cli):
    assert "It decodes to other text: if ok: go()" in cli("inspect", samples.path("t5_model"), "if ok:\n\tgo()")[1]


@pytest.mark.parametrize(("flags", "engine"), [((), "compiled"), (("--engine=graph",), "graph")])
def test_preview_names_the_engine_too(cli, tmp_path, flags, engine):
    data = texts.write_jsonl(tmp_path / "a.jsonl", ["Kelp sways."])
    assert f"by the {engine} engine" in cli("preview", "--vocab", samples.path("t5_model"), "--data", data, *flags)[1]


def test_the_folder_above_a_cache_is_told_apart_from_a_tokenizers(cli, tmp_path):
    (tmp_path / "web").mkdir()
    (tmp_path / "web" / "COMPLETED").touch()
    status, _, messages = cli("inspect", tmp_path)
    assert status == 1 and f"such as {tmp_path / 'web'}" in messages
