"""Google Cloud Storage, through gcsfs."""

import asyncio
import contextlib
import contextvars
import datetime
import errno
import functools
import json
import logging
import os
import ssl
import urllib.request
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import IO, Any
from urllib.parse import urlencode, urlsplit

import aiohttp
import gcsfs.core
import gcsfs.retry
import google.auth.exceptions
import google.auth.external_account
import google.oauth2.credentials
import requests
import yarl

from seqio_vocabs.core.storage import gfile
from seqio_vocabs.core.storage.base import ChangedError, FileInfo, Listing
from seqio_vocabs.core.storage.client import REQUESTS_AT_ONCE, Client, Download, Head, split
from seqio_vocabs.core.storage.failures import (
    CredentialsError,
    PassingError,
    ThrottledError,
    passing,
    refusal,
    warn_of_wait,
)

_TIMEOUT = aiohttp.ClientTimeout(sock_connect=30, sock_read=60)
_BROKEN_CONNECTION = (
    aiohttp.ClientError,
    requests.RequestException,
    gcsfs.retry.ChecksumError,
    # An answer that was cut off. gcsfs also raises this for a status whose message has the word "invalid".
    ValueError,
    ConnectionError,
    TimeoutError,
)
# The path that gcsfs is working on for us. It would log a traceback for each failure, which we retry or report.
_current_path = contextvars.ContextVar("current_path", default="")
logging.getLogger("gcsfs").addFilter(lambda record: not (record.exc_info and _current_path.get()))


@contextlib.contextmanager
def _errors(path: str) -> Iterator[None]:
    token = _current_path.set(path)
    try:
        yield
    except KeyError as error:
        if error.args != ("md5Hash",):  # After an upload gcsfs compares the object's MD5, which not every store gives.
            raise
    except aiohttp.ClientConnectorCertificateError as error:
        raise OSError(errno.EIO, str(error), path) from None
    except (google.auth.exceptions.RefreshError, gcsfs.retry.HttpError, gcsfs.retry.NonRetryableError) as error:
        if isinstance(error, gcsfs.retry.HttpError) and error.code != 401:
            raise refusal(path, int(error.code or 500), str(error.message).removesuffix(f", {error.code}")) from None
        cause = error.__cause__ or error
        # The metadata server, which gives a machine its tokens, has transient faults too.
        if getattr(cause, "retryable", False) or isinstance(cause.__cause__, google.auth.exceptions.TransportError):
            raise passing(path, cause) from None
        raise passing(path, f"the credentials can't be renewed ({cause})", CredentialsError) from None
    except requests.exceptions.ProxyError:  # As gcsfs reports this status.
        raise refusal(path, 502, "") from None
    except (*_BROKEN_CONNECTION, google.auth.exceptions.TransportError) as error:
        raise passing(path, error) from None
    except google.auth.exceptions.GoogleAuthError as error:
        raise OSError(errno.EPERM, f"the credentials can't be used ({error})", path) from None
    finally:
        _current_path.reset(token)


async def _raise_for_status(response: aiohttp.ClientResponse, may_find_credentials: bool) -> None:
    """Sees each answer before gcsfs does, whose errors drop the status. What gcsfs retries is left to it."""
    if response.status < 400 or response.status == 499:  # That is the answer to cancelling an upload.
        return
    error = refusal(_current_path.get(), response.status, _message(await response.read()))
    if response.status in (401, 403) and "Authorization" not in response.request_info.headers:
        # gcsfs goes on anonymously if it finds no credentials at its start.
        cause = f"{error.strerror}, to a request without credentials"
        kind = CredentialsError if may_find_credentials else PermissionError
        raise kind(error.errno, cause, error.filename)
    if isinstance(error, ThrottledError):
        warn_of_wait(error)
    if not isinstance(error, PassingError) or isinstance(error, CredentialsError):
        raise error


class GcsClient(Client):
    """The client for gs://. It uses TensorFlow's token, proxy and certificates, so that both reach the same paths."""

    def __init__(self) -> None:
        super().__init__()
        self._opening_session = asyncio.Lock()
        # Not the loop's own threads, which a request needs to look up its host.
        self._threads = ThreadPoolExecutor(REQUESTS_AT_ONCE)

    def _translating_errors(self, path: str) -> contextlib.AbstractContextManager[None]:
        return _errors(path)

    def _connect(self) -> Any:
        token = os.environ.get("GOOGLE_AUTH_TOKEN_FOR_TESTING")
        given = {"token": google.oauth2.credentials.Credentials(token)} if token else {}
        system = gcsfs.core.GCSFileSystem(
            skip_instance_cache=True, use_listings_cache=False, version_aware=False, consistency="md5", **given
        )
        system.requests_timeout = system.requests_timeout or _TIMEOUT
        check = functools.partial(_raise_for_status, may_find_credentials=system.credentials.token != "anon")
        options: dict[str, Any] = {}
        endpoint, proxy = urlsplit(system.base), urllib.request.getproxies().get("https")
        if proxy and endpoint.scheme == "https" and not urllib.request.proxy_bypass(endpoint.netloc):
            options["proxy"] = proxy if "://" in proxy else f"http://{proxy}"
        if bundle := os.environ.get("CURL_CA_BUNDLE"):
            options["connector"] = aiohttp.TCPConnector(ssl=ssl.create_default_context(cafile=bundle), loop=system.loop)
        system.session_kwargs = options | system.session_kwargs | {"raise_for_status": check}
        return system

    def head(self, path: str) -> Head:
        with _errors(path):
            item = self.system.call("GET", "b/{}/o/{}", *split(path), json_out=True)
        seconds = datetime.datetime.fromisoformat(item["updated"]).timestamp()
        return Head(self._info(path, item), seconds)

    async def get(self, path: str, version: tuple[Any, ...] | None = None, span: str | None = None) -> Download:
        while (system := self.system).session is None:
            async with self._opening_session:  # gcsfs opens its session with its first request.
                if self.system.session is None:
                    await self._generation(path)
        payer = system.project if system.requester_pays is True else system.requester_pays
        query = {"ifGenerationMatch": version and version[1], "userProject": payer}
        url = "&".join([system.url(path), *(urlencode({key: value}) for key, value in query.items() if value)])
        # To a client that doesn't accept gzip, the store sends such an object unpacked and whole, whatever the range.
        sent = {"Accept-Encoding": "gzip"} | ({"Range": span} if span else {})
        with _errors(path):
            system.credentials.apply(sent)
            options = {"headers": sent, "timeout": system.requests_timeout, "auto_decompress": False}
            async with system.session.get(yarl.URL(url, encoded=True), **options) as response:
                data, headers = await response.read(), response.headers
        if response.status >= 300:
            raise refusal(path, response.status, _message(data))
        # An emulator may ignore the condition, and not say what it has sent.
        if version and version[1] != (headers.get("x-goog-generation") or await self._generation(path)):
            raise ChangedError(path)
        return Download(data, headers.get("x-goog-stored-content-encoding") or headers.get("Content-Encoding"))

    async def _generation(self, path: str) -> str:
        return (await asyncio.wrap_future(self._threads.submit(self.head, path))).file.version[1]

    # With the bucket as their path and all the rest as the prefix, gcsfs's listings ask for nothing else.

    def list_prefix(self, prefix: str, is_deep: bool) -> Listing:
        bucket, start = split(prefix)
        with _errors(prefix):
            if is_deep:
                return self._listing(prefix, self.system.find(bucket, prefix=start, detail=True).values())
            return self._listing(prefix, self.system.ls(bucket, prefix=start, detail=True))

    def has_any(self, prefix: str) -> bool:
        bucket, start = split(prefix)
        with _errors(prefix):
            return bool(self.system.ls(bucket, prefix=start, max_results=1))

    def has_checksum(self, file: FileInfo) -> bool:
        return file.version[0] != file.version[1]

    def has_same_bytes(self, then: FileInfo, now: FileInfo, open_now: Callable[[], IO[bytes]]) -> bool:
        """The same generation will do, since a listing leaves out the checksum of an object that has a key in KMS."""
        return any(old == new for old, new in zip(then.version, now.version, strict=False))

    def _info(self, path: str, entry: Mapping[str, Any]) -> FileInfo:
        generation = str(entry["generation"])
        return FileInfo(path, int(entry["size"]), (entry.get("crc32c") or generation, generation))

    def is_read_by_tensorflow(self, path: str) -> bool:
        """Its client has no setting for an endpoint, and knows neither requester pays nor federated identities.

        It is asked even so, since the bucket may not need either, and a saved iterator must keep its reader.
        """
        if urlsplit(self.system.base).hostname != "storage.googleapis.com":
            return False
        is_federated = isinstance(self.system.credentials.credentials, google.auth.external_account.Credentials)
        return not (self.system.requester_pays or is_federated) or gfile.can_read(path)


def _message(body: bytes) -> str:
    try:
        return str(json.loads(body)["error"]["message"])
    except (ValueError, LookupError, TypeError):
        return body.decode(errors="replace")
