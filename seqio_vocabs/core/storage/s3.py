"""Amazon S3 and the stores that speak its protocol, through s3fs."""

import contextlib
import errno
from collections.abc import Iterator, Mapping
from typing import Any

import aiohttp
import botocore.exceptions
import botocore.parsers
import s3fs

from seqio_vocabs.core.storage.base import FileInfo, Listing
from seqio_vocabs.core.storage.client import REQUESTS_AT_ONCE, Client, Download, Page, passing, refusal, sibling, split

# S3 copies a larger object only in parts.
_LARGEST_COPY_BYTES = 5 << 30
# These come with the status 400 or 409.
_PASSING_CODES = {"RequestTimeout", "BadDigest", "IncompleteBody", "XAmzContentSHA256Mismatch", "OperationAborted"}
_BROKEN_CONNECTION = (
    aiohttp.ClientError,
    botocore.exceptions.ConnectionError,
    botocore.exceptions.HTTPClientError,
    botocore.exceptions.IncompleteReadError,
    botocore.exceptions.FlexibleChecksumError,
    botocore.parsers.ResponseParserError,
    ConnectionError,
    TimeoutError,
)


@contextlib.contextmanager
def _errors(path: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        # s3fs wraps the store's answer in an error that doesn't have its status.
        answer = error.__cause__ if isinstance(error.__cause__, botocore.exceptions.ClientError) else error
        if isinstance(answer, botocore.exceptions.ClientError):
            said, status = answer.response["Error"], answer.response["ResponseMetadata"]["HTTPStatusCode"]
            if said.get("Code") in _PASSING_CODES:
                raise passing(path, said.get("Message") or said["Code"]) from None
            raise refusal(path, status, said.get("Message") or "") from None
        if isinstance(error, _BROKEN_CONNECTION) and not isinstance(error, botocore.exceptions.SSLError):
            raise passing(path, error) from None
        if isinstance(error, botocore.exceptions.BotoCoreError):
            number = errno.EPERM if isinstance(error, botocore.exceptions.NoCredentialsError) else errno.EIO
            raise OSError(number, " ".join(str(error).split()), path) from None
        raise


class S3Client(Client):
    def __init__(self) -> None:
        self.system = s3fs.S3FileSystem(skip_instance_cache=True, use_listings_cache=False)
        # With tries of their own, s3fs and botocore would multiply ours.
        self.system.retries = 1
        ours = {"retries": {"total_max_attempts": 1}, "max_pool_connections": REQUESTS_AT_ONCE}
        self.system.config_kwargs = self.system.config_kwargs | ours

    async def _call(self, method: str, path: str, **arguments: Any) -> Any:
        bucket, name = split(path)
        given = {"Prefix" if method == "list_objects_v2" else "Key": name}
        given |= {key: value for key, value in arguments.items() if value is not None}
        with _errors(path):
            return await self.system._call_s3(method, Bucket=bucket, **given)

    async def head(self, path: str) -> tuple[FileInfo, float]:
        item = await self._call("head_object", path)
        return _info(path, item["ContentLength"], item), item["LastModified"].timestamp()

    async def page(self, prefix: str, is_deep: bool, token: str | None, limit: int) -> Page:
        options = {"Delimiter": None if is_deep else "/", "ContinuationToken": token, "MaxKeys": limit}
        found = await self._call("list_objects_v2", prefix, **options)
        files = [_info(sibling(prefix, item["Key"]), item["Size"], item) for item in found.get("Contents", ())]
        folders = [sibling(prefix, item["Prefix"][:-1]) for item in found.get("CommonPrefixes", ())]
        return Page(Listing(files, folders), found.get("NextContinuationToken"))

    async def get(self, path: str, version: tuple[Any, ...] | None = None, span: str | None = None) -> Download:
        answer = await self._call("get_object", path, Range=span, IfMatch=f'"{version[0]}"' if version else None)
        with _errors(path), contextlib.closing(answer["Body"]) as body:
            if version and answer["ETag"].strip('"') != version[0]:  # Not every store heeds the condition.
                raise refusal(path, 412, "")
            return Download(await body.read(), answer.get("ContentEncoding"))

    async def put(self, path: str, data: bytes) -> None:
        await self._call("put_object", path, Body=data)

    async def upload(self, path: str, local_file: str) -> None:
        with _errors(path):
            await self.system._put_file(local_file, path)

    async def copy(self, file: FileInfo, destination: str) -> None:
        if file.size > _LARGEST_COPY_BYTES:
            with _errors(destination):
                await self.system._cp_file(file.path, destination)
            return
        source = dict(zip(("Bucket", "Key"), split(file.path), strict=True))
        await self._call("copy_object", destination, CopySource=source, CopySourceIfMatch=f'"{file.version[0]}"')

    async def delete(self, path: str) -> None:
        await self._call("delete_object", path)


def _info(path: str, size: int, item: Mapping[str, Any]) -> FileInfo:
    return FileInfo(path, size, (item["ETag"].strip('"'),))
