"""Processes that only read a cache, as a trainer or a worker of Grain or PyTorch does."""

import pickle
import resource
import sys
import time
from pathlib import Path

from benchmarks import harness


def peak_gigabytes(path, batch_size):
    for _ in pickle.loads(Path(path).read_bytes()).batches(batch_size):
        pass
    assert "tensorflow" not in sys.modules
    return harness.gigabytes()


def first_batch(folder, length, batch_size):
    """The time of day at which a process that has imported nothing yet has its first batch, and its peak GB."""
    import seqio_vocabs as sv

    next(sv.open_dataset(folder, {"targets": length}, batch_size=batch_size).batches())
    return time.time(), harness.gigabytes()


def first_registered_batch(folder, source, tokenizer, length, batch_size):
    """The same through SeqIO's registry."""
    import seqio

    import seqio_vocabs as sv

    seqio.set_global_cache_dirs([str(Path(folder).parent)])
    task = sv.add_task(
        Path(folder).name,
        {"train": source},
        sv.load(tokenizer, t5_start_tokens=True, extra_ids=100),
        "lm",
        format="jsonl",
    )
    converter = sv.LMFeatureConverter(packing="best_fit", start="first_token")
    next(sv.DeterministicDataset(task, {"targets": length}, converter, order_version=2).batches(batch_size))
    return time.time(), harness.gigabytes()


def opening(folders, stages):
    """From opening the caches to the batch and the progress after the last of so many Stages of length."""
    import seqio_vocabs as sv

    resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
    start, count = time.perf_counter(), stages.get("lengths", 0)
    changes = [sv.Stage(5 * number, lengths={"targets": 2048 + number}) for number in range(1, count + 1)]
    rows = sv.open_dataset(folders, {"targets": 2048}, batch_size=128 if folders[1:] else 32, stages=changes)
    rows.batch(5 * count)
    rows.progress(5 * count + 1)
    return {"seconds": time.perf_counter() - start, "peak GB": harness.gigabytes()}
