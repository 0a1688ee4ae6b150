"""The errors that users can mend. Each message names the cause and what to do."""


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
