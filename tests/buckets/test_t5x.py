"""Real T5X, with its data, its tokenizer and its deterministic cache in a bucket."""

from pathlib import Path

import pytest

from tests import texts
from tests.helpers import DEMO_MODEL, forget_registrations
from tests.trainers import test_t5x
from tests.trainers.test_t5x_deterministic import SPY, TASKS, batches, train

pytestmark = test_t5x.pytestmark


def test_it_trains_as_from_a_disk(bucket, cli):
    def run(name, tasks, cache):
        forget_registrations()
        Path("tasks.gin").write_text(tasks)
        flags = "--gin_file=tasks.gin", f"--output_cache_dir={cache}", "--workers=1"
        assert cli("cache", *flags, "--min_shards=3")[0] == 0
        forget_registrations()
        assert cli("cache", *flags, "--overwrite")[0] == 0
        return train(name, 20, f"--seqio_additional_cache_dirs={cache}")

    Path("spy.py").write_text(SPY)
    remote = TASKS.replace(DEMO_MODEL, bucket.put("tokenizer/tokenizer.model", Path(DEMO_MODEL).read_bytes()))
    for name, documents in ("a.jsonl", texts.english()[:8]), ("b.jsonl", texts.source_code()[:2]):
        texts.write_jsonl(Path(name), documents)
        remote = remote.replace(name, bucket.put(name, Path(name).read_bytes()))
    losses = run("remote", remote, f"{bucket.url}/cache")
    assert losses == pytest.approx(run("local", TASKS, "cache"), rel=1e-5) and losses[20] < losses[10]
    assert batches("remote") == batches("local")
    # The run's config.gin names the tokenizer in the bucket, and the options of llama.gin.
    command = "carry", "remote/checkpoint_20", "--extra_tokens=<kelp>", "--output", f"{bucket.url}/carried"
    assert "t5_start_tokens=True" in cli(*command, "--old_options=--extra_ids=98")[2]
    status, output, messages = cli(*command)
    assert status == 0 and "1 new, 0 dropped" in output, messages
