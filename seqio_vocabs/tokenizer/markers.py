"""Encodes a text in which some spellings of special tokens are those tokens, and the others stay text.

The ones that are meant get secret names, and the tokenizer is given only those names.
"""

import dataclasses
import re
import secrets
from collections.abc import Callable, Collection, Iterable, Sequence

import numpy as np

from seqio_vocabs.core.once import once, once_per_owner
from seqio_vocabs.core.spec import AddedToken, SentencePiece, Spec
from seqio_vocabs.core.text import SPACE_MARK
from seqio_vocabs.tokenizer.compiled.engine import CompiledEngine
from seqio_vocabs.tokenizer.engines import library_engine
from seqio_vocabs.tokenizer.engines.base import Encoded, Engine, flatten
from seqio_vocabs.tokenizer.formats.sentencepiece import Piece, with_pieces
from seqio_vocabs.tokenizer.tables import Tables

_SECRET = str(10**23 + secrets.randbelow(9 * 10**23))


def any_of(names: Iterable[str]) -> str:
    """A regex that matches the longest of them."""
    return "|".join(map(re.escape, sorted(names, key=len, reverse=True))) or "(?!)"


@once_per_owner
def matched_tokens(spec: Spec) -> dict[str, AddedToken]:
    """By their spelling, the tokens that are matched whole, before the model runs."""
    of_model = {id: AddedToken(id, str(spec.tokens[id])) for id in (spec.roles.bos, spec.roles.eos) if id is not None}
    if isinstance(spec.model, SentencePiece):
        pieces = (
            (id, p) for id, p in enumerate(spec.model.proto.pieces) if p.type in (Piece.CONTROL, Piece.USER_DEFINED)
        )
        of_model = {id: AddedToken(id, piece.piece, special=piece.type == Piece.CONTROL) for id, piece in pieces}
    return {token.content: token for token in (of_model | {token.id: token for token in spec.added}).values()}


def alias(id: int) -> str:
    return f"<|{_SECRET}:{id}|>"


@once_per_owner
def renamed_engine(spec: Spec, markers: Collection[AddedToken]) -> Engine:
    """An engine that knows each of the markers only by its `alias`."""
    renamed = {token.id: dataclasses.replace(token, content=alias(token.id), special=True) for token in markers}
    if isinstance(spec.model, SentencePiece):
        # A piece leaves the space before it alone, as it does in transformers. But one of `extra_tokens` is stored
        # with a space mark of its own, and takes that space, as it does in `encode`.
        pieces = spec.model.proto.pieces
        bare = [t.id for t in markers if t.id >= len(pieces) or pieces[t.id].piece != SPACE_MARK + t.content]
        if spec.prefix_after_markers:
            renamed |= {id: dataclasses.replace(renamed[id], prepend_scheme="always") for id in bare}
        spec = with_pieces(spec, {id: alias(id) for id in bare})
    added = {token.id: token for token in spec.added} | renamed
    library = library_engine(dataclasses.replace(spec, added=tuple(added.values())))
    engine = library if library.refusal is None else CompiledEngine(library)
    engine.encode([], parse_special_tokens=True)
    return engine


class SpecialTokens:
    """Get it with `tables.shared(SpecialTokens)`."""

    def __init__(self, tables: Tables) -> None:
        self._spec = spec = tables.spec
        self._tokens = {name: token for name, token in matched_tokens(spec).items() if token.special and name}
        # Not all are: `encode` takes a SentencePiece model's control pieces for text.
        self.added = {token.content for token in spec.added}
        self.names = self._tokens.keys()
        self.any = re.compile(f"({any_of(self._tokens)})")
        self.among = once(lambda names: re.compile(f"({any_of(self._tokens.keys() & names)})"))
        # The model gives UNK, and an ordinary token that was named as special, for plain text too.
        self._is_strict = np.zeros(len(spec.tokens), bool)
        self._is_strict[[t.id for t in self._tokens.values() if not t.ordinary and t.id != spec.roles.unk]] = True

    def encode(self, rows: Sequence[Sequence[str]], encode: Callable[[Sequence[str], bool], Encoded]) -> Encoded:
        """Encodes rows that alternate between text and special tokens. `encode` is the tokenizer's own."""
        texts = list(map("".join, rows))
        ids, lengths = encode(texts, True)
        encoded, has_changed = np.split(ids, np.cumsum(lengths))[:-1], False
        for index, (parts, text) in enumerate(zip(rows, texts, strict=True)):
            if self._is_as_written(parts, text, encoded[index]):
                continue
            aliased = list(parts)
            aliased[1::2] = (alias(self._tokens[name].id) for name in parts[1::2])
            if len(parts) == 1:
                encoded[index] = encode([text], False)[0]
            else:
                engine = renamed_engine(self._spec, tuple(self._tokens.values()))
                encoded[index] = engine.encode(["".join(aliased)], parse_special_tokens=True)[0]
            has_changed = True
        return flatten(encoded) if has_changed else (ids, lengths)

    def _is_as_written(self, parts: Sequence[str], text: str, ids: np.ndarray) -> bool:
        """The ids count too, since a normalizer may make a special token of other letters."""
        written = list(parts[1::2])
        is_spelled_alike = self.any.findall(text) == written and self.added.issuperset(written)
        return is_spelled_alike and int(np.count_nonzero(self._is_strict[ids])) <= len(written)
