"""Amazon S3 and the stores that speak its protocol, through s3fs."""

import contextlib
import errno
import functools
import hashlib
import re
from collections.abc import Iterable, Mapping
from typing import Any

import aiohttp
import botocore.parsers
import s3fs
from botocore import exceptions

from seqio_vocabs.core.storage.buckets import Buckets, refusal, split
from seqio_vocabs.core.storage.paths import FileInfo
from seqio_vocabs.core.storage.threads import REQUESTS_AT_ONCE

# The name of a directory bucket ends so.
_DIRECTORY_BUCKET = "--x-s3"
# The sizes of the parts in which AWS's tools, s3fs, rclone, s3cmd, MinIO and Hadoop upload, and a few more.
_PART_MEBIBYTES = (8, 50, 5, 15, 16, 64, 128, 10, 32, 100, 256, 512)
_READ_BYTES = 16 << 20
# These come with the status 400 or 409, and are worth another try all the same.
_PASSING_CODES = {"RequestTimeout", "BadDigest", "IncompleteBody", "XAmzContentSHA256Mismatch", "OperationAborted"}
_EXPIRED_CODES = {"ExpiredToken", "TokenRefreshRequired"}
_BROKEN_CONNECTION = (
    aiohttp.ClientError,
    exceptions.ConnectionError,
    exceptions.HTTPClientError,
    exceptions.IncompleteReadError,
    exceptions.FlexibleChecksumError,
    botocore.parsers.ResponseParserError,
    ConnectionError,
    TimeoutError,
)


class S3(Buckets):
    def _connect(self) -> Any:
        system = s3fs.S3FileSystem(skip_instance_cache=True, use_listings_cache=False, version_aware=False)
        # botocore retries each request of a listing or an upload. s3fs would multiply those tries.
        system.retries = 1
        ours = {"retries": {"mode": "standard", "total_max_attempts": 3}, "max_pool_connections": REQUESTS_AT_ONCE}
        system.config_kwargs = ours | system.config_kwargs
        # Before 2026.9, s3fs says only in some of its requests that the requester pays.
        system.s3_additional_kwargs = system.req_kw | system.s3_additional_kwargs
        return system

    def _as_os_error(self, error: Exception) -> OSError | None:
        # s3fs wraps the store's answer in an error that doesn't have its status.
        answer = error.__cause__ if isinstance(error.__cause__, exceptions.ClientError) else error
        if isinstance(answer, exceptions.ClientError):
            code, message = answer.response["Error"].get("Code"), answer.response["Error"].get("Message") or ""
            if code in _PASSING_CODES | _EXPIRED_CODES:
                return OSError(errno.EPERM if code in _EXPIRED_CODES else errno.EAGAIN, message or code)
            return refusal(answer.response["ResponseMetadata"]["HTTPStatusCode"], message)
        said = " ".join(str(error).split())
        if isinstance(error, _BROKEN_CONNECTION) and not isinstance(error, exceptions.SSLError):
            return OSError(errno.EAGAIN, f"{type(error).__name__}: {said}".rstrip(": "))
        if isinstance(error, exceptions.NoCredentialsError | exceptions.CredentialRetrievalError):
            return OSError(errno.EPERM, said)
        if isinstance(error, OSError):
            return error if error.errno else OSError(errno.ENOENT if type(error) is FileNotFoundError else None, said)
        return OSError(errno.EIO, said) if isinstance(error, exceptions.BotoCoreError) else None

    def _head(self, path: str) -> Mapping[str, Any]:
        bucket, name = split(path)
        item = self.library.call_s3("head_object", Bucket=bucket, Key=name)
        return item | {"size": item["ContentLength"], "mtime": item["LastModified"]}

    def _info(self, path: str, entry: Mapping[str, Any]) -> FileInfo:
        return FileInfo(path, entry["size"], (entry["ETag"].strip('"'),))

    async def _get(self, path: str, byte_range: str | None) -> tuple[bytes, str | None, str | None]:
        bucket, name = split(path)
        options = {"Range": byte_range} if byte_range else {}
        system = self.library
        await system.set_session()
        client = await system.get_s3(bucket)
        # The user's settings may also be for other requests, as an upload's ACL is.
        known = client.meta.service_model.operation_model("GetObject").input_shape.members
        options |= {key: value for key, value in system.s3_additional_kwargs.items() if value and key in known}
        answer = await client.get_object(Bucket=bucket, Key=name, **options)
        with contextlib.closing(answer["Body"]) as body:
            return await body.read(), answer.get("ContentEncoding"), answer["ETag"].strip('"')

    def _list(self, bucket: str, start: str, is_deep: bool) -> Iterable[Mapping[str, Any]]:
        if bucket.endswith(_DIRECTORY_BUCKET):  # It lists only whole folders.
            start = start[: start.rfind("/") + 1]
        find = functools.partial(self.library.find, bucket, prefix=start, detail=True)
        if is_deep:
            return find().values()
        if not start or start.endswith("/"):
            return self.library.ls(f"{bucket}/{start}", detail=True)
        entries = list(find(maxdepth=1, withdirs=True).values())
        # In that result, a folder hides an object of the same name.
        if any(entry["type"] != "file" and entry["name"].startswith(f"{bucket}/{start}") for entry in entries):
            entries += find(maxdepth=1).values()
        return entries

    def _has_any(self, bucket: str, start: str) -> bool:
        return bool(self.library.find(bucket, prefix=start, max_items=1))

    def has_checksum(self, file: FileInfo) -> bool:
        """The ETag is the MD5 only of an object that came in one part, and isn't encrypted with its owner's key."""
        if not re.fullmatch("[0-9a-f]{32}", file.version[0]) or split(file.path)[0].endswith(_DIRECTORY_BUCKET):
            return False
        item = self.retried(file.path, lambda: self._head(file.path))
        return item.get("ServerSideEncryption", "AES256") == "AES256" and "SSECustomerAlgorithm" not in item

    def shows_same_bytes(self, then: FileInfo, now: FileInfo) -> bool:
        """An ETag depends on the parts in which the bytes came. So the old one is computed of the new bytes."""
        etag = str(next(iter(then.version), ""))
        digest, _, count = etag.partition("-")
        if not count:
            return len(digest) == 32 and self._md5(now, 0, now.size).hex() == digest
        # That of an object in parts is the MD5 of their MD5s, and their number.
        for size in [now.size] if count == "1" else [mebibytes << 20 for mebibytes in _PART_MEBIBYTES]:
            if str(len(starts := range(0, now.size, size))) == count:
                parts = b"".join(self._md5(now, start, start + size) for start in starts)
                if hashlib.md5(parts, usedforsecurity=False).hexdigest() == digest:
                    return True
        return False

    def _md5(self, file: FileInfo, start: int, end: int) -> bytes:
        digest = hashlib.md5(usedforsecurity=False)
        for at in range(start, end, _READ_BYTES):
            digest.update(self.read_ranges([(file, at, min(at + _READ_BYTES, end))])[0])
        return digest.digest()
