"""What can be learnt of a Python function or class without running it."""

import ast
import contextlib
import dis
import functools
import importlib.util
import inspect
import sys
import textwrap
import types
from collections.abc import Iterator
from typing import Any


def _codes(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _codes(constant)


def names_in_code(code: types.CodeType) -> set[str]:
    """The globals and attributes that it names."""
    return {name for inner in _codes(code) for name in inner.co_names}


def names_in(member: Any) -> set[str]:
    code = getattr(inspect.unwrap(member) if callable(member) else None, "__code__", None)
    return names_in_code(code) if code else set()


def function_of(member: Any) -> Any:
    """The function behind a property or a static method. Any other member stays as it is."""
    if isinstance(member, functools.cached_property):
        return member.func
    return member.fget if isinstance(member, property) else getattr(member, "__func__", member)


def written_members(kind: type) -> set[str]:
    """Without those that Python, `abc` and `dataclasses` add, which differ between their versions."""

    def is_written(name: str, member: Any) -> bool:
        code = getattr(function_of(member), "__code__", None)
        if name.startswith("__") or code:
            return bool(code) and inspect.unwrap(function_of(member)).__code__.co_filename != "<string>"
        return not name.startswith("_abc_") and not inspect.isdatadescriptor(member)

    return {name for name, member in vars(kind).items() if is_written(name, member)}


def enclosed(function: Any) -> dict[str, Any]:
    values = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # The variable has no value yet.
            values[name] = cell.cell_contents
    return {name: value for name, value in values.items() if name != "__class__"}


def decorators_of(function: Any) -> Iterator[Any]:
    """The functions that wrap it, the outermost first."""
    while hasattr(function, "__wrapped__"):
        if isinstance(function, types.FunctionType):
            yield function
        function = function.__wrapped__


def imports_in(function: Any) -> Iterator[tuple[str, str]]:
    """Each module that a function's body imports, and the file of its top package. None is imported for this."""
    for code in _codes(function.__code__):
        steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
        for level, step in zip(steps, steps[2:], strict=False):
            if step.opname == "IMPORT_NAME":
                with contextlib.suppress(ImportError, ValueError):
                    package = function.__globals__.get("__package__")
                    name = importlib.util.resolve_name("." * level.argval + step.argval, package)
                    if found := importlib.util.find_spec(name.partition(".")[0]):
                        yield name, found.origin or next(iter(found.submodule_search_locations or [""]))


def gin_bindings(function: Any) -> dict[str, Any]:
    gin = sys.modules.get("gin")
    if gin is None or not isinstance(function, types.FunctionType) or not hasattr(function, "__wrapped__"):
        return {}
    # For `@scope/name`, Gin wraps the function once more, in one that enters the scope.
    scope = enclosed(function).get("scope_components")
    try:
        with gin.config_scope(list(scope)) if scope else contextlib.nullcontext():
            return gin.get_bindings(function.__wrapped__ if scope else function)
    except ValueError:  # Another decorator's wrapper.
        return {}


def constants_of(code: types.CodeType) -> list[Any]:
    """Its constants and names."""
    values = (
        c for inner in _codes(code) for c in (*inner.co_consts, *inner.co_names) if not isinstance(c, types.CodeType)
    )
    return [sorted(map(repr, value)) if isinstance(value, frozenset) else repr(value) for value in values]


def source_of(function: Any) -> Any:
    """Without comments and layout. Code that was typed into a prompt has no source, and its bytecode serves."""
    code = function.__code__
    try:
        if code.co_name != "<lambda>":
            return ast.unparse(ast.parse(textwrap.dedent(inspect.getsource(code))))
        # `getsource` gives whole lines, which need not parse, and may hold several lambdas.
        nodes = ast.walk(_parsed("".join(inspect.findsource(code)[0])))
        found = [node for node in nodes if isinstance(node, ast.Lambda) and node.lineno == code.co_firstlineno]
        if len(found) == 1:
            return ast.unparse(found[0])
    except SyntaxError:  # A string that spans lines keeps `dedent` from its work.
        return inspect.getsource(code)
    except (OSError, TypeError):
        pass
    return [constants_of(code), [inner.co_code.hex() for inner in _codes(code)]]


_parsed = functools.lru_cache(4)(ast.parse)
