"""Runs a tokenizer with the tokenizers library."""

import json
from collections.abc import Sequence
from typing import Any

import numpy as np

from seqio_vocabs.engines.python import library
from seqio_vocabs.engines.python.base import Encoded, PythonEngine, flatten, library_errors
from seqio_vocabs.formats import huggingface_writer
from seqio_vocabs.once import lazy

_MEND = "Check the tokenizer's file, or try another version of tokenizers."
# Stands in for a hidden token's spelling. It is longer than any word that the file's own tokens could match.
_UNSPELLABLE = "hidden-7c1f09d4b6e84a52a3d05e9b8f216c7d-"


class HuggingFaceEngine(PythonEngine):
    def encode(self, texts: Sequence[str], parse_special_tokens: bool) -> Encoded:
        tokenizer, ids = self._parsing if parse_special_tokens else self._plain
        with library_errors("tokenizers", _MEND):
            return flatten(tokenizer.encode(texts), ids)

    def decode(self, ids: Sequence[int]) -> str:
        with library_errors("tokenizers", _MEND):
            return self._parsing[0].native.decode(self._library_ids[ids].tolist(), skip_special_tokens=False)

    @lazy
    def _parsing(self) -> tuple[library.Tokenizer, np.ndarray]:
        return self._load(parse_special_tokens=True)

    @lazy
    def _plain(self) -> tuple[library.Tokenizer, np.ndarray]:
        return self._load(parse_special_tokens=False)

    @lazy
    def _library_ids(self) -> np.ndarray:
        by_token = {self.spec.tokens[id]: library_id for library_id, id in enumerate(self._parsing[1].tolist())}
        return np.array([by_token.get(token, 0) for token in self.spec.tokens])

    def _load(self, parse_special_tokens: bool) -> tuple[library.Tokenizer, np.ndarray]:
        """The library's tokenizer, and our id for each of its own: it numbers added tokens as it likes."""
        document = json.loads(self.spec.native) if self.spec.native else None
        if document is None or (document.get("version") == "2.0" and not library.COMPILES):
            document = huggingface_writer.write(self.spec)
        document.update(padding=None, truncation=None, post_processor=None)
        document["added_tokens"] = [huggingface_writer.write_added_token(token) for token in self.spec.added]
        model = document["model"]
        spellings = [entry[0] for entry in model["vocab"]] if isinstance(model["vocab"], list) else list(model["vocab"])
        # The library gives `</s>` its id even as text, when the model holds it too.
        aliased = [token for token in self.spec.added if token.content != self.spec.tokens[token.id]]
        hidden = self.spec.hidden_ids if aliased or not parse_special_tokens else ()
        _renumber(model, spellings, {str(self.spec.tokens[id]) for id in hidden})
        with library_errors("tokenizers", _MEND):
            tokenizer = library.Tokenizer(document, parse_special_tokens)
        known = {token: id for id, token in enumerate(self.spec.tokens)}
        ids = {index: known.get(token, 0) for index, token in enumerate(spellings)}
        added_ids = tokenizer.added_ids()
        ids |= {added_ids[token.content]: token.id for token in self.spec.added if token.content in added_ids}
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
        model["merges"] = [pair for pair in pairs if hidden.isdisjoint((*pair, "".join(pair)))]
