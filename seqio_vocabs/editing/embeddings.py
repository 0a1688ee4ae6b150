"""Carries a checkpoint's rows from one vocabulary to another."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from seqio_vocabs.core.errors import VocabularyError
from seqio_vocabs.editing.building import Editable, tokenizer_of
from seqio_vocabs.editing.probe import Probe
from seqio_vocabs.tokenizer.tokenizer import Tokenizer


def carry_embedding(matrix: Any, old: Editable, new: Editable, axis: int = 0) -> np.ndarray:
    """Converts a model's embedding, output matrix or bias from one vocabulary to another.

    Use it after `extend`, or after renumbering with `t5_start_tokens=True`. The command `seqio-vocabs carry` does the
    same for a whole checkpoint. Each id of the new vocabulary gets its row like this:

    - A token that both vocabularies have keeps its old row, bit for bit, at its new id.
    - A new word or intermediate token starts at the mean of its old pieces.
    - A new token for padding, BOS, EOS or UNK gets the row of the old token with that role, if there was one. Only EOS
      gets the row of the old EOS.
    - Any other new special token, and a new row that only pads the matrix, starts at the mean of all old tokens, since
      a row of zeros can get the highest logit.

    Args:
        matrix: An array of floats, of any kind that NumPy reads. It isn't changed.
        old: The vocabulary or `Tokenizer` that the model was trained with.
        new: The vocabulary or `Tokenizer` to move to.
        axis: The axis that runs over the ids. Pass 1 for a matrix of shape `[features, ids]`, such as T5X's
            `logits_dense`.

    Returns:
        A new array of the same dtype, with `new.embedding_size` rows on `axis`.

    Raises:
        VocabularyError: The matrix has fewer rows than `old` has ids, or doesn't hold floats.

    Examples:
        >>> import numpy as np
        >>> old = sv.load(sv.tasks.DEMO_TOKENIZER)
        >>> new = sv.extend(old, ["bladderwrack"])
        >>> carried = sv.carry_embedding(np.ones((old.embedding_size, 16), np.float32), old, new)
        >>> carried.shape == (new.embedding_size, 16)
        True
    """
    source, target = tokenizer_of(old, "carry_embedding"), tokenizer_of(new, "carry_embedding")
    matrix = np.asarray(matrix)
    if not -matrix.ndim <= axis < matrix.ndim or matrix.shape[axis] < source.vocab_size:
        raise VocabularyError(
            f"The matrix has shape {matrix.shape}, without the old {source.vocab_size:,} rows on axis {axis}.",
            "Check the axis, and pass as `old` the vocabulary that the checkpoint was trained with.",
        )
    if matrix.dtype.kind in "iubOSU":
        raise VocabularyError(
            f"The matrix holds {matrix.dtype}, but new rows are means of old ones, which needs floats.",
            "Convert it to floats first.",
        )
    rows = np.moveaxis(matrix, axis, 0)
    result = np.empty((target.embedding_size, *rows.shape[1:]), rows.dtype)
    result[:] = rows[: source.vocab_size].mean(0, dtype=np.float64)
    padding = slice(max(source.vocab_size, target.vocab_size), min(len(rows), len(result)))
    result[padding] = rows[padding]
    same = same_tokens(source, target)
    result[list(same)] = rows[list(same.values())]
    special = _special_ids(target) | set(target._spec.roles)
    words = [id for id, token in enumerate(target._spec.tokens) if token and id not in same and id not in special]
    for id, pieces in zip(words, _old_pieces(source, target, words), strict=True):
        if pieces:
            result[id] = rows[pieces].mean(0, dtype=np.float64)
    return np.ascontiguousarray(np.moveaxis(result, 0, axis))


def _bytes_of(tokenizer: Tokenizer) -> Sequence[bytes]:
    table = tokenizer._tables.token_bytes
    return table.later if table else [(token or "").encode() for token in tokenizer._spec.tokens]


def _identities(tokenizer: Tokenizer) -> list[tuple[str | None, bytes | None]]:
    """A spelling alone doesn't tell an ordinary token: `é` is a letter in one tokenizer and a byte in another."""
    spec = tokenizer._spec
    named = {token.id for token in spec.added if token.special and not token.ordinary} | {spec.roles.unk}
    pairs = enumerate(zip(spec.tokens, _bytes_of(tokenizer), strict=True))
    return [(token, data if data and id not in named else None) for id, (token, data) in pairs]


def same_tokens(source: Tokenizer, target: Tokenizer, by_role: bool = True) -> dict[int, int]:
    """By new id, the old id of the same token, or failing that of the token with the same role."""
    old, new = _identities(source), _identities(target)
    old_ids = {identity: id for id, identity in enumerate(old)}
    roles = zip(target._spec.roles, source._spec.roles, strict=True)
    same = {id: old_id for id, old_id in roles if by_role and id is not None and old_id is not None}
    # A new pad with EOS's row would be as likely as EOS, and the model would no longer stop.
    same = {id: old_id for id, old_id in same.items() if old_id != source.eos_id or id == target.eos_id}
    old_special, new_special = _special_ids(source), _special_ids(target)
    for id, identity in enumerate(new):
        if id < len(old) and old[id] == identity:
            same[id] = id
        elif identity in old_ids and identity[0] is not None:
            same[id] = old_ids[identity]
        elif (old_id := source._spec.find(identity[0] or "")) is not None and (
            id in new_special or old_id in old_special
        ):
            # Naming a token as special changes what it decodes to, but not what the model has learned of it.
            same[id] = old_id
    return same


def _special_ids(tokenizer: Tokenizer) -> set[int]:
    return {token.id for token in tokenizer._spec.added if token.special}


def _old_pieces(source: Tokenizer, target: Tokenizer, ids: list[int]) -> list[list[int]]:
    if not ids:
        return []
    new_bytes = _bytes_of(target)
    wanted = [new_bytes[id] for id in ids]
    encoded = Probe(source._spec).encode([data.decode(errors="ignore") for data in wanted])
    old_ids = {data: id for id, data in enumerate(_bytes_of(source))}
    return [
        pieces if data.decode(errors="ignore").encode() == data else list(_longest_first(data, old_ids))
        for data, pieces in zip(wanted, encoded, strict=True)
    ]


def _longest_first(data: bytes, ids: Mapping[bytes, int]) -> Iterator[int]:
    """The pieces of a token that holds part of a character, and so is no text to encode."""
    while data:
        size = next((size for size in range(len(data), 0, -1) if data[:size] in ids), 1)
        if data[:size] in ids:
            yield ids[data[:size]]
        data = data[size:]
