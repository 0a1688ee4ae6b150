"""Tokenizers of the Hugging Face ecosystem."""

import json
import os
from collections.abc import Sequence
from typing import Any

import gin
import numpy as np

from seqio_vocabs.engines.python.library import parsed_scores
from seqio_vocabs.errors import VocabularyError
from seqio_vocabs.formats.files import TokenizerFiles, open_files
from seqio_vocabs.formats.reading import detect, read_spec
from seqio_vocabs.spec import Roles, Spec
from seqio_vocabs.vocabularies.tokenizer import MAX_DOCUMENT_BYTES, Engine, TokenizerVocabulary, pick_options


@gin.configurable(module="seqio_vocabs")
class HuggingFaceVocabulary(TokenizerVocabulary):
    """A tokenizer.json, a vocab.json with its merges.txt, or BERT's vocab.txt.

    `source` is a hub name, a folder, a file, or a live tokenizers or transformers object. Padding and truncation
    saved in it are ignored.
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
        engine: Engine = "auto",
        max_document_bytes: int = MAX_DOCUMENT_BYTES,
    ) -> None:
        self._files = files = files_of(source)
        super().__init__(files.location or files.path, **pick_options(locals()))
        if (kind := detect(files)) not in ("tokenizer.json", "vocab.json", "vocab.txt"):
            raise VocabularyError(f"{files.path} is a {kind} file, which this class doesn't read. Use load().")
        self._choose_engine()

    def _read(self) -> Spec:
        return read_spec(self._files, None)


def files_of(source: Any) -> TokenizerFiles:
    """Opens a name or a path, or takes a snapshot of a live tokenizer."""
    if source is None or isinstance(source, str | os.PathLike | TokenizerFiles):
        return open_files(source or "")
    backend = getattr(source, "backend_tokenizer", source)
    if not hasattr(backend, "to_str"):
        raise VocabularyError(
            f"A {type(source).__name__} can't be saved as tokenizer.json. Pass a name, a path, a tokenizers.Tokenizer "
            "or a fast transformers tokenizer, or wrap this object in PythonVocabulary."
        )
    document = json.loads(backend.to_str())
    if document["model"].get("type") == "Unigram":
        _restore_scores(document["model"]["vocab"])
    tokens = {f"{role}_token": getattr(source, f"{role}_token", None) for role in Roles._fields}
    config = {name: str(token) for name, token in tokens.items() if token}
    config["chat_template"] = getattr(source, "chat_template", None) or ""
    contents = {"tokenizer.json": json.dumps(document).encode(), "tokenizer_config.json": json.dumps(config).encode()}
    return TokenizerFiles(None, "tokenizer.json", contents)


def _restore_scores(vocab: list[list[Any]]) -> None:
    """The library misreads some numbers by an ulp, so write those that it reads as the scores it holds now."""
    scores = np.array([score for _, score in vocab])
    written = scores
    for candidates in np.nextafter(scores, 0), np.nextafter(scores, -np.inf), scores, np.float32(scores).astype(float):
        written = np.where(parsed_scores(candidates.tolist()) == scores, candidates, written)
    for entry, score in zip(vocab, written.tolist(), strict=True):
        entry[1] = score
