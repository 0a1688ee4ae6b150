"""Chains the stages of a tokenizer: added tokens, normalizers, splitters, model."""

import itertools
from typing import Any

import tensorflow as tf

from seqio_vocabs.core.once import lazy, once, once_per_owner
from seqio_vocabs.core.spec import BPE, Spec, Unigram, WordLevel, WordPiece
from seqio_vocabs.core.text import BYTE_ALPHABET
from seqio_vocabs.graph.added_tokens import AddedTokens, MatchingPass
from seqio_vocabs.graph.bpe import BPEGraph
from seqio_vocabs.graph.decoder import Decoder
from seqio_vocabs.graph.memo import GraphEncoder, GraphMemo
from seqio_vocabs.graph.normalizers import Normalizer, build_normalizer
from seqio_vocabs.graph.plan.splits import REWRITERS, safe_cuts
from seqio_vocabs.graph.renumbering import Renumbering
from seqio_vocabs.graph.resources import constant, table
from seqio_vocabs.graph.rows import Rows, positions, take
from seqio_vocabs.graph.short_texts import ShortCut, short_cut, without_tokens
from seqio_vocabs.graph.splitters import rewrite, split_words
from seqio_vocabs.graph.strings import FlatStrings, cut_between, encode_distinct, from_code_points, is_utf8
from seqio_vocabs.graph.unigram import UnigramGraph
from seqio_vocabs.graph.wordpiece import WordLevelGraph, WordPieceGraph
from seqio_vocabs.tokenizer import reference
from seqio_vocabs.tokenizer.token_bytes import token_bytes_of


class StageGraph:
    """Each method takes a vector of valid UTF-8, or rows of ids that all have a token."""

    def __init__(self, spec: Spec, renumber: Renumbering) -> None:
        self._spec, self._renumber = spec, renumber
        self._shared = _shared_model(renumber.source)
        self._added_tokens = once(self._build_added_tokens)

    def encode(self, strings: tf.Tensor, parse_special_tokens: bool, remember: bool = True) -> Rows:
        hidden = frozenset() if parse_special_tokens else self._hidden
        encode = self._shared.text_encoder(hidden, remember)
        return self._run(strings, lambda texts: self._renumber(encode(texts)), parse_special_tokens)

    def short_cut(self, parse_special_tokens: bool) -> ShortCut | None:
        spec = self._spec
        normalize = reference.normalizer(spec.library, spec.normalizers)
        tokens = {text for token in spec.added for text in (token.content, normalize(token.content)) if text}
        cut = self._shared.short_cut(frozenset() if parse_special_tokens else self._hidden)
        # The short cut looks for the tokens before it turns any character into a space.
        has_spaces = any(token.normalized and " " in normalize(token.content) for token in spec.added)
        if cut is None or (has_spaces and isinstance(spec.model, Unigram)):
            return None

        def encode(text: tf.Tensor) -> tuple[tf.Tensor, Any]:
            ids, is_certain = cut.encode(text)
            return self._renumber(Rows.single(ids)).values, is_certain

        return without_tokens(cut._replace(encode=encode), sorted(tokens))

    def encode_plainly(self, strings: tf.Tensor) -> Rows:
        """The slow and obvious version of `encode`: every text is split whole, and every word goes to the model."""

        def encode_text(texts: tf.Tensor) -> Rows:
            words = self._shared.split(texts)
            return self._renumber(self._shared.model(frozenset())(words.values)).grouped(words.splits)

        return self._run(strings, encode_text, parse_special_tokens=True)

    def words(self, strings: tf.Tensor, spellings: tf.Tensor) -> Rows:
        def spelled_words(texts: tf.Tensor) -> Rows:
            words = self._shared.split(texts)
            if not (isinstance(self._spec.model, BPE) and self._spec.model.byte_level):
                return words
            flat = FlatStrings.of(words.values)
            letters = take(tf.constant(list(map(ord, BYTE_ALPHABET))), flat.bytes())
            return Rows(from_code_points(Rows(letters, flat.splits)), words.splits)

        return self._run(strings, spelled_words, True, spellings)

    def decode(self, ids: Rows) -> tf.Tensor:
        return self._decoder(ids)

    def _run(
        self, strings: tf.Tensor, last: GraphEncoder, parse_special_tokens: bool, spellings: tf.Tensor = None
    ) -> Rows:
        raw_tokens, normalized_tokens = self._added_tokens(parse_special_tokens)

        def between_tokens(texts: tf.Tensor, begins: tf.Tensor) -> Rows:
            for step in self._shared.rewriters:
                texts = rewrite(texts, step, begins)
            return last(texts)

        after_normalizing: MatchingPass = normalized_tokens.around(between_tokens, spellings)
        whole = raw_tokens.around(lambda texts, begins: after_normalizing(self._normalize(texts), begins), spellings)
        return whole(strings, tf.ones_like(strings, tf.bool))

    @lazy
    def _normalize(self) -> Normalizer:
        return build_normalizer(self._spec.normalizers, self._spec.library)

    @lazy
    def _decoder(self) -> Decoder:
        return Decoder(token_bytes_of(self._spec))

    @lazy
    def _hidden(self) -> frozenset[str]:
        """The special tokens that the model itself could give. Mostly none, and both ways of encoding share it."""
        model = self._spec.model
        hidden = frozenset(str(self._spec.tokens[id]) for id in self._spec.hidden_ids).intersection(model.vocab)
        if hidden and isinstance(model, BPE) and not model.ignore_merges:
            return hidden.intersection(map("".join, model.merges))
        return hidden

    def _build_added_tokens(self, parse_special_tokens: bool) -> tuple[AddedTokens, AddedTokens]:
        spec = self._spec
        raw = {token.content: token for token in spec.added if not token.normalized}
        normalize = reference.normalizer(spec.library, spec.normalizers) if len(raw) < len(spec.added) else str
        normalized = {text: token for token in spec.added if token.normalized and (text := normalize(token.content))}
        return AddedTokens(raw, parse_special_tokens), AddedTokens(normalized, parse_special_tokens)


class _SharedModel:
    """The stages from the splitters on, with the ids of the tokenizer's file. All its layouts share their tables."""

    def __init__(self, spec: Spec) -> None:
        self._spec = spec
        self.rewriters = list(itertools.takewhile(lambda step: step.kind in REWRITERS, spec.splitters))
        self._splitters = spec.splitters[len(self.rewriters) :]
        self.text_encoder = once(self._build_text_encoder)
        self.model = once(self._build_model)
        self._known = once(self._build_known)
        self.short_cut = once(lambda hidden: short_cut(spec, lambda: self.model(hidden), hidden))

    def split(self, texts: tf.Tensor) -> Rows:
        return split_words(texts, self._splitters, self._spec.library)

    def _build_model(self, hidden: frozenset[str]) -> GraphEncoder:
        graphs: dict[type, Any] = {
            BPE: BPEGraph,
            Unigram: UnigramGraph,
            WordPiece: WordPieceGraph,
            WordLevel: WordLevelGraph,
        }
        return graphs[type(self._spec.model)](self._spec.model, hidden)

    def _build_text_encoder(self, hidden: frozenset[str], remember: bool) -> GraphEncoder:
        """Regexes and models are slow. So texts are first cut, by a table of byte pairs, where a word surely ends.

        Most of the chunks are then one known token or were met before, and the slow stages see each other one once.
        """
        model, memo = self.model(hidden), GraphMemo(len(self._spec.tokens)) if remember else None
        remembered = memo.around if memo else lambda encode: encode
        pairs = safe_cuts(self._splitters, self._spec.library)
        cuts = constant(pairs.ravel(), tf.bool)
        known = self._known(model) if isinstance(model, BPEGraph) and pairs.any() else None

        def encode_chunks(chunks: tf.Tensor) -> Rows:
            words = self.split(chunks)
            if isinstance(model, BPEGraph):
                return model(words.values, memo).grouped(words.splits)
            return encode_distinct(words.values, model).grouped(words.splits)

        def encode_text(texts: tf.Tensor) -> Rows:
            chunks = cut_between(texts, cuts)
            return encode_distinct(chunks.values, remembered(encode_chunks), known).grouped(chunks.splits)

        return encode_text if pairs.any() else encode_chunks

    def _build_known(self, model: BPEGraph) -> Any:
        """A table of the tokens whose text, standing alone, the splitters leave as it is."""
        with tf.init_scope():
            texts = constant(list(model.whole_words), tf.string)
            texts = take(texts, positions(is_utf8(texts)))
            words = self.split(texts)
            single = positions(tf.equal(words.lengths, 1))
            texts, firsts = take(texts, single), take(words.values, take(words.splits, single))
            return table({text: model.whole_words[text] for text in texts[tf.equal(texts, firsts)].numpy()})


_shared_model = once_per_owner(_SharedModel)
