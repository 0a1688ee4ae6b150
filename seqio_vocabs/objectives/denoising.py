"""Span corruption and prefix language modelling, in NumPy. stream/denoising.py has the TensorFlow versions."""

import dataclasses
import itertools
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from seqio_vocabs.core.errors import DataError
from seqio_vocabs.objectives.base import Example, Feature, Features, Lengths, eos_of, length_of
from seqio_vocabs.objectives.lm import Documents
from seqio_vocabs.tokenizer.tokenizer import Tokenizer


@dataclasses.dataclass(frozen=True)
class SpanCorruption(Documents):
    """T5's span corruption, the objective "span_corruption". It has T5's lengths and statistics.

    Documents, each with its EOS, are joined and cut into windows that just fill the inputs. In "inputs", random spans
    of a window are each replaced by a sentinel. "targets" has each sentinel, followed by the span that it stands for.
    Both end in EOS. A window has the kept fields of the document in which it begins.

    The vocabulary needs sentinels, so load it with `extra_ids=100`. Lengths at which the targets wouldn't fit, or the
    sentinels would run out, are refused.

    Args:
        field: The field of each record that holds the text.
        noise_density: The share of the tokens that is masked.
        mean_noise_span_length: The mean number of tokens in a masked span.
        prefix: Text to put before the inputs, such as UL2's "[NLU]".
        shrink_to_fit: Shorten the inputs until the targets and the sentinels suffice, instead of refusing the lengths.

    Examples:
        >>> vocabulary = sv.tasks.DEMO_VOCABULARY
        >>> task = sv.add_task("spans", {"train": sv.tasks.DEMO_TEXT}, vocabulary, sv.SpanCorruption())
        >>> example = next(task.get_dataset({"inputs": 64, "targets": 16}, seed=0).as_numpy_iterator())
        >>> vocabulary.id_to_token(example["targets"][0])
        '<extra_id_0>'
    """

    noise_density: float = 0.15
    mean_noise_span_length: float = 3.0
    prefix: str = ""
    shrink_to_fit: bool = False

    def features(self, tokenizer: Tokenizer) -> Features:
        if not tokenizer.extra_ids:
            raise DataError(
                f"Span corruption needs sentinels, and {tokenizer} has none.",
                "Load the vocabulary with extra_ids=100, and build any cache again with it.",
                {"extra_ids": 100},
            )
        if not 0 < self.noise_density < 1 or self.mean_noise_span_length < 1:
            raise DataError(
                "Span corruption needs a noise_density between 0 and 1 and a mean_noise_span_length of 1 or more, and "
                f"got {self.noise_density} and {self.mean_noise_span_length}.",
                "Raise that length, or change the share.",
            )
        eos_of(tokenizer)
        return dict.fromkeys(("inputs", "targets"), Feature(add_eos=True))

    def shape(self, example: Example, lengths: Lengths, tokenizer: Tokenizer, rng: np.random.Generator) -> Any:
        return SpanPlan(self, tokenizer, lengths).corrupt_all(example["targets"], rng)

    def shape_batch(
        self, examples: Sequence[Example], lengths: Lengths, tokenizer: Tokenizer, rngs: Iterable[np.random.Generator]
    ) -> list[Example]:
        if not examples:
            return []
        window = SpanPlan(self, tokenizer, lengths).window
        documents = [example["targets"] for example in examples]
        ids, ends = np.concatenate(documents), np.cumsum(list(map(len, documents)))
        starts = range(0, len(ids), window)
        owners = np.searchsorted(ends, starts, "right").tolist()
        windows = [
            examples[owner] | {"targets": ids[at : at + window]} for at, owner in zip(starts, owners, strict=True)
        ]
        return super().shape_batch(windows, lengths, tokenizer, itertools.repeat(next(iter(rngs))))


class SpanPlan:
    """How long a window is for these lengths, and how much of it is masked."""

    def __init__(self, settings: SpanCorruption, tokenizer: Tokenizer, lengths: Lengths | None) -> None:
        settings.features(tokenizer)
        self.prefix = tokenizer.encode(settings.prefix, True) if settings.prefix else []
        self.eos = eos_of(tokenizer)
        max_inputs, max_targets = length_of(lengths, "inputs"), length_of(lengths, "targets")

        # By a window's length, its masked tokens and spans. T5 rounds in float32.
        sizes = np.arange(int(max_inputs / (1 - settings.noise_density)) + 3)
        noise = np.round(sizes.astype(np.float32) * np.float32(settings.noise_density))
        noise = np.minimum(np.maximum(noise, 1), np.maximum(sizes - 1, 0)).astype(np.int32)
        spans = np.round(noise.astype(np.float32) / np.float32(settings.mean_noise_span_length))
        spans = np.maximum(np.minimum(spans, sizes - noise), 1).astype(np.int32)
        inputs, targets = len(self.prefix) + sizes - noise + spans + 1, noise + spans + 1
        fits = inputs <= max_inputs
        if settings.shrink_to_fit:
            fits &= (targets <= max_targets) & (spans <= tokenizer.extra_ids)
        self.window = window = int(np.argmin(np.append(fits, False))) - 1
        if window < 2:
            raise DataError(f"The lengths {lengths} are too short for span corruption.", "Raise the lengths.")
        if targets[window] > max_targets:
            raise DataError(
                f"Span corruption of {max_inputs} inputs makes {targets[window]} targets, but the length of the "
                f"targets is {max_targets}.",
                "Raise the length of the targets, or pass shrink_to_fit=True.",
            )
        self.noise, self.spans = noise[: window + 1], spans[: window + 1]
        if (needed := int(self.spans.max())) > tokenizer.extra_ids:
            raise DataError(
                f"Span corruption of {max_inputs} inputs needs {needed} sentinels, and the vocabulary has "
                f"{tokenizer.extra_ids}.",
                f"Load the vocabulary with extra_ids={needed} and build any cache again, or pass shrink_to_fit=True.",
                {"extra_ids": needed},
            )
        self.sentinels = list(tokenizer.sentinel_ids[:needed])
        self.most_noise = int(self.noise.max())

    def corrupt_all(self, ids: np.ndarray, rng: np.random.Generator) -> list[Example]:
        windows = (ids[start : start + self.window] for start in range(0, len(ids), self.window))
        return [self.corrupt(window, rng.random(self.window + self.most_noise)) for window in windows]

    def corrupt(self, ids: np.ndarray, keys: np.ndarray) -> Example:
        """`keys` are `window + most_noise` uniform random numbers."""
        noise, spans = int(self.noise[len(ids)]), int(self.spans[len(ids)])
        kept = _random_lengths(len(ids) - noise, spans, keys[self.most_noise :])
        masked = _random_lengths(noise, spans, keys[: self.most_noise])
        is_masked = np.repeat(np.tile([False, True], spans), np.stack([kept, masked], 1).ravel())
        sentinels = self.sentinels[:spans]
        inputs = np.insert(ids[~is_masked], np.cumsum(kept), sentinels)
        targets = np.insert(ids[is_masked], np.cumsum(masked) - masked, sentinels)
        return {
            "inputs": np.concatenate([np.array(self.prefix, np.int32), inputs, [self.eos]], dtype=np.int32),
            "targets": np.append(targets, np.int32(self.eos)),
        }


def _random_lengths(items: int, parts: int, keys: np.ndarray) -> np.ndarray:
    """Cuts `items` into `parts`, none empty and every way equally likely."""
    cuts = np.sort(np.argsort(-keys[: max(items - 1, 0)], kind="stable")[: parts - 1]) + 1
    return np.diff(np.concatenate([[0], cuts, [items]]))


@dataclasses.dataclass(frozen=True)
class PrefixLM(Documents):
    """Prefix language modelling, the objective "prefix_lm".

    Each document, with its EOS, is cut at a random place into "inputs" and "targets". A long document is first split
    into pieces, and each piece is cut.

    Args:
        field: The field of each record that holds the text.
        prefix: Text to put before the inputs, such as UL2's "[S2S]".
        mean_target_share: The mean share of a piece that becomes the targets. The share is drawn uniformly around this,
            as far as the lengths allow.
    """

    prefix: str = ""
    mean_target_share: float = 0.5

    def features(self, tokenizer: Tokenizer) -> Features:
        eos_of(tokenizer)
        return {"inputs": Feature(), "targets": Feature(add_eos=True)}

    def shape(self, example: Example, lengths: Lengths, tokenizer: Tokenizer, rng: np.random.Generator) -> Any:
        plan = PrefixPlan(tokenizer.encode(self.prefix, True) if self.prefix else [], self.mean_target_share, lengths)
        ids = example["targets"]
        return [plan.cut(ids[start : start + plan.piece], rng.random()) for start in range(0, len(ids), plan.piece)]


class PrefixPlan:
    def __init__(self, prefix: Sequence[int], mean_target_share: float, lengths: Lengths | None) -> None:
        self.prefix = prefix
        self.max_inputs, self.max_targets = length_of(lengths, "inputs") - len(prefix), length_of(lengths, "targets")
        if self.max_inputs < 1 or not 0 < mean_target_share < 1:
            raise DataError(
                f"Prefix LM needs a length of the inputs above its prefix's {len(prefix)} tokens, and a "
                f"mean_target_share between 0 and 1. It got {lengths} and {mean_target_share}.",
                "Raise that length, or change the share.",
            )
        self.piece = max(self.max_inputs, self.max_targets)
        self.shares = max(2 * mean_target_share - 1, 0.0), min(2 * mean_target_share, 1.0)

    def cut(self, ids: np.ndarray, key: float) -> Example:
        """`key` is a uniform random number. Neither side is empty, unless there is only one token."""
        fewest, most = max(len(ids) - self.max_inputs, 1), max(min(len(ids) - 1, self.max_targets), 1)
        low, high = (max(min(round(np.float32(len(ids)) * np.float32(share)), most), fewest) for share in self.shares)
        pivot = len(ids) - int(min(low + key * (high - low + 1), high))
        return {"inputs": np.concatenate([np.array(self.prefix, np.int32), ids[:pivot]]), "targets": ids[pivot:]}
