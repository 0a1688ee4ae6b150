"""Lets one job at a time write a cache."""

import contextlib
import errno
import fcntl
import math
import os
import socket
import threading
import time
import uuid
from collections.abc import Iterator

from seqio_vocabs.cache.store.staging import beside, remove_or_warn, writing
from seqio_vocabs.core import storage
from seqio_vocabs.core.errors import CacheError

_RENEWAL_SECONDS = 30
_LEASE_SECONDS = 300
# By the cache's folder, when this process last renewed its lease in time.
_renewed_at: dict[str, float] = {}


@contextlib.contextmanager
def locked(destination: str) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        with writing(destination):
            storage.make_folder(os.path.dirname(destination))
            if storage.is_url(destination) or not _take_file_lock(destination, stack):
                stack.enter_context(_lease(destination))
        yield


def check_leases() -> None:
    """Stops a job whose lease has run out, or is about to, since another job may then take its place."""
    for destination in filter(_has_lapsed, list(_renewed_at)):
        raise CacheError(
            f"This job couldn't renew its lease on {destination} in time, so another job may be writing there.",
            "Check the connection to that storage, and run this again: finished shards are kept.",
        )


def _has_lapsed(destination: str) -> bool:
    return time.time() - _renewed_at.get(destination, math.inf) > _LEASE_SECONDS - 2 * _RENEWAL_SECONDS


def _busy(destination: str, if_killed: str = "") -> CacheError:
    return CacheError(
        f"Another job is writing {destination}.",
        f"Wait for it to end, or choose another --output_cache_dir.{if_killed}",
    )


def _take_file_lock(destination: str, stack: contextlib.ExitStack) -> bool:
    """The system releases such a lock when the process dies. Returns False if the file system has no locks."""
    file = stack.enter_context(open(beside(destination, "lock"), "ab"))  # noqa: SIM115
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise _busy(destination) from None
    except OSError as error:
        if error.errno not in (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP):
            raise
        return False
    stack.callback(fcntl.flock, file, fcntl.LOCK_UN)  # Closing isn't enough while a forked child has the file too.
    return True


@contextlib.contextmanager
def _lease(destination: str) -> Iterator[None]:
    """A lock for stores without any. Each job writes its claim before it looks for others, so two never both go on."""
    folder = beside(destination, "claims")
    our_claim = os.path.join(folder, uuid.uuid4().hex)
    is_done, holder = threading.Event(), f"process {os.getpid()} on {socket.gethostname()}\n".encode()

    def renew() -> None:
        while not is_done.wait(_RENEWAL_SECONDS) and not _has_lapsed(destination):
            with contextlib.suppress(OSError):  # The next renewal may still be in time.
                storage.write_bytes(our_claim, holder)
                if not _has_lapsed(destination):
                    _renewed_at[destination] = time.time()

    with contextlib.ExitStack() as ending:
        ending.callback(remove_or_warn, our_claim, lambda: storage.remove_files(folder, [os.path.basename(our_claim)]))
        storage.write_bytes(our_claim, holder)
        for claim in (os.path.join(folder, name) for name in storage.list_names(folder)):
            if claim != our_claim and _age(claim, our_claim) < _LEASE_SECONDS:
                raise _busy(destination, f" If it was killed, wait {_LEASE_SECONDS // 60} minutes or remove {claim}.")
        _renewed_at[destination] = time.time()
        ending.callback(_renewed_at.pop, destination)
        (renewing := threading.Thread(target=renew, daemon=True)).start()
        ending.callback(renewing.join)
        ending.callback(is_done.set)
        yield


def _age(claim: str, our_claim: str) -> float:
    """Returns a claim's age by the store's clock, since this machine's may be wrong."""
    now = storage.modified_at(our_claim)
    try:
        return now - storage.modified_at(claim)
    except FileNotFoundError:
        return math.inf
