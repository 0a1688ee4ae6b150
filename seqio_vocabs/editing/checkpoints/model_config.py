"""Renumbers the ids in transformers' config.json and generation_config.json."""

import copy
import re
from collections.abc import Mapping
from typing import Any

from seqio_vocabs.core.errors import UnsupportedError, VocabularyError
from seqio_vocabs.editing.checkpoints.base import ArrayChange
from seqio_vocabs.editing.embeddings import same_tokens

_HOLDS_IDS = re.compile(r"\w+_token_(ids?|index)|(begin_)?suppress_tokens|(bad|force)_words_ids")
# Such as Gemma 4's second table and ChatGLM's padded_vocab_size, but not BERT's token types.
_HOLDS_SIZE = re.compile(r"(?!type_)\w*vocab_size\w*|n_vocab")
_PER_LAYER_SIZE = "vocab_size_per_layer_input"
# Where a model that also sees or hears keeps the settings of its language model.
_TEXT_SECTIONS = ("text_config", "llm_config", "language_config")
# Tables that mix ids with other numbers.
_CANT_BE_MOVED = ("forced_decoder_ids", "sequence_bias", "lang_to_id", "task_to_id")
# These number their positions from pad_token_id on, so with another the position embeddings would shift.
_COUNTS_FROM_PAD = re.compile(r"roberta|camembert|longformer|mpnet|m2m_100|nllb|xglm|data2vec|esm|luke|xmod|ibert")


def with_defaults(config: dict[str, Any], change: ArrayChange, rows: Mapping[str, int]) -> dict[str, Any]:
    """A model's config.json, with what is about to change spelled out where it was left to its class's default.

    `rows` has the length of each carried array's axis over the ids.
    """
    if len(set(rows.values())) > 1:
        listed = ", ".join(f"{name} has {count:,}" for name, count in sorted(rows.items()))
        raise UnsupportedError(
            f"The arrays with a row for each id differ in their rows ({listed}), so no one vocab_size would fit them "
            "afterwards.",
            "Carry them one by one with carry_embedding.",
        )
    config = copy.deepcopy(config)
    text = next((config[name] for name in _TEXT_SECTIONS if isinstance(config.get(name), dict)), config)
    for count in set(rows.values()):
        sizes = {key: value for key, value in (config | text).items() if _HOLDS_SIZE.fullmatch(key)}
        if sizes and not any(size in (count, change.old.vocab_size) for size in sizes.values()):
            raise VocabularyError(
                f"config.json has {', '.join(f'{key} {size}' for key, size in sizes.items())}, and the weights have "
                f"{count:,} rows.",
                "Check that the config and the weights belong to the same model.",
            )
        # A section of its own has its own defaults, whatever is said above it.
        if not any(_HOLDS_SIZE.fullmatch(key) and key != _PER_LAYER_SIZE for key in text):
            text["vocab_size"] = count
        if any("embed_tokens_per_layer" in name for name in rows):
            text.setdefault(_PER_LAYER_SIZE, count)
    for key, role in ((f"{role}_token_id", f"{role}_id") for role in ("pad", "bos", "eos")):
        if getattr(change.old, role) not in (None, getattr(change.new, role)):
            text.setdefault(key, config.get(key, getattr(change.old, role)))
    return config


def carry_config(
    config: dict[str, Any], change: ArrayChange, rows: Mapping[str, int], file: str
) -> tuple[dict[str, Any], list[str]]:
    """The new config, and each change in words."""
    old, new = change.old, change.new
    old_sizes = {old.vocab_size, old.embedding_size, *rows.values()}
    moved = {old_id: id for id, old_id in same_tokens(old, new, by_role=False).items()}
    changes = []

    def renumbered(key: str, value: Any) -> Any:
        if isinstance(value, list):
            return [renumbered(key, item) for item in value]
        if not isinstance(value, int) or not 0 <= value < max(old_sizes):
            return value
        if value >= old.vocab_size:
            if new.vocab_size <= value < new.embedding_size:  # It stays among the spare rows, which keep their values.
                return value
            raise VocabularyError(
                f"{file} has {key} {value}, but the old vocabulary has only {old.vocab_size:,} ids.",
                "Name the tokenizer that has all the model's tokens with --old, or add them with --old_options.",
            )
        if value not in moved:
            raise VocabularyError(
                f"{file} has {key} {value}, the token {old.id_to_token(value)!r}, which the new vocabulary lacks.",
                "Add it with extra_tokens.",
            )
        return moved[value]

    def carried(key: str, value: Any) -> Any:
        role = key.removesuffix("_token_id")
        if role in ("pad", "bos", "eos") and (new_id := getattr(new, f"{role}_id")) is not None:
            old_id = getattr(old, f"{role}_id")
            if value is not None and value == old_id:
                return new_id
            # Chat models list every token that stops generation.
            if isinstance(value, list) and old_id in value:
                return list(dict.fromkeys([*renumbered(key, value), new_id]))
        if _HOLDS_SIZE.fullmatch(key) and isinstance(value, int) and value in old_sizes:
            return new.embedding_size
        if key in _CANT_BE_MOVED and value and any(moved.get(id) != id for id in range(old.vocab_size)):
            raise UnsupportedError(
                f"{file} has {key}, whose ids can't be renumbered.",
                "Only add tokens to this vocabulary, and leave its ids where they are.",
            )
        return renumbered(key, value) if _HOLDS_IDS.fullmatch(key) else value

    def walk(section: dict[str, Any]) -> dict[str, Any]:
        result = {}
        for key, value in section.items():
            is_section = isinstance(value, dict) and key not in _CANT_BE_MOVED
            result[key] = walk(value) if is_section else carried(key, value)
            if not is_section and result[key] != value:
                changes.append(f"{key} {value} to {result[key]}")
        kind = str(section.get("model_type"))
        if _COUNTS_FROM_PAD.search(kind) and result.get("pad_token_id") != section.get("pad_token_id"):
            raise UnsupportedError(
                f"A {kind} model counts its positions from pad_token_id, so its pad token can't move.",
                "Leave t5_start_tokens and pad_token out.",
            )
        return result

    return walk(config), changes
