"""Takes a batch through the compiled loops."""

import itertools
from collections.abc import Sequence

import numpy as np
from numpy import uintp

from seqio_vocabs.core import ragged
from seqio_vocabs.core.compiling import in_place
from seqio_vocabs.tokenizer.compiled.bpe import CompiledBPE
from seqio_vocabs.tokenizer.compiled.buffers import Buffers
from seqio_vocabs.tokenizer.compiled.model import DeclinedError, PieceTable
from seqio_vocabs.tokenizer.compiled.normalizer import CompiledNormalizer, is_utf8
from seqio_vocabs.tokenizer.compiled.unigram import CompiledUnigram
from seqio_vocabs.tokenizer.compiled.words import Memo
from seqio_vocabs.tokenizer.engines.base import Encoded

# A larger batch goes through in parts, which bounds the buffers.
_PART_BYTES = 2 << 20
# Offsets in normalized text are int32.
_LONGEST_TEXT = 2**31 - 1


class Encoder:
    """Encodes batches. Any number of threads may call it at once."""

    def __init__(self, model: PieceTable) -> None:
        self._normalize = CompiledNormalizer(model)
        self._model = CompiledUnigram(model) if model.is_unigram else CompiledBPE(model)
        self._ids, self._unknown = model.ids, model.unknown
        # Each call takes a pair for itself, and puts it back.
        self.idle: list[tuple[Memo, Buffers]] = []

    def __call__(self, texts: Sequence[bytes]) -> Encoded:
        """Invalid UTF-8 becomes U+FFFD."""
        splits = ragged.offsets(np.fromiter(map(len, texts), np.int64, len(texts)))
        if splits[-1] <= _PART_BYTES:
            return self._encode_part(texts, splits)
        bounds = [0, *(np.flatnonzero(np.diff(splits[:-1] // _PART_BYTES)) + 1).tolist(), len(texts)]
        parts = [self._encode_part(texts[a:b], splits[a : b + 1] - splits[a]) for a, b in itertools.pairwise(bounds)]
        ids, lengths = map(np.concatenate, zip(*parts, strict=True))
        return ids, lengths

    def _encode_part(self, texts: Sequence[bytes], splits: np.ndarray) -> Encoded:
        joined = b"".join([*texts, b"\0"])
        data = np.frombuffer(joined, np.uint8)
        if not joined.isascii() and not is_utf8(data, splits):
            return self([text.decode(errors="replace").encode() for text in texts])
        try:
            memo, buffers = self.idle.pop()
        except IndexError:
            memo, buffers = Memo(), Buffers()
        encoded = self._run(data, splits, memo, buffers)
        # Not after an interruption, which may have left the memo half written.
        self.idle.append((memo, buffers))
        return encoded

    def _run(self, data: np.ndarray, splits: np.ndarray, memo: Memo, buffers: Buffers) -> Encoded:
        text, splits = self._normalize(data, splits, buffers)
        if len(text) > _LONGEST_TEXT:
            raise DeclinedError("The normalized text is too long.")
        words = memo.words(text, splits, self._model.cuts, buffers)
        # No word has more pieces than bytes.
        pieces, piece_splits = buffers.get("pieces", len(text), np.int32), np.empty_like(splits)
        self._model(text, words, pieces, piece_splits, buffers)
        ids, lengths = np.empty(piece_splits[-1], np.int32), np.empty(len(splits) - 1, np.int32)
        return ids[: _to_ids(pieces, piece_splits, self._ids, self._unknown, ids, lengths)], lengths


@in_place
def _to_ids(
    pieces: np.ndarray, splits: np.ndarray, table: np.ndarray, unknown: int, ids: np.ndarray, lengths: np.ndarray
) -> int:
    """Turns pieces into ids, and fuses each run of unknown pieces into one."""
    count = 0
    for index in range(len(lengths)):
        first, was_unknown = count, False
        for at in range(splits[index], splits[index + 1]):
            piece = pieces[uintp(at)]
            ids[uintp(count)] = table[uintp(piece)]
            count += 1 - (was_unknown & (piece == unknown))
            was_unknown = piece == unknown
        lengths[index] = count - first
    return count
