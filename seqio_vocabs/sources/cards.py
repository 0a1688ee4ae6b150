"""What a dataset's own files say of its splits: the card of a published one, and the state of a saved one."""

import io
import json
import os
import re
from typing import Any, NamedTuple

from seqio_vocabs.core import storage
from seqio_vocabs.core.errors import DataError

CARD = "README.md"
_MAX_CARD_BYTES = 8 << 20
_HEADER = re.compile(r"\s*---[ \t]*\n(.*?)\n---", re.DOTALL)


class Subset(NamedTuple):
    """One of a card's `configs`. Its paths are relative to the card's folder."""

    folder: str
    # By split, the patterns of its files. Without any, the names of the files in `folder` decide.
    patterns: dict[str, list[str]]
    is_default: bool


def read_subsets(root: str) -> dict[str, Subset]:
    """By name. There are none if the folder has no card, or one without `configs`."""
    import yaml

    path = os.path.join(root, CARD)
    header = _HEADER.match(io.TextIOWrapper(io.BytesIO(_read(path, _MAX_CARD_BYTES)), "utf-8-sig", "replace").read())
    if not header or not re.search(r"^configs:", header[1], re.MULTILINE):
        return {}
    try:
        configs = yaml.safe_load(header[1])["configs"] or ()
        return {str(config.get("config_name", "default")): _subset(config) for config in configs}
    except (LookupError, TypeError, AttributeError, yaml.YAMLError) as error:
        raise DataError(
            f"{path} lists the dataset's files under `configs`, in a form that can't be read ({error}).",
            "Fix its header, name the files themselves, or pass all_files=True to read them all.",
        ) from None


def _subset(config: dict[str, Any]) -> Subset:
    folder, files = config.get("data_dir") or "", config.get("data_files") or []
    if isinstance(files, dict):
        files = [{"split": split, "path": path} for split, path in files.items()]
    patterns: dict[str, list[str]] = {}
    for entry in _as_list(files):
        split, paths = ("train", entry) if isinstance(entry, str) else (entry["split"], entry["path"])
        patterns.setdefault(str(split), []).extend(os.path.normpath(os.path.join(folder, x)) for x in _as_list(paths))
    is_default = bool(config.get("default")) or config.get("config_name", "default") == "default"
    return Subset(os.path.normpath(folder), patterns, is_default)


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def saved_splits(root: str) -> list[str] | None:
    """The subfolders of a `DatasetDict` that `save_to_disk` wrote, or None if this is no such folder."""
    return _saved(root, "dataset_dict.json").get("splits")


def saved_files(folder: str) -> list[str] | None:
    """The names of a saved dataset's shards. Saving over an older one leaves its shards beside them."""
    files = _saved(folder, "state.json").get("_data_files")
    return None if files is None else [file["filename"] for file in files]


def _saved(folder: str, name: str) -> dict[str, Any]:
    try:
        return dict(json.loads(_read(path := os.path.join(folder, name), _MAX_CARD_BYTES) or b"{}"))
    except (ValueError, TypeError) as error:
        raise DataError(f"{path} is cut off or damaged ({error}).", "Save the dataset again.") from None


def _read(path: str, max_bytes: int) -> bytes:
    """The start of a file, or nothing if it isn't there."""
    try:
        with storage.open_file(path, (0, max_bytes)) as file:
            return file.read(max_bytes)
    except (FileNotFoundError, IsADirectoryError):
        return b""
    except OSError as error:
        raise DataError(f"Can't read {path}: {storage.reason(error)}.", storage.advice(error)) from None
