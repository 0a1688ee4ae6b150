"""The few requests that we make of an object store, and what becomes of one that fails."""

import abc
import errno
import http
import logging
import random
from asyncio import Semaphore, sleep
from collections.abc import Awaitable, Callable
from typing import Any, NamedTuple

from seqio_vocabs.core.storage.base import ChangedError, FileInfo, Listing, R

REQUESTS_AT_ONCE = 64
# The wait doubles after each try, so a request is given up after about a minute.
TRIES = 10
FIRST_WAIT_SECONDS = 0.1

_NUMBERS = {401: errno.EPERM, 403: errno.EACCES, 404: errno.ENOENT, 408: errno.EAGAIN, 429: errno.EAGAIN}
_log = logging.getLogger("seqio_vocabs")


class Page(NamedTuple):
    listing: Listing
    next_token: str | None


class Download(NamedTuple):
    data: bytes
    # The object's Content-Encoding.
    encoding: str | None


def split(path: str) -> tuple[str, str]:
    """The bucket and the object's name."""
    bucket, _, name = path.partition("://")[2].partition("/")
    return bucket, name


def sibling(path: str, name: str) -> str:
    """Another object of the same bucket."""
    return f"{path.partition('://')[0]}://{split(path)[0]}/{name}"


def passing(path: str, cause: object) -> OSError:
    """A fault that may be gone at the next try."""
    said = f"{type(cause).__name__}: {cause}".rstrip(": ") if isinstance(cause, Exception) else str(cause)
    return OSError(errno.EAGAIN, said, path)


def refusal(path: str, status: int, message: str) -> OSError:
    """The error for an HTTP status. Python picks its class, such as `FileNotFoundError`, by the number."""
    if status in (412, 416):
        return ChangedError(path)
    phrase = next((known.phrase for known in http.HTTPStatus if known == status), "")
    said = " ".join(message.split())[:300].rstrip(".")
    cause = f"the store answered {status} {phrase}".rstrip() + (f" ({said})" if said not in ("", phrase) else "")
    return OSError(errno.EAGAIN if status >= 500 else _NUMBERS.get(status, errno.EIO), cause, path)


async def with_retries(request: Callable[[], Awaitable[R]], slots: Semaphore) -> R:
    for tries in range(1, TRIES + 1):
        try:
            async with slots:
                return await request()
        except BlockingIOError as error:
            if tries == TRIES:
                raise OSError(errno.EAGAIN, f"{error.strerror}, {TRIES} times in a row", error.filename) from None
            _log.info("Trying %s again: %s", error.filename, error.strerror)
        # By chance, so that hosts that failed together don't come back together.
        await sleep(FIRST_WAIT_SECONDS * 2 ** (tries - 1) * random.SystemRandom().uniform(0.75, 1.25))
    raise AssertionError


class Client(abc.ABC):
    """Each method makes one try, may be repeated safely, and raises only `OSError`."""

    # gcsfs's or s3fs's file system, which has the user's credentials and settings, and the loop that requests run on.
    system: Any
    # Whether TensorFlow, which has no setting for an endpoint, reaches the same objects.
    is_known_to_tensorflow = False

    @abc.abstractmethod
    async def head(self, path: str) -> tuple[FileInfo, float]:
        """Also gives the time of the last write."""

    @abc.abstractmethod
    async def page(self, prefix: str, is_deep: bool, token: str | None, limit: int) -> Page:
        """Objects whose paths start with `prefix`. Unless `is_deep`, those past the next slash show as folders."""

    @abc.abstractmethod
    async def get(self, path: str, version: tuple[Any, ...] | None = None, span: str | None = None) -> Download:
        """The bytes as they are stored. `span` is a Range header."""

    @abc.abstractmethod
    async def put(self, path: str, data: bytes) -> None: ...

    @abc.abstractmethod
    async def upload(self, path: str, local_file: str) -> None: ...

    @abc.abstractmethod
    async def copy(self, file: FileInfo, destination: str) -> None:
        """Within the store, so that the bytes don't pass through this machine."""

    @abc.abstractmethod
    async def delete(self, path: str) -> None: ...
