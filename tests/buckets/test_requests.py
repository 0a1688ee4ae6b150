"""What is sent to a store: by the libraries wherever they can, and otherwise as they would send it."""

import ast
import contextlib
import json
import random
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from urllib.parse import parse_qsl, urlsplit

import pytest

from seqio_vocabs.core import storage
from seqio_vocabs.core.storage import buckets, gcs, s3
from seqio_vocabs.core.storage.systems import buckets_of

pytestmark = pytest.mark.buckets

DATA = random.Random(0).randbytes(300_000)
# These differ from one request to the next, or say only who is calling.
UNSTABLE = {"amz-sdk-invocation-id", "x-amz-date", "user-agent"}


def sent(bucket, act):
    """Each request's method, path, and its parameters and headers. gcsfs's `info` also lists, which may come late."""
    bucket.proxy.reset()
    act()
    found = []
    for request in (request for request in bucket.proxy.requests if not request.is_listing):
        url, headers = urlsplit(request.url), {name.lower(): value for name, value in request.headers.items()}
        headers["authorization"] = headers["authorization"].partition("SignedHeaders")[0]
        kept = {name: value for name, value in headers.items() if name not in UNSTABLE}
        found.append((request.method, url.path, dict(parse_qsl(url.query)) | kept))
    return found


@pytest.mark.parametrize("is_paid", [False, True])
def test_our_own_requests_are_the_librarys_but_for_their_promises(bucket, settings, is_paid):
    settings(bucket.scheme, requester_pays=is_paid and ("payer" if bucket.scheme == "gs" else True))
    path = bucket.put("a b/ü+.txt", DATA)
    file, library = storage.stat(path), buckets_of(path).library
    (head,) = sent(bucket, lambda: storage.stat(path))
    assert is_paid == bool({"userProject", "x-amz-request-payer"} & head[2].keys())

    as_stored = {"accept-encoding": "gzip"} if bucket.scheme == "gs" else {}
    ((*place, fields),) = sent(bucket, lambda: library.cat_file(path, start=5, end=900))
    assert sent(bucket, lambda: storage.read_ranges([(file, 5, 900)])) == [(*place, fields | as_stored)]
    del fields["range"]
    assert sent(bucket, lambda: storage.read_bytes(path)) == [(*place, fields | as_stored)]
    # This comes last, since gcsfs may return before all of its requests have arrived.
    assert head in sent(bucket, lambda: library.info(path))


@pytest.mark.parametrize("module", [buckets, gcs, s3])
def test_nothing_private_of_a_library_is_used(module):
    nodes = ast.walk(ast.parse(Path(module.__file__).read_text()))
    private = [node for node in nodes if isinstance(node, ast.Attribute) and node.attr.strip("_") == node.attr[1:]]
    assert {ast.unparse(node.value) for node in private} <= {"self", "super()"}


def test_the_emulator_refuses_a_rewrite_as_google_does(make_bucket):
    bucket = make_bucket("gs")
    bucket.put("a", b"kelp")
    with pytest.raises(AssertionError, match="400"):
        bucket._send("POST", f"{bucket._object('a')}/rewriteTo/b/{bucket.name}/o/b")


def test_a_large_file_is_uploaded_in_parts_and_copied(bucket, monkeypatch):
    monkeypatch.setattr("s3fs.core.calculate_chunksize", lambda *_, **__: 5 << 20)
    with storage.writing_whole(f"{bucket.url}/a", "") as file:
        file.write(data := DATA * 36)
    storage.rename(f"{bucket.url}/a", f"{bucket.url}/b")
    assert any("partNumber" in request.url or "resumable" in request.url for request in bucket.proxy.requests)
    assert not any("x-amz-copy-source-if-match" in request.headers for request in bucket.proxy.requests)
    assert bucket.names() == ["b"] and storage.open_file(f"{bucket.url}/b").read() == data


def test_a_listing_goes_on_at_the_page_that_failed(make_bucket):
    bucket = make_bucket("gs")
    bucket.put_all("many", {f"{number:04d}": b"1" for number in range(1001)})
    bucket.proxy.reset(lambda request, number: 500 if number == 1 else None)
    assert len(storage.list_files(f"{bucket.url}/many")) == 1001 and len(bucket.proxy.requests) == 3


def test_an_object_and_a_folder_of_one_name_are_both_listed(bucket):
    bucket.put_all("d", {"part": b"1", "part/inner": b"2"})
    for prefix in "d/", "d/pa":
        files, folders = storage.list_prefix(f"{bucket.url}/{prefix}", is_deep=False)
        assert [file.path for file in files] == folders == [f"{bucket.url}/d/part"]


def test_a_directory_bucket_is_listed_by_whole_folders(make_bucket, monkeypatch):
    bucket = make_bucket("s3")
    monkeypatch.setattr(s3, "_DIRECTORY_BUCKET", bucket.name)
    bucket.put_all("d", {"part-1": b"1", "other": b"2"})
    for is_deep in False, True:
        assert [file.path for file in storage.list_prefix(f"{bucket.url}/d/pa", is_deep).files] == [
            f"{bucket.url}/d/part-1"
        ]
    assert all("prefix=d/&" in url for url in bucket.proxy.listings())


@contextlib.contextmanager
def token_server():
    """Gives the address at which Google's credentials get a token, a new one each time."""
    given = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            self.rfile.read(int(self.headers["Content-Length"]))
            given.append(f"token-{len(given)}")
            self.send_response(200)
            self.end_headers()
            self.wfile.write(json.dumps({"access_token": given[-1], "expires_in": 3600}).encode())

        def log_message(self, *_):
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}/token"
        server.shutdown()


@pytest.mark.parametrize("ask", [storage.read_bytes, storage.stat])
def test_google_credentials_that_come_late_or_are_revoked(make_bucket, settings, monkeypatch, tmp_path, ask):
    bucket, key = make_bucket("gs"), tmp_path / "key.json"
    path = bucket.put("a", b"kelp")
    monkeypatch.setattr(buckets, "_SECONDS_BETWEEN_CONNECTIONS", 0)
    monkeypatch.delenv("GOOGLE_AUTH_TOKEN_FOR_TESTING")
    monkeypatch.setenv("GOOGLE_APPLICATION_CREDENTIALS", str(key))
    monkeypatch.setenv("GOOGLE_CLOUD_PROJECT", "made-up")
    bucket.proxy.reset(lambda request, number: 401)
    with pytest.raises(PermissionError, match=r"401.*without credentials"):
        ask(path)

    def only_the_second_token(request, number):
        if number == 2:
            account = {"type": "service_account", "client_email": "made-up@example.com", "token_uri": address}
            key.write_text(json.dumps(account | {"private_key": rsa_key()}))
        return None if request.headers["Authorization"] == "Bearer token-1" else 401

    with token_server() as address:
        bucket.proxy.reset(only_the_second_token)
        assert ask(path)
    assert [request.headers["Authorization"] for request in bucket.proxy.requests[2:5]] == [
        None,
        "Bearer token-0",
        "Bearer token-1",
    ]


def rsa_key():
    from cryptography.hazmat.primitives import serialization
    from cryptography.hazmat.primitives.asymmetric import rsa

    options = serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    return rsa.generate_private_key(65537, 2048).private_bytes(*options).decode()


def test_aws_credentials_that_come_late(make_bucket, settings, monkeypatch, tmp_path):
    path, file = make_bucket("s3").put("a", b"kelp"), tmp_path / "credentials"
    monkeypatch.setattr(buckets, "_SECONDS_BETWEEN_CONNECTIONS", 0)
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(file))
    keys = "[default]\naws_access_key_id = made-up\naws_secret_access_key = made-up\n"
    monkeypatch.setattr("seqio_vocabs.core.storage.buckets.sleep", lambda _: file.write_text(keys))
    assert storage.stat(path).size == 4


def test_an_object_that_is_uploaded_again_with_its_bytes_is_read_on(bucket):
    data = DATA * 30
    file = storage.stat(bucket.put("a", data))
    with storage.open_file(file) as stream:
        start = stream.read(10)
        bucket.put_in_parts("a", data, 5 << 20) if bucket.scheme == "s3" else bucket.put("a", data)
        assert storage.stat(file.path).version != file.version and start + stream.read() == data
    assert storage.read_ranges([(file, 7, 99)]) == [data[7:99]]


def test_an_etag_of_parts_is_computed_of_the_present_bytes(make_bucket):
    bucket, data = make_bucket("s3"), DATA * 30
    then = storage.stat(bucket.put_in_parts("a", data, 8 << 20))
    assert storage.has_same_bytes(then, storage.stat(bucket.put("a", data)))
    assert not storage.has_same_bytes(then, storage.stat(bucket.put("a", data[:-1] + b"?")))
