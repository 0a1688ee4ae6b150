"""Google Cloud Storage, with gcsfs's credentials, endpoint and session.

The requests are our own, since gcsfs's drop the status of an error, and unpack an object whose size they don't know.
"""

import asyncio
import base64
import datetime
import errno
import json
import os
import ssl
import urllib.request
from collections.abc import Iterable, Mapping
from typing import Any
from urllib.parse import quote, urlencode, urlsplit

import aiohttp
import gcsfs.core
import gcsfs.retry
import google.auth.exceptions
import google.oauth2.credentials
import google_crc32c
import yarl

from seqio_vocabs.core.storage.base import ChangedError, FileInfo, Listing
from seqio_vocabs.core.storage.client import Client, Download, Page, passing, refusal, sibling, split

_FIELDS = "name,size,generation,crc32c,updated"
_TIMEOUT = aiohttp.ClientTimeout(sock_connect=30, sock_read=60)


class GcsClient(Client):
    """It takes the token, the proxy and the certificates that TensorFlow takes, so that both reach the same paths."""

    def __init__(self) -> None:
        token = os.environ.get("GOOGLE_AUTH_TOKEN_FOR_TESTING")
        given = {"token": google.oauth2.credentials.Credentials(token)} if token else {}
        self.system = gcsfs.core.GCSFileSystem(skip_instance_cache=True, **given)
        self._root = self.system.base.removesuffix("/storage/v1/")
        root = urlsplit(self._root)
        self.is_known_to_tensorflow = root.hostname == "storage.googleapis.com"
        self._options: dict[str, Any] = {"timeout": _TIMEOUT}
        if root.scheme == "https" and not urllib.request.proxy_bypass(root.netloc):
            proxy = urllib.request.getproxies().get("https")
            self._options |= {"proxy": proxy if "://" in proxy else f"http://{proxy}"} if proxy else {}
        if bundle := os.environ.get("CURL_CA_BUNDLE"):
            self._options["ssl"] = ssl.create_default_context(cafile=bundle)

    async def _request(
        self, path: str, method: str, route: str, query: Mapping[str, Any], headers: Any = (), **options: Any
    ) -> tuple[Mapping[str, str], bytes]:
        payer = self.system.project if self.system.requester_pays is True else self.system.requester_pays
        given = urlencode({key: value for key, value in {**query, "userProject": payer}.items() if value})
        url, headers = yarl.URL(f"{self._root}/{route}?{given}", encoded=True), dict(headers)
        try:
            self.system.credentials.apply(headers)
            session = await self.system._set_session()
            async with session.request(method, url, headers=headers, **self._options, **options) as response:
                body = await response.read()
        except aiohttp.ClientConnectorCertificateError as error:
            raise OSError(errno.EIO, str(error), path) from None
        except (aiohttp.ClientError, OSError, google.auth.exceptions.TransportError) as error:
            raise passing(path, error) from None
        except (google.auth.exceptions.GoogleAuthError, gcsfs.retry.HttpError, gcsfs.retry.NonRetryableError) as error:
            cause = error.__cause__ or error
            # The metadata server, which gives a machine its tokens, has passing faults too.
            if getattr(cause, "retryable", False) or isinstance(cause.__cause__, google.auth.exceptions.TransportError):
                raise passing(path, cause) from None
            raise OSError(errno.EPERM, f"the credentials can't be renewed ({cause})", path) from None
        if response.status >= 300:
            raise refusal(path, response.status, _message(body))
        return response.headers, body

    async def _json(self, path: str, *request: Any, **options: Any) -> dict[str, Any]:
        try:
            return json.loads((await self._request(path, *request, **options))[1])
        except ValueError:
            raise passing(path, "the store's answer was cut off") from None

    async def head(self, path: str) -> tuple[FileInfo, float]:
        item = await self._json(path, "GET", f"storage/v1/{_route(path)}", {"fields": _FIELDS})
        return _info(path, item), datetime.datetime.fromisoformat(item["updated"]).timestamp()

    async def page(self, prefix: str, is_deep: bool, token: str | None, limit: int) -> Page:
        bucket, start = split(prefix)
        query = {"prefix": start, "delimiter": None if is_deep else "/", "pageToken": token, "maxResults": limit}
        query["fields"] = f"items({_FIELDS}),prefixes,nextPageToken"
        found = await self._json(prefix, "GET", f"storage/v1/b/{quote(bucket)}/o", query)
        files = [_info(sibling(prefix, item["name"]), item) for item in found.get("items", ())]
        folders = [sibling(prefix, name[:-1]) for name in found.get("prefixes", ())]
        return Page(Listing(files, folders), found.get("nextPageToken"))

    async def get(self, path: str, version: tuple[Any, ...] | None = None, span: str | None = None) -> Download:
        query = {"alt": "media", "ifGenerationMatch": version and version[1]}
        # To a client that doesn't accept gzip, the store sends such an object unpacked and whole, whatever the range.
        sent = {"Accept-Encoding": "gzip"} | ({"Range": span} if span else {})
        route = f"download/storage/v1/{_route(path)}"
        headers, data = await self._request(path, "GET", route, query, sent, auto_decompress=False)
        # An emulator may ignore the condition, and not say what it has sent.
        if version and (headers.get("x-goog-generation") or (await self.head(path))[0].version[1]) != version[1]:
            raise ChangedError(path)
        return Download(data, headers.get("x-goog-stored-content-encoding") or headers.get("Content-Encoding"))

    async def put(self, path: str, data: bytes) -> None:
        await self._insert(path, data, _checksum([data]))

    async def upload(self, path: str, local_file: str) -> None:
        with open(local_file, "rb") as file:
            checksum = await asyncio.to_thread(_checksum, iter(lambda: file.read(1 << 20), b""))
            file.seek(0)
            await self._insert(path, file, checksum)

    async def _insert(self, path: str, data: Any, checksum: str) -> None:
        bucket, name = split(path)
        headers = {"Content-Type": "application/octet-stream", "x-goog-hash": f"crc32c={checksum}"}
        route, query = f"upload/storage/v1/b/{quote(bucket)}/o", {"uploadType": "media", "name": name}
        item = await self._json(path, "POST", route, query, headers, data=data)
        if item.get("crc32c", checksum) != checksum:
            raise passing(path, "the store got other bytes than were sent")

    async def copy(self, file: FileInfo, destination: str) -> None:
        route = f"storage/v1/{_route(file.path)}/rewriteTo/{_route(destination)}"
        state: dict[str, Any] = {}
        while not state.get("done"):
            query = {"ifSourceGenerationMatch": file.version[1], "rewriteToken": state.get("rewriteToken")}
            state = await self._json(destination, "POST", route, query)

    async def delete(self, path: str) -> None:
        await self._request(path, "DELETE", f"storage/v1/{_route(path)}", {})


def _route(path: str) -> str:
    return "b/{}/o/{}".format(*(quote(part, safe="") for part in split(path)))


def _info(path: str, item: Mapping[str, Any]) -> FileInfo:
    """An object that is encrypted with its owner's key shows no checksum."""
    generation = str(item["generation"])
    return FileInfo(path, int(item["size"]), (item.get("crc32c") or generation, generation))


def _checksum(chunks: Iterable[bytes]) -> str:
    checksum = google_crc32c.Checksum()
    for chunk in chunks:
        checksum.update(chunk)
    return base64.b64encode(checksum.digest()).decode()


def _message(body: bytes) -> str:
    try:
        return str(json.loads(body)["error"]["message"])
    except (ValueError, LookupError, TypeError):
        return body.decode(errors="replace")
