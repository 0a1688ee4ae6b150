"""What can be learnt of a Python function or class without running it."""

import ast
import contextlib
import dis
import functools
import importlib.util
import inspect
import linecache
import sys
import textwrap
import types
from collections.abc import Iterator
from typing import Any

# Python 3.13 and 3.14 give these to classes that lacked them before.
_ADDED_BY_PYTHON = ("__replace__", "__annotate__", "__annotate_func__")
# The attribute in which a function that was sent to another process has its Gin bindings.
SENT_BINDINGS = "_gin_bindings"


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
    """Returns a class's members, without those that Python, `abc` and `dataclasses` add, which differ by version."""

    def is_written(name: str, member: Any) -> bool:
        code = getattr(function_of(member), "__code__", None)
        if name in _ADDED_BY_PYTHON:
            return False
        if name.startswith("__") or code:
            return bool(code) and inspect.unwrap(function_of(member)).__code__.co_filename != "<string>"
        return not name.startswith("_abc_") and not inspect.isdatadescriptor(member)

    return {name for name, member in vars(kind).items() if is_written(name, member)}


def is_from_python(member: Any) -> bool:
    """Whether a class has this method from the standard library, as a named tuple has `_asdict`."""
    home = getattr(function_of(member), "__globals__", {}).get("__name__", "")
    return home.partition(".")[0] in sys.stdlib_module_names or home.startswith("namedtuple_")


def loaded_modules() -> Iterator[tuple[str, str, dict[str, Any]]]:
    """The name, the source file and the globals of each module that has been imported from one."""
    for name, module in list(sys.modules.items()):
        # Past `getattr`, which would make lazy modules load.
        values = object.__getattribute__(module, "__dict__") if issubclass(type(module), types.ModuleType) else {}
        if isinstance(file := values.get("__file__"), str) and file.endswith(".py") and values.get("__name__") == name:
            yield name, file, values


def name_in_its_module(value: Any) -> str | None:
    """The name of a module, or of an object that the module of its class holds, as `os` holds `environ`."""
    if isinstance(value, types.ModuleType):
        return value.__name__
    values = getattr(sys.modules.get(type(value).__module__), "__dict__", {})
    # The prompt keeps its last result in `builtins._`.
    return min((name for name, held in list(values.items()) if held is value and name != "_"), default=None)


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
    if isinstance(function, types.FunctionType) and SENT_BINDINGS in vars(function):
        return vars(function)[SENT_BINDINGS]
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


def _node_of(function: Any) -> ast.AST | str | None:
    """Its syntax tree; its text, where that doesn't parse by itself; or None for code that was typed into a prompt."""
    code = function.__code__
    try:
        if code.co_name != "<lambda>":
            return ast.parse(textwrap.dedent(inspect.getsource(code)))
        # `getsource` gives whole lines, which need not parse, and may hold several lambdas.
        nodes = ast.walk(_parsed("".join(inspect.findsource(code)[0])))
        found = [node for node in nodes if isinstance(node, ast.Lambda) and node.lineno == code.co_firstlineno]
        return found[0] if len(found) == 1 else None
    except SyntaxError:  # A string that spans lines keeps `dedent` from its work.
        return inspect.getsource(code)
    except (OSError, TypeError):
        return None


def text_of(function: Any) -> Any:
    """Its source without comments and layout or, where it has none, its bytecode."""
    node, code = _node_of(function), function.__code__
    if node is None:
        return [constants_of(code), [inner.co_code.hex() for inner in _codes(code)]]
    return node if isinstance(node, str) else ast.unparse(node)


def tree_of(function: Any) -> Any:
    """`text_of` without docstrings, and in a form that is the same under every version of Python."""
    node = _node_of(function)
    if isinstance(node, str):
        with contextlib.suppress(SyntaxError):  # Inside a block, its indentation is allowed.
            node = ast.parse(f"if True:\n{node}")
    return _as_lists(node) if isinstance(node, ast.AST) else text_of(function)


def _as_lists(node: Any) -> Any:
    if isinstance(node, list):
        return [_as_lists(item) for item in node if not _says_nothing(item)]
    if not isinstance(node, ast.AST):
        return repr(node)
    fields = {name: _as_lists(value) for name, value in ast.iter_fields(node) if value is not None}
    if isinstance(node, ast.JoinedStr):  # Some versions end an f-string with an empty text.
        fields["values"] = _as_lists([part for part in node.values if getattr(part, "value", None) != ""])
    # Later versions add fields, which are empty for code that the earlier ones could run.
    return [type(node).__name__, {name: value for name, value in fields.items() if value != []}]


def _says_nothing(statement: Any) -> bool:
    """Whether it is a docstring, or another constant that stands by itself."""
    return isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Constant)


def typed_key_orders(file: str) -> frozenset[tuple[Any, ...]]:
    """The keys, in their order, of each dict that a source file spells out."""
    linecache.checkcache(file)
    return _key_orders("".join(linecache.getlines(file)))


@functools.lru_cache(16)
def _key_orders(text: str) -> frozenset[tuple[Any, ...]]:
    orders = set()
    with contextlib.suppress(SyntaxError):
        for node in ast.walk(ast.parse(text)):
            if isinstance(node, ast.Dict):
                orders.add(tuple(key.value for key in node.keys if isinstance(key, ast.Constant)))
            elif isinstance(node, ast.Call) and getattr(node.func, "id", None) == "dict":
                orders.add(tuple(keyword.arg for keyword in node.keywords))
    return frozenset(orders)


_parsed = functools.lru_cache(4)(ast.parse)
