"""A SentencePiece model as plain lists, and whether the compiled engine runs it exactly."""

import numpy as np

from seqio_vocabs.core.spec import Spec
from seqio_vocabs.core.text import SPACE_MARK, byte_token
from seqio_vocabs.tokenizer.formats import charsmap
from seqio_vocabs.tokenizer.formats.sentencepiece import EMPTY_CHARSMAP, Piece, TrainerSpec, for_encoding, model_of

# Below this, no text's sum of scores overflows float32.
_LARGEST_SCORE = 1e20


class DeclinedError(Exception):
    """The library has to encode this batch."""


class PieceTable:
    """Pieces are known by their number in the proto that encodes, and `ids` has the vocabulary's id for each."""

    def __init__(self, spec: Spec, parse_special_tokens: bool) -> None:
        proto, ids = for_encoding(spec, parse_special_tokens)
        self.ids = np.array(ids, np.int32)
        self.trainer, self.normalizer = proto.trainer_spec, proto.normalizer_spec
        self.is_unigram = self.trainer.model_type == TrainerSpec.UNIGRAM
        pieces = list(proto.pieces)
        self.pieces: list[str] = [piece.piece for piece in pieces]
        self.kinds = np.array([piece.type for piece in pieces], np.int8)
        self.scores = np.array([piece.score for piece in pieces], np.float32)
        rules = self.normalizer.precompiled_charsmap
        self.rules: bytes = b"" if rules == EMPTY_CHARSMAP else rules
        self.refusal = "use_fast_tokenizer" if model_of(spec).fast_kernel else self._find_refusal()

    def numbers(self, *kinds: int) -> list[int]:
        return np.flatnonzero(np.isin(self.kinds, kinds)).tolist()

    def spellings(self, *kinds: int) -> dict[bytes, int]:
        """The pieces of these kinds, as normalized text holds them. That has no space but the mark."""
        pieces = self.pieces
        return {pieces[n].replace(SPACE_MARK, " ").encode(): n for n in self.numbers(*kinds) if " " not in pieces[n]}

    @property
    def unknown(self) -> int:
        return self.numbers(Piece.UNKNOWN)[0]

    def byte_pieces(self) -> np.ndarray:
        """The piece for each byte of an unknown character; empty without byte fallback."""
        numbers = {self.pieces[number]: number for number in self.numbers(Piece.BYTE)}
        return np.array([numbers[byte_token(byte)] for byte in range(256 * self.trainer.byte_fallback)], np.int32)

    def _find_refusal(self) -> str | None:
        trainer, normal = self.trainer, self.scores[self.kinds == Piece.NORMAL]
        if trainer.model_type not in (TrainerSpec.UNIGRAM, TrainerSpec.BPE):
            return "a model of words or of characters"
        if trainer.treat_whitespace_as_suffix or not self.normalizer.escape_whitespaces:
            return "a model that doesn't put the space mark before a word"
        if not len(normal) or not (np.abs(normal) < _LARGEST_SCORE).all():
            return "scores that are missing, huge or not numbers"
        if len({*self.pieces, ""}) <= len(self.pieces):
            return "a piece that is empty or there twice"
        if any("\0" in self.pieces[number] for number in self.numbers(Piece.USER_DEFINED)):
            return "a user-defined piece that holds NUL"
        if trainer.byte_fallback and not self._has_space_mark():
            return "byte fallback for the space mark"
        if not self.is_unigram and self.numbers(Piece.UNUSED):
            return "BPE with unused pieces"
        if not self.is_unigram and any(len(self.pieces[n]) == 1 for n in self.numbers(Piece.CONTROL, Piece.UNKNOWN)):
            return "BPE with a control piece of one character"
        return None if not self.rules or _are_whole(self.rules) else "damaged normalization rules"

    def _has_space_mark(self) -> bool:
        is_text = np.isin(self.kinds, (Piece.NORMAL, Piece.USER_DEFINED))
        return SPACE_MARK in self.pieces and is_text[self.pieces.index(SPACE_MARK)]


def _are_whole(rules: bytes) -> bool:
    """Whether the rules point nowhere outside themselves, nor into the middle of a character."""
    try:
        units, bases, texts = charsmap.unpack(rules)
    except ValueError:
        return False
    starts = units[bases[units & 0x80000100 == 0x100]] & 0x7FFFFFFF
    return not (np.frombuffer(texts, np.uint8)[starts] & 0xC0 == 0x80).any()
