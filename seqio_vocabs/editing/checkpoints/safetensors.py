"""A folder as transformers saves it.

A safetensors file is the length of a JSON header, the header, and the arrays' bytes. The library loads a file whole to
write it again, and knows few dtypes without PyTorch. Here the arrays that stay are copied as bytes.
"""

import json
import math
import os
import re
from typing import IO, Any

import ml_dtypes
import numpy as np

from seqio_vocabs.core import storage
from seqio_vocabs.core.errors import UnsupportedError, VocabularyError
from seqio_vocabs.core.once import lazy
from seqio_vocabs.editing.checkpoints.base import ArrayChange, ArrayShape, Checkpoint, write_json
from seqio_vocabs.editing.checkpoints.model_config import carry_config, with_defaults
from seqio_vocabs.editing.checkpoints.tokenizer_files import CONFIG, write_tokenizer
from seqio_vocabs.tokenizer.formats.files import CONFIG_FILES, MAIN_FILES, parse_json

_FLOATS = {"F64": np.float64, "F32": np.float32, "F16": np.float16, "BF16": ml_dtypes.bfloat16}
_METADATA = "__metadata__"
_COPIED_AT_ONCE = 16 << 20
_MODEL_CONFIGS = ("config.json", "generation_config.json")
_OLD_TOKENIZER = {*MAIN_FILES, *CONFIG_FILES, "merges.txt", "tokenizer.vocab", "additional_chat_templates"}
# Any other file may be weights in another format, which would still have the old ids.
_HOLDS_NO_IDS = re.compile(r".*\.(md|py)|LICEN[CS]E.*|NOTICE.*|\.gitattributes|\w*processor_config\.json")


def weight_files(folder: str) -> list[str]:
    return [name for name in storage.list_names(folder) if name.endswith(".safetensors")]


def refuse_adapter(folder: str) -> None:
    """Refuses a PEFT adapter. Its embedding, if it has one, fits no model until the base model is carried too."""
    if {"adapter_config.json", "adapter_model.safetensors"}.intersection(storage.list_names(folder)):
        raise UnsupportedError(
            f"{folder} holds a PEFT adapter, which needs a base model with the old vocabulary.",
            "Merge the adapter into that model with PEFT's merge_and_unload(), save the result to a new folder, and "
            "carry that folder.",
        )


class SafetensorsFolder(Checkpoint):
    @lazy
    def _headers(self) -> dict[str, tuple[int, dict[str, Any]]]:
        """By file, where its data begin, and its header."""
        headers = {name: _read_header(os.path.join(self.folder, name)) for name in weight_files(self.folder)}
        for index in self._indexes():
            if missing := sorted(set(self._json(index).get("weight_map", {}).values()) - headers.keys()):
                raise VocabularyError(
                    f"{self.folder} lacks {missing[0]}, which {index} names.", "Copy the whole folder."
                )
        return headers

    def _indexes(self) -> list[str]:
        return [name for name in storage.list_names(self.folder) if name.endswith(".safetensors.index.json")]

    def _json(self, name: str) -> dict[str, Any]:
        path = os.path.join(self.folder, name)
        return parse_json(storage.read_bytes(path), path) if storage.exists(path) else {}

    def shapes(self) -> dict[str, ArrayShape]:
        return {name: tuple(entry["shape"]) for _, header in self._headers.values() for name, entry in _arrays(header)}

    def write(self, output: str, change: ArrayChange) -> list[str]:
        names, notes = storage.list_names(self.folder), []
        rows = {name: shape[change.axes[name]] for name, shape in self.shapes().items() if name in change.axes}
        if "config.json" not in names:
            notes.append("Only weights and a tokenizer were written: transformers also needs a config.json that fits.")
        for name in (name for name in _MODEL_CONFIGS if name in names):
            config = with_defaults(self._json(name), change, rows) if name == "config.json" else self._json(name)
            config, changed = carry_config(config, change, rows, name)
            write_json(output, name, config)
            notes += [f"{name}: {', '.join(changed)}."] if changed else []
        written = {name: self._write_weights(name, output, change) for name in self._headers}
        for name in self._indexes():
            index = self._json(name)
            entries = [entry for file in set(index["weight_map"].values()) for _, entry in _arrays(written[file])]
            totals = {
                "total_size": sum(entry["data_offsets"][1] - entry["data_offsets"][0] for entry in entries),
                "total_parameters": sum(math.prod(entry["shape"]) for entry in entries),
            }
            index["metadata"] = {key: totals.get(key, value) for key, value in index.get("metadata", {}).items()}
            write_json(output, name, index)
        notes += write_tokenizer(self.folder, self._json(CONFIG), output, change)

        others = [name for name in names if name not in (*_OLD_TOKENIZER, *storage.list_names(output))]
        for name in filter(_HOLDS_NO_IDS.fullmatch, others):
            self.copy(name, output)
        left_out = [name for name in others if not _HOLDS_NO_IDS.fullmatch(name)]
        return notes + (
            [f"Left out these files, since they may hold the old ids: {', '.join(left_out)}."] if left_out else []
        )

    def _write_weights(self, file: str, output: str, change: ArrayChange) -> dict[str, Any]:
        start, old_header = self._headers[file]
        header, size = dict(old_header), 0
        for name, entry in _arrays(old_header):
            shape, length = entry["shape"], entry["data_offsets"][1] - entry["data_offsets"][0]
            if name in change.axes:
                if entry["dtype"] not in _FLOATS:
                    raise VocabularyError(
                        f"{name} holds {entry['dtype']}, a type that can't be converted.",
                        "Carry the model before it is quantized.",
                    )
                shape = change.shape(name, shape)
                length = math.prod(shape) * np.dtype(_FLOATS[entry["dtype"]]).itemsize
            header[name] = entry | {"shape": shape, "data_offsets": [size, size + length]}
            size += length
        text = json.dumps(header, separators=(",", ":")).encode()
        text += b" " * (-len(text) % 8)
        with open(os.path.join(self.folder, file), "rb") as source, open(os.path.join(output, file), "wb") as target:
            target.write(len(text).to_bytes(8, "little") + text)
            for name, entry in _arrays(old_header):
                begin, end = entry["data_offsets"]
                source.seek(start + begin)
                if name in change.axes:
                    array = np.frombuffer(source.read(end - begin), _FLOATS[entry["dtype"]]).reshape(entry["shape"])
                    target.write(change.carry(name, array).tobytes())
                else:
                    _copy_bytes(source, target, end - begin)
        return header


def _arrays(header: dict[str, Any]) -> list[tuple[str, dict[str, Any]]]:
    """Returns the arrays in the order of their bytes in the file."""
    return sorted((item for item in header.items() if item[0] != _METADATA), key=lambda item: item[1]["data_offsets"])


def _read_header(path: str) -> tuple[int, dict[str, Any]]:
    size = os.path.getsize(path)
    with open(path, "rb") as file:
        start = 8 + int.from_bytes(file.read(8), "little")
        try:
            header = json.loads(file.read(start - 8)) if start <= size else {}
            if start + max((entry["data_offsets"][1] for _, entry in _arrays(header)), default=0) == size:
                return start, header
        except (ValueError, LookupError, TypeError, AttributeError):
            pass
    raise VocabularyError(f"{path} is cut off or damaged.", "Download it again, or run `git lfs pull`.")


def _copy_bytes(source: IO[bytes], target: IO[bytes], count: int) -> None:
    for done in range(0, count, _COPIED_AT_ONCE):
        target.write(source.read(min(_COPIED_AT_ONCE, count - done)))
