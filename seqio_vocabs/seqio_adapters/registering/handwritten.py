"""What a deterministic dataset needs to know of a hand-written `seqio.Task`, as plain values."""

import dataclasses
from collections.abc import Collection
from typing import Any

import gin
import seqio

from seqio_vocabs.cache.recipes.shaping import Shaping, ShapingKind
from seqio_vocabs.cache.store import tokenizer
from seqio_vocabs.objectives.base import LOSS_MASK, Feature, loss_mask
from seqio_vocabs.objectives.packing.framing import ExampleKind
from seqio_vocabs.seqio_adapters.registering.guarding import fingerprint_of
from seqio_vocabs.seqio_adapters.registering.steps import APPEND_EOS, APPEND_EOS_AFTER_TRIM, adds_eos, function_of
from seqio_vocabs.seqio_adapters.stream import preprocessors
from seqio_vocabs.seqio_adapters.vocabularies.adopting import adopted
from seqio_vocabs.seqio_adapters.vocabularies.tokenizer import TokenizerVocabulary
from seqio_vocabs.tokenizer.tokenizer import Tokenizer

_IN_ROWS = ("inputs", "targets")


def example_kind(task: seqio.Task) -> ExampleKind:
    """With another vocabulary than this package's, the rows are SeqIO's."""
    inputs, targets = (getattr(task.output_features.get(name), "vocabulary", None) for name in _IN_ROWS)
    if not isinstance(targets, TokenizerVocabulary):
        return ExampleKind()
    framing = targets.as_tokenizer()._framing
    # In an encoder's own vocabulary, the decoder's start token means something else.
    return ExampleKind(framing if inputs is None or targets == inputs else framing._replace(text_start=None))


def tokenizer_of(task: seqio.Task) -> tuple[dict[str, Any], Tokenizer | None]:
    """What a manifest says of the targets' vocabulary, and its `Tokenizer` if it has files."""
    vocabulary = task.output_features["targets"].vocabulary
    of_task: dict[str, Any] = {"framing": example_kind(task).framing._asdict()}
    of_inputs = getattr(task.output_features.get("inputs"), "vocabulary", vocabulary)
    if of_inputs is not vocabulary and fingerprint_of(of_inputs) != fingerprint_of(vocabulary):
        of_task["inputs"] = fingerprint_of(of_inputs)
    if isinstance(vocabulary, TokenizerVocabulary) or type(vocabulary) is seqio.SentencePieceVocabulary:
        found = adopted(vocabulary).as_tokenizer()
        return tokenizer.summarize(found) | of_task | {"fingerprint": found.fingerprint}, found
    ids = {name: getattr(vocabulary, name) for name in ("vocab_size", "pad_id", "eos_id")} | {"bos_id": None}
    return ids | of_task | {"sentinel_ids": [], "encoded": {}, "fingerprint": fingerprint_of(vocabulary)}, None


def shaping_of(task: seqio.Task, cached: Collection[str], encodes_all: bool = True) -> Shaping | None:
    """What the steps after the placeholder do with the `cached` features, or None if only tf.data can do it.

    `encodes_all` says that the inputs and targets are still text when the last step before the placeholder gets them.
    """
    if not task.supports_caching or "targets" not in cached:
        return None
    later = list(task.preprocessors[task._cache_step_idx + 1 :])
    if not later:
        return _shaping(task, "whole documents", cached)
    if later == [preprocessors.split_tokens] and "inputs" not in cached and not gin.get_bindings(later[0]):
        return _shaping(task, "split documents", cached)
    if later not in ([APPEND_EOS], [APPEND_EOS_AFTER_TRIM]) or LOSS_MASK in cached:
        return None
    ends = {name: x.vocabulary.eos_id for name, x in task.output_features.items() if name in _IN_ROWS and x.add_eos}
    keeps_eos = later == [APPEND_EOS_AFTER_TRIM]
    if not any(map(adds_eos, task.preprocessors)):
        return _shaping(task, "whole documents", cached, keeps_eos, appended={x: ends[x] for x in ends if x in cached})
    # After any other step, there is no knowing which texts still have their EOS.
    last_cached = task.preprocessors[task._cache_step_idx - 1]
    is_ended = encodes_all and function_of(last_cached)[0] is preprocessors.tokenize and adds_eos(last_cached)
    return _shaping(task, "whole documents", cached, keeps_eos) if is_ended else None


def shaping_of_draws(task: seqio.Task, cached: Collection[str], is_random: bool) -> Shaping:
    keeps_eos = list(task.preprocessors[-1:]) == [APPEND_EOS_AFTER_TRIM]
    return _shaping(task, "draws", cached, keeps_eos, options={"is_random": is_random})


def _shaping(
    task: seqio.Task, kind: ShapingKind, cached: Collection[str], keeps_eos: bool = False, **fields: Any
) -> Shaping:
    """With `keeps_eos`, a truncated text still ends in EOS. SeqIO's own truncation cuts that off."""
    features = {
        name: Feature(keeps_eos and feature.add_eos)
        for name, feature in task.output_features.items()
        if name in _IN_ROWS and name in cached
    }
    features |= {LOSS_MASK: loss_mask("int32")} if LOSS_MASK in cached else {}
    plain = Shaping("seqio.Task", kind, options={}, features=features, too_long="truncate", lacks_bos=False)
    return dataclasses.replace(plain, **fields)
