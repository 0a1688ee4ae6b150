"""Any tokenizer as a SeqIO vocabulary, with exactly its ids, fast in tf.data. `api.py` lists the public names.

Importing this loads no TensorFlow. A name's module is imported when the name is first used.
"""

import importlib
import importlib.util  # Gin uses it without importing it.
from typing import TYPE_CHECKING, Any

from seqio_vocabs import importing

__version__ = "0.4.0"

# The public names that work without TensorFlow, by their module. The others come from `api`.
_WITHOUT_TENSORFLOW = {
    "core.errors": "BadRecordError CacheError DataError Error UnsupportedError VocabularyError",
    "trainers.maxtext": "as_maxtext",
    "trainers.maxtext_run": "train_with_maxtext",
    "trainers.transformers": "as_transformers collator",
    "trainers.trl": "as_trl",
    "deterministic.batches": "Batches StepDataset",
    "deterministic.dataset": "Origin RowSource",
    "deterministic.opening": "open_dataset",
    "deterministic.stage": "Stage",
    "deterministic.views": "View group_by",
    "editing.embeddings": "carry_embedding",
    "editing.extending": "extend",
    "objectives.base": "Feature Objective",
    "objectives.chat.objective": "Chat encode_chat",
    "objectives.denoising": "PrefixLM SpanCorruption",
    "objectives.lm": "LM",
    "objectives.metrics": "exact_match strip_text",
    "objectives.preference": "Preference",
    "objectives.prompts": "Prompts",
    "objectives.text_to_text": "TextToText",
    "objectives.tokens": "Tokens",
    "tokenizer.streaming": "StreamDecoder",
    "tokenizer.tokenizer": "Extension Tokenizer",
}
_MODULES = {name: module for module, names in _WITHOUT_TENSORFLOW.items() for name in names.split()}

if TYPE_CHECKING:
    from seqio_vocabs.api import *  # noqa: F403
else:

    def __getattr__(name: str) -> Any:
        # Tools probe every module for names such as `__wrapped__`, which must not load TensorFlow.
        if name.isidentifier() and (name == "__all__" or not name.startswith("_")):
            if importlib.util.find_spec(f"{__name__}.{name}"):
                return importlib.import_module(f"{__name__}.{name}")
            module = importlib.import_module(f"{__name__}.{_MODULES.get(name, 'api')}")
            if name == "__all__" or name in _MODULES or name in module.__all__:
                return globals().setdefault(name, getattr(module, name))
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__() -> list[str]:
        return sorted({*globals(), *__getattr__("__all__")})


importing.install()
