"""The compiled engine alone, on one core, beside the newest sentencepiece and, for BPE, gigatoken."""

import json

import numpy as np
import sentencepiece

from benchmarks import corpora, harness
from benchmarks.report import Detail
from seqio_vocabs.tokenizer.tokenizer import Tokenizer

TITLE = "The compiled engine on one core, MB, start-up apart"
_BATCH = 500
# sentencepiece remembers no words, so a share of the documents gives its rate.
_LIBRARY_STEP = 8


def one_pass(name, corpus, path, warm_up):
    texts, tokenizer = corpora.read(corpus), Tokenizer.load(path)
    tokenizer.encode_flat(corpora.read(warm_up))
    with harness.timed() as ours:
        for start in range(0, len(texts), _BATCH):
            tokenizer.encode_flat(texts[start : start + _BATCH])
    share = texts[::_LIBRARY_STEP]
    expected = sentencepiece.SentencePieceProcessor(model_file=path).encode(share)
    assert np.array_equal(tokenizer.encode_flat(share)[0], np.concatenate(expected)), f"{name} gives other ids."
    return harness.rates(corpora.size_of(texts), ours)


def _peer(library, step, sample, corpus, run):
    """Its name, with a note if its ids aren't ours, and its rates."""
    texts, output = corpora.read(corpus.jsonl)[::step], run.folder / "ids.npy"
    printed = harness.command(*run.peer("encode.py"), library, sample.path, corpus.jsonl, step, output)["output"]
    version, seconds = json.loads(printed)
    is_same = np.array_equal(np.load(output), Tokenizer.load(sample.path).encode_flat(texts)[0])
    return f"{library} {version}" + ", with other ids" * (not is_same), harness.rates(corpora.size_of(texts), seconds)


def start(path, warm_up):
    texts, tokenizer = corpora.read(warm_up), Tokenizer.load(path)
    with harness.timed() as seconds:
        tokenizer.encode_flat(texts)
    return seconds["wall"]


def measure(run):
    # Here and not above, so that the measuring processes import no TensorFlow.
    from benchmarks.tasks import Sample

    t5, *_ = models = list(map(Sample.named, ("t5_model", "mistral", "gemma3")))
    for sample in models:
        for corpus in run.corpora:
            ours = harness.in_process(one_pass, sample.name, corpus.jsonl, sample.path, run.warm_up.jsonl)
            yield Detail(f"{sample}, {corpus}", ours, *_peer("sentencepiece", _LIBRARY_STEP, sample, corpus, run))
            if sample != t5:
                yield Detail(f"{sample}, {corpus}", ours, *_peer("gigatoken", 1, sample, corpus, run))
    for label in "the first time, which compiles", "later":
        seconds = harness.in_process(start, t5.path, run.warm_up.jsonl, NUMBA_CACHE_DIR=str(run.folder / "numba"))
        yield Detail(f"T5: seconds to start, {label}", seconds)
