"""Picks the file system for a path."""

import errno
import importlib
import importlib.util
import os
import sys

import fsspec

from seqio_vocabs.core.once import once
from seqio_vocabs.core.storage import hub
from seqio_vocabs.core.storage.buckets import Buckets
from seqio_vocabs.core.storage.folders import Disk, FileSystem
from seqio_vocabs.core.storage.gfile import GFileSystem
from seqio_vocabs.core.storage.paths import is_remote, local_path

# By scheme, the extra that reaches the store. It installs the package of its name with "fs" at the end.
_EXTRAS = {"gs": "gcs", "gcs": "gcs", "s3": "s3", "s3a": "s3"}
# A user who changes one of these in a running process gets a new connection.
_SETTINGS = (
    "GOOGLE_APPLICATION_CREDENTIALS",
    "STORAGE_EMULATOR_HOST",
    "AWS_ACCESS_KEY_ID",
    "AWS_PROFILE",
    "AWS_ENDPOINT_URL",
    "https_proxy",
)
_disk = Disk(fsspec.filesystem("file"))


def system_of(path: str) -> FileSystem:
    if local_path(path) is not None:
        return _disk
    if path.startswith(hub.PREFIX):
        return hub.Hub(None)
    scheme = path.partition("://")[0]
    try:
        if scheme in _EXTRAS and importlib.util.find_spec(f"{_EXTRAS[scheme]}fs"):
            return _connect(_EXTRAS[scheme], os.getpid(), *map(os.environ.get, _SETTINGS))
        if _is_tensorflows(scheme):
            return FileSystem(GFileSystem())
        if scheme not in _EXTRAS:
            return FileSystem(fsspec.core.url_to_fs(path)[0])
    except (ImportError, ValueError) as error:
        raise OSError(errno.EIO, f"{scheme}:// can't be opened: {error}", path) from None
    raise OSError(errno.EPROTONOSUPPORT, f"{scheme}:// needs the extra seqio-vocabs[{_EXTRAS[scheme]}]", path)


def _is_tensorflows(scheme: str) -> bool:
    # A plugin such as TensorFlow I/O registers more schemes with TensorFlow when the user imports it.
    gfile = getattr(getattr(sys.modules.get("tensorflow"), "io", None), "gfile", None)
    return scheme in ("gs", "ram") or bool(gfile and scheme in gfile.get_registered_schemes())


@once
def _connect(store: str, process: int, *settings: str | None) -> Buckets:
    """A forked process can't use its parent's connections. The libraries are slow to import, and may be missing."""
    module = importlib.import_module(f"seqio_vocabs.core.storage.{store}")
    return module.Gcs() if store == "gcs" else module.S3()


def buckets_of(path: str) -> Buckets:
    system = system_of(path)
    assert isinstance(system, Buckets)
    return system


def in_bucket(path: str) -> bool:
    """Whether the path is read through gcsfs or s3fs."""
    return isinstance(system_of(path), Buckets)


def is_read_by_tensorflow(path: str) -> bool:
    """Whether TensorFlow's own ops, which also run in the workers of tf.data service, can read this file."""
    scheme = path.partition("://")[0]
    if scheme == "gs" and in_bucket(path):
        return system_of(path).is_read_by_tensorflow(path)  # type: ignore[attr-defined]
    return _is_tensorflows(scheme) if is_remote(path) else scheme != "memory"
