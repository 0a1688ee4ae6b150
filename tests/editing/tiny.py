"""Small tokenizers that load at once."""

import functools
import json

import seqio_vocabs as sv
from seqio_vocabs.core.text import BYTE_ALPHABET
from tests import texts
from tests.tiny import BYTE_LEVEL


@functools.cache
def trained(model_type="unigram", extra_ids=0):
    return sv.train_sentencepiece(texts.english()[:40], 600, model_type=model_type, extra_ids=extra_ids)


def byte_level(folder, merges=(("t", "h"), ("th", "e"), ("Ġ", "the")), **components):
    """Writes a byte-level BPE with the end token <|end|>, and returns `folder`."""
    tokens = [*BYTE_ALPHABET, *map("".join, merges)]
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    document = {
        "version": "1.0",
        "added_tokens": [{"id": len(tokens), "content": "<|end|>", "special": True, **flags}],
        "pre_tokenizer": BYTE_LEVEL,
        "decoder": BYTE_LEVEL,
        "model": {"type": "BPE", "vocab": {token: id for id, token in enumerate(tokens)}, "merges": merges},
    }
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "tokenizer.json").write_text(json.dumps(document | components))
    (folder / "tokenizer_config.json").write_text(json.dumps({"eos_token": "<|end|>"}))
    return folder


def metaspace_bpe(folder, style):
    """Writes the trained BPE as Llama 2's tokenizer.json has it ("prepend"), or Mistral's ("first")."""
    trained("bpe").save(folder / "saved")
    document = json.loads((folder / "saved" / "tokenizer.json").read_bytes())
    for token in document["added_tokens"]:
        token["normalized"] = False
    if style == "first":
        metaspace = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "first", "split": False}
        document |= {"normalizer": None, "pre_tokenizer": metaspace}
    else:
        steps = [{"type": "Prepend", "prepend": "▁"}, {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}]
        document["normalizer"] = {"type": "Sequence", "normalizers": steps}
    (folder / "tokenizer.json").write_text(json.dumps(document))
    return folder
