"""Under every version of sentencepiece, the ids are those of TensorFlow Text's kernel, on which SeqIO trains.

`make test-sentencepiece` runs this file again with the newest version.
"""

import pytest
import tensorflow_text as tf_text

import seqio_vocabs as sv
from tests import samples, texts

# Unigram finds several best splits of a run of one character.
TIES = [f"{'a ' * count}{mark * count} b" for mark in "-.=*0" for count in range(2, 40)]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["t5_model", "mistral"])
def test_every_engine_gives_the_kernels_ids(name):
    path, documents = samples.path(name), [*TIES, *texts.english()[:50]]
    kernel = tf_text.SentencepieceTokenizer(path.read_bytes())
    expected = kernel.tokenize(documents).to_list()
    assert sv.Tokenizer.load(path).encode_many(documents, False) == expected
    for engine in "auto", "python":
        vocabulary = sv.load(path, engine=engine)
        assert [vocabulary.encode(text, False) for text in documents] == expected
        assert vocabulary.encode_tf(documents, False).to_list() == expected
    assert vocabulary.decode(expected[-1]) == kernel.detokenize(expected[-1]).numpy().decode()
