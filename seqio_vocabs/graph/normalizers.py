"""Normalizers: each is a function from a vector of strings to another."""

import functools
from collections.abc import Callable, Mapping, Sequence

import numpy as np
import tensorflow as tf

from seqio_vocabs.core.spec import Pattern, Step
from seqio_vocabs.graph.matcher import find_segments
from seqio_vocabs.graph.plan import charsmap
from seqio_vocabs.graph.plan.replacements import for_re2
from seqio_vocabs.graph.plan.splits import compile_pattern
from seqio_vocabs.graph.plan.support import CHARACTER_MAPS, UNICODE_FORMS
from seqio_vocabs.graph.resources import constant, table
from seqio_vocabs.graph.rows import Rows, following, positions, previous, put, take
from seqio_vocabs.graph.strings import Chars, FlatStrings, from_code_points, join_rows, prepend, replace
from seqio_vocabs.graph.unicode_forms import UnicodeForm
from seqio_vocabs.tokenizer import reference
from seqio_vocabs.tokenizer.charsets import CODE_POINTS

Normalizer = Callable[[tf.Tensor], tf.Tensor]

LEADING_SPACE = f"^{reference.WHITESPACE.re2()}+"
TRAILING_SPACE = f"{reference.WHITESPACE.re2()}+$"


def build_normalizer(steps: Sequence[Step], source: str) -> Normalizer:
    return _chain([_build(step, source) for step in steps])


def _chain(normalizers: Sequence[Normalizer]) -> Normalizer:
    return lambda strings: functools.reduce(lambda text, normalize: normalize(text), normalizers, strings)


def _build(step: Step, source: str) -> Normalizer:
    if step.kind in UNICODE_FORMS:
        return UnicodeForm(step.kind, source)
    if step.kind in CHARACTER_MAPS:
        return _AsciiApart(_CharacterMap(reference.character_map(step)), step)
    if step.kind == "BertNormalizer":
        return _AsciiApart(_bert(step), step)
    if step.kind == "Precompiled":
        return _AsciiApart(_Precompiled(charsmap.read_rules(step["precompiled_charsmap"])), step)
    if step.kind == "Prepend":
        return functools.partial(prepend, step["prepend"])
    if step.kind == "Strip":
        sides = [side for side, name in ((LEADING_SPACE, "left"), (TRAILING_SPACE, "right")) if step[f"strip_{name}"]]
        return _chain([functools.partial(tf.strings.regex_replace, pattern=side, rewrite="") for side in sides])
    if step["pattern"].syntax == "literal":
        return functools.partial(replace, old=step["pattern"].text, new=step["content"])
    if regex := for_re2(step["pattern"]):
        rewrite = step["content"].replace("\\", "\\\\") + r"\1"
        return functools.partial(tf.strings.regex_replace, pattern=regex, rewrite=rewrite)

    def replace_matches(strings: tf.Tensor) -> tf.Tensor:
        segments = find_segments(strings, compile_pattern(step["pattern"], source))
        parts = segments.strings(segments.starts, segments.ends)
        return join_rows(Rows(tf.where(segments.is_match, step["content"], parts.values), parts.splits))

    return replace_matches


def _bert(step: Step) -> Normalizer:
    def part(**settings: bool) -> Normalizer:
        off = dict.fromkeys(("clean_text", "handle_chinese_chars", "strip_accents", "lowercase"), False)
        return _CharacterMap(reference.character_map(Step(step.kind, off | settings)))

    strips = step["lowercase"] if step.settings.get("strip_accents") is None else step["strip_accents"]
    cleaning = part(clean_text=step["clean_text"], handle_chinese_chars=step["handle_chinese_chars"])
    # Decomposing also reorders marks, which a map of single characters can't do.
    decomposing = [UnicodeForm("NFD", "tokenizers")] if strips else []
    return _chain([cleaning, *decomposing, part(strip_accents=strips, lowercase=step["lowercase"])])


class _CharacterMap:
    def __init__(self, changes: Mapping[str, str]) -> None:
        results = {text: index for index, text in enumerate(dict.fromkeys(["", *changes.values()]))}
        index = np.full(CODE_POINTS, -1, np.int32)
        index[list(map(ord, changes))] = [results[text] for text in changes.values()]
        self._index = constant(index)
        self._results = Rows(constant(list(map(ord, "".join(results)))), constant(np.cumsum([0, *map(len, results)])))

    def __call__(self, strings: tf.Tensor) -> tf.Tensor:
        chars = Chars.of(strings).rows
        index = take(self._index, chars.values)
        index = tf.where(index < 0, tf.range(tf.size(index)) + self._results.nrows, index)
        return from_code_points(
            self._results.concat_rows(Rows.one_each(chars.values)).pick(index).grouped(chars.splits)
        )


class _Precompiled:
    """The library's reading of SentencePiece's rules: a rule for the start of a short grapheme replaces all of it."""

    def __init__(self, rules: Mapping[str, str]) -> None:
        self._by_character = _CharacterMap({old: new for old, new in rules.items() if len(old) == 1})
        self._rules = table({old: index for index, old in enumerate(rules)})
        self._results = constant([*rules.values(), ""], tf.string)
        self._longest = max(map(len, rules), default=0)
        self._graphemes = compile_pattern(Pattern(charsmap.GRAPHEME), "regex")

    def __call__(self, strings: tf.Tensor) -> tf.Tensor:
        segments = find_segments(strings, self._graphemes)
        graphemes = segments.strings(segments.starts, segments.ends)
        distinct, which = tf.unique(graphemes.values)
        rule = tf.fill(tf.shape(distinct), -1)
        for length in range(1, self._longest + 1):
            rule = tf.maximum(rule, self._rules.lookup(tf.strings.substr(distinct, 0, length, unit="UTF8_CHAR")))
        is_whole = (rule >= 0) & (tf.strings.length(distinct) < charsmap.SHORT_GRAPHEME_BYTES)
        results = tf.where(is_whole, take(self._results, tf.maximum(rule, 0)), self._by_character(distinct))
        return join_rows(Rows(take(results, which), graphemes.splits))


class _AsciiApart:
    """Maps plain ASCII byte by byte, and leaves only the rest, with a character on each side, to `normalize`."""

    def __init__(self, normalize: Normalizer, step: Step) -> None:
        self._normalize = normalize
        results = map(reference.normalizer("tokenizers", [step]), map(chr, range(128)))
        # A carriage return can begin a grapheme.
        plain = [ord(r) if len(r) == 1 and r.isascii() and byte != 13 else 255 for byte, r in enumerate(results)]
        self._bytes = constant(plain + [255] * 128)

    def __call__(self, strings: tf.Tensor) -> tf.Tensor:
        flat = FlatStrings.of(strings)
        mapped = take(self._bytes, flat.bytes())
        is_other = tf.equal(mapped, 255)
        is_other = is_other | previous(is_other, False) | following(is_other, False)
        pieces = flat.cut(tf.not_equal(tf.pad(is_other, [[1, 0]]), tf.pad(is_other, [[0, 1]])))
        splits = FlatStrings.of(pieces.values).splits
        others = positions(take(is_other, splits[:-1]))
        plain = from_code_points(Rows(mapped & 0x7F, splits))
        return join_rows(Rows(put(plain, others, self._normalize(take(pieces.values, others))), pieces.splits))
