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
    for path in filter(Path.is_file, source.rglob("*")):
        bucket.put(str(path.relative_to(tmp_path)), path.read_bytes())
    flags = "--old", tiny.sentencepiece_model(tmp_path), "--old_options=--extra_ids=100", "--embedding_size=768"
    assert cli("carry", f"{bucket.url}/checkpoint_7", *flags, "--output", f"{bucket.url}/out")[0] == 0
    assert cli("carry", source, *flags, "--output", tmp_path / "out")[0] == 0
    here = {str(p.relative_to(tmp_path)): p.read_bytes() for p in (tmp_path / "out").rglob("*") if p.is_file()}
    assert {name: bucket.get(name) for name in bucket.names() if not name.startswith("checkpoint_7/")} == here
