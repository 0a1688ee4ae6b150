"""Writes a Spec as tokenizer.json in format 1.0, which every version of tokenizers reads."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

from seqio_vocabs.core.errors import UnsupportedError
from seqio_vocabs.core.spec import BPE, AddedToken, Pattern, Slot, Spec, Step, Unigram, WordLevel, WordPiece
from seqio_vocabs.tokenizer.formats import regexes
from seqio_vocabs.tokenizer.formats.huggingface import ADDED_TOKEN_FLAGS, Json, split_before

_BYTE_LEVEL = {"add_prefix_space": False, "trim_offsets": False, "use_regex": False}


def write(spec: Spec) -> Json:
    return {
        "version": "1.0",
        "truncation": None,
        "padding": None,
        "added_tokens": [write_added_token(token) for token in spec.added],
        "normalizer": _sequence(spec.normalizers, "normalizers"),
        "pre_tokenizer": _sequence(list(_pre_tokenizers(spec)), "pretokenizers"),
        "post_processor": _template(spec),
        "decoder": None if spec.decoders is None else _sequence(spec.decoders, "decoders"),
        "model": _model(spec),
    }


def write_added_token(token: AddedToken) -> Json:
    return {"id": token.id, "content": token.content, **{flag: getattr(token, flag) for flag in ADDED_TOKEN_FLAGS}}


def _sequence(steps: Sequence[Step], members: str) -> Json | None:
    written = [_component(step) for step in steps]
    return {"type": "Sequence", members: written} if len(written) > 1 else next(iter(written), None)


def _component(step: Step) -> Json:
    settings = dict(step.settings)
    if pattern := settings.get("pattern"):
        if pattern.syntax == "fancy_regex":
            raise UnsupportedError(
                f"tokenizer.json 1.0 would read the pattern {pattern.text!r} differently.",
                "Write it without ^, $, \\w, \\b, \\U, flags, named groups and operations on classes.",
            )
        settings["pattern"] = {"String" if pattern.syntax == "literal" else "Regex": pattern.text}
    if step.kind == "ByteLevel":
        settings = _BYTE_LEVEL | settings
    return {"type": step.kind, **settings}


def _pre_tokenizers(spec: Spec) -> Iterator[Step]:
    """Puts together again what format 1.0 has as one component."""
    steps = list(spec.splitters)
    last = []
    if isinstance(spec.model, BPE) and spec.model.byte_level:
        settings = {}
        for name, step in (
            ("use_regex", regexes.split(Pattern(regexes.GPT2))),
            ("add_prefix_space", Step("PrefixSpace")),
        ):
            settings[name] = steps[-1:] == [step]
            steps = steps[:-1] if settings[name] else steps
        last = [Step("ByteLevel", settings)]
    while steps:
        step = steps.pop(0)
        if step.kind == "Metaspace":
            splits = steps[:1] == [split_before(step["replacement"])]
            steps = steps[1:] if splits else steps
            step = Step("Metaspace", {**step.settings, "split": splits})
        elif step.kind == "PrefixSpace" or " " in step.kind:
            raise UnsupportedError(
                f"The tokenizer.json format 1.0 can't express this {step.kind}.", "Use tokenizers 1.0."
            )
        yield step
    yield from last


def _template(spec: Spec) -> Json | None:
    special: Json = {}

    def entry(slot: Slot) -> Json:
        if isinstance(slot.content, str):
            return {"Sequence": {"id": slot.content, "type_id": slot.type_id}}
        tokens = [str(spec.tokens[id]) for id in slot.content]
        name = "".join(tokens)
        special[name] = {"id": name, "ids": list(slot.content), "tokens": tokens}
        return {"SpecialToken": {"id": name, "type_id": slot.type_id}}

    single, pair = list(map(entry, spec.single_template)), list(map(entry, spec.pair_template))
    return (
        {"type": "TemplateProcessing", "single": single, "pair": pair, "special_tokens": special} if special else None
    )


def _model(spec: Spec) -> Json:
    model = spec.model
    assert isinstance(model, BPE | Unigram | WordPiece | WordLevel)
    # The library ignores the id of an added token that the model lacks, and counts on from the model's size.
    listed = spec.tokens if None in spec.tokens else spec.tokens[: max(model.vocab.values()) + 1]
    if isinstance(model, Unigram):
        return {
            "type": "Unigram",
            "unk_id": None if model.unk_token is None else model.vocab[model.unk_token],
            "vocab": [[token or "", model.scores.get(token or "", 0.0)] for token in listed],
            "byte_fallback": model.byte_fallback,
        }
    fields: dict[str, Any] = {field.name: getattr(model, field.name) for field in dataclasses.fields(model)}
    fields["vocab"] = {token: id for id, token in enumerate(listed) if token is not None}
    if isinstance(model, BPE):
        del fields["byte_level"]
        fields |= {name: fields[name] or None for name in ("continuing_subword_prefix", "end_of_word_suffix")}
    return {"type": type(model).__name__, **fields}
