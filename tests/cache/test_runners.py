"""The job on Beam's runners, and its ports when it runs without one."""

import os
import shutil
import subprocess
import sys
import threading
from pathlib import Path

import pytest
import seqio

import seqio_vocabs as sv
from tests.cache.helpers import (
    TOKENIZER,
    add_task,
    as_lists,
    documents,
    error_of,
    expected_ids,
    read,
    start,
    write_gin,
    write_jsonl,
)

ONLY_LOOPBACK = ["unshare", "-rn", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
OWN_SOURCE = """
import seqio, tensorflow as tf

def texts(split, shuffle_files):
    return tf.data.Dataset.from_tensor_slices(["kelp", "a crab"])

SOURCE = seqio.FunctionDataSource(texts, ["train"])
"""


def needs_own_network():
    if not shutil.which("unshare") or subprocess.run([*ONLY_LOOPBACK, "true"], capture_output=True).returncode:
        pytest.skip("This needs a network with only loopback, and this system doesn't allow `unshare -rn`.")


@pytest.mark.beam
def test_beams_multi_process_runner(texts):
    needs_own_network()
    options = "--pipeline_options=--runner=FnApiRunner,--direct_running_mode=multi_processing,--direct_num_workers=2"
    arguments = "--gin_file", write_gin(), "--output_cache_dir=cache", "--min_shards=4", options
    process = start(*arguments, prefix=ONLY_LOOPBACK)
    _, messages = process.communicate(timeout=300)
    assert process.returncode == 0, messages
    assert read(add_task(vocab=sv.load(TOKENIZER, extra_ids=100))) == expected_ids(texts)


@pytest.mark.slow
def test_with_no_runner_named_it_needs_no_network_and_opens_no_port():
    needs_own_network()
    write_jsonl("train.jsonl", documents(5000))
    process = start("--gin_file", write_gin(), "--output_cache_dir=cache", "--min_shards=100", prefix=ONLY_LOOPBACK)
    tables = [Path(f"/proc/{process.pid}/net/{kind}") for kind in ("tcp", "tcp6")]
    sockets, looks = [], 0
    while not Path("cache/t").exists() and process.poll() is None:
        if Path("cache/.t.building").exists():
            sockets += [line for table in tables if table.exists() for line in table.read_text().splitlines()[1:]]
            looks += 1
        threading.Event().wait(0.02)
    output, messages = process.communicate(timeout=300)
    assert process.returncode == 0, messages
    assert looks and not sockets
    assert "5,000" in output and "100/100" in messages
    assert all(line.startswith("Caching") for line in messages.splitlines() if line)


@pytest.fixture
def runner():
    """Each test names its own."""
    return "--noverify"


# These come last, since the cluster takes memory and time for as long as it is up.
@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    """Two worker processes in a folder of their own."""
    distributed = pytest.importorskip("distributed")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path_factory.mktemp("workers"))
        loopback = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "scheduler_kwargs": {"dashboard": False}}
        cluster = distributed.LocalCluster(n_workers=2, threads_per_worker=1, memory_limit=0, **loopback)
    with cluster, distributed.Client(cluster, set_as_default=False) as client:
        yield client


@pytest.fixture
def on_dask(cluster):
    return f"--pipeline_options=--runner=DaskRunner,--dask_client_address={cluster.scheduler.address}"


@pytest.mark.beam
def test_workers_in_another_folder_rebuild_the_task(cluster, on_dask, texts, build, monkeypatch):
    Path("own_source.py").write_text(OWN_SOURCE)
    monkeypatch.syspath_prepend(Path.cwd())
    gone = Path(shutil.copy(TOKENIZER, "gone.model"))
    own = add_task(__import__("own_source").SOURCE, "own", vocab=sv.load(gone))
    gone.unlink()
    gin_file = write_gin(tokenizer=shutil.copy(TOKENIZER, "my.model"))
    write_jsonl("train.jsonl", [*({"body": text} for text in texts), {"bad": 1}])
    bindings = "--gin.seqio_vocabs.LM.field='body'", "--gin.seqio_vocabs.add_task.skip_bad_records=True"
    output = build("--gin_file", gin_file, *bindings, "--min_shards=8", on_dask)

    assert output.split()[-1] == "1"
    assert read(own) == expected_ids(["kelp", "a crab"])
    task = seqio.TaskRegistry.get("t")
    cached, uncached = (task.get_dataset({"targets": 40}, use_cached=c, shuffle=False) for c in (True, False))
    assert as_lists(cached) == as_lists(uncached)
    seen = cluster.run(lambda: (os.getpid(), os.getcwd(), "seqio_vocabs.cache.job.worker" in sys.modules)).values()
    assert len({pid for pid, _, _ in seen} - {os.getpid()}) == 2
    assert all(folder != os.getcwd() and has_worked for _, folder, has_worked in seen)


@pytest.mark.beam
def test_a_workers_error_comes_back_as_one_message(on_dask, cache):
    add_task(write_jsonl("train.jsonl", ["kelp", {"txt": "crab"}]))
    message = error_of(cache(on_dask))
    assert message.startswith("Task t, split 'train': ") and "line 2" in message and message.count("\n") == 1


@pytest.mark.beam
def test_a_relative_path_that_workers_resolve_otherwise_is_refused(on_dask, cache):
    Path("lines.txt").write_text("kelp\n")
    add_task(seqio.TextLineDataSource({"train": "lines.txt"}))
    assert "Give the source absolute paths" in error_of(cache(on_dask))


@pytest.mark.beam
def test_a_task_that_cannot_be_pickled_runs_only_here(on_dask, texts, cache, build):
    lock = threading.Lock()

    def lines(split, shuffle_files):
        with lock:
            return seqio.TextLineDataSource({split: "train.jsonl"}).get_dataset(split, shuffle=False)

    add_task(seqio.FunctionDataSource(lines, ["train"]))
    assert "can't be sent to other processes" in error_of(cache(on_dask))
    assert "cached in" in build("--workers=1")
