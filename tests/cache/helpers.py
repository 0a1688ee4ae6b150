"""Small corpora and Gin files, and ways to run the job and read its result."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

import sentencepiece
import seqio

import seqio_vocabs as sv

ROOT = Path(__file__).parents[2]
DATA = ROOT / "tasks" / "data"
TOKENIZER = DATA / "tokenizer.model"
TEXTS = [json.loads(line)["text"] for line in (DATA / "text.jsonl").read_text().splitlines()]
REFERENCE = sentencepiece.SentencePieceProcessor(model_file=str(TOKENIZER))
ENVIRONMENT = {**os.environ, "PYTHONPATH": os.pathsep.join([str(ROOT), os.environ.get("PYTHONPATH", "")]).strip(":")}
BEAM = "--pipeline_options=--runner=FnApiRunner"


def documents(count):
    return [f"{TEXTS[number % len(TEXTS)]} {number}" for number in range(count)]


def write_jsonl(path, records):
    lines = (json.dumps({"text": record} if isinstance(record, str) else record) + "\n" for record in records)
    Path(path).write_text("".join(lines))
    return str(path)


def expected_ids(texts):
    return [[*ids, REFERENCE.eos_id()] for ids in REFERENCE.encode(list(texts))]


def vocabulary(**options):
    return sv.load(TOKENIZER, **options)


def add_task(source="train.jsonl", name="t", objective="lm", vocab=None, **options):
    """Registers a Task, in place of any of the same name."""
    seqio.TaskRegistry.remove(name)
    source = {"train": source} if isinstance(source, str | Path) else source
    return sv.add_task(name, source, vocab or vocabulary(), objective, **options)


def write_gin(path="my.gin", tokenizer=TOKENIZER):
    Path(path).write_text(
        "include 'seqio_vocabs/configs/vocabularies/t5.gin'\n"
        "include 'seqio_vocabs/configs/objectives/lm.gin'\n"
        f"TOKENIZER = {str(tokenizer)!r}\n"
        "TASK_NAME = 't'\n"
        "DATA = {'train': 'train.jsonl'}\n"
    )
    return str(path)


def as_lists(dataset):
    return [
        {name: x.to_list() if hasattr(x, "to_list") else _plain(x.numpy()) for name, x in example.items()}
        for example in dataset
    ]


def _plain(value):
    return value if isinstance(value, bytes) else value.tolist()


def read(task, root="cache", **options):
    """Each cached document's ids, in order."""
    seqio.set_global_cache_dirs([str(root)])
    dataset = task.get_dataset({"targets": 1 << 20}, use_cached=True, **{"shuffle": False, **options})
    return [example["targets"].tolist() for example in dataset.as_numpy_iterator()]


def contents(folder):
    return {path.name: path.read_bytes() for path in Path(folder).iterdir()}


def start(*arguments, before="", prefix=()):
    """The command as a process of its own. `before` is Python that runs in it first."""
    program = f"{before}\nfrom seqio_vocabs.cli.main import main; main()"
    command = [*prefix, sys.executable, "-c", program, "cache", *map(str, arguments)]
    return subprocess.Popen(command, env=ENVIRONMENT, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)


def finish(process):
    """Its exit status, its output and its messages."""
    output, messages = process.communicate(timeout=300)
    return process.returncode, output, messages


def wait_for(condition, process):
    while not condition():
        assert process.poll() is None, process.communicate()
        time.sleep(0.005)


def error_of(result):
    """The message of a command that failed cleanly."""
    status, _, messages = result
    assert status == 1 and "Traceback" not in messages, messages
    assert messages.count("error: ") == 1, messages
    return messages.partition("error: ")[2]
