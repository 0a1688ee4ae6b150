"""Conversations to packed rows, beside transformers' `apply_chat_template` with its assistant mask."""

import itertools
import json

from benchmarks import corpora, harness
from benchmarks.report import Row

TITLE = "Conversations, MB"
_DOCUMENTS = 4000
_TURN_CHARACTERS = 300
_CHECKED = 50
_BATCH = 256


def conversation(text):
    turns = [text[at : at + _TURN_CHARACTERS].strip() or "." for at in range(0, len(text), _TURN_CHARACTERS)]
    turns = (turns + turns[:1] * (len(turns) % 2))[:12]
    return {"messages": [{"role": r, "content": t} for r, t in zip(itertools.cycle(("user", "assistant")), turns)]}


def ours(path, small, tokenizer, template, size):
    import seqio_vocabs as sv
    from benchmarks import tasks

    vocabulary, objective = sv.load(tokenizer, t5_start_tokens=True), sv.Chat(template=template)

    def time_pass(file):
        task = tasks.add_ours(file, vocabulary, objective)
        return tasks.time_pass(tasks.batches_of(task, {"targets": 4096}, sv.LMFeatureConverter()))

    fixed = harness.fixed_cost(lambda: time_pass(small))
    rates = harness.rates(size, time_pass(path), fixed)
    examples = tasks.add_ours(path, vocabulary, objective).get_dataset(None, shuffle=False)
    examples = examples.take(_CHECKED).as_numpy_iterator()
    checked = [[vocabulary.to_source_ids(x["targets"].tolist()), x["loss_mask"].tolist()] for x in examples]
    return rates, checked


def theirs(path, small, tokenizer, template, size):
    import transformers

    library = transformers.PreTrainedTokenizerFast(tokenizer_file=tokenizer, chat_template=template)

    def encode(file):
        with open(file, encoding="utf-8") as lines:
            while batch := [json.loads(line)["messages"] for line in itertools.islice(lines, _BATCH)]:
                encoded = library.apply_chat_template(batch, return_dict=True, return_assistant_tokens_mask=True)
                yield from zip(encoded["input_ids"], encoded["assistant_masks"], strict=True)

    list(encode(small))
    with harness.timed() as seconds:
        checked = [example for index, example in enumerate(encode(path)) if index < _CHECKED]
    return harness.rates(size, seconds), checked


def measure(run):
    from tests import samples

    if not run.transformers:
        raise RuntimeError("This needs transformers. Run `make test-transformers` first, or pass --transformers.")
    small = corpora.write(run.folder / "small.jsonl", map(conversation, corpora.read(run.tiny.jsonl)))
    corpus = run.corpora[-1]
    records = list(map(conversation, filter(None, corpora.read(corpus.jsonl)[:_DOCUMENTS])))
    size = corpora.size_of(message["content"] for record in records for message in record["messages"])
    path = corpora.write(run.folder / f"conversations-{corpus}", records)
    arguments = path, small, str(samples.path("qwen3")), samples.chat_templates()["qwen3_training"], size
    own, found = harness.forked(ours, *arguments)
    peer, expected = harness.in_process(theirs, *arguments, first_on_path=run.transformers)
    if found != expected:
        raise RuntimeError(f"The ids or masks of {corpus} aren't transformers'.")
    yield Row(f"Qwen 3, conversations cut from {corpus}, MB", own, "transformers, which packs nothing", peer)
