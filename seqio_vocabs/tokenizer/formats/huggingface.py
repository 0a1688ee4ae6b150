"""Reads tokenizer.json, format 1.0 or 2.0. Both give the same Spec for the same tokenizer."""

import dataclasses
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from seqio_vocabs.core.errors import UnsupportedError, VocabularyError
from seqio_vocabs.core.spec import (
    BPE,
    AddedToken,
    Pattern,
    Roles,
    Slot,
    Spec,
    Step,
    Unigram,
    WordLevel,
    WordPiece,
    list_tokens,
)
from seqio_vocabs.tokenizer.formats import regexes
from seqio_vocabs.tokenizer.formats.files import TokenizerFiles

Json = dict[str, Any]
MAX_IDS = 1 << 21
ADDED_TOKEN_FLAGS = ("special", "lstrip", "rstrip", "single_word", "normalized")


def read(files: TokenizerFiles) -> Spec:
    document = files.json(files.name)
    if document.get("version", "1.0") not in ("1.0", "2.0"):
        raise VocabularyError(f"{files.path} has format {document['version']!r}; 1.0 and 2.0 are known.", "Upgrade.")
    splitters = list(_splitters(document))
    byte_level = bool(splitters) and splitters[-1].kind == "ByteLevel" and "merges" in document["model"]
    model = _model(document["model"], byte_level, files.path)
    check_ids(model.vocab.values(), files.path)
    listed = document["model"]["vocab"]
    tokens = [token for token, _ in listed] if isinstance(listed, list) else list_tokens(model.vocab)
    if isinstance(listed, dict) and len(set(listed.values())) < len(listed):
        raise VocabularyError(f"{files.path} is damaged: two tokens share an id.", "Download it again.")
    added = _added_tokens(document.get("added_tokens") or [], model.vocab, tokens)
    check_ids((token.id for token in added), files.path)
    spec = Spec(
        "tokenizers",
        tokens,
        model,
        normalizers=tuple(_steps(document.get("normalizer"), "normalizers")),
        splitters=tuple(splitters[:-1] if byte_level else splitters),
        decoders=tuple(_steps(document["decoder"], "decoders")) if document.get("decoder") else None,
        native=files.main,
    ).with_added(added)
    named = {"unk_token": model.unk_token, **(document.get("role_to_token") or {})}
    roles = Roles(*(spec.ids.get(name) if (name := named.get(f"{role}_token")) else None for role in Roles._fields))
    spec = dataclasses.replace(spec, roles=roles)
    for processor in _steps(document.get("post_processor"), "processors"):
        spec = _with_template(spec, processor)
    slots = spec.single_template + spec.pair_template
    for id in (id for slot in slots if not isinstance(slot.content, str) for id in slot.content):
        if not 0 <= id < len(spec.tokens):
            raise ValueError(f"the template names id {id}, which no token has")
    return spec


def check_ids(ids: Iterable[int], path: str) -> None:
    for id in ids:
        if type(id) is not int or not 0 <= id < MAX_IDS:
            raise VocabularyError(f"{path} is damaged: {id!r} isn't an id below {MAX_IDS:,}.", "Download it again.")


def read_added_token(id: int, entry: Json) -> AddedToken:
    if not isinstance(entry["content"], str):
        raise TypeError(f"added token {id} has no text")
    flags: Json = {flag: bool(entry.get(flag)) for flag in ADDED_TOKEN_FLAGS}
    return AddedToken(id, entry["content"], **flags)


def _added_tokens(entries: list[Json], vocab: Mapping[str, int], tokens: list[str | None]) -> list[AddedToken]:
    entries = list({entry["content"]: entry for entry in entries if entry["content"]}.values())
    new = {entry["content"]: entry["id"] for entry in entries if entry["content"] not in vocab}
    # tokenizers 1.0 saves placeholder ids for tokens added since loading, and numbers them when it compiles.
    if len(set(new.values())) < len(new) or any(0 <= id < len(tokens) and tokens[id] for id in new.values()):
        new = {content: len(tokens) + index for index, content in enumerate(new)}
    return [read_added_token(new[e["content"]] if e["content"] in new else vocab[e["content"]], e) for e in entries]


def _model(model: Json, byte_level: bool, path: str) -> BPE | Unigram | WordPiece | WordLevel:
    vocab, unk_token = model["vocab"], model.get("unk_token")
    # Old files name no type.
    by_fields = {"merges": "BPE", "unk_id": "Unigram", "max_input_chars_per_word": "WordPiece"}
    kind = model.get("type") or next((kind for field, kind in by_fields.items() if field in model), "WordLevel")
    if kind == "Unigram":
        return Unigram(
            {token: id for id, (token, _) in enumerate(vocab)},
            {token: float(score) for token, score in vocab},
            None if model.get("unk_id") is None else vocab[model["unk_id"]][0],
            bool(model.get("byte_fallback")),
        )
    if kind == "BPE":
        if model.get("dropout"):
            raise UnsupportedError(f"{path} has BPE dropout, so its ids are random.", 'Set "dropout" to null in it.')
        prefix = model.get("continuing_subword_prefix") or ""
        return BPE(
            vocab,
            read_merges(model["merges"], vocab, path, prefix),
            byte_level=byte_level or bool(model.get("byte_level")),
            ignore_merges=bool(model.get("ignore_merges")),
            byte_fallback=bool(model.get("byte_fallback")),
            fuse_unk=bool(model.get("fuse_unk")),
            unk_token=unk_token,
            continuing_subword_prefix=prefix,
            end_of_word_suffix=model.get("end_of_word_suffix") or "",
        )
    if kind == "WordPiece":
        return WordPiece(
            vocab, model["unk_token"], model["continuing_subword_prefix"], int(model["max_input_chars_per_word"])
        )
    if kind == "WordLevel":
        return WordLevel(vocab, model["unk_token"])
    raise UnsupportedError(
        f"{path} has a model of unknown type {kind!r}.",
        "Load it with its own library, and wrap that object in PythonVocabulary.",
    )


def read_merges(entries: Iterable[Any], vocab: Mapping[str, int], path: str, prefix: str = "") -> list[tuple[str, str]]:
    merges = []
    for number, entry in enumerate(entries, 1):
        pair = entry.split(" ") if isinstance(entry, str) else entry
        if len(pair) != 2 or not (pair[0] in vocab and pair[1] in vocab and pair[0] + pair[1][len(prefix) :] in vocab):
            raise VocabularyError(
                f"{path}, merge {number}: {entry!r} doesn't fit the vocabulary.", "Download it again."
            )
        merges.append((pair[0], pair[1]))
    return merges


def _steps(component: Json | None, members: str) -> Iterator[Step]:
    if component is None:
        return
    settings = dict(component)
    kind = str(settings.pop("type"))
    if kind == "Sequence":
        for member in settings[members]:
            yield from _steps(member, members)
        return
    if "pattern" in settings:
        settings["pattern"] = _pattern(settings["pattern"])
    if kind == "Metaspace":
        scheme = settings.get("prepend_scheme") or settings.get("prepend") or "always"
        settings["prepend_scheme"] = "never" if settings.get("add_prefix_space") is False else scheme
    yield Step(kind, settings)


def _pattern(pattern: Json) -> Pattern:
    if "String" in pattern:
        return Pattern(pattern["String"], "literal")
    regex = pattern["Regex"]
    if isinstance(regex, str):
        return Pattern(regex)
    return Pattern(regex["pattern"]) if regex["syntax"] == "oniguruma" else regexes.from_fancy_regex(regex["pattern"])


def _splitters(document: Json) -> Iterator[Step]:
    """Takes each pre-tokenizer apart into steps that do one thing."""
    steps = [*_steps(document.get("piece_normalizer"), "piece_normalizers")]
    pre_tokenizers = [*_steps(document.get("pre_tokenizer"), "pretokenizers")]
    for step in steps:
        if step.kind != "Metaspace":
            yield step
            continue
        if step.settings.get("whitespace_match") == "any_unicode":
            # Format 2.0's way to write WhitespaceSplit before Metaspace.
            if step["prepend_scheme"] != "always" or pre_tokenizers[:1] != [split_before(step["replacement"])]:
                yield Step("Metaspace with whitespace_match=any_unicode", step.settings)
                continue
            yield Step("WhitespaceSplit")
        yield metaspace(step["replacement"], step["prepend_scheme"])
    for step in pre_tokenizers:
        if step.kind == "Metaspace":
            yield metaspace(step["replacement"], step["prepend_scheme"])
            if step.settings.get("split", True):
                yield split_before(step["replacement"])
        elif step.kind == "ByteLevel":
            if step.settings.get("add_prefix_space", True):
                yield Step("PrefixSpace")
            if step.settings.get("use_regex", True):
                yield regexes.split(Pattern(regexes.GPT2))
            yield Step("ByteLevel")
        elif step.kind == "Split":
            yield regexes.split(
                step["pattern"], step.settings.get("behavior", "Isolated"), bool(step.settings.get("invert"))
            )
        else:
            yield step


def metaspace(replacement: str, prepend_scheme: str) -> Step:
    return Step("Metaspace", {"replacement": replacement, "prepend_scheme": prepend_scheme})


def split_before(mark: str) -> Step:
    return regexes.split(Pattern(mark, "literal"), "MergedWithNext")


def with_cls_and_sep(spec: Spec, cls: int, sep: int, roberta: bool = False) -> Spec:
    single = (Slot((cls,)), Slot("A"), Slot((sep,)))
    second = (Slot((sep,)), Slot("B"), Slot((sep,))) if roberta else (Slot("B", 1), Slot((sep,), 1))
    return dataclasses.replace(spec, single_template=single, pair_template=single + second)


def _with_template(spec: Spec, processor: Step) -> Spec:
    if processor.kind in ("BertProcessing", "RobertaProcessing"):
        return with_cls_and_sep(spec, processor["cls"][1], processor["sep"][1], processor.kind == "RobertaProcessing")
    if processor.kind != "TemplateProcessing":
        return spec

    def slot(entry: Json) -> Slot:
        if "Sequence" in entry:
            return Slot(entry["Sequence"]["id"], entry["Sequence"]["type_id"])
        if "SpecialToken" in entry:
            token = entry["SpecialToken"]
            entry = {**token, "ids": processor["special_tokens"][token["id"]]["ids"]}
        return Slot(entry.get("seq") or tuple(entry["ids"]), entry.get("type_id", 0))

    single, pair = (tuple(map(slot, processor.settings.get(name) or ())) for name in ("single", "pair"))
    return dataclasses.replace(
        spec, single_template=single or spec.single_template, pair_template=pair or spec.pair_template
    )
