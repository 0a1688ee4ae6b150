"""Added tokens with every mix of flags, in randomly composed pipelines, against the installed tokenizers."""

import json
import os
import random

import pytest
import tokenizers

import seqio_vocabs as sv
from tests import samples, tiny
from tests.references import Tokenizers
from tests.tiny import BYTE_LEVEL, BYTES_ONLY, added, replace, sequence, split

pytestmark = pytest.mark.library

COMPILES = hasattr(tokenizers.Tokenizer, "compile")
# For a longer search, set PIPELINES=1000.
PIPELINES = int(os.environ.get("PIPELINES", 40))
# They overlap, hold each other, and begin or end with spaces or with characters that a normalizer changes.
TOKENS = [
    *("<s>", "<|end|>", "<|end|>\n", "new york", "yorker", "new", "New", "w y", "a-a", "-a", "é!", "e\u0301!", "海藻"),
    *("  ", "    ", "\n\n", " x", "x ", " \n", "\xa0\xa0", "▁▁", "_1", "ﬁn"),
]
FILLERS = [" ", " ", " ", "\n", "\t", "\u3000", "x", "a", "-", "er", "_", "1", ".", "É", "\u0301", "海", "NEW", "fin"]
NORMALIZERS = [
    *({"type": kind} for kind in ("NFC", "NFKC", "NFD", "Lowercase")),
    {"type": "Strip", "strip_left": True, "strip_right": True},
    {"type": "Prepend", "prepend": "▁"},
    replace(" ", "▁"),
    replace("\t", " "),
]
SPLITTERS = [{"type": "Whitespace"}, {"type": "Digits", "individual_digits": True}, split(r"\s", "MergedWithNext")]


def random_pipeline(rng):
    if rng.random() < 0.5:
        # tokenizers 1.0 takes a prefix space only from a pre-tokenizer that stands alone.
        others = [sequence("pretokenizers", step, BYTES_ONLY) for step in SPLITTERS]
        model, splitter = tiny.byte_bpe(), rng.choice([BYTE_LEVEL, BYTE_LEVEL | {"add_prefix_space": True}, *others])
    else:
        model, scheme = tiny.fallback_bpe(), rng.choice(["always", "first", "never"])
        splitter = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": scheme, "split": rng.random() < 0.5}
    flags = ("special", "lstrip", "rstrip", "single_word", "normalized")
    # The library lets its model give a hidden special token that the model has too. We don't, so none is drawn.
    contents = rng.sample([token for token in TOKENS if token not in model["vocab"]], rng.randint(2, 7))
    tokens = [added(content, **{flag: rng.random() < 0.35 for flag in flags}) for content in contents]
    normalizers = rng.sample(NORMALIZERS, rng.choice([0, 0, 1, 2]))
    if not COMPILES and any(step["type"] == "Strip" for step in normalizers):
        # tokenizers 0.23 panics on a token of which the normalizer leaves nothing.
        tokens = [token | {"normalized": False} if token["content"].isspace() else token for token in tokens]
    return {
        "model": model,
        "added_tokens": tokens,
        "normalizer": sequence("normalizers", *normalizers),
        "pre_tokenizer": splitter,
    }


def library_ids(path, batch, parse_special_tokens):
    tokenizer = tokenizers.Tokenizer.from_file(str(path))
    if COMPILES:
        options = {"add_special_tokens": False, "encode_special_tokens": not parse_special_tokens}
        return [list(row.ids) for row in tokenizer.compile().encode_batch(batch, **options)]
    tokenizer.encode_special_tokens = not parse_special_tokens
    return [row.ids for row in tokenizer.encode_batch(batch, add_special_tokens=False)]


def compare(folder, seed):
    """Returns whether the graph engine ran the pipeline, which it may refuse by name."""
    rng = random.Random(seed)
    parts = random_pipeline(rng)
    path = tiny.tokenizer_json(folder, **parts)
    fragments = [token["content"] for token in parts["added_tokens"]] * 3 + FILLERS
    batch = ["".join(rng.choices(fragments, k=rng.randrange(8))) for _ in range(300)]
    try:
        graph = sv.load(path, engine="graph")
    except sv.UnsupportedError:
        return False
    parse = bool(seed % 3)
    expected = library_ids(path, batch, parse)
    for found in graph.encode_tf(batch, parse).to_list(), graph.as_tokenizer().encode_many(batch, parse):
        wrong = [(text, ours, ids) for text, ours, ids in zip(batch, found, expected, strict=True) if ours != ids]
        assert not wrong, (seed, min(wrong, key=lambda case: len(case[0])), parts | {"model": None})
    return True


@pytest.mark.slow
@pytest.mark.parametrize("first", range(0, PIPELINES, 20))
def test_random_pipelines(tmp_path, first):
    assert sum(compare(tmp_path, seed) for seed in range(first, first + 20)) >= 12


@pytest.mark.slow
@pytest.mark.xdist_group("gpt2")
@pytest.mark.parametrize(
    ("tokens", "text", "ids"),
    [
        ([added("<|end|>", rstrip=True), added("    ", special=False)], "<|end|>\n    x", [50257, 87]),
        ([added("new york", single_word=True), added("yorker")], "new yorker", [3605, 220, 50258]),
    ],
)
def test_gpt2_with_tokens_whose_flags_decide_what_is_found(tmp_path, tokens, text, ids):
    document = json.loads((samples.path("gpt2") / "tokenizer.json").read_bytes())
    document["added_tokens"] += [token | {"id": id} for id, token in enumerate(tokens, 50257)]
    (tmp_path / "tokenizer.json").write_text(json.dumps(document))
    expected = Tokenizers(json.dumps(document)).encode([text])
    assert sv.load(tmp_path, engine="graph").encode_tf([text]).to_list() == expected
    assert (expected == [ids]) == COMPILES
