"""The caches in stored_cache/ were written with format version 1, and must open forever. Never write them anew.

Beside them lie copies of the demo's text and tokenizer that they were made from.
"""

import json
from pathlib import Path

import pytest
import sentencepiece
import seqio

import seqio_vocabs as sv

FOLDER = Path(__file__).parents[1] / "stored" / "caches"
REFERENCE = sentencepiece.SentencePieceProcessor(model_file=str(FOLDER / "tokenizer.model"))


def register(**options):
    vocabulary = sv.load("tokenizer.model", extra_tokens=["<|im_start|>", "<|im_end|>"], **options)
    questions = {"train": "questions.jsonl"}
    return (
        sv.add_task("lm", {"train": "text.jsonl"}, vocabulary, "lm"),
        sv.add_task("text_to_text", questions, vocabulary, sv.TextToText("question: {question}", "{answer}")),
        sv.add_task("chat", questions, vocabulary, sv.Chat(template="chatml")),
    )


@pytest.fixture(autouse=True)
def in_the_folder(monkeypatch):
    monkeypatch.chdir(FOLDER)
    seqio.set_global_cache_dirs(["v1"])


def read(task, feature, use_cached=True):
    dataset = task.get_dataset({"inputs": 4096, "targets": 4096}, use_cached=use_cached, shuffle=False)
    return [example[feature].tolist() for example in dataset.as_numpy_iterator()]


def expected(file, template):
    records = map(json.loads, (FOLDER / file).read_text(encoding="utf-8").splitlines())
    return [[*REFERENCE.encode(template.format(**record)), REFERENCE.eos_id()] for record in records]


@pytest.mark.filterwarnings("error::UserWarning")
def test_they_open():
    lm, text_to_text, chat = register()
    assert read(lm, "targets") == expected("text.jsonl", "{text}")
    assert read(text_to_text, "inputs") == expected("questions.jsonl", "question: {question}")
    assert read(text_to_text, "targets") == expected("questions.jsonl", "{answer}")
    masked = zip(read(chat, "targets"), read(chat, "loss_mask"), strict=True)
    answers = [[id for id, has_loss in zip(ids, mask, strict=True) if has_loss][:-1] for ids, mask in masked]
    assert REFERENCE.decode(answers) == REFERENCE.decode(expected("questions.jsonl", "{answer}"))


def test_they_verify(cli):
    register()
    status, output, messages = cli("cache", "--verify", "--output_cache_dir=v1")
    assert (status, output.count("verified")) == (0, 3), messages


def test_they_refuse_another_vocabulary():
    with pytest.raises(sv.CacheError, match="the vocabulary was"):
        read(register(extra_ids=1)[0], "targets")
