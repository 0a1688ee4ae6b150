"""Writes a carried model's tokenizer, so that transformers prepares a text with it as it did with the old one.

The model's own tokenizer class would rebuild the tokenizer from its vocabulary, so the new folder can't name it. What
that class did unasked has to be spelled out.
"""

import dataclasses
import json
import os
import warnings
from typing import Any

from seqio_vocabs.core import storage
from seqio_vocabs.core.errors import UnsupportedError
from seqio_vocabs.core.spec import Slot, Spec
from seqio_vocabs.editing.checkpoints.base import ArrayChange, write_json
from seqio_vocabs.tokenizer import saving
from seqio_vocabs.tokenizer.tokenizer import Tokenizer

CONFIG = "tokenizer_config.json"
_SETTINGS = ("model_max_length", "padding_side", "truncation_side", "model_input_names")
# Whether a class puts BOS before a text and EOS after it, where its config doesn't say.
_CLASS_ADDS = {"Llama": (True, False), "CodeLlama": (True, False), "Gemma": (True, False), "T5": (False, True)}

PostProcessor = tuple[Slot, ...]


def write_tokenizer(source: str, old_config: dict[str, Any], output: str, change: ArrayChange) -> list[str]:
    """Returns a sentence for each way in which transformers can differ."""
    spec, notes = change.new._portable_spec(), []
    if not _fixed_ids(spec.single_template):
        if templates := _old_templates(source, old_config, spec):
            spec = dataclasses.replace(spec, single_template=templates[0], pair_template=templates[1])
        else:
            notes.append(
                "transformers will put no BOS or EOS around a text, since the old folder's files ask for none."
            )
    with warnings.catch_warnings(action="ignore"):  # They name the hidden folder, and come back as notes.
        notes += saving.save(spec, change.new.parsing(True).encode, output, overwrite=False)
    if not storage.is_file(os.path.join(output, "tokenizer.json")):
        raise UnsupportedError(notes[-1], "Carry the arrays one by one with carry_embedding.")
    written = json.loads(storage.read_bytes(os.path.join(output, CONFIG)))
    config = _class_defaults(spec) | written | {key: old_config[key] for key in _SETTINGS if key in old_config}
    if not change.old._spec.names_bos:
        config["bos_token"] = None
    write_json(output, CONFIG, config)
    if change.old._spec.chat_template and not spec.chat_template:
        notes.append("The new vocabulary has no chat template, though the old one had one.")
    return notes


def _fixed_ids(template: PostProcessor) -> list[int]:
    return [id for slot in template if not isinstance(slot.content, str) for id in slot.content]


def _old_templates(source: str, config: dict[str, Any], new: Spec) -> tuple[PostProcessor, PostProcessor] | None:
    """What transformers put around one text and around a pair, in the new ids. A .model file doesn't say."""
    if storage.exists(path := os.path.join(source, "tokenizer.json")):
        old = Tokenizer.load(path)._spec
        ids = {id: new.find(str(old.tokens[id])) for id in _fixed_ids(old.single_template + old.pair_template)}
        moved = {id: new_id for id, new_id in ids.items() if new_id is not None}
        if len(moved) < len(ids):
            return None
        single, pair = (
            tuple(
                slot
                if isinstance(slot.content, str)
                else slot._replace(content=tuple(map(moved.__getitem__, slot.content)))
                for slot in template
            )
            for template in (old.single_template, old.pair_template)
        )
        return single, pair
    family = str(config.get("tokenizer_class")).partition("Tokenizer")[0]
    if family not in _CLASS_ADDS and not {"add_bos_token", "add_eos_token"} & config.keys():
        return None
    adds_bos, adds_eos = _CLASS_ADDS.get(family, (False, False))
    bos, eos = new.roles.bos, new.roles.eos
    before = [Slot((bos,))] if bos is not None and config.get("add_bos_token", adds_bos) else []
    after = [Slot((eos,))] if eos is not None and config.get("add_eos_token", adds_eos) else []
    first = (*before, Slot("A"), *after)
    return first, first + tuple(Slot("B" if slot.content == "A" else slot.content, 1) for slot in first)


def _class_defaults(spec: Spec) -> dict[str, Any]:
    """The tokens and inputs that the classes of BERT and its like know, and their configs therefore leave out."""
    special = {token.content for token in spec.added if token.special}
    defaults: dict[str, Any] = {"unk_token": "<unk>"} if "<unk>" in special else {}
    ends = _fixed_ids(spec.single_template)
    if len(ends) == 2 and (masks := sorted(special & {"[MASK]", "<mask>"})):
        defaults |= {"cls_token": spec.tokens[ends[0]], "sep_token": spec.tokens[ends[1]], "mask_token": masks[0]}
        if any(slot.type_id for slot in spec.pair_template):
            defaults["model_input_names"] = ["input_ids", "token_type_ids", "attention_mask"]
    return defaults
