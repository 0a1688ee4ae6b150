"""Feature converters that give SeqIO's features, in batches, with masks made from lengths and not from id 0."""

from collections.abc import Mapping
from typing import Any

import gin
import seqio
import tensorflow as tf

from seqio_vocabs.core.errors import DataError
from seqio_vocabs.graph.rows import Rows, ranges, repeat, take
from seqio_vocabs.objectives.base import LOSS_MASK
from seqio_vocabs.pipeline.batches import Batch, Dataset, as_rows, map_batches, to_batches
from seqio_vocabs.pipeline.packing import Examples, pack
from seqio_vocabs.pipeline.tokens import slices

Passthrough = Mapping[str, seqio.FeatureConverter.FeatureSpec] | None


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


class _Converter(seqio.FeatureConverter):
    """`pad_id` fills the rows and `bos_id` starts each decoder input. T5X needs both to be 0."""

    def __init__(
        self,
        pack: bool = True,
        use_custom_packing_ops: bool = False,
        apply_length_check: bool = True,
        bos_id: int = 0,
        passthrough_features: Passthrough = None,
        pad_id: int = 0,
        **settings: Any,
    ) -> None:
        if pad_id is None or bos_id is None:
            raise DataError(
                "The converter's pad_id and bos_id must be ids.", "Where the vocabulary has none, pass its EOS."
            )
        super().__init__(
            pack=pack,
            use_custom_packing_ops=use_custom_packing_ops,
            apply_length_check=apply_length_check,
            bos_id=bos_id,
            passthrough_features=passthrough_features,
            **settings,
        )
        self._pad_id = pad_id

    def _convert(self, dataset: Dataset, lengths: Mapping[str, int], names: tuple[str, ...], joined: bool) -> Dataset:
        """With `joined`, the inputs go before the targets in one sequence."""
        lengths = self._checked_lengths(dataset, lengths, names)
        rooms = {"targets": sum(lengths.values())} if joined else lengths

        def prepare(batch: Batch) -> Examples:
            examples = {name: self._fitted(name, as_rows(batch[name]), length) for name, length in lengths.items()}
            if LOSS_MASK in batch:
                examples[LOSS_MASK] = slices(as_rows(batch[LOSS_MASK]), 0, examples["targets"].lengths)
            if joined:
                inputs = examples.pop("inputs")
                before = {"targets": inputs, LOSS_MASK: Rows(tf.ones_like(inputs.values), inputs.splits)}
                examples = {name: before[name].concat_columns(rows) for name, rows in examples.items()}
                examples["prefix_length"] = Rows.one_each(inputs.lengths)
            return examples

        def unpacked(batch: Batch) -> Batch:
            examples = prepare(batch)
            features = self._model_features(examples, tf.range(examples["targets"].nrows + 1), rooms)
            return features | {name: _dense(batch[name]) for name in self._passthrough_features}

        batches = to_batches(dataset)
        if self.pack:
            packed = pack(map_batches(batches, prepare), rooms)
            return map_batches(packed, lambda examples, bounds: self._model_features(examples, bounds, rooms)).unbatch()
        rows, count = map_batches(batches, unpacked).unbatch(), dataset.cardinality()
        # T5X's evaluation asks for the length.
        return rows.apply(tf.data.experimental.assert_cardinality(count)) if count >= 0 else rows

    def _checked_lengths(self, dataset: Dataset, lengths: Mapping[str, int], names: tuple[str, ...]) -> dict[str, int]:
        converter = type(self).__name__
        if set(lengths) - {LOSS_MASK, *self._passthrough_features} != set(names):
            raise DataError(
                f"{converter} takes lengths for {' and '.join(names)}, and got {dict(lengths)}.", "Mend them."
            )
        if "inputs" in dataset.element_spec and "inputs" not in (*names, *self._passthrough_features):
            raise DataError(
                f"The Task has inputs, which {converter} would drop.",
                "Use EncDecFeatureConverter or DecoderFeatureConverter, with a length for the inputs.",
            )
        for name in names:
            spec = dataset.element_spec.get(name)
            if spec is None or spec.dtype != tf.int32 or spec.shape.rank != 1:
                raise DataError(
                    f"{converter} needs {name!r} as int32 of rank 1, and the Task has {spec}.", "Use another."
                )
        return {name: int(lengths[name]) for name in names}

    def _fitted(self, name: str, rows: Rows, length: int) -> Rows:
        if not self._apply_length_check:
            return slices(rows, 0, tf.minimum(rows.lengths, length))
        too_long = f"An example has over {length} {name}. Split or trim it in the Task, or raise the length."
        with tf.control_dependencies([tf.Assert(tf.reduce_all(rows.lengths <= length), [too_long])]):
            return Rows(tf.identity(rows.values), rows.splits)

    def _model_features(self, examples: Examples, bounds: tf.Tensor, lengths: Mapping[str, int]) -> Batch:
        features = {}
        grids = {"decoder": _Grid(examples["targets"], bounds, lengths["targets"])}
        if "inputs" in examples:
            grids["encoder"] = _Grid(examples["inputs"], bounds, lengths["inputs"])
            features["encoder_input_tokens"] = grids["encoder"].of(examples["inputs"].values, self._pad_id)
        grid = grids["decoder"]
        targets = grid.of(examples["targets"].values, self._pad_id)
        shifted = tf.pad(targets[:, :-1], [[0, 0], [1, 0]], constant_values=self.bos_id)
        weights = grid.of(examples[LOSS_MASK].values) if LOSS_MASK in examples else grid.mask()
        if self.pack:
            for side, side_grid in grids.items():
                features |= {f"{side}_segment_ids": side_grid.segment_ids(), f"{side}_positions": side_grid.positions()}
            segments = features["decoder_segment_ids"]
            shifted = tf.where(tf.equal(segments, tf.pad(segments[:, :-1], [[0, 0], [1, 0]])), shifted, self.bos_id)
        if "prefix_length" in examples:
            prefix = examples["prefix_length"].values
            # Unpacked, the prefix also takes in the first target's place when there is no target, as at inference.
            visible = grid.per_example(prefix + 1) if self.pack else prefix[:, None] + 1
            places = features["decoder_positions"] if self.pack else tf.range(lengths["targets"])
            features["decoder_causal_attention"] = tf.cast(places < visible, tf.int32)
            if self._loss_on_targets_only:
                weights *= tf.cast(places >= visible - 1, tf.int32)
        return features | {
            "decoder_target_tokens": targets,
            "decoder_input_tokens": shifted,
            "decoder_loss_weights": weights,
        }


def _dense(feature: tf.Tensor | tf.RaggedTensor) -> tf.Tensor:
    if isinstance(feature, tf.RaggedTensor):
        raise DataError("A pass-through feature needs a fixed shape.", "Pad it in the Task.")
    return feature


@gin.configurable(module="seqio_vocabs")
class LMFeatureConverter(_Converter, seqio.LMFeatureConverter):
    """`seqio.LMFeatureConverter`, with `pad_id`. A "loss_mask" feature becomes the loss weights."""

    def __call__(self, ds: Dataset, task_feature_lengths: Mapping[str, int]) -> Dataset:
        return self._convert(ds, task_feature_lengths, ("targets",), joined=False)


@gin.configurable(module="seqio_vocabs")
class EncDecFeatureConverter(_Converter, seqio.EncDecFeatureConverter):
    """`seqio.EncDecFeatureConverter`, with `pad_id`."""

    def __call__(self, ds: Dataset, task_feature_lengths: Mapping[str, int]) -> Dataset:
        return self._convert(ds, task_feature_lengths, ("inputs", "targets"), joined=False)


@gin.configurable(module="seqio_vocabs")
class DecoderFeatureConverter(_Converter, seqio.DecoderFeatureConverter):
    """`seqio.DecoderFeatureConverter`, with `pad_id`: a prefix LM given a length for "inputs", else a plain LM."""

    def __init__(
        self,
        loss_on_targets_only: bool = True,
        pack: bool = True,
        use_custom_packing_ops: bool = False,
        apply_length_check: bool = True,
        bos_id: int = 0,
        passthrough_features: Passthrough = None,
        pad_id: int = 0,
    ) -> None:
        settings = pack, use_custom_packing_ops, apply_length_check, bos_id, passthrough_features, pad_id
        super().__init__(*settings, loss_on_targets_only=loss_on_targets_only)

    def __call__(self, ds: Dataset, task_feature_lengths: Mapping[str, int]) -> Dataset:
        joined = "inputs" in task_feature_lengths
        return self._convert(ds, task_feature_lengths, ("inputs", "targets") if joined else ("targets",), joined)
