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
import threading
import types
import warnings
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import IO, Any, NamedTuple

import cloudpickle

from seqio_vocabs.cache.job.plan import UNREPEATABLE, Plan
from seqio_vocabs.cache.job.worker import Worker
from seqio_vocabs.cache.store.staging import Staging, writing
from seqio_vocabs.core import storage
from seqio_vocabs.core.errors import CacheError
from seqio_vocabs.core.identity import code, comparing
from seqio_vocabs.core.identity.comparing import Settings
from seqio_vocabs.tokenizer.formats.files import pickling_contents

_FILE_NAME = "plan.pickle"
# Calls into these register Tasks, or change nothing that a step's results depend on.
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


_IN_ONE_PROCESS = "Or pass --workers 1, without --pipeline_options, which runs the job in this process."
_receiving = threading.Lock()


class _Shipment(NamedTuple):
    """A plan, and what a worker checks its copy by."""

    plan: bytes
    gin_config: str
    code: Settings
    # None for code that is random.
    digest_of_sample: str | None


def send(worker: Worker) -> str:
    """Writes a worker's plan to its staging folder, since runners limit the size of a job. Returns its checksum."""
    plan, gin = worker.plan, sys.modules.get("gin")
    data, code = _pickled(plan), plan.task.code()
    digest: str | None = worker.digest_of_sample()
    if digest != worker.digest_of_sample():
        digest = None
        warnings.warn(f"The code of {plan} gives other results each time that it runs. {UNREPEATABLE}", stacklevel=1)
    parcel = pickle.dumps(_Shipment(data, gin.config_str() if gin else "", code, digest))
    with writing(path := worker.staging.path(_FILE_NAME)):
        storage.write_bytes(path, parcel)
    return hashlib.sha256(parcel).hexdigest()


def receive(checksums: Mapping[str, str], folder: str) -> Worker:
    """This process's worker for the plan in a staging folder. Refuses a copy that doesn't act as the original does."""
    with _receiving:
        return _received(folder, checksums[folder])


@functools.lru_cache(8)
def _received(folder: str, checksum: str) -> Worker:
    staging = Staging(folder)
    try:
        data = storage.read_bytes(staging.path(_FILE_NAME))
        # A pickle runs code, and others may be able to write to a cache's folder.
        if hashlib.sha256(data).hexdigest() != checksum:
            raise ValueError("it isn't what this job wrote")
        parcel = pickle.loads(data)
        plan = pickle.loads(parcel.plan)
        if "gin" in sys.modules:  # A library that the Task uses may read its own bindings.
            sys.modules["gin"].parse_config(parcel.gin_config, skip_unknown=True)
    except Exception as error:
        raise CacheError(
            f"A worker can't load {staging.path(_FILE_NAME)} ({error}).",
            "Workers need the launcher's packages, and must reach --output_cache_dir by the same path. "
            + _IN_ONE_PROCESS,
        ) from None
    worker = Worker(plan, staging)
    # A description may name more than the code uses, and a copy of the code leaves that out.
    if changed := [name for name, value in plan.task.code().items() if parcel.code.get(name, value) != value]:
        raise CacheError(
            f"{plan} isn't the same in another process: {comparing.listed(changed)}.",
            f"Give the step a `fingerprint` if that changes no result. {_IN_ONE_PROCESS}",
        )
    if parcel.digest_of_sample not in (None, worker.digest_of_sample()):
        raise CacheError(
            f"The code of {plan} gives other results in another process.",
            f"If it needs a library to be set up, do that inside the step. {_IN_ONE_PROCESS}",
        )
    return worker


def _pickled(plan: Plan) -> bytes:
    """The pickle holds the user's code, so workers needn't import the user's modules, which load TensorFlow."""
    pickler, refusal = _Pickler(result := io.BytesIO()), f"{plan} can't be sent to other processes"
    try:
        with pickling_contents(), _pickling_own_modules():
            pickler.dump(plan)
    except Exception as error:  # An object may refuse in any way.
        hint = "Make its source, steps and tokenizer picklable, for example by opening files inside the step."
        raise CacheError(f"{refusal} ({error}).", f"{hint} {_IN_ONE_PROCESS}") from None
    if "gin" in pickler.modules:
        hint = "Make the values arguments of a configurable step."
        raise CacheError(f"{refusal}, since its code calls Gin itself.", f"{hint} {_IN_ONE_PROCESS}")
    # A sample of the results would show such a setup only if it changed many records.
    libraries = (pickler.modules | pickler.names) - _HARMLESS
    for name, file in _own_modules():
        for line in _setup_lines(name, libraries) if name in pickler.modules else ():
            raise CacheError(
                f"{refusal}, since {file}, line {line} sets up a library that its code uses.",
                f"Do that inside the step, the first time that it runs. {_IN_ONE_PROCESS}",
            )
    return result.getvalue()


class _Pickler(cloudpickle.Pickler):
    def __init__(self, file: IO[bytes]) -> None:
        super().__init__(file)
        # The modules that the pickled functions and classes come from, and all that the copied code names.
        self.modules, self.names = set[str](), set[str]()

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, types.CodeType):
            self.names.update(value.co_names)
            # cloudpickle would drop the name of its file, by which a worker finds the source to describe.
            return marshal.loads, (marshal.dumps(value),)
        if isinstance(value, types.FunctionType | type | types.ModuleType):
            home = value.__name__ if isinstance(value, types.ModuleType) else value.__module__ or ""
            self.modules |= {home, home.partition(".")[0]}
        is_gins = isinstance(value, types.FunctionType) and value.__globals__.get("__name__") == "gin.config"
        return (is_gins and self._with_bindings(value)) or super().reducer_override(value)

    def _with_bindings(self, wrapper: Any) -> Any:
        """Gin keeps a function's bindings in this process, so they are sent along with the function."""
        gin, enclosed, inner = sys.modules["gin"], code.enclosed(wrapper), getattr(wrapper, "__wrapped__", None)
        if inner and "scope_components" in enclosed:
            with gin.config_scope(list(enclosed["scope_components"])):
                (scoped := _Pickler(result := io.BytesIO())).dump(inner)
            self.modules |= scoped.modules
            self.names |= scoped.names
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


def _setup_lines(name: str, libraries: Collection[str]) -> Iterator[int]:
    """The lines in which importing a module calls or changes one of the libraries, as `jieba.load_userdict()` does."""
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
            if home and home != name and home.partition(".")[0] in libraries:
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
