"""A Mixture beside one Task on the same files, and a Mixture of a thousand Tasks."""

import seqio_vocabs as sv
from benchmarks import corpora, harness, tasks
from benchmarks.report import Detail, Row

TITLE = "Mixtures, MB"
_MEMBERS, _MANY = 4, 1000
_SHORT_CHARACTERS = 100
_LENGTHS = {"targets": 1024}


def _batches(files, vocabulary, is_mixed, **options):
    if is_mixed:
        provider = sv.add_mixture(tasks.new_name(), {tasks.add_ours(file, vocabulary).name: 1 for file in files})
    else:
        provider = tasks.add_ours(files, vocabulary)
    return tasks.batches_of(provider, _LENGTHS, sv.LMFeatureConverter(), **options)


def one_pass(sample, is_mixed, files, size, run):
    vocabulary = sample.ours()
    tasks.time_pass(_batches([run.warm_up.jsonl], vocabulary, False))
    small = [corpora.write(run.folder / f"small-{n}.jsonl", corpora.read(run.tiny.jsonl)) for n in range(_MEMBERS)]
    fixed = harness.fixed_cost(lambda: tasks.time_pass(_batches(small, vocabulary, is_mixed)))
    batches = _batches(files, vocabulary, is_mixed)
    return harness.rates(size, tasks.time_pass(batches), fixed) | {"tokens": tasks.count_tokens(batches)[0]}


def first_batch(name, files):
    sample = tasks.Sample.named(name)
    with harness.timed() as seconds:
        next(iter(_batches(files, sample.ours(), True, num_epochs=None)))
    return seconds["wall"], harness.gigabytes()


def measure(run):
    sample, corpus = tasks.Sample.named("t5_model"), run.corpora[0]
    whole = corpora.read(corpus.jsonl)
    short = [text[at : at + _SHORT_CHARACTERS] for text in whole for at in range(0, len(text), _SHORT_CHARACTERS)]
    for label, texts in (corpus.name, whole), (f"{corpus} cut to {_SHORT_CHARACTERS} characters", short):
        files = [corpora.write(run.folder / f"part-{n}.jsonl", texts[n::_MEMBERS]) for n in range(_MEMBERS)]
        arguments = files, corpora.size_of(texts), run
        mixed, single = (
            harness.median_of(run.repeats, lambda m=m, a=arguments: harness.forked(one_pass, sample, m, *a))
            for m in (True, False)
        )
        # A Mixture's epoch ends with that of its first Task to run out, so only the text that came out counts.
        mixed = {clock: mixed[clock] * mixed["tokens"] / single["tokens"] for clock in ("wall", "cpu")}
        yield Detail(f"{_MEMBERS} Tasks, {sample}, {label}", mixed, "ours as one Task", single)
    files = [corpora.write(run.folder / f"many-{n}.jsonl", whole[n::_MANY] or whole[:1]) for n in range(_MANY)]
    seconds, gigabytes = harness.in_process(first_batch, sample.name, files)
    yield Row(f"A Mixture of {_MANY:,} Tasks, to its first batch", f"{seconds:.0f} s, {gigabytes:.1f} GB")
