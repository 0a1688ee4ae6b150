"""Padded batches of ids, for a vocabulary and for a `Tokenizer` alike."""

import itertools
import re
import sys
from collections.abc import Sequence
from typing import Any, Literal

import numpy as np

from seqio_vocabs.core.errors import VocabularyError
from seqio_vocabs.core.text import clean
from seqio_vocabs.tokenizer.id_filter import as_list

Side = Literal["left", "right"]


class PaddedBatches:
    """Gives `encode_batch` and `decode_batch` to a class that has these members."""

    pad_id: Any
    bos_id: Any
    eos_id: Any
    decode: Any
    _encode_many: Any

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
        """Encodes several texts into one padded array.

        Args:
            texts: The texts. A single string is a batch of one.
            pad_id: The id that fills the rows. By default it is the vocabulary's, or 0 if that has none.
            side: Where the padding goes: "right" or "left".
            max_length: The most ids in a row. A longer text is truncated, but an added BOS or EOS stays.
            truncation_side: The end at which a long text loses ids: "right" or "left".
            multiple: The array's width is the longest length, rounded up to a multiple of this. It must divide
                `max_length`.
            add_bos: Begin each text with BOS.
            add_eos: End each text with EOS.
            parse_special_tokens: If False, the spelling of a special token in a text is encoded as ordinary text.
            parse_role_names: If True, `<BOS>` and `<EOS>` in a text stand for those tokens, whatever the tokenizer
                calls them. Each part between them is encoded as a text of its own.

        Returns:
            Two int32 NumPy arrays, the ids of shape `[texts, width]` and each text's length.

        Raises:
            VocabularyError: The vocabulary lacks a BOS or EOS that was asked for, or `max_length` doesn't fit
                `multiple`.

        Examples:
            >>> vocabulary = sv.load(sv.tasks.DEMO_TOKENIZER)
            >>> ids, lengths = vocabulary.encode_batch(["the shore crab", "kelp"], multiple=8, add_eos=True)
            >>> ids.shape
            (2, 8)
            >>> vocabulary.decode_batch(ids, lengths)
            ['the shore crab', 'kelp']
        """
        _check_side(side)
        _check_side(truncation_side)
        start = [self._role_id("BOS")] if add_bos else []
        end = [self._role_id("EOS")] if add_eos else []
        if multiple < 1 or (
            max_length is not None and (max_length < max(len(start + end), 1) or max_length % multiple)
        ):
            raise VocabularyError(
                f"max_length={max_length} and multiple={multiple} don't fit together.",
                "multiple must be positive and divide max_length, and max_length must be large enough for any added "
                "BOS and EOS.",
            )
        texts = _as_texts(texts)
        if parse_role_names:
            rows = [self._encode_with_role_names(text, parse_special_tokens) for text in texts]
        else:
            rows = self._encode_many(texts, parse_special_tokens)
        if max_length is not None:
            capacity = max_length - len(start + end)
            rows = [
                row[:capacity] if truncation_side == "right" else row[max(len(row) - capacity, 0) :] for row in rows
            ]
        lengths = np.array([len(row) + len(start + end) for row in rows], np.int32)
        width = -(-int(lengths.max(initial=0)) // multiple) * multiple
        ids = np.full((len(rows), width), (self.pad_id or 0) if pad_id is None else pad_id, np.int32)
        for padded, row, length in zip(ids, rows, lengths, strict=True):
            padded[slice(length) if side == "right" else slice(width - length, width)] = start + row + end
        return ids, lengths

    def _role_id(self, role: str) -> int:
        id = self.bos_id if role == "BOS" else self.eos_id
        if id is None:
            raise VocabularyError(
                f"The vocabulary has no {role} token.", f"Load the vocabulary with {role.lower()}_token to name one."
            )
        return id

    def _encode_with_role_names(self, text: str | bytes, parse_special_tokens: bool) -> list[int]:
        parts = re.split("<(BOS|EOS)>", clean(text, sys.maxsize))
        first, *rows = self._encode_many(parts[::2], parse_special_tokens)
        return first + [id for role, row in zip(parts[1::2], rows, strict=True) for id in (self._role_id(role), *row)]

    def decode_batch(self, ids: Any, lengths: Any = None, *, side: Side = "right", **options: bool) -> list[str]:
        """Decodes each row of a padded array.

        Args:
            ids: Lists, or an array of NumPy, JAX, TensorFlow or PyTorch, of shape `[texts, width]`.
            lengths: The number of ids in each row. Without it, the padding must be the vocabulary's `pad_id`.
            side: Where the padding is: "right" or "left".
            **options: The options of `decode`.

        Returns:
            One text for each row.

        Raises:
            VocabularyError: `ids` isn't two-dimensional, or `lengths` doesn't fit it.
        """
        _check_side(side)
        if isinstance(ids, tuple) and [getattr(part, "ndim", None) for part in ids] == [2, 1]:
            raise VocabularyError("Got ids and lengths as one argument.", "Write decode_batch(*encode_batch(texts)).")
        shape = "decode_batch takes ids of shape [texts, width], and decode takes one row"
        rows = [_listed(row, shape) for row in _listed(ids, shape)]
        if lengths is not None:
            lengths = _listed(lengths, "lengths takes one number for each row")
            if len(lengths) != len(rows):
                raise VocabularyError(
                    f"There are {len(lengths)} lengths for {len(rows)} rows.", "Pass one for each row."
                )
            rows = [_unpadded(row, length, side) for row, length in zip(rows, lengths, strict=True)]
        elif side == "left":
            # Padding that is also EOS would end the text before it began.
            rows = [list(itertools.dropwhile(lambda id: id == self.pad_id, row)) for row in rows]
        return [self.decode(row, **options) for row in rows]


def _check_side(side: str) -> None:
    if side not in ("left", "right"):
        raise VocabularyError(f"{side!r} isn't a side.", "Pass 'left' or 'right'.")


def _listed(values: Any, expected: str) -> list[Any]:
    try:
        return list(as_list(values))
    except TypeError:
        raise VocabularyError(f"Got a single {type(values).__name__}, but {expected}.", "Pass a list.") from None


def _as_texts(texts: Any) -> list[Any]:
    if getattr(texts, "shape", None) == ():
        texts = np.asarray(texts).item()
    return [texts] if isinstance(texts, str | bytes) else _listed(texts, "encode_batch takes a string or a list")


def _unpadded(row: list[int], length: Any, side: Side) -> list[int]:
    if not hasattr(length, "__index__") or not 0 <= length <= len(row):
        raise VocabularyError(
            f"The length {length!r} doesn't fit a row of {len(row)} ids.",
            "Pass the lengths that encode_batch returned.",
        )
    return row[:length] if side == "right" else row[len(row) - length :]
