"""The split patterns of well-known tokenizers, written so that Oniguruma and fancy-regex read them alike."""

import re

from seqio_vocabs.core.spec import Pattern, Step

_CONTRACTION = "'s|'t|'re|'ve|'m|'ll|'d"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_SIGNS = r" ?[^\s\p{L}\p{N}]+"
_SPACES = r"\s+(?!\S)|\s+"

GPT2 = rf"{_CONTRACTION}| ?\p{{L}}+| ?\p{{N}}+|{_SIGNS}|{_SPACES}"
LLAMA3 = rf"(?i:{_CONTRACTION})|{_LEAD}\p{{L}}+|\p{{N}}{{1,3}}|{_SIGNS}[\r\n]*|\s*[\r\n]+|{_SPACES}"
QWEN2 = LLAMA3.replace("{1,3}", "")
CL100K = LLAMA3.replace(r"|\s*[\r\n]+", r"|\s++\z|\s*[\r\n]+")
O200K = (
    rf"{_LEAD}{_UPPER}*{_LOWER}+(?i:{_CONTRACTION})?|{_LEAD}{_UPPER}+{_LOWER}*(?i:{_CONTRACTION})?"
    rf"|\p{{N}}{{1,3}}|{_SIGNS}[\r\n/]*|\s*[\r\n]+|{_SPACES}"
)

_READ_DIFFERENTLY = re.compile(
    r"""
      \$ | (?<![\[\\])\^                         # anchors
    | \d\}[+?]                                   # possessive and lazy counts
    | \\[wWbBhH<>U] | \\u\{ | \\[pP]\{[^}]*[=:]  # escapes
    | \(\?(?!-?i[:)])[-A-Za-z] | (?!\A)\(\?-?i\) # named groups, and flags but for i on a group or the whole
    | \[: | \[(?:\\.|[^\]\\])*(?:--|~~)          # POSIX classes, and operations on classes
    """,
    re.VERBOSE,
)


def from_fancy_regex(text: str) -> Pattern:
    """Rewrites a fancy-regex pattern to read the same in Oniguruma, where that is possible."""
    # At the end of an alternative a possessive count is a plain one, and `$` is the end of the text.
    portable = re.sub(r"(?<=\d\})\+(?=\||$)", "", text)
    portable = re.sub(r"(?<=\\s\+)(\+?)\$(?=\||$)", r"\1\\z", portable)
    # Oniguruma reads `\pL` as two letters.
    portable = re.sub(r"\\\\|(\\[pP])([A-Z])", lambda m: f"{m[1]}{{{m[2]}}}" if m[1] else m[0], portable)
    return Pattern(text, "fancy_regex") if _READ_DIFFERENTLY.search(portable) else Pattern(portable)


def split(pattern: Pattern, behavior: str = "Isolated", invert: bool = False) -> Step:
    return Step("Split", {"pattern": pattern, "behavior": behavior, "invert": invert})
