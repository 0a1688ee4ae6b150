"""Gets a plan to workers in other processes, which know nothing of the launcher's Gin settings, files or folder."""

import ast
import contextlib
import functools
import hashlib
import inspect
import io
import linecache
import marshal
import os
import pickle
import re
import site
import sys
import types
from collections.abc import Callable, Iterator
from typing import IO, Any, NamedTuple

import cloudpickle

from seqio_vocabs.caching.worker import ShardWriter, Writing
from seqio_vocabs.core import storage
from seqio_vocabs.core.errors import CacheError
from seqio_vocabs.formats.files import pickling_contents
from seqio_vocabs.identity import code
from seqio_vocabs.store.staging import Staging, writing

_FILE_NAME = "plan.pickle"
# Calls into these register Tasks, or change what a worker on this machine inherits or is told anyway.
_HARMLESS = {
    "seqio",
    "seqio_vocabs",
    "t5",
    "gin",
    "tensorflow",
    "os",
    "posix",
    "sys",
    "logging",
    "warnings",
    "builtins",
}


class UnpicklableError(CacheError):
    pass


class Pickled(NamedTuple):
    data: bytes
    # The user's modules whose code it holds or names.
    modules: set[str]
    # Why a copy of that code may not act as it does here, unless its modules are imported.
    doubt: str | None


def pickled(plan: Writing, copies_code: bool) -> Pickled:
    """With `copies_code`, workers need neither the user's modules nor Gin. Without it, they import both."""
    pickler = _Pickler(result := io.BytesIO(), copies_code)
    try:
        with pickling_contents(), _pickling_own_modules() if copies_code else contextlib.nullcontext():
            pickler.dump(plan)
    except Exception as error:  # An object may refuse in any way.
        raise UnpicklableError(
            f"{plan} can't be sent to other processes ({error}).",
            "Make its source, steps and tokenizer picklable, or leave out --pipeline_options to run on this machine.",
        ) from None
    modules = {name: file for name, file in _own_modules() if name in pickler.homes}
    doubts = ["it calls Gin itself"] if pickler.calls_gin else []
    doubts += (f"{modules[name]}, line {line} sets up a library" for name in modules for line in _setup_lines(name))
    return Pickled(result.getvalue(), set(modules), next(iter(doubts), None))


def send(data: bytes, staging: Staging) -> str:
    """Writes a plan where the workers write, since runners limit the size of a job. Returns its checksum."""
    with writing(staging.path(_FILE_NAME)):
        storage.write_bytes(staging.path(_FILE_NAME), data)
    return hashlib.sha256(data).hexdigest()


def send_to_cluster(plan: Writing, staging: Staging) -> str:
    """Only a copy will do. Workers that imported the user's modules instead would lack the launcher's Gin bindings."""
    return send(pickled(plan, copies_code=True).data, staging)


@functools.lru_cache(8)
def receive(folder: str, checksum: str) -> tuple[Writing, ShardWriter]:
    """The plan in a staging folder, and this process's worker for it."""
    path = Staging(folder).path(_FILE_NAME)
    try:
        data = storage.read_bytes(path)
        # A pickle runs code, and others may be able to write to a cache's folder.
        if hashlib.sha256(data).hexdigest() != checksum:
            raise ValueError("it isn't what this job wrote")
        plan = pickle.loads(data)
    except Exception as error:
        raise CacheError(
            f"A worker can't load {path} ({error}).",
            "Workers need the launcher's packages, and must reach --output_cache_dir by the same path.",
        ) from None
    return plan, plan.worker(Staging(folder))


class _Pickler(cloudpickle.Pickler):
    def __init__(self, file: IO[bytes], binds_gin: bool) -> None:
        super().__init__(file)
        self._binds_gin, self.calls_gin, self.homes = binds_gin, False, set[str]()

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, types.CodeType):
            # cloudpickle would drop the name of its file, by which a worker finds the source to describe.
            return marshal.loads, (marshal.dumps(value),)
        if isinstance(value, types.FunctionType | type | types.ModuleType):
            self.homes.add(home := value.__name__ if isinstance(value, types.ModuleType) else value.__module__ or "")
            self.calls_gin |= home.partition(".")[0] == "gin"
        is_gins = isinstance(value, types.FunctionType) and value.__globals__.get("__name__") == "gin.config"
        return (self._binds_gin and is_gins and self._with_bindings(value)) or super().reducer_override(value)

    def _with_bindings(self, wrapper: Any) -> Any:
        """Gin keeps a function's bindings in this process, so they are sent along with the function."""
        gin, enclosed, inner = sys.modules["gin"], code.enclosed(wrapper), getattr(wrapper, "__wrapped__", None)
        if inner and "scope_components" in enclosed:
            with gin.config_scope(list(enclosed["scope_components"])):
                (scoped := _Pickler(result := io.BytesIO(), binds_gin=True)).dump(inner)
            self.homes |= scoped.homes
            self.calls_gin |= scoped.calls_gin
            return pickle.loads, (result.getvalue(),)
        return (_bound, (inner, gin.get_bindings(enclosed["selector"]))) if inner and "selector" in enclosed else None


def _bound(function: Callable[..., Any], bindings: dict[str, Any]) -> Callable[..., Any]:
    """As with Gin, an argument that the caller gives wins over its binding."""
    names = list(inspect.signature(function).parameters)

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        left = {name: value for name, value in bindings.items() if name not in names[: len(args)]}
        return function(*args, **left | kwargs)

    vars(call)[code.SENT_BINDINGS] = bindings
    return call


def _own_modules() -> Iterator[tuple[str, str]]:
    """The name and the file of each loaded module that is the user's own, as against an installed one."""
    installed = (os.path.dirname(os.__file__), *site.getsitepackages(), site.getusersitepackages())
    for name, file, _ in code.loaded_modules():
        if name.partition(".")[0] != "seqio_vocabs" and not file.startswith(installed):
            yield name, file


def _setup_lines(name: str) -> Iterator[int]:
    """The lines in which importing a module calls or changes a library, as `jieba.load_userdict(...)` does."""
    values = vars(sys.modules[name])
    statements: list[ast.AST] = [*ast.parse("".join(linecache.getlines(values["__file__"]))).body]
    for node in statements:
        if not isinstance(node, ast.FunctionDef | ast.ClassDef | ast.expr):
            statements += ast.iter_child_nodes(node)
        called = node.value if isinstance(node, ast.Expr) and isinstance(node.value, ast.Call) else None
        changed = (x for x in getattr(node, "targets", ()) if isinstance(x, ast.Attribute | ast.Subscript))
        if root := called or next(changed, None):
            used = values.get(re.split(r"\W", ast.unparse(root))[0])
            home = used.__name__ if isinstance(used, types.ModuleType) else inspect.isroutine(used) and used.__module__
            if home and home != name and home.partition(".")[0] not in _HARMLESS:
                yield root.lineno


@contextlib.contextmanager
def _pickling_own_modules() -> Iterator[None]:
    """Makes a pickle carry the code of the user's modules in this folder, such as one that defines a source."""
    modules = [sys.modules[name] for name, file in _own_modules() if file.startswith(os.path.join(os.getcwd(), ""))]
    for module in modules:
        cloudpickle.register_pickle_by_value(module)
    try:
        yield
    finally:
        for module in modules:
            cloudpickle.unregister_pickle_by_value(module)
