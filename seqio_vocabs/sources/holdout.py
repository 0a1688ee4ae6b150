"""Holds a share of the records out for validation, by a hash of what the objective takes of each.

So equal records fall on one side, and adding files moves none. The choice is a stored format: it must never change.
Version 1 hashes each row by itself. Version 2 hashes all the rows that the user's steps make of one record together,
which is the same where there is one.
"""

import hashlib
import json
import numbers
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from seqio_vocabs.core.errors import DataError
from seqio_vocabs.sources.selection import Selection, later_json

TRAIN, VALIDATION = "train", "validation"


def with_validation(patterns: Mapping[str, list[str]], share: Any) -> dict[str, list[str]]:
    """The patterns by split, with the validation split reading the files of the train split."""
    if not isinstance(share, numbers.Real) or not 0 < float(share) < 1:
        raise DataError(f"holdout is {share!r}.", "Pass a share between 0 and 1, such as 0.01.")
    if TRAIN not in patterns or VALIDATION in patterns:
        raise DataError(
            f"holdout makes the split {VALIDATION!r} out of {TRAIN!r}, and the source has {', '.join(patterns)}.",
            f"Give the source a {TRAIN!r} split and no {VALIDATION!r} split, or leave holdout out.",
        )
    return {**patterns, VALIDATION: patterns[TRAIN]}


def is_held_out(rows: Iterable[Sequence[Any]], selection: Selection, share: float) -> bool:
    """`rows` are what `selection` makes of one record."""
    digest = hashlib.blake2b(digest_size=8)
    for row in rows:
        fields = sorted(zip(selection.fields.items(), row, strict=False))
        values: list[tuple[str, Any]] = [(kind, value) for (_, kind), value in fields]
        for kind, value in *values, ("optional", later_json(row[-1]) if selection.later_fields else b""):
            if value and kind in ("any", "optional"):  # The order of an object's keys doesn't make it another.
                value = json.dumps(json.loads(value), sort_keys=True).encode()
            parts: Any = value if kind == "texts" else [value]
            for part in filter(None, parts):
                digest.update(len(part).to_bytes(8, "little"))
                digest.update(part)
    return int.from_bytes(digest.digest(), "little") < share * 2**64
