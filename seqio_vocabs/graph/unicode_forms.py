"""NFC, NFD, NFKC and NFKD, as the source library's version of Unicode has them.

TensorFlow Text's ICU does the work. A character that only one of the two knows is swapped for one that ICU treats
as the library treats it, and swapped back afterwards.
"""

import unicodedata
from collections.abc import Callable

import numpy as np
import tensorflow as tf
import tensorflow_text as tf_text

from seqio_vocabs.core.errors import UnsupportedError
from seqio_vocabs.core.once import once
from seqio_vocabs.core.spec import Step
from seqio_vocabs.graph.resources import constant
from seqio_vocabs.graph.rows import Rows, positions, put, take
from seqio_vocabs.graph.strings import Chars, from_code_points, is_ascii, replace
from seqio_vocabs.tokenizer import reference
from seqio_vocabs.tokenizer.charsets import CODE_POINTS, CharSet

_INERT = "\U0010fffd"
# The marks with the highest and the lowest combining class: whatever moves between them is a mark too.
_HIGH, _LOW = "\u0345", "\u0334"


class UnicodeForm:
    def __init__(self, form: str, source: str) -> None:
        self._form = form
        self._decompositions, swaps = _differences(form, source)
        self._rare = f"(?s).*{CharSet.of(''.join([*swaps, *self._decompositions])).re2()}.*"
        self._differs = bool(swaps or self._decompositions)
        stand_ins = np.zeros(CODE_POINTS, np.int32)
        for character, stand_in in swaps.items():
            stand_ins[[ord(character), ord(stand_in)]] = ord(stand_in)
        self._stand_ins = constant(stand_ins)

    def __call__(self, strings: tf.Tensor) -> tf.Tensor:
        others = positions(~is_ascii(strings))
        return tf.cond(
            tf.size(others) > 0, lambda: put(strings, others, self._normalize(take(strings, others))), lambda: strings
        )

    def _normalize(self, strings: tf.Tensor) -> tf.Tensor:
        if not self._differs:
            return self._icu(strings)
        is_rare = tf.reduce_any(tf.strings.regex_full_match(strings, self._rare))
        return tf.cond(is_rare, lambda: self._with_stand_ins(strings), lambda: self._icu(strings))

    def _icu(self, strings: tf.Tensor) -> tf.Tensor:
        return tf_text.normalize_utf8(strings, self._form)

    def _with_stand_ins(self, strings: tf.Tensor) -> tf.Tensor:
        for old, new in self._decompositions.items():
            strings = replace(strings, old, new)
        before = Chars.of(strings).rows
        swapped = self._places(before)
        originals = take(before.values, swapped)
        disguised = Rows(put(before.values, swapped, take(self._stand_ins, originals)), before.splits)
        after = Chars.of(self._icu(from_code_points(disguised))).rows
        return from_code_points(Rows(put(after.values, self._places(after), originals), after.splits))

    def _places(self, rows: Rows) -> tf.Tensor:
        """The swapped characters, grouped by stand-in. Normalizing keeps the order within a group."""
        stand_ins = take(self._stand_ins, rows.values)
        places = positions(stand_ins > 0)
        keys = tf.cast(take(stand_ins, places), tf.int64) * 2**32 + tf.cast(places, tf.int64)
        return tf.cast(tf.sort(keys) % 2**32, tf.int32)


def _icu(form: str, texts: list[str]) -> list[str]:
    with tf.init_scope():
        return reference.normalize_each(lambda text: tf_text.normalize_utf8(text, form).numpy().decode(), texts)


@once
def _differences(form: str, source: str) -> tuple[dict[str, str], dict[str, str]]:
    """The decompositions that ICU lacks, and a stand-in for each other character that it treats differently."""
    normalize = reference.normalizer(source, [Step(form)])
    characters = reference.probed_characters(below=0x20000)
    # Unicode never changes what it has assigned, and every library knows version 3.2.
    characters = [character for character in characters if unicodedata.ucd_3_2_0.category(character) == "Cn"]
    probes = [_HIGH + character + _LOW for character in characters]
    decompositions, swaps = {}, {}
    for character, theirs, ours in zip(
        characters, reference.normalize_each(normalize, probes), _icu(form, probes), strict=True
    ):
        if theirs == ours:
            continue
        if normalize(character) != character:
            decompositions[character] = normalize(character)
        else:
            swaps[character] = _INERT if theirs == _HIGH + character + _LOW else _mark_like(character, normalize)
    if form.endswith("C"):
        parts = [text for text in _icu("NFD", characters) if len(text) > 1]
        for text, theirs, ours in zip(
            parts, reference.normalize_each(normalize, parts), _icu(form, parts), strict=True
        ):
            if theirs != ours:
                swaps.setdefault(text[0], _INERT)
        _check_compositions(form, source, characters, normalize)
    return decompositions, swaps


def _mark_like(mark: str, normalize: Callable[[str], str]) -> str:
    """A mark of the same combining class that takes part in no composition."""
    for other in _plain_marks():
        if normalize(mark + other) == mark + other and normalize(other + mark) == other + mark:
            return other
    raise _too_old(mark)


@once
def _plain_marks() -> list[str]:
    characters = reference.probed_characters(below=0x20000)
    parts = {part for character in characters for part in unicodedata.decomposition(character).split()}
    marks = [mark for mark in characters if unicodedata.combining(mark) and not unicodedata.decomposition(mark)]
    return list(
        {unicodedata.combining(mark): mark for mark in reversed(marks) if f"{ord(mark):04X}" not in parts}.values()
    )


def _check_compositions(form: str, source: str, characters: list[str], normalize: Callable[[str], str]) -> None:
    """No stand-in can teach ICU a composition that it lacks."""
    if source == "tiktoken":
        decomposed = [unicodedata.normalize("NFD", character) for character in characters]
    else:
        decomposed = reference.normalize_each(reference.normalizer(source, [Step("NFD")]), characters)
    composed = {text: c for c, text in zip(characters, decomposed, strict=True) if text != c == normalize(text)}
    for character, ours in zip(composed.values(), _icu(form, list(composed)), strict=False):
        if ours != character:
            raise _too_old(character)


def _too_old(character: str) -> UnsupportedError:
    return UnsupportedError(
        f"This TensorFlow Text can't normalize U+{ord(character):04X} as the tokenizer's library does.",
        "Upgrade tensorflow-text, or pass engine='python'.",
    )
