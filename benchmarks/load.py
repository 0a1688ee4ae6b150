"""Heavy loads, each in a process of its own, which is ended if it passes a cap on memory or time."""

import concurrent.futures
import json
import os
import threading
import time
from pathlib import Path

import seqio
import tensorflow as tf

import seqio_vocabs as sv
from benchmarks import corpora, harness
from tests import samples
from tests.references import reference

_CAP_GIGABYTES, _CAP_SECONDS = 6, 300
_LENGTHS = {"targets": 1024}


def _load(name):
    return samples.load(name, t5_start_tokens=True, eos_token="[SEP]" if name == "bert" else None)


def _count_tokens(name):
    batches = seqio.get_dataset(name, _LENGTHS, sv.LMFeatureConverter(), shuffle=True, seed=1).batch(32)
    return sum(int(batch["decoder_loss_weights"].sum()) for batch in batches.as_numpy_iterator())


def _run_file(name, folder, lines):
    path = Path(folder, "load.jsonl")
    with path.open("w") as file:
        file.writelines(lines)
    sv.add_task("load", {"train": path}, _load(name), "lm")
    return f"{_count_tokens('load'):,} tokens"


def start(corpus, folder):
    tf.data.Dataset.from_tensors(["kelp"]).map(_load("qwen").encode_tf)
    return ""


def corpus_times(corpus, folder, times):
    return _run_file("gpt2", folder, [Path(corpus).read_text().rstrip() + "\n"] * times)


def mixture(corpus, folder, count):
    names = [sv.add_task(f"t{index}", {"train": corpus}, _load("gpt2"), "lm").name for index in range(count)]
    seqio.MixtureRegistry.add("mixture", names, default_rate=1.0)
    rows = seqio.get_dataset("mixture", _LENGTHS, sv.LMFeatureConverter(), shuffle=True, num_epochs=None, batch_size=32)
    return f"{sum(1 for _ in rows.take(20))} batches"


def threads(corpus, folder):
    texts, vocabulary = corpora.read(corpus)[:8000], samples.load("gpt2")
    shares = [texts[at::16] for at in range(16)]
    with concurrent.futures.ThreadPoolExecutor(16) as pool:
        found = list(
            pool.map(lambda share: (vocabulary.encode_tf(share).to_list(), list(map(vocabulary.encode, share))), shares)
        )
    assert found == [(reference("gpt2").encode(share),) * 2 for share in shares]
    return "the library's ids"


def one_document(corpus, folder, name):
    text = "\n".join(corpora.read(corpus))
    text = (text * (30_000_000 // len(text) + 1)).encode()[:30_000_000].decode(errors="ignore")
    return _run_file(name, folder, [json.dumps({"text": text})])


def empty_documents(corpus, folder):
    return _run_file("gpt2", folder, ['{"text": ""}\n'] * 1_000_000)


def one_run(corpus, folder, name, character):
    vocabulary, seconds = _load(name), []
    for size in 10, 500_000, 2_000_000, 8_000_000:
        begin = time.perf_counter()
        vocabulary.encode_tf(character * size + "x")
        seconds.append(f"{time.perf_counter() - begin:.1f}")
    return f"{', '.join(seconds[1:])} s"


def over_the_limit(corpus, folder):
    vocabulary, text = _load("gpt2"), tf.constant("a" * (33 << 20))
    vocabulary.encode_tf("")
    begin = time.perf_counter()
    try:
        vocabulary.encode_tf(text)
    except tf.errors.InvalidArgumentError:
        return f"refused in {time.perf_counter() - begin:.2f} s"
    raise AssertionError("It wasn't refused.")


LOADS = {
    "Load and trace Qwen (151,646 ids)": (start,),
    "The corpus, GPT-2": (corpus_times, 1),
    "Ten times the corpus": (corpus_times, 10),
    "A Mixture of 1 Task": (mixture, 1),
    "A Mixture of 50 Tasks on one vocabulary": (mixture, 50),
    "16 threads on one vocabulary": (threads,),
    **{
        f"One document of 30 MB, {label}": (one_document, name)
        for name, label in (
            ("gpt2", "GPT-2"),
            ("mistral", "Mistral"),
            ("t5_model", "T5's .model"),
            ("t5", "T5's tokenizer.json"),
            ("bert", "BERT"),
        )
    },
    "A million empty documents": (empty_documents,),
    "One word of 0.5, 2 and 8 MB, Llama 3": (one_run, "llama3", "~"),
    "0.5, 2 and 8 MB of spaces, Llama 3": (one_run, "llama3", " "),
    "A document of 33 MiB": (over_the_limit,),
}


def _watch_memory():
    while harness.peak_gigabytes() < _CAP_GIGABYTES:
        time.sleep(0.1)
    os.write(2, f"It took over {_CAP_GIGABYTES} GB.".encode())
    os._exit(1)


def capped(label, corpus, folder):
    threading.Thread(target=_watch_memory, daemon=True).start()
    (function, *arguments), begin = LOADS[label], time.perf_counter()
    result = function(corpus, folder, *arguments)
    return label, f"{time.perf_counter() - begin:.1f}", harness.peak_gigabytes(), result


def run(corpus, folder):
    for name in "qwen", "gpt2", "mistral", "t5", "bert", "llama3":
        samples.path(name)  # A download is no part of a load.
    rows = [harness.in_process(capped, label, corpus, folder, timeout=_CAP_SECONDS) for label in LOADS]
    return harness.table(["Load", "Seconds", "Peak GB", "Result"], rows)
