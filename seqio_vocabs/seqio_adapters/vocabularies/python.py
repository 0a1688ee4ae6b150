"""A user's own tokenizer."""

from collections.abc import Sequence
from typing import Any

import gin

from seqio_vocabs.core.errors import UnsupportedError
from seqio_vocabs.seqio_adapters.vocabularies.tokenizer import EngineName, TokenizerVocabulary, pick_options
from seqio_vocabs.tokenizer.origin import ObjectOrigin
from seqio_vocabs.tokenizer.tokenizer import MAX_DOCUMENT_BYTES


@gin.configurable(module="seqio_vocabs")
class PythonVocabulary(TokenizerVocabulary):
    """Wraps a tokenizer of your own, which is called in Python once for each text.

    The ids of padding, BOS, EOS and UNK come from the object's attributes, such as `eos_token_id` or `eos_id`. The
    fingerprint covers every token's text and the ids of a few sentences, since no more can be known of the object.

    `load` describes the options `extra_ids`, `reverse_extra_ids`, `extra_tokens`, `sentinels_last`, `t5_start_tokens`,
    `bos_token`, `eos_token`, `pad_token`, `embedding_size`, `engine` and `max_document_bytes`.

    Args:
        tokenizer: Any object with `encode(text)` and `decode(ids)`. It must be safe to call from several threads.
        vocab_size: The object's number of ids. By default it is its `len`, `vocab_size`, `n_vocab` or
            `get_vocab_size()`.

    Raises:
        UnsupportedError: `engine` is "graph", which can't run a Python object.
        VocabularyError: The object lacks a method or a size, or an option is wrong.

    Examples:
        >>> class Ascii:
        ...     vocab_size, eos_id = 128, 1
        ...     def encode(self, text): return list(text.encode("ascii", "replace"))
        ...     def decode(self, ids): return bytes(ids).decode()
        >>> sv.PythonVocabulary(Ascii()).encode("kelp")
        [107, 101, 108, 112]
    """

    def __init__(
        self,
        tokenizer: Any,
        *,
        vocab_size: int | None = None,
        extra_ids: int = 0,
        reverse_extra_ids: bool = True,
        extra_tokens: Sequence[str] = (),
        sentinels_last: bool = True,
        t5_start_tokens: bool = False,
        bos_token: str | None = None,
        eos_token: str | None = None,
        pad_token: str | None = None,
        embedding_size: int | None = None,
        engine: EngineName = "auto",
        max_document_bytes: int = MAX_DOCUMENT_BYTES,
    ) -> None:
        super().__init__(type(tokenizer).__name__, **pick_options(locals()))
        if engine == "graph":
            raise UnsupportedError(
                "The graph engine can't run a Python object.", "Load the tokenizer's files with load()."
            )
        self._tokenizer = tokenizer
        self._own_size = vocab_size
        self._engine = "python"
        self._choose_engine()

    def _origin(self) -> ObjectOrigin:
        return ObjectOrigin(self._tokenizer, self._own_size)
