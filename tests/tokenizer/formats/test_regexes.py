import itertools
import json

import pytest
import tiktoken

from seqio_vocabs.tokenizer.formats.regexes import from_fancy_regex
from tests import tiny
from tests.references import Tokenizers

TEXT = "the THE é\ntx \\pL--"
# Each part of the text is a token, so the ids show where a pattern cuts.
PARTS = {TEXT[start:end] for start, end in itertools.combinations(range(len(TEXT) + 1), 2)}
VOCAB = tiny.numbered(sorted(PARTS))


@pytest.mark.library
@pytest.mark.parametrize(
    "text", [r"\pL+|\PL", r"[\pL\pN]+|[^\pL]", r"\\pL|[\s\S]", r"(?i)[a-z]+|[^a-z]", r"(?i:t)h|[a-z]|--|[\s\S]"]
)
def test_a_portable_pattern_cuts_in_tokenizers_as_in_tiktoken(text):
    pattern = from_fancy_regex(text)
    assert pattern.syntax == "oniguruma"
    model = {"type": "WordLevel", "vocab": VOCAB, "unk_token": TEXT}
    split = tiny.split(pattern.text, "Removed", invert=True)
    library = Tokenizers(json.dumps({"version": "1.0", "added_tokens": [], "model": model, "pre_tokenizer": split}))
    ranks = {part.encode(): id for part, id in VOCAB.items()}
    expected = tiktoken.Encoding("parts", pat_str=text, mergeable_ranks=ranks, special_tokens={}).encode(TEXT)
    assert library.encode([TEXT]) == [expected]


@pytest.mark.parametrize(
    "text",
    [
        r"t(?i)H|[a-z]+",
        r"(?is).",
        r"(?im)t.+",
        r"(?P<a>t)",
        r"[\p{L}--e]",
        r"[\p{L}~~e]",
        r"\u{61}",
        r"\U00000061",
        r"\p{Script=Latin}",
    ],
)
def test_what_oniguruma_misreads_or_refuses_is_not_portable(text):
    assert from_fancy_regex(text) == (text, "fancy_regex")
