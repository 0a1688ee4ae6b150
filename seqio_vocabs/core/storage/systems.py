"""Picks the file system for a path."""

import errno
import importlib
import importlib.util
import os
import sys

import fsspec

from seqio_vocabs.core.once import once
from seqio_vocabs.core.storage.base import FileInfo, System, is_remote, local_path
from seqio_vocabs.core.storage.buckets import Buckets
from seqio_vocabs.core.storage.folders import Disk, Folders
from seqio_vocabs.core.storage.gfile import GFileSystem

# By scheme, the extra and the package that it installs.
_STORES = {"gs": ("gcs", "gcsfs"), "gcs": ("gcs", "gcsfs"), "s3": ("s3", "s3fs"), "s3a": ("s3", "s3fs")}
# A user who changes one of these in a running process gets a new connection.
_SETTINGS = (
    "GOOGLE_APPLICATION_CREDENTIALS",
    "STORAGE_EMULATOR_HOST",
    "AWS_ACCESS_KEY_ID",
    "AWS_PROFILE",
    "AWS_ENDPOINT_URL",
    "https_proxy",
)
_disk = Disk()


def system_of(path: str) -> System:
    if local_path(path) is not None:
        return _disk
    scheme = path.partition("://")[0]
    try:
        if scheme in _STORES and _is_installed(_STORES[scheme][1]):
            return _connect(_STORES[scheme][0], os.getpid(), *map(os.environ.get, _SETTINGS))
        if _is_tensorflows(scheme):
            return Folders(GFileSystem())
        if scheme not in _STORES:
            return Folders(fsspec.core.url_to_fs(path)[0])
    except (ImportError, ValueError) as error:
        raise OSError(errno.EIO, f"{scheme}:// can't be opened: {error}", path) from None
    raise OSError(errno.EPROTONOSUPPORT, f"{scheme}:// needs the extra seqio-vocabs[{_STORES[scheme][0]}]", path)


def _is_installed(package: str) -> bool:
    return importlib.util.find_spec(package) is not None


def _is_tensorflows(scheme: str) -> bool:
    # A plugin such as TensorFlow I/O registers more schemes with TensorFlow when the user imports it.
    gfile = getattr(getattr(sys.modules.get("tensorflow"), "io", None), "gfile", None)
    return scheme in ("gs", "ram") or bool(gfile and scheme in gfile.get_registered_schemes())


@once
def _connect(store: str, process: int, *settings: str | None) -> Buckets:
    """A forked process can't use its parent's connections. The clients are slow to import, and may be missing."""
    if store == "gcs":
        from seqio_vocabs.core.storage.gcs import GcsClient

        return Buckets(GcsClient())
    from seqio_vocabs.core.storage.s3 import S3Client

    return Buckets(S3Client())


def buckets_of(path: str) -> Buckets | None:
    return system if isinstance(system := system_of(path), Buckets) else None


def in_bucket(path: str) -> bool:
    """Whether the path is read through gcsfs or s3fs, which ties each read to a version."""
    return buckets_of(path) is not None


def has_checksum(file: FileInfo) -> bool:
    """Whether its store keeps a checksum of the file's bytes, by which `has_same_bytes` can always tell."""
    return bool((buckets := buckets_of(file.path)) and buckets.has_checksum(file))


def is_read_by_tensorflow(path: str) -> bool:
    """Whether TensorFlow's own ops, which also run in the workers of tf.data service, can read this file."""
    scheme = path.partition("://")[0]
    if scheme == "gs" and (buckets := buckets_of(path)):
        return buckets.client.is_read_by_tensorflow(path)
    return _is_tensorflows(scheme) if is_remote(path) else scheme != "memory"
