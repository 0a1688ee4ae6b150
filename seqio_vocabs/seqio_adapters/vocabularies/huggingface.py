"""Tokenizers of the Hugging Face ecosystem."""

from collections.abc import Sequence
from typing import Any

import gin

from seqio_vocabs.core.errors import VocabularyError
from seqio_vocabs.seqio_adapters.vocabularies.tokenizer import EngineName, TokenizerVocabulary, pick_options
from seqio_vocabs.tokenizer.formats.files import TokenizerFiles
from seqio_vocabs.tokenizer.formats.reading import detect
from seqio_vocabs.tokenizer.origin import FileOrigin, files_of
from seqio_vocabs.tokenizer.tokenizer import MAX_DOCUMENT_BYTES


@gin.configurable(module="seqio_vocabs")
class HuggingFaceVocabulary(TokenizerVocabulary):
    """A Hugging Face tokenizer: tokenizer.json (format 1.0 or 2.0), vocab.json with merges.txt, or BERT's vocab.txt.

    Padding and truncation that are saved in the tokenizer are ignored. `load` chooses this class by itself, and
    describes the options `extra_ids`, `reverse_extra_ids`, `extra_tokens`, `sentinels_last`, `t5_start_tokens`,
    `bos_token`, `eos_token`, `pad_token`, `embedding_size`, `engine` and `max_document_bytes`.

    Args:
        source: A hub name, a folder, a file, or a tokenizer object of tokenizers or transformers.

    Raises:
        VocabularyError: The files are missing, damaged or of another kind, or an option is wrong.
    """

    def __init__(
        self,
        source: Any,
        *,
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
        self._files = files = files_of(source)
        super().__init__(files.location or files.path, **pick_options(locals()))
        if (kind := detect(files)) not in ("tokenizer.json", "vocab.json", "vocab.txt"):
            raise VocabularyError(
                f"{files.path} is a {kind} file, which this class doesn't read.", "Use load(), which reads every kind."
            )
        self._choose_engine()

    def _origin(self) -> FileOrigin:
        return FileOrigin(self._files)

    def _rebuilt(self, files: TokenizerFiles) -> TokenizerVocabulary:
        return HuggingFaceVocabulary(files, **self._options_for_rebuilding())
