"""The errors that a user can fix."""

import re
import sys
from collections.abc import Mapping
from typing import Any

_REMEMBERED = 4096


class Error(ValueError):
    """The base class of this package's errors. It is a `ValueError`, whose message is the cause and then the hint.

    Args:
        cause: What is wrong, and where. Like the other two arguments, it is also an attribute.
        hint: What to do about it.
        options: The keyword arguments that the hint advises, so that the command line can show them as flags.
    """

    def __init__(self, cause: object = "", hint: str = "", options: Mapping[str, Any] | None = None) -> None:
        self.cause, self.hint, self.options = str(cause), hint, dict(options or {})
        super().__init__(f"{cause} {hint}" if hint else cause)


class VocabularyError(Error):
    """A tokenizer's files or options are wrong, or a text is longer than a limit allows."""


class UnsupportedError(VocabularyError):
    """A part of the tokenizer can't be reproduced exactly. This is a kind of `VocabularyError`."""


class LibraryError(VocabularyError):
    """The tokenizer's own library failed on a file or a text."""


class DataError(Error):
    """A data file, a record or a Task's settings are wrong."""


class BadRecordError(DataError):
    """One record can't be used. This is a kind of `DataError`.

    Raise it in an objective's `encode`, as `BadRecordError("what is wrong.", "What to do.")`. The Task adds the
    record's file and line to the message or, under `skip_bad_records=True`, skips and counts the record.
    """


class CacheError(Error):
    """A cache is missing or damaged, or was made with other settings."""


def expected_errors() -> tuple[type[Exception], ...]:
    """What bad input or a failed read raises. That includes TensorFlow's `OpError` in a process that has loaded it."""
    errors = getattr(sys.modules.get("tensorflow"), "errors", None)
    return (Error, OSError, errors.OpError) if errors else (Error, OSError)


_by_message: dict[str, Error] = {}


def remember(error: Error) -> str:
    """Returns the message of an error that is about to pass through TensorFlow, which keeps only its text."""
    _by_message[str(error)] = error
    for message in list(_by_message)[:-_REMEMBERED]:
        _by_message.pop(message, None)
    return str(error)


def recover(error: BaseException) -> Error:
    """Returns this package's error that tf.data or Gin wrapped in `error`, or else a new one with its message."""
    if isinstance(error, Error):
        return Error(error.cause, error.hint, error.options)
    text = str(getattr(error, "message", error))
    # A failed `tf.Assert` puts a backslash before each quote.
    unescaped = re.sub(r"""\\(['"\\])""", r"\1", text)
    if known := [message for message in list(_by_message) if message in text or message in unescaped]:
        return _by_message[max(known, key=len)]
    # TensorFlow adds the names of its nodes, and Gin those of the configurables that it was calling.
    return Error(re.sub(r"\{\{.*?\}\} ?|\n\s+In call to configurable.*", "", text, flags=re.DOTALL).strip())
