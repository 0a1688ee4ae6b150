"""A text as its tokens, to show to a reader."""

import codecs
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from seqio_vocabs.tokenizer.tokenizer import Tokenizer


class ShownToken(NamedTuple):
    """One token, or the several that share a character."""

    text: str
    ids: list[int]


def spans_of(tokenizer: "Tokenizer", ids: list[int]) -> list[ShownToken]:
    tables = tokenizer._tables
    named = {token.id for token in tables.spec.added if token.special} | set(tables.spec.roles)
    utf8 = codecs.getincrementaldecoder("utf-8")("replace")
    spans, text, group = [], "", []
    for id in ids:
        if tables.token_bytes and id not in named:
            text += utf8.decode(tables.token_bytes.later[id])
        else:
            text += utf8.decode(str(tokenizer.id_to_token(id)).encode())
        group.append(id)
        if not utf8.getstate()[0]:
            spans.append(ShownToken(text, group))
            text, group = "", []
    return [*spans, ShownToken(text + utf8.decode(b"", final=True), group)] if group else spans
