"""Files to packed batches, in one pass over new text."""

import functools

import seqio
import tensorflow as tf

import seqio_vocabs as sv
from benchmarks import corpora, harness, tasks
from benchmarks.report import Detail
from tests import samples
from tests.references import reference

TITLE = "Files to packed batches, MB"
_CHECKED_DOCUMENTS = 100
# SentencePiece's kernel remembers no words, so a share of the documents gives stock SeqIO's rate, and saves minutes.
_KERNEL_STEP = 3


def our_batches(sample, vocabulary, corpus):
    task = tasks.add_ours(corpus.jsonl, vocabulary, "span_corruption" if sample.has_spans else "lm")
    converter = sv.EncDecFeatureConverter() if sample.has_spans else sv.LMFeatureConverter()
    return tasks.batches_of(task, sample.lengths, converter)


def _stock_batches(sample, vocabulary, corpus):
    from tests.helpers import t5_preprocessors

    # Without spans, SeqIO cuts a long document off, which is less work than ours has.
    steps = [t5_preprocessors().span_corruption] * sample.has_spans + [seqio.preprocessors.append_eos_after_trim]
    task = tasks.add_stock(corpus.tfrecord, dict.fromkeys(sample.lengths, seqio.Feature(vocabulary)), steps)
    converter = seqio.EncDecFeatureConverter() if sample.has_spans else seqio.LMFeatureConverter()
    return tasks.batches_of(task, sample.lengths, converter)


def one_pass(sample, corpus, who, run, expected):
    """The rates, and the seconds from loading the tokenizer to the end of the warm-up."""
    with harness.timed() as start:
        vocabulary = sample.stock() if who == "stock" else sample.ours()
        batches = functools.partial(_stock_batches if who == "stock" else our_batches, sample, vocabulary)
        tasks.time_pass(batches(run.warm_up))
    fixed = harness.fixed_cost(lambda: tasks.time_pass(batches(run.tiny)))
    rates = harness.rates(corpus.bytes, tasks.time_pass(batches(corpus)), fixed)

    texts = corpora.read(path := run.folder / f"checked-{corpus}")
    if who == "stock":
        found = [ids.numpy().tolist() for ids in tf.data.Dataset.from_tensor_slices(texts).map(vocabulary.encode_tf)]
    else:
        documents = tasks.add_ours(path, vocabulary).get_dataset(None, shuffle=False).as_numpy_iterator()
        found = [vocabulary.to_source_ids(document["targets"][:-1].tolist()) for document in documents]
    assert found == expected, "These aren't the source library's ids."
    return rates | {"start": round(start["wall"], 2)}


def measure(run):
    checked = {corpus: corpora.read(corpus.jsonl)[:_CHECKED_DOCUMENTS] for corpus in run.corpora}
    shares = {}
    for corpus, texts in checked.items():
        corpora.write(run.folder / f"checked-{corpus}", texts)
        share = corpora.write(run.folder / f"share-{corpus}", corpora.read(corpus.jsonl)[::_KERNEL_STEP])
        shares[corpus] = corpora.Corpus.of(share, run.folder)._replace(name=corpus.name)
    starts = []
    for sample in map(tasks.Sample.named, tasks.LABELS):
        for corpus, texts in checked.items():
            expected = reference(sample.name).encode(texts)

            def trial(who, checkout=None, sample=sample, corpus=corpus, expected=expected):
                own = shares[corpus] if who == "stock" and sample.name in samples.MODELS else corpus
                return harness.forked(one_pass, sample, own, who, run, expected, checkout=checkout)

            ours, stock = harness.median_of(run.repeats, lambda: trial("ours")), trial("stock")
            other = run.checkout and harness.median_of(run.repeats, lambda: trial("ours", run.checkout))
            yield Detail(f"{sample}, {corpus}", ours, sample.peer, stock, other)
        start = ours["start"], sample.peer, stock["start"], other and other["start"]
        starts.append(Detail(f"{sample}: seconds to start", *start))
    yield from starts


def bars(rows):
    rates = {}
    for row in rows:
        if isinstance(row.ours, dict):
            label, corpus = row.measure.split(", ", 1)
            rates.setdefault(corpus, {})[label] = row.ours["cpu"], row.theirs["cpu"]
    return rates
