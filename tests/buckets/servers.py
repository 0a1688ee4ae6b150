"""moto's S3 server and gcp-storage-emulator on loopback, in a process of their own. It prints their ports.

Where TEST_S3_PORT is set, the S3 server on that port of loopback takes moto's place.
"""

import contextlib
import functools
import gzip
import json
import logging
import os
import socket
import subprocess
import sys
import threading
from http import HTTPStatus
from http.server import ThreadingHTTPServer
from pathlib import Path

_REWRITTEN_AT_ONCE = 100_000


def has_only_loopback():
    """A new network namespace may also have tunnels, which are down."""
    routes = Path("/proc/self/net/route")
    real = [name for _, name in socket.if_nameindex() if not name.startswith(("lo", "tunl", "sit", "ip", "gre", "ers"))]
    return routes.exists() and not routes.read_text().splitlines()[1:] and not real


@contextlib.contextmanager
def running():
    """Gives each scheme's port."""
    command = [sys.executable, __file__]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        yield json.loads(process.stdout.readline())


def _download(request, response, storage, plain):
    """Adds what Google's service does and the emulator doesn't: conditions, and objects that are stored packed."""
    item = storage.objects.get(request.params["bucket_name"], {}).get(request.params["object_id"])
    if item and request.query.get("ifGenerationMatch", [item["generation"]]) != [item["generation"]]:
        response.status = HTTPStatus.PRECONDITION_FAILED
    elif item and item.get("contentEncoding") == "gzip" and "gzip" not in request.get_header("Accept-Encoding", ""):
        response.write_file(gzip.decompress(storage.get_file(item["bucket"], item["name"])))
    else:
        plain(request, response, storage)
        if item:
            response["x-goog-generation"] = item["generation"]
            response["x-goog-stored-content-encoding"] = item.get("contentEncoding", "identity")


def _list(request, response, storage):
    """In pages, which the emulator lacks."""
    query = {name: values[0] for name, values in request.query.items()}
    if request.params["bucket_name"] not in storage.buckets:
        response.status = HTTPStatus.NOT_FOUND
        return
    items, folders = storage.get_file_list(request.params["bucket_name"], query.get("prefix"), query.get("delimiter"))
    by_name = {item["name"]: item for item in items}
    left = sorted(name for name in {*by_name, *folders} if name > query.get("pageToken", ""))
    names = left[: int(query.get("maxResults", 1000))]
    page = {"items": [by_name[n] for n in names if n in by_name], "prefixes": [n for n in names if n not in by_name]}
    response.json({"kind": "storage#objects", **page} | ({"nextPageToken": names[-1]} if left != names else {}))


def _insert(request, response, storage, plain):
    """The emulator fails on an empty object."""
    request._data = request.data or b""
    plain(request, response, storage)


def _rewrite(request, response, storage, plain):
    """As strict as Google's service, which also takes several requests for a large object."""
    kind = request.get_header("Content-Type", "application/json")
    item = storage.objects.get(request.params["bucket_name"], {}).get(request.params["object_id"])
    if not kind.startswith("application/json"):
        response.status = HTTPStatus.BAD_REQUEST
        response.json({"error": {"code": 400, "message": f"Unsupported content with type: {kind}"}})
    elif item and int(item["size"]) > _REWRITTEN_AT_ONCE and "rewriteToken" not in request.query:
        response.json({"kind": "storage#rewriteResponse", "done": False, "rewriteToken": "more"})
    else:
        plain(request, response, storage)


def _start_gcs():
    from gcp_storage_emulator import server, storage
    from gcp_storage_emulator.handlers import objects

    lock = threading.Lock()

    def alone(handler, *arguments):
        with lock:  # The emulator expects one thread.
            handler(*arguments)

    better = {objects.download: functools.partial(_download, plain=objects.download), objects.ls: _list}
    better[objects.insert] = functools.partial(_insert, plain=objects.insert)
    better[objects.rewrite] = functools.partial(_rewrite, plain=objects.rewrite)
    for _, handlers in server.HANDLERS:
        for method, handler in handlers.items():
            handlers[method] = functools.partial(alone, better.get(handler, handler))
    held = storage.Storage(use_memory_fs=True)
    held._write_config_to_file = lambda: None  # After each write, it would list every object there is.
    ThreadingHTTPServer.request_queue_size = 512
    listener = ThreadingHTTPServer(("127.0.0.1", 0), functools.partial(server.RequestHandler, held))
    threading.Thread(target=listener.serve_forever, daemon=True).start()
    return listener.server_port


def _start_s3():
    """moto's server for all services would list its modules at each request, to find the one that is meant."""
    from moto.server import create_backend_app
    from werkzeug.serving import make_server

    listener = make_server("127.0.0.1", 0, create_backend_app("s3"), threaded=True)
    threading.Thread(target=listener.serve_forever, daemon=True).start()
    return listener.server_port


if __name__ == "__main__":
    logging.disable(logging.CRITICAL)
    print(json.dumps({"gs": _start_gcs(), "s3": int(os.environ.get("TEST_S3_PORT") or _start_s3())}), flush=True)
    sys.stdin.read()  # Until whoever started this has gone.
