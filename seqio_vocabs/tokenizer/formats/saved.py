"""seqio_vocabs.json: what a saved folder needs beyond the ecosystem's files to load back equal."""

import dataclasses
import hashlib
import json
from collections.abc import Mapping

from seqio_vocabs.core.errors import VocabularyError
from seqio_vocabs.core.spec import AddedToken, Roles, SentencePiece, Spec
from seqio_vocabs.core.text import spelled_bytes
from seqio_vocabs.tokenizer.formats.files import LAYOUT_FILE, TokenizerFiles

# Version 2 adds an added token's `prepend_scheme`. A folder that needs none is still written as version 1.
FORMAT_VERSION = 2
# These keys are optional, and are written only where they aren't at their defaults.
_OF_FRAMING = ("adds_bos", "names_bos", "decoder_start")


def describe(spec: Spec, main_file: str, contents: Mapping[str, bytes]) -> bytes:
    record = {
        "format_version": 2 if any(token.prepend_scheme for token in spec.added) else 1,
        "file": main_file,
        "sha256": {name: _checksum(contents[name]) for name in (main_file, "tokenizer.json") if name in contents},
        "roles": spec.roles._asdict(),
        "added_tokens": [
            {name: value for name, value in vars(token).items() if value is not None} for token in spec.added
        ],
        "extra_tokens": spec.extra_tokens,
        "embedding_size": spec.embedding_size,
        "source_ids": sorted(spec.source_ids.items()),
        "fast_kernel": isinstance(spec.model, SentencePiece) and spec.model.fast_kernel,
        "tiktoken_pattern": spec.native[0] if spec.library == "tiktoken" else None,
    }
    record |= {name: getattr(spec, name) for name in _OF_FRAMING if getattr(spec, name) != getattr(Spec, name)}
    return json.dumps(record, indent=1).encode()


def is_saved(files: TokenizerFiles) -> bool:
    return files.name in files.json(LAYOUT_FILE).get("sha256", ())


def restore(spec: Spec, files: TokenizerFiles) -> Spec:
    record = files.json(LAYOUT_FILE)
    if not record:
        return spec
    if record["format_version"] > FORMAT_VERSION:
        raise VocabularyError(f"{files.path} was saved by a newer seqio-vocabs.", "Upgrade seqio-vocabs here.")
    if files.name not in record["sha256"]:
        return spec
    for name, checksum in record["sha256"].items():
        if name in files.contents and _checksum(files.contents[name]) != checksum:
            raise VocabularyError(
                f"{files.path_of(name)} has changed since it was saved.",
                f"Restore it, or delete {LAYOUT_FILE} to load the folder as it is now.",
            )
    spec = dataclasses.replace(
        spec,
        roles=Roles(**record["roles"]),
        extra_tokens=tuple(record["extra_tokens"]),
        embedding_size=record["embedding_size"],
        source_ids=dict(record["source_ids"]),
        **{name: record[name] for name in _OF_FRAMING if name in record},
    )
    if files.name != record["file"]:
        return spec
    if record["fast_kernel"] and isinstance(spec.model, SentencePiece):
        spec = dataclasses.replace(spec, model=dataclasses.replace(spec.model, fast_kernel=True))
    spec = dataclasses.replace(spec, added=()).with_added(AddedToken(**token) for token in record["added_tokens"])
    return _as_ranks(spec, record["tiktoken_pattern"]) if record["tiktoken_pattern"] else spec


def _as_ranks(spec: Spec, pattern: str) -> Spec:
    """Hands a rank file's tokenizer back to tiktoken, whose Unicode tables aren't those of tokenizers."""
    special = {token.id for token in spec.added if not token.ordinary}
    vocab = {token: id for token, id in spec.model.vocab.items() if id not in special}
    ranks = {spelled_bytes(token): spec.source_ids.get(id, id) for token, id in vocab.items()}
    model = dataclasses.replace(spec.model, vocab=vocab)
    return dataclasses.replace(spec, library="tiktoken", model=model, native=(pattern, ranks))


def _checksum(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()
