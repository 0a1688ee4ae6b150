"""Tiny tokenizers of our own making, for the cases that no real one shows."""

import collections
import functools
import io
import itertools
import json

import sentencepiece

from seqio_vocabs.core.text import BYTE_ALPHABET, spell_bytes
from tests import texts

BYTE_LEVEL = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": True}
BYTES_ONLY = BYTE_LEVEL | {"use_regex": False}


class Bytes:
    """A user's own tokenizer: each byte is an id, after pad and EOS."""

    vocab_size, pad_id, eos_id = 258, 0, 1

    def encode(self, text):
        return [byte + 2 for byte in text.encode()]

    def decode(self, ids):
        return bytes(id - 2 for id in ids if id > 1).decode(errors="replace")


@functools.cache
def _trained(size, **settings):
    model = io.BytesIO()
    lines = (line for text in texts.english()[:40] for line in text.splitlines())
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=lines, model_writer=model, vocab_size=size, minloglevel=2, num_threads=1, **settings
    )
    return model.getvalue()


def sentencepiece_model(folder, size=500, **settings):
    path = folder / "tiny.model"
    path.write_bytes(_trained(size, **{"pad_id": 0, "eos_id": 1, "unk_id": 2, "bos_id": -1} | settings))
    return str(path)


@functools.cache
def merges(byte_level, count=150):
    text = "".join(texts.english()[:2]) + "  \n\n1212 " * 9 + texts.LANGUAGES["Chinese"] * 5
    symbols = list(spell_bytes(text.encode()) if byte_level else text.replace(" ", "▁"))
    found = []
    for _ in range(count):
        pair = collections.Counter(itertools.pairwise(symbols)).most_common(1)[0][0]
        found.append(pair)
        joined = "\0\0".join(["", *symbols, ""]).replace(f"\0{pair[0]}\0\0{pair[1]}\0", f"\0{''.join(pair)}\0")
        symbols = joined.split("\0\0")[1:-1]
    return found


def numbered(tokens):
    return {token: id for id, token in enumerate(dict.fromkeys(tokens))}


def byte_bpe(more_tokens=(), count=150, **settings):
    pairs = merges(True)[:count]
    vocab = numbered([*BYTE_ALPHABET, *map("".join, pairs), *more_tokens])
    return {"type": "BPE", "vocab": vocab, "merges": pairs, **settings}


def fallback_bpe(**settings):
    pairs = merges(False)
    bytes = [f"<0x{byte:02X}>" for byte in range(256)]
    vocab = numbered(["<unk>", "<s>", "</s>", *bytes, *"".join(map("".join, pairs)), *map("".join, pairs)])
    fixed = {"type": "BPE", "vocab": vocab, "merges": pairs, "unk_token": "<unk>"}
    return fixed | {"byte_fallback": True, "fuse_unk": True} | settings


def added(content, **flags):
    return (
        {"content": content, "special": True}
        | dict.fromkeys(("lstrip", "rstrip", "single_word", "normalized"), False)
        | flags
    )


def sequence(members, *steps):
    return {"type": "Sequence", members: list(steps)}


def split(regex, behavior="Isolated", invert=False):
    return {"type": "Split", "pattern": {"Regex": regex}, "behavior": behavior, "invert": invert}


def replace(old, new):
    return {"type": "Replace", "pattern": {"String": old}, "content": new}


def tokenizer_json(folder, model=None, added_tokens=(), **parts):
    """By default a byte-level BPE like GPT-2's."""
    if model is None:
        model, parts = byte_bpe(), {"pre_tokenizer": BYTE_LEVEL, "decoder": BYTE_LEVEL} | parts
    vocab = model["vocab"] if isinstance(model["vocab"], dict) else numbered(token for token, _ in model["vocab"])
    ids = numbered([*vocab, *(token["content"] for token in added_tokens)])
    document = {
        "version": "1.0",
        "added_tokens": [{"id": ids[token["content"]]} | token for token in added_tokens],
        "model": model,
    }
    path = folder / "tokenizer.json"
    path.write_text(json.dumps(document | parts))
    return path
