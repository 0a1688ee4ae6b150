"""Stands between a client and a server on loopback. It counts, delays and fails requests."""

import contextlib
import dataclasses
import datetime
import http.client
import json
import re
import socket
import ssl
import threading
import time
from email.message import Message
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

# Besides a status, or a status and its message, a fault is one of these: the connection ends before the server has
# heard the request, after it has carried it out, or in the middle of its answer.
DROPPED, UNANSWERED, CUT = "dropped", "unanswered", "cut"


@dataclasses.dataclass
class Request:
    method: str
    url: str
    sent: int
    # How many were under way when it came, with itself.
    at_once: int
    # Whether it came for Google's own address.
    is_tunnelled: bool
    headers: Message
    received: int = 0

    @property
    def agent(self):
        return self.headers.get("User-Agent", "")

    @property
    def is_listing(self):
        return self.method == "GET" and bool(re.search(r"list-type=2|/o\?", self.url))

    @property
    def is_download(self):
        is_metadata = self.url.startswith("/storage/v1/") and "alt=media" not in self.url
        return self.method == "GET" and not self.is_listing and not is_metadata


class Proxy(ThreadingHTTPServer):
    """`fault` is given each request and its number, and returns None to let it pass."""

    request_queue_size = 512

    def __init__(self, server_port, certificate=None):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.upstream, self.certificate, self.lock, self.busy = server_port, certificate, threading.Lock(), 0
        # If a dict, the answers to downloads and listings, so that the server's own time is spent only once.
        self.answers = None
        # Buckets whose tests have ended. A reader's last requests ahead may come late, and aren't the next test's.
        self.past_buckets = []
        self.reset()
        threading.Thread(target=self.serve_forever, args=(0.05,), daemon=True).start()

    def reset(self, fault=lambda request, number: None, delay=0.0):
        self.requests, self.fault, self.delay = [], fault, delay

    def downloaded(self):
        return sum(request.received for request in self.requests if request.is_download)

    def listings(self):
        return [request.url for request in self.requests if request.is_listing]

    def handle_error(self, request, address):
        """A client may hang up at any time."""

    def __exit__(self, *error):
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    is_tunnelled = False

    def log_message(self, *_):
        pass

    def do_CONNECT(self):
        """TensorFlow has no setting for its endpoint. So the tunnel that it asks for ends here."""
        self.send_response(200)
        self.end_headers()
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(self.server.certificate)
        self.request = context.wrap_socket(self.request, server_side=True)
        self.setup()
        self.is_tunnelled, self.close_connection = True, False

    def _serve(self):
        proxy, body = self.server, self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if any(name in self.path for name in proxy.past_buckets):
            self._answer(*self._pass(body), is_cut=False)
            return
        with proxy.lock:
            proxy.busy += 1
            request = Request(self.command, unquote(self.path), len(body), proxy.busy, self.is_tunnelled, self.headers)
            proxy.requests.append(request)
            fault = proxy.fault(request, len(proxy.requests) - 1)
        try:
            time.sleep(proxy.delay)
            error = (fault, "an injected fault") if isinstance(fault, int) else fault
            answer = None if fault == DROPPED else self._error(*error) if isinstance(error, tuple) else self._pass(body)
        finally:
            with proxy.lock:
                proxy.busy -= 1
        if answer and fault != UNANSWERED and (fault != CUT or answer[2]):
            request.received = len(answer[2])
            self._answer(*answer, is_cut=fault == CUT)
        if isinstance(fault, str):
            self.close_connection = True
            with contextlib.suppress(OSError):
                self.request.shutdown(socket.SHUT_RDWR)

    do_GET = do_HEAD = do_PUT = do_POST = do_PATCH = do_DELETE = _serve  # noqa: N815

    def _pass(self, body):
        answers, key = self.server.answers if self.command == "GET" else None, (self.path, self.headers["Range"])
        if answers and key in answers:
            return answers[key]
        headers = {name: value for name, value in self.headers.items() if name.lower() != "expect"}
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", self.server.upstream)) as connection:
            connection.request(self.command, self.path, body, headers)
            response = connection.getresponse()
            answer = response.status, response.getheaders(), response.read()
        return answer if answers is None else answers.setdefault(key, answer)

    def _error(self, status, message):
        if self.headers.get("Authorization", "").startswith("AWS"):
            text = f"<Error><Code>Injected</Code><Message>{message}</Message></Error>"
        else:
            text = json.dumps({"error": {"code": status, "message": message}})
        return status, [], b"" if self.command == "HEAD" else text.encode()

    def _answer(self, status, headers, body, is_cut):
        self.send_response_only(status)
        own = {"connection", "transfer-encoding", *["content-length"] * (self.command != "HEAD")}
        for name, value in headers:
            if name.lower() not in own:
                self.send_header(name, value)
        if self.command != "HEAD":
            self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body[: len(body) // 2] if is_cut else body)


def write_certificate(path):
    """A key and a certificate for Google's names, which only a client that is given this file trusts."""
    key, now = ec.generate_private_key(ec.SECP256R1()), datetime.datetime.now(datetime.UTC)
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, "tests")])
    hour = datetime.timedelta(hours=1)
    builder = x509.CertificateBuilder(name, name, key.public_key(), 1, now - hour, now + 24 * hour)
    builder = builder.add_extension(x509.SubjectAlternativeName([x509.DNSName("*.googleapis.com")]), False)
    pem = serialization.Encoding.PEM
    private = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    path.write_bytes(private + builder.sign(key, hashes.SHA256()).public_bytes(pem))
    return str(path)
