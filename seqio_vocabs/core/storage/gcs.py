"""Google Cloud Storage, through gcsfs."""

import datetime
import errno
import functools
import json
import logging
import os
import ssl
import urllib.request
from collections.abc import Iterable, Mapping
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
from seqio_vocabs.core.storage.buckets import Buckets, refusal, split
from seqio_vocabs.core.storage.paths import FileInfo

_TIMEOUT = aiohttp.ClientTimeout(sock_connect=30, sock_read=60)
# A ValueError comes of an answer that was cut off.
_BROKEN_CONNECTION = aiohttp.ClientError, requests.RequestException, ValueError, ConnectionError, TimeoutError
# A request with one of these parameters goes on with a listing, an upload or a copy.
_LATER_PART = {"pageToken", "upload_id", "rewriteToken"}
# Below this size, gcsfs uploads a file in one request.
_SMALL_UPLOAD_BYTES = 5 << 20
# gcsfs logs a traceback for each failure that we go on to retry or report.
logging.getLogger("gcsfs").addFilter(lambda record: not (record.exc_info and "retr" in str(record.msg)))


async def _raise_for_status(response: aiohttp.ClientResponse, is_anonymous: bool) -> None:
    """Sees each answer before gcsfs does, whose errors drop the status."""
    status = response.status
    # gcsfs retries a later part by itself, so that the whole call needn't begin again. 499 confirms a cancellation.
    if status < 400 or status == 499 or ((status == 429 or status >= 500) and _LATER_PART & response.url.query.keys()):
        return
    message = (await response.read()).decode(errors="replace")
    try:
        error = refusal(status, json.loads(message)["error"]["message"])
    except (ValueError, LookupError, TypeError):
        error = refusal(status, message)
    if status in (401, 403) and "Authorization" not in response.request_info.headers:
        # gcsfs goes on without credentials if it finds none at its start. They may yet come.
        cause = f"{error.strerror}, to a request without credentials"
        raise OSError(errno.EACCES if is_anonymous else errno.EPERM, cause)
    raise error


class Gcs(Buckets):
    """It uses TensorFlow's token, proxy and certificates, so that both reach the same paths."""

    def _connect(self) -> Any:
        token = os.environ.get("GOOGLE_AUTH_TOKEN_FOR_TESTING")
        given = {"token": google.oauth2.credentials.Credentials(token)} if token else {}
        system = gcsfs.core.GCSFileSystem(
            skip_instance_cache=True, use_listings_cache=False, version_aware=False, consistency="md5", **given
        )
        system.requests_timeout = system.requests_timeout or _TIMEOUT
        options: dict[str, Any] = {}
        endpoint, proxy = urlsplit(system.base), urllib.request.getproxies().get("https")
        if proxy and endpoint.scheme == "https" and not urllib.request.proxy_bypass(endpoint.netloc):
            options["proxy"] = proxy if "://" in proxy else f"http://{proxy}"
        if bundle := os.environ.get("CURL_CA_BUNDLE"):
            options["connector"] = aiohttp.TCPConnector(ssl=ssl.create_default_context(cafile=bundle), loop=system.loop)
        check = functools.partial(_raise_for_status, is_anonymous=system.credentials.token == "anon")
        # Nothing is unpacked, so that an object's bytes come as they are stored.
        ours = {"raise_for_status": check, "auto_decompress": False, "skip_auto_headers": ["Accept-Encoding"]}
        system.session_kwargs = options | system.session_kwargs | ours
        return system

    def _as_os_error(self, error: Exception) -> OSError | None:
        if isinstance(error, aiohttp.ClientConnectorCertificateError):
            return OSError(errno.EIO, str(error))
        if isinstance(error, gcsfs.retry.HttpError) and error.code != 401:
            return refusal(int(error.code or 500), str(error.message))
        if isinstance(error, (*_BROKEN_CONNECTION, gcsfs.retry.ChecksumError, google.auth.exceptions.TransportError)):
            return OSError(errno.EAGAIN, f"{type(error).__name__}: {error}".rstrip(": "))
        if isinstance(
            error, google.auth.exceptions.GoogleAuthError | gcsfs.retry.HttpError | gcsfs.retry.NonRetryableError
        ):
            return OSError(errno.EPERM, f"the credentials can't be renewed ({error.__cause__ or error})")
        return error if isinstance(error, OSError) else None

    def _head(self, path: str) -> Mapping[str, Any]:
        item = self.library.call("GET", "b/{}/o/{}", *split(path), json_out=True)
        return item | {"mtime": datetime.datetime.fromisoformat(item["updated"])}

    def _info(self, path: str, entry: Mapping[str, Any]) -> FileInfo:
        generation = str(entry["generation"])
        return FileInfo(path, int(entry["size"]), (entry.get("crc32c") or generation, generation))

    async def _get(self, path: str, byte_range: str | None) -> tuple[bytes, str | None, str | None]:
        while (system := self.library).session is None:  # gcsfs opens its session with its first request.
            await self._version(path)
        payer = system.project if system.requester_pays is True else system.requester_pays
        url = system.url(path) + (f"&{urlencode({'userProject': payer})}" if payer else "")
        # To a client that doesn't accept gzip, the store sends such an object unpacked and whole, whatever the range.
        sent = {"Accept-Encoding": "gzip"} | ({"Range": byte_range} if byte_range else {})
        system.credentials.apply(sent)
        address = yarl.URL(url, encoded=True)
        async with system.session.get(address, headers=sent, timeout=system.requests_timeout) as response:
            data, headers = await response.read(), response.headers
        if response.status >= 300:
            raise refusal(response.status, data.decode(errors="replace"))
        encoding = headers.get("x-goog-stored-content-encoding") or headers.get("Content-Encoding")
        return data, encoding, headers.get("x-goog-generation")

    def _list(self, bucket: str, start: str, is_deep: bool) -> Iterable[Mapping[str, Any]]:
        """With the bucket as their path and all the rest as the prefix, gcsfs's listings ask for nothing else."""
        if is_deep:
            return self.library.find(bucket, prefix=start, detail=True).values()
        return self.library.ls(bucket, prefix=start, detail=True)

    def _has_any(self, bucket: str, start: str) -> bool:
        return bool(self.library.ls(bucket, prefix=start, max_results=1))

    def _upload(self, file: IO[bytes], path: str) -> None:
        """gcsfs sends a small file in a multipart request, with only a line feed before the closing boundary.

        A server takes a carriage return before that for a part of the boundary, so the file would lose its last byte.
        Such a file goes as a resumable upload of one chunk instead.
        """
        file.seek(0)
        data = file.read() if os.path.getsize(file.name) < _SMALL_UPLOAD_BYTES else b""
        try:
            if data.endswith(b"\r"):
                self.library.pipe_file(path, data, chunksize=len(data))
            else:
                super()._upload(file, path)
        except KeyError as error:
            if error.args != ("md5Hash",):  # gcsfs compares an upload's MD5, which not every store gives.
                raise

    def has_checksum(self, file: FileInfo) -> bool:
        return file.version[0] != file.version[1]

    def shows_same_bytes(self, then: FileInfo, now: FileInfo) -> bool:
        """The same generation will do, since a listing leaves out the checksum of an object that has a key in KMS."""
        return any(old == new for old, new in zip(then.version, now.version, strict=False))

    def is_read_by_tensorflow(self, path: str) -> bool:
        """TensorFlow's client has no setting for an endpoint, and knows neither requester pays nor federation.

        It is asked even so, since the bucket may not need either, and a saved iterator must keep its reader.
        """
        if urlsplit(self.library.base).hostname != "storage.googleapis.com":
            return False
        is_federated = isinstance(self.library.credentials.credentials, google.auth.external_account.Credentials)
        return not (self.library.requester_pays or is_federated) or gfile.can_read(path)
