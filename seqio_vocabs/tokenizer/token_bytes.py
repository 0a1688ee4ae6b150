"""Reduces a decoder to a table of each token's bytes, which serves both `decode_tf` and streaming."""

import dataclasses
import re
from collections.abc import Sequence
from typing import Literal

from seqio_vocabs.core.errors import UnsupportedError
from seqio_vocabs.core.spec import SentencePiece, Spec, Step
from seqio_vocabs.core.text import SPACE_MARK, spelled_bytes
from seqio_vocabs.tokenizer import reference
from seqio_vocabs.tokenizer.formats.sentencepiece import Piece, for_decoding

_BYTE_TOKEN = re.compile("<0x([0-9a-fA-F]{2})>")
_CLEANUP = (
    *((f" {sign}", sign) for sign in ".?!,"),
    (" ' ", "'"),
    (" n't", "n't"),
    (" 'm", "'m"),
    (" do not", " don't"),
    *((f" '{ending}", f"'{ending}") for ending in ("s", "ve", "re")),
)


@dataclasses.dataclass(frozen=True)
class TokenBytes:
    # By id: a token's bytes at the start of a text, and later.
    first: Sequence[bytes]
    later: Sequence[bytes]
    # Where byte tokens aren't UTF-8, U+FFFD stands for each broken "sequence", for each broken "byte", or for every
    # byte of their whole "run".
    repair: Literal["sequence", "byte", "run"] = "sequence"
    byte_ids: frozenset[int] = frozenset()
    # Tokens that leave the next one at the start of the text.
    keeps_start: frozenset[int] = frozenset()
    # Up to `strip_count` of this character go from the start of the text.
    strip: str = " "
    strip_count: int = 0


def token_bytes_of(spec: Spec) -> TokenBytes:
    if isinstance(spec.model, SentencePiece):
        return _sentencepiece(spec)
    if spec.library == "python":
        raise UnsupportedError("a Python object")
    tokens = [token or "" for token in spec.tokens]
    if normalized := [token for token in spec.added if token.normalized and spec.library == "tokenizers"]:
        normalize = reference.normalizer(spec.library, spec.normalizers)
        for token in normalized:
            tokens[token.id] = normalize(token.content)
    if spec.decoders is None:
        return TokenBytes([token.encode() for token in tokens], [f" {token}".encode() for token in tokens])
    steps = list(spec.decoders)
    first = later = tokens
    while steps and steps[0].kind in ("Replace", "Metaspace", "WordPiece"):
        first, later = _per_token(steps.pop(0), first, later)

    kind = steps.pop(0).kind if steps and steps[0].kind in ("ByteLevel", "ByteFallback") else None
    convert = {"ByteLevel": _byte_level, "ByteFallback": _byte_fallback}.get(kind or "", lambda token: token.encode())
    surfaces_later = list(map(convert, later))
    if spec.library == "tiktoken":
        for token in spec.added:
            if token.content not in spec.model.vocab:
                surfaces_later[token.id] = token.content.encode()
    token_bytes = TokenBytes(surfaces_later if first is later else list(map(convert, first)), surfaces_later)
    if kind == "ByteFallback":
        byte_ids = frozenset(id for id, token in enumerate(later) if _BYTE_TOKEN.fullmatch(token))
        token_bytes = dataclasses.replace(token_bytes, repair="run", byte_ids=byte_ids)

    fused = kind == "ByteLevel"
    for step in steps:
        if step.kind == "Strip" and fused and not step["stop"] and not token_bytes.strip_count:
            token_bytes = dataclasses.replace(token_bytes, strip=step["content"], strip_count=step["start"])
        elif step.kind != "Fuse":
            raise UnsupportedError(f"the decoder {step.kind}" + (" at this place" if len(spec.decoders) > 1 else ""))
        fused = True
    return token_bytes


def _byte_level(token: str) -> bytes:
    return spelled_bytes(token) or token.encode()


def _byte_fallback(token: str) -> bytes:
    byte = _BYTE_TOKEN.fullmatch(token)
    return bytes.fromhex(byte[1]) if byte else token.encode()


def _per_token(step: Step, first: list[str], later: list[str]) -> tuple[list[str], list[str]]:
    def replaced(tokens: list[str], old: str, new: str) -> list[str]:
        return [token.replace(old, new) for token in tokens]

    if step.kind == "Replace":
        old, syntax = step["pattern"]
        if not old or (syntax != "literal" and re.search(r"[\\^$.|?*+()\[\]{}]", old)):
            raise UnsupportedError("the decoder Replace with a regex")
        return replaced(first, old, step["content"]), replaced(later, old, step["content"])
    if step.kind == "Metaspace":
        mark = step["replacement"]
        return replaced(first, mark, " " if step["prepend_scheme"] == "never" else ""), replaced(later, mark, " ")
    prefix = step["prefix"]
    later = [token[len(prefix) :] if token.startswith(prefix) else f" {token}" for token in later]
    for old, new in _CLEANUP if step["cleanup"] else ():
        first, later = replaced(first, old, new), replaced(later, old, new)
    return first, later


def _sentencepiece(spec: Spec) -> TokenBytes:
    proto = for_decoding(spec)
    if proto.denormalizer_spec.precompiled_charsmap:
        raise UnsupportedError("a denormalizer")
    squeezes = proto.normalizer_spec.remove_extra_whitespaces
    drops_mark = squeezes or proto.normalizer_spec.add_dummy_prefix

    def surface(kind: int, piece: str) -> bytes:
        fixed = {Piece.CONTROL: "", Piece.UNKNOWN: proto.trainer_spec.unk_surface}
        return _byte_fallback(piece) if kind == Piece.BYTE else fixed.get(kind, piece.replace(SPACE_MARK, " ")).encode()

    later = [surface(piece.type, piece.piece) for piece in proto.pieces]
    first = [surface(p.type, p.piece.removeprefix(SPACE_MARK)) for p in proto.pieces] if drops_mark else later
    return TokenBytes(
        first,
        later,
        repair="byte",
        byte_ids=frozenset(id for id, piece in enumerate(proto.pieces) if piece.type == Piece.BYTE),
        keeps_start=frozenset(id for id, text in enumerate(first) if not text and (squeezes or not later[id])),
    )
