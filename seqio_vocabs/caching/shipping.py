"""Gets a plan to workers in other processes, which know nothing of the launcher's Gin settings, files or folder."""

import contextlib
import hashlib
import os
import pickle
import site
import sys
from collections.abc import Iterator

import cloudpickle

from seqio_vocabs.caching.local import Writing
from seqio_vocabs.core import storage
from seqio_vocabs.core.errors import CacheError
from seqio_vocabs.formats.files import pickling_contents
from seqio_vocabs.identity.code import loaded_modules
from seqio_vocabs.store.staging import Staging, writing

_FILE_NAME = "plan.pickle"


def send(plan: Writing, staging: Staging) -> str:
    """Writes the plan where the workers write, since runners limit the size of a job. Returns its checksum."""
    try:
        with pickling_contents(), _pickling_own_modules():
            data = cloudpickle.dumps(plan)
    except Exception as error:  # An object may refuse in any way.
        raise CacheError(
            f"{plan} can't be sent to other processes ({error}).",
            "Make its source and tokenizer picklable, or leave out --pipeline_options to run in this process.",
        ) from None
    with writing(staging.path(_FILE_NAME)):
        storage.write_bytes(staging.path(_FILE_NAME), data)
    return hashlib.sha256(data).hexdigest()


def receive(staging: Staging, checksum: str) -> Writing:
    path = staging.path(_FILE_NAME)
    try:
        data = storage.read_bytes(path)
        # A pickle runs code, and others may be able to write to a cache's folder.
        if hashlib.sha256(data).hexdigest() != checksum:
            raise ValueError("it isn't what this job wrote")
        return pickle.loads(data)
    except Exception as error:
        raise CacheError(
            f"A worker can't load {path} ({error}).",
            "Workers need the launcher's packages, and must reach --output_cache_dir by the same path.",
        ) from None


@contextlib.contextmanager
def _pickling_own_modules() -> Iterator[None]:
    """Makes a pickle carry the code of the user's modules in this folder, such as one that defines a source."""
    installed = (os.path.dirname(os.__file__), *site.getsitepackages(), site.getusersitepackages())
    modules = [
        sys.modules[name]
        for name, file, _ in loaded_modules()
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
