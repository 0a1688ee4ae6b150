"""Span corruption and prefix language modelling, on batches of ids. objectives/denoising.py is the NumPy version."""

from collections.abc import Sequence

import tensorflow as tf

from seqio_vocabs.graph.rows import Rows, ranges, take
from seqio_vocabs.objectives.denoising import PrefixPlan, SpanPlan
from seqio_vocabs.seqio_adapters.stream.batches import (
    Batch,
    Dataset,
    ExampleRng,
    map_batches,
    map_randomly,
    no_autograph,
    with_carry,
)
from seqio_vocabs.seqio_adapters.stream.tokens import chunks, slices


def corrupt_spans(documents: Dataset, plan: SpanPlan) -> Dataset:
    """Joins documents, cuts them into windows that fill the inputs once corrupted, and corrupts those."""

    def into_windows(batch: dict[str, Rows], is_last: tf.Tensor) -> tuple[Rows, dict[str, Rows]]:
        ids = batch["targets"].values
        used = tf.where(is_last, tf.size(ids), tf.size(ids) // plan.window * plan.window)
        return chunks(Rows.single(ids[:used]), plan.window)[0], {"targets": Rows.single(ids[used:])}

    def corrupt(windows: Rows, rng: ExampleRng) -> Batch:
        return corrupt_windows(windows, rng.uniform(plan.window + plan.most_noise), plan)

    windows = with_carry(documents, into_windows).filter(no_autograph(lambda rows: rows.nrows > 0))
    return map_randomly(windows, corrupt, lambda rows: rows.nrows)


def corrupt_windows(windows: Rows, keys: tf.Tensor, plan: SpanPlan) -> Batch:
    noise, spans = take(plan.noise, windows.lengths), take(plan.spans, windows.lengths)
    most_spans = len(plan.sentinels)
    # [windows, spans + 1]: how many kept and masked tokens come before each span. Kept ones come first.
    kept = _random_bounds(windows.lengths - noise, spans, keys[:, plan.most_noise :], most_spans)
    masked = _random_bounds(noise, spans, keys[:, : plan.most_noise], most_spans)
    kept += windows.splits[:-1, None]
    middles = kept[:, 1:] + masked[:, :-1]

    # Both results are ranges of one pool of ids.
    pool = tf.concat([windows.values, [*plan.sentinels, *plan.prefix, plan.eos]], 0)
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
        "inputs": gather(len(plan.prefix), (kept[:, :-1] + masked[:, :-1], middles), sentinel),
        "targets": gather(0, sentinel, (middles, kept[:, 1:] + masked[:, 1:])),
    }


def _random_bounds(items: tf.Tensor, parts: tf.Tensor, keys: tf.Tensor, most_parts: int) -> tf.Tensor:
    """Cuts each row's `items` into `parts`, none empty and every way equally likely. Further parts are empty."""
    items, parts = items[:, None], parts[:, None]
    keys = tf.where(tf.range(tf.shape(keys)[1]) < items - 1, keys, -1.0)
    cuts = tf.where(tf.range(most_parts) < parts - 1, tf.math.top_k(keys, most_parts).indices + 1, items)
    return tf.pad(tf.sort(cuts), [[0, 0], [1, 0]])


def split_at_random(documents: Dataset, plan: PrefixPlan) -> Dataset:
    pieces = map_batches(documents, lambda batch: chunks(batch["targets"], plan.piece)[0])
    return map_randomly(pieces, lambda rows, rng: cut_pieces(rows, rng.uniform(1)[:, 0], plan), lambda rows: rows.nrows)


def cut_pieces(rows: Rows, keys: tf.Tensor, plan: PrefixPlan) -> Batch:
    lengths, prefix = tf.cast(rows.lengths, tf.float32), tf.constant(plan.prefix, tf.int32)
    # Neither side is empty, unless there is only one token.
    fewest = tf.maximum(lengths - plan.max_inputs, 1.0)
    most = tf.maximum(tf.minimum(lengths - 1, plan.max_targets), 1.0)
    low, high = (tf.clip_by_value(tf.round(lengths * share), fewest, most) for share in plan.shares)
    pivots = rows.lengths - tf.cast(tf.minimum(low + keys * (high - low + 1), high), tf.int32)
    prefixes = Rows(tf.tile(prefix, [rows.nrows]), tf.range(rows.nrows + 1) * len(plan.prefix))
    return {
        "inputs": prefixes.concat_columns(slices(rows, 0, pivots)).ragged(),
        "targets": slices(rows, pivots, rows.lengths).ragged(),
    }
