"""Takes the records of any `seqio.DataSource` as if they came from our files."""

import functools
import itertools
import json
import types
from collections.abc import Mapping
from typing import Any

import numpy as np
import seqio
import tensorflow as tf

from seqio_vocabs.callbacks import call_python
from seqio_vocabs.data.batches import Batch, Dataset, map_batches, to_batches
from seqio_vocabs.data.records import Fields, Kind, no_field
from seqio_vocabs.errors import DataError


def read_shard(
    source: seqio.DataSource, split: str, shuffle: bool, seed: int | None, shard: seqio.ShardInfo | None
) -> Dataset:
    if shard is None or source.supports_arbitrary_sharding or len(source.list_shards(split)) >= shard.num_shards:
        return source.get_dataset(split=split, shuffle=shuffle, seed=seed, shard_info=shard)
    # Hosts that take turns at one stream must see it in the same order, which only a seed makes sure of.
    records = source.get_dataset(split=split, shuffle=shuffle and seed is not None, seed=seed)
    return records.shard(shard.num_shards, shard.index)


def field_batches(records: Dataset, fields: Fields, task_name: str) -> Dataset:
    spec = records.element_spec
    if not isinstance(spec, Mapping):
        if len(fields) > 1 or not isinstance(spec, tf.TensorSpec):
            raise DataError(f"Task {task_name}: the source gives {spec}, without the fields {list(fields)}. Parse it.")
        records = map_batches(records, lambda line: dict.fromkeys(fields, line))
    elif missing := [name for name in fields if name not in spec]:
        raise DataError(f"Task {task_name}: {no_field(missing[0], fields[missing[0]], spec)}")
    if records.element_spec.keys() != fields.keys():
        records = map_batches(records, lambda record: {name: record[name] for name in fields})

    def convert(batch: Batch) -> Batch:
        return {name: _as_kind(batch[name], kind, f'Task {task_name}: field "{name}"') for name, kind in fields.items()}

    return map_batches(to_batches(records), convert)


def _as_kind(column: Any, kind: Kind, what: str) -> Any:
    if kind == "messages" and isinstance(column, Mapping) and {"role", "content"} <= column.keys():
        roles, contents = (_ragged(column[key]) for key in ("role", "content"))
        return call_python(_as_json, [roles.values, contents.values, roles.row_splits], [tf.string])[0]
    if not isinstance(column, Mapping):
        if kind == "value" and column.dtype.is_integer:
            column = tf.strings.as_string(column)
        if column.dtype == tf.string and column.shape.rank == 1 + (kind == "texts"):
            return _ragged(column) if kind == "texts" else column
    wanted = {"texts": "a list of strings", "messages": 'JSON, or lists under "role" and "content"'}.get(
        kind, "a string"
    )
    raise DataError(f"{what} isn't {wanted}. Convert it in the source or, for a list, name it in TextToText's ragged.")


def _ragged(column: tf.Tensor | tf.RaggedTensor) -> tf.RaggedTensor:
    return column if isinstance(column, tf.RaggedTensor) else tf.RaggedTensor.from_tensor(column)


def _as_json(roles: np.ndarray, contents: np.ndarray, splits: np.ndarray) -> np.ndarray:
    messages = [
        {"role": role.decode(errors="replace"), "content": content.decode(errors="replace")}
        for role, content in zip(roles, contents, strict=True)
    ]
    return np.array([json.dumps(messages[a:b]).encode() for a, b in itertools.pairwise(splits)], object)


def describe(value: Any, depth: int = 12) -> Any:
    """A value's structure as JSON, for comparing sources and settings that Gin builds anew each time."""
    inner = functools.partial(describe, depth=depth - 1)
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, np.ndarray | np.generic | bytes):
        return repr(value.tolist() if hasattr(value, "tolist") else value)
    if not depth:
        return type(value).__name__
    if isinstance(value, Mapping):
        return {str(key): inner(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(inner, value))
    if isinstance(value, functools.partial):
        return inner([value.func, value.args, value.keywords])
    if isinstance(value, types.CodeType):
        return inner([value.co_code, value.co_consts, value.co_names])
    if isinstance(value, types.MethodType):
        return inner([value.__func__, getattr(value.__self__, "__dict__", value.__self__)])
    if isinstance(value, types.FunctionType):
        cells = [cell.cell_contents for cell in value.__closure__ or ()]
        return [value.__qualname__, *map(inner, (value.__code__, value.__defaults__, cells))]
    if isinstance(value, seqio.TfdsDataSource):  # It fills in its own state as it is used.
        return repr(value)
    if isinstance(value, seqio.DataSource | tf.dtypes.DType):
        return [type(value).__name__, inner(getattr(value, "__dict__", None)) or repr(value)]
    return f"{type(value).__name__}@{id(value)}"
