"""A bucket as a test sees it: through the stores' own protocols, past the proxy and the code under test."""

import contextlib
import hashlib
import http.client
import json
import re
import uuid
from urllib.parse import quote

from botocore.auth import S3SigV4Auth
from botocore.awsrequest import AWSRequest
from botocore.credentials import Credentials


def environment(ports):
    """Made-up keys, and the proxies as endpoints."""
    return {
        "STORAGE_EMULATOR_HOST": f"http://127.0.0.1:{ports['gs']}",
        "GOOGLE_AUTH_TOKEN_FOR_TESTING": "made-up",
        "NO_GCE_CHECK": "true",
        "GCSFS_NO_TELEMETRY": "1",
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{ports['s3']}",
        "AWS_ACCESS_KEY_ID": "made-up",
        "AWS_SECRET_ACCESS_KEY": "made-up",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
    }


class Bucket:
    def __init__(self, scheme, server_port, proxy):
        self.scheme, self.proxy, self.name, self._port = scheme, proxy, f"b{uuid.uuid4().hex[:12]}", server_port
        self.url = f"{scheme}://{self.name}"
        if scheme == "gs":
            self._send_json("POST", "/storage/v1/b", {"name": self.name})
        else:
            self._send("PUT", f"/{self.name}")

    def _send(self, method, url, body=None, headers=()):
        headers = {"Content-Type": "application/octet-stream"} | dict(headers)
        if self.scheme == "s3":
            request = AWSRequest(method, f"http://127.0.0.1:{self._port}{url}", headers, body)
            S3SigV4Auth(Credentials("made-up", "made-up"), "s3", "us-east-1").add_auth(request)
            headers = dict(request.headers)
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", self._port)) as connection:
            connection.request(method, url, body, headers)
            response = connection.getresponse()
            assert response.status < 300, (method, url, response.status)
            return response.read()

    def _send_json(self, method, url, content):
        self._send(method, url, json.dumps(content), {"Content-Type": "application/json"})

    def _object(self, name):
        return (
            f"/storage/v1/b/{self.name}/o/{quote(name, '')}" if self.scheme == "gs" else f"/{self.name}/{quote(name)}"
        )

    def put(self, name, data, encoding=None):
        if self.scheme == "s3":
            self._send("PUT", self._object(name), data, {"Content-Encoding": encoding} if encoding else {})
        else:
            self._send("POST", f"/upload/storage/v1/b/{self.name}/o?uploadType=media&name={quote(name, '')}", data)
            if encoding:
                self._send_json("PATCH", self._object(name), {"contentEncoding": encoding})
        return f"{self.url}/{name}"

    def put_in_parts(self, name, data, part_bytes):
        """On S3, where that gives the object another ETag."""
        upload = re.search("<UploadId>(.*?)<", self._send("POST", f"{self._object(name)}?uploads").decode())[1]
        url, parts = f"{self._object(name)}?uploadId={quote(upload, '')}", ""
        for number, start in enumerate(range(0, len(data), part_bytes), 1):
            self._send("PUT", f"{url}&partNumber={number}", part := data[start : start + part_bytes])
            parts += f'<Part><PartNumber>{number}</PartNumber><ETag>"{hashlib.md5(part).hexdigest()}"</ETag></Part>'
        self._send("POST", url, f"<CompleteMultipartUpload>{parts}</CompleteMultipartUpload>".encode())
        return f"{self.url}/{name}"

    def get(self, name):
        return self._send("GET", self._object(name) + "?alt=media" * (self.scheme == "gs"))

    def delete(self, name):
        self._send("DELETE", self._object(name))

    def names(self, prefix=""):
        if self.scheme == "gs":
            page = json.loads(self._send("GET", f"/storage/v1/b/{self.name}/o?prefix={quote(prefix)}"))
            return [item["name"] for item in page["items"]]
        return re.findall("<Key>(.*?)</Key>", self._send("GET", f"/{self.name}?prefix={quote(prefix, '')}").decode())

    def contents(self, folder):
        return {name.removeprefix(f"{folder}/"): self.get(name) for name in self.names(f"{folder}/")}

    def put_all(self, folder, contents):
        for name, data in contents.items():
            self.put(f"{folder}/{name}", data)
        return f"{self.url}/{folder}"
