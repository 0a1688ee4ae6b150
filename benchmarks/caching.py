"""`seqio-vocabs cache` beside `seqio_cache_tasks`, each as one process on Beam's FnApiRunner."""

import contextlib
import hashlib
import tempfile
from pathlib import Path

import seqio
import tensorflow as tf

from benchmarks import harness, tasks
from benchmarks.report import Detail, Row

TITLE = "The cache job in one process on Beam, MB, start-up apart"


def _flags(task, root):
    return [f"--tasks={task.name}", f"--output_cache_dir={root}", "--pipeline_options=--runner=FnApiRunner"]


def run_our_job(task, root):
    from seqio_vocabs.cli.main import main

    try:
        main(["cache", *_flags(task, root)])
    except SystemExit as exit:
        if exit.code:
            raise


def _run_stock_job(task, root):
    from absl import app
    from seqio.scripts import cache_tasks_main

    cache_tasks_main.FLAGS.unparse_flags()
    with contextlib.suppress(SystemExit):
        app.run(cache_tasks_main.main, ["seqio_cache_tasks", *_flags(task, root)])


def _digest(folder):
    """Of the documents' ids in no order, since the stock job shuffles."""
    records = tf.data.TFRecordDataset(list(map(str, folder.glob("train.tfrecord-*")))).as_numpy_iterator()
    ids = (tf.train.Example.FromString(record).features.feature["targets"].SerializeToString() for record in records)
    return hashlib.sha256(b"".join(sorted(ids))).hexdigest()[:16]


def one_job(sample, corpus, who, run):
    root, names = Path(tempfile.mkdtemp(dir=run.folder)), []

    def time_job(own):
        with harness.timed() as seconds:
            if who == "stock":
                steps = seqio.preprocessors.append_eos, seqio.CacheDatasetPlaceholder()
                task = tasks.add_stock(own.tfrecord, {"targets": seqio.Feature(vocabulary)}, steps)
                _run_stock_job(task, root)
            else:
                run_our_job(task := tasks.add_ours(own.jsonl, vocabulary), root)
        names.append(task.name)
        return seconds

    with harness.timed() as start:
        vocabulary = sample.stock() if who == "stock" else sample.ours()
        time_job(run.warm_up)
    fixed = harness.fixed_cost(lambda: time_job(run.tiny))
    rates = harness.rates(corpus.bytes, time_job(corpus), fixed)
    return rates | {"start": round(start["wall"], 2), "ids": _digest(root / names[-1])}


def measure(run):
    sample, corpus = tasks.Sample.named("t5_model"), run.corpora[0]
    ours, stock = (harness.forked(one_job, sample, corpus, who, run) for who in ("ours", "stock"))
    other = run.checkout and harness.forked(one_job, sample, corpus, "ours", run, checkout=run.checkout)
    if len({result["ids"] for result in (ours, stock, other) if result}) > 1:
        raise RuntimeError(f"The caches of {corpus} hold other ids.")
    yield Row(f"{sample} on Beam, without start-up", ours, "`seqio_cache_tasks`", stock, other)
    start = ours["start"], "`seqio_cache_tasks`", stock["start"], other and other["start"]
    yield Detail(f"{sample}: seconds to start", *start)
