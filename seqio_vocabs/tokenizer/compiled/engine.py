"""The engine's face, which loads Numba only when there is enough text to pay for that."""

import contextlib
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from seqio_vocabs.core.errors import LibraryError
from seqio_vocabs.core.once import once
from seqio_vocabs.core.text import clean
from seqio_vocabs.tokenizer.compiled.model import DeclinedError, PieceTable
from seqio_vocabs.tokenizer.engines.base import Encoded, Engine, LibraryEngine
from seqio_vocabs.tokenizer.engines.cutting import encode_cut
from seqio_vocabs.tokenizer.formats.sentencepiece import cuts_of

if TYPE_CHECKING:
    from seqio_vocabs.tokenizer.compiled.encoder import Encoder

# Starting takes about a second, and ten where nothing is compiled yet. The library has done this much long before.
STARTS_AFTER_BYTES = 256 << 10


class CompiledEngine(Engine):
    """Leaves to `library` what it can't run exactly, and all until it has been given `starts_after` bytes of text."""

    def __init__(self, library: LibraryEngine, starts_after: int = STARTS_AFTER_BYTES) -> None:
        super().__init__(library.spec)
        self._library, self._bytes_to_go = library, starts_after
        self._model = once(lambda parse_special_tokens: PieceTable(self.spec, parse_special_tokens))
        self.encoder = once(self._build_encoder)

    @property
    def refusal(self) -> str | None:
        return self._model(False).refusal

    def encode(self, texts: Sequence[str], parse_special_tokens: bool) -> Encoded:
        return self._encode([text.encode() for text in texts], parse_special_tokens)

    def encode_any(self, texts: Sequence[Any], parse_special_tokens: bool, max_bytes: int) -> Encoded:
        if {*map(type, texts)} != {bytes} or max(map(len, texts)) > max_bytes:
            texts = [clean(text, max_bytes).encode() for text in texts]
        return self._encode(texts, parse_special_tokens)

    def _encode(self, texts: Sequence[bytes], parse_special_tokens: bool) -> Encoded:
        if self._bytes_to_go > 0:
            self._bytes_to_go -= sum(map(len, texts))
        if self._bytes_to_go > 0:
            with contextlib.suppress(LibraryError):  # Its version may break ties in another way.
                return self._library.encode(_decoded(texts), parse_special_tokens)
        if encoder := self.encoder(parse_special_tokens):
            with contextlib.suppress(DeclinedError):
                if cuts := cuts_of(self.spec, parse_special_tokens):
                    return encode_cut(cuts, _decoded(texts), lambda texts: encoder([text.encode() for text in texts]))
                return encoder(texts)
        return self._library.encode(_decoded(texts), parse_special_tokens)

    def _build_encoder(self, parse_special_tokens: bool) -> "Encoder | None":
        if (model := self._model(parse_special_tokens)).refusal:
            return None
        from seqio_vocabs.tokenizer.compiled.encoder import Encoder

        return Encoder(model)


def _decoded(texts: Sequence[bytes]) -> list[str]:
    return [text.decode(errors="replace") for text in texts]
