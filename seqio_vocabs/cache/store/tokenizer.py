"""A cache's copy of its tokenizer, so that a reader needs no tokenizer files. docs/formats.md describes the format."""

import dataclasses
import hashlib
import io
import json
import os
import zipfile
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from seqio_vocabs.core import storage
from seqio_vocabs.core.errors import CacheError, DataError
from seqio_vocabs.core.framing import Framing
from seqio_vocabs.core.layout import LayoutOptions
from seqio_vocabs.core.once import lazy

if TYPE_CHECKING:
    from seqio_vocabs.tokenizer.tables import Tables
    from seqio_vocabs.tokenizer.tokenizer import Tokenizer

FILE_NAME = "tokenizer.zip"
_ARGUMENTS, _TOKEN_BYTES, _FILES = "arguments.json", "token_bytes.npy", "files/"
_IDS = ("vocab_size", "pad_id", "bos_id", "eos_id")


def summarize(tokenizer: "Tokenizer", texts: Iterable[str] = ()) -> dict[str, Any]:
    """What rows need of a tokenizer, for the manifest. `texts` are those that the objective adds to its examples."""
    return {
        **{name: getattr(tokenizer, name) for name in _IDS},
        "sentinel_ids": list(map(int, tokenizer.sentinel_ids)),
        "encoded": {text: tokenizer.encode(text, True) for text in texts if text},
        "framing": tokenizer._framing._asdict(),
    }


def write(tokenizer: "Tokenizer", folder: str) -> str | None:
    """Writes the copy and returns its checksum. A tokenizer that is a Python object has no files, and gets none."""
    origin: Any = tokenizer.origin
    if not hasattr(origin, "files"):
        return None
    arguments = {
        "file": origin.files.name,
        "layout": dataclasses.asdict(tokenizer.options),
        "encoding": origin.encoding and dataclasses.asdict(origin.encoding),
        "normalizer_overrides": origin.normalizer_overrides and origin.normalizer_overrides.hex(),
        "fast_kernel": origin.fast_kernel,
    }
    data = tokenizer._tables.shared(_zipped, origin.files, json.dumps(arguments))
    storage.write_bytes(os.path.join(folder, FILE_NAME), data)
    return hashlib.sha256(data).hexdigest()


def _zipped(tables: "Tables", files: Any, arguments: str) -> bytes:
    members = {_ARGUMENTS: arguments.encode(), **{_FILES + name: data for name, data in sorted(files.contents.items())}}
    if (table := _count_token_bytes(tables)) is not None:
        np.save(array := io.BytesIO(), table)
        members[_TOKEN_BYTES] = array.getvalue()
    with zipfile.ZipFile(result := io.BytesIO(), "w") as archive:
        for name, data in members.items():
            # A ZipInfo has a fixed date, so equal caches have equal bytes.
            archive.writestr(zipfile.ZipInfo(name), data, zipfile.ZIP_DEFLATED, 1)
    return result.getvalue()


def _count_token_bytes(tables: "Tables") -> np.ndarray | None:
    """[2, vocab_size]: each token's UTF-8 bytes inside a text, and at its start. A special token has none."""
    if tables.token_bytes is None:
        return None
    table = np.array(
        [list(map(len, by_id)) for by_id in (tables.token_bytes.later, tables.token_bytes.first)], np.int32
    )
    special = {token.id for token in tables.spec.added if token.special} | {
        *tables.id_map.roles,
        *tables.id_map.sentinel_ids,
    }
    table[:, [id for id in special if id is not None]] = 0
    return table


class CachedTokenizer:
    """Stands in for a cache's tokenizer, which can take seconds to load and a gigabyte to hold.

    It answers what rows need from the manifest. Only another question loads the tokenizer itself.
    """

    def __init__(self, summary: Mapping[str, Any], fingerprint: str, name: str, source: "str | Tokenizer") -> None:
        """`source` is the tokenizer, or the folder of a cache that has a copy of it."""
        self.vocab_size, self.pad_id, self.bos_id, self.eos_id = (summary[key] for key in _IDS)
        self.sentinel_ids, self.extra_ids = summary["sentinel_ids"], len(summary["sentinel_ids"])
        self.fingerprint, self._name, self._summary, self._source = fingerprint, name, summary, source
        # The fingerprint of the inputs' vocabulary, where a hand-written Task has another for those.
        self.of_inputs: str | None = summary.get("inputs")

    @classmethod
    def of(cls, tokenizer: "Tokenizer", manifest: Any) -> Self:
        """Stands in for a tokenizer that is at hand. `manifest` is its cache's, if that has one."""
        summary = summarize(tokenizer) | {"sha256": (getattr(manifest, "tokenizer", None) or {}).get("sha256")}
        return cls(summary, tokenizer.fingerprint, manifest.vocabulary if manifest else "a vocabulary", tokenizer)

    @property
    def has_copy(self) -> bool:
        return bool(self._summary.get("sha256"))

    @property
    def at_hand(self) -> "Tokenizer | None":
        """The tokenizer itself, if it needn't be loaded from a cache."""
        return None if isinstance(self._source, str) else self._source

    def light(self, folder: str, text: str) -> Self:
        """The same, without the tokenizer but with the ids of `text`, for the cache in `folder`."""
        encoded = {text: self.encode(text, True)} if text else {}
        summary = {**self._summary, "encoded": encoded, "framing": self._framing._asdict()}
        return type(self)(summary, self.fingerprint, self._name, folder)

    @lazy
    def _framing(self) -> Framing:
        """A manifest has it from version 4 on. For an earlier one, the tokenizer is loaded once."""
        if "framing" in self._summary:
            return Framing(**self._summary["framing"])
        if self.has_copy:
            return self.loaded._framing
        # Only a user's own object has no copy, and its BOS is all that frames a text.
        pad_id, bos_id = self.pad_id or 0, self.bos_id
        return Framing(pad_id, bos_id, bos_id, bos_id, is_like_t5=(bos_id, pad_id, self.eos_id) == (None, 0, 1))

    def __reduce__(self) -> tuple[Any, ...]:
        return CachedTokenizer, (self._summary, self.fingerprint, self._name, self._source)

    def __str__(self) -> str:
        return self._name

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") and name not in ("_spec", "_tables"):
            raise AttributeError(name)
        return getattr(self.loaded, name)

    def encode(self, text: str, parse_special_tokens: bool | None = None) -> list[int]:
        known = self._summary["encoded"].get(text) if parse_special_tokens else None
        return self.loaded.encode(text, parse_special_tokens) if known is None else known

    @lazy
    def loaded(self) -> "Tokenizer":
        if not isinstance(self._source, str):
            return self._source
        from seqio_vocabs.tokenizer.formats.files import TokenizerFiles
        from seqio_vocabs.tokenizer.formats.tiktoken import Encoding
        from seqio_vocabs.tokenizer.origin import FileOrigin
        from seqio_vocabs.tokenizer.tokenizer import Tokenizer

        archive = self._archive(self._source)
        given = json.loads(archive.read(_ARGUMENTS))
        contents = {
            name.removeprefix(_FILES): archive.read(name) for name in archive.namelist() if name.startswith(_FILES)
        }
        if encoding := given["encoding"]:
            encoding = Encoding(**encoding | {"special_tokens": tuple(map(tuple, encoding["special_tokens"]))})
        overrides = given["normalizer_overrides"] and bytes.fromhex(given["normalizer_overrides"])
        origin = FileOrigin(TokenizerFiles(None, given["file"], contents), encoding, overrides, given["fast_kernel"])
        tokenizer = Tokenizer(origin, LayoutOptions(**given["layout"]))
        if tokenizer.fingerprint != self.fingerprint:
            raise CacheError(
                f"The tokenizer in {self._source} now gives other ids than it gave the cache.", "Build the cache again."
            )
        return tokenizer

    @lazy
    def token_bytes(self) -> np.ndarray:
        """[2, vocab_size]: each token's UTF-8 bytes inside a text, and at its start."""
        if not isinstance(self._source, str):
            table = _count_token_bytes(self._source._tables)
        else:
            archive = self._archive(self._source)
            table = np.load(archive.open(_TOKEN_BYTES)) if _TOKEN_BYTES in archive.namelist() else None
        if table is None:
            raise DataError(f"The tokens of {self} don't each stand for fixed bytes.", "Leave tags=True out.")
        return table

    def _archive(self, folder: str) -> zipfile.ZipFile:
        path, hint = os.path.join(folder, FILE_NAME), "Pass the tokenizer that it was made with, as tokenizer=."
        if not self.has_copy:
            raise CacheError(f"The cache in {folder} has no copy of its tokenizer, which this needs.", hint)
        try:
            data = storage.read_bytes(path)
        except FileNotFoundError:
            raise CacheError(f"{path} is missing.", hint) from None
        if hashlib.sha256(data).hexdigest() != self._summary["sha256"]:
            raise CacheError(f"{path} is altered: its checksum differs.", hint)
        return zipfile.ZipFile(io.BytesIO(data))
