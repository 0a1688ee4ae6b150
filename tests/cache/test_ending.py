"""The job always ends, and gives back what it held."""

import errno
import fcntl
import os
import random
import signal
import subprocess
import threading
import time
from pathlib import Path

import pytest

import seqio_vocabs as sv
from seqio_vocabs.cache.store import lock
from seqio_vocabs.core.identity import describing
from seqio_vocabs.core.storage import threads
from tests.cache.helpers import (
    TOKENIZER,
    add_task,
    contents,
    documents,
    error_of,
    finish,
    start,
    wait_for,
    write_jsonl,
)

JOB = ("--vocab", TOKENIZER, "--data=train.jsonl", "--name=t", "--min_shards=12", "--workers=2")
# Runs in the launcher. Kills one worker, once, when the function `name` is called for the `count`th time.
KILL = """
import multiprocessing, os, signal
from seqio_vocabs.cache.job import local, processes

def killing(owner, name, count, after):
    function, calls = getattr(owner, name), []
    def kill():
        calls.append(1)
        if len(calls) == count and (children := multiprocessing.active_children()):
            os.kill(children[{victim} % len(children)].pid, signal.SIGKILL)
            open("killed", "w").close()
    def call(*arguments, **options):
        after or kill()
        result = function(*arguments, **options)
        after and kill()
        return result
    setattr(owner, name, call)

killing({phase})
"""
PHASES = {
    "starting": "processes.Launcher, '_start', {few}, True",
    "asked": "processes.Pool, '_ask', {many}, False",
    "answered": "processes.Pool, '_ask', {many}, True",
    "shutting down": "local._Job, '_write', 1, True",
}


@pytest.mark.slow
@pytest.mark.parametrize("phase", PHASES)
def test_a_worker_is_killed_in_each_phase(phase):
    write_jsonl("train.jsonl", documents(3000))
    assert finish(start(*JOB, "--output_cache_dir=whole"))[0] == 0
    rng = random.Random(phase)
    for attempt in range(2):
        where = PHASES[phase].format(few=rng.randint(1, 2), many=rng.randint(1, 12))
        kill = KILL.format(phase=where, victim=rng.randrange(2))
        status, _, messages = finish(start(*JOB, f"--output_cache_dir={attempt}", before=kill))
        assert status == 0, messages
        os.remove("killed")
        assert contents(f"{attempt}/t") == contents("whole/t")


@pytest.mark.slow
def test_sigterm_releases_the_lease_and_the_unfinished_shards(monkeypatch):
    write_jsonl("train.jsonl", documents(6000))
    os.mkdir("temporary")
    arguments = *JOB, "--min_shards=600", "--output_cache_dir", Path("store").absolute().as_uri()
    process = start(*arguments, prefix=["env", f"TMPDIR={Path('temporary').absolute()}"])
    wait_for(lambda: any(Path("store").glob(".t.building/*/receipts/train*")), process)
    process.terminate()
    assert finish(process)[0] == -signal.SIGTERM
    assert not [*Path("store").glob(".t.claims/*"), *Path("store").glob(".t.building/*/partial/*")]
    assert not os.listdir("temporary")
    _, output, messages = finish(start(*arguments))
    assert "keeping" in output, messages


def test_a_job_whose_lease_ran_out_stops(texts, cache, monkeypatch):
    add_task()
    monkeypatch.setattr(lock, "_LEASE_SECONDS", 2 * lock._RENEWAL_SECONDS)  # So it is over at once.
    assert "couldn't renew its lease" in error_of(cache("--output_cache_dir", Path("store").absolute().as_uri()))
    assert not Path("store/t").exists() and not os.listdir("store/.t.claims")


def test_a_lease_lasts_only_while_it_is_renewed(monkeypatch):
    monkeypatch.setattr(lock, "_RENEWAL_SECONDS", 0.01)
    now, renewed, write = [time.time()], threading.Semaphore(0), lock.storage.write_bytes
    monkeypatch.setattr(lock, "time", type("Clock", (), {"time": lambda: now[0]}))
    monkeypatch.setattr(lock.storage, "write_bytes", lambda *arguments: (write(*arguments), renewed.release()))
    with lock.locked(Path("store/t").absolute().as_uri()):
        for _ in range(3):
            now[0] += 200
            while renewed.acquire(blocking=False):
                pass
            assert all(renewed.acquire(timeout=60) for _ in range(2))
            lock.check_leases()
        now[0] += 300
        with pytest.raises(sv.CacheError, match="couldn't renew"):
            lock.check_leases()


def test_without_flock_an_old_claim_expires_and_a_new_one_is_named(texts, cache, build, monkeypatch):
    def refuse(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr(fcntl, "flock", refuse)
    add_task()
    os.makedirs("cache/.t.claims")
    Path("cache/.t.claims/other").touch()
    assert ".t.claims/other" in error_of(cache())
    os.utime("cache/.t.claims/other", (0, time.time() - 3 * 86400))
    assert "cached in" in build()


@pytest.mark.slow
def test_a_full_temporary_folder_is_named():
    os.mkdir("small")
    mount = "mount -t tmpfs -o size=4k tmpfs small && mount -t tmpfs -o size=4k tmpfs /dev/shm"
    if subprocess.run(["unshare", "-rm", "sh", "-c", mount], capture_output=True).returncode:
        pytest.skip("A small disk needs `unshare -rm`, which this system doesn't allow.")
    prefix = ["unshare", "-rm", "sh", "-c", f'{mount} && cp train.jsonl /dev/shm 2>&-; TMPDIR=$PWD/small "$@"', "sh"]
    write_jsonl("train.jsonl", documents(3000))
    status, _, messages = finish(start(*JOB, "--output_cache_dir=cache", prefix=prefix))
    assert status == 0, messages  # Such a job needs neither.
    Path("mine.py").write_text(
        "import seqio, seqio_vocabs as sv\n"
        f"features = {{'targets': seqio.Feature(sv.load({str(TOKENIZER)!r}))}}\n"
        "steps = [seqio.map_over_dataset(lambda x: {'targets': x}), seqio.preprocessors.tokenize]\n"
        "source = seqio.TextLineDataSource({'train': 'train.jsonl'})\n"
        "seqio.TaskRegistry.add('mine', source, features, [*steps, seqio.CacheDatasetPlaceholder()])\n"
    )
    message = error_of(finish(start("--module_import=mine", "--output_cache_dir=cache", "--workers=1", prefix=prefix)))
    assert f"{Path('small').absolute()} is full" in message and "TMPDIR" in message


@pytest.mark.parametrize(
    ("files", "cores"),
    [
        ({"cpu.max": "400000 100000"}, 4),
        ({"cpu.max": "150000 100000"}, 2),
        ({"cpu.max": "max 100000"}, 96),
        ({"cpu/cpu.cfs_quota_us": "300000", "cpu/cpu.cfs_period_us": "100000"}, 3),
        ({"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 96),
    ],
)
def test_a_containers_quota_limits_the_workers(files, cores, tmp_path, monkeypatch):
    (tmp_path / "cpu").mkdir()
    for name, text in files.items():
        (tmp_path / name).write_text(text + "\n")
    monkeypatch.setattr(threads, "_CGROUPS", tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(96))
    assert threads.count_cores() == cores


@pytest.mark.parametrize("kind", [set, list, dict.fromkeys])
def test_any_edit_of_a_large_table_shows(kind):
    def described(values):
        table = kind(values)
        return describing.describe({"step": lambda record: record in table}).settings

    values = [*map(str, range(20_000))]
    assert described([*values, -1]) == described([*values, -1]) != described([*values, -2])
