"""Fast versions of the built-in objectives' `shape`, for a whole block. Their randomness is from core/hashing.py."""

from collections.abc import Mapping

import numpy as np

from seqio_vocabs.core import hashing, ragged
from seqio_vocabs.core.compiling import compiled
from seqio_vocabs.core.hashing import mix
from seqio_vocabs.core.ragged import Block
from seqio_vocabs.objectives import encoding
from seqio_vocabs.objectives.base import LOSS_MASK, Lengths, Objective, inherits, length_of
from seqio_vocabs.objectives.denoising import PrefixLM, PrefixPlan, SpanCorruption, SpanPlan
from seqio_vocabs.objectives.lm import Splitting
from seqio_vocabs.tokenizer.tokenizer import Tokenizer

# A length to split at; the plan of a denoising objective; or None for examples that stay as they are.
ShapePlan = int | SpanPlan | PrefixPlan | None


def has_plan(objective: Objective) -> bool:
    return any(
        inherits(objective, kind, "shape", "shape_batch") for kind in (Splitting, SpanCorruption, PrefixLM, Objective)
    )


def plan_of(objective: Objective, tokenizer: Tokenizer, lengths: Lengths) -> ShapePlan:
    """All that shaping needs of an objective that `has_plan`."""
    if isinstance(objective, SpanCorruption):
        return SpanPlan(objective, tokenizer, lengths)
    if isinstance(objective, PrefixLM):
        prefix = tokenizer.encode(objective.prefix, True) if objective.prefix else []
        return PrefixPlan(prefix, objective.mean_target_share, lengths)
    is_split = isinstance(objective, Splitting) and not objective._truncates()
    return length_of(lengths, "targets") if is_split and lengths else None


def shape(objective: Objective, tokenizer: Tokenizer, block: Block, lengths: Lengths, key: np.uint64) -> Block:
    if not has_plan(objective):
        return encoding.shape_block(objective, tokenizer, block, lengths, encoding.generators([int(key)], 0))
    if (plan := plan_of(objective, tokenizer, lengths)) is None:
        return block
    ids, sizes = block["targets"]
    if isinstance(plan, SpanPlan):
        _, starts, sizes = cut(np.array([len(ids)]), plan.window)
        owners = ragged.offsets(block["targets"][1]).searchsorted(starts, "right") - 1
    else:
        owners, _, sizes = cut(sizes, plan if isinstance(plan, int) else plan.piece)
    keys = hashing.mixed(key, np.arange(len(sizes)))
    others = ragged.take_rows(
        {name: flat for name, flat in block.items() if name not in ("targets", LOSS_MASK)}, owners
    )
    if isinstance(plan, int):
        return others | {name: [block[name][0], sizes] for name in ("targets", LOSS_MASK) if name in block}
    return others | (corrupt(plan, ids, sizes, keys) if isinstance(plan, SpanPlan) else split(plan, ids, sizes, keys))


def cut(lengths: np.ndarray, size: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Documents in pieces of at most `size`: each piece's document, its start in that, and its length."""
    counts = -(-lengths.astype(np.int64) // size)
    owners = np.repeat(np.arange(len(lengths)), counts)
    starts = ragged.ranges(np.zeros_like(counts), counts) * size
    return owners, starts, np.minimum(lengths[owners] - starts, size)


def corrupted_lengths(plan: SpanPlan, lengths: np.ndarray) -> Mapping[str, np.ndarray]:
    noise, spans = plan.noise[lengths].astype(np.int64), plan.spans[lengths]
    return {"inputs": len(plan.prefix) + lengths - noise + spans + 1, "targets": noise + spans + 1}


def corrupt(plan: SpanPlan, ids: np.ndarray, lengths: np.ndarray, keys: np.ndarray) -> Block:
    sizes = corrupted_lengths(plan, lengths)
    inputs, targets = (np.empty(int(size.sum()), np.int32) for size in sizes.values())
    added = (np.array(tokens, np.int32) for tokens in (plan.prefix, plan.sentinels))
    _corrupt(ids, lengths, keys, plan.noise, plan.spans, *added, plan.eos, inputs, targets)
    return {"inputs": [inputs, sizes["inputs"]], "targets": [targets, sizes["targets"]]}


@compiled
def _run(key: np.uint64, draws: int, items: int, parts: int) -> tuple[int, int]:
    """Returns the first part's length in a uniform random cut of `items` into `parts`, and the random numbers used."""
    if parts <= 1 or items <= 1:
        return items, draws
    # The chance that none of the first n gaps is a cut falls with each gap. One random number picks the gap.
    wanted, chance, length = (mix(key, draws) >> np.uint64(11)) / 2.0**53, 1.0, 1
    while length <= items - parts:
        chance *= (items - length - parts + 1) / (items - length)
        if chance <= wanted:
            break
        length += 1
    return length, draws + 1


@compiled
def _corrupt(
    ids: np.ndarray,
    lengths: np.ndarray,
    keys: np.ndarray,
    noise: np.ndarray,
    spans: np.ndarray,
    prefix: np.ndarray,
    sentinels: np.ndarray,
    eos: int,
    inputs: np.ndarray,
    targets: np.ndarray,
) -> None:
    at, given, wanted = 0, 0, 0
    for window in range(len(lengths)):
        masked, count, draws = np.int64(noise[lengths[window]]), spans[lengths[window]], 0
        kept = lengths[window] - masked
        for token in prefix:
            inputs[given], given = token, given + 1
        for span in range(count):
            length, draws = _run(keys[window], draws, kept, count - span)
            for token in ids[at : at + length]:
                inputs[given], given = token, given + 1
            inputs[given], targets[wanted] = sentinels[span], sentinels[span]
            at, kept, given, wanted = at + length, kept - length, given + 1, wanted + 1
            length, draws = _run(keys[window], draws, masked, count - span)
            for token in ids[at : at + length]:
                targets[wanted], wanted = token, wanted + 1
            at, masked = at + length, masked - length
        inputs[given], targets[wanted] = eos, eos
        given, wanted = given + 1, wanted + 1


def split_lengths(plan: PrefixPlan, lengths: np.ndarray, keys: np.ndarray) -> Mapping[str, np.ndarray]:
    fewest, most = np.maximum(lengths - plan.max_inputs, 1), np.maximum(np.minimum(lengths - 1, plan.max_targets), 1)
    shares = (np.round(lengths.astype(np.float32) * np.float32(share)) for share in plan.shares)
    low, high = (np.maximum(np.minimum(share, most), fewest) for share in shares)
    targets = np.minimum(low + hashing.uniform(keys) * (high - low + 1), high).astype(np.int64)
    return {"inputs": len(plan.prefix) + lengths - targets, "targets": targets}


def split(plan: PrefixPlan, ids: np.ndarray, lengths: np.ndarray, keys: np.ndarray) -> Block:
    sizes, ends = split_lengths(plan, lengths, keys), np.cumsum(lengths)
    kept = lengths - sizes["targets"]
    places = np.repeat(ragged.offsets(kept)[:-1], len(plan.prefix))
    inputs = np.insert(
        ragged.slices(ids, ends - lengths, kept), places, np.tile(np.array(plan.prefix, np.int32), len(kept))
    )
    targets = ragged.slices(ids, ends - sizes["targets"], sizes["targets"])
    return {"inputs": [inputs, sizes["inputs"]], "targets": [targets, sizes["targets"]]}
