"""The graph engine against each sample's source library, in full."""

import concurrent.futures

import hypothesis
from hypothesis import strategies

from benchmarks import corpora, harness
from seqio_vocabs.testing import awkward_texts
from tests import parity, samples, texts
from tests.references import Tiktoken, reference

_BATCH = 1000


def _generated(tokens):
    found = []

    @hypothesis.settings(max_examples=200, derandomize=True, database=None, deadline=None)
    @hypothesis.given(strategies.lists(awkward_texts(tokens), min_size=10, max_size=10))
    def collect(batch):
        found.extend(batch)

    collect()
    return found


def check(name, corpus):
    vocabulary, library = samples.load(name, engine="graph"), reference(name)
    added = () if isinstance(library, Tiktoken) else vocabulary.as_tokenizer().spec.added
    tokens = [token.content for token in added[:5] + added[-5:]]
    suites = [
        corpora.read(corpus),
        [*texts.LANGUAGES.values(), *texts.source_code(), *parity.shuffled_tokens(library, 2000)],
        parity.code_point_texts(),
        _generated(tokens) + parity.random_texts(5000, tokens),
    ]
    cells = []
    for suite in suites:
        batches = (suite[at : at + _BATCH] for at in range(0, len(suite), _BATCH))
        cells.append((sum(len(parity.mismatches(vocabulary, library, batch)) for batch in batches), len(suite)))
    return vocabulary.as_tokenizer().spec.library, cells


def run(corpus):
    """The table, and the number of mismatches."""
    with concurrent.futures.ThreadPoolExecutor(2) as pool:
        checked = pool.map(lambda name: harness.in_process(check, name, corpus), samples.NAMES)
        results = dict(zip(samples.NAMES, checked, strict=True))
    rows = [(name, library, *(f"{n} of {total:,}" for n, total in cells)) for name, (library, cells) in results.items()]
    header = ["Tokenizer", "Library", "Corpus", "Scripts, code, tokens", "Code points", "Generated"]
    return harness.table(header, rows), sum(n for _, cells in results.values() for n, _ in cells)
