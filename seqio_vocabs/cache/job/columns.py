"""Writes a cache's columns. A worker writes its shard's values as lines of JSON, and DuckDB joins those at the end.

So a column's type can come from all its values.
"""

import collections
import contextlib
import datetime
import decimal
import glob
import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import orjson

from seqio_vocabs.cache.store import columns, index, parsing
from seqio_vocabs.cache.store.cache import CachedSplit
from seqio_vocabs.cache.store.columns import BUILT_IN, Columns, identifier, literal
from seqio_vocabs.cache.store.index import Index
from seqio_vocabs.cache.store.manifest import Manifest
from seqio_vocabs.core import ragged, storage
from seqio_vocabs.core.errors import DataError
from seqio_vocabs.objectives.base import holds_tokens
from seqio_vocabs.sources.records import text_or_bytes

_SQL_TYPES = {
    bool: "BOOLEAN",
    int: "BIGINT",
    float: "DOUBLE",
    datetime.date: "DATE",
    datetime.datetime: "TIMESTAMP",
}
# Up to so many documents one thread writes the file, so that its bytes are the same on every machine.
_FEW_DOCUMENTS = 10_000_000
_DOCUMENTS_IN_A_LINE = 8192


class ShardValues(NamedTuple):
    """What is known of a shard's documents.

    Attributes:
        lines: From `line_of`.
        types: By column, the SQL types that its values have.
        numbered: What `Tally.numbered_by_file` came to.
    """

    lines: bytes
    types: Mapping[str, Sequence[str]]
    numbered: Mapping[str, int]


def check_names(names: Sequence[str]) -> list[str]:
    """Returns those that aren't built in."""
    seen = {name: name for name in BUILT_IN}
    for name in names:
        if not isinstance(name, str) or not name or seen.setdefault(name.lower(), name) != name:
            raise DataError(
                f"A column can't be named {name!r}. SQL ignores case, and there are {', '.join(seen.values())}.",
                "Give the field another name with preprocess.",
            )
    return [name for name in seen.values() if name not in BUILT_IN]


def line_of(values: Mapping[str, list[Any]], types: dict[str, set[str]]) -> bytes:
    """Some documents' values, by column. It adds their SQL types to `types`. Equal paths in "file" are written once."""
    paths = {path: number for number, path in enumerate(dict.fromkeys(values["file"]))}
    line: dict[str, Any] = {
        "paths": [path and os.fsencode(path).decode(errors="replace") for path in paths],
        "file": list(map(paths.get, values["file"])),
        "record": values["record"],
    }
    for name in values.keys() - BUILT_IN.keys():
        line[f"of {name}"] = _typed(values[name], types.setdefault(name, set()))
    return orjson.dumps(line) + b"\n"


def _typed(values: list[Any], types: set[str]) -> list[Any]:
    """The values as orjson takes them. Adds their SQL types to `types`."""
    if not (kinds := set(map(type, values)) - {type(None)}) <= {bool, int, float, str} or not _can_be_written(values):
        values = list(map(_plain, values))
        kinds = set(map(type, values)) - {type(None)}
    if list in kinds:
        inner: set[str] = set()
        _typed([item for value in values if isinstance(value, list) for item in value], inner)
        types |= {f"{kind}[]" for kind in inner} or {"[]"}
    types |= {_SQL_TYPES.get(kind, "VARCHAR") for kind in kinds - {list, float}}
    if float in kinds:
        floats = np.array([value for value in values if type(value) is float])
        types.add(_float_type(floats[np.isfinite(floats)]))
        if np.isinf(floats).any():  # JSON has no infinity, so DuckDB gets it as text. A NaN becomes null.
            values = [str(value) if value in (np.inf, -np.inf) else value for value in values]
    if int in kinds and max(value for value in values if type(value) is int) >= 2**63:
        types.add("UBIGINT")
    return values


def _float_type(values: np.ndarray) -> str:
    """Scores are often float32. As a DOUBLE, such a 0.7 would be less than the 0.7 in a condition."""
    is_single = (np.abs(values) < 2**24).all() and (values.astype(np.float32) == values).all()
    return "FLOAT" if is_single else "DOUBLE"


def _can_be_written(values: list[Any]) -> bool:
    try:
        return bool(orjson.dumps(values))
    except TypeError:  # A number of over 64 bits, or half of a surrogate pair.
        return False


def _plain(value: Any) -> Any:
    value = value.tolist() if isinstance(value, np.ndarray | np.generic) else value
    if isinstance(value, list | tuple):
        return list(map(_plain, value))
    if isinstance(value, Mapping):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, decimal.Decimal):
        return float(value)
    if isinstance(value, bytes):
        return text if isinstance(text := text_or_bytes(value), str) else value.hex()
    if isinstance(value, datetime.datetime):  # Such as pandas' own class.
        return datetime.datetime(*value.utctimetuple()[:6], value.microsecond)
    if value is None or (type(value) in _SQL_TYPES and _can_be_written([value])):
        return value
    return str(value).encode(errors="backslashreplace").decode()


def from_shards(cache: CachedSplit, manifest: Manifest, names: Sequence[str]) -> Iterator[ShardValues]:
    """For a source that isn't files: the columns are features of the cached examples, and no record has a number."""
    split, features = manifest.splits[cache.split], cache.columns()
    wanted = {name: features[name] for name in names if name in features}
    for number, shard in enumerate(split.shards):
        # SeqIO gives each shard one file.
        path, types = (
            split.files[number]["path"] if len(split.files) == len(split.shards) else None,
            dict[str, set[str]](),
        )
        if wanted:
            with storage.open_file(cache.path(shard.name)) as stream:
                frames = parsing.read_frames(stream, 4 << 20)
                blocks = (parsing.parse(data, splits[:-1], splits[1:], wanted) for data, splits in frames)
                batches = [
                    (ragged.count(block), {n: ragged.unflatten(x) for n, x in block.items()}) for block in blocks
                ]
        else:
            batches = [
                (min(_DOCUMENTS_IN_A_LINE, shard.examples - x), {})
                for x in range(0, shard.examples, _DOCUMENTS_IN_A_LINE)
            ]
        lines = [line_of({"file": [path] * count, "record": [None] * count, **x}, types) for count, x in batches]
        yield ShardValues(b"".join(lines), {name: sorted(kinds) for name, kinds in types.items()}, {})


def write(folder: str, manifest: Manifest, names: Sequence[str], values: Mapping[str, Iterable[ShardValues]]) -> None:
    """`values` are by split. A column that no document has a value in is left out. The cache needs its index."""
    indexes, found_types = Index.read(folder), collections.defaultdict[str, set[str]](set)
    assert indexes
    with _room_for_lines(folder) as temporary:
        paths = {split: os.path.join(temporary, f"{number}.jsonl") for number, split in enumerate(values)}
        for split, shards in values.items():
            with open(paths[split], "wb") as file:
                file.writelines(
                    _whole_lines(CachedSplit(folder, split, manifest, ""), indexes, shards, names, found_types)
                )
        types = {name: columns.common_type(found_types[name]) for name in names if found_types[name]}
        checksums = {}
        for split, path in paths.items():
            _convert(path, f"{path}.parquet", names, types, manifest.splits[split].totals["documents"])
            checksums[split] = storage.sha256(storage.stat(f"{path}.parquet"))
            target = os.path.join(folder, columns.name_for(split))
            with (
                open(f"{path}.parquet", "rb") as source,
                storage.writing_whole(target, storage.hidden_beside(target)) as file,
            ):
                shutil.copyfileobj(source, file, 1 << 22)
    Columns(manifest.stamp().decode(), BUILT_IN | types, checksums).write(folder)


@contextlib.contextmanager
def _room_for_lines(folder: str) -> Iterator[str]:
    """A local folder. It is on the cache's own disk if there is one, since TMPDIR is often small."""
    if (local := storage.local_path(folder)) is None:
        with storage.in_temporary_folder(), tempfile.TemporaryDirectory(prefix="seqio_vocabs.") as temporary:
            yield temporary
        return
    os.makedirs(temporary := os.path.join(local, ".columns"), exist_ok=True)
    try:
        yield temporary
    finally:
        shutil.rmtree(temporary, ignore_errors=True)


def _whole_lines(
    cache: CachedSplit, indexes: Index, shards: Iterable[ShardValues], names: Sequence[str], types: dict[str, set[str]]
) -> Iterator[bytes]:
    """Adds to the workers' lines what only the whole split tells: each document's number, tokens and true record."""
    features = [name for name, column in cache.columns().items() if holds_tokens(name, column)]
    document, numbered = 0, collections.Counter[str]()
    for shard, (entries, _) in zip(
        shards, index.read_files(cache.folder, indexes.splits[cache.split], ""), strict=True
    ):
        tokens, done = (
            sum((entries[index.length_column(x)] for x in features), np.zeros(len(entries[index.SIZE]), np.int64)),
            0,
        )
        for text in shard.lines.splitlines():
            line = orjson.loads(text)
            count = len(line["file"])
            line |= {f"column {n}": line.pop(f"of {name}", []) for n, name in enumerate(names)}
            line |= {"first": document + done, "tokens": tokens[done : (done := done + count)]}
            line["before"] = [numbered[path] for path in line["paths"]]
            yield orjson.dumps(line, option=orjson.OPT_SERIALIZE_NUMPY | orjson.OPT_APPEND_NEWLINE)
        if done != len(tokens):
            raise DataError(
                f"A shard of {cache.folder} has {len(tokens):,} documents, and columns for {done:,}.", "Rebuild it."
            )
        document += done
        numbered.update({os.fsencode(path).decode(errors="replace"): count for path, count in shard.numbered.items()})
        for name, kinds in shard.types.items():
            types[name].update(kinds)


def _convert(lines: str, parquet: str, names: Sequence[str], types: Mapping[str, str], documents: int) -> None:
    import duckdb

    keys = {name: f"column {names.index(name)}" for name in types}
    lists = dict.fromkeys(("file", "record", "tokens", "before"), "BIGINT[]") | {
        "paths": "VARCHAR[]",
        "first": "BIGINT",
    }
    lists |= {keys[name]: f"{kind}[]" for name, kind in types.items()}
    schema = ", ".join(f"{literal(key)}: {literal(kind)}" for key, kind in lists.items())
    query = f"""
        select
            unnest(range("first", "first" + len(tokens))) as document,
            unnest(tokens) as tokens,
            unnest([paths[n + 1] for n in file]) as file,
            unnest(record) + unnest([before[n + 1] for n in file]) as record
            {"".join(f", unnest({identifier(key)}) as {identifier(name)}" for name, key in keys.items())}
        from read_json(
            {literal(glob.escape(lines))}, format = 'newline_delimited', columns = {{{schema}}},
            maximum_object_size = {max(_longest_line(lines), 1 << 20)}, hive_partitioning = false
        )"""
    with columns.connection(**{"threads": 1} if documents <= _FEW_DOCUMENTS else {}) as database:
        try:
            database.execute(f"copy ({query}) to {literal(parquet)} (format parquet, compression zstd)")
        except duckdb.IOException as error:  # Such as a full disk.
            raise OSError(str(error).partition("\n")[0]) from None


def _longest_line(path: str) -> int:
    with open(path, "rb") as file:
        return max(map(len, file), default=0)
