"""Any tokenizer as a SeqIO vocabulary, with exactly its ids, fast in tf.data. `api.py` lists the public names."""

import importlib.util  # Gin uses it without importing it.
import os
import sys
from typing import TYPE_CHECKING, Any

__version__ = "0.1.0"

# In a checkout, tasks/ and configs/ lie beside this package. Installed, they lie inside it.
_checkout = os.path.dirname(os.path.dirname(os.path.abspath(__file__)))
if not os.path.isdir(os.path.join(__path__[0], "configs")):
    __path__.append(_checkout)


def _is_command_line() -> bool:
    program = os.path.basename(sys.argv[0]) if sys.argv else ""
    return program == "seqio-vocabs" or (program == "-m" and sys.orig_argv[-len(sys.argv)] == __name__)


# Importing registers the Gin names. The command line waits until it needs them, since TensorFlow loads slowly.
if TYPE_CHECKING or not _is_command_line():
    from seqio_vocabs.api import *  # noqa: F403
    from seqio_vocabs.api import __all__ as __all__
else:

    def __getattr__(name: str) -> Any:
        if importlib.util.find_spec(f"{__name__}.{name}"):
            return importlib.import_module(f"{__name__}.{name}")
        return getattr(importlib.import_module(f"{__name__}.api"), name)
