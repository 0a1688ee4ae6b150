"""Asks a tokenizer about a text as it lies in the middle of a document."""

import dataclasses
from collections.abc import Callable, Sequence

import numpy as np

from seqio_vocabs.core.once import lazy
from seqio_vocabs.core.spec import BPE, SentencePiece, Spec, Step
from seqio_vocabs.core.text import spell_bytes
from seqio_vocabs.tokenizer import reference
from seqio_vocabs.tokenizer.engines import library_engine
from seqio_vocabs.tokenizer.formats.huggingface import metaspace, split_before
from seqio_vocabs.tokenizer.formats.sentencepiece import NormalizerSpec, for_encoding, load_processor, with_settings

_AS_IT_STANDS = NormalizerSpec(add_dummy_prefix=False, remove_extra_whitespaces=False).SerializeToString()


class Probe:
    """Runs the source library without the space that it would put before a document."""

    def __init__(self, spec: Spec) -> None:
        self._spec = spec
        if isinstance(spec.model, SentencePiece):
            proto, self._ids = for_encoding(with_settings(spec, _AS_IT_STANDS, False), parse_special_tokens=True)
            self._processor = load_processor(proto)
        else:
            self._spec = _without_prefix(spec)

    def encode(self, texts: Sequence[str]) -> list[list[int]]:
        if isinstance(self._spec.model, SentencePiece):
            return [[self._ids[id] for id in self._processor.encode(text)] for text in texts]
        ids, lengths = library_engine(self._spec).encode(texts, True)
        return [row.tolist() for row in np.split(ids, np.cumsum(lengths))[:-1]]

    def normalize(self, text: str) -> str:
        return self._processor.normalize(text) if isinstance(self._spec.model, SentencePiece) else self._normalize(text)

    def spell(self, text: str) -> str:
        """How the tokenizer's files would spell `text` as one token."""
        text = self.normalize(text)
        if isinstance(self._spec.model, BPE) and self._spec.model.byte_level:
            return spell_bytes(text.encode())
        marks = [step["replacement"] for step in self._spec.splitters if step.kind == "Metaspace"]
        return text.replace(" ", marks[0]) if marks else text

    @lazy
    def _normalize(self) -> Callable[[str], str]:
        return reference.normalizer(self._spec.library, self._spec.normalizers)


def _without_prefix(spec: Spec) -> Spec:
    normalizers = tuple(step for step in spec.normalizers if step.kind not in ("Prepend", "Strip"))
    splitters: list[Step] = []
    for step in spec.splitters:
        if step.kind == "Metaspace":
            marking = [metaspace(step["replacement"], "never")]
            # WhitespaceSplit drops each space, and only the prefix puts it back.
            if splitters[-1:] == [Step("WhitespaceSplit")]:
                splitters.pop()
                marking.append(split_before(step["replacement"]))
            splitters += marking
        elif step.kind != "PrefixSpace" and splitters[-1:] != [step]:
            splitters.append(step)
    if (normalizers, tuple(splitters)) == (spec.normalizers, spec.splitters):
        return spec
    return dataclasses.replace(spec, normalizers=normalizers, splitters=tuple(splitters), native=None)
