"""Parses the regexes of tokenizers into a tree. What RE2 can't be made to do exactly is refused."""

import dataclasses
import re
from typing import NoReturn

from seqio_vocabs.core.errors import UnsupportedError
from seqio_vocabs.core.spec import Pattern
from seqio_vocabs.tokenizer import reference
from seqio_vocabs.tokenizer.charsets import EVERYTHING, CharSet


@dataclasses.dataclass(frozen=True)
class Char:
    """One character of `chars`. With `before`, the next one must be in that set or, if `negated`, must not."""

    chars: CharSet
    before: CharSet | None = None
    negated: bool = False


@dataclasses.dataclass(frozen=True)
class Chain:
    items: tuple["Node", ...]


@dataclasses.dataclass(frozen=True)
class Choice:
    options: tuple["Node", ...]


@dataclasses.dataclass(frozen=True)
class Repeat:
    item: "Node"
    least: int = 1
    most: int | None = None
    lazy: bool = False
    possessive: bool = False


Node = Char | Chain | Choice | Repeat

_ESCAPE = r"\\(?:[pP]\{[^}]*\}|[xu]\{[0-9a-fA-F]+\}|x[0-7][0-9a-fA-F]|u[0-9a-fA-F]{4}|[sSdDwWrntfv]|[^0-9a-zA-Z<>])"
_ATOM = re.compile(rf"\[\^?\]?(?:\\.|\[\^?(?:\\.|[^\]\\\[])*\]|[^\]\\\[])*\]|{_ESCAPE}|[^\\^$|()\[*+?{{]", re.DOTALL)
_COUNT = re.compile(r"(?:([*+?])|\{(\d+)(,?)(\d*)\})([?+]?)")
# Oniguruma lets one character, such as ß or a ligature, match these pairs when it ignores case.
_FOLDS_TO_TWO = re.compile(r"ss|st|ff|fi|fl|[^\x00-\x7f]", re.IGNORECASE)
_MAX_COUNT = 1000
_SHOWN = 300


def parse(pattern: Pattern, source: str) -> Node:
    """`source` is the library that says what each character class holds."""
    if pattern.syntax == "literal":
        return Chain(tuple(Char(CharSet.of(character)) for character in pattern.text))
    return _Parser(pattern, source).parse()


def can_be_empty(node: Node) -> bool:
    match node:
        case Char():
            return False
        case Chain(items):
            return all(map(can_be_empty, items))
        case Choice(options):
            return any(map(can_be_empty, options))
        case Repeat(item, least):
            return least == 0 or can_be_empty(item)


class _Parser:
    def __init__(self, pattern: Pattern, source: str) -> None:
        self._text = pattern.text
        self._source = source
        self._oniguruma = pattern.syntax == "oniguruma"
        self._at = 0
        self._depth = 0

    def parse(self) -> Node:
        node = self._choice(ignore_case=False)
        if self._at < len(self._text):
            self._refuse("an unmatched )")
        return node

    def _refuse(self, what: str) -> NoReturn:
        raise UnsupportedError(
            f"{what} in the pattern {self._text[:_SHOWN]!r}{'...' if len(self._text) > _SHOWN else ''}"
        )

    def _take(self, *options: str) -> str | None:
        for option in options:
            if self._text.startswith(option, self._at):
                self._at += len(option)
                return option
        return None

    def _choice(self, ignore_case: bool) -> Node:
        options = [self._chain(ignore_case)]
        while self._take("|"):
            options.append(self._chain(ignore_case))
        return options[0] if len(options) == 1 else Choice(tuple(options))

    def _chain(self, ignore_case: bool) -> Node:
        items: list[Node] = []
        while self._at < len(self._text) and self._text[self._at] not in "|)":
            if opening := self._take("(?!", "(?="):
                chars = self._atom(ignore_case)
                if not self._take(")"):
                    self._refuse("a look-ahead of more than one character")
                self._look_ahead(items, chars, negated=opening == "(?!")
            elif end := self._take("$", r"\z"):
                ends_line = end == "$" and self._oniguruma
                self._look_ahead(items, ~CharSet.of("\n") if ends_line else EVERYTHING, negated=True)
            else:
                items.append(self._counted(self._item(ignore_case)))
        for index, item in enumerate(items):
            if isinstance(item, Repeat) and item.possessive and not self._never_gives_back(item, items[index + 1 :]):
                self._refuse("a possessive repeat")
        return items[0] if len(items) == 1 else Chain(tuple(items))

    def _never_gives_back(self, repeat: Repeat, rest: list[Node]) -> bool:
        """Whether the plain repeat, which is all that RE2 has, matches the same."""
        if self._depth or not isinstance(repeat.item, Char):
            return False
        if all(map(can_be_empty, rest)):
            return True
        following = rest[0].item if isinstance(rest[0], Repeat) and rest[0].least else rest[0]
        return isinstance(following, Char) and not following.chars & repeat.item.chars

    def _look_ahead(self, items: list[Node], chars: CharSet, negated: bool) -> None:
        """Makes the look-ahead a condition on the character before it."""
        last = items.pop() if items else None
        if isinstance(last, Repeat) and last.least and (not last.possessive or (chars is EVERYTHING and not last.most)):
            items.append(Repeat(last.item, last.least - 1, last.most and last.most - 1, last.lazy))
            last = last.item
        if not isinstance(last, Char) or last.before is not None:
            self._refuse("a look-ahead that doesn't follow a required character")
        items.append(Char(last.chars, chars, negated))

    def _item(self, ignore_case: bool) -> Node:
        opening = self._take("(?:", "(?i:", "(?", "(")
        if opening is None:
            return Char(self._atom(ignore_case))
        if opening == "(?":
            self._refuse(f"the group {self._text[self._at - 2 : self._at + 2]}...)")
        start = self._at
        self._depth += 1
        node = self._choice(ignore_case or opening == "(?i:")
        self._depth -= 1
        if opening == "(?i:" and self._source == "tokenizers" and _FOLDS_TO_TWO.search(self._text[start : self._at]):
            self._refuse("ignoring the case of letters that fold to two")
        if not self._take(")"):
            self._refuse("an unmatched (")
        return node

    def _atom(self, ignore_case: bool) -> CharSet:
        found = _ATOM.match(self._text, self._at)
        if not found:
            self._refuse(repr(self._text[self._at : self._at + 2]))
        self._at = found.end()
        atom = found[0]
        if not self._oniguruma and self._source == "tokenizers" and re.search(r"\\[wWhH]|\[:", atom):
            self._refuse(f"{atom} in fancy-regex's syntax")
        literal = atom[-1] if len(atom) == 1 or (len(atom) == 2 and not atom[1].isalnum()) else None
        if literal and atom != "." and not (ignore_case and literal.isalpha()):
            return CharSet.of(literal)
        return reference.matching(self._source, f"(?i:{atom})" if ignore_case else atom)

    def _counted(self, item: Node) -> Node:
        count = _COUNT.match(self._text, self._at)
        if not count:
            return item
        self._at = count.end()
        sign, least, comma, most, mode = count.groups()
        if can_be_empty(item) or (not sign and mode and self._oniguruma):
            self._refuse(f"the repeat {count[0]}")
        if sign:
            return Repeat(item, int(sign == "+"), 1 if sign == "?" else None, mode == "?", mode == "+")
        if max(int(least), int(most or 0)) > _MAX_COUNT or int(most or least) < int(least):
            self._refuse(f"the repeat {count[0]}")
        return Repeat(item, int(least), int(most or least) if most or not comma else None, mode == "?", mode == "+")
