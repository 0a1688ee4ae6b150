"""Cuts texts at their added tokens, and puts the tokens back between what the later stages make of the rest."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import tensorflow as tf

from seqio_vocabs.core.spec import AddedToken
from seqio_vocabs.graph.normalizers import LEADING_SPACE, TRAILING_SPACE
from seqio_vocabs.graph.resources import constant, sentencepiece_kernel, table
from seqio_vocabs.graph.rows import Rows, following, positions, previous, take
from seqio_vocabs.graph.strings import MARK, escape, join_rows
from seqio_vocabs.graph.token_scanner import TokenScanner, needs_scanner
from seqio_vocabs.tokenizer import reference
from seqio_vocabs.tokenizer.engines import library
from seqio_vocabs.tokenizer.formats.sentencepiece import ModelProto, Piece, TrainerSpec

# With more different beginnings of tokens, RE2 has no memory for its DFA, and is up to a hundred times slower.
_MAX_BEGINNINGS = 800

# Takes texts, and for each whether it begins its document.
MatchingPass = Callable[[tf.Tensor, tf.Tensor], Rows]


def any_of(texts: Mapping[str, object] | list[str]) -> str:
    """An RE2 pattern that prefers the longest. This order also lets RE2 share the texts' beginnings."""
    return "|".join(map(escape, sorted(texts, reverse=True)))


def is_too_many(texts: Iterable[str]) -> bool:
    """Whether `any_of(texts)` would be slow."""
    return len({text[:4] for text in texts}) > _MAX_BEGINNINGS


def _trie_of(texts: Iterable[str]) -> Any:
    """A kernel that cuts a text into `texts`, leftmost and longest, and the runs between them."""
    proto = ModelProto(trainer_spec={"model_type": TrainerSpec.CHAR})
    proto.normalizer_spec.add_dummy_prefix = proto.normalizer_spec.remove_extra_whitespaces = False
    proto.normalizer_spec.escape_whitespaces = False
    proto.pieces.add(piece="?" * (max(map(len, texts)) + 1), type=Piece.UNKNOWN)
    proto.pieces.extend(Piece(piece=text, type=Piece.USER_DEFINED) for text in texts)
    return sentencepiece_kernel(proto, tf.string)


class AddedTokens:
    def __init__(self, tokens: Mapping[str, AddedToken], parse_special_tokens: bool) -> None:
        """`tokens` goes by the text to look for."""
        self._tokens = list(tokens.values())
        self._skips_special = not parse_special_tokens and any(token.special for token in self._tokens)
        self._idle = all(token.special and not parse_special_tokens for token in self._tokens)
        if not self._idle:
            self._pattern = any_of(tokens)
            self._trie = _trie_of(tokens) if is_too_many(tokens) else None
            scans = library.COMPILES and needs_scanner(tokens)
            self._scanner = TokenScanner(tokens, parse_special_tokens) if scans else None
            # Index 0 stands for the end of a text.
            self._index = table({text: index for index, text in enumerate(tokens, 1)}, default=0)
            self._ids = constant([-1, *(token.id for token in self._tokens)])

    def around(self, inner: MatchingPass, spellings: tf.Tensor | None = None) -> MatchingPass:
        """The stage that gives each token's id or, with `spellings`, its text."""
        if self._idle:
            return inner

        def stage(strings: tf.Tensor, begins: tf.Tensor) -> Rows:
            marked = self._mark(strings)
            found = tf.reduce_any(tf.strings.length(marked) > tf.strings.length(strings))
            # Each gap is followed by a token or by the end of its text.
            gaps, index = tf.cond(
                found,
                lambda: self._strip(*(self._scanner.cut(strings) if self._scanner else self._cut(marked))),
                lambda: (strings, tf.zeros_like(begins, tf.int32)),
            )
            splits = tf.concat([[0], positions(tf.equal(index, 0)) + 1], 0)
            by_text = Rows(gaps, splits)
            between = inner(gaps, by_text.is_start() & take(begins, by_text.row_ids))

            def with_tokens() -> Rows:
                tokens = Rows.one_each(take(self._ids, index)).keep(index > 0)
                if spellings is not None:
                    tokens = Rows(take(spellings, tokens.values), tokens.splits)
                return between.concat_columns(tokens).grouped(splits)

            return tf.cond(found, with_tokens, lambda: between)

        return stage

    def _mark(self, strings: tf.Tensor) -> tf.Tensor:
        if self._trie is None:
            return tf.strings.regex_replace(strings, self._pattern, MARK + rb"\0" + MARK)
        parts = Rows.of(self._trie.tokenize(strings))
        marked = tf.where(self._index.lookup(parts.values) > 0, MARK + parts.values + MARK, parts.values)
        return join_rows(Rows(marked, parts.splits))

    def _has(self, flag: str) -> bool:
        return any(getattr(token, flag) for token in self._tokens)

    def _flag(self, flag: str, index: tf.Tensor) -> tf.Tensor:
        return take(tf.constant([False, *(getattr(token, flag) for token in self._tokens)]), index)

    def _cut(self, marked: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        parts = tf.raw_ops.StringSplitV2(input=marked + MARK, sep=MARK).values
        gaps, texts = parts[::2], parts[1::2]
        index = self._index.lookup(texts)
        if self._skips_special or self._has("single_word"):
            is_text = self._flag("special", index) & self._skips_special
            if self._has("single_word"):
                word = reference.matching("tokenizers", reference.WORD_CHARACTER).re2()
                touches_word = tf.strings.regex_full_match(previous(texts, "") + gaps, f"(?s).*{word}")
                touches_word |= following(tf.strings.regex_full_match(gaps + texts, f"(?s){word}.*"), False)
                is_text |= self._flag("single_word", index) & touches_word
            kept = positions(~is_text)
            gaps = join_rows(Rows(gaps + tf.where(is_text, texts, ""), tf.concat([[0], kept + 1], 0)))
            index = take(index, kept)
        return gaps, index

    def _strip(self, gaps: tf.Tensor, index: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        for flag, space, owner in ("lstrip", TRAILING_SPACE, index), ("rstrip", LEADING_SPACE, previous(index, 0)):
            if self._has(flag):
                gaps = tf.where(self._flag(flag, owner), tf.strings.regex_replace(gaps, space, ""), gaps)
        return gaps, index
