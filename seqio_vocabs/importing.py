"""Three things that Python's import system doesn't do by itself for this package.

- Gin knows our names as soon as both are imported, in either order, though the package's own import is light.
- In a checkout, tasks/ and configs/ lie beside the package. Installed, they lie inside it.
- A pickled vocabulary may name a module that has moved.
"""

import importlib
import importlib.abc
import importlib.machinery
import os
import sys
from collections.abc import Sequence
from types import ModuleType
from typing import Any

from seqio_vocabs.migrations import pickles

_PACKAGE = os.path.dirname(os.path.abspath(__file__))
_BESIDE = ("seqio_vocabs.tasks", "seqio_vocabs.configs")


def _register_with_gin() -> None:
    importlib.import_module("seqio_vocabs.api")


class _GinLoader(importlib.abc.Loader):
    def __init__(self, loader: Any) -> None:
        self._loader = loader

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        _register_with_gin()


class _Finder(importlib.abc.MetaPathFinder):
    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> importlib.machinery.ModuleSpec | None:
        if pickles.present_name(name):
            return importlib.machinery.ModuleSpec(name, pickles.MovedLoader(), is_package=True)
        if name in _BESIDE and not os.path.isdir(os.path.join(_PACKAGE, "configs")):
            return importlib.machinery.PathFinder.find_spec(name, [os.path.dirname(_PACKAGE)])
        if name == "gin":
            for finder in sys.meta_path:
                if not isinstance(finder, _Finder) and (spec := finder.find_spec(name, path)):
                    spec.loader = _GinLoader(spec.loader)
                    return spec
        return None


def install() -> None:
    if not any(isinstance(finder, _Finder) for finder in sys.meta_path):
        sys.meta_path.insert(0, _Finder())
    if "gin" in sys.modules:
        _register_with_gin()
