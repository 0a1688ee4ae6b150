"""What is done to plain documents as they are tokenized, in the graph. objectives/encoding.py does it in NumPy."""

import re
import warnings
from collections.abc import Callable

import numpy as np
import tensorflow as tf

from seqio_vocabs.core.once import lazy
from seqio_vocabs.core.text import visible
from seqio_vocabs.graph.callbacks import call_python
from seqio_vocabs.graph.rows import positions
from seqio_vocabs.objectives.spelling import TRAILING_SPACES, UnparsedMarkers, parsed_spelling
from seqio_vocabs.seqio_adapters.stream.batches import Batch, as_rows
from seqio_vocabs.seqio_adapters.stream.counters import Progress, add_and_see_first, counters
from seqio_vocabs.seqio_adapters.stream.file_source import FileSource
from seqio_vocabs.seqio_adapters.stream.reading import TaskRecipe
from seqio_vocabs.seqio_adapters.stream.tokens import slices

_COUNTS = ("dropped_records", "spelled_markers")
# In RE2, any bytes, whether or not they are UTF-8.
_ANY = r"\C*"


class PlainText:
    """Gives a text one EOS, drops and counts the empty ones, and counts those that spell a special token."""

    def __init__(self, recipe: TaskRecipe) -> None:
        self._recipe = recipe

    @lazy
    def _counts(self) -> tf.Variable:
        return counters(len(_COUNTS))

    def counts(self) -> dict[str, int]:
        """Those that aren't 0."""
        found = self._counts.numpy().tolist() if "_counts" in vars(self) else []
        return {name: count for name, count in zip(_COUNTS, found, strict=False) if count}

    def step(self, is_endless: bool) -> Callable[[tf.Tensor, Batch], Batch]:
        """A function of the texts and their batch, in which each of the "targets" ends in an added EOS."""
        recipe, counts, tokenizer = self._recipe, self._counts, self._recipe.tokenizer
        markers = UnparsedMarkers.of(tokenizer)
        eos = None if tokenizer.eos_id is None else parsed_spelling(tokenizer, tokenizer.eos_id)
        progress = Progress(recipe.name) if is_endless else None

        def tidy(texts: tf.Tensor, batch: Batch) -> Batch:
            rows = as_rows(batch["targets"])
            lengths = rows.lengths
            if eos:
                is_ended = tf.strings.regex_full_match(texts, f"{_ANY}{re.escape(eos)}[{TRAILING_SPACES}]*")
                lengths -= tf.cast(is_ended, lengths.dtype)
                batch = batch | {"targets": slices(rows, 0, lengths).ragged()}
            # An empty text has only its EOS. A stream that goes on from an earlier release keeps such texts.
            is_kept = lengths >= (2 if recipe.source.selection.is_corrected else 1)
            spells = spells_marker(texts, markers)
            is_first = add_and_see_first(counts, tf.stack(list(map(tf.math.count_nonzero, (~is_kept, spells)))))
            tf.cond(is_first[0], lambda: tf.print(f"seqio_vocabs: Task {recipe.name} drops empty texts."), tf.no_op)
            tf.cond(is_first[1], lambda: self._say(tf.boolean_mask(texts, spells)[:1], markers), tf.no_op)
            if progress:
                progress.check(is_kept)
            return tf.cond(
                tf.reduce_all(is_kept),
                lambda: batch,
                lambda: {name: tf.gather(column, positions(is_kept)) for name, column in batch.items()},
            )

        return tidy

    def _say(self, first_text: tf.Tensor, markers: UnparsedMarkers) -> tf.Operation:
        name, ending = self._recipe.name, 'task.counts() counts all such cases as "spelled_markers".'
        if not isinstance(self._recipe.source, FileSource):  # Its stream may run where there is no Python.
            words = "a text spells a special token, which stays text. If it is meant, pass parse_special_tokens=True."
            return tf.print(f"seqio_vocabs: Task {name}: {words} {ending}")

        def warn(texts: np.ndarray) -> np.ndarray:
            for _, remark in markers.remarks_on(texts.tolist()):
                warnings.warn(visible(f"Task {name}: {remark.cause} {remark.hint} {ending}"), stacklevel=1)
            return np.ones(1, bool)

        return tf.Assert(call_python(warn, [first_text], [tf.bool])[0][0], [""])


def spells_marker(texts: tf.Tensor, markers: UnparsedMarkers) -> tf.Tensor:
    spells = tf.zeros_like(texts, tf.bool)
    # A search for each pattern is three times as fast as one full match of them all.
    for pattern in markers.patterns:
        without = tf.strings.regex_replace(texts, pattern, "", replace_global=False)
        spells |= tf.strings.length(without) < tf.strings.length(texts)
    return spells
