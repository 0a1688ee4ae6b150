"""A pickled vocabulary names the modules of the release that made it. This finds them where they are now."""

import importlib
import importlib.abc
from types import ModuleType

# Each stands for the modules inside it too.
_MOVED = {
    "layout": "core.layout",
    "formats": "tokenizer.formats",
    "vocabularies": "seqio_adapters.vocabularies",
}


def present_name(module: str) -> str | None:
    """The name that a module has today, or None if it hasn't moved."""
    package, *path = module.split(".")
    if package == "seqio_vocabs" and path and path[0] in _MOVED:
        return ".".join([package, _MOVED[path[0]], *path[1:]])
    return None


class MovedLoader(importlib.abc.Loader):
    """Fills a module that has an earlier name with what the present one holds."""

    def exec_module(self, module: ModuleType) -> None:
        present = importlib.import_module(str(present_name(module.__name__)))
        vars(module).update({name: value for name, value in vars(present).items() if not name.startswith("__")})
