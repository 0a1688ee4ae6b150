"""A text as its tokens, to show to a reader."""

import codecs
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from seqio_vocabs.vocabularies.tokenizer import TokenizerVocabulary


class Span(NamedTuple):
    """One token, or the several that share a character."""

    text: str
    ids: list[int]


def spans_of(vocabulary: "TokenizerVocabulary", ids: list[int]) -> list[Span]:
    runner = vocabulary._runner
    named = {token.id for token in runner.spec.added if token.special} | set(runner.spec.roles)
    utf8 = codecs.getincrementaldecoder("utf-8")("replace")
    spans, text, group = [], "", []
    for id in ids:
        if runner.surfaces and id not in named:
            text += utf8.decode(runner.surfaces.later[id])
        else:
            text += utf8.decode(str(vocabulary.id_to_token(id)).encode())
        group.append(id)
        if not utf8.getstate()[0]:
            spans.append(Span(text, group))
            text, group = "", []
    return [*spans, Span(text + utf8.decode(b"", final=True), group)] if group else spans
