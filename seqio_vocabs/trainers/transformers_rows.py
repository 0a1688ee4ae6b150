"""Lays a batch's documents out as the arguments of a model of transformers, in NumPy."""

from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

import numpy as np

from seqio_vocabs.core.errors import DataError

# The label of a token without loss.
NO_LOSS = -100
INPUTS, TARGETS, WEIGHTS = "decoder_input_tokens", "decoder_target_tokens", "decoder_loss_weights"
ENCODER = "encoder_input_tokens"
Arrangement = Literal["packed rows", "one flat row", "a row for each document"]


class ModelNeeds(NamedTuple):
    """How a model must be given documents, so that each has the loss that it has alone. The defaults are safe.

    Attributes:
        takes: The arguments, of those that are optional, that the model accepts.
        shifts_labels: Whether the label at a place is that of the place before it.
        follows_shift_labels: Whether the model's loss reads "shift_labels", which has room for a row's last target.
        counts_padding: Whether it has an auxiliary loss, which counts every token that isn't masked.
        longest_row: The most tokens that it takes in a row, if it has such a limit.
        chunk: The size of its attention's chunks, if it has any. They are counted from the start of the row.
    """

    arrangement: Arrangement = "a row for each document"
    takes: frozenset[str] = frozenset(("shift_labels", "num_items_in_batch", "use_cache"))
    shifts_labels: bool = True
    follows_shift_labels: bool = True
    counts_padding: bool = False
    longest_row: int | None = None
    chunk: int | None = None
    pad_id: int | None = None
    is_encoder_decoder: bool | None = None


class DecoderRows(NamedTuple):
    """Each is [rows, length]. The padding has segment 0."""

    inputs: np.ndarray
    targets: np.ndarray
    segments: np.ndarray

    @classmethod
    def of(cls, batch: Mapping[str, np.ndarray]) -> "DecoderRows":
        weights = batch[WEIGHTS]
        if ((weights != 0) & (weights != 1)).any():
            raise DataError(
                "The loss of transformers can't take a weight other than 0 and 1.",
                f"Take the weights out of the data, or compute the loss from the logits and {WEIGHTS} yourself.",
            )
        # A row that isn't packed counts up to its last target with loss.
        segments = batch.get("decoder_segment_ids", _up_to_last(weights != 0))
        return cls(batch[INPUTS], np.where(weights != 0, batch[TARGETS], NO_LOSS), segments)

    @property
    def are_shared(self) -> bool:
        return bool((self.segments > 1).any())


def for_decoder(rows: DecoderRows, needs: ModelNeeds) -> dict[str, Any]:
    arrangement, width = needs.arrangement, rows.inputs.shape[1]
    is_token = rows.segments > 0
    if needs.chunk and (is_token.sum() if arrangement == "one flat row" else width) > needs.chunk:
        arrangement = "a row for each document"
    if arrangement == "a row for each document" or not is_token.any():
        arrangement, documents = "a row for each document", _documents(rows.segments)
        inputs, is_token = _one_to_a_row(rows.inputs, rows.segments, documents, needs.pad_id or 0)
        targets, _ = _one_to_a_row(rows.targets, rows.segments, documents, NO_LOSS)
        rows = DecoderRows(inputs, targets, is_token.astype(np.int32))
    elif arrangement == "one flat row":
        numbers = rows.segments + (width + 1) * np.arange(len(rows.segments))[:, None]
        rows = DecoderRows(*(values[is_token][None] for values in (rows.inputs, rows.targets, numbers)))
    inputs, targets, segments = _with_room_for_last_target(rows, needs, is_masked=arrangement != "one flat row")
    labels = np.pad(targets[:, :-1], [(0, 0), (1, 0)], constant_values=NO_LOSS) if needs.shifts_labels else targets
    optional = {"shift_labels": targets, "use_cache": False}
    if (targets == NO_LOSS).all():  # The mean over no tokens would be NaN.
        optional["num_items_in_batch"] = 1
    if arrangement == "a row for each document":
        arguments = {"attention_mask": segments}
    else:
        arguments, boundaries = _boundaries(segments)
        optional |= boundaries
    return {"input_ids": inputs, "labels": labels, **arguments} | {x: optional[x] for x in optional if x in needs.takes}


def _with_room_for_last_target(rows: DecoderRows, needs: ModelNeeds, is_masked: bool) -> DecoderRows:
    """Labels lie one place after their inputs. Label smoothing reads them so, and so do some models."""
    if not needs.shifts_labels or (rows.targets[:, -1] == NO_LOSS).all():
        return rows
    is_full = rows.inputs.shape[1] == needs.longest_row
    if needs.follows_shift_labels and (is_full or (needs.counts_padding and not is_masked)):
        return rows
    if is_full:
        raise DataError(
            f"The model takes {needs.longest_row} tokens in a row, and needs one of them for the row's last label.",
            f"Open the dataset with the length {rows.inputs.shape[1] - 1}.",
        )
    fills = needs.pad_id or 0, NO_LOSS, 0
    return DecoderRows(*(np.pad(x, [(0, 0), (0, 1)], constant_values=n) for x, n in zip(rows, fills, strict=True)))


def _boundaries(segments: np.ndarray) -> tuple[dict[str, Any], dict[str, Any]]:
    """The arguments that keep a row's documents apart: those that it needs, and the optional ones."""
    # The padding at a row's end is a segment too.
    begins = np.diff(segments, prepend=-1) != 0
    bounds = np.append(np.flatnonzero(begins), segments.size).astype(np.int32)
    lengths = np.diff(bounds)
    positions = (np.arange(segments.size) - np.repeat(bounds[:-1], lengths)).reshape(segments.shape)
    # Some kinds of RoPE scale by the batch's greatest position, which mustn't be that of padding.
    return {"position_ids": np.where(segments > 0, positions, 0)}, {
        # For convolutions and state-space layers, and for FlashAttention.
        "seq_idx": (begins.cumsum(1) - 1).astype(np.int32),
        **dict.fromkeys(("cu_seq_lens_q", "cu_seq_lens_k"), bounds),
        **dict.fromkeys(("max_length_q", "max_length_k"), int(lengths.max())),
    }


def for_encoder_decoder(batch: Mapping[str, np.ndarray], needs: ModelNeeds) -> dict[str, Any]:
    """Cross-attention in transformers knows no segments, so each example gets a row."""
    rows, encoder_segments = DecoderRows.of(batch), batch.get("encoder_segment_ids")
    if encoder_segments is None:
        if needs.pad_id is None:
            raise DataError(
                "These rows aren't packed, so only a pad token of its own could show where each input ends.",
                "Pass the model, or open the dataset with packing.",
            )
        encoder_segments = _up_to_last(batch[ENCODER] != needs.pad_id)
    examples = _documents(rows.segments)
    inputs, is_input = _one_to_a_row(batch[ENCODER], encoder_segments, examples, needs.pad_id or 0)
    labels, _ = _one_to_a_row(rows.targets, rows.segments, examples, NO_LOSS)
    return {
        "input_ids": inputs,
        "attention_mask": is_input,
        "decoder_input_ids": _one_to_a_row(rows.inputs, rows.segments, examples, needs.pad_id or 0)[0],
        "labels": labels,
        "use_cache": False,
    }


def _up_to_last(flags: np.ndarray) -> np.ndarray:
    """1 in each row up to its last flag, and 0 after that."""
    return np.logical_or.accumulate(flags[:, ::-1], 1)[:, ::-1].astype(np.int32)


def _keys(segments: np.ndarray) -> np.ndarray:
    """For each token, a number that says which row and segment it is in."""
    return (np.arange(len(segments), dtype=np.int64)[:, None] << 32 | segments)[segments > 0]


def _documents(segments: np.ndarray) -> np.ndarray:
    return np.unique(_keys(segments))


def _one_to_a_row(
    values: np.ndarray, segments: np.ndarray, documents: np.ndarray, fill: int
) -> tuple[np.ndarray, np.ndarray]:
    """A row for each of `documents`, padded on the right, and the mask of its tokens."""
    keys = _keys(segments)
    if not len(documents):  # A batch that is all filler still has to run.
        return np.full((1, 2), fill), np.ones((1, 2), bool)
    lengths = keys.searchsorted(documents, "right") - keys.searchsorted(documents)
    is_token = np.arange(max(lengths.max(), 1)) < lengths[:, None]
    rows = np.full(is_token.shape, fill)
    rows[is_token] = values[segments > 0][np.isin(keys, documents)]
    return rows, is_token
