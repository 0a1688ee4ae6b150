"""Reads and writes the JSON files that have a "format_version"."""

import json
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from seqio_vocabs.core import storage
from seqio_vocabs.core.errors import Error

T = TypeVar("T")


def write(path: str, record: Mapping[str, Any]) -> None:
    storage.write_bytes(path, json.dumps(record, indent=1).encode())


def read(path: str, newest: int, parse: Callable[[Any], T], error_class: type[Error], if_damaged: str) -> T | None:
    """Returns `parse` of the file's JSON, or None if there is no such file. Refuses a version above `newest`."""
    try:
        record = json.loads(storage.read_bytes(path))
        if record["format_version"] <= newest:
            return parse(record)
    except FileNotFoundError:
        return None
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise error_class(f"{path} is damaged ({error!r}).", if_damaged) from None
    raise error_class(f"{path} was written by a newer seqio-vocabs.", "Upgrade seqio-vocabs here.")
