"""The fields that reach the examples unchanged. tf.data needs their types beforehand, so the first records decide."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from seqio_vocabs.core.errors import BadRecordError, DataError
from seqio_vocabs.core.ragged import Column
from seqio_vocabs.sources.records import MISSING, look_up, to_column

_WORDS = {"string": "text", "int64": "whole numbers", "float32": "numbers", "bool": "true or false"}


def _is_list(value: Any) -> bool:
    return isinstance(value, list | tuple) or (isinstance(value, np.ndarray) and value.ndim > 0)


def _dtype(value: Any) -> str | None:
    if isinstance(value, str | bytes):
        return "string"
    if isinstance(value, bool | np.bool_):
        return "bool"
    if isinstance(value, int | np.integer):
        return "int64" if -(2**63) <= value < 2**63 else None
    return "float32" if isinstance(value, float | np.floating) else None


def _leaves(value: Any, rank: int = 0) -> Iterator[tuple[str | None, int]]:
    """The type and depth of each value inside. An empty list shows a depth, and no type."""
    if not _is_list(value):
        yield _dtype(value), rank
    elif not len(value):
        yield None, rank + 1
    else:
        for item in value:
            yield from _leaves(item, rank + 1)


def infer_columns(names: Sequence[str], records: Iterable[dict[str, Any]]) -> dict[str, Column]:
    found: dict[str, set[tuple[str | None, int]]] = {name: set() for name in names}
    for record in records:
        for name in names:
            if (value := look_up(record, name)) is not MISSING:
                found[name].update(_leaves(value))
    columns = {}
    for name, leaves in found.items():
        dtypes = {dtype for dtype, _ in leaves if dtype}
        if len(dtypes) > 1 and dtypes != {"int64", "float32"}:
            raise DataError(
                f'The kept field "{name}" holds both {" and ".join(_WORDS[dtype] for dtype in sorted(dtypes))}.',
                "Give it one type with preprocess.",
            )
        dtype = "float32" if "float32" in dtypes else next(iter(dtypes), "string")
        columns[name] = Column(dtype, max((rank for _, rank in leaves), default=0))
    return columns


def to_kept(name: str, value: Any, column: Column) -> Any:
    def convert(item: Any, rank: int) -> Any:
        if rank and _is_list(item):
            return [convert(inner, rank - 1) for inner in item]
        dtype = _dtype(item)
        if rank or not (dtype == column.dtype or (dtype, column.dtype) == ("int64", "float32")):
            raise BadRecordError(
                f'the kept field "{name}" holds {item!r:.60}, where the first records make it '
                f"{'a list of ' * column.rank}{_WORDS[column.dtype]}.",
                "Give it one type with preprocess: text, bytes, numbers, or lists of them.",
            )
        if dtype != column.dtype and int(np.float32(item)) != item:
            raise BadRecordError(
                f'the kept field "{name}" holds {item}, which would be rounded as a float32.',
                "Make the field text or whole numbers with preprocess.",
            )
        return to_column(name, item, "text", 1 << 31) if isinstance(item, str) else item

    return convert(value, column.rank)
