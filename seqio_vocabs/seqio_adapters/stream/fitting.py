"""Fits examples to their lengths, and counts what is lost."""

from collections.abc import Callable, Mapping
from typing import Any

import tensorflow as tf

from seqio_vocabs.core.errors import remember
from seqio_vocabs.core.once import lazy
from seqio_vocabs.graph.rows import positions
from seqio_vocabs.objectives import fitting
from seqio_vocabs.objectives.base import SIDES, Features
from seqio_vocabs.seqio_adapters.stream.batches import Batch, as_rows, size_of
from seqio_vocabs.seqio_adapters.stream.counters import Progress, add_and_see_first, counters
from seqio_vocabs.seqio_adapters.stream.reading import TaskRecipe
from seqio_vocabs.seqio_adapters.stream.tokens import shortened, slices


class Fitting:
    """Cuts examples to the lengths, as objectives/fitting.py does in NumPy."""

    def __init__(self, recipe: TaskRecipe) -> None:
        self._task_name, self._objective, self._rules = recipe.name, recipe.objective, recipe.stream

    @lazy
    def _counts(self) -> tf.Variable:
        return counters(3)

    def counts(self) -> list[int]:
        """Truncated examples, truncated tokens and dropped examples."""
        return self._counts.numpy().tolist() if "_counts" in vars(self) else [0, 0, 0]

    def step(
        self, features: Features, lengths: Mapping[str, Any], keeps_eos: Mapping[str, bool], is_endless: bool
    ) -> Callable[[Batch], Batch]:
        limits = fitting.limits_of(features, lengths)
        too_long, counts = self._objective.too_long, self._counts
        masks = fitting.masks_in(features) if self._rules.drops_unweighted else []
        can_drop = too_long == "drop" or masks
        progress = Progress(self._task_name) if is_endless else None

        def fit(batch: Batch) -> Batch:
            cut = batch | {
                name: _cut(batch[name], limit, keeps_eos.get(features[name].follows or name, False))
                for name, limit in limits.items()
            }
            lost = tf.zeros([size_of(batch)], tf.int64)
            for name in limits:
                lost += 0 if features[name].follows else _sizes(batch[name]) - _sizes(cut[name])
            if too_long == "error":
                _check(tf.reduce_all(lost == 0), fitting.too_long_error(self._task_name, lengths))
            is_kept = tf.ones_like(lost, tf.bool) if too_long != "drop" else lost == 0
            for name in masks:
                is_kept &= (lost == 0) | tf.reduce_any(cut[name] != 0, 1)
            if self._rules.drops_ties and fitting.is_pair(features):
                is_kept &= (lost == 0) | _differ(*(cut[side] for side in SIDES))
            self._count(counts, tf.where(is_kept, lost, 0), is_kept, lengths)
            if progress:
                progress.check(is_kept)
            return {name: tf.gather(x, positions(is_kept)) for name, x in cut.items()} if can_drop else cut

        return fit

    def _count(self, counts: tf.Variable, lost: tf.Tensor, is_kept: tf.Tensor, lengths: Mapping[str, Any]) -> None:
        new = tf.stack([tf.math.count_nonzero(lost), tf.reduce_sum(lost), tf.math.count_nonzero(~is_kept)])
        is_first = add_and_see_first(counts, new)
        for index, verb in (0, "truncates examples to"), (2, "drops examples that don't fit"):
            notice = fitting.notice(self._task_name, verb, lengths)
            tf.cond(is_first[index], lambda: tf.print(notice), tf.no_op)  # noqa: B023


def _differ(chosen: tf.RaggedTensor, rejected: tf.RaggedTensor) -> tf.Tensor:
    ids, others = as_rows(chosen), as_rows(rejected)
    shared = tf.minimum(ids.lengths, others.lengths)
    is_unequal = slices(ids, 0, shared).ragged() != slices(others, 0, shared).ragged()
    return (ids.lengths != others.lengths) | tf.reduce_any(is_unequal, 1)


def _check(condition: tf.Tensor, error: Any) -> None:
    tf.Assert(condition, [remember(error)])


def _cut(ids: tf.RaggedTensor, limits: list[int], keeps_last: bool) -> tf.RaggedTensor:
    """`limits` has one for each axis of an example, from the first on."""
    if not limits:
        return ids
    if ids.shape.rank > 2:
        ids = ids[:, : limits[0]]
        return ids.with_values(_cut(ids.values, limits[1:], keeps_last))
    return shortened(as_rows(ids), limits[0], keeps_last).ragged()


def _sizes(ids: tf.RaggedTensor) -> tf.Tensor:
    return ids.merge_dims(1, -1).row_lengths()
