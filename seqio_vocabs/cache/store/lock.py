"""Lets one job at a time write a cache."""

import contextlib
import math
import os
import socket
import threading
import uuid
from collections.abc import Iterator

import filelock

from seqio_vocabs.cache.store.staging import beside, remove_or_warn, writing
from seqio_vocabs.core import storage
from seqio_vocabs.core.errors import CacheError

_RENEWAL_SECONDS = 30
_LEASE_SECONDS = 300


@contextlib.contextmanager
def locked(destination: str) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        with writing(destination):
            storage.make_folder(os.path.dirname(destination))
            stack.enter_context((_lease if storage.is_url(destination) else _file_lock)(destination))
        yield


def _busy(destination: str, if_killed: str = "") -> CacheError:
    return CacheError(
        f"Another job is writing {destination}.",
        f"Wait for it to end, or choose another --output_cache_dir.{if_killed}",
    )


def _file_lock(destination: str) -> contextlib.AbstractContextManager:
    """Holds a file lock, which the system releases when the process dies."""
    try:
        return filelock.FileLock(beside(destination, "lock")).acquire(blocking=False)
    except filelock.Timeout:
        raise _busy(destination) from None


@contextlib.contextmanager
def _lease(destination: str) -> Iterator[None]:
    """A lock for stores without any. Each job writes its claim before it looks for others, so two never both go on."""
    folder = beside(destination, "claims")
    our_claim = os.path.join(folder, uuid.uuid4().hex)
    is_done, holder = threading.Event(), f"process {os.getpid()} on {socket.gethostname()}\n".encode()

    def renew() -> None:
        while not is_done.wait(_RENEWAL_SECONDS):
            with contextlib.suppress(OSError):  # The next renewal is still in time.
                storage.write_bytes(our_claim, holder)

    renewing = threading.Thread(target=renew, daemon=True)
    renewing.start()
    try:
        storage.write_bytes(our_claim, holder)
        for claim in (os.path.join(folder, name) for name in storage.list_names(folder)):
            if claim != our_claim and _age(claim, our_claim) < _LEASE_SECONDS:
                raise _busy(destination, f" If it was killed, wait {_LEASE_SECONDS // 60} minutes or remove {claim}.")
        yield
    finally:
        is_done.set()
        renewing.join()
        remove_or_warn(our_claim, lambda: storage.remove_files(folder, [os.path.basename(our_claim)]))


def _age(claim: str, our_claim: str) -> float:
    """Returns a claim's age by the store's clock, since this machine's may be wrong."""
    now = storage.modified_at(our_claim)
    try:
        return now - storage.modified_at(claim)
    except FileNotFoundError:
        return math.inf
