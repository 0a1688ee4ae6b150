"""Feature converters that give SeqIO's features, in batches, with masks made from lengths and not from id 0."""

from collections.abc import Mapping
from typing import Any

import gin
import seqio
import tensorflow as tf

from seqio_vocabs.core.errors import DataError, remember
from seqio_vocabs.core.identity.describing import whole_options
from seqio_vocabs.graph.rows import Rows, take
from seqio_vocabs.migrations.rows import with_first_defaults
from seqio_vocabs.objectives.base import SIDES
from seqio_vocabs.objectives.packing.format import (
    ROWS_VERSIONS,
    ConverterKind,
    Reader,
    RowFormat,
    RowSettings,
    check_settings,
    length_of_pairs,
    mask_of,
)
from seqio_vocabs.seqio_adapters.converters.formats import format_for, with_room_for_start
from seqio_vocabs.seqio_adapters.converters.model_features import FIRST, PREFIX, model_features
from seqio_vocabs.seqio_adapters.converters.packing import ExampleRows, pack_by_cutting, pack_by_plan, pack_in_order
from seqio_vocabs.seqio_adapters.converters.under_t5x import for_t5x, is_called_by_t5x
from seqio_vocabs.seqio_adapters.stream.batches import (
    EXAMPLES_PER_BATCH,
    Batch,
    Dataset,
    as_rows,
    has_batches,
    map_batches,
    size_of,
    to_batches,
)
from seqio_vocabs.seqio_adapters.stream.provenance import IS_SEQUENCE
from seqio_vocabs.seqio_adapters.stream.saved_iterators import Mark, mark
from seqio_vocabs.seqio_adapters.stream.tokens import shortened, slices

Passthrough = Mapping[str, seqio.FeatureConverter.FeatureSpec] | None


class Converter(seqio.FeatureConverter):
    """The base class of this package's feature converters. `LMFeatureConverter` describes the arguments."""

    _model: ConverterKind
    # `preview` sets this to show the rows of `open_dataset`.
    _reader: Reader = "converter"

    def __init__(
        self,
        pack: bool = True,
        use_custom_packing_ops: bool = False,
        apply_length_check: bool = True,
        bos_id: int | None = None,
        passthrough_features: Passthrough = None,
        pad_id: int | None = None,
        packing: str = "sequential",
        start: str | None = None,
        max_segments: int | None = None,
        **settings: Any,
    ) -> None:
        check_settings(packing, start, max_segments)
        super().__init__(
            pack=pack,
            use_custom_packing_ops=use_custom_packing_ops,
            apply_length_check=apply_length_check,
            bos_id=bos_id or 0,
            passthrough_features=passthrough_features,
            **settings,
        )
        self._given_bos_id, self._pad_id, self._start = bos_id, pad_id, start
        self._packing, self._max_segments = packing, max_segments

    @property
    def _row_settings(self) -> RowSettings:
        """This converter's settings as plain values, for making the same rows without TensorFlow."""
        settings = RowSettings(
            model=self._model,
            packing=self._packing if self.pack else None,
            start=self._start,
            bos_id=self._given_bos_id,
            pad_id=self._pad_id,
            loss_on_targets_only=getattr(self, "_loss_on_targets_only", True),
            passthrough=tuple(self._passthrough_features),
            max_segments=self._max_segments,
            reader=self._reader,
            rows_version=ROWS_VERSIONS[-1],
        )
        return for_t5x(settings) if is_called_by_t5x() else settings

    def __call__(self, ds: Dataset, task_feature_lengths: Mapping[str, int]) -> Dataset:
        settings = self._row_settings
        format, is_mixed = format_for(settings, ds, task_feature_lengths)
        ds = with_room_for_start(ds, format, task_feature_lengths)
        for name in format.lengths:
            if (spec := ds.element_spec[name]).dtype != tf.int32 or spec.shape.rank != 1:
                raise DataError(
                    f"{type(self).__name__} needs {name!r} as int32 of rank 1, and the Task has {spec}.",
                    "Give the Task such a feature, or use another converter.",
                )

        def unpacked(batch: Batch) -> Batch:
            examples = self._prepare(batch, format, is_mixed)
            features = model_features(examples, tf.range(size_of(batch) + 1), format)
            return features | {name: _dense(batch[name]) for name in format.passthrough}

        if format.packing:
            packed = _pack(
                map_batches(to_batches(ds), lambda batch: self._prepare(batch, format, is_mixed)), format, ds
            )
            rows = map_batches(packed, lambda examples, bounds: model_features(examples, bounds, format)).unbatch()
        else:
            rows, count = map_batches(to_batches(ds), unpacked).unbatch(), ds.cardinality()
            # T5X's evaluation asks for the length.
            rows = rows.apply(tf.data.experimental.assert_cardinality(count)) if count >= 0 else rows
        # An iterator that was saved without any settings had SeqIO's defaults.
        first_defaults = with_first_defaults(settings, None, None)
        restores_without_settings = format == format_for(first_defaults, ds, task_feature_lengths)[0]
        return mark(
            rows,
            Mark("The converter", lambda: {"part": "converter", **whole_options(format)}, restores_without_settings),
        )

    def _prepare(self, batch: Batch, format: RowFormat, is_mixed: bool) -> ExampleRows:
        examples = {name: self._fitted(name, as_rows(batch[name]), format) for name in format.lengths}
        examples |= {name: _beginning_with(examples[name], format, name) for name in format.framed}
        if format.dropped_eos is not None:
            examples["inputs"] = slices(examples["inputs"], 0, tf.maximum(examples["inputs"].lengths - 1, 0))
        for name in format.decoders:
            if (mask := mask_of(name)) in batch:
                examples[mask] = _weights(as_rows(batch[mask]), examples[name].lengths, mask)
        if format.is_joined:
            inputs = examples.pop("inputs")
            for name, rows in examples.items():
                before = inputs.values if name == "targets" else tf.ones_like(inputs.values, rows.values.dtype)
                examples[name] = Rows(before, inputs.splits).concat_columns(rows)
            examples[PREFIX] = Rows.one_each(inputs.lengths)
        # Otherwise every example begins with BOS, and a saved iterator has no column for the first inputs.
        has_first_inputs = format.start == "first_token" or format.packing == "concat" or is_mixed
        for name in format.decoders if format.has_bos or has_first_inputs else ():
            rows = examples[name]
            firsts = _first_ids(rows)
            is_skipped = format.skips_first(firsts, rows.lengths)
            if is_mixed:
                is_skipped |= batch[IS_SEQUENCE] & (rows.lengths > 0)
            skipped = tf.cast(is_skipped, tf.int32)
            examples |= {
                key: _without_first(examples[key], skipped) for key in (name, mask_of(name)) if key in examples
            }
            if format.is_joined:
                examples[PREFIX] = Rows.one_each(tf.maximum(examples[PREFIX].values - skipped, 0))
            if has_first_inputs:
                examples[FIRST + name] = Rows.one_each(tf.where(is_skipped, firsts, format.bos_id))
        return examples

    def _fitted(self, name: str, rows: Rows, format: RowFormat) -> Rows:
        if format.packing == "concat":
            return rows
        # Under "first_token" an example has one token more than it has targets.
        length = format.lengths[name] + (format.start == "first_token" and name == format.decoders[-1])
        if not self._apply_length_check:
            return slices(rows, 0, tf.minimum(rows.lengths, length))
        error = DataError(f"An example has over {length} {name}.", "Split or trim it in the Task, or raise the length.")
        with tf.control_dependencies([tf.Assert(tf.reduce_all(rows.lengths <= length), [remember(error)])]):
            return Rows(tf.identity(rows.values), rows.splits)


def _first_ids(rows: Rows) -> tf.Tensor:
    """An empty row gets some other row's id."""
    return take(tf.pad(rows.values, [[0, 1]]), rows.splits[:-1])


def _without_first(rows: Rows, skipped: tf.Tensor) -> Rows:
    """Documents that get a BOS seldom begin with one, so most of their batches need no copy."""
    return tf.cond(tf.reduce_any(skipped > 0), lambda: slices(rows, skipped, rows.lengths), lambda: rows)


def _beginning_with(rows: Rows, format: RowFormat, name: str) -> Rows:
    """Puts `text_start` before each example that doesn't begin with it. A full one loses its last token but one."""
    lacks_it = tf.cast((rows.lengths == 0) | (_first_ids(rows) != format.text_start), tf.int32)
    starts = Rows.from_lengths(tf.fill([tf.reduce_sum(lacks_it)], format.text_start), lacks_it)
    return shortened(starts.concat_columns(rows), format.lengths[name], keeps_last=True)


def _weights(mask: Rows, lengths: tf.Tensor, name: str) -> Rows:
    """Trims a mask to its ids. It may be longer than they are, if only the ids were trimmed."""
    error = DataError(
        f"An example's {name} is shorter than its tokens.", "Give it a value for each token, including EOS."
    )
    with tf.control_dependencies([tf.Assert(tf.reduce_all(mask.lengths >= lengths), [remember(error)])]):
        values = tf.identity(tf.cast(mask.values, tf.float32 if mask.values.dtype.is_floating else tf.int32))
    return slices(Rows(values, mask.splits), 0, lengths)


def _pack(batches: Dataset, format: RowFormat, examples: Dataset) -> Dataset:
    if format.packing == "concat":
        return pack_by_cutting(batches, "targets", format.capacity["targets"], FIRST + "targets", format.max_segments)
    if format.packing == "sequential" and not format.max_segments:
        return pack_in_order(batches, format.capacity)
    # Examples with a column that may be large are batched a few at a time, which mustn't change the rows.
    is_regrouped = format.packing == "best_fit" and not has_batches(examples)
    return pack_by_plan(batches, format, EXAMPLES_PER_BATCH if is_regrouped else 1)


def _dense(feature: tf.Tensor | tf.RaggedTensor) -> tf.Tensor:
    if isinstance(feature, tf.RaggedTensor):
        raise DataError("A pass-through feature needs a fixed shape.", "Pad the feature to a fixed shape in the Task.")
    return feature


@gin.configurable(module="seqio_vocabs")
class LMFeatureConverter(Converter, seqio.LMFeatureConverter):
    """Turns a Task's "targets" into the rows of a decoder-only language model.

    It gives the features of `seqio.LMFeatureConverter`, with static shapes, and is faster. A feature "loss_mask"
    becomes the loss weights, which SeqIO's converter would ignore. Masks are made from lengths, so they are right for
    any `pad_id` and `bos_id`, and also where id 0 is a real token.

    With no option set, each example begins as the tokenizer's model expects, just as in `open_dataset`. A conversation
    is exactly its template's ids. A plain document gets a BOS if the tokenizer's library adds one, or if one token is
    both BOS and EOS. T5's own tokenizer, and any vocabulary that isn't this package's, starts with id 0, as in SeqIO.

    A row has "decoder_input_tokens", "decoder_target_tokens" and "decoder_loss_weights". A packed row also has
    "decoder_segment_ids" and "decoder_positions".

    Args:
        pack: Put several examples in each row.
        use_custom_packing_ops: Has no effect. SeqIO's converters take it.
        apply_length_check: Refuse an example that is longer than its length. With False it is truncated.
        bos_id: The decoder's first input for every example, in place of the tokenizer's choice.
        passthrough_features: `{name: FeatureSpec}`, features that are copied to the rows unchanged. Each needs a fixed
            shape, and the rows can't be packed.
        pad_id: The id that fills the rows. By default it is the tokenizer's pad token, or else its EOS. Under T5X it
            is 0.
        packing: How examples share rows. "sequential" is SeqIO's way: a row closes when the next example doesn't fit.
            "best_fit" fills rows from a window of examples, cuts none, and leaves next to no padding. "concat" cuts
            examples at the ends of rows, and leaves no padding; the first input of a cut piece is the token before it.
            "concat" is only for targets without inputs.
        start: How every example begins, in place of the tokenizer's choice. "bos" puts `bos_id` before it, unless it
            already begins with that. "first_token" adds nothing: the inputs are `ids[:-1]` and the targets `ids[1:]`,
            as transformers trains. Each example's first token then has no loss, also in each piece of a document that
            was split.
        max_segments: The most examples in a packed row, for a model that has such a limit.
        **settings: Passed on to SeqIO's constructor.

    Raises:
        DataError: An argument is wrong or, when the converter is called, the Task's features or lengths don't fit it.

    Examples:
        >>> import seqio
        >>> task = sv.add_task("web", {"train": sv.tasks.DEMO_TEXT}, sv.tasks.DEMO_VOCABULARY, "lm")
        >>> converter = sv.LMFeatureConverter(packing="best_fit")
        >>> batches = seqio.get_dataset("web", {"targets": 128}, converter, batch_size=2)
        >>> next(batches.as_numpy_iterator())["decoder_target_tokens"].shape
        (2, 128)
    """

    _model = "LM"


@gin.configurable(module="seqio_vocabs")
class EncDecFeatureConverter(Converter, seqio.EncDecFeatureConverter):
    """Turns a Task's "inputs" and "targets" into the rows of an encoder-decoder model, such as T5.

    It gives the features of `seqio.EncDecFeatureConverter`: those of `LMFeatureConverter`, and "encoder_input_tokens".
    A packed row also has "encoder_segment_ids" and "encoder_positions".

    Unless you pass `start`, a text begins with what the tokenizer's library puts there, such as BART's `<s>`. The
    decoder starts with the config's `decoder_start_token_id`, or else with BOS, or else with id 0. Under T5X, and with
    renumbered ids, it starts with id 0.

    `pack`, `use_custom_packing_ops`, `apply_length_check`, `bos_id`, `passthrough_features`, `pad_id`, `packing`,
    `start`, `max_segments` and `**settings` are as for `LMFeatureConverter`.
    """

    _model = "EncDec"


@gin.configurable(module="seqio_vocabs")
class DecoderFeatureConverter(Converter, seqio.DecoderFeatureConverter):
    """Turns a Task's examples into the rows of a decoder-only model, with any "inputs" before the "targets".

    It gives the features of `seqio.DecoderFeatureConverter`. With a length for "inputs" the rows are those of a prefix
    LM, and have "decoder_causal_attention". Without one they are those of `LMFeatureConverter`.

    `pack`, `use_custom_packing_ops`, `apply_length_check`, `bos_id`, `passthrough_features`, `pad_id`, `packing`,
    `start` and `max_segments` are as for `LMFeatureConverter`.

    Args:
        loss_on_targets_only: Give the inputs no loss.
    """

    _model = "Decoder"

    def __init__(
        self,
        loss_on_targets_only: bool = True,
        pack: bool = True,
        use_custom_packing_ops: bool = False,
        apply_length_check: bool = True,
        bos_id: int | None = None,
        passthrough_features: Passthrough = None,
        pad_id: int | None = None,
        packing: str = "sequential",
        start: str | None = None,
        max_segments: int | None = None,
    ) -> None:
        super().__init__(
            pack=pack,
            use_custom_packing_ops=use_custom_packing_ops,
            apply_length_check=apply_length_check,
            bos_id=bos_id,
            passthrough_features=passthrough_features,
            pad_id=pad_id,
            packing=packing,
            start=start,
            max_segments=max_segments,
            loss_on_targets_only=loss_on_targets_only,
        )


@gin.configurable(module="seqio_vocabs")
class PreferenceFeatureConverter(Converter, seqio.LMFeatureConverter):
    """Turns the pairs of `Preference` into rows. It takes one length, `{"targets": N}`, for both sides.

    A row has the features of `LMFeatureConverter` twice, with the prefixes "chosen_" and "rejected_". The two sides of
    a pair are in the same row, and have the same segment id.

    `pack`, `use_custom_packing_ops`, `apply_length_check`, `bos_id`, `passthrough_features`, `pad_id`, `packing`,
    `start`, `max_segments` and `**settings` are as for `LMFeatureConverter`.
    """

    TASK_FEATURES = dict.fromkeys(SIDES, seqio.FeatureConverter.FeatureSpec(tf.int32))
    MODEL_FEATURES = {f"{side}_{n}": x for side in SIDES for n, x in seqio.LMFeatureConverter.MODEL_FEATURES.items()}  # noqa: RUF012
    PACKING_FEATURE_DTYPES = {f"{side}_decoder_{n}": tf.int32 for side in SIDES for n in ("segment_ids", "positions")}  # noqa: RUF012

    _model = "Preference"

    def get_model_feature_lengths(self, task_feature_lengths: Mapping[str, int]) -> Mapping[str, int]:
        """Returns the length of each of a row's features, given the Task's `task_feature_lengths`."""
        names = *self.MODEL_FEATURES, *(self.PACKING_FEATURE_DTYPES if self.pack else ())
        return dict.fromkeys(names, length_of_pairs(task_feature_lengths))


def as_ours(converter: seqio.FeatureConverter) -> Converter:
    """The converter of this package that gives the same rows."""
    if isinstance(converter, Converter):
        return converter
    for kind in LMFeatureConverter, EncDecFeatureConverter, DecoderFeatureConverter:
        if type(converter) is kind.__bases__[-1]:
            names = ["pack", "apply_length_check", "bos_id"]
            if kind is DecoderFeatureConverter:
                names.append("loss_on_targets_only")
            settings = {name: getattr(converter, f"_{name}") for name in names}
            passthrough = converter._passthrough_features or None
            return kind(
                **settings,
                passthrough_features=passthrough,
                pad_id=0,
                packing="sequential",
                start="bos",
                max_segments=None,
            )
    raise DataError(
        f"A {type(converter).__name__} runs only in tf.data, so a deterministic dataset can't use it.",
        "Pass one of the feature converters of seqio_vocabs.",
    )
