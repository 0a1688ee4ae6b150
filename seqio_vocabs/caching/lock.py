"""Lets one job at a time write a cache."""

import contextlib
import os
import threading
import time
import uuid
from collections.abc import Iterator

import filelock
import tensorflow as tf

from seqio_vocabs import storage
from seqio_vocabs.caching.staging import beside, writing
from seqio_vocabs.errors import CacheError

_RENEWAL_SECONDS = 30
_LEASE_SECONDS = 300


@contextlib.contextmanager
def locked(destination: str) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        with writing(destination):
            tf.io.gfile.makedirs(os.path.dirname(destination))
            stack.enter_context((_lease if "://" in destination else _file_lock)(destination))
        yield


def _busy(destination: str) -> str:
    return f"Another job is writing {destination}. Wait for it to end, or choose another --output_cache_dir."


def _file_lock(destination: str) -> contextlib.AbstractContextManager:
    """The system releases it when its process dies."""
    try:
        return filelock.FileLock(beside(destination, "lock")).acquire(blocking=False)
    except filelock.Timeout:
        raise CacheError(_busy(destination)) from None


@contextlib.contextmanager
def _lease(destination: str) -> Iterator[None]:
    """For stores without locks. Each job writes its claim before it looks for others, so two never both go on."""
    folder = beside(destination, "claims")
    own = os.path.join(folder, uuid.uuid4().hex)
    is_done = threading.Event()

    def renew() -> None:
        while not is_done.wait(_RENEWAL_SECONDS):
            with contextlib.suppress(tf.errors.OpError):  # The next renewal is still in time.
                storage.write_bytes(own, b"")

    storage.write_bytes(own, b"")
    renewing = threading.Thread(target=renew, daemon=True)
    renewing.start()
    try:
        for claim in (os.path.join(folder, name) for name in tf.io.gfile.listdir(folder)):
            with contextlib.suppress(tf.errors.NotFoundError):
                if claim != own and time.time() - tf.io.gfile.stat(claim).mtime_nsec / 1e9 < _LEASE_SECONDS:
                    raise CacheError(
                        f"{_busy(destination)} If it was killed, wait {_LEASE_SECONDS // 60} minutes or remove {claim}."
                    )
        yield
    finally:
        is_done.set()
        renewing.join()
        storage.remove(own)
