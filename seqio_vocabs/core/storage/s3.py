"""Amazon S3 and the stores that speak its protocol, through s3fs."""

import contextlib
import errno
import hashlib
import re
from collections.abc import Callable, Iterator, Mapping
from typing import IO, Any

import aiohttp
import botocore.exceptions
import botocore.parsers
import s3fs

from seqio_vocabs.core.storage.base import FileInfo, Listing
from seqio_vocabs.core.storage.client import REQUESTS_AT_ONCE, Client, Download, Head, split
from seqio_vocabs.core.storage.failures import CredentialsError, passing, refusal

# The name of a directory bucket ends so.
_DIRECTORY_BUCKET = "--x-s3"
# The sizes of the parts in which AWS's tools, s3fs, rclone, s3cmd, MinIO and Hadoop upload, and a few more.
_PART_MEBIBYTES = (8, 50, 5, 15, 16, 64, 128, 10, 32, 100, 256, 512)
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
            if said.get("Code") in ("ExpiredToken", "TokenRefreshRequired"):
                raise passing(path, said.get("Message") or said["Code"], CredentialsError) from None
            raise refusal(path, status, said.get("Message") or "") from None
        if isinstance(error, _BROKEN_CONNECTION) and not isinstance(error, botocore.exceptions.SSLError):
            raise passing(path, error) from None
        if isinstance(error, botocore.exceptions.NoCredentialsError | botocore.exceptions.CredentialRetrievalError):
            raise passing(path, " ".join(str(error).split()), CredentialsError) from None
        if isinstance(error, botocore.exceptions.BotoCoreError):
            raise OSError(errno.EIO, " ".join(str(error).split()), path) from None
        raise


class S3Client(Client):
    def _translating_errors(self, path: str) -> contextlib.AbstractContextManager[None]:
        return _errors(path)

    def _connect(self) -> Any:
        system = s3fs.S3FileSystem(skip_instance_cache=True, use_listings_cache=False, version_aware=False)
        # botocore retries each request of a listing or an upload. s3fs would multiply those tries.
        system.retries = 1
        ours = {"retries": {"mode": "standard", "total_max_attempts": 3}, "max_pool_connections": REQUESTS_AT_ONCE}
        system.config_kwargs = ours | system.config_kwargs
        # Before 2026.9, s3fs says only in some of its requests that the requester pays.
        system.s3_additional_kwargs = system.req_kw | system.s3_additional_kwargs
        return system

    def _head_object(self, path: str) -> dict[str, Any]:
        bucket, name = split(path)
        with _errors(path):
            return self.system.call_s3("head_object", Bucket=bucket, Key=name)

    def head(self, path: str) -> Head:
        item = self._head_object(path)
        return Head(self._info(path, item | {"size": item["ContentLength"]}), item["LastModified"].timestamp())

    async def get(self, path: str, version: tuple[Any, ...] | None = None, span: str | None = None) -> Download:
        system, (bucket, name) = self.system, split(path)
        wanted = system.s3_additional_kwargs | {"Range": span, "IfMatch": version and f'"{version[0]}"'}
        with _errors(path):
            await system.set_session()
            client = await system.get_s3(bucket)
            known = client.meta.service_model.operation_model("GetObject").input_shape.members
            given = {key: value for key, value in wanted.items() if value and key in known}
            answer = await client.get_object(Bucket=bucket, Key=name, **given)
            with contextlib.closing(answer["Body"]) as body:
                if version and answer["ETag"].strip('"') != version[0]:  # Not every store heeds the condition.
                    raise refusal(path, 412, "")
                return Download(await body.read(), answer.get("ContentEncoding"))

    def list_prefix(self, prefix: str, is_deep: bool) -> Listing:
        bucket, start = split(prefix)
        if bucket.endswith(_DIRECTORY_BUCKET):  # It lists only whole folders.
            start = start[: start.rfind("/") + 1]
        with _errors(prefix):
            if is_deep:
                return self._listing(prefix, self.system.find(bucket, prefix=start, detail=True).values())
            if not start or start.endswith("/"):
                return self._listing(prefix, self.system.ls(f"{bucket}/{start}", detail=True))
            options = {"prefix": start, "maxdepth": 1, "detail": True}
            files, folders = self._listing(prefix, self.system.find(bucket, withdirs=True, **options).values())
            if folders:  # In that result, a folder hides an object of the same name.
                files = self._listing(prefix, self.system.find(bucket, **options).values()).files
            return Listing(files, folders)

    def has_any(self, prefix: str) -> bool:
        bucket, start = split(prefix)
        with _errors(prefix):
            return bool(self.system.find(bucket, prefix=start, max_items=1))

    def has_checksum(self, file: FileInfo) -> bool:
        """The ETag is the MD5 only of an object that came in one part, and isn't encrypted with its owner's key."""
        if not re.fullmatch("[0-9a-f]{32}", file.version[0]) or split(file.path)[0].endswith(_DIRECTORY_BUCKET):
            return False
        item = self._head_object(file.path)
        return item.get("ServerSideEncryption", "AES256") == "AES256" and "SSECustomerAlgorithm" not in item

    def has_same_bytes(self, then: FileInfo, now: FileInfo, open_now: Callable[[], IO[bytes]]) -> bool:
        """An ETag depends on the parts in which the bytes came. So the old one is computed of the new bytes."""
        if not (etag := re.fullmatch(r"[0-9a-f]{32}(?:-(\d+))?", str(next(iter(then.version), "")))):
            return False
        count = etag[1]
        sizes = [size << 20 for size in _PART_MEBIBYTES if str(-(-now.size // (size << 20))) == count]
        for part_bytes in [None] if not count else [now.size] if count == "1" else sizes:
            with open_now() as stream:
                if _etag(stream, now.size, part_bytes) == etag[0]:
                    return True
        return False

    def _info(self, path: str, entry: Mapping[str, Any]) -> FileInfo:
        return FileInfo(path, entry["size"], (entry["ETag"].strip('"'),))


def _etag(stream: IO[bytes], size: int, part_bytes: int | None) -> str:
    """The MD5 of an object that is uploaded whole. Of one in parts, the MD5 of their MD5s, and their number."""

    def md5(count: int) -> bytes:
        digest = hashlib.md5(usedforsecurity=False)
        for done in range(0, count, 1 << 20):
            digest.update(stream.read(min(1 << 20, count - done)))
        return digest.digest()

    if not part_bytes:
        return md5(size).hex()
    parts = [md5(part_bytes) for _ in range(0, size, part_bytes)]
    return f"{hashlib.md5(b''.join(parts), usedforsecurity=False).hexdigest()}-{len(parts)}"
