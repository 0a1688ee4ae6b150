"""Describes our own options. It keeps values readable, and doesn't look into libraries' objects."""

import math
import types
from collections.abc import Mapping
from typing import Any

import numpy as np

from seqio_vocabs.core.identity import code
from seqio_vocabs.core.identity.comparing import digest
from seqio_vocabs.core.identity.walk import LISTED_ITEMS, Described, Walk

_SHOWN_CHARACTERS = 120


class PlainWalk(Walk):
    max_depth = 12

    def number(self, value: float | None) -> Any:
        return repr(value) if isinstance(value, float) and not math.isfinite(value) else value

    def text(self, value: str) -> Any:
        return value if len(value) <= _SHOWN_CHARACTERS else digest(value)

    def source(self, function: Any) -> Any:
        return code.text_of(function)

    def written_members(self, kind: type) -> set[str]:
        return code.written_members(kind)

    def too_deep(self, path: str, value: Any) -> tuple[str, Any]:
        return path, type(value).__name__

    def is_compiled(self, kind: type) -> bool:
        return False

    def is_container(self, value: Any) -> bool:
        return isinstance(value, Mapping | list | tuple | set | frozenset | np.ndarray)

    def items(self, path: str, items: Any, depth: int, is_given: bool) -> Described:
        if isinstance(items, set | frozenset):
            items = sorted(items, key=repr)
        if not isinstance(items, Mapping):
            items = dict(enumerate(items))
        if len(items) <= LISTED_ITEMS:
            yield from self.each(path, items, depth, is_given) if items else [(path, "empty")]
            return
        try:
            yield path, digest(list(items.items()))
        except (TypeError, ValueError):
            yield path, digest(list(self.each("", items, depth)))

    def of_class(self, path: str, kind: type, depth: int) -> Described:
        return self.members(path, kind, depth, None)

    def owner(self, path: str, value: Any, depth: int, method: str) -> Described:
        return self.users_object(path, value, depth, {method})

    def attributes(self, value: Any) -> dict[str, Any]:
        return getattr(
            value, "__dict__", {name: getattr(value, name, None) for name in getattr(value, "__slots__", ())}
        )

    def library_object(self, path: str, value: Any, depth: int) -> Described:
        self.opaque.append(value)
        shown = getattr(value, "__qualname__", None) or repr(value)
        is_stable = isinstance(shown, str) and "0x" not in shown and not isinstance(value, types.ModuleType)
        yield path, self.text(shown if is_stable else type(value).__name__)

    def function_attributes(self, path: str, attributes: Mapping[str, Any], depth: int) -> Described:
        return iter(())

    def follows_library_function(self, function: Any) -> bool:
        return False
