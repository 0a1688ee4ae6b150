"""Describes and runs a user's own object, which has `encode` and `decode`."""

import inspect
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from seqio_vocabs.core.errors import VocabularyError
from seqio_vocabs.core.spec import Foreign, Roles, Spec
from seqio_vocabs.tokenizer.engines.base import Encoded, LibraryEngine, TokenFinder, flatten

# What the object makes of these goes into the fingerprint, so they must never change.
_PROBES = ("Tide pools: 12,345 crabs aren't here.", "  two\n\n\tlines ", "naïve 海藻 Ёж 🦀")


def describe(tokenizer: Any, vocab_size: int | None) -> Spec:
    if not all(callable(getattr(tokenizer, method, None)) for method in ("encode", "decode")):
        raise VocabularyError(
            f"A {type(tokenizer).__name__} lacks encode or decode.", "For a file or a name, use load."
        )
    if vocab_size is None:
        has_length = hasattr(tokenizer, "__len__")
        vocab_size = len(tokenizer) if has_length else _number(tokenizer, "vocab_size", "n_vocab", "get_vocab_size")
    if vocab_size is None:
        raise VocabularyError(f"A {type(tokenizer).__name__} doesn't say how many ids it has.", "Pass vocab_size.")
    roles = {role: _number(tokenizer, f"{role}_token_id", f"{role}_id") for role in Roles._fields}
    tokens = [_attempt(_speller(tokenizer), id) for id in range(vocab_size)]
    vocab = {token: id for id, token in enumerate(tokens) if token is not None}
    behaviour = repr([_attempt(_encoder(tokenizer, parse_special_tokens=True), probe) for probe in _PROBES])
    return Spec("python", tokens, Foreign(vocab, tokenizer, range(vocab_size), behaviour), roles=Roles(**roles))


def _number(tokenizer: Any, *names: str) -> int | None:
    for name in names:
        value = getattr(tokenizer, name, None)
        value = value() if callable(value) else value
        if isinstance(value, int) and value >= 0:
            return value
    return None


def _attempt(function: Callable[[Any], Any], argument: Any) -> Any:
    """None where the object has no answer, as for an unused id or a letter outside its alphabet."""
    try:
        return function(argument)
    except (LookupError, ValueError):
        return None


def _speller(tokenizer: Any) -> Callable[[int], str]:
    for name in ("id_to_token", "convert_ids_to_tokens", "id_to_piece"):
        if hasattr(tokenizer, name):
            return getattr(tokenizer, name)
    return lambda id: tokenizer.decode([id]) or f"<id_{id}>"


def _accepted(method: Callable[..., Any], **settings: Any) -> dict[str, Any]:
    signature = _attempt(inspect.signature, method)
    return {name: value for name, value in settings.items() if signature and name in signature.parameters}


def _encoder(tokenizer: Any, parse_special_tokens: bool) -> Callable[[str], list[int]]:
    settings = _accepted(
        tokenizer.encode,
        add_special_tokens=False,
        encode_special_tokens=not parse_special_tokens,
        allowed_special="all" if parse_special_tokens else set(),
        disallowed_special=(),
    )
    if hasattr(tokenizer, "split_special_tokens"):  # transformers takes it among its **kwargs.
        settings["split_special_tokens"] = not parse_special_tokens

    def encode(text: str) -> list[int]:
        result = tokenizer.encode(text, **settings)
        return [int(id) for id in getattr(result, "ids", result)]

    return encode


class ForeignEngine(LibraryEngine):
    def __init__(self, spec: Spec) -> None:
        super().__init__(spec)
        assert isinstance(spec.model, Foreign)
        self._tokenizer = spec.model.tokenizer
        self._ids = np.array(spec.model.ids)
        self._size = len(self._ids)
        self._own_ids = np.full(len(spec.tokens), self._size)
        self._own_ids[self._ids] = np.arange(self._size)
        self._added = TokenFinder(spec.added)
        # Where the special tokens go by other names, their own names are text.
        self._parses = all(token.content == spec.tokens[token.id] for token in spec.added)
        self._eos_is_ordinary = any(token.ordinary and token.id == spec.roles.eos for token in spec.added)
        self._encoders = {parse: _encoder(self._tokenizer, parse) for parse in (False, True)}
        self._decode_settings = _accepted(self._tokenizer.decode, skip_special_tokens=False)

    def encode(self, texts: Sequence[str], parse_special_tokens: bool) -> Encoded:
        if parse_special_tokens:
            return flatten([self._added.encode(text, lambda part: self._encode(part, self._parses)) for text in texts])
        return flatten([self._encode(text, False) for text in texts])

    def _encode(self, text: str, parse_special_tokens: bool) -> list[int]:
        own_ids = self._encoders[parse_special_tokens](text)
        if own_ids and not 0 <= min(own_ids) <= max(own_ids) < self._size:
            raise VocabularyError(
                f"The tokenizer gave an id outside its {self._size} ids.", "Pass the right vocab_size."
            )
        ids = self._ids[own_ids].tolist()
        eos = self.spec.roles.eos
        if not parse_special_tokens and eos is not None and eos in ids and not self._eos_is_ordinary:
            raise VocabularyError(
                f"The tokenizer turned text into its EOS token, {self.spec.tokens[eos]!r}, and can't be told not to.",
                "Pass parse_special_tokens=True, or load its files with load().",
            )
        return ids

    def decode(self, ids: Sequence[int]) -> str:
        parts = []
        for is_own, group in itertools.groupby(ids, key=lambda id: self._own_ids[id] < self._size):
            if is_own:
                parts.append(self._tokenizer.decode(self._own_ids[list(group)].tolist(), **self._decode_settings))
            else:
                parts += [self.spec.tokens[id] for id in group]
        return "".join(parts)
