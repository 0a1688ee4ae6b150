"""Encodes one short text in few ops, for a Task that tokenizes example by example.

There each op costs about as much as encoding a word, and the general graph runs hundreds. So a text that needs neither
the normalizers nor the added tokens takes a short cut, on which only its rarer words reach the model.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from seqio_vocabs.core.spec import BPE, Spec, Step, Unigram
from seqio_vocabs.core.text import SPACE_MARK
from seqio_vocabs.graph.added_tokens import any_of, is_too_many
from seqio_vocabs.graph.bpe import BPEGraph
from seqio_vocabs.graph.matcher import split_covered
from seqio_vocabs.graph.plan.splits import plan_split
from seqio_vocabs.graph.resources import constant, sentencepiece_kernel, table
from seqio_vocabs.graph.rows import Rows, previous
from seqio_vocabs.graph.strings import CHARACTER
from seqio_vocabs.graph.unigram import UNKNOWN_PENALTY
from seqio_vocabs.tokenizer import reference
from seqio_vocabs.tokenizer.charsets import CharSet, characters
from seqio_vocabs.tokenizer.formats.huggingface import metaspace, split_before
from seqio_vocabs.tokenizer.formats.sentencepiece import ModelProto, Piece

# The letters of the commonest scripts, and punctuation, without marks. No two of these combine, or share a grapheme.
_ALPHABETS = np.r_[0x20:0x7F, 0xA0:0x300, 0x370:0x483, 0x5D0:0x5EB, 0x621:0x64B, 0x1E00:0x1F00, 0x2010:0x2028]
_EAST_ASIAN = np.r_[0x3001:0x302A, 0x3041:0x3097, 0x30A1:0x30FD, 0x4E00:0x9FA6, 0xAC00:0xD7A4]
_LONE = "\t\n" + characters(_ALPHABETS) + characters(_EAST_ASIAN)
_LONE_SET = frozenset(_LONE)
# Of such characters, these normalizers change each by itself.
_BY_CHARACTER = ("NFC", "NFKC", "Precompiled")
_BY_WHITESPACE = Step("WhitespaceSplit"), metaspace(SPACE_MARK, "always"), split_before(SPACE_MARK)
_LONGEST_WORD = 32
# Two characters that no word here holds.
_PROBE = "\U0010fffc\U0010fffd"


class ShortCut(NamedTuple):
    """Both functions take one text, as a vector."""

    max_bytes: int
    applies: Callable[[tf.Tensor], tf.Tensor]
    # The ids, and whether they are certain.
    encode: Callable[[tf.Tensor], tuple[tf.Tensor, Any]]
    is_always_certain: bool = True


def matches(text: tf.Tensor, pattern: str) -> tf.Tensor:
    return tf.reshape(tf.strings.regex_full_match(text, pattern), [])


def short_cut(spec: Spec, build_model: Callable[[], Any], hidden: frozenset[str]) -> ShortCut | None:
    """For byte-level BPE with one pattern, and for Unigram on whitespace. It gives the ids of the tokenizer's file."""
    if any(step.kind not in _BY_CHARACTER for step in spec.normalizers):
        return None
    lone = list(_LONE) if spec.normalizers else []
    normalize = reference.normalizer(spec.library, spec.normalizers)
    changed = dict(zip(lone, reference.normalize_each(normalize, lone), strict=False))
    if isinstance(spec.model, BPE) and spec.model.byte_level:
        kept = "".join(old for old, new in changed.items() if old == new)
        return _for_bpe(spec.splitters, spec.library, build_model(), CharSet.of(kept).re2() if kept else CHARACTER)
    if isinstance(spec.model, Unigram) and tuple(spec.splitters) == _BY_WHITESPACE:
        return _for_unigram(spec.model, hidden, changed or dict(zip(_LONE, _LONE, strict=True)))
    return None


def without_tokens(cut: ShortCut, tokens: Sequence[str]) -> ShortCut | None:
    """Leaves out the texts that hold one of these added tokens."""
    if is_too_many(tokens):
        return None
    pattern = f"(?s).*(?:{any_of(list(tokens))}).*"
    return cut._replace(applies=lambda text: cut.applies(text) & ~matches(text, pattern)) if tokens else cut


def _for_bpe(splitters: Sequence[Step], library: str, model: BPEGraph, character: str) -> ShortCut | None:
    if [step.kind for step in splitters] != ["Split"]:
        return None
    rule = plan_split(splitters[0], library)
    keeps_matches = rule.behavior == "Isolated" or (rule.behavior == "Removed" and rule.invert)
    if not (keeps_matches and rule.automaton.leaves_no_gaps):
        return None

    def encode(text: tf.Tensor) -> tuple[tf.Tensor, bool]:
        words = split_covered(text, rule.automaton)
        return _look_up(model.whole_word_ids, words, model.by_kernel), True

    return ShortCut(2500, lambda text: matches(text, f"{character}+"), encode)


def _look_up(known: Any, words: tf.Tensor, encode: Callable[[tf.Tensor], Rows], rows_each: int = 1) -> tf.Tensor:
    """The ids of all the words. `encode` gets those that aren't one token, and each one's first row counts."""
    ids = known.lookup(words)
    is_missing = ids < 0
    rows = encode(tf.raw_ops.GatherNd(params=words, indices=tf.where(is_missing)))
    # Its rows are put after a row for each word.
    count = tf.size(ids)
    numbers = tf.range(count)
    both = Rows(tf.concat([ids, rows.values], 0), tf.concat([numbers, rows.splits + count], 0))
    later = tf.cumsum(tf.where(is_missing, rows_each, 0), exclusive=True) + count
    return both.pick(tf.where(is_missing, later, numbers)).values


def _for_unigram(model: Unigram, hidden: frozenset[str], changed: dict[str, str]) -> ShortCut | None:
    """SentencePiece's kernel rounds otherwise than tokenizers does, which matters only where two paths nearly tie.

    So each word gets the probe at its end, whose second best spelling is worse by more than any rounding. If the word's
    second best path differs from its best only there, no real path comes near.
    """
    scores = {piece: score for piece, score in model.scores.items() if piece not in hidden and _is_lone(piece)}
    spaces = "".join(old for old, new in changed.items() if new in (" ", "\t", "\n"))
    letters = "".join(old for old, new in changed.items() if old == new and not old.isspace())
    if SPACE_MARK not in scores or model.byte_fallback or not letters:
        return None
    unk_id, ids = model.vocab[str(model.unk_token)], [model.vocab[piece] for piece in scores]
    unknown = [letter for letter in letters if letter not in scores]
    scores |= dict.fromkeys(unknown, min(model.scores.values()) - UNKNOWN_PENALTY)
    steps = _LONGEST_WORD + 3
    margin = 4 * steps * steps * max(map(abs, scores.values())) * 2**-24 + 1e-4
    probes = {_PROBE: 0.0, _PROBE[0]: -margin / 2, _PROBE[1]: -margin / 2}
    proto = ModelProto(normalizer_spec={"add_dummy_prefix": False, "remove_extra_whitespaces": False})
    proto.pieces.extend(Piece(piece=piece, score=score) for piece, score in (probes | scores).items())
    proto.pieces.add(piece="\U0010fffb", type=Piece.UNKNOWN)
    kernel = sentencepiece_kernel(proto, nbest_size=2, return_nbest=True)
    piece_ids = constant([-1] * len(probes) + ids + [unk_id] * (len(unknown) + 1))

    def two_best(words: tf.Tensor) -> tuple[Rows, tf.Tensor]:
        """Two rows of ids for each word, with -1 for the probe, and whether the first is certain."""
        pieces = Rows.of(kernel.tokenize(tf.strings.join([SPACE_MARK, words, _PROBE])))
        is_certain = tf.gather(pieces.values, pieces.splits[2::2] - 1) == list(probes).index(_PROBE[1])
        return Rows(tf.gather(piece_ids, pieces.values), pieces.splits), is_certain

    candidates = [piece[1:] for piece in scores if piece[0] == SPACE_MARK and 0 < len(piece) - 1 <= _LONGEST_WORD]
    with tf.init_scope():
        rows, is_certain = two_best(tf.constant(candidates, tf.string))
        is_whole = (is_certain & (rows.lengths[::2] == 2)).numpy()
    known = table({word: model.vocab[SPACE_MARK + word] for word in itertools.compress(candidates, is_whole)})
    space, letter = CharSet.of(spaces + " ").re2(), CharSet.of(letters).re2()

    def encode(text: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        spaced = tf.strings.regex_replace(text, CharSet.of(spaces.replace(" ", "") + "\t").re2(), " ")
        words, certain = tf.raw_ops.StringSplitV2(input=spaced, sep="").values, []

        def search(missing: tf.Tensor) -> Rows:
            rows, is_certain = two_best(missing)
            certain.append(is_certain & (tf.strings.length(missing, unit="UTF8_CHAR") <= _LONGEST_WORD))
            return rows

        ids = _look_up(known, words, search, rows_each=2)
        # The probes go, and unknown neighbours fuse.
        is_kept = (ids >= 0) & ((ids != unk_id) | (ids != previous(ids, -1)))
        return tf.raw_ops.GatherNd(params=ids, indices=tf.where(is_kept)), tf.reduce_all(certain[0])

    return ShortCut(2500, lambda text: matches(text, f"(?:{space}|{letter})+"), encode, is_always_certain=False)


def _is_lone(piece: str) -> bool:
    """Whether a word on the short cut could hold this piece."""
    return bool(piece) and _LONE_SET.issuperset(piece.removeprefix(SPACE_MARK)) and " " not in piece
