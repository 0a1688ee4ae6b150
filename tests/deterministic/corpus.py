"""Tasks of every objective, on files that are sorted by topic and skewed in length."""

import dataclasses
import functools
import random

import numpy as np

import seqio_vocabs as sv
from tests import texts
from tests.helpers import demo, ids_of

TOPICS, PER_TOPIC = 20, 60
WORDS = ["crab", "kelp", "tide", "shore", "rock", "pool", "weed", "sand", "shell", "the", "a", "low", "water"]
MARKERS = ["<|im_start|>", "<|im_end|>"]
LM = {"targets": 128}
BOTH = {"inputs": 96, "targets": 48}


@functools.cache
def documents():
    """Later topics have longer documents, and one is far longer than any row."""
    rng = random.Random(0)
    sizes = [int(rng.lognormvariate(1.5 + number / PER_TOPIC / 10, 0.9)) for number in range(TOPICS * PER_TOPIC)]
    sizes[777] = 9000
    return [" ".join([str(number), *rng.choices(WORDS, k=size)]) for number, size in enumerate(sizes)]


@functools.cache
def document_ids():
    return ids_of(documents())


def records():
    for number, text in enumerate(documents()):
        question, answer = text[:60], text[-30:]
        messages = [{"role": "user", "content": question}, {"role": "assistant", "content": answer, "weight": 0.5}]
        pair = {"prompt": question, "chosen": f" {answer}", "rejected": " no"}
        ids = document_ids()[number]
        weights = [place % 3 / 2 for place in range(len(ids))]
        fields = {"inputs": question, "targets": answer, "messages": messages, "input_ids": ids, "weights": weights}
        yield {"id": number, "text": text, **fields, **pair}


@dataclasses.dataclass(frozen=True)
class Rotated(sv.LM):
    """A user's objective whose examples depend on chance, though their sizes don't."""

    def shape(self, example, lengths, tokenizer, rng):
        return [
            {"targets": np.roll(x["targets"], rng.integers(99))}
            for x in super().shape(example, lengths, tokenizer, rng)
        ]


@dataclasses.dataclass(frozen=True)
class Cropped(sv.LM):
    """One whose sizes do too."""

    def shape(self, example, lengths, tokenizer, rng):
        return {"targets": example["targets"][: rng.integers(1, 40)]}


def register(folder):
    path = folder / "sorted.jsonl"
    if not path.exists():
        texts.write_jsonl(path, records())
    add = functools.partial(sv.add_task, source={"train": str(path)}, vocabulary=demo(extra_tokens=MARKERS))
    shared = {"lm": "lm", "spans": "span_corruption", "prefix": "prefix_lm", "rotated": Rotated(), "cropped": Cropped()}
    for name, objective in shared.items():
        add(name, objective=objective, cache_name="lm")
    add("pairs", objective="text_to_text", keep_fields=["id"])
    add("chat", objective=sv.Chat(template="chatml"))
    add("preference", objective="preference")
    add("tokens", objective=sv.Tokens(loss_weights="weights"))


def segments(row, name="decoder_target_tokens"):
    """The values of each example in a packed row."""
    ids = np.asarray(row[f"{name[: name.index('coder_')]}coder_segment_ids"])
    return [np.asarray(row[name])[ids == number].tolist() for number in range(1, ids.max() + 1)]


def all_segments(rows, name="decoder_target_tokens"):
    return [segment for row in rows for segment in segments(row, name)]
