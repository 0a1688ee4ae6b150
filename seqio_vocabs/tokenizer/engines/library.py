"""One face for tokenizers 0.23 and 1.0."""

import json
import os
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import tokenizers

# 1.0 encodes only once compiled.
COMPILES = hasattr(tokenizers.Tokenizer, "compile")


def use_one_thread() -> None:
    """For the whole process. By default the library starts a thread for each core."""
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    getattr(tokenizers, "set_max_threads", lambda count: None)(1)


class LibraryTokenizer:
    def __init__(self, document: Mapping[str, Any], parse_special_tokens: bool = True) -> None:
        loaded: Any = tokenizers.Tokenizer.from_str(json.dumps(document))
        self._as_text = not parse_special_tokens
        if not COMPILES:
            loaded.encode_special_tokens = self._as_text
        self.native = loaded.compile() if COMPILES else loaded

    def added_ids(self) -> dict[str, int]:
        """By their own spelling, under which 1.0's `token_to_id` doesn't know the normalized ones."""
        tokens = self.native.added_tokens if COMPILES else self.native.get_added_tokens_decoder()
        return {token.content: id for id, token in tokens.items()}

    def encode(self, texts: Sequence[str]) -> list[Any]:
        if not COMPILES:
            return [encoding.ids for encoding in self.native.encode_batch_fast(texts, add_special_tokens=False)]
        encodings = self.native.encode_batch(texts, add_special_tokens=False, encode_special_tokens=self._as_text)
        return [np.from_dlpack(encoding.ids_dlpack) if len(encoding) else () for encoding in encodings]


def parsed_scores(scores: Sequence[float]) -> list[float]:
    """Unigram scores as the library reads them from JSON: some an ulp off, which decides ties."""
    model = {"type": "Unigram", "unk_id": 0, "vocab": [[str(index), score] for index, score in enumerate(scores)]}
    loaded = tokenizers.Tokenizer.from_str(json.dumps({"version": "1.0", "added_tokens": [], "model": model}))
    return [score for _, score in json.loads(loaded.to_str())["model"]["vocab"]]
