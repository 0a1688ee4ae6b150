"""Prints records beside their tokens, with what doesn't reach the tokens marked."""

import contextlib
import itertools
import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from seqio_vocabs.cli import rows, terminal
from seqio_vocabs.core.errors import Error
from seqio_vocabs.objectives.base import Example, listed
from seqio_vocabs.objectives.encoding import record_of
from seqio_vocabs.objectives.packing.format import mask_of
from seqio_vocabs.seqio_adapters.stream.reading import TaskRecipe
from seqio_vocabs.sources import remarks
from seqio_vocabs.sources.remarks import Remark

_SEARCHED_RECORDS = 1000
_SHOWN_CHARACTERS = 300
_SHOWN_TOKENS = 200
_MARKED = "1;37;41"

FieldPath = tuple[str | int, ...]


def print_records(recipe: TaskRecipe, split: str, limit: int) -> None:
    """Shows the first record, and of the first `limit`, the first one for each kind of remark."""
    # Only records that were remarked on while the batches were read are worth a search.
    unseen, is_first = set(remarks.counts_in(recipe.source.tally.counts())), True
    # A host that reads a cache may not have the source.
    with contextlib.suppress(Error, OSError):
        for number, record, examples, said in _encoded(recipe, split, min(limit, _SEARCHED_RECORDS)):
            if is_first or not unseen.isdisjoint(remark.kind for remark in said):
                print(terminal.styled(terminal.visible(f"Record {number:,} of Task {recipe.name}"), "1"))
                _print_fields(record, said)
                for example in examples:
                    _print_tokens(example, recipe)
                print()
            unseen, is_first = unseen - {remark.kind for remark in said}, False
            if not unseen:
                return


def _encoded(recipe: TaskRecipe, split: str, limit: int) -> Iterator[tuple[int, Any, list[Example], list[Remark]]]:
    selection, tokenizer = recipe.source.selection, recipe.tokenizer
    columns = recipe.source.columns
    for number, given in enumerate(itertools.islice(recipe.source.peek(split), limit), 1):
        try:
            row = dict(zip(columns, selection.row_of(given, recipe.source.kept_columns, b""), strict=True))
            record = record_of(row, selection.fields)
            with remarks.collecting() as collected:
                made = recipe.objective.encode(record, tokenizer)
        except Error:  # Reading the batches has reported it, or skipped it.
            continue
        if examples := listed(made):
            yield number, record, examples, [remark for found in collected.by_record.values() for remark in found]


def _leaves(value: Any, path: FieldPath = ()) -> Iterator[tuple[FieldPath, str]]:
    if isinstance(value, Mapping):
        for key, item in value.items():
            yield from _leaves(item, (*path, key))
    elif isinstance(value, list) and any(isinstance(item, Mapping | list | str) for item in value):
        for index, item in enumerate(value):
            yield from _leaves(item, (*path, index))
    elif value is not None:
        yield path, value if isinstance(value, str) else json.dumps(value, default=str)


def _print_fields(record: Any, said: Sequence[Remark]) -> None:
    leaves = dict(_leaves(record))
    marks: dict[FieldPath, list[tuple[int, int, str]]] = {}
    for remark in said:
        for path in _places_of(remark, leaves):
            start = leaves[path].find(remark.text)
            end = start + len(remark.text or leaves[path])
            marks.setdefault(path, []).append(
                (start, end, "as text" if remark.kind == "spelled_markers" else "left out")
            )
    for path, text in leaves.items():
        name = "".join(f"[{key}]" if isinstance(key, int) else f".{key}" for key in path).removeprefix(".")
        shown: list[str] = []
        done = 0
        for start, end, label in sorted(marks.get(path, ())):
            if start >= done:
                shown += _short(text[done:start]), terminal.styled(f"⟦{label}: {_short(text[start:end])}⟧", _MARKED)
                done = end
        print(f"  {terminal.visible(name)}: {''.join(shown)}{_short(text[done:])}")
    for kind, remark in {remark.kind: remark for remark in reversed(said)}.items():
        print(terminal.visible(f"  {kind}: {remark.cause} {remark.hint}"))


def _places_of(remark: Remark, leaves: Mapping[FieldPath, str]) -> list[FieldPath]:
    """A remark's path is that in the conversation as it was read, so the record's most similar one is taken."""
    if not remark.text:
        return [path for path in leaves if remark.path and path[: len(remark.path)] == remark.path]
    holders = [path for path, text in leaves.items() if remark.text in text]
    if not remark.path or not holders:
        # In an answer, a marker such as `<think>` is the model's own token.
        roles = {path: leaves.get((*path[:2], "role")) or leaves.get((*path[:2], "from")) for path in holders}
        return [path for path in holders if roles[path] not in ("assistant", "gpt")] or holders

    def likeness(path: FieldPath) -> tuple[bool, ...]:
        return path[1:] == remark.path, path[-1] == remark.path[-1], leaves[path].strip() == remark.text

    return [max(holders, key=likeness)]


def _short(text: str) -> str:
    half = _SHOWN_CHARACTERS // 2
    return terminal.visible(text if len(text) <= _SHOWN_CHARACTERS else f"{text[:half]} … {text[-half:]}")


def _print_tokens(example: Example, recipe: TaskRecipe) -> None:
    for name, feature in recipe.objective.encoded_features(recipe.tokenizer).items():
        if feature.holds_ids and feature.rank == 1:
            ids = np.asarray(example[name])
            weights = np.asarray(example.get(mask_of(name), np.ones(len(ids))))
            print(f"  {name}, {len(ids):,} tokens{f', the first {_SHOWN_TOKENS}' if len(ids) > _SHOWN_TOKENS else ''}:")
            rows.print_tokens(recipe.vocabulary, ids[:_SHOWN_TOKENS].tolist(), weights[:_SHOWN_TOKENS].tolist())
