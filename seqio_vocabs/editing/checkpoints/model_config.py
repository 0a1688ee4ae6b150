"""Renumbers the ids in transformers' config.json and generation_config.json."""

import re
from typing import Any

from seqio_vocabs.core.errors import UnsupportedError, VocabularyError
from seqio_vocabs.editing.checkpoints.base import Change
from seqio_vocabs.editing.embeddings import same_tokens

_HOLDS_IDS = re.compile(r"\w+_token_(ids?|index)|(begin_)?suppress_tokens|(bad|force)_words_ids")
# Tables that mix ids with other numbers.
_CANT_BE_MOVED = ("forced_decoder_ids", "sequence_bias", "lang_to_id", "task_to_id")
# These number their positions from pad_token_id on, so with another the position embeddings would shift.
_COUNTS_FROM_PAD = re.compile(r"roberta|camembert|longformer|mpnet|m2m_100|nllb|xglm|data2vec|esm|luke|xmod|ibert")


def carry_config(config: dict[str, Any], change: Change, file: str) -> tuple[dict[str, Any], list[str]]:
    """The new config, and each change in words."""
    old, new = change.old, change.new
    moved = {old_id: id for id, old_id in same_tokens(old, new, by_role=False).items()}
    changes = []

    def renumbered(key: str, value: Any) -> Any:
        if isinstance(value, list):
            return [renumbered(key, item) for item in value]
        if not isinstance(value, int) or not 0 <= value < old.vocab_size:
            return value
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
        if key == "vocab_size" and value in (old.vocab_size, old.embedding_size):
            return new.embedding_size
        if key in _CANT_BE_MOVED and value and any(moved.get(id) != id for id in range(old.vocab_size)):
            raise UnsupportedError(f"{file} has {key}, whose ids can't be renumbered.", "Only extend this vocabulary.")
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
