"""Runs a tokenizer with the tokenizers library."""

import json
import secrets
from collections.abc import Sequence
from typing import Any

import numpy as np

from seqio_vocabs.core.once import lazy, once_per_owner
from seqio_vocabs.core.spec import BPE, AddedToken
from seqio_vocabs.tokenizer.engines import library
from seqio_vocabs.tokenizer.engines.base import Encoded, LibraryEngine, flatten, library_errors
from seqio_vocabs.tokenizer.formats import huggingface_writer

_HINT = "Check the tokenizer's file, or try another version of tokenizers."
# Stands in for a hidden token's spelling. It is longer than any word that the file's own tokens could match.
_UNSPELLABLE = "hidden-7c1f09d4b6e84a52a3d05e9b8f216c7d-"
# Each text has a fixed cost, in the library and here. So short ones go in joined, each ended by an added token.
# No data can hold it, since it is drawn anew in each process.
_END = f"\x01{secrets.token_hex(12)}\x02"
_END_ID = -1
_SHORT_CHARACTERS = 400
_TEXTS_JOINED = 64


class HuggingFaceEngine(LibraryEngine):
    def encode(self, texts: Sequence[str], parse_special_tokens: bool) -> Encoded:
        tokenizer, ids = self._parsing if parse_special_tokens else self._plain
        with library_errors("tokenizers", _HINT):
            if (
                len(texts) < _TEXTS_JOINED
                or not self._can_join
                or sum(map(len, texts)) > _SHORT_CHARACTERS * len(texts)
            ):
                if (alike := self._count_alike(parse_special_tokens)) < len(ids) // 2:
                    return flatten(tokenizer.encode(texts), ids)
                flat, lengths = flatten(tokenizer.encode(texts))
                return (flat if flat.max(initial=0) < alike else ids.take(flat)), lengths
            groups = (texts[at : at + _TEXTS_JOINED] for at in range(0, len(texts), _TEXTS_JOINED))
            flat, _ = flatten(tokenizer.encode([_END.join(group) + _END for group in groups]), ids)
        ends = np.flatnonzero(flat == _END_ID)
        return np.delete(flat, ends), np.diff(ends, prepend=-1).astype(np.int32) - 1

    def decode(self, ids: Sequence[int]) -> str:
        with library_errors("tokenizers", _HINT):
            return self._parsing[0].native.decode(self._library_ids[ids].tolist(), skip_special_tokens=False)

    @lazy
    def _can_join(self) -> bool:
        """Whether a text after an added token is encoded as if it stood alone, and no token reaches into `_END`."""
        spec = self.spec
        return (
            isinstance(spec.model, BPE)
            and spec.model.byte_level
            and all(step.kind == "NFC" for step in spec.normalizers)
            and all(step.kind in ("Split", "Digits") for step in spec.splitters)
            and not any(_END[0] in token.content for token in spec.added)
        )

    @once_per_owner
    def _count_alike(self, parse_special_tokens: bool) -> int:
        """Below this number the library's ids are ours. Mostly only a few added tokens, at the end, have others."""
        ids = (self._parsing if parse_special_tokens else self._plain)[1]
        return int(np.append(ids != np.arange(len(ids)), True).argmax())

    @lazy
    def _parsing(self) -> tuple[library.LibraryTokenizer, np.ndarray]:
        return self._load(parse_special_tokens=True)

    @lazy
    def _plain(self) -> tuple[library.LibraryTokenizer, np.ndarray]:
        return self._load(parse_special_tokens=False)

    @lazy
    def _library_ids(self) -> np.ndarray:
        ids = enumerate(self._parsing[1].tolist())
        by_token = {self.spec.tokens[id]: library_id for library_id, id in ids if id != _END_ID}
        return np.array([by_token.get(token, 0) for token in self.spec.tokens])

    def _load(self, parse_special_tokens: bool) -> tuple[library.LibraryTokenizer, np.ndarray]:
        """The library's tokenizer, and our id for each of its own: it numbers added tokens as it likes."""
        document = json.loads(self.spec.native) if self.spec.native else None
        if document is None or (document.get("version") == "2.0" and not library.COMPILES):
            document = huggingface_writer.write(self.spec)
        document.update(padding=None, truncation=None, post_processor=None)
        end = [AddedToken(len(self.spec.tokens), _END, special=False)] if self._can_join else []
        document["added_tokens"] = [huggingface_writer.write_added_token(token) for token in (*self.spec.added, *end)]
        model = document["model"]
        spellings = [entry[0] for entry in model["vocab"]] if isinstance(model["vocab"], list) else list(model["vocab"])
        # The library gives `</s>` its id even as text, when the model holds it too.
        aliased = [token for token in self.spec.added if token.content != self.spec.tokens[token.id]]
        hidden = self.spec.hidden_ids if aliased or not parse_special_tokens else ()
        _renumber(model, spellings, {str(self.spec.tokens[id]) for id in hidden})
        with library_errors("tokenizers", _HINT):
            tokenizer = library.LibraryTokenizer(document, parse_special_tokens)
        known = {token: id for id, token in enumerate(self.spec.tokens)}
        ids = {index: known.get(token, 0) for index, token in enumerate(spellings)}
        added_ids = tokenizer.added_ids()
        ids |= {added_ids[token.content]: token.id for token in self.spec.added if token.content in added_ids}
        ids |= {added_ids[token.content]: _END_ID for token in end}
        return tokenizer, np.array([ids.get(index, 0) for index in range(max(ids) + 1)], np.int32)


def _renumber(model: dict[str, Any], spellings: list[str], hidden: set[str]) -> None:
    """Numbers the model's tokens without gaps, and puts the `hidden` ones out of any text's reach."""
    if isinstance(model["vocab"], list):
        model["vocab"] = [["" if token in hidden else token, score] for token, score in model["vocab"]]
        return
    model["vocab"] = {_UNSPELLABLE + token if token in hidden else token: id for id, token in enumerate(spellings)}
    if model.get("unk_token") in hidden:
        model["unk_token"] = _UNSPELLABLE + model["unk_token"]
    if hidden and "merges" in model:
        pairs = (merge.split(" ") if isinstance(merge, str) else merge for merge in model["merges"])
        model["merges"] = [(a, b) for a, b in pairs if not (a in hidden or b in hidden or a + b in hidden)]
