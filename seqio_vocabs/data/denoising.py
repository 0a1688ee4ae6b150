"""Span corruption and prefix language modelling, on batches of documents' ids."""

from collections.abc import Mapping, Sequence

import numpy as np
import tensorflow as tf

from seqio_vocabs.data.batches import Batch, Dataset, Dice, map_batches, map_randomly, plain, with_carry
from seqio_vocabs.data.tokens import chunks, length_of, slices
from seqio_vocabs.errors import DataError
from seqio_vocabs.rows import Rows, ranges, take
from seqio_vocabs.vocabularies.base import Vocabulary


def check_span_settings(vocabulary: Vocabulary, noise_density: float, mean_span_length: float) -> None:
    if not vocabulary.extra_ids:
        raise DataError(f"Span corruption needs sentinels, and {vocabulary} has none. Give it extra_ids=100.")
    if not 0 < noise_density < 1 or mean_span_length < 1:
        raise DataError("Span corruption needs a noise_density between 0 and 1, and a mean span length of 1 or more.")


class Spans:
    """Joins documents, cuts them into windows that fill the inputs once corrupted, and corrupts those."""

    def __init__(
        self,
        vocabulary: Vocabulary,
        sequence_length: Mapping[str, int] | None,
        noise_density: float,
        mean_span_length: float,
        prefix: str,
        shrink_to_fit: bool,
    ) -> None:
        check_span_settings(vocabulary, noise_density, mean_span_length)
        self._prefix = vocabulary.encode(prefix) if prefix else []
        self._eos = vocabulary.eos_id
        max_inputs, max_targets = length_of(sequence_length, "inputs"), length_of(sequence_length, "targets")

        # By a window's length, its masked tokens and spans. T5 rounds in float32.
        lengths = np.arange(int(max_inputs / (1 - noise_density)) + 3)
        noise = np.round(lengths.astype(np.float32) * np.float32(noise_density))
        noise = np.minimum(np.maximum(noise, 1), np.maximum(lengths - 1, 0)).astype(np.int32)
        spans = np.round(noise.astype(np.float32) / np.float32(mean_span_length))
        spans = np.maximum(np.minimum(spans, lengths - noise), 1).astype(np.int32)
        inputs, targets = len(self._prefix) + lengths - noise + spans + 1, noise + spans + 1
        fits = inputs <= max_inputs
        if shrink_to_fit:
            fits &= (targets <= max_targets) & (spans <= vocabulary.extra_ids)
        self._window = window = int(np.argmin(np.append(fits, False))) - 1
        if window < 2:
            raise DataError(f"The lengths {sequence_length} leave no room for span corruption. Raise them.")
        if targets[window] > max_targets:
            raise DataError(
                f"Span corruption of {max_inputs} inputs makes {targets[window]} targets, but there is room for "
                f"{max_targets}. Raise the length of the targets, or pass shrink_to_fit=True."
            )
        self._noise, self._spans = noise[: window + 1], spans[: window + 1]
        if (needed := int(self._spans.max())) > vocabulary.extra_ids:
            raise DataError(
                f"Span corruption of {max_inputs} inputs needs {needed} sentinels, and the vocabulary has "
                f"{vocabulary.extra_ids}. Give it extra_ids={needed}, or pass shrink_to_fit=True."
            )
        self._sentinels = [vocabulary.sentinel_id(index) for index in range(needed)]

    def corrupt(self, documents: Dataset) -> Dataset:
        def into_windows(batch: dict[str, Rows], is_last: tf.Tensor) -> tuple[Rows, dict[str, Rows]]:
            ids = batch["targets"].values
            used = tf.where(is_last, tf.size(ids), tf.size(ids) // self._window * self._window)
            return chunks(Rows.single(ids[:used]), self._window)[0], {"targets": Rows.single(ids[used:])}

        windows = with_carry(documents, into_windows).filter(plain(lambda rows: rows.nrows > 0))
        return map_randomly(windows, self._corrupt, lambda rows: rows.nrows)

    def _corrupt(self, windows: Rows, dice: Dice) -> Batch:
        noise, spans = take(self._noise, windows.lengths), take(self._spans, windows.lengths)
        most_spans, most_noise = len(self._sentinels), int(self._noise.max())
        keys = dice.uniform(self._window + most_noise)
        # [windows, spans + 1]: how many kept and masked tokens come before each span. Kept ones come first.
        kept = _random_bounds(windows.lengths - noise, spans, keys[:, most_noise:], most_spans)
        masked = _random_bounds(noise, spans, keys[:, :most_noise], most_spans)
        kept += windows.splits[:-1, None]
        middles = kept[:, 1:] + masked[:, :-1]

        # Both results are ranges of one pool of ids.
        pool = tf.concat([windows.values, [*self._sentinels, *self._prefix, self._eos]], 0)
        sentinels = tf.size(windows.values) + tf.range(most_spans) + tf.zeros_like(middles)
        sentinel = sentinels, sentinels + tf.cast(tf.range(most_spans) < spans[:, None], tf.int32)
        eos_at = tf.fill([windows.nrows, 1], tf.size(pool) - 1)

        def gather(prefix_length: int, first: Sequence[tf.Tensor], second: Sequence[tf.Tensor]) -> tf.RaggedTensor:
            starts, ends = (
                tf.concat([head, tf.reshape(tf.stack(pair, 2), [-1, 2 * most_spans]), tail], 1)
                for head, *pair, tail in zip(
                    (eos_at - prefix_length, eos_at), first, second, (eos_at, eos_at + 1), strict=True
                )
            )
            places = ranges(tf.reshape(starts, [-1]), tf.reshape(ends, [-1]))
            return Rows(take(pool, places.values), places.splits[:: 2 * most_spans + 2]).ragged()

        return {
            "inputs": gather(len(self._prefix), (kept[:, :-1] + masked[:, :-1], middles), sentinel),
            "targets": gather(0, sentinel, (middles, kept[:, 1:] + masked[:, 1:])),
        }


def _random_bounds(items: tf.Tensor, parts: tf.Tensor, keys: tf.Tensor, most_parts: int) -> tf.Tensor:
    """Cuts each row's `items` into `parts`, none empty and every way equally likely. Further parts are empty."""
    items, parts = items[:, None], parts[:, None]
    keys = tf.where(tf.range(tf.shape(keys)[1]) < items - 1, keys, -1.0)
    cuts = tf.where(tf.range(most_parts) < parts - 1, tf.math.top_k(keys, most_parts).indices + 1, items)
    return tf.pad(tf.sort(cuts), [[0, 0], [1, 0]])


def split_at_random(
    documents: Dataset, sequence_length: Mapping[str, int] | None, prefix: Sequence[int], mean_target_share: float
) -> Dataset:
    max_inputs, max_targets = length_of(sequence_length, "inputs") - len(prefix), length_of(sequence_length, "targets")
    if max_inputs < 1 or not 0 < mean_target_share < 1:
        raise DataError("Prefix LM needs room for inputs after its prefix, and a mean_target_share between 0 and 1.")
    low_share, high_share = max(2 * mean_target_share - 1, 0.0), min(2 * mean_target_share, 1.0)

    def split(rows: Rows, dice: Dice) -> Batch:
        lengths = tf.cast(rows.lengths, tf.float32)
        # Neither side is empty, unless there is only one token.
        fewest = tf.maximum(lengths - max_inputs, 1.0)
        most = tf.maximum(tf.minimum(lengths - 1, max_targets), 1.0)
        low, high = (tf.clip_by_value(tf.round(lengths * share), fewest, most) for share in (low_share, high_share))
        pivots = rows.lengths - tf.cast(tf.minimum(low + dice.uniform(1)[:, 0] * (high - low + 1), high), tf.int32)
        prefixes = Rows(tf.tile(tf.constant(prefix, tf.int32), [rows.nrows]), tf.range(rows.nrows + 1) * len(prefix))
        return {
            "inputs": prefixes.beside(slices(rows, 0, pivots)).ragged(),
            "targets": slices(rows, pivots, rows.lengths).ragged(),
        }

    pieces = map_batches(documents, lambda batch: chunks(batch["targets"], max(max_inputs, max_targets))[0])
    return map_randomly(pieces, split, lambda rows: rows.nrows)
