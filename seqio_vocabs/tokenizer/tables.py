"""All that is computed from a tokenizer and its layout. It is large, so equal tokenizers in a process share it."""

from collections.abc import Callable
from typing import Any, TypeVar

from seqio_vocabs.core.errors import UnsupportedError
from seqio_vocabs.core.fingerprint import fingerprint
from seqio_vocabs.core.framing import Framing, framing_of
from seqio_vocabs.core.layout import IdMap, LayoutOptions
from seqio_vocabs.core.once import lazy, once, once_per_owner
from seqio_vocabs.core.spec import SentencePiece, Spec
from seqio_vocabs.tokenizer.compiled.engine import CompiledEngine
from seqio_vocabs.tokenizer.engines import LibraryEngine, library_engine
from seqio_vocabs.tokenizer.engines.base import Engine
from seqio_vocabs.tokenizer.engines.library import COMPILES
from seqio_vocabs.tokenizer.formats import sentencepiece
from seqio_vocabs.tokenizer.id_filter import IdFilter
from seqio_vocabs.tokenizer.token_bytes import TokenBytes, token_bytes_of

T = TypeVar("T")


class Tables:
    def __init__(self, source: Spec, options: LayoutOptions) -> None:
        self.id_map = IdMap(source, options)
        self.spec = sentencepiece.laid_out(self.id_map) if isinstance(source.model, SentencePiece) else self.id_map.spec
        self.id_filter = once(self._build_id_filter)
        self._shared = once(lambda build, *arguments: build(self, *arguments))

    def shared(self, build: Callable[..., T], *arguments: Any) -> T:
        """`build(self, *arguments)`, made once and kept as long as these tables are. Other packages keep theirs so."""
        return self._shared(build, *arguments)

    @lazy
    def fingerprint(self) -> str:
        return fingerprint(self.spec, self.id_map.roles)

    @lazy
    def framing(self) -> Framing:
        return framing_of(self.id_map)

    @lazy
    def library(self) -> LibraryEngine:
        return library_engine(self.spec)

    @lazy
    def fastest(self) -> Engine:
        """The fastest of the engines that need no TensorFlow."""
        return CompiledEngine(self.library) if isinstance(self.spec.model, SentencePiece) else self.library

    def engine_in_python(self, asked: str) -> str:
        """The engine for work that runs in Python anyway: the one that was asked for, or for "auto" the fastest."""
        if asked != "auto":
            return asked
        if isinstance(self.fastest, CompiledEngine):
            return "graph" if self.fastest.refusal else "compiled"
        # Of the libraries, only tokenizers 1.0 outruns the graph.
        return "python" if self.spec.library == "tokenizers" and COMPILES else "graph"

    @lazy
    def token_bytes(self) -> TokenBytes | None:
        try:
            return token_bytes_of(self.spec)
        except UnsupportedError:
            return None

    def _build_id_filter(self, skip_special_tokens: bool) -> IdFilter:
        roles = self.id_map.roles
        special = {roles.unk, *(token.id for token in self.spec.added if token.special)}
        return IdFilter(self.spec.tokens, roles, special - set(self.id_map.sentinel_ids) if skip_special_tokens else ())


shared_tables = once_per_owner(Tables)
