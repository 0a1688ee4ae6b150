"""Peak memory, TensorFlow's own included, each in a new process."""

import tempfile

import seqio_vocabs as sv
from benchmarks import caching, corpora, harness, tasks
from benchmarks.report import Detail

TITLE = "Peak memory, GB"
_SCALE = 10
_DOCUMENT_BYTES = 30_000_000


def stream(name, path):
    sample = tasks.Sample.named(name)
    task = tasks.add_ours(path, sample.ours(), "span_corruption" if sample.has_spans else "lm")
    converter = sv.EncDecFeatureConverter() if sample.has_spans else sv.LMFeatureConverter()
    tasks.time_pass(tasks.batches_of(task, sample.lengths, converter))
    return harness.gigabytes()


def cache_job(name, path):
    with tempfile.TemporaryDirectory() as root:
        caching.run_our_job(tasks.add_ours(path, tasks.Sample.named(name).ours()), root)
    return harness.gigabytes()


def measure(run):
    corpus, large = run.corpora[0], run.folder / "large.jsonl"
    with large.open("wb") as file:
        file.writelines([corpus.jsonl.read_bytes().rstrip() + b"\n"] * _SCALE)
    for label, function in ("A stream", stream), ("The cache job", cache_job):
        once, often = (harness.in_process(function, "t5_model", path) for path in (corpus.jsonl, large))
        yield Detail(f"{label}, T5, {corpus} {_SCALE} times over", often, "ours, once over", once)
    path = corpora.write(run.folder / "document.jsonl", [corpora.one_document(corpus.jsonl, _DOCUMENT_BYTES)])
    for name in "t5_model", "mistral", "gpt2":
        yield Detail(f"One document of 30 MB, {tasks.LABELS[name]}", harness.in_process(stream, name, path))
