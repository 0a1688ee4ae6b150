"""The job with no runner named: real worker processes."""

import gzip
import json
import mimetypes
import os
import signal
import sys
import time
from pathlib import Path

import gin
import psutil
import pytest
import seqio

import seqio_vocabs as sv
from tests.cache.helpers import (
    TOKENIZER,
    add_task,
    contents,
    documents,
    error_of,
    expected_ids,
    finish,
    read,
    start,
    vocabulary,
    wait_for,
    write_jsonl,
)

pytestmark = pytest.mark.slow

FLAGS = "--vocab", TOKENIZER, "--name=t", "--output_cache_dir=cache"
# Each process that runs the step leaves a file that says whether it has loaded TensorFlow.
STEPS = """
import logging, mimetypes, os, signal, sys, threading, time
import gin

LAUNCHER, lock = os.getpid(), threading.Lock()

def noting(record):
    if not os.path.exists(name := f"pid-{os.getpid()}"):
        with open(name, "w") as file:
            file.write(str("tensorflow" in sys.modules))
    # The first worker waits for a second, which it could otherwise leave without work.
    deadline = time.time() + 60
    while os.getpid() != LAUNCHER and time.time() < deadline and not others():
        time.sleep(0.01)
    return record

def others():
    return [n for n in os.listdir() if n.startswith("pid-") and int(n[4:]) not in (LAUNCHER, os.getpid())]

@gin.configurable("suffix_of_test", module=__name__)
def suffix(record, word="unbound"):
    return {"text": record["text"] + " " + word}

def dying(record):
    if record["text"].endswith(" 700") and os.getpid() != LAUNCHER and not os.path.exists("spared"):
        if os.path.exists("only once"):
            open("spared", "w").close()
        os.kill(os.getpid(), signal.SIGKILL)
    return record

split, model = "a global that is named like a method", None

def ordinary(record):
    global model
    model = model or {"kelp": 1}
    logging.getLogger("of_step").info("saw %s", record["text"].split()[-1])
    return record

def scoping(record):
    with gin.config_scope("sea"):
        return suffix(record)

def guessing(record):
    return {"text": str(mimetypes.guess_type("a.kelp")[0]) if record["text"].endswith(WHERE) else record["text"]}

class Located:
    def __init__(self):
        self.process = os.getpid()

    def __reduce__(self):
        return Located, ()

    def __call__(self, record):
        return record

def locking(record):
    with lock:
        return record
"""


@pytest.fixture
def steps(monkeypatch, tmp_path, request):
    name = f"steps_{tmp_path.name}"
    Path(f"{name}.py").write_text(STEPS + getattr(request, "param", ""))
    monkeypatch.syspath_prepend(tmp_path)
    yield __import__(name)
    del sys.modules[name]


@pytest.fixture
def job(cli):
    return lambda *arguments: cli("cache", "--output_cache_dir=cache", "--workers=2", *arguments)


def workers_with_tensorflow():
    notes = {int(path.name[4:]): path.read_text() for path in Path().glob("pid-*")}
    return [note == "True" for pid, note in notes.items() if pid != os.getpid()]


def write_gzip(path, texts):
    Path(path).write_bytes(gzip.compress(Path(write_jsonl("plain.tmp", texts)).read_bytes(), 0))
    return path


def test_the_bytes_are_the_same_for_any_number_of_workers_and_no_process_loads_tensorflow():
    texts = documents(9000)
    files = write_gzip("a.jsonl.gz", [*texts[:8000], {"bad": 1}, *texts[8000:8500]]), "b.json"
    Path("b.json").write_text(json.dumps([{"text": text} for text in texts[8500:]], indent=1))
    # Forked workers inherit this, so an import in any process fails the job.
    forbidden = "import sys; sys.addaudithook(lambda event, given: 1 / (event != 'import' or given[0] != 'tensorflow'))"
    made = []
    for workers in 1, 3:
        arguments = *FLAGS, "--skip_bad_records", "--overwrite", f"--workers={workers}", "--data", *files
        status, output, messages = finish(start(*arguments, before=forbidden))
        assert status == 0, messages
        assert output.split()[-1] == "1" and messages.count("a.jsonl.gz, line 8001") == 1
        made.append(contents("cache/t"))
    assert made[0] == made[1]
    assert read(add_task({"train": list(files)}, skip_bad_records=True)) == expected_ids(texts)


def test_a_step_runs_in_workers_without_tensorflow_and_with_its_gin_bindings(steps, job):
    texts = documents(200)
    gin.parse_config(
        f"{steps.__name__}.suffix_of_test.word = 'kelp'\nsea/{steps.__name__}.suffix_of_test.word = 'crab'"
    )
    scoped = gin.get_configurable(f"sea/{steps.__name__}.suffix_of_test")
    task = add_task(write_jsonl("train.jsonl", texts), preprocess=[steps.noting, steps.suffix])
    other = add_task("train.jsonl", "u", preprocess=scoped)
    status, _, messages = job("--min_shards=8")
    assert status == 0 and "warning" not in messages, messages
    assert workers_with_tensorflow() == [False, False]
    assert read(task) == expected_ids(f"{text} kelp" for text in texts)
    assert read(other) == expected_ids(f"{text} crab" for text in texts)


def test_one_compressed_file_keeps_all_the_workers_busy(steps, job):
    texts = documents(9000)
    task = add_task(write_gzip("train.jsonl.gz", texts), preprocess=steps.noting)
    assert job()[0] == 0
    assert workers_with_tensorflow() == [False, False]
    assert len(list(Path("cache/t").glob("train.tfrecord-*"))) == 1
    assert read(task) == expected_ids(texts)


def test_a_bad_record_and_a_warning_come_back_from_the_workers(job):
    add_task(write_jsonl("train.jsonl", [*documents(50), {"txt": "crab"}]))
    message = error_of(job("--min_shards=4"))
    assert message.startswith("Task t, split 'train': ") and "line 51" in message and message.count("Task t") == 1
    Path("train.csv").write_text("Notes on kelp\ntext,id\ncrab,1\nkelp,2\n")
    add_task("train.csv")
    status, _, messages = job("--min_shards=2")
    assert status == 0 and messages.count("warning: ") == 1 and "train.csv" in messages


def test_a_killed_worker_is_replaced_unless_they_all_keep_dying(steps, job):
    texts = documents(9000)
    # Large messages are then on their way to the workers.
    task = add_task(write_gzip("train.jsonl.gz", texts), preprocess=steps.dying)
    assert "fewer --workers" in error_of(job())
    assert not Path("cache/t").exists()
    Path("only once").touch()
    status, _, messages = job()
    assert status == 0 and "A worker process was killed" in messages
    assert read(task) == expected_ids(texts)


@pytest.mark.parametrize("stop", [signal.SIGKILL, signal.SIGINT])
def test_the_workers_end_with_their_launcher_and_the_shards_are_kept(stop):
    texts = documents(6000)
    arguments = *FLAGS, "--data", write_jsonl("train.jsonl", texts), "--min_shards=1500", "--workers=2"
    process = start(*arguments, before="import signal; signal.signal(signal.SIGINT, signal.default_int_handler)")
    wait_for(lambda: len(list(Path("cache").glob(".t.building/*/receipts/train*"))) >= 3, process)
    workers = psutil.Process(process.pid).children()
    process.send_signal(stop)
    # The workers hold the pipes too, so this returns only once they have ended.
    assert "Traceback" not in process.communicate(timeout=60)[1]
    assert len(workers) == 2 and process.returncode in (-signal.SIGKILL, 130) and not Path("cache/t").exists()
    time.sleep(0.1)
    status, output, messages = finish(start(*arguments))
    assert status == 0 and "keeping" in output, messages
    assert read(add_task()) == expected_ids(texts)


def test_ordinary_code_gets_no_warning_and_its_log_reaches_the_launcher(steps, job, texts, caplog):
    add_task(preprocess=[steps.ordinary, steps.noting])
    with caplog.at_level("INFO", "of_step"):
        status, _, messages = job("--min_shards=4")
    assert status == 0 and "warning" not in messages and workers_with_tensorflow() == [False, False]
    assert sorted(int(r.getMessage()[4:]) for r in caplog.records if r.process != os.getpid()) == list(range(60))


# Only the last record shows the setup, so no sample of the first few would.
@pytest.mark.parametrize(
    "steps", ["WHERE = ' 599'\nmimetypes.add_type('sea/weed', '.kelp')"], ids=["setup"], indirect=True
)
@pytest.mark.parametrize(
    ("step", "cause"),
    [
        ("guessing", "sets up a library that its code uses"),
        ("scoping", "calls Gin itself"),
        ("locking", "_thread.lock"),
    ],
)
def test_what_a_copy_cannot_carry_is_refused_and_runs_in_one_process(steps, job, step, cause):
    texts = documents(600)
    gin.parse_config(f"sea/{steps.__name__}.suffix_of_test.word = 'crab'")
    task = add_task(write_jsonl("train.jsonl", texts), preprocess=getattr(steps, step))
    message = error_of(job("--min_shards=2"))
    assert "can't be sent to other processes" in message and cause in message and "--workers 1" in message
    assert job("--workers=1")[0] == 0
    expected = {"guessing": [*texts[:-1], "sea/weed"], "scoping": [f"{text} crab" for text in texts], "locking": texts}
    assert read(task) == expected_ids(expected[step])


@pytest.mark.parametrize("steps", ["mimetypes.add_type('sea/weed', '.kelp')"], ids=["setup"], indirect=True)
def test_the_setup_of_a_library_that_the_step_does_not_use_is_no_obstacle(steps, job, texts):
    task = add_task(preprocess=steps.ordinary)
    assert job("--min_shards=2")[0] == 0 and read(task) == expected_ids(texts)


@pytest.mark.parametrize("steps", ["WHERE = ''"], ids=["everywhere"], indirect=True)
def test_workers_whose_results_differ_from_the_launchers_write_no_shard(steps, job, texts):
    mimetypes.add_type("sea/otter", ".kelp")
    task = add_task(preprocess=steps.guessing)
    assert "gives other results in another process" in error_of(job("--min_shards=4"))
    assert not list(Path("cache").glob(".t.building/*/receipts/*"))
    assert job("--min_shards=4", "--workers=1")[0] == 0
    assert read(task) == expected_ids(["sea/otter"] * len(texts))


def test_a_worker_notices_code_that_is_not_the_launchers(steps, job, texts):
    add_task(preprocess=steps.Located())
    assert "isn't the same in another process: preprocess.0.process" in error_of(job("--min_shards=2"))


def test_a_handwritten_task_and_a_seqio_source_run_in_workers_too(job):
    texts = documents(40)
    for number in range(2):
        Path(f"part{number}.txt").write_text("\n".join(t.replace("\n", " ") for t in texts[20 * number :][:20]))
    source = seqio.TextLineDataSource({"train": "part*.txt"})
    steps = [
        seqio.map_over_dataset(lambda line: {"targets": line}),
        seqio.preprocessors.tokenize,
        seqio.preprocessors.append_eos,
        seqio.CacheDatasetPlaceholder(),
    ]
    own = seqio.TaskRegistry.add("own", source, {"targets": seqio.Feature(vocabulary())}, steps)
    task = sv.add_task("t", source, vocabulary(), "lm")
    status, _, messages = job()
    assert status == 0 and "warning" not in messages, messages
    assert sorted(read(own)) == sorted(read(task)) == sorted(expected_ids(t.replace("\n", " ") for t in texts))
