"""The text that is measured, as JSON Lines and as the TFRecords that stock SeqIO needs."""

import json
from pathlib import Path
from typing import NamedTuple

_SENTENCE = "Kelpwrack, 海藻, drifts ashore. "


def read(path):
    with open(path, encoding="utf-8") as lines:
        return [json.loads(line)["text"] for line in lines if line.strip()]


def size_of(texts):
    return sum(len(text.encode()) for text in texts)


def one_document(path, size):
    """The corpus joined, and repeated or cut to `size` bytes."""
    text = "\n".join(read(path)).encode()
    return (text * (size // len(text) + 1))[:size].decode(errors="ignore")


def write(path, records):
    """Records, or texts under "text"."""
    with open(path, "w", encoding="utf-8") as file:
        for record in records:
            print(json.dumps({"text": record} if isinstance(record, str) else record, ensure_ascii=False), file=file)
    return Path(path)


class Corpus(NamedTuple):
    name: str
    jsonl: Path
    tfrecord: Path
    bytes: int

    def __str__(self):
        return self.name

    @classmethod
    def of(cls, path, folder):
        from seqio_vocabs.cache.store import examples
        from seqio_vocabs.core import ragged, tfrecord

        texts = [text.encode() for text in read(path)]
        records = examples.serialize({"targets": ragged.flatten(texts, ragged.STRING)})
        (target := Path(folder, f"{path.name}.tfrecord")).write_bytes(tfrecord.frame(records))
        return cls(path.name, path, target, sum(map(len, texts)))


def warm_up(folder):
    """Enough to load and compile everything, with too few words to fill any cache."""
    return Corpus.of(write(Path(folder, "warm-up.jsonl"), [_SENTENCE * 50] * 200), folder)


def tiny(folder):
    """A pass over this costs only what any pass costs, whatever its length."""
    return Corpus.of(write(Path(folder, "tiny.jsonl"), [_SENTENCE * 50] * 4), folder)
