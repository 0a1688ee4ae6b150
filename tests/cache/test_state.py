"""A step with state gives what one process gives on reading the source once, in order. Or the job refuses."""

import random
import sys
from pathlib import Path

import pytest
import seqio
import tensorflow as tf

import seqio_vocabs as sv
from tests.cache.helpers import BEAM, add_task, documents, error_of, expected_ids, read, write_jsonl

STEPS = """
import itertools, os, random, sys

seen = set()

def first_time(record):
    if record["text"].endswith(" 4000") and os.path.exists("interrupt"):
        os.remove("interrupt")
        raise KeyboardInterrupt
    if record["text"] in seen:
        return None
    seen.add(record["text"])
    return record | {"size": len(record["text"])}

def late(record):
    return first_time(record) if int(record["text"].split()[-1]) > 2000 else record

def hidden(record):
    with open("tally", "a") as file:
        file.write(".")
        return {"text": f"{record['text']} {file.tell()}"}

def first_thousands(record, numbers=(number for number in itertools.count())):
    return record if next(numbers) < 3000 else None

def coin(record):
    return record if random.random() < 0.5 else None

def leaving(record):
    return sys.exit(0) if record["text"].endswith(" 2900") else record
"""


@pytest.fixture
def fresh_steps(monkeypatch, tmp_path):
    """Gives the module as a new process would have it."""
    Path("stateful.py").write_text(STEPS)
    monkeypatch.syspath_prepend(tmp_path)

    def fresh():
        sys.modules.pop("stateful", None)
        return __import__("stateful")

    return fresh


@pytest.fixture
def job(cli):
    return lambda *arguments: cli("cache", "--output_cache_dir=cache", *arguments)


@pytest.fixture
def twice():
    texts = documents(5000)
    write_jsonl("train.jsonl", texts * 2)
    return texts


@pytest.mark.slow_after_first
@pytest.mark.parametrize("keep_fields", [["size"], []])
@pytest.mark.parametrize("workers", [2, 1])
def test_a_step_that_drops_repeats(workers, keep_fields, twice, fresh_steps, job):
    add_task(preprocess=fresh_steps().first_time, keep_fields=keep_fields)
    status, _, messages = job(f"--workers={workers}", "--min_shards=8")
    assert status == 0 and messages.count("one process runs it") == 1, messages

    task = add_task(preprocess=fresh_steps().first_time, keep_fields=keep_fields)
    assert read(task) == expected_ids(twice)
    for arguments in (), ("--verify",):
        add_task(preprocess=fresh_steps().first_time, keep_fields=keep_fields)
        status, _, messages = job(*arguments)
        assert status == 0, messages


def test_an_interrupted_job_starts_again(twice, fresh_steps, job):
    Path("interrupt").touch()
    add_task(preprocess=fresh_steps().first_time)
    assert job("--workers=1", "--min_shards=8")[0] == 130
    add_task(preprocess=fresh_steps().first_time)
    assert job("--workers=1", "--min_shards=8")[0] == 0
    assert read(add_task(preprocess=fresh_steps().first_time)) == expected_ids(twice)


@pytest.mark.slow
def test_state_that_shows_late_is_refused_with_advice_that_works(twice, fresh_steps, job):
    add_task(preprocess=fresh_steps().late)
    assert "Pass --workers 1" in error_of(job("--workers=2", "--min_shards=8"))
    add_task(preprocess=fresh_steps().late)
    assert job("--workers=1", "--min_shards=8")[0] == 0
    assert read(add_task(preprocess=fresh_steps().late)) == expected_ids(twice + twice[:2001])


def test_state_that_cannot_be_seen_is_refused(twice, fresh_steps, job):
    add_task(preprocess=fresh_steps().hidden)
    assert "other results when it is run again" in error_of(job("--workers=1"))


def test_a_holdout_is_refused_since_it_reads_the_source_twice(twice, fresh_steps, job):
    add_task(preprocess=fresh_steps().first_time, holdout=0.1)
    assert "must run once on each record" in error_of(job())


def test_a_generator_is_state(twice, fresh_steps, job):
    add_task(preprocess=fresh_steps().first_thousands)
    assert job("--workers=1")[0] == 0
    assert read(add_task(preprocess=fresh_steps().first_thousands)) == expected_ids(twice[:3000])


def test_late_state_is_refused_under_a_holdout_and_in_a_stream(twice, fresh_steps, job):
    add_task(preprocess=fresh_steps().late, holdout=0.1)
    assert "must run once on each record" in error_of(job("--workers=1"))
    assert not Path("cache/t").exists()
    task = add_task(preprocess=fresh_steps().late)
    with pytest.raises(tf.errors.OpError, match="keeps state"):
        list(task.get_dataset({"targets": 64}, num_epochs=2).batch(1).map(len))


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("step", ["first_time", "late"])
@pytest.mark.parametrize("is_interrupted", [False, True])
def test_a_step_that_has_run_in_this_process_is_refused_until_it_is_fresh(step, is_interrupted, twice, fresh_steps):
    task = add_task(preprocess=getattr(steps := fresh_steps(), step))
    if is_interrupted:
        Path("interrupt").touch()
        with pytest.raises(KeyboardInterrupt):
            sv.build_cache(task, "cache", workers=1)
    else:
        assert sv.build_cache(task, "cache", workers=1) == sv.build_cache(task, "cache", workers=1)
    with pytest.raises(sv.DataError, match="an earlier read in this process"):
        sv.build_cache(add_task(preprocess=getattr(steps, step)), "cache", workers=1, overwrite=True)
    steps.seen.clear()
    sv.build_cache(task := add_task(preprocess=getattr(steps, step)), "cache", workers=1, overwrite=True)
    assert read(task) == expected_ids(twice if step == "first_time" else twice + twice[:2001])


@pytest.mark.beam
def test_a_cluster_is_refused(twice, fresh_steps, job):
    add_task(preprocess=fresh_steps().first_time)
    assert "Leave out --pipeline_options" in error_of(job(f"{BEAM},--direct_running_mode=multi_processing"))


def test_a_stream_is_refused(twice, fresh_steps):
    task = add_task(preprocess=fresh_steps().first_time)
    with pytest.raises(sv.DataError, match="seqio-vocabs cache"):
        next(iter(task.get_dataset({"targets": 64})))


def test_a_random_step_gives_what_one_process_gives_and_says_so(twice, fresh_steps, job):
    task = add_task(preprocess=fresh_steps().coin)
    random.seed(5)
    status, _, messages = job("--workers=2", "--min_shards=8")
    assert status == 0 and "can't be repeated" in messages
    generator = random.Random(5)
    assert read(task) == expected_ids(text for text in twice * 2 if generator.random() < 0.5)


@pytest.mark.slow_after_first
@pytest.mark.parametrize("workers", [1, 2])
def test_a_step_that_exits_is_an_error(workers, twice, fresh_steps, job):
    add_task(preprocess=fresh_steps().leaving, skip_bad_records=True)
    assert "sys.exit" in error_of(job(f"--workers={workers}"))
    assert not Path("cache/t").exists()


def test_an_edited_attribute_of_a_step_is_refused(texts, job):
    def step(record):
        return {"text": record["text"][: step.limit]}

    step.limit = 3
    add_task(preprocess=step)
    assert job("--workers=1")[0] == 0
    seqio.TaskRegistry.reset()
    step.limit = 5
    with pytest.raises(sv.CacheError, match=r"attributes\) has changed"):
        read(add_task(preprocess=step))
