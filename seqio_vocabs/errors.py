"""The errors that users can mend. Each message names the cause and what to do."""

import re


class Error(ValueError):
    """Base of this package's errors."""


class VocabularyError(Error):
    """A tokenizer's files or options are wrong, or a text is past a limit."""


class UnsupportedError(VocabularyError):
    """A part of the tokenizer can't be reproduced exactly."""


class LibraryError(VocabularyError):
    """The tokenizer's own library failed on a file or a text."""


class DataError(Error):
    """A data file, a record or a Task's settings are wrong."""


class CacheError(Error):
    """A cache is missing, damaged or made with other settings."""


def explain(error: BaseException) -> str:
    """An error's own message, without what tf.data, Beam and Gin write around it."""
    text = str(getattr(error, "message", error))
    names = "|".join(kind.__name__ for kind in (VocabularyError, UnsupportedError, LibraryError, DataError, CacheError))
    if found := re.search(rf"\b(?:{names}): (.*)|assertion failed: \[(.*)\]", text):
        text = found[1] or found[2]
    return re.sub(
        r"\{\{.*?\}\} ?| \[while running .*|\n\s+In call to configurable.*", "", text, flags=re.DOTALL
    ).strip()
