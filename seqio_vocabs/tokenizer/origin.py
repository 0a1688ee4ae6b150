"""Where a tokenizer comes from. An origin pickles small, and gives the Spec when it is needed."""

import dataclasses
import json
import os
from typing import Any

import numpy as np

from seqio_vocabs.core.errors import VocabularyError
from seqio_vocabs.core.once import once_per_owner
from seqio_vocabs.core.spec import Roles, SentencePiece, Spec
from seqio_vocabs.tokenizer.engines import foreign
from seqio_vocabs.tokenizer.engines.library import parsed_scores
from seqio_vocabs.tokenizer.formats.files import TokenizerFiles, open_files
from seqio_vocabs.tokenizer.formats.reading import detect, read_spec
from seqio_vocabs.tokenizer.formats.sentencepiece import with_settings
from seqio_vocabs.tokenizer.formats.tiktoken import Encoding, choose_encoding

_with_settings = once_per_owner(with_settings)


@dataclasses.dataclass(frozen=True)
class FileOrigin:
    files: TokenizerFiles
    # Only for a rank file.
    encoding: Encoding | None = None
    # For a SentencePiece model: a serialized NormalizerSpec, and whether to take TensorFlow Text's fast kernel.
    normalizer_overrides: bytes | None = None
    fast_kernel: bool = False

    def read(self) -> Spec:
        spec = read_spec(self.files, self.encoding)
        if isinstance(spec.model, SentencePiece):
            return _with_settings(spec, self.normalizer_overrides, self.fast_kernel)
        return spec


@dataclasses.dataclass(frozen=True)
class ObjectOrigin:
    """A user's own object, with `encode` and `decode`."""

    tokenizer: Any
    vocab_size: int | None

    def read(self) -> Spec:
        return foreign.describe(self.tokenizer, self.vocab_size)


def encoding_for(files: TokenizerFiles, name: str | None, pattern: str | None, special_tokens: Any) -> Encoding | None:
    """Refuses the options of a rank file for any other."""
    encoding, kind = choose_encoding(name, pattern, special_tokens), detect(files)
    if kind == "tekken" and (encoding or special_tokens):
        raise VocabularyError(
            f"{files.path} has its own pattern and special tokens.", "Leave out encoding, pattern and special_tokens."
        )
    if kind != "tiktoken" and (encoding or special_tokens):
        raise VocabularyError(
            f"{files.path} is a {kind} file.", "Only rank files take encoding, pattern or special_tokens."
        )
    return encoding


def files_of(source: Any) -> TokenizerFiles:
    """Opens a name or a path, or takes a snapshot of a live tokenizer."""
    if source is None or isinstance(source, str | os.PathLike | TokenizerFiles):
        return open_files(source or "")
    backend = getattr(source, "backend_tokenizer", source)
    if not hasattr(backend, "to_str"):
        raise VocabularyError(
            f"A {type(source).__name__} can't be saved as tokenizer.json.",
            "Pass a name, a path, a tokenizers.Tokenizer or a fast transformers tokenizer, or wrap this object in "
            "PythonVocabulary.",
        )
    document = json.loads(backend.to_str())
    if document["model"].get("type") == "Unigram":
        _restore_scores(document["model"]["vocab"])
    tokens = {f"{role}_token": getattr(source, f"{role}_token", None) for role in Roles._fields}
    config: dict[str, Any] = {name: str(token) for name, token in tokens.items() if token}
    config["model_specific_special_tokens"] = getattr(source, "special_tokens_map", {})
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
