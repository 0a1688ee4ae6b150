"""Restates a SentencePiece model in the steps of tokenizer.json, for transformers to read."""

import base64
import dataclasses
import re
from collections.abc import Iterable, Iterator
from typing import Any

from seqio_vocabs.core.spec import BPE, AddedToken, Pattern, Spec, Step, Unigram, all_merges
from seqio_vocabs.core.text import SPACE_MARK
from seqio_vocabs.tokenizer.formats import regexes
from seqio_vocabs.tokenizer.formats.sentencepiece import Piece, TrainerSpec, cuts_of, escape, model_of

# What SentencePiece's Unigram gives a user-defined piece.
USER_DEFINED_SCORE = -0.1


def obstacle(proto: Any) -> str | None:
    """What tokenizer.json lacks to restate this model at all."""
    if proto.trainer_spec.model_type not in (TrainerSpec.UNIGRAM, TrainerSpec.BPE):
        return "no word or character model like SentencePiece's"
    if proto.trainer_spec.treat_whitespace_as_suffix:
        return "no way to put the space at a piece's end"
    return "no unused pieces" if any(piece.type == Piece.UNUSED for piece in proto.pieces) else None


def convert(spec: Spec) -> Spec:
    proto = model_of(spec).proto
    trainer = proto.trainer_spec
    special = {token.id for token in spec.added}
    special |= {id for id, piece in enumerate(proto.pieces) if piece.type in (Piece.CONTROL, Piece.UNKNOWN)}
    # Matched after normalizing, so that the text is normalized whole and gets only one dummy prefix.
    plain = {token.id for token in spec.added if not token.special}
    added = tuple(AddedToken(id, str(spec.tokens[id]), id not in plain, normalized=True) for id in sorted(special))
    pieces = {str(spec.tokens[id]): piece for id, piece in enumerate(proto.pieces)}
    vocab = {str(token): id for id, token in enumerate(spec.tokens)}
    unk_token = next(token for token, piece in pieces.items() if piece.type == Piece.UNKNOWN)
    whole = [t for t, piece in pieces.items() if piece.type == Piece.USER_DEFINED and vocab[t] not in special]

    model: BPE | Unigram
    splitters: tuple[Step, ...] = ()
    if trainer.model_type == TrainerSpec.UNIGRAM:
        scores = {token: piece.score for token, piece in pieces.items()} | dict.fromkeys(whole, USER_DEFINED_SCORE)
        model = Unigram(vocab, scores, unk_token, trainer.byte_fallback)
    else:
        # Of equal scores SentencePiece takes the leftmost, which in a run of spaces is the longest.
        normal = [token for token, piece in pieces.items() if piece.type == Piece.NORMAL]
        merges = all_merges(sorted(normal, key=lambda token: (-pieces[token].score, -len(token))))
        model = BPE(vocab, merges, False, bool(whole), trainer.byte_fallback, fuse_unk=True, unk_token=unk_token)
        splitters = (regexes.split(Pattern(_any_of(whole))),) if whole else ()
    decoders = [_replace(Pattern(SPACE_MARK, "literal"), " "), Step("ByteFallback"), Step("Fuse")]
    if proto.normalizer_spec.add_dummy_prefix:
        decoders.append(Step("Strip", {"content": " ", "start": 1, "stop": 0}))
    return dataclasses.replace(
        spec,
        library="tokenizers",
        model=model,
        added=added,
        normalizers=tuple(_normalizers(spec, added)),
        splitters=splitters,
        decoders=tuple(decoders),
    )


def _replace(pattern: Pattern, content: str) -> Step:
    return Step("Replace", {"pattern": pattern, "content": content})


def _any_of(texts: Iterable[str]) -> str:
    return "|".join(re.sub(r"[\\^$.|?*+()\[\]{}]", r"\\\g<0>", text) for text in sorted(texts, reverse=True))


def _normalizers(spec: Spec, added: Iterable[AddedToken]) -> Iterator[Step]:
    normalizer, cuts = model_of(spec).proto.normalizer_spec, cuts_of(spec, parse_special_tokens=True)
    if normalizer.precompiled_charsmap:
        yield Step("Precompiled", {"precompiled_charsmap": base64.b64encode(normalizer.precompiled_charsmap).decode()})
    if normalizer.remove_extra_whitespaces:
        yield _replace(Pattern(" {2,}"), " ")
        yield _replace(Pattern(r"\A | \z"), "")
    if normalizer.add_dummy_prefix:
        yield Step("Prepend", {"prepend": SPACE_MARK})
    yield _replace(Pattern(" ", "literal"), SPACE_MARK)
    if cuts and cuts.spaced:
        tokens = _any_of(map(escape, cuts.spaced))
        yield _replace(Pattern(f"(?<={tokens})(?!{tokens}|{SPACE_MARK}|\\z)"), SPACE_MARK)
    # A special token takes one space before it, like the piece `▁token`. One from a config takes only the prefix.
    bare = {token.id for token in spec.added if token.prepend_scheme or not token.special}
    bare = set() if normalizer.remove_extra_whitespaces else bare
    yield _replace(Pattern(f"{SPACE_MARK}(?={_any_of(escape(t.content) for t in added if t.id not in bare)})"), "")
    if bare and normalizer.add_dummy_prefix:
        yield _replace(Pattern(f"\\A{SPACE_MARK}(?={_any_of(escape(t.content) for t in added if t.id in bare)})"), "")
