"""Asks a source library what its regex classes, normalizers and splitters do with each character."""

import re
import unicodedata
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import regex
import tiktoken

from seqio_vocabs.core.once import once
from seqio_vocabs.core.spec import BPE, Pattern, Spec, Step, WordLevel
from seqio_vocabs.core.text import BYTE_ALPHABET
from seqio_vocabs.tokenizer.charsets import CODE_POINTS, CharSet, characters, code_points
from seqio_vocabs.tokenizer.engines import library
from seqio_vocabs.tokenizer.engines.base import library_errors
from seqio_vocabs.tokenizer.formats import huggingface_writer

# Elsewhere a plane is alike from its first code point to its last two, which are noncharacters.
_VARIED = np.flatnonzero(
    np.bincount(np.r_[:0xD800, 0xE000:0x34000, 0xE0000:0xE0200, :CODE_POINTS:0x10000, 0xFFFE:CODE_POINTS:0x10000])
)
_NAMES_HIGH_CODE_POINTS = re.compile(r"\\[xuU]\{?[0-9a-fA-F]{5}|[\U00030000-\U0010ffff]")
# No normalizer changes or makes this hexagram.
_SEPARATOR = "\u4dc0"

WHITESPACE = CharSet.of(
    "\t\n\v\f\r \x85\xa0\u1680\u2028\u2029\u202f\u205f\u3000" + "".join(map(chr, range(0x2000, 0x200B)))
)
# `\w` of Rust's regex crate, which differs from Oniguruma's.
WORD_CHARACTER = r"[\p{Alphabetic}\p{M}\p{Nd}\p{Pc}\x{200C}\x{200D}]"


def normalizer(source: str, steps: Sequence[Step]) -> Callable[[str], str]:
    """The function that `steps` are in library `source`."""
    if not steps:
        return str
    if source == "tiktoken":
        return lambda text: unicodedata.normalize("NFC", text)
    vocab = {letter: byte for byte, letter in enumerate(BYTE_ALPHABET)}
    spec = Spec("tokenizers", list(vocab), BPE(vocab, [], byte_level=True), normalizers=tuple(steps))
    tokenizer = _load(spec)
    if library.COMPILES:  # 1.0 shows normalized text only through its ids.
        return lambda text: np.asarray(tokenizer.encode([text])[0], np.uint8).tobytes().decode()
    return tokenizer.native.normalizer.normalize_str


def _load(spec: Spec) -> library.LibraryTokenizer:
    with library_errors("tokenizers", "Check the tokenizer's file, or try another version of tokenizers."):
        return library.LibraryTokenizer(huggingface_writer.write(spec))


def normalize_each(normalize: Callable[[str], str], texts: Sequence[str]) -> list[str]:
    return normalize(_SEPARATOR.join(texts)).split(_SEPARATOR)


def probed_characters(below: int = CODE_POINTS) -> list[str]:
    return list(characters(_VARIED[_VARIED < below]).replace(_SEPARATOR, ""))  # noqa: SIM300


def character_map(step: Step) -> dict[str, str]:
    """The characters that a normalizer changes, for one that treats each by itself."""
    normalize = normalizer("tokenizers", [step])
    probed = probed_characters()
    changed = {old: new for old, new in zip(probed, normalize_each(normalize, probed), strict=True) if old != new}
    for start, end in zip(_VARIED.tolist(), [*_VARIED[1:].tolist(), CODE_POINTS], strict=True):
        if end - start > 1 and start > 0xFFFF and chr(start) in changed:
            changed |= dict.fromkeys(map(chr, range(start, end)), changed[chr(start)])
    return changed


@once
def matching(source: str, atom: str) -> CharSet:
    """The characters that a regex for one character matches in library `source`."""
    if _NAMES_HIGH_CODE_POINTS.search(atom):
        points = np.r_[:0xD800, 0xE000:CODE_POINTS]
    else:
        # Only the long s and the Kelvin sign fold to ASCII letters.
        points = _VARIED[:0x2200] if re.fullmatch(r"\(\?i:([a-zA-Z]|\[[a-zA-Z-]+\])\)", atom) else _VARIED
    text = characters(points)
    if source == "regex":
        member = np.isin(points, code_points("".join(regex.findall(f"(?V1){atom}", text))))
    elif source == "tiktoken":
        ranks = {bytes([byte]): byte for byte in range(256)}
        with library_errors("tiktoken", "Check the pattern."):
            encoding = tiktoken.Encoding("probe", pat_str=f"(?:{atom})+", mergeable_ranks=ranks, special_tokens={})
        member = np.isin(points, code_points(bytes(encoding.encode_ordinary(text)).decode()))
    else:
        delete = Step("Replace", {"pattern": Pattern(f"(?:{atom})+"), "content": ""})
        member = ~np.isin(points, code_points(normalizer(source, [delete])(text)))
    return CharSet(points[np.diff(member, prepend=False)])


@once
def isolated_by(kind: str) -> CharSet:
    """The characters that Digits, Punctuation or BertPreTokenizer makes words of."""
    settings: dict[str, Any] = {"Digits": {"individual_digits": True}, "Punctuation": {"behavior": "Isolated"}}
    vocab = {"a": 0, "?!?": 1}
    spec = Spec("tokenizers", list(vocab), WordLevel(vocab, "?!?"), splitters=(Step(kind, settings.get(kind, {})),))
    points = _VARIED[_VARIED < 0x20000]
    candidates = characters(points[~matching("tokenizers", r"[\p{L}\p{Co}]").holds(points)])
    rows = _load(spec).encode([f"a{candidate}a" for candidate in candidates])
    return CharSet.of("".join(candidate for candidate, row in zip(candidates, rows, strict=True) if len(row) == 3))
