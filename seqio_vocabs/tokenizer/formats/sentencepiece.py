"""Reads SentencePiece models, and writes them anew to show a layout or to match special tokens."""

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple

import sentencepiece
from google.protobuf.message import DecodeError
from sentencepiece import sentencepiece_model_pb2

from seqio_vocabs.core.errors import VocabularyError
from seqio_vocabs.core.layout import IdMap
from seqio_vocabs.core.spec import Roles, SentencePiece, Spec
from seqio_vocabs.core.text import SPACE_MARK
from seqio_vocabs.tokenizer.formats import charsmap
from seqio_vocabs.tokenizer.formats.files import TokenizerFiles

# protobuf makes these classes when the module is imported, so a type checker can't see them.
_messages: Any = sentencepiece_model_pb2
ModelProto: Any = _messages.ModelProto
NormalizerSpec: Any = _messages.NormalizerSpec
TrainerSpec: Any = _messages.TrainerSpec
Piece = ModelProto.SentencePiece

# A trie that matches nothing. It acts like no map at all, for which the library logs a line at every load.
EMPTY_CHARSMAP = (1024).to_bytes(4, "little") + bytes(1025)
# The same for the sentencepiece library, which from 0.2.2 refuses a trie whose root has the offset 0.
_EMPTY_FOR_LIBRARY = EMPTY_CHARSMAP[:4] + (1 << 10).to_bytes(4, "little") + EMPTY_CHARSMAP[8:]


def has_specs_first(data: bytes) -> bool:
    """Protobuf's fields may come in any order, and Gemma 4's file begins with its specs and not with its pieces."""
    # The tags of the two specs that every model has. Those of the rarer fields could also begin a text file.
    if data[:1] in (b"\x12", b"\x1a"):
        return True
    try:
        return data[:1] in (b'"', b"*") and bool(ModelProto.FromString(data).pieces)
    except DecodeError:
        return False


def read(files: TokenizerFiles) -> Spec:
    try:
        proto = ModelProto.FromString(files.main)
    except DecodeError:
        proto = ModelProto()
    # The specs come last in the file, and a trained model has both.
    if not proto.HasField("trainer_spec") or (
        proto.trainer_spec.model_prefix and not proto.HasField("normalizer_spec")
    ):
        raise VocabularyError(
            f"{files.path} is a SentencePiece model that is cut off or damaged.", "Download it again."
        )
    try:
        _check_tries(proto)
        # With its specs first, a file that is cut off between two pieces is still well-formed.
        if has_specs_first(files.main) and len(proto.pieces) < _promised_pieces(proto.trainer_spec):
            raise ValueError(f"it is cut off after {len(proto.pieces):,} of {proto.trainer_spec.vocab_size:,} pieces")
        load_processor(proto)
    except (RuntimeError, ValueError) as error:
        raise VocabularyError(
            f"{files.path} is a damaged SentencePiece model ({error}).", "Download it again."
        ) from None
    return from_proto(proto)


def _promised_pieces(trainer: Any) -> int:
    return trainer.vocab_size if trainer.HasField("vocab_size") and trainer.hard_vocab_limit else 0


def _check_tries(proto: Any) -> None:
    """Finds the damage on which the library would end the process instead of raising an error."""
    for piece in proto.pieces:
        if not isinstance(piece.piece, str):
            raise ValueError("a piece isn't UTF-8")
        in_trie = piece.type == Piece.USER_DEFINED or proto.trainer_spec.model_type == TrainerSpec.UNIGRAM
        if in_trie and "\0" in piece.piece:
            raise ValueError("a piece holds NUL")
    for spec in proto.normalizer_spec, proto.denormalizer_spec:
        if spec.precompiled_charsmap:
            charsmap.unpack(spec.precompiled_charsmap)


def load_processor(proto: Any) -> sentencepiece.SentencePieceProcessor:
    return sentencepiece.SentencePieceProcessor(model_proto=serialize_quietly(proto, _EMPTY_FOR_LIBRARY))


def serialize_quietly(proto: Any, empty: bytes = EMPTY_CHARSMAP) -> bytes:
    # Serialized messages that follow each other are merged.
    filling = ModelProto(normalizer_spec={"precompiled_charsmap": empty}).SerializeToString()
    return proto.SerializeToString() + (b"" if proto.normalizer_spec.precompiled_charsmap else filling)


def from_proto(proto: Any) -> Spec:
    tokens = [piece.piece for piece in proto.pieces]
    vocab = {token: id for id, token in enumerate(tokens)}
    control = {piece.piece: id for id, piece in enumerate(proto.pieces) if piece.type == Piece.CONTROL}
    trainer = proto.trainer_spec
    unk = next(id for id, piece in enumerate(proto.pieces) if piece.type == Piece.UNKNOWN)
    roles = Roles(control.get(trainer.pad_piece), control.get(trainer.bos_piece), control.get(trainer.eos_piece), unk)
    return Spec("sentencepiece", tokens, SentencePiece(vocab, proto), roles=roles)


def with_settings(spec: Spec, normalizer_overrides: bytes | None, use_fast_tokenizer: bool) -> Spec:
    model = model_of(spec)
    proto = _copy(model.proto)
    if normalizer_overrides is not None:
        proto.normalizer_spec.MergeFromString(normalizer_overrides)
        proto.denormalizer_spec.MergeFromString(normalizer_overrides)
    # The fast kernel runs any model without complaint, but it only knows Unigram without byte fallback.
    can_be_fast = proto.trainer_spec.model_type == TrainerSpec.UNIGRAM and not proto.trainer_spec.byte_fallback
    fast_kernel = model.fast_kernel or (use_fast_tokenizer and can_be_fast)
    return dataclasses.replace(spec, model=SentencePiece(model.vocab, proto, fast_kernel))


def model_of(spec: Spec) -> SentencePiece:
    assert isinstance(spec.model, SentencePiece)
    return spec.model


def _copy(proto: Any) -> Any:
    copy = ModelProto()
    copy.CopyFrom(proto)
    return copy


def escape(text: str) -> str:
    return text.replace(" ", SPACE_MARK)


def with_pieces(spec: Spec, pieces: Mapping[int, str]) -> Spec:
    """With a user-defined piece at each of these ids, which may lie past the model's last."""
    model, proto = model_of(spec), _copy(model_of(spec).proto)
    for id, piece in sorted(pieces.items()):
        while len(proto.pieces) <= id:
            proto.pieces.add(piece=f"<unused id {len(proto.pieces)}>", type=Piece.CONTROL)
        if proto.pieces[id].type not in (Piece.UNKNOWN, Piece.BYTE):
            proto.pieces[id].piece, proto.pieces[id].type = piece, Piece.USER_DEFINED
    tokens = [piece.piece for piece in proto.pieces]
    vocab = {token: id for id, token in enumerate(tokens)}
    return dataclasses.replace(spec, tokens=tokens, model=SentencePiece(vocab, proto, model.fast_kernel))


def laid_out(layout: IdMap) -> Spec:
    """The layout's Spec, with a proto whose pieces lie at the model's ids."""
    spec, source = layout.spec, model_of(layout.source).proto
    proto = _copy(source)
    del proto.pieces[:]
    for id, source_id in enumerate(layout.order.tolist()):
        token = str(spec.tokens[id])
        if source_id < len(source.pieces):
            proto.pieces.append(source.pieces[source_id])
        elif token in spec.extra_tokens or id in layout.sentinel_ids:
            proto.pieces.add(piece=escape(" " + token), score=0.0, type=Piece.USER_DEFINED)
        else:
            proto.pieces.add(piece=escape(token), score=0.0, type=Piece.CONTROL)
    # With sentinels alone the bytes stay those of SeqIO's class, which leaves the trainer spec as it is.
    if spec.roles != layout.source.roles or spec.extra_tokens != layout.source.extra_tokens:
        proto.trainer_spec.vocab_size = len(proto.pieces)
        for role, role_id in spec.roles._asdict().items():
            setattr(proto.trainer_spec, f"{role}_id", -1 if role_id is None else role_id)
            if role_id is not None:
                setattr(proto.trainer_spec, f"{role}_piece", proto.pieces[role_id].piece)
    vocab = {piece.piece: id for id, piece in enumerate(proto.pieces)}
    return dataclasses.replace(spec, model=SentencePiece(vocab, proto, model_of(spec).fast_kernel))


def for_encoding(spec: Spec, parse_special_tokens: bool) -> tuple[Any, list[int]]:
    """The proto to encode with, and the id that each of its pieces stands for.

    SentencePiece finds `▁token` only after a space, so `token` becomes a second piece for the same id. The text is
    never cut at special tokens, because Unigram breaks ties by scores summed from the start of the text.
    """
    model = model_of(spec)
    proto = _copy(model.proto)
    ids = list(range(len(proto.pieces)))
    for token in spec.added:
        piece = proto.pieces[token.id]
        forms = [escape(token.content), escape(" " + token.content)]
        is_text = piece.type in (Piece.NORMAL, Piece.USER_DEFINED)
        if (piece.type in (Piece.UNKNOWN, Piece.BYTE) and piece.piece in forms) or not token.special:
            continue
        if not parse_special_tokens or piece.piece not in forms:
            if is_text and not (token.ordinary and piece.type == Piece.NORMAL):
                piece.type = Piece.CONTROL
            if not parse_special_tokens:
                continue
        else:
            # A Unigram piece that scores 0, like the sentinels in T5's own files, wins as it is.
            if piece.type != Piece.NORMAL or piece.score < 0 or proto.trainer_spec.model_type != TrainerSpec.UNIGRAM:
                piece.type = Piece.USER_DEFINED
            if is_text and piece.piece == forms[0]:
                continue
        for form in forms:
            if form not in model.vocab:
                proto.pieces.add(piece=form, type=Piece.USER_DEFINED)
                ids.append(token.id)
    return proto, ids


class Cuts(NamedTuple):
    """How to get from SentencePiece the ids of a text that is cut at the tokens with a `prepend_scheme`.

    SentencePiece puts its dummy prefix before the whole text. So a space goes into the text after each token that is
    `spaced`, and a lone `mark` goes out of the ids where a token of `ids` follows it at the start of the text.
    """

    ids: list[int]
    spaced: list[str]
    mark: int
    # A model that strips each text of its spaces has no lone mark before such a token anywhere.
    strips: bool


def cuts_of(spec: Spec, parse_special_tokens: bool) -> Cuts | None:
    tokens = [token for token in spec.added if token.prepend_scheme and (parse_special_tokens or not token.special)]
    if not tokens:
        return None
    model, spaced = model_of(spec), [token.content for token in tokens if token.prepend_scheme == "always"]
    strips = model.proto.normalizer_spec.remove_extra_whitespaces
    return Cuts([token.id for token in tokens], spaced, model.vocab.get(SPACE_MARK, -1), strips)


def for_decoding(spec: Spec) -> Any:
    """The proto in which every special token that a text can spell also decodes to its name."""
    proto = _copy(model_of(spec).proto)
    for token in spec.added:
        if proto.pieces[token.id].type == Piece.CONTROL:
            proto.pieces[token.id].type = Piece.USER_DEFINED
    return proto
