"""Reads SentencePiece's compiled normalization rules, which tokenizer.json calls Precompiled."""

import base64

import numpy as np

from seqio_vocabs.errors import VocabularyError

# The library looks a whole grapheme up only when it is shorter than this.
SHORT_GRAPHEME_BYTES = 6

# Extended grapheme clusters, as UAX #29 defines them.
_TAIL = r"[\p{GCB=Extend}\p{GCB=ZWJ}\p{GCB=SpacingMark}]"
_BREAKING = r"\p{GCB=Control}\r\n"
_PICTURE = r"\p{Extended_Pictographic}"
_HANGUL = r"\p{GCB=L}*(?:\p{GCB=V}+|\p{GCB=LV}\p{GCB=V}*|\p{GCB=LVT})\p{GCB=T}*|\p{GCB=L}+|\p{GCB=T}+"
_CONJUNCT = (
    r"\p{InCB=Consonant}(?:[\p{InCB=Extend}\p{InCB=Linker}]*\p{InCB=Linker}"
    r"[\p{InCB=Extend}\p{InCB=Linker}]*\p{InCB=Consonant})+"
)
GRAPHEME = (
    rf"\r\n|[{_BREAKING}]|\p{{GCB=Prepend}}*(?:{_HANGUL}|\p{{GCB=RI}}{{2}}|{_CONJUNCT}"
    rf"|{_PICTURE}(?:\p{{GCB=Extend}}*\p{{GCB=ZWJ}}{_PICTURE})*|[^{_BREAKING}]){_TAIL}*"
)


def read_rules(encoded: str) -> dict[str, str]:
    """The rules that a short grapheme can begin with. The library takes the shortest that fits."""
    try:
        return _walk(base64.b64decode(encoded, validate=True))
    except (ValueError, IndexError):
        raise VocabularyError("The tokenizer's precompiled_charsmap is damaged. Download the file again.") from None


def _walk(data: bytes) -> dict[str, str]:
    """Walks a Darts double array breadth first."""
    size = int.from_bytes(data[:4], "little")
    units = np.frombuffer(data, "<u4", size // 4, 4).astype(np.int64)
    texts = data[4 + size :]
    offsets = (units >> 10) << ((units & 512) >> 6)
    labels = np.arange(1, 256)
    rules = {}
    keys, bases = [b""], offsets[:1]
    for _ in range(SHORT_GRAPHEME_BYTES - 1):
        children = bases[:, None] ^ labels
        parents, columns = np.nonzero(units[children] & 0x800000FF == labels)
        nodes = children[parents, columns]
        keys = [keys[parent] + bytes([label]) for parent, label in zip(parents, labels[columns], strict=True)]
        bases = nodes ^ offsets[nodes]
        is_leaf = units[nodes] >> 8 & 1 == 1
        for index in np.flatnonzero(is_leaf):
            start = units[bases[index]] & 0x7FFFFFFF
            rules[keys[index].decode()] = texts[start : texts.index(0, start)].decode()
        keys, bases = [key for key, leaf in zip(keys, is_leaf, strict=True) if not leaf], bases[~is_leaf]
    return rules
