"""Special tokens that the data spells out. Unless the Task parses them, they stay text, which is counted."""

import itertools
import re
from collections.abc import Collection, Iterable, Iterator, Sequence

from seqio_vocabs.sources import remarks
from seqio_vocabs.sources.remarks import Remark
from seqio_vocabs.tokenizer.markers import SpecialTokens, matched_tokens
from seqio_vocabs.tokenizer.tables import Tables
from seqio_vocabs.tokenizer.tokenizer import Tokenizer

# What may follow the end token in a text that counts as ending in it.
TRAILING_SPACES = " \t\r\n"


def remark_on_spelled(markers: Iterable[str]) -> None:
    for marker in markers:
        cause = (
            f"the data spells {marker}, which stays text here, though an inference server would give the model that "
            "token."
        )
        hint = f"If the token is meant, pass parse_special_tokens={[marker]}."
        remarks.add(Remark("spelled_markers", cause, hint, marker))


def _is_parsed(marker: str, special: SpecialTokens, parses_all: bool, kept: Collection[str]) -> bool:
    return marker in kept or (parses_all and marker in special.added)


def parsed_spelling(tokenizer: Tokenizer, id: int) -> str | None:
    """The spelling by which a text gets this special token, or None if it stays text."""
    if not tokenizer.parses_special_tokens and not tokenizer.kept_markers:
        return None
    spelling = next((name for name, token in matched_tokens(tokenizer._spec).items() if token.id == id), None)
    special = tokenizer._tables.shared(SpecialTokens)
    is_parsed = spelling and _is_parsed(spelling, special, tokenizer.parses_special_tokens, tokenizer.kept_markers)
    return spelling if is_parsed else None


def ends_with(text: str | bytes, spelling: str) -> bool:
    if isinstance(text, str):
        return text.rstrip(TRAILING_SPACES).endswith(spelling)
    return text.rstrip(TRAILING_SPACES.encode()).endswith(spelling.encode())


class UnparsedMarkers:
    """Finds the plain documents that spell a special token which stays text.

    Attributes:
        patterns: Regular expressions for those tokens, which RE2 reads too. Each begins with one fixed character, since
            Python searches for that many times faster than for one of several.
    """

    def __init__(self, tables: Tables, parses_all: bool, kept: frozenset[str]) -> None:
        special = tables.shared(SpecialTokens)
        markers = [name for name in special.names if len(name) > 1 and not _is_parsed(name, special, parses_all, kept)]
        self._added = special.added
        self.patterns = [
            _pattern_of(list(group)) for _, group in itertools.groupby(sorted(markers), lambda name: name[0])
        ]
        self._searches = [re.compile(pattern.encode()).search for pattern in self.patterns]

    @staticmethod
    def of(tokenizer: Tokenizer) -> "UnparsedMarkers":
        """Made once for each way of parsing, since every block asks and a tokenizer may have thousands of markers."""
        kept = frozenset(tokenizer.kept_markers)
        return tokenizer._tables.shared(UnparsedMarkers, tokenizer.parses_special_tokens, kept)

    def remarks_on(self, texts: Sequence[bytes]) -> Iterator[tuple[int, Remark]]:
        """One for each such text, with the text's index."""
        found: dict[int, bytes] = {}
        for search in self._searches:
            found |= {index: match[0] for index, match in enumerate(map(search, texts)) if match}
        for index in sorted(found):
            marker = found[index].decode()
            # `True` leaves the control pieces of a SentencePiece model as text, as that library does.
            option = "=True, or --parse_special_tokens" if marker in self._added else f"={[marker]}"
            cause = f"the text spells the special token {marker}, which is encoded as ordinary text, in pieces."
            hint = f"If the token is meant, as in text that a chat template wrote, pass parse_special_tokens{option}."
            yield index, Remark("spelled_markers", cause, hint, marker)


def _pattern_of(names: Collection[str]) -> str:
    """Matches the longest of some sorted names. Names that begin alike share that part, so thousands cost as one."""
    groups = itertools.groupby(filter(None, names), lambda name: name[0])
    branches = [re.escape(first) + _pattern_of([name[1:] for name in group]) for first, group in groups]
    if not branches or (len(branches) == 1 and "" not in names):
        return "".join(branches)
    return f"(?:{'|'.join(branches)}){'?' if '' in names else ''}"
