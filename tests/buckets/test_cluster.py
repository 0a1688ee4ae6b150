"""The cache job on Dask, with a scheduler and two workers that share only the bucket."""

import contextlib
import os
import subprocess
import sys
from pathlib import Path

import portpicker
import pytest

from tests.cache.helpers import ENVIRONMENT, add_task, contents, documents, write_jsonl

pytestmark = [pytest.mark.buckets, pytest.mark.beam]

SHARDS = 24


@contextlib.contextmanager
def dask(folder, role, *arguments):
    folder.mkdir()
    command = [sys.executable, "-m", f"distributed.cli.dask_{role}", "--host=127.0.0.1", "--no-dashboard", *arguments]
    own = os.environ | {"PYTHONPATH": ENVIRONMENT["PYTHONPATH"], "TMPDIR": str(folder)}
    with subprocess.Popen(command, cwd=folder, env=own, stderr=subprocess.DEVNULL) as process:
        try:
            yield process
        finally:
            process.kill()


def test_a_worker_is_killed_halfway(bucket, cli, build, tmp_path):
    distributed = pytest.importorskip("distributed")
    source = bucket.put("a.jsonl", Path(write_jsonl("a.jsonl", documents(2000))).read_bytes())
    add_task(source)
    build(f"--min_shards={SHARDS}")
    address = f"tcp://127.0.0.1:{(port := portpicker.pick_unused_port())}"
    with contextlib.ExitStack() as stack:
        stack.enter_context(dask(tmp_path / "scheduler", "scheduler", f"--port={port}"))
        options = address, "--no-nanny", "--nthreads=1", "--memory-limit=0"
        workers = [stack.enter_context(dask(tmp_path / name, "worker", *options)) for name in ("one", "two")]
        with distributed.Client(address, timeout=120, set_as_default=False) as client:
            client.wait_for_workers(2, timeout=120)
            # Both are ready, so that both have work when one is killed.
            client.run(exec, "import seqio_vocabs.cache.job.job")
        uploads = []

        def kill_halfway(request, number):
            if request.sent:
                uploads.append(request)
                if len(uploads) == 3 * SHARDS // 2:  # Each shard has its index file and a receipt.
                    workers[0].kill()

        bucket.proxy.reset(kill_halfway)
        runner = f"--pipeline_options=--runner=DaskRunner,--dask_client_address={address}"
        status, _, messages = cli("cache", f"--output_cache_dir={bucket.url}/cache", f"--min_shards={SHARDS}", runner)
        assert status == 0, messages
        assert workers[0].poll() == -9 and workers[1].poll() is None
    assert bucket.contents("cache") == {f"t/{name}": data for name, data in contents("cache/t").items()}
