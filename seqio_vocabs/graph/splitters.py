"""Pre-tokenizers: from texts to words."""

from collections.abc import Sequence

import tensorflow as tf

from seqio_vocabs.core.spec import Step
from seqio_vocabs.graph.matcher import find_segments
from seqio_vocabs.graph.plan.splits import REWRITERS, SplitRule, plan_split
from seqio_vocabs.graph.rows import Rows, following, positions, previous, take
from seqio_vocabs.graph.strings import prepend, replace


def split_words(strings: tf.Tensor, steps: Sequence[Step], source: str) -> Rows:
    words = Rows.one_each(strings)
    if all(step.kind in REWRITERS for step in steps):
        words = words.keep(tf.not_equal(strings, ""))
    for step in steps:
        if step.kind in REWRITERS:
            words = Rows(rewrite(words.values, step), words.splits)
        else:
            words = apply_split(words.values, plan_split(step, source)).grouped(words.splits)
    return words


def rewrite(strings: tf.Tensor, step: Step, begins_text: tf.Tensor | bool = True) -> tf.Tensor:
    """Runs Metaspace or PrefixSpace."""
    mark = step.settings.get("replacement", " ")
    scheme = step.settings.get("prepend_scheme", "always")
    if mark != " ":
        strings = replace(strings, " ", mark)
    if scheme == "never":
        return strings
    lacks_mark = tf.not_equal(tf.strings.substr(strings, 0, len(mark.encode())), mark)
    return prepend(mark, strings, lacks_mark & begins_text if scheme == "first" else lacks_mark)


def apply_split(strings: tf.Tensor, split: SplitRule) -> Rows:
    segments = find_segments(strings, split.automaton)
    if split.behavior == "Isolated":
        return segments.strings(segments.starts, segments.ends)
    is_delimiter = ~segments.is_match if split.invert else segments.is_match
    if split.behavior == "Removed":
        first = last = positions(~is_delimiter)
    else:
        after_delimiter = previous(is_delimiter, False)
        joins_previous = {
            "MergedWithPrevious": is_delimiter & ~after_delimiter,
            "MergedWithNext": after_delimiter & ~is_delimiter,
            "Contiguous": tf.equal(is_delimiter, after_delimiter),
        }[split.behavior]
        begins_word = ~joins_previous | take(segments.chars.rows.is_start(), segments.starts)
        first, last = positions(begins_word), positions(following(begins_word, True))
    return segments.strings(take(segments.starts, first), take(segments.ends, last))
