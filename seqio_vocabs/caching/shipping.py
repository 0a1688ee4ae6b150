"""Gets a plan to workers in other processes, which know nothing of the launcher's Gin settings, files or folder."""

import contextlib
import functools
import hashlib
import inspect
import io
import marshal
import os
import pickle
import site
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any

import cloudpickle

from seqio_vocabs.caching.worker import ShardWriter, Writing
from seqio_vocabs.core import storage
from seqio_vocabs.core.errors import CacheError
from seqio_vocabs.formats.files import pickling_contents
from seqio_vocabs.identity import code
from seqio_vocabs.store.staging import Staging, writing

_FILE_NAME = "plan.pickle"


class UnpicklableError(CacheError):
    pass


def send(plan: Writing, staging: Staging) -> str:
    """Writes the plan where the workers write, since runners limit the size of a job. Returns its checksum."""
    try:
        try:
            with _pickling_own_modules():
                data = _pickled(plan)
        except Exception:  # A module may hold what can't be pickled, such as a lock. Workers then import it themselves.
            data = _pickled(plan)
    except Exception as error:  # An object may refuse in any way.
        raise UnpicklableError(
            f"{plan} can't be sent to other processes ({error}).",
            "Make its source, steps and tokenizer picklable, or leave out --pipeline_options to run on this machine.",
        ) from None
    with writing(staging.path(_FILE_NAME)):
        storage.write_bytes(staging.path(_FILE_NAME), data)
    return hashlib.sha256(data).hexdigest()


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
    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, types.CodeType):
            # cloudpickle would drop the name of its file, by which a worker finds the source to describe.
            return marshal.loads, (marshal.dumps(value),)
        if not isinstance(value, types.FunctionType) or value.__globals__.get("__name__") != "gin.config":
            return super().reducer_override(value)
        # Gin keeps a function's bindings in this process, so they are sent along with the function.
        gin, enclosed, inner = sys.modules["gin"], code.enclosed(value), getattr(value, "__wrapped__", None)
        if inner and "scope_components" in enclosed:
            with gin.config_scope(list(enclosed["scope_components"])):
                return pickle.loads, (_pickled(inner),)
        if inner and "selector" in enclosed:
            return _bound, (inner, gin.get_bindings(enclosed["selector"]))
        return super().reducer_override(value)


def _bound(function: Callable[..., Any], bindings: dict[str, Any]) -> Callable[..., Any]:
    """As with Gin, an argument that the caller gives wins over its binding."""
    names = list(inspect.signature(function).parameters)

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        left = {name: value for name, value in bindings.items() if name not in names[: len(args)]}
        return function(*args, **left | kwargs)

    vars(call)[code.SENT_BINDINGS] = bindings
    return call


def _pickled(value: Any) -> bytes:
    with pickling_contents():
        _Pickler(result := io.BytesIO()).dump(value)
    return result.getvalue()


@contextlib.contextmanager
def _pickling_own_modules() -> Iterator[None]:
    """Makes a pickle carry the code of the user's modules in this folder, such as one that defines a source."""
    installed = (os.path.dirname(os.__file__), *site.getsitepackages(), site.getusersitepackages())
    modules = [
        sys.modules[name]
        for name, file, _ in code.loaded_modules()
        if name.partition(".")[0] != "seqio_vocabs"
        and file.startswith(os.path.join(os.getcwd(), ""))
        and not file.startswith(installed)
    ]
    for module in modules:
        cloudpickle.register_pickle_by_value(module)
    try:
        yield
    finally:
        for module in modules:
            cloudpickle.unregister_pickle_by_value(module)
