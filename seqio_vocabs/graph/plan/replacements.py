"""The patterns of Replace that hold no class of characters, so that RE2 runs them on the text itself."""

import re

from seqio_vocabs.core.spec import Pattern

_CHARACTER = r"(?:[^\\^$.|?*+()\[\]{}]|\\[\\^$.|?*+()\[\]{}])"
_AT_THE_ENDS = re.compile(rf"\\A({_CHARACTER})\|({_CHARACTER})\\z")
_BEFORE_WORDS = re.compile(rf"({_CHARACTER})\(\?=((?:{_CHARACTER}+\|)*{_CHARACTER}+)\)")


def for_re2(pattern: Pattern) -> str | None:
    """A regex whose only group holds what the pattern looks ahead at. A saved SentencePiece model has both kinds."""
    if pattern.syntax == "literal":
        return None
    if _AT_THE_ENDS.fullmatch(pattern.text):
        return f"(?:{pattern.text})()"
    found = _BEFORE_WORDS.fullmatch(pattern.text)
    # RE2 consumes the word, so no match may begin within it.
    return f"{found[1]}({found[2]})" if found and found[1][-1] not in found[2] else None
