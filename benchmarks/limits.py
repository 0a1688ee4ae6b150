"""What bounds a stream: all but the tokenizer, and on many cores the GIL."""

import contextlib
import ctypes
import functools
import sys
import threading

import numba
import numpy as np
import tensorflow as tf

from benchmarks import corpora, harness, streams, tasks
from benchmarks.report import Detail
from tests.references import reference

TITLE = "What bounds a stream, MB"
# From 3.12 on, a thread can't ask which other thread has the GIL.
_CAN_WATCH = sys.version_info < (3, 12)
_SAMPLE_MICROSECONDS = 500


@contextlib.contextmanager
def _watching_gil():
    """Gives two counts: the samples taken by a thread that needs no GIL, and those in which another held it."""
    holder, sleep = ctypes.CDLL(None)._PyThreadState_UncheckedGet, ctypes.CDLL(None).usleep
    holder.argtypes, holder.restype, sleep.argtypes, sleep.restype = [], ctypes.c_size_t, [ctypes.c_uint], ctypes.c_int

    @numba.njit("(int64[:], boolean[:])", nogil=True)
    def watch(counts, is_over):
        while not is_over[0]:
            sleep(_SAMPLE_MICROSECONDS)
            counts[0] += 1
            counts[1] += holder() != 0

    counts, is_over = np.zeros(2, np.int64), np.zeros(1, bool)
    threading.Thread(target=watch, args=(counts, is_over)).start()
    try:
        yield counts
    finally:
        is_over[0] = True


def _free(sample, ids_per_byte):
    """Gives as many ids as the tokenizer would, at no cost."""

    def encode_tf(texts, parse_special_tokens=True):
        lengths = tf.cast(tf.cast(tf.strings.length(texts), tf.float32) * ids_per_byte, tf.int64)
        return tf.RaggedTensor.from_row_lengths(tf.fill([tf.reduce_sum(lengths)], 7), lengths, validate=False)

    vocabulary = sample.ours(engine="graph")
    vocabulary.encode_tf = encode_tf
    return vocabulary


def one_pass(sample, corpus, ids_per_byte, run):
    """With `ids_per_byte` the tokenizer is free. "gil" is the MB for each second in which the GIL is held."""
    vocabulary = _free(sample, ids_per_byte) if ids_per_byte else sample.ours()
    tasks.time_pass(streams.our_batches(sample, vocabulary, run.warm_up))
    with _watching_gil() if _CAN_WATCH else contextlib.nullcontext() as counts:

        def time_pass(own):
            batches = streams.our_batches(sample, vocabulary, own)
            before = _CAN_WATCH and counts.copy()
            seconds = tasks.time_pass(batches)
            if _CAN_WATCH:
                taken, held = counts - before
                seconds["gil"] = seconds["wall"] * held / taken
            return seconds

        fixed = harness.fixed_cost(lambda: time_pass(run.tiny))
        return harness.rates(corpus.bytes, time_pass(corpus), fixed)


def measure(run):
    for sample in map(tasks.Sample.named, ("t5_model", "gpt2")):
        for corpus in run.corpora:
            texts = corpora.read(corpus.jsonl)[::10]
            ids_per_byte = sum(map(len, reference(sample.name).encode(texts))) / corpora.size_of(texts)
            ours, free = (
                harness.median_of(run.repeats, functools.partial(harness.forked, one_pass, sample, corpus, share, run))
                for share in (0, ids_per_byte)
            )
            yield Detail(f"{sample}, {corpus}", ours, "ours with a free tokenizer", free)
            if _CAN_WATCH:
                held = f"{ours['gil']:.0f}; it is held {ours['wall'] / ours['gil']:.0%} of the time"
                yield Detail(f"{sample}, {corpus}: per second of holding the GIL", held)
