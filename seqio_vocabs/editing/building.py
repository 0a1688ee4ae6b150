"""What editing needs of a tokenizer or a vocabulary, so that it works on both."""

from typing import Any, Protocol, runtime_checkable

from seqio_vocabs.core.errors import VocabularyError
from seqio_vocabs.tokenizer.formats.files import TokenizerFiles
from seqio_vocabs.tokenizer.tokenizer import Tokenizer


@runtime_checkable
class Editable(Protocol):
    def as_tokenizer(self) -> Tokenizer: ...

    def _rebuilt(self, files: TokenizerFiles) -> Any:
        """Returns a tokenizer or a vocabulary of the same kind, for the tokenizer in `files`."""


def tokenizer_of(vocabulary: object, function: str) -> Tokenizer:
    if not isinstance(vocabulary, Editable):
        raise VocabularyError(
            f"{function} takes a tokenizer's vocabulary, not a {type(vocabulary).__name__}.",
            "Pass the result of load().",
        )
    return vocabulary.as_tokenizer()
