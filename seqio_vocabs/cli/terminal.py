"""Writes to a terminal, and escapes control characters so that users' text can't act on it."""

import json
import os
import sys
import unicodedata
from collections.abc import Iterable, Sequence
from typing import Any

from seqio_vocabs.core.text import visible


def tell(message: str) -> None:
    print("\n".join(map(visible, message.split("\n"))), file=sys.stderr)


def has_colour() -> bool:
    return not os.environ.get("NO_COLOR") and (sys.stdout.isatty() or bool(os.environ.get("FORCE_COLOR")))


def styled(text: str, codes: str) -> str:
    return f"\x1b[{codes}m{text}\x1b[0m" if has_colour() else text


def width(text: str) -> int:
    return sum(0 if unicodedata.combining(c) else 1 + (unicodedata.east_asian_width(c) in "WF") for c in text)


def print_table(rows: Iterable[Sequence[object]]) -> None:
    cells = [[visible(f"{cell:,}" if type(cell) is int else str(cell)) for cell in row] for row in rows]
    widths = [max(map(width, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        print("  ".join(cell + " " * (most - width(cell)) for cell, most in zip(row, widths, strict=True)).rstrip())


def print_json(value: Any) -> None:
    print(json.dumps(value, indent=1))
