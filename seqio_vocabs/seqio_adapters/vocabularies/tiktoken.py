"""Byte-level tokenizers given as ranks."""

from collections.abc import Mapping, Sequence

import gin

from seqio_vocabs.core.errors import VocabularyError
from seqio_vocabs.seqio_adapters.vocabularies.huggingface import HuggingFaceVocabulary
from seqio_vocabs.seqio_adapters.vocabularies.tokenizer import EngineName, TokenizerVocabulary, pick_options
from seqio_vocabs.tokenizer.formats.files import TokenizerFiles, TokenizerSource, open_files
from seqio_vocabs.tokenizer.formats.reading import detect
from seqio_vocabs.tokenizer.origin import FileOrigin, encoding_for
from seqio_vocabs.tokenizer.tokenizer import MAX_DOCUMENT_BYTES


@gin.configurable(module="seqio_vocabs")
class TiktokenVocabulary(TokenizerVocabulary):
    """A tiktoken rank file, or Mistral's tekken.json.

    A rank file holds only tokens, so it needs either `encoding`, or `pattern` and `special_tokens`. A tekken.json takes
    none of the three.

    `load` describes the options `extra_ids`, `reverse_extra_ids`, `extra_tokens`, `sentinels_last`, `t5_start_tokens`,
    `bos_token`, `eos_token`, `pad_token`, `embedding_size`, `engine` and `max_document_bytes`.

    Args:
        file: The file, or a folder or a hub name that holds it.
        encoding: The name of a known pattern and set of special tokens: "gpt2", "cl100k_base", "o200k_base",
            "o200k_harmony" (gpt-oss), "llama3", "llama4" or "qwen2".
        pattern: The regular expression that splits a text into words. It replaces that of `encoding`.
        special_tokens: `{spelling: id}`. It replaces those of `encoding`.

    Raises:
        VocabularyError: The file is missing, damaged or of another kind, or doesn't fit the encoding.
    """

    def __init__(
        self,
        file: TokenizerSource,
        encoding: str | None = None,
        *,
        pattern: str | None = None,
        special_tokens: Mapping[str, int] | None = None,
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
        self._files = files = open_files(file)
        super().__init__(files.location or files.path, **pick_options(locals()))
        if (kind := detect(files)) not in ("tiktoken", "tekken"):
            raise VocabularyError(
                f"{files.path} is a {kind} file, not a rank file.", "Use load(), which reads every kind."
            )
        self._encoding = encoding_for(files, encoding, pattern, special_tokens)
        self._choose_engine()

    def _origin(self) -> FileOrigin:
        return FileOrigin(self._files, self._encoding)

    def _rebuilt(self, files: TokenizerFiles) -> TokenizerVocabulary:
        return HuggingFaceVocabulary(files, **self._options_for_rebuilding())
