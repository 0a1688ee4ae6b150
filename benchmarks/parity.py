"""The graph engine and the compiled engine against each sample's source library, in full."""

import concurrent.futures
import functools

import hypothesis
import numpy as np
from hypothesis import strategies

from benchmarks import corpora, harness
from seqio_vocabs.testing import awkward_texts
from seqio_vocabs.tokenizer.formats.sentencepiece import TrainerSpec
from tests import parity, samples, texts
from tests.references import Tiktoken, reference

HEADER = "Library", "Engine", "Tokenizers", "Texts that differ"
_BATCH = 1000
# By whether the model is Unigram. With BPE the library takes many minutes over 30 MB.
_DOCUMENT_BYTES = {True: 30_000_000, False: 1_000_000}


def _generated(tokens):
    found = []

    @hypothesis.settings(max_examples=200, derandomize=True, database=None, deadline=None)
    @hypothesis.given(strategies.lists(awkward_texts(tokens), min_size=10, max_size=10))
    def collect(batch):
        found.extend(batch)

    collect()
    return found


def _compiled_mismatches(tokenizer, library, batch):
    pairs = zip(batch, tokenizer.encode_many(batch), library.encode(batch), strict=True)
    return [text for text, ours, theirs in pairs if ours != theirs]


def check(name, corpus, engine="graph"):
    vocabulary, library = samples.load(name, engine="graph"), reference(name)
    added = () if isinstance(library, Tiktoken) else vocabulary.as_tokenizer()._spec.added
    tokens = [token.content for token in added[:5] + added[-5:]]
    suites = [
        corpora.read(corpus),
        [*texts.LANGUAGES.values(), *texts.source_code(), *parity.shuffled_tokens(library, 2000)],
        parity.code_point_texts(),
        _generated(tokens) + parity.random_texts(5000, tokens),
    ]
    mismatches = functools.partial(parity.mismatches, vocabulary, library)
    if engine == "compiled":
        mismatches = functools.partial(_compiled_mismatches, parity.compiled(vocabulary), library)
        size = _DOCUMENT_BYTES[
            vocabulary.as_tokenizer()._spec.model.proto.trainer_spec.model_type == TrainerSpec.UNIGRAM
        ]
        suites.append([*parity.texts_with_ties(), corpora.one_document(corpus, size)])
    cells = []
    for suite in suites:
        batches = (suite[at : at + _BATCH] for at in range(0, len(suite), _BATCH))
        cells.append((sum(len(mismatches(batch)) for batch in batches), len(suite)))
    return vocabulary.as_tokenizer()._spec.library, cells


def run(corpus):
    """The table, and the number of mismatches."""
    pairs = [(name, "graph") for name in samples.NAMES] + [(name, "compiled") for name in samples.MODELS]
    with concurrent.futures.ThreadPoolExecutor(2) as pool:
        results = list(pool.map(lambda pair: harness.in_process(check, pair[0], corpus, pair[1]), pairs))
    groups = {}
    for (name, engine), (library, cells) in zip(pairs, results, strict=True):
        print(name, engine, *(f"{differing} of {total:,}" for differing, total in cells), sep=", ")
        groups.setdefault((library, engine), {})[name] = np.sum(cells, axis=0)
    rows = [(*key, ", ".join(group), "{:,} of {:,}".format(*sum(group.values()))) for key, group in groups.items()]
    return harness.table(HEADER, rows), sum(n for _, cells in results for n, _ in cells)
