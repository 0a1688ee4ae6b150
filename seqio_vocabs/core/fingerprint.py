"""A digest of all that decides a vocabulary's ids.

Caches store it, so what goes into version 1 must never change. A test of stored vocabularies holds it still.
"""

import dataclasses
import hashlib
import json
from collections.abc import Iterable
from typing import Any

from seqio_vocabs.core.spec import BPE, Foreign, Roles, SentencePiece, Spec, Step, Unigram, WordLevel, WordPiece

VERSION = 1


def digest(*values: Any) -> str:
    text = json.dumps(values, sort_keys=True, separators=(",", ":"))
    return f"v{VERSION}-{hashlib.sha256(text.encode()).hexdigest()[:32]}"


def fingerprint(spec: Spec, roles: Roles) -> str:
    added = [
        (t.id, t.content, t.special, t.lstrip, t.rstrip, t.single_word, t.normalized, t.ordinary)
        + ((t.prepend_scheme,) if t.prepend_scheme else ())
        for t in spec.added
    ]
    return digest(spec.tokens, added, _steps(spec.normalizers), _steps(spec.splitters), _model(spec), roles)


def _steps(steps: Iterable[Step]) -> list[Any]:
    return [dataclasses.astuple(step) for step in steps]


def _model(spec: Spec) -> Any:
    match spec.model:
        case BPE() as bpe:
            flags = (bpe.byte_level, bpe.ignore_merges, bpe.byte_fallback, bpe.fuse_unk)
            return "BPE", bpe.merges, flags, bpe.unk_token, bpe.continuing_subword_prefix, bpe.end_of_word_suffix
        case Unigram() as unigram:
            added = {token.content for token in spec.added}
            scores = {token: score for token, score in unigram.scores.items() if token not in added}
            return "Unigram", scores, unigram.unk_token, unigram.byte_fallback
        case WordPiece() as pieces:
            return "WordPiece", pieces.unk_token, pieces.continuing_subword_prefix, pieces.max_input_chars_per_word
        case WordLevel() as words:
            return "WordLevel", words.unk_token
        case SentencePiece(proto=proto, fast_kernel=fast_kernel):
            trainer, normalizer = proto.trainer_spec, proto.normalizer_spec
            return (
                "SentencePiece",
                [(piece.piece, piece.score, piece.type) for piece in proto.pieces],
                (trainer.model_type, trainer.byte_fallback, trainer.treat_whitespace_as_suffix, fast_kernel),
                (normalizer.add_dummy_prefix, normalizer.remove_extra_whitespaces, normalizer.escape_whitespaces),
                hashlib.sha256(normalizer.precompiled_charsmap).hexdigest(),
            )
        case Foreign(behaviour=behaviour):
            return "Python", behaviour
