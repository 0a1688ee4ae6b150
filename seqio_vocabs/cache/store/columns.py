"""A cache's columns: for each split a Parquet file with a row for each document. docs/formats.md has the format."""

import contextlib
import dataclasses
import glob
import os
import shutil
import tempfile
import uuid
from collections.abc import Iterable, Iterator
from typing import Any

from seqio_vocabs.cache.store import scratch_folder
from seqio_vocabs.cache.store.cache import CachedSplit, content_problem, read_stamp
from seqio_vocabs.core import storage, stored
from seqio_vocabs.core.errors import CacheError
from seqio_vocabs.core.once import once

FILE_NAME = "columns.json"
FORMAT_VERSION = 1
# Every cache has these, with their SQL types.
BUILT_IN = {"document": "BIGINT", "tokens": "BIGINT", "file": "VARCHAR", "record": "BIGINT"}
_SHOWN_VALUES = 5


def name_for(split: str) -> str:
    return f"{split}.columns.parquet"


@dataclasses.dataclass
class Columns:
    # What the cache's COMPLETED holds.
    stamp: str
    # By the column's name, its SQL type.
    types: dict[str, str]
    # By the split, that of its file.
    sha256: dict[str, str]
    format_version: int = FORMAT_VERSION

    def write(self, folder: str) -> None:
        stored.write(os.path.join(folder, FILE_NAME), dataclasses.asdict(self))

    @classmethod
    def read(cls, folder: str) -> "Columns | None":
        """None if the cache has none, or only those of other shards."""
        hint = "Remove it, and run `seqio-vocabs cache` again with --columns."
        found = stored.read(os.path.join(folder, FILE_NAME), FORMAT_VERSION, lambda x: cls(**x), CacheError, hint)
        return found if found and found.stamp == read_stamp(folder) else None

    def problems(self, folder: str) -> list[str]:
        found = (content_problem(os.path.join(folder, name_for(split)), x) for split, x in self.sha256.items())
        return list(filter(None, found))


def common_type(types: Iterable[str]) -> str:
    """One that holds the values of all these types. Text does for any."""
    found = set(types)
    if found and all(kind.endswith("[]") for kind in found):
        return common_type(filter(None, (kind.removesuffix("[]") for kind in found))) + "[]"
    if len(found) == 1:
        return found.pop()
    holds = {"DOUBLE": {"BIGINT", "FLOAT", "DOUBLE"}, "TIMESTAMP": {"DATE", "TIMESTAMP"}}
    return next((kind for kind, narrower in holds.items() if found and found <= narrower), "VARCHAR")


def literal(value: str) -> str:
    return "'" + value.replace("'", "''") + "'"


def identifier(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'


@contextlib.contextmanager
def connection(**settings: Any) -> Iterator[Any]:
    """A DuckDB that fetches no extension, and so reaches no network, and that takes no Python variable for a table."""
    import duckdb  # Slow to import, and most runs need none.

    off = "autoinstall_known_extensions", "autoload_known_extensions", "python_enable_replacements"
    spill = os.path.join(tempfile.gettempdir(), f"seqio_vocabs.{uuid.uuid4().hex}")
    usual: Any = dict.fromkeys(off, False) | {"threads": storage.count_cores(), "temp_directory": spill}
    with duckdb.connect(config=usual | settings) as database:
        database.execute("set enable_progress_bar = false")
        yield database


def command_for(cache: CachedSplit, names: str = "NAME,NAME") -> str:
    return f"{cache.command.removesuffix(' --overwrite')} --columns {names}"


def table(cache: CachedSplit, found: Columns) -> str:
    """The SQL for a split's columns."""
    path = _local_copy(cache.path(name_for(cache.split)), found.sha256[cache.split], command_for(cache, "record"))
    return f"read_parquet({literal(glob.escape(path))}, hive_partitioning = false)"


def _local_copy(path: str, checksum: str, command: str) -> str:
    local = storage.local_path(path) or os.path.join(scratch_folder.path_for(checksum, FILE_NAME), "copy")
    if not storage.local_path(path) and not os.path.exists(local) and storage.is_file(path):
        with storage.staged(local) as partial, storage.open_file(path) as source:
            with open(partial, "wb") as file:
                shutil.copyfileobj(source, file, 1 << 22)
            storage.rename(partial, local)
    if _problem_of(local, checksum, storage.stat_all([local])[0]):
        storage.remove_files(os.path.dirname(local), [] if storage.local_path(path) else ["copy"])
        raise CacheError(f"{path} is missing or altered.", f"Store the columns again: {command}")
    return local


@once
def _problem_of(path: str, checksum: str, version: storage.FileInfo | None) -> str | None:
    return content_problem(path, checksum)


def row_of(cache: CachedSplit, found: Columns, document: int) -> dict[str, Any]:
    with connection(threads=1) as database:
        values = database.execute(f"from {table(cache, found)} where document = ?", [document]).fetchone()
    return dict(zip(found.types, values, strict=False))


def summary(cache: CachedSplit, found: Columns) -> dict[str, dict[str, Any]]:
    """By column: its "type", its number of "nulls", its "least" and "greatest" value, and its "common" ones."""
    summaries = {}
    with connection() as database:
        for name, kind in found.types.items():
            column = f"(select {identifier(name)} as x from {table(cache, found)})"
            facts = database.execute(f"select count(*) - count(x), min(x)::text, max(x)::text from {column}").fetchone()
            counting = f"select x::text, count(*) as n from {column} where x is not null group by x having n > 1"
            common = database.execute(f"{counting} order by n desc, x limit {_SHOWN_VALUES}").fetchall()
            summaries[name] = {
                "type": kind,
                **dict(zip(("nulls", "least", "greatest"), facts, strict=True)),
                "common": dict(common),
            }
    return summaries
