"""A SentencePiece model in the graph: TensorFlow Text's kernel, or our faster BPE where that gives the same ids."""

from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf
import tensorflow_text as tf_text

from seqio_vocabs.core.once import lazy, once, once_per_owner
from seqio_vocabs.core.spec import BPE, Spec, all_merges
from seqio_vocabs.core.text import SPACE_MARK
from seqio_vocabs.graph.added_tokens import any_of, is_too_many
from seqio_vocabs.graph.bpe import BPEGraph
from seqio_vocabs.graph.decoder import Decoder
from seqio_vocabs.graph.memo import GraphMemo
from seqio_vocabs.graph.renumbering import Renumbering
from seqio_vocabs.graph.resources import constant, sentencepiece_kernel
from seqio_vocabs.graph.rows import Rows, either, following, positions, take
from seqio_vocabs.graph.short_texts import ShortCut, matches
from seqio_vocabs.graph.strings import CHARACTER, join_rows, prepend, replace
from seqio_vocabs.tokenizer.formats.sentencepiece import (
    EMPTY_CHARSMAP,
    Cuts,
    Piece,
    TrainerSpec,
    cuts_of,
    for_decoding,
    for_encoding,
    model_of,
    serialize_quietly,
)
from seqio_vocabs.tokenizer.token_bytes import token_bytes_of


class SentencePieceGraph:
    def __init__(self, spec: Spec, renumber: Renumbering) -> None:
        self._spec, self._renumber = spec, renumber
        self._model = model_of(spec)
        self._kernel = once(self._build_kernel)

    def encode(self, strings: tf.Tensor, parse_special_tokens: bool, remember: bool = True) -> Rows:
        whole_pieces = self._kernel(parse_special_tokens)[2]
        if self._bpe is None or is_too_many(whole_pieces):
            return self.encode_plainly(strings, parse_special_tokens)
        bpe, memo = self._bpe

        def merge(texts: tf.Tensor) -> Rows:
            return self._renumber(bpe.merge(texts, memo if remember else None))

        spaced = replace(strings, SPACE_MARK, " ")
        if self._model.proto.normalizer_spec.add_dummy_prefix:
            spaced = prepend(" ", spaced)
        if not whole_pieces:
            return merge(spaced)
        return either(
            tf.strings.regex_full_match(spaced, f"(?s).*(?:{any_of(whole_pieces)}).*"),
            lambda rows: self.encode_plainly(take(strings, rows), parse_special_tokens),
            lambda rows: merge(take(spaced, rows)),
        )

    def short_cut(self, parse_special_tokens: bool) -> ShortCut:
        """The kernel is one op, and our own BPE only gains on it in a longer text."""

        def encode(text: tf.Tensor) -> tuple[tf.Tensor, bool]:
            return self.encode_plainly(text, parse_special_tokens).values, True

        return ShortCut(1000 if self._bpe else 1 << 20, lambda text: matches(text, f"{CHARACTER}*"), encode)

    def encode_plainly(self, strings: tf.Tensor, parse_special_tokens: bool = True) -> Rows:
        kernel, ids, _ = self._kernel(parse_special_tokens)
        cuts = cuts_of(self._spec, parse_special_tokens)
        pieces = Rows.of(kernel.tokenize(_with_spaces(strings, cuts) if cuts and cuts.spaced else strings))
        rows = pieces if ids is None else Rows(take(ids, pieces.values), pieces.splits)
        return _without_marks(rows, cuts, len(self._spec.tokens)) if cuts else rows

    def words(self, strings: tf.Tensor, spellings: tf.Tensor) -> Rows:
        """SentencePiece has no pre-tokenizer, so a word is the pieces from one space mark to the next."""
        ids = self.encode(strings, parse_special_tokens=True, remember=False)
        pieces = take(spellings, ids.values)
        is_added = take(self._is_added, ids.values)
        begins_word = tf.strings.regex_full_match(pieces, f"(?s){SPACE_MARK}.*") | ids.is_start()
        starts = positions(begins_word | is_added | tf.roll(is_added, 1, 0))
        words = join_rows(Rows(pieces, tf.concat([starts, [tf.size(pieces)]], 0)))
        return Rows(words, tf.searchsorted(starts, ids.splits))

    def decode(self, ids: Rows) -> tf.Tensor:
        return self._decoder(ids)

    @lazy
    def _is_added(self) -> tf.Tensor:
        added = {token.id for token in self._spec.added}
        return constant([id in added for id in range(len(self._spec.tokens))], tf.bool)

    @lazy
    def _decoder(self) -> Callable[[Rows], tf.Tensor]:
        # The kernel drops a leading space that the library keeps, so it only serves where no table can.
        if not self._model.proto.denormalizer_spec.precompiled_charsmap:
            return Decoder(token_bytes_of(self._spec))
        kernel = sentencepiece_kernel(for_decoding(self._spec))
        return lambda ids: kernel.detokenize(ids.ragged())

    def _build_kernel(self, parse_special_tokens: bool) -> tuple[Any, tf.Tensor | None, list[str]]:
        """The kernel, the id of each of its pieces, and the pieces that it matches whole."""
        proto, ids = for_encoding(self._spec, parse_special_tokens)
        if self._model.fast_kernel:
            with tf.init_scope():
                kernel = tf_text.FastSentencepieceTokenizer(serialize_quietly(proto))
        else:
            kernel = sentencepiece_kernel(proto)
        whole_pieces = [p.piece.replace(SPACE_MARK, " ") for p in proto.pieces if p.type == Piece.USER_DEFINED]
        return kernel, constant(ids) if len(ids) > len(self._spec.tokens) else None, whole_pieces

    @lazy
    def _bpe(self) -> tuple[BPEGraph, GraphMemo] | None:
        """The model as plain BPE on text with spaces, if that is all it is, as with Llama and Mistral."""
        proto = for_encoding(self._spec, parse_special_tokens=False)[0]
        trainer, normalizer = proto.trainer_spec, proto.normalizer_spec
        scores = {piece.piece: piece.score for piece in proto.pieces if piece.type == Piece.NORMAL}
        others = [piece for piece in proto.pieces if piece.type not in (Piece.NORMAL, Piece.USER_DEFINED)]
        if (
            trainer.model_type != TrainerSpec.BPE
            or trainer.treat_whitespace_as_suffix
            or normalizer.precompiled_charsmap not in (b"", EMPTY_CHARSMAP)
            or normalizer.remove_extra_whitespaces
            or not normalizer.escape_whitespaces
            or any(piece.type == Piece.UNUSED or len(piece.piece) == 1 for piece in others)
            or any(" " in piece.piece for piece in proto.pieces)
            # The kernel also merges characters that aren't pieces, and writes the unknown space mark in bytes.
            or not scores.keys() >= {SPACE_MARK, *"".join(scores)}
        ):
            return None
        source = self._renumber.source
        normal = (piece.piece for piece in model_of(source).proto.pieces if piece.type == Piece.NORMAL)
        return _shared_bpe(source, frozenset(normal).difference(scores))


def _with_spaces(strings: tf.Tensor, cuts: Cuts) -> tf.Tensor:
    tokens = any_of(cuts.spaced)
    # RE2 can't look ahead for the text's end, so a space that goes there is taken away again.
    spaced = tf.strings.regex_replace(strings, f"((?:{tokens})+)[ {SPACE_MARK}]?", r"\1 ")
    ends_in_token = tf.strings.regex_full_match(strings, f"(?s).*(?:{tokens})")
    return tf.where(ends_in_token, tf.strings.regex_replace(spaced, r" \z", ""), spaced)


def _without_marks(rows: Rows, cuts: Cuts, size: int) -> Rows:
    is_start = rows.is_start()
    is_token = take(constant(np.isin(np.arange(size), cuts.ids), tf.bool), rows.values)
    is_prefix = tf.equal(rows.values, cuts.mark) & following(is_token & ~is_start, False)
    return rows.keep(~(is_prefix & (is_start | cuts.strips)))


@once_per_owner
def _shared_bpe(source: Spec, hidden: frozenset[str]) -> tuple[BPEGraph, GraphMemo]:
    """With the ids of the model's file, and without the pieces that a layout has made special."""
    proto = model_of(source).proto
    scores = {p.piece: p.score for p in proto.pieces if p.type == Piece.NORMAL and p.piece not in hidden}
    ranks = {score: rank for rank, score in enumerate(sorted(set(scores.values()), reverse=True))}
    tokens = {piece.replace(SPACE_MARK, " "): ranks[score] for piece, score in scores.items()}
    vocab = {piece.piece.replace(SPACE_MARK, " "): id for id, piece in enumerate(proto.pieces)}
    unk_token = next(piece.piece for piece in proto.pieces if piece.type == Piece.UNKNOWN)
    byte_fallback = proto.trainer_spec.byte_fallback
    model = BPE(vocab, all_merges(list(tokens)), byte_fallback=byte_fallback, fuse_unk=True, unk_token=unk_token)
    return BPEGraph(model, ranks=tokens), GraphMemo(len(proto.pieces))
