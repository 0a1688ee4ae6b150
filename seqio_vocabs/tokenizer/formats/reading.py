"""Tells a tokenizer's format from its content, and hands it to that format's reader."""

import codecs
import re
from collections.abc import Callable
from typing import Literal

from seqio_vocabs.core.errors import Error, VocabularyError
from seqio_vocabs.core.once import once_per_owner
from seqio_vocabs.core.spec import Spec
from seqio_vocabs.tokenizer.formats import config, huggingface, saved, sentencepiece, tekken, tiktoken, vocab_files
from seqio_vocabs.tokenizer.formats.files import GGUF, TokenizerFiles, gguf_error

TokenizerFormat = Literal["tokenizer.json", "vocab.json", "vocab.txt", "sentencepiece", "tiktoken", "tekken"]

_RANK_LINE = re.compile(rb"[A-Za-z0-9+/]+={0,2}[ \t]+\d+[ \t]*([\r\n]|$)")
_READERS: dict[str, Callable[[TokenizerFiles], Spec]] = {
    "tokenizer.json": huggingface.read,
    "vocab.json": vocab_files.read_bpe,
    "vocab.txt": vocab_files.read_wordpiece,
    "sentencepiece": sentencepiece.read,
    "tekken": tekken.read,
}


@once_per_owner
def detect(files: TokenizerFiles) -> TokenizerFormat:
    head = files.main[:4096].removeprefix(codecs.BOM_UTF8).lstrip()
    if not files.main.strip():
        raise VocabularyError(f"{files.path} is empty.", "Download it again.")
    if GGUF.match(head):
        raise gguf_error(files.path)
    if head.startswith(b"version https://git-lfs"):
        raise VocabularyError(f"{files.path} is a Git LFS pointer, not the tokenizer.", "Run `git lfs pull`.")
    if re.match(rb"<(!doctype|html|head|\?xml)", head, re.IGNORECASE):
        raise VocabularyError(f"{files.path} is an HTML page, not a tokenizer.", "Download the raw file.")
    if head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        raise VocabularyError(f"{files.path} is saved as UTF-16.", "Save it as UTF-8.")
    # Protobuf: a piece, and in it the piece's text.
    if re.match(rb"\n[\x01-\x7f]\n[\x01-\x7f]", files.main) and re.search(rb"[\x00\x15\x18]", files.main[:256]):
        return "sentencepiece"
    if sentencepiece.has_specs_first(files.main):
        return "sentencepiece"
    if head.startswith(b"{"):
        document = files.json(files.name)
        if isinstance(document.get("model"), dict):
            return "tokenizer.json"
        if isinstance(document.get("config"), dict) and "vocab" in document:
            return "tekken"
        if document and all(isinstance(id, int) for id in document.values()):
            return "vocab.json"
    elif _RANK_LINE.match(head):
        return "tiktoken"
    elif b"[UNK]" in files.main or files.name == "vocab.txt":
        return "vocab.txt"
    raise VocabularyError(
        f"{files.path} is damaged, or isn't a tokenizer.",
        "Pass a SentencePiece model, tokenizer.json, vocab.json with merges.txt, vocab.txt, a tiktoken rank file or "
        "tekken.json.",
    )


@once_per_owner
def read_spec(files: TokenizerFiles, encoding: tiktoken.Encoding | None = None) -> Spec:
    kind = detect(files)
    try:
        spec = tiktoken.read(files, encoding) if kind == "tiktoken" else _READERS[kind](files)
        return saved.restore(config.apply(spec, files, bool(encoding and encoding.has_users_tokens)), files)
    except Error:
        raise
    except (LookupError, TypeError, AttributeError, ValueError) as error:
        raise VocabularyError(
            f"{files.path}, or a config file beside it, is damaged ({type(error).__name__}: {error}).",
            "Download it again.",
        ) from None
