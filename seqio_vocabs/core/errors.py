"""The errors that users can mend."""

import re
from collections.abc import Mapping
from typing import Any

_REMEMBERED = 4096


class Error(ValueError):
    """Base of this package's errors.

    Attributes:
        cause: What is wrong, and where.
        hint: What to do about it.
        options: The keyword arguments that the hint advises, so that the command line can give them as flags.
    """

    def __init__(self, cause: object = "", hint: str = "", options: Mapping[str, Any] | None = None) -> None:
        self.cause, self.hint, self.options = str(cause), hint, dict(options or {})
        super().__init__(f"{cause} {hint}" if hint else cause)


class VocabularyError(Error):
    """A tokenizer's files or options are wrong, or a text is past a limit."""


class UnsupportedError(VocabularyError):
    """A part of the tokenizer can't be reproduced exactly."""


class LibraryError(VocabularyError):
    """The tokenizer's own library failed on a file or a text."""


class DataError(Error):
    """A data file, a record or a Task's settings are wrong."""


class BadRecordError(DataError):
    """One record can't be used. Whoever reads the records adds its file and line, or skips it."""


class CacheError(Error):
    """A cache is missing, damaged or made with other settings."""


_by_message: dict[str, Error] = {}


def remember(error: Error) -> str:
    """Returns the message of an error that is about to pass through TensorFlow, which keeps only its text."""
    _by_message[str(error)] = error
    for message in list(_by_message)[:-_REMEMBERED]:
        _by_message.pop(message, None)
    return str(error)


def recover(error: BaseException) -> Error:
    """The error of ours that tf.data or Gin has wrapped in `error`; for any other, its message as a cause."""
    if isinstance(error, Error):
        return Error(error.cause, error.hint, error.options)
    text = str(getattr(error, "message", error))
    # A failed `tf.Assert` puts a backslash before each quote.
    unescaped = re.sub(r"""\\(['"\\])""", r"\1", text)
    if known := [message for message in list(_by_message) if message in text or message in unescaped]:
        return _by_message[max(known, key=len)]
    # TensorFlow adds the names of its nodes, and Gin those of the configurables that it was calling.
    return Error(re.sub(r"\{\{.*?\}\} ?|\n\s+In call to configurable.*", "", text, flags=re.DOTALL).strip())
