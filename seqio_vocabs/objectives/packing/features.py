"""Lays examples out in rows, as a model takes them. converters/model_features.py is its TensorFlow twin."""

from typing import NamedTuple

import numpy as np

from seqio_vocabs.core import ragged
from seqio_vocabs.core.compiling import compiled
from seqio_vocabs.core.errors import DataError
from seqio_vocabs.core.ragged import Block, Flat
from seqio_vocabs.objectives.packing.format import RowFormat, mask_of, prefix_of

RowArrays = dict[str, np.ndarray]


class Segments(NamedTuple):
    """Row i holds a block's examples from `bounds[i]` up to `bounds[i + 1]`."""

    bounds: np.ndarray
    # Under "concat", the part of each example that lies in its row.
    starts: np.ndarray | None = None
    ends: np.ndarray | None = None
    # Or whether each example goes on from another row, and begins with the token before it, which is only an input.
    goes_on: np.ndarray | None = None


def model_features(block: Block, segments: Segments, format: RowFormat) -> RowArrays:
    rows: RowArrays = {}
    prefixes = None
    block = block | {name: _beginning_with(block[name], format.text_start or 0) for name in format.framed}
    if format.dropped_eos is not None:
        ids, lengths = block["inputs"]
        block["inputs"] = [np.delete(ids, np.cumsum(lengths)[lengths > 0] - 1), lengths - (lengths > 0)]
    if format.is_joined:
        prefixes, inputs = block["inputs"][1], block["inputs"]
        before = {"targets": inputs, mask_of("targets"): [np.ones(len(inputs[0]), np.int32), prefixes]}
        block = block | {name: _side_by_side(flat, block[name]) for name, flat in before.items() if name in block}
    elif "inputs" in format.lengths:
        ids, lengths = block["inputs"]
        tokens, *numbers = _empty_rows(3 if format.packing else 1, segments, format.lengths["inputs"])
        _lay_out(ids, ragged.offsets(lengths)[:-1], lengths, segments.bounds, format.pad_id, tokens)
        rows["encoder_input_tokens"] = tokens
        if format.packing:
            rows["encoder_segment_ids"], rows["encoder_positions"] = numbers
            _number(lengths, segments.bounds, *numbers)
    for name in format.decoders:
        side_rows = _decoder_rows(
            block[name], block.get(mask_of(name)), prefixes, segments, format, format.capacity[name]
        )
        rows |= {prefix_of(name) + key: value for key, value in side_rows.items()}
    for name in format.passthrough:
        if len(block[name]) > 1 and len(set(block[name][1].tolist())) > 1:
            raise DataError(
                "A pass-through feature needs a fixed shape.", "Pad the feature to a fixed shape in the Task."
            )
        rows[name] = np.array(ragged.unflatten(block[name]), block[name][0].dtype)
    return rows


def count_target_bytes(
    rows: RowArrays,
    block: Block,
    segments: Segments,
    format: RowFormat,
    token_bytes: np.ndarray,
    begins_text: np.ndarray,
) -> np.ndarray:
    """The UTF-8 bytes of the tokens that have loss, in each of the `rows` that were made of `block`.

    Args:
        token_bytes: [2, vocab_size]: each token's bytes inside a text, and at its start.
        begins_text: For each example, whether its targets begin where a text does.
    """
    # A token that has fewer bytes at the start of a text gets an id past the vocabulary's, by which it is found in its
    # row.
    marked = {}
    for name in format.decoders:
        ids, lengths = block[name]
        firsts = ragged.offsets(lengths)[:-1][begins_text & (lengths > 0)]
        if len(firsts := firsts[token_bytes[0, ids[firsts]] != token_bytes[1, ids[firsts]]]):
            marked[name] = [ids.copy(), lengths]
            marked[name][0][firsts] += token_bytes.shape[1]
    if marked:
        rows = model_features(block | marked, segments, format)
    total = np.zeros(len(segments.bounds) - 1, np.int32)
    for prefix in map(prefix_of, format.decoders):
        sizes = token_bytes.take(rows[f"{prefix}decoder_target_tokens"], mode="clip")
        total += (sizes * (rows[f"{prefix}decoder_loss_weights"] != 0)).sum(1, dtype=np.int32)
    return total


def _decoder_rows(
    targets: Flat, mask: Flat | None, prefixes: np.ndarray | None, segments: Segments, format: RowFormat, width: int
) -> RowArrays:
    ids, lengths = targets
    starts = ragged.offsets(lengths)[:-1]
    firsts = ids[np.minimum(starts, len(ids) - 1)] if len(ids) else np.zeros(len(starts), np.int32)
    skipped = format.skips_first(firsts, lengths).astype(np.int64)
    if segments.goes_on is not None:
        skipped |= segments.goes_on
    lengths, offsets = lengths - skipped, skipped
    if segments.starts is not None and segments.ends is not None:
        lengths = np.maximum(np.minimum(lengths, segments.ends) - segments.starts, 0)
        offsets = skipped + segments.starts
    grid = starts + offsets, lengths, segments.bounds
    tokens, inputs, segment_ids, positions, weights = _empty_rows(5, segments, width)
    _lay_out(ids, *grid, format.pad_id, tokens)
    _shift(ids, offsets, *grid, format.bos_id, format.pad_id, bool(format.packing), inputs)
    _number(lengths, segments.bounds, segment_ids, positions)
    if mask is None:
        np.not_equal(segment_ids, 0, out=weights)
    else:
        weights = _lay_out(mask[0], *grid, 0, weights.astype(mask[0].dtype, copy=False))
    rows = {"decoder_target_tokens": tokens, "decoder_input_tokens": inputs}
    if format.packing:
        rows |= {"decoder_segment_ids": segment_ids, "decoder_positions": positions}
    if prefixes is not None:
        visible = (np.maximum(prefixes - skipped, 0) + 1).astype(np.int32)
        if format.packing:
            each = np.repeat(visible, lengths), ragged.offsets(lengths)[:-1]
            visible = _lay_out(*each, lengths, segments.bounds, 0, np.empty_like(tokens))
        else:
            visible, positions = visible[:, None], np.arange(width)
        rows["decoder_causal_attention"] = (positions < visible).astype(np.int32)
        weights = weights * (positions >= visible - 1) if format.loss_on_targets_only else weights
    return rows | {"decoder_loss_weights": weights}


def _empty_rows(count: int, segments: Segments, width: int) -> np.ndarray:
    """Several features in one array. The allocator keeps that for the next batch, where it would give separate ones
    back to the system, and getting them again takes as long as filling them."""
    return np.empty((count, len(segments.bounds) - 1, width), np.int32)


def _beginning_with(flat: Flat, id: int) -> Flat:
    """Puts `id` before each example that doesn't begin with it."""
    ids, lengths = flat
    starts = ragged.offsets(lengths)[:-1]
    lacks_it = (lengths == 0) | (np.append(ids, id)[starts] != id)
    return [np.insert(ids, starts[lacks_it], id), lengths + lacks_it]


def _side_by_side(left: Flat, right: Flat) -> Flat:
    pool, count = np.concatenate([left[0].astype(right[0].dtype), right[0]]), len(left[1])
    lengths = np.concatenate([left[1], right[1]])
    order = np.arange(2 * count).reshape(2, count).T.ravel()
    return [ragged.take([pool, lengths], order)[0], left[1] + right[1]]


@compiled
def _lay_out(
    values: np.ndarray, starts: np.ndarray, lengths: np.ndarray, bounds: np.ndarray, padding: int, rows: np.ndarray
) -> np.ndarray:
    for row in range(len(rows)):
        at = 0
        for segment in range(bounds[row], bounds[row + 1]):
            source, target = values[starts[segment] : starts[segment] + lengths[segment]], rows[row, at:]
            if len(source) > len(target):
                raise ValueError("An example is longer than its row.")
            for place in range(len(source)):
                target[place] = source[place]
            at += len(source)
        rows[row, at:] = padding
    return rows


@compiled
def _shift(
    ids: np.ndarray,
    offsets: np.ndarray,
    starts: np.ndarray,
    lengths: np.ndarray,
    bounds: np.ndarray,
    bos_id: int,
    pad_id: int,
    is_packed: bool,
    rows: np.ndarray,
) -> None:
    """The token before each target. Before the padding, SeqIO has BOS if it packs, and else the last target."""
    width = rows.shape[1]
    for row in range(len(rows)):
        at, last = 0, bos_id
        for segment in range(bounds[row], bounds[row + 1]):
            source, target = ids[starts[segment] : starts[segment] + min(lengths[segment], width - at)], rows[row, at:]
            if len(source):
                target[0], last = ids[starts[segment] - 1] if offsets[segment] else bos_id, source[-1]
            later = target[1:]
            for place in range(len(source) - 1):
                later[place] = source[place]
            at += len(source)
        rows[row, at:] = pad_id
        rows[row, at : at + 1] = bos_id if is_packed else last


@compiled
def _number(lengths: np.ndarray, bounds: np.ndarray, segment_ids: np.ndarray, positions: np.ndarray) -> None:
    for row in range(len(positions)):
        at = 0
        for segment in range(bounds[row], bounds[row + 1]):
            segment_ids[row, at : at + lengths[segment]] = segment - bounds[row] + 1
            segment_positions = positions[row, at : at + lengths[segment]]
            for place in range(len(segment_positions)):
                segment_positions[place] = place
            at += len(segment_positions)
        segment_ids[row, at:], positions[row, at:] = 0, 0
