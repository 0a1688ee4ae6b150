"""What an objective has to say of a record that it does use, such as that a part of it doesn't reach the ids.

Whoever runs the objective collects its remarks, counts them, and adds the record's file and line. Where nobody
collects them, as in `encode_chat`, each is a warning.
"""

import contextlib
import contextvars
import dataclasses
import warnings
from collections.abc import Iterable, Iterator, Mapping
from typing import Literal, NamedTuple, TypeVar, get_args

from seqio_vocabs.core.text import visible

T = TypeVar("T")

# The names under which remarks are counted. Manifests store them.
RemarkKind = Literal[
    "left_out_content",
    "left_out_reasoning",
    "left_out_system_prompts",
    "left_out_calls",
    "left_out_results",
    "left_out_tools",
    "left_out_fields",
    "spelled_markers",
]
KINDS: tuple[RemarkKind, ...] = get_args(RemarkKind)


class Remark(NamedTuple):
    kind: RemarkKind
    cause: str
    hint: str
    # The string that it is about, and the keys and indices that lead there once the record has been read.
    text: str = ""
    path: tuple[str | int, ...] = ()


@dataclasses.dataclass
class Collected:
    # By the record's index in its batch. A remark that is made twice, as of both sides of a pair, counts once.
    by_record: dict[int, dict[Remark, None]] = dataclasses.field(default_factory=dict)
    current: int = 0


_collected: contextvars.ContextVar[Collected | None] = contextvars.ContextVar("collected", default=None)


@contextlib.contextmanager
def collecting() -> Iterator[Collected]:
    token = _collected.set(collected := Collected())
    try:
        yield collected
    finally:
        _collected.reset(token)


def turn_to(index: int) -> None:
    """The next remarks are about this record of the batch."""
    if (collected := _collected.get()) is not None:
        collected.current = index


def each_record(records: Iterable[T]) -> Iterator[T]:
    """Goes through a batch, and turns to each record as it is given."""
    for index, record in enumerate(records):
        turn_to(index)
        yield record


def add(remark: Remark) -> None:
    if (collected := _collected.get()) is not None:
        collected.by_record.setdefault(collected.current, {})[remark] = None
    else:
        warnings.warn(visible(f"{remark.cause[0].upper()}{remark.cause[1:]} {remark.hint}"), stacklevel=1)


def counts_in(totals: Mapping[str, int]) -> dict[str, int]:
    """Those of some counts that are of remarks, in their usual order."""
    return {kind: totals[kind] for kind in KINDS if totals.get(kind)}


def in_words(counts: Mapping[str, int]) -> str:
    return ", ".join(f"{name} {count:,}" for name, count in counts.items())
