"""The members that every vocabulary of this package has."""

import abc
import re
from collections.abc import Sequence
from typing import Any, Literal

import numpy as np
import seqio
import tensorflow as tf

from seqio_vocabs.errors import VocabularyError
from seqio_vocabs.layout import round_up_embedding
from seqio_vocabs.vocabularies.id_filter import as_list

Side = Literal["left", "right"]


class Vocabulary(seqio.Vocabulary):
    """A `seqio.Vocabulary` that is equal to any other with the same `fingerprint`."""

    @property
    @abc.abstractmethod
    def fingerprint(self) -> str:
        """A digest of all that decides the ids; not of the path, the engine or a library's version."""

    def __eq__(self, other: object) -> bool:
        return self.fingerprint == (
            other.fingerprint if isinstance(other, Vocabulary) else self._stock_fingerprint(other)
        )

    def __hash__(self) -> int:
        return hash(self.fingerprint)

    def _stock_fingerprint(self, other: object) -> str | None:
        """The fingerprint of `other`, if it is SeqIO's class of this kind."""
        return None

    @property
    def bos_id(self) -> int | None:
        return None

    @property
    def bos_token_id(self) -> int | None:
        return self.bos_id

    @property
    def eos_token_id(self) -> int | None:
        return self.eos_id

    @property
    def embedding_size(self) -> int:
        """The rows of the model's embedding, at least `vocab_size`."""
        return round_up_embedding(self.vocab_size)

    @property
    def num_extra_tokens(self) -> int:
        return 0

    @property
    def adds_space(self) -> bool:
        """Whether the first word is encoded as if a space came before it."""
        return False

    @property
    def engine(self) -> str:
        """What runs `encode_tf`: "graph" or "python"."""
        return "graph"

    def sentinel_id(self, index: int) -> int:
        """The id of `<extra_id_{index}>`."""
        raise VocabularyError(f"There is no sentinel {index}: the vocabulary has {self.extra_ids}. Raise extra_ids.")

    def to_source_ids(self, ids: Any) -> Any:
        """From the model's ids to those of the tokenizer's own files. Lists, arrays and tensors keep their type."""
        return ids

    def from_source_ids(self, ids: Any) -> Any:
        """The inverse of `to_source_ids`."""
        return ids

    def _encode_many(self, texts: Sequence[Any], parse_special_tokens: bool) -> list[list[int]]:
        return [list(self.encode(text)) for text in texts]

    def encode_batch(
        self,
        texts: str | Sequence[str],
        *,
        pad_id: int | None = None,
        side: Side = "right",
        max_length: int | None = None,
        truncation_side: Side = "right",
        multiple: int = 1,
        add_bos: bool = False,
        add_eos: bool = False,
        parse_special_tokens: bool = True,
        parse_role_names: bool = False,
    ) -> tuple[np.ndarray, np.ndarray]:
        """Returns padded ids, [texts, width], and each text's length, both int32.

        Args:
            texts: One string is a batch of one.
            pad_id: By default the vocabulary's, or 0 if it has none.
            side: Where the padding goes.
            max_length: Longer texts lose ids on `truncation_side`. An added BOS or EOS stays.
            multiple: The width is the longest length, rounded up to this.
            parse_role_names: `<BOS>` and `<EOS>` in a text stand for those tokens.
        """
        _check_side(side)
        _check_side(truncation_side)
        start = [self._role_id("BOS")] if add_bos else []
        end = [self._role_id("EOS")] if add_eos else []
        if multiple < 1 or (
            max_length is not None and (max_length < max(len(start + end), 1) or max_length % multiple)
        ):
            raise VocabularyError(
                f"max_length={max_length} and multiple={multiple} don't fit. Pass a positive multiple, "
                "and a max_length that it divides and that has room for BOS and EOS."
            )
        texts = [texts] if isinstance(texts, str | bytes) else as_list(texts)
        if parse_role_names:
            rows = [self._encode_with_role_names(text, parse_special_tokens) for text in texts]
        else:
            rows = self._encode_many(texts, parse_special_tokens)
        if max_length is not None:
            room = max_length - len(start + end)
            rows = [row[:room] if truncation_side == "right" else row[max(len(row) - room, 0) :] for row in rows]
        lengths = np.array([len(row) + len(start + end) for row in rows], np.int32)
        width = -(-int(lengths.max(initial=0)) // multiple) * multiple
        ids = np.full((len(rows), width), (self.pad_id or 0) if pad_id is None else pad_id, np.int32)
        for padded, row, length in zip(ids, rows, lengths, strict=True):
            padded[slice(length) if side == "right" else slice(width - length, width)] = start + row + end
        return ids, lengths

    def _role_id(self, role: str) -> int:
        id = self.bos_id if role == "BOS" else self.eos_id
        if id is None:
            raise VocabularyError(f"The vocabulary has no {role} token. Name one with {role.lower()}_token.")
        return id

    def _encode_with_role_names(self, text: str | bytes, parse_special_tokens: bool) -> list[int]:
        parts = re.split("<(BOS|EOS)>", text.decode(errors="replace") if isinstance(text, bytes) else text)
        first, *rows = self._encode_many(parts[::2], parse_special_tokens)
        return first + [id for role, row in zip(parts[1::2], rows, strict=True) for id in (self._role_id(role), *row)]

    def decode_batch(self, ids: Any, lengths: Any = None, *, side: Side = "right", **options: bool) -> list[str]:
        """The text of each row of a NumPy, JAX, TensorFlow or PyTorch array. `options` are those of `decode`.

        `side` is where the padding lies. Without `lengths`, whole rows are decoded.
        """
        _check_side(side)
        rows = as_list(ids)
        if any(np.ndim(row) != 1 for row in rows):
            raise VocabularyError("decode_batch takes ids of shape [texts, width]. For one text, use decode.")
        if lengths is not None:
            lengths = as_list(lengths)
            if len(lengths) != len(rows) or any(not 0 <= n <= len(row) for row, n in zip(rows, lengths, strict=True)):
                raise VocabularyError(f"lengths {lengths} don't fit {len(rows)} rows of ids. Pass one for each row.")
            rows = [row[:n] if side == "right" else row[len(row) - n :] for row, n in zip(rows, lengths, strict=True)]
        return [self.decode(row, **options) for row in rows]

    def _encode(self, s: Any) -> Sequence[int]:
        return self.encode(s)

    def _decode(self, ids: Sequence[int]) -> Any:
        return self.decode(ids)

    def _encode_tf(self, s: tf.Tensor) -> tf.Tensor:
        return self.encode_tf(s)

    def _decode_tf(self, ids: tf.Tensor) -> tf.Tensor:
        return self.decode_tf(ids)


def _check_side(side: str) -> None:
    if side not in ("left", "right"):
        raise VocabularyError(f"{side!r} isn't a side. Pass 'left' or 'right'.")
