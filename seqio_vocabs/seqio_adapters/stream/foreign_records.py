"""From the tensors of a `seqio.DataSource` to a Task's columns: plain strings in the graph, the rest in Python."""

import zlib
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from seqio_vocabs.core import ragged
from seqio_vocabs.core.errors import DataError
from seqio_vocabs.seqio_adapters.stream.batches import Batch, Dataset, map_batches
from seqio_vocabs.sources.records import FieldKind, no_field, text_or_bytes, top_field
from seqio_vocabs.sources.selection import Record, Selection

# Between the keys of nested dicts, in the name of a leaf.
_INSIDE = "\0"
_GLIMPSE = 80


def dense(records: Dataset) -> Dataset:
    """`VarLenFeature` gives sparse tensors, which stand for lists."""
    if not any(isinstance(spec, tf.SparseTensorSpec) for spec in tf.nest.flatten(records.element_spec)):
        return records

    def listed(leaf: Any) -> Any:
        return tf.sparse.to_dense(leaf) if isinstance(leaf, tf.SparseTensor) else leaf

    return map_batches(records, lambda record: tf.nest.map_structure(listed, record))


def wanted(records: Dataset, selection: Selection, task_name: str) -> Dataset:
    """Each record as a dict, without the fields that nothing reads."""
    spec = records.element_spec
    if not isinstance(spec, Mapping):
        name = "text" if selection.preprocess else next(iter(selection.fields))
        if not isinstance(spec, tf.TensorSpec) or len(selection.required) > 1:
            raise DataError(
                f"Task {task_name}: the source gives {spec}, without the fields {list(selection.fields)}.",
                "Make the source give a dict with those fields.",
            )
        return map_batches(records, lambda line: {name: line})
    for name, kind in selection.required.items():
        if name not in spec and top_field(name) not in spec:
            error = no_field(name, kind, spec)
            raise DataError(f"Task {task_name}: {error.cause}", error.hint, error.options)
    names = selection.wanted_among(spec)
    return records if len(names) == len(spec) else map_batches(records, lambda record: {n: record[n] for n in names})


def stay_in_graph(spec: Mapping[str, Any], selection: Selection) -> bool:
    """Without a callback, the Task also runs on tf.data service."""
    return selection.is_plain and selection.fields.keys() <= spec.keys()


def as_columns(batch: Batch, selection: Selection, task_name: str) -> Batch:
    fields = selection.fields.items()
    return {name: _as_kind(batch[name], kind, f'Task {task_name}: field "{name}"') for name, kind in fields}


def _as_kind(column: Any, kind: FieldKind, what: str) -> Any:
    if not isinstance(column, Mapping):
        if kind == "value" and column.dtype.is_integer:
            column = tf.strings.as_string(column)
        if column.dtype == tf.string and column.shape.rank == 1 + (kind == "texts"):
            is_done = kind != "texts" or isinstance(column, tf.RaggedTensor)
            return column if is_done else tf.RaggedTensor.from_tensor(column)
    raise DataError(
        f"{what} isn't {'a list of strings' if kind == 'texts' else 'a string'}.",
        "Convert it in the source or, for a list, name it in TextToText's ragged.",
    )


def leaves(batch: Any) -> Batch:
    """A nested batch as a flat one. A source of bare strings has the one field "text"."""
    if not isinstance(batch, Mapping):
        return {"text": batch}
    flat: Batch = {}
    for name, value in batch.items():
        flat |= (
            {f"{name}{_INSIDE}{k}": v for k, v in leaves(value).items()}
            if isinstance(value, Mapping)
            else {name: value}
        )
    return flat


def records_of(block: ragged.Block) -> list[Record]:
    records: list[Record] = []
    for row in ragged.rows_of(block):
        record: Record = {}
        records.append(record)
        for path, value in row.items():
            *outer, name = path.split(_INSIDE)
            inner = record
            for key in outer:
                inner = inner.setdefault(key, {})
            inner[name] = _as_python(value)
    return records


def _as_python(value: Any) -> Any:
    if isinstance(value, bytes):
        return text_or_bytes(value)
    if isinstance(value, list) or (isinstance(value, np.ndarray) and value.dtype == object):
        return list(map(_as_python, value))
    return value.tolist()


def stand_in(spec: Any) -> Any:
    """A value that is a list where the field is one."""
    return [] if spec.shape.rank else ""


def _texts_in(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _texts_in(item)


def origin_of(record: Record, is_unique: bool) -> bytes:
    """Identifies a record by how it begins, for messages, since such a record has no line."""
    start = next(_texts_in(record), None)
    shown = f"that begins {start[:_GLIMPSE]!r}" if start else f"{record!r:.{_GLIMPSE}}"
    return f"{shown}#{zlib.crc32(repr(record).encode()) if is_unique else ''}".encode()
