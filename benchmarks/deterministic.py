"""From a cache to shuffled, packed batches, beside Grain and stock SeqIO, and their padding."""

import os
import pickle
import time

import numpy as np
import seqio

import seqio_vocabs as sv
from benchmarks import harness, reader, tasks
from benchmarks.report import Detail, Row

TITLE = "From a cache to packed batches, million tokens"
_LENGTH = 2048
_LENGTHS = {"targets": _LENGTH}
_GRAIN_BINS = 256


def _task(sample, name, path, run):
    seqio.set_global_cache_dirs([str(run.folder / "cache")])
    os.environ["SEQIO_VOCABS_SCRATCH"] = str(run.folder / "scratch")
    return sv.add_task(name, {"train": path}, sample.ours(), "lm", format="jsonl")


def _rows(task, **options):
    return sv.DeterministicDataset(task, _LENGTHS, sv.LMFeatureConverter(packing="best_fit"), **options)


def prepare(sample, corpus, run):
    """Writes the caches, and for Grain each example's ids as raw bytes, which it reads fastest."""
    from array_record.python.array_record_module import ArrayRecordWriter

    for name, own in ("small", run.warm_up), ("whole", corpus):
        sv.build_cache(task := _task(sample, name, own.jsonl, run), run.folder / "cache")
        writer = ArrayRecordWriter(str(run.folder / f"{name}.array_record"), "group_size:1,uncompressed")
        for example in task.get_dataset(_LENGTHS, use_cached=True, shuffle=False).as_numpy_iterator():
            writer.write(example["targets"].tobytes())
        writer.close()
    (run.folder / "rows.pickle").write_bytes(pickle.dumps(_rows(task, num_epochs=1)))


def _ours(sample, name, corpus, run):
    return _rows(_task(sample, name, corpus.jsonl, run), num_epochs=1).batches(tasks.ROWS)


def _grain(sample, name, corpus, run):
    import grain

    source = grain.sources.ArrayRecordDataSource(str(run.folder / f"{name}.array_record"))
    examples = grain.MapDataset.source(source).shuffle(seed=0).map(lambda x: {"decoder": np.frombuffer(x, np.int32)})
    # Its threads cost more CPU time than they save on a local disk.
    stream = examples.to_iter_dataset(grain.ReadOptions(num_threads=0, prefetch_buffer_size=0))
    settings = {"length_struct": {"decoder": _LENGTH}, "num_packing_bins": _GRAIN_BINS}
    return grain.experimental.BestFitPackIterDataset(stream, **settings).batch(tasks.ROWS)


def _stock(sample, name, corpus, run):
    from tests.helpers import t5_preprocessors

    seqio.set_global_cache_dirs([str(run.folder / "cache")])
    steps = seqio.CacheDatasetPlaceholder(), t5_preprocessors().split_tokens_to_targets_length
    task = tasks.add_stock(corpus.tfrecord, {"targets": seqio.Feature(sample.stock(), add_eos=False)}, steps, name)
    return tasks.batches_of(task, _LENGTHS, seqio.LMFeatureConverter(), use_cached=True)


_READERS = {"ours": _ours, "Grain": _grain, "stock SeqIO": _stock}


def one_epoch(who, sample, corpus, run):
    tasks.count_tokens(_READERS[who](sample, "small", run.warm_up, run))
    batches = _READERS[who](sample, "whole", corpus, run)
    with harness.timed() as seconds:
        tokens, places = tasks.count_tokens(batches)
    return harness.rates(tokens, seconds) | {"tokens": tokens, "padding": 1 - tokens / places}


def stream_padding(sample, corpus, packing):
    task = tasks.add_ours(corpus.jsonl, sample.ours())
    tokens, places = tasks.count_tokens(tasks.batches_of(task, _LENGTHS, sv.LMFeatureConverter(packing=packing)))
    return 1 - tokens / places


def _first_batch(function, *arguments):
    """Seconds from the start of a new Python, and its peak GB."""
    start = time.time()
    end, gigabytes = harness.in_process(function, *arguments, _LENGTH, tasks.ROWS)
    return {"seconds": end - start, "GB": gigabytes}


def first_batches(sample, corpus, run):
    os.environ["SEQIO_VOCABS_SCRATCH"] = str(run.folder / "scratch")
    folder = run.folder / "cache" / "whole"
    _first_batch(reader.first_batch, folder)  # Compiles the kernels.
    ours = harness.median_of(run.repeats, lambda: _first_batch(reader.first_batch, folder))
    registered = _first_batch(reader.first_registered_batch, folder, corpus.jsonl, sample.path)
    ours, registered = (f"{x['seconds']:.1f} s, {x['GB']:.2f} GB" for x in (ours, registered))
    yield Row("A new process's first batch", ours, "with TensorFlow", registered)


def measure(run):
    sample, corpus = tasks.Sample.named("t5_model"), run.corpora[-1]
    harness.forked(prepare, sample, corpus, run)
    results = {
        who: harness.median_of(run.repeats, lambda who=who: harness.forked(one_epoch, who, sample, corpus, run))
        for who in _READERS
    }
    ours = results.pop("ours")
    # `t5`'s step leaves out no more than a few ids.
    if not all(abs(result["tokens"] / ours["tokens"] - 1) < 0.001 for result in results.values()):
        raise RuntimeError(f"The readers give other numbers of tokens: {ours} and {results}.")
    for who, result in results.items():
        yield Row("Million tokens", ours, who, result)
    for who, result in results.items():
        yield Row("Padding", f"{ours['padding']:.2%}", who, f"{result['padding']:.2%}")
    best, sequential = (f"{harness.forked(stream_padding, sample, corpus, x):.2%}" for x in ("best_fit", "sequential"))
    yield Detail('A stream\'s padding with `"best_fit"`', best, 'ours with `"sequential"`', sequential)
    yield Detail(
        "A worker's peak GB", harness.in_process(reader.peak_gigabytes, run.folder / "rows.pickle", tasks.ROWS)
    )
    yield from first_batches(sample, corpus, run)
