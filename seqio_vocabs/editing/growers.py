"""Adds tokens to each kind of model, after its last id.

A form is added in one of two ways. Matched `whole`, it wins over its neighbours, and needs no other new token.
`joined` from its old tokens, it forms only where the old tokenizer would have given those.
"""

import abc
import dataclasses
import itertools
from collections.abc import Iterable
from typing import Any

import numpy as np

from seqio_vocabs.core.errors import UnsupportedError
from seqio_vocabs.core.spec import BPE, AddedToken, SentencePiece, Spec, Unigram
from seqio_vocabs.core.text import BYTE_ALPHABET
from seqio_vocabs.editing.words import is_unspaced
from seqio_vocabs.tokenizer.formats.sentencepiece import ModelProto, Piece, TrainerSpec, model_of
from seqio_vocabs.tokenizer.formats.sentencepiece_as_json import USER_DEFINED_SCORE

# For each character, so that a word also beats the new words inside it. It is far above float32's rounding.
_UNIGRAM_MARGIN = 0.01


@dataclasses.dataclass(frozen=True)
class Form:
    text: str
    spelling: str
    old_ids: tuple[int, ...]


class Grower(abc.ABC):
    """Collects new tokens, and builds the Spec that has them."""

    def __init__(self, spec: Spec, ordinary: Iterable[str]) -> None:
        self.spec = spec
        # The tokens that the model gives for text. The others' spellings are taken.
        self.ordinary = frozenset(ordinary)
        self.reserved = spec.ids.keys() - self.ordinary
        self.new_ids: dict[str, int] = {}

    def can_match_whole(self, form: Form) -> bool:
        return True

    def joins_badly(self, form: Form) -> bool:
        """Without spaces around a word, a neighbour can take one of its characters first."""
        return is_unspaced(form.text.lstrip())

    @abc.abstractmethod
    def add_whole(self, form: Form) -> None: ...

    @abc.abstractmethod
    def add_joined(self, form: Form) -> None: ...

    @abc.abstractmethod
    def build(self) -> Spec: ...

    def _add(self, spelling: str) -> int:
        if spelling in self.spec.ids:
            return self.spec.ids[spelling]
        return self.new_ids.setdefault(spelling, len(self.spec.tokens) + len(self.new_ids))

    def _with_model(self, **changes: Any) -> Spec:
        spec = self.spec
        model = dataclasses.replace(spec.model, vocab={**spec.model.vocab, **self.new_ids}, **changes)
        # tiktoken has no tokens that are matched whole and aren't special.
        library = "tokenizers" if spec.library == "tiktoken" else spec.library
        tokens = [*spec.tokens, *self.new_ids]
        return dataclasses.replace(spec, library=library, tokens=tokens, model=model, native=None)


class _Merging(Grower):
    """BPE. Each new merge ranks below all before it, so it never keeps one of those from happening."""

    def joins_badly(self, form: Form) -> bool:
        """Intermediate tokens change other texts' ids. A character that the model lacks would be one too."""
        parts = [str(self.spec.tokens[id]) for id in form.old_ids]
        return super().joins_badly(form) or len(parts) > 2 or "".join(parts) != form.spelling

    @abc.abstractmethod
    def _rank(self, left: str, right: str) -> float | None: ...

    @abc.abstractmethod
    def _add_merge(self, left: str, right: str) -> None: ...

    def _add_character(self, character: str) -> None:
        self._add(character)

    def add_joined(self, form: Form) -> None:
        parts = list(form.spelling)
        for character in parts:
            self._add_character(character)
        while len(parts) > 1:
            pairs = list(itertools.pairwise(parts))
            ranked = [(rank, index) for index, pair in enumerate(pairs) if (rank := self._rank(*pair)) is not None]
            if ranked:
                index = min(ranked)[1]
                parts[index : index + 2] = ["".join(pairs[index])]
            elif free := [pair for pair in pairs if "".join(pair) not in self.reserved]:
                # The longest intermediate token is the one that other texts are least likely to hold.
                self._add_merge(*max(free, key=lambda pair: len("".join(pair))))
            else:
                return


class _JsonBPE(_Merging):
    def __init__(self, spec: Spec, model: BPE) -> None:
        super().__init__(spec, model.vocab.keys() - _special(spec))
        self._model = model
        self._ranks = {pair: rank for rank, pair in enumerate(model.merges)}
        self._merges = list(model.merges)
        self._whole: list[AddedToken] = []
        # Such a tokenizer would put a space after each added token.
        self._prefixes_parts = any(
            step.kind in ("Prepend", "PrefixSpace") or step.settings.get("prepend_scheme") == "always"
            for step in spec.normalizers + spec.splitters
        )

    def can_match_whole(self, form: Form) -> bool:
        # The decoder would read the `é` of an added `café` as the byte that this letter stands for.
        misread = self._model.byte_level and any(c in BYTE_ALPHABET and not c.isascii() for c in form.text)
        return not self._prefixes_parts and not misread

    def joins_badly(self, form: Form) -> bool:
        # The space that Metaspace puts before a document comes too late for an added token, but not for a merge.
        prefixes_start = any(step.settings.get("prepend_scheme") == "first" for step in self.spec.splitters)
        return super().joins_badly(form) and not (prefixes_start and form.text.startswith(" "))

    def add_whole(self, form: Form) -> None:
        self._whole.append(AddedToken(self._add(form.text), form.text, special=False, normalized=True))

    def _rank(self, left: str, right: str) -> float | None:
        return self._ranks.get((left, right))

    def _add_merge(self, left: str, right: str) -> None:
        self._add(left + right)
        self._ranks[left, right] = len(self._merges)
        self._merges.append((left, right))

    def build(self) -> Spec:
        return self._with_model(merges=self._merges).with_added(self._whole)


class _Scoring(Grower):
    """A model that is a score for each piece."""

    def __init__(self, spec: Spec) -> None:
        self._scores: dict[str, float] = {}
        self._whole: set[str] = set()
        if isinstance(spec.model, Unigram):
            scores = dict(spec.model.scores)
        else:
            pieces = model_of(spec).proto.pieces
            scores = {piece.piece: piece.score for piece in pieces if piece.type == Piece.NORMAL}
        self._old_scores = {token: scores[token] for token in scores.keys() - _special(spec)}
        self._lowest = min(self._old_scores.values(), default=0.0)
        super().__init__(spec, self._old_scores)

    def add_whole(self, form: Form) -> None:
        self._add(form.spelling)
        self._whole.add(form.spelling)

    def _set_score(self, spelling: str, score: float) -> None:
        self._add(spelling)
        self._scores[spelling] = score

    def build(self) -> Spec:
        if isinstance(self.spec.model, Unigram):
            whole = dict.fromkeys(self._whole, USER_DEFINED_SCORE)
            return self._with_model(scores={**self.spec.model.scores, **self._scores, **whole})
        proto = ModelProto()
        proto.CopyFrom(model_of(self.spec).proto)
        for spelling in self.new_ids:
            kind = Piece.USER_DEFINED if spelling in self._whole else Piece.NORMAL
            proto.pieces.add(piece=spelling, score=0.0, type=kind)
        for spelling, score in self._scores.items():
            proto.pieces[self._add(spelling)].score = score
        proto.trainer_spec.vocab_size = len(proto.pieces)
        return self._with_model(proto=proto)


class _Unigram(_Scoring):
    def add_joined(self, form: Form) -> None:
        parts = [self._old_scores.get(str(self.spec.tokens[id]), self._lowest) for id in form.old_ids]
        score = sum(parts) + _UNIGRAM_MARGIN * (len(form.spelling) - 1)
        # An unknown character's score follows the lowest piece's, so a lower one would change other texts.
        self._set_score(form.spelling, float(np.float32(np.clip(score, self._lowest, USER_DEFINED_SCORE))))


class _SentencePieceBPE(_Scoring, _Merging):
    """It joins any two neighbours that spell a piece, the best score first."""

    def _rank(self, left: str, right: str) -> float | None:
        score = self._scores.get(left + right, self._old_scores.get(left + right))
        return None if score is None else -score

    def _add_character(self, character: str) -> None:
        if character not in self.spec.ids and character not in self.new_ids:
            self._add_merge(character, "")

    def _add_merge(self, left: str, right: str) -> None:
        # Scores are float32, and Llama's lowest is -1e9, from which taking 1 does nothing.
        below = np.nextafter(np.float32(self._lowest), np.float32(-np.inf))
        self._lowest = float(min(below, np.float32(self._lowest - 1)))
        self._set_score(left + right, self._lowest)


def _special(spec: Spec) -> set[str | None]:
    ids = [token.id for token in spec.added if not token.ordinary] + [spec.roles.unk]
    return {spec.tokens[id] for id in ids if id is not None}


def grower_for(spec: Spec) -> Grower:
    model = spec.model
    if isinstance(model, Unigram):
        return _Unigram(spec)
    if isinstance(model, BPE) and not (model.continuing_subword_prefix or model.end_of_word_suffix):
        return _JsonBPE(spec, model)
    kind = {"BPE": "BPE with a prefix or a suffix that marks the parts of a word", "Foreign": "a Python object"}.get(
        type(model).__name__, type(model).__name__
    )
    if isinstance(model, SentencePiece):
        trainer = model.proto.trainer_spec
        growers = {TrainerSpec.UNIGRAM: _Unigram, TrainerSpec.BPE: _SentencePieceBPE}
        if trainer.model_type in growers and not trainer.treat_whitespace_as_suffix:
            return growers[trainer.model_type](spec)
        kind = "a SentencePiece model of words or characters, or with spaces at its pieces' ends"
    raise UnsupportedError(
        f"extend takes BPE and Unigram, and this is {kind}.", "To add tokens to it, use extra_tokens."
    )
