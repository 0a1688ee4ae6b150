"""T5X's checkpoints, in Orbax's format and in the older one of its published models.

In both, a large array is a Zarr array under its dotted name: in a folder of its own, or in one OCDBT database. The
older format keeps the small arrays in a msgpack file, `checkpoint`, beside a description of each large one.
"""

import json
import os
import re
from collections.abc import Iterator
from typing import Any

import numpy as np
import tensorstore

from seqio_vocabs.core import storage
from seqio_vocabs.core.errors import VocabularyError
from seqio_vocabs.core.once import lazy
from seqio_vocabs.editing.checkpoints.base import ArrayChange, ArrayShape, Checkpoint

STEP_FOLDER = re.compile(r"checkpoint_\d+")
_MSGPACK, _DATABASE = "checkpoint", "manifest.ocdbt"
_DRIVERS = {".zarray": "zarr", "zarr.json": "zarr3"}
_OF_DATABASE = re.compile(r"manifest\.ocdbt|d|ocdbt\.process_\d+")
_OF_ITERATOR = re.compile(r"dataset|train_ds.*")


def is_checkpoint(folder: str) -> bool:
    marks = (os.path.join(folder, inner, name) for inner in ("", "state") for name in (_MSGPACK, "_METADATA"))
    return any(storage.exists(mark) and not storage.is_folder(mark) for mark in marks)


class T5XCheckpoint(Checkpoint):
    def __init__(self, folder: str) -> None:
        super().__init__(folder)
        self._inner = "state" if os.path.isdir(os.path.join(folder, "state")) else ""
        self._root = os.path.join(folder, self._inner, "")
        self._in_database = os.path.exists(self._root + _DATABASE)

    def _store(self, root: str) -> Any:
        files = {"driver": "file", "path": root}
        return tensorstore.KvStore.open({"driver": "ocdbt", "base": files} if self._in_database else files).result()

    @lazy
    def _source(self) -> Any:
        return self._store(self._root)

    @lazy
    def _keys(self) -> list[str]:
        return sorted(key.decode() for key in self._source.list().result())

    @lazy
    def _large(self) -> dict[str, Any]:
        parts = (key.rpartition("/") for key in self._keys)
        return {
            name: tensorstore.open({"driver": _DRIVERS[file]}, kvstore=self._source / f"{name}/", read=True).result()
            for name, _, file in parts
            if file in _DRIVERS
        }

    @lazy
    def _tree(self) -> dict[str, Any]:
        if not os.path.isfile(self._root + _MSGPACK):
            return {}
        from flax import serialization  # Slow to import, and only the older format needs it.

        tree = serialization.msgpack_restore(storage.read_bytes(self._root + _MSGPACK))
        if not isinstance(tree, dict):
            raise ValueError("`checkpoint` holds no arrays")
        return tree

    def _leaves(self) -> Iterator[tuple[str, dict[str, Any], str]]:
        """Each small array and each description of a large one: its name, and the dict and the key that hold it."""

        def walk(tree: dict[str, Any], prefix: str) -> Iterator[tuple[str, dict[str, Any], str]]:
            for key, value in tree.items():
                if isinstance(value, np.ndarray):
                    yield f"{prefix}{key}", tree, key
                elif isinstance(value, dict) and "kvstore" in value:
                    yield (value["kvstore"].get("path") or value["path"]).rstrip("/"), tree, key
                elif isinstance(value, dict):
                    yield from walk(value, f"{prefix}{key}.")

        return walk(self._tree.get("optimizer", self._tree), "")

    def shapes(self) -> dict[str, ArrayShape]:
        try:
            shapes = {name: tuple(array.shape) for name, array in self._large.items()}
            for name, tree, key in self._leaves():
                shapes[name] = tree[key].shape if isinstance(tree[key], np.ndarray) else shapes[name]
        except (ValueError, KeyError) as error:
            raise VocabularyError(
                f"{self.folder} is cut off or damaged ({type(error).__name__}: {str(error)[:200]}).",
                "Copy the whole folder again.",
            ) from None
        return shapes

    def write(self, output: str, change: ArrayChange) -> list[str]:
        root = os.path.join(output, self._inner, "")
        os.makedirs(root, exist_ok=True)
        iterator = list(filter(_OF_ITERATOR.fullmatch, storage.list_names(self.folder)))
        for inner in dict.fromkeys(("", self._inner)):
            for name in storage.list_names(os.path.join(self.folder, inner)):
                is_written = name in (self._inner, _MSGPACK, *change.axes) or _OF_DATABASE.fullmatch(name)
                if not is_written and name not in iterator:
                    self.copy(os.path.join(inner, name), output)
        target = self._store(root)
        for key in self._keys if self._in_database else ():
            if key.partition("/")[0] not in change.axes:
                target[key] = self._source[key]
        for name in change.axes.keys() & self._large.keys():
            self._write_large(name, target, change)
        if self._tree:
            self._write_msgpack(root, change)
        _forget_write_shapes(root, change)
        return ["Left out the data iterator's state, which holds the old ids."] if iterator else []

    def _write_large(self, name: str, target: Any, change: ArrayChange) -> None:
        old = self._large[name]
        values, spec = change.carry(name, old.read().result()), old.spec().to_json()
        description = {"driver": spec["driver"], "metadata": spec["metadata"] | {"shape": values.shape}}
        tensorstore.open(description, kvstore=target / f"{name}/", create=True).result().write(values).result()

    def _write_msgpack(self, root: str, change: ArrayChange) -> None:
        from flax import serialization

        for name, tree, key in self._leaves():
            if name in change.axes and isinstance(tree[key], np.ndarray):
                tree[key] = change.carry(name, tree[key])
            elif name in change.axes:
                tree[key]["metadata"]["shape"] = list(change.shape(name, tuple(self._large[name].shape)))
                tree[key].pop("transform", None)
        storage.write_bytes(root + _MSGPACK, serialization.msgpack_serialize(self._tree))


def _forget_write_shapes(root: str, change: ArrayChange) -> None:
    """Orbax notes the shape of the part that each device wrote. A carried array is written whole."""
    if not os.path.exists(path := root + "_METADATA"):
        return
    metadata = json.loads(storage.read_bytes(path))
    for entry in metadata["tree_metadata"].values():
        if ".".join(str(part["key"]) for part in entry["key_metadata"]) in change.axes:
            entry["value_metadata"].pop("write_shape", None)
    storage.write_bytes(path, json.dumps(metadata).encode())
    for file in storage.list_files(root + "array_metadatas"):
        notes = json.loads(storage.read_bytes(file.path))
        kept = [note for note in notes["array_metadatas"] if note["array_metadata"]["param_name"] not in change.axes]
        storage.write_bytes(file.path, json.dumps(notes | {"array_metadatas": kept}).encode())
