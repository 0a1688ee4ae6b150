"""What every engine offers, and what the adapters of the source libraries share."""

import abc
import contextlib
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from seqio_vocabs.core.errors import Error, LibraryError
from seqio_vocabs.core.spec import AddedToken, Spec
from seqio_vocabs.core.text import clean

# Flat int32 ids, and how many belong to each text.
Encoded = tuple[np.ndarray, np.ndarray]


class Engine(abc.ABC):
    """A way to run a Spec. All engines give the same ids."""

    def __init__(self, spec: Spec) -> None:
        self.spec = spec

    @property
    def refusal(self) -> str | None:
        """The part of the Spec that this engine can't run exactly."""
        return None

    @abc.abstractmethod
    def encode(self, texts: Sequence[str], parse_special_tokens: bool) -> Encoded: ...

    def encode_any(self, texts: Sequence[Any], parse_special_tokens: bool, max_bytes: int) -> Encoded:
        """`encode` for what a user gives: str or bytes, which may be invalid or too long."""
        return self.encode([clean(text, max_bytes) for text in texts], parse_special_tokens)


class LibraryEngine(Engine):
    """The tokenizer's own library, which decides what the right ids are."""

    @abc.abstractmethod
    def decode(self, ids: Sequence[int]) -> str:
        """The text of `ids`, special tokens included. Every id has a token."""


def flatten(rows: Sequence[Sequence[int]] | Sequence[np.ndarray], ids: np.ndarray | None = None) -> Encoded:
    """Joins a library's rows, turning its own numbering into `ids`."""
    filled: list[Any] = list(filter(len, rows))
    flat: np.ndarray = np.concatenate(filled or [np.zeros(0, int)], dtype=np.int32 if ids is None else np.intp)
    return (flat if ids is None else ids.take(flat)), np.fromiter(map(len, rows), np.int32, len(rows))


@contextlib.contextmanager
def library_errors(library: str, hint: str) -> Iterator[None]:
    try:
        yield
    except (Error, KeyboardInterrupt, SystemExit, MemoryError):
        raise
    except BaseException as error:  # A Rust panic isn't an Exception.
        raise LibraryError(f"{library} failed: {error}.", hint) from error


class TokenFinder:
    """Finds plain added tokens, leftmost and longest, for libraries that can't take more of them."""

    def __init__(self, tokens: Iterable[AddedToken]) -> None:
        self._ids = {token.content: token.id for token in tokens}
        names = sorted(self._ids, key=len, reverse=True)
        self._pattern = re.compile(f"({'|'.join(map(re.escape, names)) or '(?!)'})")

    def split(self, text: str) -> list[str]:
        """Text and tokens by turns."""
        return self._pattern.split(text) if self._ids else [text]

    def encode(self, text: str, encode_between: Callable[[str], Sequence[int]]) -> list[int]:
        ids: list[int] = []
        for index, part in enumerate(self.split(text)):
            if index % 2:
                ids.append(self._ids[part])
            elif part:
                ids += encode_between(part)
        return ids
