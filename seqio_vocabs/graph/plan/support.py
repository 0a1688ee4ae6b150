"""Decides whether the graph engine runs a tokenizer exactly."""

import warnings

from seqio_vocabs.core.errors import UnsupportedError, VocabularyError
from seqio_vocabs.core.spec import BPE, SentencePiece, Spec, Step, Unigram, WordLevel, WordPiece
from seqio_vocabs.core.text import byte_token
from seqio_vocabs.graph.plan.replacements import for_re2
from seqio_vocabs.graph.plan.splits import REWRITERS, compile_pattern, plan_split
from seqio_vocabs.tokenizer.engines import library
from seqio_vocabs.tokenizer.tables import Tables
from seqio_vocabs.tokenizer.token_bytes import token_bytes_of

UNICODE_FORMS = ("NFC", "NFD", "NFKC", "NFKD")
CHARACTER_MAPS = ("Lowercase", "StripAccents", "Nmt")
_NORMALIZERS = (*UNICODE_FORMS, *CHARACTER_MAPS, "BertNormalizer", "Precompiled", "Prepend", "Replace", "Strip")
_MAX_MERGES = (1 << 20) - 1


def refusal_of(tables: Tables) -> str | None:
    """The part of a tokenizer that the graph engine can't run exactly."""
    try:
        _check_support(tables.spec)
    except UnsupportedError as error:
        return error.cause
    except (LookupError, TypeError, AttributeError) as error:
        raise VocabularyError(
            f"A component of the tokenizer lacks a setting or has a wrong one ({error!r}).", "Download it again."
        ) from None
    return None


def choose_engine(tables: Tables, engine: str, name: str) -> str:
    """The engine to take when a user asks for `engine`: that one, or "python" where "auto" can't have the graph."""
    refusal = None if engine == "python" else tables.shared(refusal_of)
    if refusal and engine == "graph":
        raise UnsupportedError(
            f"{name}: the graph engine can't run {refusal} exactly.", "Pass engine='python'.", {"engine": "python"}
        )
    if refusal:
        warnings.warn(
            f"{name}: the graph engine can't run {refusal} exactly, so the python engine runs it, which works in "
            "neither tf.data service nor a SavedModel. Pass engine='python' to silence this warning.",
            stacklevel=5,
        )
    return "python" if refusal else engine


def _check_support(spec: Spec) -> None:
    """Raises UnsupportedError, whose cause is the name of the part that can't run."""
    if isinstance(spec.model, SentencePiece):
        return
    for step in spec.normalizers:
        if step.kind not in _NORMALIZERS:
            raise UnsupportedError(f"the normalizer {step.kind}")
        pattern = step["pattern"] if step.kind == "Replace" else None
        if pattern and not for_re2(pattern) and (pattern.syntax != "literal" or not pattern.text):
            compile_pattern(pattern, spec.library)
    for index, step in enumerate(spec.splitters):
        if step.kind not in REWRITERS:
            plan_split(step, spec.library)
        elif step.settings.get("prepend_scheme") == "first" and (index or any(map(_can_delete, spec.normalizers))):
            # The library then asks whether the word lay at offset 0 of the original text.
            raise UnsupportedError("Metaspace with prepend_scheme 'first' after a step that drops or splits text")
    _check_added_tokens(spec)
    token_bytes_of(spec)
    match spec.model:
        case BPE():
            _check_bpe(spec.model)
        case Unigram(unk_token=unk) | WordPiece(unk_token=unk) | WordLevel(unk_token=unk):
            if unk not in spec.model.vocab:
                raise UnsupportedError(f"a {type(spec.model).__name__} model without its unknown token")


def _check_added_tokens(spec: Spec) -> None:
    """Among the spaces that `rstrip` took, tokenizers 0.23 drops a token of spaces with `lstrip`, or panics."""
    stripping = {token.normalized for token in spec.added if token.rstrip}
    for token in spec.added:
        if not library.COMPILES and token.lstrip and token.content.isspace() and token.normalized in stripping:
            raise UnsupportedError(f"the added token {token.content!r} with lstrip, beside one with rstrip")


def _can_delete(normalizer: Step) -> bool:
    if normalizer.kind == "Replace":
        return (
            not normalizer["content"]
            or normalizer["pattern"].syntax != "literal"
            or len(normalizer["pattern"].text) > 1
        )
    if normalizer.kind == "Strip":
        return normalizer["strip_left"]
    return normalizer.kind in ("Precompiled", "BertNormalizer", "Nmt", "StripAccents")


def _check_bpe(model: BPE) -> None:
    if model.continuing_subword_prefix or model.end_of_word_suffix:
        raise UnsupportedError("BPE with a continuing_subword_prefix or an end_of_word_suffix")
    if len(model.merges) > _MAX_MERGES:
        raise UnsupportedError(f"BPE with over {_MAX_MERGES:,} merges")
    if model.unk_token is not None and model.unk_token not in model.vocab:
        raise UnsupportedError("BPE without its unknown token")
    stand_ins = {model.unk_token}
    if model.byte_fallback:
        needed = [
            byte for byte in range(0xF5) if byte not in (0xC0, 0xC1) and (byte > 127 or chr(byte) not in model.vocab)
        ]
        if model.byte_level or not all(byte_token(byte) in model.vocab for byte in needed):
            raise UnsupportedError("byte_fallback without a token for every byte")
        stand_ins |= set(map(byte_token, range(256)))
    if stand_ins != {None} and any(not stand_ins.isdisjoint(merge) for merge in model.merges):
        raise UnsupportedError("BPE that merges its unknown token or its byte tokens")
