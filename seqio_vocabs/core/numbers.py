"""Checks a number that a user has given."""

import numbers
from typing import Any

import numpy as np

from seqio_vocabs.core.errors import DataError


def whole_number(name: str, value: Any, least: int) -> int:
    """Returns `value` as an int. A trainer's numbers are often NumPy's."""
    number = np.asarray(value).tolist()
    if not isinstance(number, numbers.Integral) or isinstance(number, bool) or int(number) < least:
        raise DataError(f"{name} is {value!r}.", f"Pass a whole number, {least} or more.")
    return int(number)
