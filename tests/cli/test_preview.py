import re
import subprocess
import sys

import pytest
import seqio

import seqio_vocabs as sv
from tests import samples, texts
from tests.helpers import DEMO_MODEL, build_caches, demo, ids_of, run_python

CONFIG = """
include 'seqio_vocabs/configs/vocabularies/llama.gin'
include 'seqio_vocabs/configs/objectives/lm.gin'
TASK_NAME = 'mine'
"""


@pytest.fixture
def data(tmp_path):
    return texts.write_jsonl(tmp_path / "a.jsonl", ["The shore crab", "hides\x1b[31m under weed", "<extra_id_0>"])


@pytest.mark.slow
@samples.each("t5", "mistral", "gpt2")
def test_span_corruption_with_real_tokenizers(cli, tmp_path, name):
    texts.write_jsonl(tmp_path / "a.jsonl", texts.english()[:20])
    options = "--objective", "span_corruption", "--extra_ids", 100, "--t5_start_tokens"
    status, output, _ = cli("preview", "--vocab", samples.path(name), "--data", tmp_path / "*.jsonl", *options)
    # In each of two rows: the inputs, the targets, and the start of what the decoder gets.
    assert status == 0 and output.count("⟦<extra_id_0>⟧") == 6
    assert "int32[2, 128]" in output and "⟦padding × 99⟧" in output


def test_gin_file_with_statistics(cli, tmp_path, data):
    (tmp_path / "my.gin").write_text(CONFIG)
    bindings = f"--gin.TOKENIZER={DEMO_MODEL!r}", "--gin_bindings", f"DATA={{'train': {data!r}}}"
    status, output, _ = cli("preview", "--gin_file", tmp_path / "my.gin", *bindings, "--task", "mine")
    assert status == 0 and "▁The ▁shore ▁crab ⟦</s>⟧" in output
    assert "\x1b" not in output and "⟦<extra_id_0>⟧" not in output
    assert "All 3 examples fill 1 rows" in output and re.search(r"up to 128 +3 +#{40}", output)
    padding = int(re.search(r"padding × (\d+)", output)[1])
    assert f"{padding / 1024:.1%} of each row of 1024 is padding" in output


def test_truncated_and_skipped_are_reported(cli, tmp_path):
    data = texts.write_jsonl(tmp_path / "a.jsonl", [{"q": "crab " * 9 + "crab", "a": "crab"}, {"q": "no answer"}])
    task = "--objective=text_to_text", "--inputs={q}", "--targets={a}", "--skip_bad_records", "--decoder_only"
    _, output, _ = cli("preview", "--vocab", DEMO_MODEL, "--data", data, "--lengths=inputs=4,targets=4", *task)
    assert "1 examples truncated by 7 tokens, 1 records skipped" in output
    assert "⟦no loss: ▁crab" in output and "50.0% of each row of 8" in output


@pytest.mark.slow_after_first
@pytest.mark.parametrize(
    ("arguments", "shown"),
    [
        (["--objective=ul2", "--extra_ids=100", "--field=q"], "▁crab"),
        (["--objective=chat", "--chat_template=my.jinja"], "▁The ⟧ ▁shore"),
        (["--objective=text_to_text", "--targets={q}", "--gin.seqio_vocabs.TextToText.inputs='The {q}'"], "▁The ▁crab"),
    ],
)
def test_objectives_from_flags(cli, tmp_path, monkeypatch, arguments, shown):
    monkeypatch.chdir(tmp_path)
    texts.write_jsonl(
        tmp_path / "a.jsonl", [{"q": "crab crab", "messages": [{"role": "assistant", "content": "shore"}]}]
    )
    (tmp_path / "my.jinja").write_text("{% for turn in messages %}The {{ turn.content }}{% endfor %}", "utf-8-sig")
    status, output, _ = cli("preview", "--vocab", DEMO_MODEL, "--data=a.jsonl", *arguments)
    assert status == 0 and shown in output


def test_ready_tasks_by_module(cli):
    from seqio_vocabs import tasks

    tasks.register()
    _, output, _ = cli("preview", "--module_import=seqio_vocabs.tasks", "--task=seqio_vocabs_demo_chat")
    assert re.search(r"⟦no loss: ⟦<\|im_start\|>⟧.*⟧\s▁?a\s", output, re.DOTALL)
    status, _, message = cli("preview", "--module_import=seqio_vocabs.tasks", "--task=none")
    assert status == 1 and "seqio_vocabs_demo_ul2" in message


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--vocab", "none.model", "--data", "a.jsonl"], "none.model: no such file"),
        (["--vocab", DEMO_MODEL, "--data", "*.txt"], "No file matches"),
        (["--vocab", DEMO_MODEL, "--data", "a.jsonl", "--field", "body"], 'a.jsonl, line 1: no field "body"'),
        (["--vocab", DEMO_MODEL, "--data", "bad.jsonl"], "bad.jsonl, line 2: not JSON"),
        (["--vocab", DEMO_MODEL, "--data", "a.jsonl", "--objective", "span_corruption"], "extra_ids"),
        (["--gin_file", "none.gin"], "none.gin"),
        (["--gin_file", "my.gin"], "DATA"),
        (["--gin_bindings", "TASK = = 3"], "Gin"),
        (["--module_import", "no_such_module"], "no_such_module"),
        (["--module_import", "./my_tasks.py"], "./my_tasks.py isn't a module's name"),
        (["--module_import", ""], "isn't a module's name"),
        (["--gin.TOKENIZER=qwen.tiktoken"], "Text needs quotes"),
        (["--gin.TOKENIZER=models/a-1.model"], "Text needs quotes"),
        (["--vocab", DEMO_MODEL, "--data", "qa.csv", "--delimiter=,"], "As flags: --delimiter ';'"),
        (["--vocab", DEMO_MODEL, "--data", "a.jsonl", "--objective=text_to_text"], "As flags: --inputs '{text}'"),
        (["--vocab", DEMO_MODEL, "--data", "chat.jsonl"], "As flags: --objective chat"),
        (["--vocab", DEMO_MODEL, "--data", "chat.jsonl", "--field=messages"], "As flags: --objective chat"),
        (["--vocab", DEMO_MODEL, "--data", "chat.jsonl", "--objective=chat"], "As flags: --chat_template chatml"),
        ([], "--vocab and --data"),
    ],
)
def test_bad_input_gives_one_message(cli, tmp_path, data, monkeypatch, arguments, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "bad.jsonl").write_text('{"text": "a"}\n{"text\n')
    (tmp_path / "qa.csv").write_text("id;text\n1;a\n")
    texts.write_jsonl(tmp_path / "chat.jsonl", [{"messages": [{"role": "assistant", "content": "a"}]}])
    (tmp_path / "my.gin").write_text(CONFIG + f"TOKENIZER = {DEMO_MODEL!r}")
    status, output, messages = cli("preview", *arguments)
    assert (status, output) == (1, "") and messages.startswith("error: ") and message in messages
    assert "Traceback" not in messages and len(messages) < 600


@pytest.mark.parametrize(
    "flag",
    [
        "--extra_ids=0",
        "--field=a",
        "--delimiter=;",
        "--noquoted",
        "--skip_bad_records",
        "--inputs=a",
        "--targets=a",
        "--chat_template=chatml",
        "--parse_special_tokens",
        "--allow_id_zero",
    ],
)
def test_a_flag_that_a_registered_task_would_ignore_is_refused(cli, data, flag):
    sv.add_task("mine", {"train": data}, sv.load(DEMO_MODEL), "lm")
    status, _, messages = cli("preview", flag)
    assert status == 1 and "goes with --vocab and --data" in messages


def test_the_share_of_tokens_with_loss(cli, tmp_path):
    data = texts.write_jsonl(tmp_path / "a.jsonl", [{"prompt": "The shore", "chosen": " crab", "rejected": " the"}])
    _, output, _ = cli("preview", "--vocab", DEMO_MODEL, "--data", data, "--objective=preference")
    assert "Row 1, rejected_decoder_target_tokens" in output and "⟦no loss: ▁shore ⟧ ▁crab" in output
    assert "66.7% of the decoder's 6 tokens have loss" in output


def test_what_best_fit_would_save(cli, tmp_path):
    data = texts.write_jsonl(tmp_path / "a.jsonl", [{"input_ids": [5] * n} for n in [6, 6, 6, 6, 4, 4, 4, 4]])
    flags = "--vocab", DEMO_MODEL, "--data", data, "--objective=tokens", "--lengths=targets=8"
    assert "fill 6 rows.\nWith packing='best_fit' they would fill 4, and save 33.3%" in cli("preview", *flags)[1]
    assert "fill 4 rows.\n\n" in cli("preview", *flags, "--packing=best_fit")[1]


def test_a_mixtures_shares(cli, tmp_path):
    for name, count in ("short", 1), ("long", 7):
        sv.add_task(
            name,
            {"train": texts.write_jsonl(tmp_path / f"{name}.jsonl", [" ".join(["crab"] * count)] * 50)},
            demo(),
            "lm",
        )
    sv.add_mixture("m", {"short": 4, "long": 1})
    output = cli("preview", "--task=m", "--examples=100")[1]
    assert re.search(r"short +80.0% +50.0% +50.0%\nlong +20.0% +50.0% +50.0%", output)


def test_a_step_shows_its_documents(cli, tmp_path):
    lines = [f"crab {n}" for n in range(200)]
    task = sv.add_task("t", {"train": texts.write_jsonl(tmp_path / "a.jsonl", lines)}, demo(), "lm")
    flags = "preview", "--step=1000", "--batch_size=3", "--lengths=targets=16", "--seed=5"
    assert "--packing best_fit" in cli(*flags)[2] and "seqio-vocabs cache" in cli(*flags, "--packing=best_fit")[2]
    build_caches(tmp_path / "cache")
    output = cli(*flags, "--packing=best_fit", "--cache_dirs", tmp_path / "cache")[1]
    batch = sv.DeterministicDataset(task, {"targets": 16}, sv.LMFeatureConverter(packing="best_fit"), seed=5).batch(
        1000, 3
    )
    shown = ids_of(lines[int(number)] for number in re.findall(r"document (\d+)", output))
    assert [id for ids in shown for id in ids] == [id for id in batch["decoder_target_tokens"].ravel() if id]


def test_a_task_without_targets(cli, data):
    features = {"text": seqio.Feature(sv.load(DEMO_MODEL))}
    seqio.TaskRegistry.add("stock", seqio.TextLineDataSource({"train": data}), features)
    status, _, messages = cli("preview")
    assert status == 1 and 'no feature "targets"' in messages


@pytest.mark.slow
def test_demo_is_quiet_and_needs_no_network(tmp_path):
    command = [sys.executable, "-m", "seqio_vocabs", "demo"]
    code = f"import subprocess, sys; sys.exit(subprocess.run({command}, stderr=subprocess.STDOUT).returncode)"
    can_isolate = not subprocess.run("unshare -rn true", shell=True, capture_output=True).returncode
    output = run_python("-c", code, isolated=can_isolate, cwd=tmp_path, env={"HF_HUB_OFFLINE": "1"})
    assert output.startswith("This Gin config") and "⟦<extra_id_0>⟧" in output
    assert re.search(r"epoch [\d,]{9,} .*text.jsonl, record \d+\n\nThe jump .* ms.\n$", output)
    assert not re.search("WARNING|E0000|cuda", output)


def test_help_does_not_load_tensorflow():
    code = "import sys; from seqio_vocabs.cli import main; main.build_parser()"
    assert run_python("-c", code + "; print({'tensorflow', 'numpy'} & set(sys.modules))") == "set()\n"
