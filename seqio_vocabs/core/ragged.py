"""Columns of nested lists as flat arrays, which is how they cross into TensorFlow and into a cache."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np


class Column(NamedTuple):
    # NumPy's name for it, or "string" for bytes.
    dtype: str
    # Of each record's value: 0 for a number or a string, 1 for a list of them, and so on.
    rank: int = 0


STRING = Column("string")
# From this mean length on, copying each slice is faster than gathering by an index for each value.
_LONG_SLICE = 64
# The values of all records in one vector, and then the lengths of the lists on each axis, the outermost first.
Flat = list[np.ndarray]
# A batch of records or examples, by column.
Block = dict[str, Flat]


def flatten(values: Sequence[Any], column: Column) -> Flat:
    lengths = []
    for axis in range(column.rank, 0, -1):
        lengths.append(np.fromiter(map(len, values), np.int64, len(values)))
        if axis == 1 and column.dtype != "string":
            rows = [np.asarray(row, column.dtype) for row in values]
            return [np.concatenate([np.zeros(0, column.dtype), *rows]), *lengths]
        values = list(itertools.chain.from_iterable(values))
    return [np.array(values, object if column.dtype == "string" else column.dtype), *lengths]


def unflatten(flat: Sequence[np.ndarray]) -> list[Any]:
    """Each record's value. The innermost lists are arrays."""
    values: Any = flat[0]
    for lengths in reversed(flat[1:]):
        values = [values[start:end] for start, end in itertools.pairwise([0, *np.cumsum(lengths).tolist()])]
    return list(values)


def record_splits(flat: Sequence[np.ndarray]) -> np.ndarray:
    """Where each record's values begin in `flat[0]`, and where the last one's end."""
    splits = np.arange(len(flat[min(1, len(flat) - 1)]) + 1)
    for lengths in flat[1:]:
        splits = np.concatenate([[0], np.cumsum(lengths)])[splits]
    return splits


def block_of(rows: Sequence[Mapping[str, Any]], columns: Mapping[str, Column]) -> Block:
    return {name: flatten([row[name] for row in rows], column) for name, column in columns.items()}


def rows_of(block: Block) -> list[dict[str, Any]]:
    return [dict(zip(block, row, strict=True)) for row in zip(*map(unflatten, block.values()), strict=True)]


def columns_of(block: Block) -> dict[str, Column]:
    return {
        name: Column("string" if x[0].dtype == object else x[0].dtype.name, len(x) - 1) for name, x in block.items()
    }


def count(block: Block) -> int:
    flat = next(iter(block.values()))
    return len(flat[min(1, len(flat) - 1)])


def concatenate(blocks: Sequence[Block]) -> Block:
    if len(blocks) == 1:
        return blocks[0]
    return {name: list(map(np.concatenate, zip(*(b[name] for b in blocks), strict=True))) for name in blocks[0]}


def offsets(lengths: np.ndarray) -> np.ndarray:
    """Where each list begins, and where the last one ends."""
    splits = np.zeros(len(lengths) + 1, np.int64)
    np.cumsum(lengths, out=splits[1:])
    return splits


def ranges(starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """`arange(start, start + length)` for each pair, joined."""
    splits = offsets(lengths)
    return np.repeat(starts - splits[:-1], lengths) + np.arange(splits[-1])


def slices(values: np.ndarray, starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """`values[start : start + length]` for each pair, joined."""
    if lengths.sum() < _LONG_SLICE * len(lengths) or not len(lengths):
        return values[ranges(starts, lengths)]
    return np.concatenate([values[a:b] for a, b in zip(starts.tolist(), (starts + lengths).tolist(), strict=True)])


def append_to_each(values: np.ndarray, lengths: np.ndarray, value: int) -> np.ndarray:
    """The values of the same lists, each with `value` at its end."""
    splits, end = offsets(lengths), np.array([value], values.dtype)
    if len(values) <= _LONG_SLICE * len(lengths):
        return np.insert(values, splits[1:], end)
    return np.concatenate([part for a, b in itertools.pairwise(splits.tolist()) for part in (values[a:b], end)])


def take(flat: Flat, indices: np.ndarray) -> Flat:
    """The records at `indices`."""
    if len(flat) == 1:
        return [flat[0][indices]]
    starts, lengths = offsets(flat[1])[indices], flat[1][indices]
    if len(flat) == 2:
        return [slices(flat[0], starts, lengths), lengths]
    values, *inner = take([flat[0], *flat[2:]], ranges(starts, lengths))
    return [values, lengths, *inner]


def take_rows(block: Block, indices: np.ndarray) -> Block:
    return {name: take(flat, indices) for name, flat in block.items()}
