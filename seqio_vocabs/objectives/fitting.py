"""Fits a block of examples to their lengths, and says what is lost."""

import numbers
from typing import NamedTuple

import numpy as np

from seqio_vocabs.core import ragged
from seqio_vocabs.core.errors import DataError
from seqio_vocabs.core.ragged import Block, Flat
from seqio_vocabs.objectives.base import LOSS_MASK, SIDES, Features, Lengths

TOO_LONG = ("truncate", "drop", "error")
# An endless stream that has made this many batches without one example is taken to have none.
EMPTY_BATCHES = 100


class Losses(NamedTuple):
    truncated_examples: int = 0
    truncated_tokens: int = 0
    dropped_examples: int = 0


class Fitted(NamedTuple):
    block: Block
    # Of the examples that were given, which are left.
    is_kept: np.ndarray
    losses: Losses


def limits_of(features: Features, lengths: Lengths) -> dict[str, list[int]]:
    """Each feature's greatest length on each axis. A feature that follows another has that one's."""
    limits = {}
    for name, feature in features.items():
        leader = feature.follows or name
        length = lengths.get(leader, lengths.get(features[leader].length or leader))
        if feature.rank and length is not None:
            limits[name] = [int(length)] if isinstance(length, numbers.Integral) else list(map(int, length))
    return limits


def masks_in(features: Features) -> list[str]:
    """An example that truncation leaves without loss in one of these is dropped."""
    return [name for name, feature in features.items() if feature.follows and name.endswith(LOSS_MASK)]


def is_pair(features: Features) -> bool:
    return all(side in features for side in SIDES)


def too_long_error(task_name: str, lengths: Lengths) -> DataError:
    return DataError(
        f"Task {task_name} has an example that is longer than {dict(lengths)}.",
        "Raise the lengths, or pass too_long='truncate' or 'drop'.",
    )


def all_dropped_error(task_name: str) -> DataError:
    return DataError(
        f"Task {task_name} drops every example, so an endless stream would never give one.",
        "Check that its texts aren't empty, or raise the lengths. `seqio-vocabs preview` reports what is dropped.",
    )


def notice(task_name: str, verb: str, lengths: Lengths) -> str:
    return f"seqio_vocabs: Task {task_name} {verb} {dict(lengths)}. See task.counts()."


def fit(block: Block, features: Features, lengths: Lengths, too_long: str, task_name: str, drops_ties: bool) -> Fitted:
    """With `drops_ties`, a preference pair is dropped if truncation has made its two sides equal."""
    cut, lost = dict(block), np.zeros(ragged.count(block), np.int64)
    for name, limits in limits_of(features, lengths).items():
        cut[name] = _cut(block[name], limits, features[features[name].follows or name].add_eos)
        if not features[name].follows:
            lost += np.diff(ragged.record_splits(block[name]) - ragged.record_splits(cut[name]))
    if too_long == "error" and lost.any():
        raise too_long_error(task_name, lengths)
    is_kept = lost == 0 if too_long == "drop" else np.ones(len(lost), bool)
    for name in masks_in(features) if lost.any() else ():
        weighted = ragged.offsets(cut[name][0] != 0)
        is_kept &= (lost == 0) | (np.diff(weighted[ragged.record_splits(cut[name])]) > 0)
    if drops_ties and is_pair(features):
        truncated = np.flatnonzero(lost)
        sides = (ragged.unflatten(ragged.take(cut[side], truncated)) for side in SIDES)
        is_kept[truncated] &= ~np.array(list(map(np.array_equal, *sides)), bool)
    kept = cut if is_kept.all() else ragged.take_rows(cut, np.flatnonzero(is_kept))
    return Fitted(kept, is_kept, losses_of(lost, is_kept))


def losses_of(lost_tokens: np.ndarray, is_kept: np.ndarray) -> Losses:
    truncated = lost_tokens[is_kept]
    return Losses(int(np.count_nonzero(truncated)), int(truncated.sum()), int(np.count_nonzero(~is_kept)))


def _cut(flat: Flat, limits: list[int], keeps_last: bool) -> Flat:
    values, lengths, *inner = flat
    if not limits or (len(limits) == 1 and lengths.max(initial=0) <= limits[0]):
        return flat
    splits, kept = ragged.offsets(lengths), np.minimum(lengths, limits[0])
    places = ragged.ranges(splits[:-1], kept)
    if inner:
        values, *inner = _cut(ragged.take([values, *inner], places), limits[1:], keeps_last)
        return [values, kept, *inner]
    if keeps_last:
        places[ragged.offsets(kept)[1:][kept > 0] - 1] = splits[1:][kept > 0] - 1
    return [values[places], kept]
