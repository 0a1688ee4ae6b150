"""Files in format 2.0, which only tokenizers 1.0 writes. So these tests aren't part of the pass with 0.23."""

import json

import pytest
import tokenizers

import seqio_vocabs as sv
from tests import parity, texts, tiny
from tests.references import Tokenizers
from tests.tokenizer.engines.test_components import CASES


@pytest.mark.slow_after_first
@pytest.mark.skipif(not hasattr(tokenizers.Tokenizer, "compile"), reason="only tokenizers 1.0 writes format 2.0")
@pytest.mark.parametrize("case", ["llama2", "qwen2.5", "metaspace first", "unigram", "added token flags"])
def test_format_2_gives_the_ids_of_format_1(tmp_path, case):
    path = tiny.tokenizer_json(tmp_path, **CASES[case]())
    reference = Tokenizers(path.read_bytes())
    path.write_text(tokenizers.Tokenizer.from_file(str(path)).to_str())
    assert json.loads(path.read_bytes())["version"] == "2.0"
    batch = texts.mixed() + parity.random_texts(200, ["<s>", "</s>", "kelp"])
    assert parity.mismatches(sv.load(path, engine="graph"), reference, batch) == []
