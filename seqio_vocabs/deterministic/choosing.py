"""Finds the numbers of a View's documents. DuckDB evaluates its condition on each cache's columns."""

import contextlib
import json
import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from seqio_vocabs.cache.store import columns
from seqio_vocabs.cache.store.columns import identifier, literal
from seqio_vocabs.core import hashing, ragged
from seqio_vocabs.core.errors import CacheError, DataError
from seqio_vocabs.core.text import visible
from seqio_vocabs.deterministic.data import CachedData

_QUOTED = re.compile(r"'[^']*'|\"[^\"]*\"")
_UNREPEATABLE = re.compile(
    r"\b(random|uuid\w*|gen_random_uuid|now|today)\s*\(|\busing\s+sample\b|\btablesample\b", re.IGNORECASE
)


class Choice(NamedTuple):
    """A View's settings, without its caches. Relative paths in `where` start at `folder`."""

    name: str
    where: str | None
    tokens: int | None
    seed: int
    folder: str


def sources_of(members: Sequence[CachedData]) -> list[Any]:
    """Stands for the columns of these caches."""
    return [member.stored_columns and member.stored_columns.sha256[member.cache.split] for member in members]


def _listed(member: CachedData) -> str:
    types = member.stored_columns.types if member.stored_columns else {}
    names = ", ".join(f"{name} ({kind})" for name, kind in types.items())
    return visible(f"The columns of {member.cache.folder} are {names}.")


@contextlib.contextmanager
def _matching(members: Sequence[CachedData], number: int, choice: Choice) -> Iterator[Any]:
    """The rows of one of the caches that meet the condition, as a relation. They are numbered and typed as in all."""
    import duckdb

    member, first = members[number], sum(earlier.count for earlier in members[:number])
    name, where, cache = f"View {choice.name}", choice.where or "true", member.cache
    if member.stored_columns is None:
        raise CacheError(
            f"{name}: the cache in {cache.folder} has no columns.",
            f"This stores the fields that you name, and keeps the tokens: {columns.command_for(cache)}",
        )
    if found := _UNREPEATABLE.search(_QUOTED.sub("", where)):
        raise DataError(
            f"{name}: with {found[0].rstrip('( ')}, every host would choose other documents.",
            "For a random subset pass tokens, or choose by a hash, as in hash(document) % 10 = 0.",
        )
    table, changes = columns.table(cache, member.stored_columns), [f"document + {first} as document"]
    for column, kind in member.stored_columns.types.items():
        kinds = (other.stored_columns.types.get(column, kind) for other in members if other.stored_columns)
        if (common := columns.common_type(kinds)) != kind:
            changes.append(f"{identifier(column)}::{common} as {identifier(column)}")
    try:
        with columns.connection() as database:
            database.execute(f"set file_search_path = {literal(choice.folder)}; set lock_configuration = true")
            # `filter` takes only an expression, so `where` can't bring a statement of its own.
            rows = database.sql(f"select * replace ({', '.join(changes)}) from {table}").filter(where)
            _check_lists(database, where, name)
            yield rows
    except duckdb.Error as error:
        reason = str(error).partition("\n")[0]
        hint = f"{_listed(member)} To store another: {columns.command_for(cache)}"
        if isinstance(error, duckdb.ConversionException) or "VARCHAR" in reason:
            hint = (
                "A column is text if it came from CSV, or if any value is text, in any of the caches. To read it as a "
                f"number, write try_cast(NAME as double). {_listed(member)}"
            )
        elif not isinstance(error, duckdb.BinderException):
            hint = "Write a condition in DuckDB's SQL, with texts in single quotes. It can read only local files."
        raise DataError(visible(f"{name}: {where!r} can't be evaluated ({reason})."), hint) from None


def _check_lists(database: Any, where: str, owner: str) -> None:
    """Refuses `id in (select id from 'ids.csv')` if the file has no `id`. SQL would compare each id with itself."""
    import duckdb

    def check(node: dict[str, Any]) -> dict[str, Any]:
        if node.get("subquery_type") == "ANY":
            alone = node["subquery"] | {"node": node["subquery"]["node"] | {"where_clause": None}}
            tree = json.dumps({"error": False, "statements": [alone]})
            query = database.execute("select json_deserialize_sql(?)", [tree]).fetchall()[0][0]
            try:
                database.sql(query)
            except duckdb.BinderException as error:
                reason = " ".join(str(error).partition("\n\n")[0].split())
                raise DataError(
                    visible(f"{owner}: the list {query!r} names a column that it doesn't have ({reason})."),
                    "Name that column as the file does. The first line of a CSV file must be its header.",
                ) from None
        return node

    [(parsed,)] = database.execute("select json_serialize_sql(?)", [f"select {where}"]).fetchall()
    json.loads(parsed, object_hook=check)


def meeting(members: Sequence[CachedData], choice: Choice) -> np.ndarray:
    """The documents that meet the condition, in their order."""
    if choice.where is None:
        return np.arange(sum(member.count for member in members))
    found = []
    for number in range(len(members)):
        with _matching(members, number, choice) as rows:
            found.append(np.asarray(rows.project("document").fetchnumpy()["document"], np.int64))
    # A join may give them in any order.
    return _not_empty(np.sort(np.concatenate(found), kind="stable"), members, choice)


def _not_empty(numbers: Any, members: Sequence[CachedData], choice: Choice) -> Any:
    if not len(numbers):
        has_list = re.search(r"not\s+in\b", choice.where or "", re.IGNORECASE)
        raise DataError(
            visible(f"View {choice.name}: no document of the split {members[0].cache.split!r} meets {choice.where!r}."),
            f"{_listed(members[0])} `seqio-vocabs inspect` shows their values."
            + (" `not in` is never true if its list holds a null, such as a blank cell." if has_list else ""),
        )
    return numbers


def groups_of(members: Sequence[CachedData], choice: Choice, column: str, most: int) -> dict[Any, np.ndarray]:
    """By each of the column's values, in their order, the documents that have it and meet the condition."""
    groups: dict[Any, list[np.ndarray]] = {}
    for number, member in enumerate(members):
        with _matching(members, number, choice) as rows:
            if column not in rows.columns or str(rows.types[rows.columns.index(column)]).endswith("]"):
                raise DataError(
                    visible(f"There is no column {column!r} of single values to group by."), _listed(member)
                )
            values = rows.project(identifier(column)).distinct().order("1").limit(most + 1).fetchall()
            if len(values) > most:
                raise DataError(visible(f"The column {column!r} has over {most:,} values."), "Group by a coarser one.")
            numbered = "select x, row_number() over (order by x) - 1 as n from (select distinct x from chosen)"
            joined = f"chosen join ({numbered}) as kinds on chosen.x is not distinct from kinds.x"
            query = f"select document, n::smallint as n from {joined}"
            found = rows.project(f"document, {identifier(column)} as x").query("chosen", query).fetchnumpy()
        bounds = np.bincount(found["n"], minlength=len(values)).cumsum()
        by_value = np.split(np.asarray(found["document"])[np.argsort(found["n"], kind="stable")], bounds[:-1])
        for (value,), numbers in zip(values, by_value, strict=False):
            groups.setdefault(value, []).append(np.sort(numbers, kind="stable"))
    return {value: np.concatenate(parts) for value, parts in _not_empty(groups, members, choice).items()}


def subset(numbers: np.ndarray, tokens: np.ndarray, choice: Choice) -> np.ndarray:
    """The first documents in a random order that have `choice.tokens` in all. That order is a stored format."""
    assert choice.tokens
    if tokens.sum() < choice.tokens:
        raise DataError(
            f"View {choice.name} asks for {choice.tokens:,} tokens, and its documents have {tokens.sum():,}.",
            "Ask for fewer, or leave tokens out. A run repeats its data by itself.",
        )
    keys = hashing.mixed(hashing.key_of("subset", choice.seed), numbers)
    # Only the documents in the bin of keys where the sum is reached have to be sorted.
    bins = (keys >> np.uint64(48)).astype(np.int64)
    before = ragged.offsets(np.bincount(bins, tokens).astype(np.int64))
    last = before.searchsorted(choice.tokens) - 1
    is_taken, close = bins < last, np.flatnonzero(bins == last)
    close = close[np.argsort(keys[close])]
    is_taken[close[: (before[last] + tokens[close].cumsum()).searchsorted(choice.tokens) + 1]] = True
    return numbers[is_taken]
