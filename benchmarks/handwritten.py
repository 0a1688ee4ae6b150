"""A hand-written Task with SeqIO's own `tokenize`, in which only the vocabulary is ours."""

import seqio

import seqio_vocabs as sv
from benchmarks import corpora, harness, tasks
from benchmarks.report import Row
from tests.references import reference

TITLE = "Hand-written Tasks, MB"
# By the name of each tokenizer, its label, and the one that the peer gets.
_TOKENIZERS = {
    "t5": ("T5's tokenizer.json", "t5_model"),
    "t5_model": ("T5's spiece.model", "t5_model"),
    "mistral": ("Mistral", "mistral"),
    "gpt2": ("GPT-2", "gpt2"),
    "qwen3": ("Qwen 3", "qwen3"),
}
# By the characters in a text, how many texts there are.
_TEXTS = {300: 20_000, 2000: 5000}
_CHECKED_TEXTS = 100


def one_pass(name, who, corpus, run):
    sample = tasks.Sample.named(name)
    vocabulary = sample.stock() if who == "stock" else sv.load(sample.path)

    def examples(corpus):
        features, steps = {"targets": seqio.Feature(vocabulary)}, [seqio.preprocessors.append_eos_after_trim]
        task = tasks.add_stock(corpus.tfrecord, features, steps)
        return (sv.adopt(task) if who == "adopted" else task).get_dataset({"targets": 4096}, shuffle=False)

    def time_pass(corpus):
        return tasks.time_pass(examples(corpus).ragged_batch(tasks.ROWS))

    time_pass(run.warm_up)
    fixed = harness.fixed_cost(lambda: time_pass(run.tiny))
    rates = harness.rates(corpus.bytes, time_pass(corpus), fixed)
    if who != "stock":
        found = [x["targets"][:-1].tolist() for x in examples(corpus).take(_CHECKED_TEXTS).as_numpy_iterator()]
        assert found == reference(name).encode(corpora.read(corpus.jsonl)[:_CHECKED_TEXTS]), "These are other ids."
    return rates


def measure(run):
    text = " ".join(corpora.read(run.corpora[-1].jsonl))
    for size, count in _TEXTS.items():
        texts = [text[start : start + size] for start in range(0, min(size * count, len(text)), size)]
        corpus = corpora.Corpus.of(corpora.write(run.folder / f"{size}.jsonl", texts), run.folder)

        def trial(name, who, corpus=corpus):
            return harness.median_of(run.repeats, lambda: harness.forked(one_pass, name, who, corpus, run))

        for name, (label, of_peer) in _TOKENIZERS.items():
            stock, peer = trial(of_peer, "stock"), tasks.Sample.named(of_peer).peer
            yield Row(f"{label}, {size:,} characters", trial(name, "ours"), peer, stock)
            yield Row(f"{label}, {size:,} characters, adopted", trial(name, "adopted"), peer, stock)


def table(rows):
    """A line for each tokenizer, with the ratios per CPU second."""
    lines = {}
    for row in rows:
        lines.setdefault(row.measure.partition(",")[0], []).append(f"{row.ours['cpu'] / row.theirs['cpu']:.2f}")
    header = [f"{size:,}, {how}" for size in _TEXTS for how in ("swapped", "adopted")]
    return ("Characters", *header), [(label, *ratios) for label, ratios in lines.items()]
