"""Finds the vocabulary in Gin files without running them.

A run's config.gin names T5X's configurables, which needn't be installed here, and may have come with a download. So
the files are only parsed, and none of the configurables that they name is called.
"""

import os
import tokenize
from collections.abc import Sequence
from typing import Any, NamedTuple

from gin import config_parser, resource_reader

from seqio_vocabs.core import storage
from seqio_vocabs.core.errors import UnsupportedError, VocabularyError

# The functions and classes that make a vocabulary, and their argument that names its files.
_SOURCE_ARGUMENTS = {
    "load": "source",
    "HuggingFaceVocabulary": "source",
    "SentencePieceVocabulary": "sentencepiece_model_file",
    "TiktokenVocabulary": "file",
}
_MODEL_ARGUMENTS = ("vocabulary", "input_vocabulary", "output_vocabulary")


class Call(NamedTuple):
    """A call of one of the functions in `_SOURCE_ARGUMENTS`."""

    maker: str
    source: str
    options: dict[str, Any]


class _Macro(NamedTuple):
    name: str


class _Reference(NamedTuple):
    scope: str
    name: str


class _Statements(config_parser.ParserDelegate):
    """Parses one file, whose imports decide what its names mean."""

    def __init__(self) -> None:
        self.imports: dict[str, str] = {}

    def full_name(self, selector: str) -> str:
        """Returns a configurable's name. Ours and SeqIO's have aliases, so they keep only package and last part."""
        first, dot, rest = selector.partition(".")
        parts = f"{self.imports.get(first, first)}{dot}{rest}".split(".")
        package = "seqio_vocabs" if parts[0] in _SOURCE_ARGUMENTS else parts[0]
        return f"{package}.{parts[-1]}" if package in ("seqio_vocabs", "seqio") else ".".join(parts)

    def configurable_reference(self, scoped_configurable_name: str, evaluate: bool) -> _Reference:
        scope, _, selector = scoped_configurable_name.rpartition("/")
        return _Reference(scope, self.full_name(selector))

    def macro(self, macro_name: str) -> _Macro:
        return _Macro(macro_name)


class _Config:
    def __init__(self, name: str, search_paths: Sequence[str]) -> None:
        self.name, self._search_paths = name, search_paths
        self.macros: dict[str, Any] = {}
        # By scope and configurable, its arguments.
        self.bindings: dict[tuple[str, str], dict[str, Any]] = {}

    def include(self, path: str) -> None:
        for found in (os.path.join(folder, path) for folder in ("", *self._search_paths)):
            if storage.is_file(found):
                return self.parse(storage.read_bytes(found).decode("utf-8-sig", "replace"), found)
        try:  # As in Gin, a path may also begin with a package.
            file = resource_reader.system_path_reader(path)
        except (ImportError, ValueError, TypeError, OSError):
            raise VocabularyError(
                f"There is no Gin file {path}.", "Check the path, or pass --gin_search_paths."
            ) from None
        with file:
            return self.parse(file.read(), path)

    def parse(self, text: str, place: str) -> None:
        names = _Statements()
        try:
            for statement in config_parser.ConfigParser(text, names):
                if isinstance(statement, config_parser.IncludeStatement):
                    self.include(statement.filename)
                elif isinstance(statement, config_parser.ImportStatement):
                    is_whole = statement.is_from or statement.alias
                    names.imports[statement.bound_name()] = statement.module if is_whole else statement.bound_name()
                elif isinstance(statement, config_parser.BindingStatement):
                    scope, selector, argument, value, _ = statement
                    if not argument:
                        self.macros[f"{scope}/{selector}".lstrip("/")] = value
                    elif selector in ("gin.macro", "macro"):
                        self.macros[scope] = value
                    else:
                        self.bindings.setdefault((scope, names.full_name(selector)), {})[argument] = value
        except (SyntaxError, tokenize.TokenError) as error:
            line = f", line {error.lineno}" if isinstance(error, SyntaxError) and error.lineno else ""
            raise VocabularyError(
                f"Gin can't read {place}{line}: {error.args[0]}", "If the value is text, put it in quotes."
            ) from None

    def evaluate(self, value: Any, scope: str = "") -> Any:
        if isinstance(value, _Macro):
            if value.name not in self.macros or self.macros[value.name] == _Macro("gin.REQUIRED"):
                raise VocabularyError(f"{self.name} doesn't set {value.name}.", f"Add a line {value.name} = ...")
            return self.evaluate(self.macros[value.name], value.name)
        if isinstance(value, _Reference):
            return self._call(value.name, value.scope or scope)
        if isinstance(value, dict):
            return {self.evaluate(key, scope): self.evaluate(item, scope) for key, item in value.items()}
        return [self.evaluate(item, scope) for item in value] if isinstance(value, list | tuple) else value

    def _call(self, name: str, scope: str) -> Call:
        package, _, maker = name.rpartition(".")
        if package not in ("seqio_vocabs", "seqio") or maker not in _SOURCE_ARGUMENTS:
            raise UnsupportedError(
                f"{self.name} makes its vocabulary with @{name}, which isn't run here: this command only parses Gin "
                "files.",
                "Name the tokenizer's file, and give its options as flags.",
            )
        scopes, arguments = scope.split("/") if scope else [], dict[str, Any]()
        for depth in range(len(scopes) + 1):
            arguments |= self.bindings.get(("/".join(scopes[:depth]), name), {})
        options = self.evaluate(arguments, scope)
        if not isinstance(source := options.pop(_SOURCE_ARGUMENTS[maker], None), str):
            raise VocabularyError(f"{self.name} doesn't set {name}.{_SOURCE_ARGUMENTS[maker]}.", "Set it to a path.")
        return Call(maker, source, options)


def find_vocabulary(files: Sequence[str], bindings: Sequence[str] = (), search_paths: Sequence[str] = ()) -> Call:
    """That of T5X's model where the files have one, and else the macro VOCABULARY.

    Raises:
        UnsupportedError: The files are sound, but don't say what the vocabulary is in a way that is understood here.
    """
    config = _Config(", ".join(files), search_paths)
    try:
        for file in files:
            config.include(file)
        config.parse("\n".join(bindings), "the bindings")
        models = (arguments for (_, name), arguments in config.bindings.items() if name.endswith("Model"))
        values = [arguments[name] for arguments in models for name in _MODEL_ARGUMENTS if name in arguments]
        if not values and "VOCABULARY" not in config.macros:
            raise UnsupportedError(f"{config.name} has no vocabulary.", "Set the macro VOCABULARY.")
        first, *others = config.evaluate(values or [_Macro("VOCABULARY")])
    except RecursionError:
        raise VocabularyError(
            f"In {config.name}, a macro or an include refers to itself.", "Remove the circular reference."
        ) from None
    if not isinstance(first, Call) or any(other != first for other in others):
        raise UnsupportedError(
            f"{config.name} doesn't give its model exactly one vocabulary.", "Name the vocabulary with --old or --new."
        )
    return first
