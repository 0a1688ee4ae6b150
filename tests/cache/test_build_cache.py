"""The job as a Python call, and the flags that spare the command a module."""

import json
import shlex
from pathlib import Path

import pytest
import seqio

import seqio_vocabs as sv
from tests.cache.helpers import (
    REFERENCE,
    TOKENIZER,
    add_task,
    contents,
    documents,
    error_of,
    expected_ids,
    read,
    vocabulary,
    write_jsonl,
)
from tests.helpers import run_python

SCRIPT = """
import os
import seqio_vocabs as sv

print("started")
SUFFIX = " kelp"

def step(record):
    open(f"pid-{{os.getpid()}}", "w").close()
    return {{"text": record["text"] + SUFFIX}}

task = sv.add_task("t", {{"train": "train.jsonl"}}, sv.load({tokenizer!r}), "lm", preprocess=step)
print(sv.build_cache(task, "cache", workers=2, min_shards=4)["t"])
"""
FLAGS = "--vocab", TOKENIZER, "--name=t"


def documents_in(folder, split="train"):
    rows = sv.open_dataset(folder, {"targets": 4096}, split=split, num_epochs=1, packing=None, shuffle=False)
    return [rows.document(rows.origins(number)[0]) for number in range(len(rows))]


def ids_in(folder, split="train"):
    return [document["targets"].tolist() for document in documents_in(folder, split)]


def test_it_writes_what_the_command_does(texts, build):
    task = add_task()
    assert sv.build_cache(task, Path("own"), workers=1) == {"t": str(Path("own/t").absolute())}
    assert read(task, "own") == expected_ids(texts)
    seqio.set_global_cache_dirs([])
    build()
    assert contents("own/t") == contents("cache/t")


def test_a_mixture_stands_for_its_tasks_and_a_cache_that_fits_is_kept(texts):
    sv.add_mixture("both", [add_task(name="a"), add_task(name="b")])
    assert sorted(sv.build_cache(["both", "a"], "cache", workers=1)) == ["a", "b"]
    written = Path("cache/a/COMPLETED").stat().st_mtime_ns
    sv.build_cache("a", "cache")
    assert Path("cache/a/COMPLETED").stat().st_mtime_ns == written


def test_a_cache_that_does_not_fit_is_refused_with_a_call_that_rebuilds_it(texts):
    sv.build_cache(add_task(), "cache", workers=1)
    task = add_task(vocab=vocabulary(extra_ids=3))
    with pytest.raises(sv.CacheError, match="the vocabulary was") as refusal:
        sv.build_cache(task, "cache")
    eval(str(refusal.value).partition("Rebuild it: ")[2].splitlines()[0], {"build_cache": sv.build_cache})
    assert read(task) == expected_ids(texts)


@pytest.mark.parametrize(
    ("tasks", "options", "message"),
    [
        ("u", {}, "named 'u'. Pass one of t"),
        ([], {}, "no Task"),
        ("t", {"workers": 0}, "workers is 0"),
        ("t", {"min_shards": 3, "max_shards": 2}, "min_shards 3 is above max_shards 2"),
    ],
)
def test_bad_arguments(tasks, options, message, texts):
    add_task()
    with pytest.raises(sv.CacheError, match=message):
        sv.build_cache(tasks, "cache", **options)


@pytest.mark.slow
def test_a_script_without_a_guard_runs_once_and_its_step_runs_in_the_workers():
    write_jsonl("train.jsonl", texts := documents(3000))
    Path("script.py").write_text(SCRIPT.format(tokenizer=str(TOKENIZER)))
    started, folder = run_python("script.py").splitlines()
    assert started == "started" and len(list(Path().glob("pid-*"))) > 1
    assert ids_in(folder) == expected_ids(f"{text} kelp" for text in texts)


def test_flags_for_fields_the_end_token_and_more_splits(cli, cache, build):
    for name in "a", "b", "c":
        write_jsonl(f"{name}.jsonl", [{"text": f"crab {name}", "id": name}])
    flags = *FLAGS, "--data=a.jsonl", "--keep_fields=id", "--extra_tokens=<end>", "--end_token=<end>"
    flags += "--split_data=validation=b.jsonl", "--split_data=validation=c.jsonl"
    build(*flags)
    for split, names in ("train", "a"), ("validation", "bc"):
        assert ids_in("cache/t", split) == [[*REFERENCE.encode(f"crab {name}"), len(REFERENCE)] for name in names]
        assert [document["id"] for document in documents_in("cache/t", split)] == [name.encode() for name in names]

    write_jsonl("c.jsonl", [{"text": "kelp and more", "id": "d"}])
    advised = shlex.split(error_of(cache(*flags)).partition("seqio-vocabs ")[2])
    assert cli(*advised, "--workers=1")[0] == 0
    assert [document["id"] for document in documents_in("cache/t", "validation")] == [b"b", b"d"]
    assert "both give the split 'train'" in error_of(cache(*FLAGS, "--data=a.jsonl", "--split_data=train=b.jsonl"))


def test_the_flag_for_which_turns_have_loss(cache, build):
    turns = [
        {"role": role, "content": word}
        for role, word in zip(["user", "assistant"] * 2, ["a", "crab", "b", "kelp"], strict=True)
    ]
    Path("a.jsonl").write_text(json.dumps({"messages": turns}))
    flags = *FLAGS, "--data=a.jsonl", "--loss_on=last"
    assert "--loss_on is for --objective chat" in error_of(cache(*flags))
    template = "{% for m in messages %}{{ m.content }}{{ eos_token }}{% endfor %}"
    build(*flags, "--objective=chat", f"--chat_template={template}")
    (chat,) = documents_in("cache/t")
    assert REFERENCE.decode(chat["targets"][chat["loss_mask"] > 0].tolist()) == "kelp"


def test_a_name_with_a_hyphen_is_told_why_not(texts, cache):
    assert "SeqIO" in error_of(cache("--vocab", TOKENIZER, "--data=train.jsonl", "--name=web-text"))
