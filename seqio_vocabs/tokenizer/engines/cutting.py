"""Gives a SentencePiece engine the ids of texts that are cut at a config's added tokens. See `Cuts`."""

import re
from collections.abc import Callable, Sequence

import numpy as np

from seqio_vocabs.core.text import SPACE_MARK
from seqio_vocabs.tokenizer.engines.base import Encoded
from seqio_vocabs.tokenizer.formats.sentencepiece import Cuts


def encode_cut(cuts: Cuts | None, texts: Sequence[str], encode: Callable[[Sequence[str]], Encoded]) -> Encoded:
    if cuts is None:
        return encode(texts)
    if cuts.spaced:
        tokens = "|".join(map(re.escape, sorted(cuts.spaced, key=len, reverse=True)))
        run = re.compile(f"((?:{tokens})++)(?!\\Z)[ {SPACE_MARK}]?")
        texts = [run.sub(r"\1 ", text) for text in texts]
    ids, lengths = encode(texts)
    ends = np.cumsum(lengths)
    marks = np.flatnonzero((ids[:-1] == cuts.mark) & np.isin(ids[1:], cuts.ids))
    rows = np.searchsorted(ends, marks, side="right")
    dropped = (marks + 1 < ends[rows]) & (cuts.strips | (marks == (ends - lengths)[rows]))
    return np.delete(ids, marks[dropped]), lengths - np.bincount(rows[dropped], minlength=len(ends)).astype(np.int32)
