"""How tokenizers applies SentencePiece's normalization rules, which it calls Precompiled."""

import base64

from seqio_vocabs.core.errors import VocabularyError
from seqio_vocabs.tokenizer.formats.charsmap import shortest_rules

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
        return shortest_rules(base64.b64decode(encoded, validate=True), SHORT_GRAPHEME_BYTES - 1)
    except (ValueError, IndexError):
        raise VocabularyError("The tokenizer's precompiled_charsmap is damaged.", "Download the file again.") from None
