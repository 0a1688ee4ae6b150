"""Components that the samples lack, in tiny tokenizers, against the tokenizers library."""

import pytest
import tensorflow as tf

import seqio_vocabs as sv
from seqio_vocabs.tokenizer.formats import regexes
from tests import parity, texts, tiny
from tests.references import Tokenizers
from tests.tiny import BYTE_LEVEL, BYTES_ONLY, added, replace, sequence, split

pytestmark = pytest.mark.library

_UNDO = [replace("▁", " "), {"type": "ByteFallback"}, {"type": "Fuse"}]
_LLAMA_DECODER = sequence("decoders", *_UNDO, {"type": "Strip", "content": " ", "start": 1, "stop": 0})
_CONTROL = [added("<unk>"), added("<s>"), added("</s>")]
_DEEPSEEK = (
    r"""[!"#$%&'()*+,\-./:;<=>?@\[\\\]^_`{|}~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+"""
    r"| ?[\p{P}\p{S}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_WORDS = tiny.numbered(["[UNK]", *"abcdefghijklmnopqrstuvwxyz0123456789.,'-", "the", "of", "12", "..", "kelp"])


def _split_bytes(*steps, **parts):
    return {"pre_tokenizer": sequence("pretokenizers", *steps, BYTES_ONLY), **parts}


def _metaspace(scheme, splits):
    step = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": scheme, "split": splits}
    return {"model": tiny.fallback_bpe(), "added_tokens": _CONTROL, "pre_tokenizer": step, "decoder": step}


def _words(*steps):
    model = {"type": "WordLevel", "vocab": _WORDS, "unk_token": "[UNK]"}
    return {"model": model, "pre_tokenizer": sequence("pretokenizers", *steps)}


def _unigram(byte_fallback):
    pieces = [[token, -len(token) / 3 - id % 5] for token, id in tiny.fallback_bpe()["vocab"].items()]
    model = {"type": "Unigram", "unk_id": 0, "vocab": pieces, "byte_fallback": byte_fallback}
    return _metaspace("always", True) | {"model": model}


CASES = {
    "llama2": lambda: {
        "model": tiny.fallback_bpe(),
        "added_tokens": _CONTROL,
        "normalizer": sequence("normalizers", {"type": "Prepend", "prepend": "▁"}, replace(" ", "▁")),
        "decoder": _LLAMA_DECODER,
    },
    "gemma": lambda: {
        "model": tiny.fallback_bpe(),
        "added_tokens": [*_CONTROL, added("\n\n", special=False), added("▁▁", special=False)],
        "normalizer": replace(" ", "▁"),
        "pre_tokenizer": split(" ", "MergedWithPrevious") | {"pattern": {"String": " "}},
        "decoder": sequence("decoders", *_UNDO),
    },
    "qwen2.5": lambda: _split_bytes(split(regexes.QWEN2), normalizer={"type": "NFC"}, added_tokens=_CONTROL),
    "deepseek3": lambda: _split_bytes(
        split(r"\p{N}{1,3}"), split("[一-龥぀-ゟ゠-ヿ]+"), split(_DEEPSEEK), normalizer=sequence("normalizers")
    ),
    "deepseek2": lambda: _split_bytes(
        *map(split, (r"[\r\n]", r"\s?\p{L}+", r"\s?[!-/:-~！-／：-～‘-‟　-。]+", r"\s+$", "[一-龥ࠀ-一가-퟿]+")),
        {"type": "Digits", "individual_digits": True},
    ),
    "prefix space": lambda: {"pre_tokenizer": BYTE_LEVEL | {"add_prefix_space": True}, "added_tokens": _CONTROL},
    "metaspace always": lambda: _metaspace("always", True),
    "metaspace first": lambda: _metaspace("first", False),
    "metaspace never": lambda: _metaspace("never", True),
    "unknown characters": lambda: _metaspace("always", True) | {"model": tiny.fallback_bpe(byte_fallback=False)},
    "unigram": lambda: _unigram(False),
    "unigram with bytes": lambda: _unigram(True),
    "added token flags": lambda: {
        "normalizer": {"type": "Lowercase"},
        "added_tokens": [
            added("<s>", lstrip=True),
            added("</s>", rstrip=True),
            added("[q]"),
            added("[/q]"),
            added("kelp", single_word=True, special=False),
            added("TITLE", normalized=True, special=False),
        ],
    },
    "many added tokens": lambda: {
        "added_tokens": [added(text, special=False) for text in ("e p", "e pa", "\n\n", "海", "海藻", "?", "'s ")]
        + [added(chr(0x5000 + number) + "a", special=bool(number % 2)) for number in range(900)]
    },
    "replacing at the ends and before words": lambda: {
        "normalizer": sequence(
            "normalizers",
            {"type": "Replace", "pattern": {"Regex": r"\A | \z"}, "content": "\\0"},
            {"type": "Replace", "pattern": {"Regex": r" (?=kelp|\[q\]|k|'s)"}, "content": "_"},
        )
    },
    "whitespace": lambda: _words({"type": "Whitespace"}),
    "punctuation and digits": lambda: _words(
        {"type": "WhitespaceSplit"},
        {"type": "Punctuation", "behavior": "Contiguous"},
        {"type": "Digits", "individual_digits": False},
    ),
    "split behaviors": lambda: _split_bytes(
        split("e", "MergedWithNext"),
        split(r"\s", "MergedWithPrevious"),
        split(r"\d", "Contiguous"),
        split("-", "Removed"),
    ),
    "normalizers": lambda: {
        "normalizer": sequence(
            "normalizers",
            {"type": "NFKD"},
            {"type": "StripAccents"},
            {"type": "Strip", "strip_left": True, "strip_right": True},
            {"type": "Replace", "pattern": {"Regex": " {2,}"}, "content": "\\1"},
        )
    },
}


@pytest.mark.slow_after_first
@pytest.mark.parametrize("case", CASES)
def test_graph_follows_the_file(tmp_path, case):
    path = tiny.tokenizer_json(tmp_path, **CASES[case]())
    vocabulary = sv.load(path, engine="graph")
    batch = [*texts.mixed(), "up</s>down", "[q]x[/q]", *parity.code_point_texts(step=997)]
    batch += parity.random_texts(400, ["<s>", "</s>", "<unk>", "[q]", "kelp", "title", "▁"])
    assert parity.mismatches(vocabulary, Tokenizers(path.read_bytes()), batch) == []
    assert list(map(vocabulary.encode, batch)) == Tokenizers(path.read_bytes()).encode(batch)


@pytest.mark.parametrize("flag", ["lstrip", "rstrip", "single_word", "normalized"])
@pytest.mark.parametrize("case", ["qwen2.5", "deepseek2", "prefix space", "metaspace first"])
def test_many_short_texts_on_the_python_engine(tmp_path, case, flag):
    tokens = [added("<s>", **{flag: True}), added("a", special=False, **{flag: True})]
    path = tiny.tokenizer_json(tmp_path, **CASES[case]() | {"added_tokens": tokens})
    vocabulary, batch = sv.load(path, engine="python"), parity.random_texts(500, ["<s>", "\x01", "\x02", "\u0301"])
    assert vocabulary.encode_tf(batch).to_list() == Tokenizers(path.read_bytes()).encode(batch)
    assert vocabulary.encode_tf(batch, False).to_list() == [vocabulary.encode(text, False) for text in batch]


def test_format_2_loads_with_any_version_of_tokenizers(tmp_path):
    first = tiny.tokenizer_json(tmp_path)
    reference = Tokenizers(first.read_bytes())
    pattern = {"Regex": {"pattern": regexes.GPT2, "syntax": "oniguruma"}}
    parts = {"version": "2.0", "pre_tokenizer": split("") | {"pattern": pattern}, "decoder": {"type": "ByteLevel"}}
    path = tiny.tokenizer_json(tmp_path, tiny.byte_bpe(byte_level=True), **parts)
    for engine in "graph", "python":
        assert parity.mismatches(sv.load(path, engine=engine), reference, texts.mixed()) == []


@pytest.mark.slow_after_first
@pytest.mark.parametrize("ignore_merges", [False, True])
def test_token_that_no_merge_reaches(tmp_path, ignore_merges):
    model = tiny.byte_bpe(["wxyz"], ignore_merges=ignore_merges)
    path = tiny.tokenizer_json(tmp_path, model, pre_tokenizer=BYTE_LEVEL)
    (expected,) = Tokenizers(path.read_bytes()).encode(["wxyz"])
    assert (len(expected) == 1) == ignore_merges
    assert sv.load(path, engine="graph").encode_tf("wxyz").numpy().tolist() == expected


@pytest.mark.parametrize(
    ("parts", "name"),
    [({"pre_tokenizer": {"type": "UnicodeScripts"}}, "UnicodeScripts"), (_split_bytes(split("(?<=a)b")), r"\(\?<")],
)
def test_unknown_component_is_refused_by_name_or_falls_back_with_one_warning(tmp_path, parts, name):
    path = tiny.tokenizer_json(tmp_path, **parts)
    with pytest.raises(sv.UnsupportedError, match=name):
        sv.load(path, engine="graph")
    with pytest.warns(UserWarning, match=name) as caught:
        vocabulary = sv.load(path)
        ids = vocabulary.encode_tf(tf.constant(["crab cab"])).to_list()
    assert (len(caught), vocabulary.engine) == (1, "python")
    assert ids == Tokenizers(path.read_bytes()).encode(["crab cab"])
