"""Lays packed examples out in rows, as a model takes them. packing/features.py is the NumPy version."""

import tensorflow as tf

from seqio_vocabs.graph.rows import Rows, ranges, repeat, take
from seqio_vocabs.objectives.packing.format import RowFormat, mask_of, prefix_of
from seqio_vocabs.seqio_adapters.converters.packing import ExampleRows
from seqio_vocabs.seqio_adapters.stream.batches import Batch

# Columns beside the examples' tokens, with one value for each.
PREFIX, FIRST = "prefix_length", "first_input:"


class _Grid:
    """Lays the tokens of examples out in rows of one length."""

    def __init__(self, tokens: Rows, bounds: tf.Tensor, length: int) -> None:
        self._tokens, self._bounds, self._length = tokens, bounds, length
        self._row_splits = take(tokens.splits, bounds)

    def of(self, values: tf.Tensor, padding: int = 0) -> tf.Tensor:
        return Rows(values, self._row_splits).padded(self._length, padding)

    def per_example(self, values: tf.Tensor) -> tf.Tensor:
        return self.of(repeat(values, self._tokens.lengths))

    def mask(self) -> tf.Tensor:
        return self.of(tf.ones_like(self._tokens.values))

    def positions(self) -> tf.Tensor:
        return self.of(ranges(0, self._tokens.lengths).values)

    def segment_ids(self) -> tf.Tensor:
        return self.per_example(ranges(0, self._bounds[1:] - self._bounds[:-1]).values + 1)


def model_features(examples: ExampleRows, bounds: tf.Tensor, format: RowFormat) -> Batch:
    features = {}
    if "inputs" in examples:
        grid = _Grid(examples["inputs"], bounds, format.capacity["inputs"])
        features["encoder_input_tokens"] = grid.of(examples["inputs"].values, format.pad_id)
        if format.packing:
            features |= {"encoder_segment_ids": grid.segment_ids(), "encoder_positions": grid.positions()}
    for name in format.decoders:
        features |= {prefix_of(name) + key: x for key, x in _decoder_features(examples, name, bounds, format).items()}
    return features


def _decoder_features(examples: ExampleRows, name: str, bounds: tf.Tensor, format: RowFormat) -> Batch:
    grid, features = _Grid(examples[name], bounds, format.capacity[name]), {}
    targets = grid.of(examples[name].values, format.pad_id)
    shifted = tf.pad(targets[:, :-1], [[0, 0], [1, 0]], constant_values=format.bos_id)
    weights = grid.of(examples[mask_of(name)].values) if mask_of(name) in examples else grid.mask()
    if format.packing:
        segments = features["decoder_segment_ids"] = grid.segment_ids()
        features["decoder_positions"] = grid.positions()
        shifted = tf.where(tf.equal(segments, tf.pad(segments[:, :-1], [[0, 0], [1, 0]])), shifted, format.bos_id)
    places = features["decoder_positions"] if format.packing else tf.range(format.capacity[name])
    if FIRST + name in examples:
        # Plus one, to tell a first input from the padding.
        firsts = grid.per_example(examples[FIRST + name].values + 1)
        shifted = tf.where(tf.equal(places, 0) & (firsts > 0), firsts - 1, shifted)
    if format.is_joined:
        prefix = examples[PREFIX].values
        # Unpacked, the prefix also takes in the first target's place when there is no target, as at inference.
        visible = grid.per_example(prefix + 1) if format.packing else prefix[:, None] + 1
        features["decoder_causal_attention"] = tf.cast(places < visible, tf.int32)
        if format.loss_on_targets_only:
            weights *= tf.cast(places >= visible - 1, weights.dtype)
    return features | {
        "decoder_target_tokens": targets,
        "decoder_input_tokens": shifted,
        "decoder_loss_weights": weights,
    }
