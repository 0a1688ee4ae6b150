"""Times `seqio-vocabs cache` against `seqio_cache_tasks`: python -m benchmarks.caching --corpus FILE.jsonl"""

import argparse
import collections
import itertools
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np
import seqio
import tensorflow as tf

import seqio_vocabs as sv
from benchmarks import harness
from seqio_vocabs.store.checksums import count_cores
from tests import references, samples

TOKENIZERS = {"t5": "T5", "gpt2": "GPT-2"}
SCALE = 10
_CHECKED_DOCUMENTS = 500
_KERNEL_BATCH = 512


class Timing(NamedTuple):
    """Of a job, without the start of Python and its imports, which `whole_seconds` includes."""

    seconds: float
    cpu_seconds: float
    peak_gigabytes: float
    whole_seconds: float


def register_ours(tokenizer: str, corpus: Path) -> seqio.Task:
    # These options give the ids that the stock Tasks have.
    vocabulary = samples.load("t5_model" if tokenizer == "t5" else tokenizer)
    options = {"allow_id_zero": True, "parse_special_tokens": True} if tokenizer == "gpt2" else {}
    return sv.add_task(f"ours_{tokenizer}", {"train": corpus}, vocabulary, "lm", format="jsonl", **options)


def register_stock(tokenizer: str, records: Path) -> seqio.Task:
    if tokenizer == "t5":
        vocabulary = seqio.SentencePieceVocabulary(str(samples.path("t5_model")))
        encode = vocabulary.encode_tf
    else:
        library = references.reference(tokenizer)
        vocabulary = seqio.PassThroughVocabulary(50257, eos_id=library.native.token_to_id("<|endoftext|>"))

        def encode(text: tf.Tensor) -> tf.Tensor:
            ids = tf.numpy_function(lambda x: np.array(library.encode([x.decode()])[0], np.int32), [text], tf.int32)
            return tf.reshape(ids, [-1])

    @seqio.map_over_dataset
    def tokenize(record: dict[str, tf.Tensor]) -> dict[str, tf.Tensor]:
        return {"targets": tf.concat([encode(record["text"]), [vocabulary.eos_id]], 0)}

    return seqio.TaskRegistry.add(
        f"stock_{tokenizer}",
        seqio.TFExampleDataSource({"train": str(records)}, {"text": tf.io.FixedLenFeature([], tf.string)}),
        {"targets": seqio.Feature(vocabulary)},
        preprocessors=[tokenize, seqio.CacheDatasetPlaceholder()],
    )


def _run_job(job: str, tokenizer: str, source: Path, root: Path) -> None:
    """Runs in a process of its own, and writes its figures beside the cache."""
    from absl import app
    from seqio.scripts import cache_tasks_main

    from seqio_vocabs.cli.main import main

    flags = [f"--output_cache_dir={root}", "--pipeline_options=--runner=FnApiRunner"]
    samples.path(tokenizer)  # Asks the hub, which isn't the job's work.
    root.mkdir()
    sys.path.append(str(root))
    (root / "our_task.py").write_text(f"import __main__\n__main__.register_ours({tokenizer!r}, {str(source)!r})")
    wall, cpu = time.perf_counter(), time.process_time()
    try:
        if job == "ours":
            main(["cache", "--module_import=our_task", *flags])
        else:
            register_stock(tokenizer, source)
            app.run(cache_tasks_main.main, ["seqio_cache_tasks", *flags])
    except SystemExit as exit:
        if exit.code:
            raise
    figures = time.perf_counter() - wall, time.process_time() - cpu, harness.peak_gigabytes()
    (root / "figures.json").write_text(json.dumps(figures))


def _time_job(job: str, tokenizer: str, source: Path, root: Path) -> Timing:
    command = [sys.executable, "-m", "benchmarks.caching", "--corpus", str(source), "--job", job, tokenizer, str(root)]
    environment = {**os.environ, "NO_GCE_CHECK": "true", "JAX_PLATFORMS": "cpu"}
    start = time.perf_counter()
    result = subprocess.run(command, cwd=Path(__file__).parents[1], env=environment, capture_output=True, text=True)
    if result.returncode:
        raise RuntimeError(f"The job {job} {tokenizer} failed:\n{result.stderr[-3000:]}")
    return Timing(*json.loads((root / "figures.json").read_text()), time.perf_counter() - start)


def _check_ids(tokenizer: str, corpus: Path, records: Path) -> None:
    rows = []
    for task in register_ours(tokenizer, corpus), register_stock(tokenizer, records):
        examples = task.preprocess_precache(task.source.get_dataset("train", shuffle=False)).as_numpy_iterator()
        rows.append([example["targets"].tolist() for example in itertools.islice(examples, _CHECKED_DOCUMENTS)])
        seqio.TaskRegistry.remove(task.name)
    if not rows[0] or rows[0] != rows[1]:
        raise RuntimeError(f"The two Tasks give other ids with {tokenizer}.")


def _documents_in(root: Path) -> collections.Counter[bytes]:
    """In no order, since the stock job shuffles."""
    records = tf.data.TFRecordDataset(list(map(str, root.glob("*/train.tfrecord-*")))).as_numpy_iterator()
    return collections.Counter(
        tf.train.Example.FromString(record).features.feature["targets"].SerializeToString() for record in records
    )


def _kernel_rate(texts: list[bytes]) -> float:
    """Bytes per CPU second of T5's SentencePiece kernel alone, on batches that are in memory."""
    tokenize = seqio.SentencePieceVocabulary(str(samples.path("t5_model"))).tf_tokenizer.tokenize
    batches = [tf.constant(texts[start : start + _KERNEL_BATCH]) for start in range(0, len(texts), _KERNEL_BATCH)]
    tokenize(batches[0])
    start = time.process_time()
    for batch in batches:
        tokenize(batch)
    return sum(map(len, texts)) / (time.process_time() - start)


def _write_inputs(corpus: Path, texts: list[bytes], records: Path, large: Path) -> None:
    with tf.io.TFRecordWriter(str(records)) as writer:
        for text in texts:
            example = tf.train.Example()
            example.features.feature["text"].bytes_list.value.append(text)
            writer.write(example.SerializeToString())
    with large.open("wb") as file:
        file.writelines([corpus.read_bytes().rstrip() + b"\n"] * SCALE)


def run(corpus: Path) -> str:
    corpus = corpus.absolute()
    texts = [json.loads(line)["text"].encode() for line in corpus.read_bytes().splitlines() if line.strip()]
    megabytes, cores = sum(map(len, texts)) / 1e6, count_cores()
    rows = []
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        records, large = folder / "corpus.tfrecord", folder / "large.jsonl"
        _write_inputs(corpus, texts, records, large)
        for tokenizer in TOKENIZERS:
            _check_ids(tokenizer, corpus, records)
        for tokenizer, title in TOKENIZERS.items():
            stock = _time_job("stock", tokenizer, records, folder / "stock")
            ours = _time_job("ours", tokenizer, corpus, folder / "ours")
            if _documents_in(folder / "ours") != _documents_in(folder / "stock"):
                raise RuntimeError(f"The two caches hold other ids with {tokenizer}.")
            scaled = _time_job("ours", tokenizer, large, folder / "scaled")
            for job, scale, timing in (
                ("`seqio_cache_tasks`" + ", by callback" * (tokenizer == "gpt2"), 1, stock),
                ("`seqio-vocabs cache`", 1, ours),
                (f"`seqio-vocabs cache`, the corpus {SCALE} times over", SCALE, scaled),
            ):
                size = scale * megabytes
                rates = f"{size / timing.seconds:.1f}", f"{scale * stock.seconds / timing.seconds:.1f}"
                costs = f"{size / timing.cpu_seconds:.1f}", f"{timing.peak_gigabytes:.2f}"
                rows.append((title, job, *rates, *costs, f"{timing.whole_seconds:.0f}"))
            if tokenizer == "t5":
                rate = _kernel_rate(texts) / 1e6
                rates = f"{cores * rate:.1f}", f"{cores * rate * stock.seconds / megabytes:.1f}"
                rows.append((title, "the bound: its kernel alone, on every core", *rates, f"{rate:.1f}", "", ""))
            for job in "stock", "ours", "scaled":
                shutil.rmtree(folder / job)
    heading = "Vocabulary", "Job", "MB/s", "Times stock", "MB per CPU second", "Peak GB", "Seconds with start-up"
    return (
        f"{harness.table(heading, rows)}\n\n"
        f"{megabytes:.0f} MB of text in {len(texts):,} documents, on {cores} cores. Each job is one process on Beam's "
        "FnApiRunner, and both caches hold the same ids. The stock Tasks read TFRecords, and ours JSON Lines. Rates "
        "count loading the vocabulary, but not starting Python and importing TensorFlow."
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--corpus", type=Path, required=True, help='JSON Lines with the field "text"')
    parser.add_argument("--job", nargs=3, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.job:
        _run_job(args.job[0], args.job[1], args.corpus, Path(args.job[2]))
    else:
        print(run(args.corpus))
