"""`seqio-vocabs carry` from a bucket and to one."""

from pathlib import Path

import pytest

from tests import tiny
from tests.editing.test_carry import train_state

pytestmark = pytest.mark.buckets


def test_a_t5x_checkpoint_is_carried_as_on_a_disk(bucket, cli, tmp_path):
    import orbax.checkpoint as orbax

    source = tmp_path / "checkpoint_7"
    orbax.Checkpointer(orbax.PyTreeCheckpointHandler(use_ocdbt=False)).save(source / "state", train_state())
    (source / "commit_success.txt").write_text("Checkpoint commit was successful")
    for path in filter(Path.is_file, source.rglob("*")):
        bucket.put(str(path.relative_to(tmp_path)), path.read_bytes())
    flags = "--old", tiny.sentencepiece_model(tmp_path), "--old_options=--extra_ids=100", "--embedding_size=768"
    assert cli("carry", f"{bucket.url}/checkpoint_7", *flags, "--output", f"{bucket.url}/out")[0] == 0
    # Orbax takes a checkpoint for whole once it has this file, so a `carry` that is killed mustn't have written it.
    written = [r.url for r in bucket.proxy.requests if r.method in ("PUT", "POST") and "out/checkpoint_7/" in r.url]
    marks = [url.rpartition("checkpoint_7/")[2] for url in written if "commit_success.txt" in url]
    assert marks == ["state/commit_success.txt", "commit_success.txt"]
    assert all("commit_success.txt" in url for url in written[-2:])
    assert cli("carry", source, *flags, "--output", tmp_path / "out")[0] == 0
    here = {str(p.relative_to(tmp_path)): p.read_bytes() for p in (tmp_path / "out").rglob("*") if p.is_file()}
    assert {name: bucket.get(name) for name in bucket.names() if not name.startswith("checkpoint_7/")} == here
