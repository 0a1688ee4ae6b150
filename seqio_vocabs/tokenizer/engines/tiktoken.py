"""Runs rank files and tekken.json with tiktoken."""

import unicodedata
from collections.abc import Sequence

import numpy as np
import tiktoken

from seqio_vocabs.core.once import lazy
from seqio_vocabs.core.spec import Spec
from seqio_vocabs.core.text import spell_bytes, spelled_bytes
from seqio_vocabs.tokenizer.engines.base import Encoded, LibraryEngine, TokenFinder, flatten, library_errors

# tiktoken's regex keeps a place to go back to for each space of a run, and panics at a million of them. The second
# pattern matches the same, and keeps one place for each block of spaces.
_SPACES, _SPACES_IN_BLOCKS = r"|\s+(?!\S)", r"|(?:\s{256}(?=\s))*\s+(?!\S)"
_LONG_TEXT = 500_000


class TiktokenEngine(LibraryEngine):
    def __init__(self, spec: Spec) -> None:
        super().__init__(spec)
        self._raw_tokens = TokenFinder(token for token in spec.added if not token.normalized)
        self._normalized_tokens = TokenFinder(token for token in spec.added if token.normalized)

    def encode(self, texts: Sequence[str], parse_special_tokens: bool) -> Encoded:
        encoding, ids = self._encoding, self._ids

        def ranks(text: str) -> list[int]:
            return (encoding if len(text) < _LONG_TEXT else self._encoding_for_long_texts).encode_ordinary(text)

        def ordinary(text: str) -> list[int]:
            return ids[ranks(text)].tolist()

        def between_raw_tokens(text: str) -> list[int]:
            return self._normalized_tokens.encode(self._normalize(text), ordinary)

        with library_errors("tiktoken", "Use engine='graph', which has no such limit."):
            if parse_special_tokens:
                return flatten([self._raw_tokens.encode(text, between_raw_tokens) for text in texts])
            return flatten([ranks(self._normalize(text)) for text in texts], ids)

    def decode(self, ids: Sequence[int]) -> str:
        return b"".join([self._bytes[id] for id in ids]).decode(errors="replace")

    def _normalize(self, text: str) -> str:
        return unicodedata.normalize("NFC", text) if self.spec.normalizers else text

    @lazy
    def _ids(self) -> np.ndarray:
        ranks = self.spec.native[1]
        ids = np.zeros(max(ranks.values()) + 1, np.int32)
        ids[list(ranks.values())] = [self.spec.model.vocab[spell_bytes(token)] for token in ranks]
        return ids

    @lazy
    def _encoding(self) -> tiktoken.Encoding:
        return self._load(self.spec.native[0])

    @lazy
    def _encoding_for_long_texts(self) -> tiktoken.Encoding:
        return self._load(self.spec.native[0].replace(_SPACES, _SPACES_IN_BLOCKS))

    def _load(self, pattern: str) -> tiktoken.Encoding:
        with library_errors("tiktoken", "Check the pattern."):
            return tiktoken.Encoding("ranks", pat_str=pattern, mergeable_ranks=self.spec.native[1], special_tokens={})

    @lazy
    def _bytes(self) -> dict[int, bytes]:
        added = {token.id: token.content.encode() for token in self.spec.added}
        return added | {id: spelled_bytes(token) or b"" for token, id in self.spec.model.vocab.items()}
