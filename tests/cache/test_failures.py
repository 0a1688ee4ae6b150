"""Kills, failing writes and two jobs at once, with real processes."""

import os
import signal
import subprocess
from pathlib import Path

import pytest
import seqio

import seqio_vocabs as sv
from seqio_vocabs.cache.store.lock import locked
from tests.cache.helpers import (
    BEAM,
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

# A job that is given by flags loads no TensorFlow, and so starts several times as fast.
JOB = ("--vocab", TOKENIZER, "--data=train.jsonl", "--name=t", "--output_cache_dir=cache")


@pytest.fixture(
    params=["--workers=1", pytest.param(f"{BEAM},--direct_num_workers=1", marks=pytest.mark.beam)],
    ids=["local", "beam"],
)
def runner(request):
    return request.param


def finished_shards():
    names = [path.name for path in Path("cache").glob(".t.building/*/receipts/train*")]
    return {name: next(Path("cache").glob(f".t.building/*/cache/{name}")).stat().st_mtime_ns for name in names}


@pytest.mark.slow
def test_a_second_job_is_refused_and_a_killed_one_keeps_its_shards(runner, cache, build):
    texts = documents(4000)
    write_jsonl("train.jsonl", texts)
    process = start(*JOB, runner, "--min_shards=400")
    try:
        wait_for(lambda: len(finished_shards()) >= 3, process)
        process.send_signal(signal.SIGSTOP)
        add_task(vocab=vocabulary(extra_ids=3))
        assert "Another job is writing" in error_of(cache("--overwrite"))
    finally:
        process.kill()
    assert finish(process)[0] == -signal.SIGKILL

    task = add_task(allow_id_zero=True)  # As the flags make it.
    assert not Path("cache/t").exists()
    with pytest.raises(sv.CacheError, match="has no cache"):
        read(task)
    damaged, *kept = (finished := finished_shards())
    assert len(finished) < 400
    path = next(Path("cache").glob(f".t.building/*/cache/{damaged}"))
    path.write_bytes(path.read_bytes()[::-1])
    assert f"keeping {len(kept)} finished shards" in build("--min_shards=400")
    assert all(Path("cache/t", name).stat().st_mtime_ns == finished[name] for name in kept)
    assert read(task) == expected_ids(texts)
    assert not Path("cache/.t.building").exists()
    build("--verify")


@pytest.mark.slow
def test_a_failing_write_leaves_the_old_cache_whole(runner, texts, build):
    old = add_task()
    build()
    before = contents("cache/t")
    source = {"train": "train.jsonl", "large": write_jsonl("large.jsonl", documents(1000))}
    Path("job_tasks.py").write_text(
        f"import seqio_vocabs as sv\nsv.add_task('t', {source}, sv.load({str(TOKENIZER)!r}), 'lm')\n"
    )
    # Under the limit, Python would keep a cut-off .pyc file, and every later import of that module would fail.
    limit = "import resource, sys; sys.dont_write_bytecode = True\n"
    limit += "resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000))"
    arguments = "--module_import=job_tasks", "--output_cache_dir=cache", "--overwrite"
    result = finish(start(*arguments, runner, before=limit))
    assert "Can't write" in error_of(result) and "File too large" in error_of(result)
    assert all(line.startswith(("Caching", "error: ")) for line in result[2].splitlines() if line), result[2]
    assert contents("cache/t") == before
    assert read(old) == expected_ids(texts)
    assert not list(Path("cache").glob(".t.building/*/partial/*"))
    task = add_task(source)
    build("--overwrite")
    assert read(task, split="large") == expected_ids(documents(1000))


@pytest.mark.slow
def test_a_full_disk_leaves_nothing_that_reads_as_complete(runner):
    Path("cache").mkdir()
    mount = "mount -t tmpfs -o size=100k tmpfs cache"
    if subprocess.run(f"unshare -rm {mount}", shell=True, capture_output=True).returncode:
        pytest.skip("A small disk needs `unshare -rm`, which this system doesn't allow.")
    write_jsonl("train.jsonl", documents(3000))
    script = f'{mount}; "$@"; status=$?; find cache -type f; exit $status'
    result = finish(start(*JOB, runner, "--min_shards=20", prefix=["unshare", "-rm", "sh", "-c", script, "sh"]))
    assert "No space left on device" in error_of(result) and "finished shards are kept" in error_of(result)
    assert "receipts/train.tfrecord" in result[1]
    assert "COMPLETED" not in result[1] and "cache/t/" not in result[1].replace("building", "")


KILL_BEFORE_THE_SWAP = """
import os, signal, sys
def kill(event, arguments):
    if event == "os.rename" and str(arguments[1]).endswith("/cache/t"):
        os.kill(os.getpid(), signal.SIGKILL)
sys.addaudithook(kill)
"""


@pytest.mark.slow
def test_a_kill_between_the_two_renames_is_recovered(texts, build):
    add_task()
    build()
    assert (
        finish(start(*JOB, "--workers=1", "--extra_ids=3", "--overwrite", before=KILL_BEFORE_THE_SWAP))[0]
        == -signal.SIGKILL
    )
    assert not Path("cache/t").exists()
    task = add_task(vocab=vocabulary(extra_ids=3))
    assert "already cached" in build()
    assert read(task) == expected_ids(texts)
    assert not Path("cache/.t.building").exists()


def test_a_bad_record_fails_an_overwrite_and_mending_it_keeps_the_other_split(texts, cache, build):
    add_task()
    build()
    before = contents("cache/t")
    task = add_task({"train": "train.jsonl", "validation": write_jsonl("validation.jsonl", ["kelp", {"txt": "x"}])})
    message = error_of(cache("--overwrite"))
    assert "Task t, split 'validation'" in message and "validation.jsonl, line 2" in message
    assert contents("cache/t") == before
    write_jsonl("validation.jsonl", [])
    assert "split 'validation' is empty" in error_of(cache("--overwrite"))
    write_jsonl("validation.jsonl", ["kelp", "crab"])
    assert "keeping 1 finished shard," in build("--overwrite")
    assert read(task, split="validation") == expected_ids(["kelp", "crab"])


def test_shards_of_a_source_that_changed_are_not_kept(texts, cache, build):
    add_task({"train": "train.jsonl", "validation": write_jsonl("validation.jsonl", [])})
    error_of(cache("--min_shards=2"))
    times = os.stat("train.jsonl")
    write_jsonl("train.jsonl", texts[::-1])
    os.utime("train.jsonl", ns=(times.st_atime_ns, times.st_mtime_ns))
    task = add_task()
    assert "keeping" not in build("--min_shards=2")
    assert read(task) == expected_ids(texts[::-1])
    assert not list(Path("cache/t").glob("*validation*"))


class Meddler:
    """A tokenizer that appends to the source while it is read."""

    vocab_size, eos_id, pad_id = 256, 1, 0

    def encode(self, text):
        if text == "meddle":
            with open("train.jsonl", "a") as file:
                file.write("\n")
        return list(text.encode())

    def decode(self, ids):
        return bytes(ids).decode(errors="replace")


def test_a_source_that_changes_during_the_job_is_an_error(cache):
    add_task(write_jsonl("train.jsonl", ["meddle"]), vocab=sv.PythonVocabulary(Meddler()))
    assert "changed while Task t was cached" in error_of(cache())
    assert not Path("cache/t").exists()


def test_an_overwrite_spares_what_else_lies_in_the_folder(texts, build):
    outer, inner = add_task(name="a"), add_task(name="a:b")
    build("--min_shards=3")
    Path("cache/a/notes.txt").write_text("mine")
    build("--tasks=a", "--overwrite", "--min_shards=2")
    assert read(outer) == read(inner) == expected_ids(texts)
    assert Path("cache/a/notes.txt").read_text() == "mine"
    build("--verify")


def test_a_store_without_locks_or_renamed_folders(texts, cache, build):
    root = Path("store").absolute().as_uri()
    task = add_task()
    with locked(f"{root}/t"):
        assert "Another job is writing" in error_of(cache("--output_cache_dir", root))
    Path("store/.t.claims/killed").touch()
    os.utime("store/.t.claims/killed", (0, 0))
    build("--output_cache_dir", root, "--min_shards=3")
    build("--output_cache_dir", root, "--min_shards=2", "--overwrite")
    assert read(task, root) == expected_ids(texts)
    seqio.TaskRegistry.reset()
    assert "t: verified" in build("--output_cache_dir", root, "--verify")


def test_files_that_are_only_named_like_a_caches_are_not_replaced_unasked(texts, cache, build):
    Path("cache/t").mkdir(parents=True)
    for name in "train.tfrecord-00000-of-00002", "manifest.json":
        Path("cache/t", name).write_text("mine")
    before, task = contents("cache/t"), add_task()
    message = error_of(cache())
    assert "manifest.json and 1 more" in message and "--overwrite" in message
    assert contents("cache/t") == before
    build("--overwrite")
    assert read(task) == expected_ids(texts)


@pytest.mark.parametrize("source", ["cache/t/train.tfrecord-00000-of-00002", "link"])
def test_a_cache_never_replaces_its_source(source, cache):
    Path("cache/t").mkdir(parents=True)
    Path("link").symlink_to(write_jsonl("cache/t/train.tfrecord-00000-of-00002", ["kelp"]))
    before = contents("cache/t")
    add_task(source, format="jsonl")
    assert "would replace its source file" in error_of(cache("--overwrite"))
    assert contents("cache/t") == before
