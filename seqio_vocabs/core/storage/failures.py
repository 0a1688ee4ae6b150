"""What a failed request to an object store means, and for how long it is tried again."""

import errno
import http
import logging
import math
import random
import time

from seqio_vocabs.core.storage.base import ChangedError, is_abandoned

FIRST_WAIT_SECONDS = 0.1
_LONGEST_WAIT_SECONDS = 20
_SECONDS_BETWEEN_WARNINGS = 60
_log = logging.getLogger("seqio_vocabs")
_warned_at = -math.inf


class PassingError(OSError):
    """A transient failure, which may be gone at the next try."""

    # For how long the request is tried again. After that, a plain `OSError` with the same number is raised.
    patience_seconds = 60


class ThrottledError(PassingError):
    """The store is throttling requests. A bucket takes minutes to scale up to a new rate."""

    patience_seconds = 600


class CredentialsError(PassingError):
    """Credentials were refused. A token can expire in transit, and a new machine may get its credentials late."""

    patience_seconds = 30


def passing(path: str, cause: object, kind: type[PassingError] = PassingError) -> PassingError:
    said = f"{type(cause).__name__}: {cause}".rstrip(": ") if isinstance(cause, Exception) else str(cause)
    return kind(errno.EPERM if kind is CredentialsError else errno.EAGAIN, said, path)


def refusal(path: str, status: int, message: str) -> OSError:
    """The error for an HTTP status. Python picks its class, such as `FileNotFoundError`, by the number."""
    if status in (412, 416):
        return ChangedError(path)
    phrase = next((known.phrase for known in http.HTTPStatus if known == status), "")
    said = " ".join(message.split())[:300].rstrip(".")
    cause = f"the store answered {status} {phrase}".rstrip() + (f" ({said})" if said not in ("", phrase) else "")
    if status in (401, 408, 429) or status >= 500:
        kinds = {401: CredentialsError, 429: ThrottledError, 503: ThrottledError}
        return passing(path, cause, kinds.get(status, PassingError))
    if status == 400 and "requester pays" in said.lower():
        return OSError(errno.EDQUOT, cause, path)
    return OSError({403: errno.EACCES, 404: errno.ENOENT}.get(status, errno.EIO), cause, path)


def warn_of_wait(error: PassingError) -> None:
    """Warns of a retry, at most once a minute, since all the requests of a process fail together."""
    global _warned_at
    if time.monotonic() - _warned_at > _SECONDS_BETWEEN_WARNINGS:
        _warned_at = time.monotonic()
        what = "The store is throttling requests" if isinstance(error, ThrottledError) else "A request has failed"
        _log.warning(
            "%s, so we wait and retry for up to %d seconds. %s: %s.",
            *(what, error.patience_seconds, error.filename, error.strerror),
        )


class Backoff:
    """The waits between the tries of one request. They double, up to a limit."""

    def __init__(self) -> None:
        self._start, self._waited, self._tries = time.monotonic(), 0.0, 0

    def seconds_after(self, error: PassingError) -> float:
        """Raises the final error once the request has been tried for long enough."""
        self._tries += 1
        # The libraries retry too, so more time may have passed than we have waited. A long upload gets a few tries.
        passed = max(self._waited, time.monotonic() - self._start)
        if (passed >= error.patience_seconds and self._tries >= 3) or is_abandoned():
            raise OSError(error.errno, f"{error.strerror}, for {passed:.0f} seconds", error.filename) from None
        _log.info("Trying %s again: %s", error.filename, error.strerror)
        if isinstance(error, ThrottledError) or passed > 3:
            warn_of_wait(error)
        # With random jitter, so that hosts that failed together don't come back together.
        jitter = random.SystemRandom().uniform(0.75, 1.25)
        seconds = min(FIRST_WAIT_SECONDS * 2 ** (self._tries - 1), _LONGEST_WAIT_SECONDS) * jitter
        self._waited += seconds
        return seconds
