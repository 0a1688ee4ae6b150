"""Batches are bounded by bytes from every source, so neither memory nor a checkpoint grows with the documents."""

import pytest
import seqio
import tensorflow as tf

import seqio_vocabs as sv
from seqio_vocabs.seqio_adapters.stream.batches import to_batches
from seqio_vocabs.seqio_adapters.stream.reading import Read
from tests import texts
from tests.helpers import build_caches, demo, write

MB = 1 << 20


def largest_batch(task):
    batches = task.recipe.source.batches(Read("train", shuffle=True, seed=0))
    return max(int(tf.reduce_sum(tf.strings.length(batch["text"]))) for batch in batches)


def test_large_lines_of_a_seqio_source(tmp_path):
    source = seqio.TextLineDataSource({"train": str(write(tmp_path, "a.txt", ["crab " * 220_000] * 40))})
    assert largest_batch(sv.add_task("t", source, demo(), "lm")) < 14 * MB


def test_tiny_files_beside_a_large_one(tmp_path):
    for number in range(600):
        write(tmp_path, f"{number}.txt", ["crab"])
    write(tmp_path, "large.txt", ["kelp " * 200] * 30_000)
    assert largest_batch(sv.add_task("t", {"train": tmp_path}, demo(), "lm")) < 4 * MB


@pytest.mark.slow
def test_large_cached_documents(tmp_path):
    documents = ["".join(texts.english()[:50])] * 200
    task = sv.add_task("t", {"train": write(tmp_path, "a.jsonl", documents)}, demo(), "lm")
    build_caches(tmp_path / "cache")
    examples = task.get_dataset({"targets": 512}, use_cached=True, seed=0)
    assert max(int(tf.size(batch["targets"])) for batch in to_batches(examples)) < 1.5 * MB
    next(iterator := iter(examples))
    tf.train.Checkpoint(data=iterator).write(f"{tmp_path}/saved")
    assert sum(path.stat().st_size for path in tmp_path.glob("saved*")) < 20 * MB
