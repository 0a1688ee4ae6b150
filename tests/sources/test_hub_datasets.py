"""hf://datasets, with the real client and a small hub on loopback."""

import hashlib
import io
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import huggingface_hub.constants
import pyarrow
import pyarrow.parquet
import pytest

import seqio_vocabs as sv
from seqio_vocabs.core.once import once
from seqio_vocabs.core.storage import hub
from tests.cache.helpers import TOKENIZER, add_task, documents, error_of, expected_ids, finish, read, start

ONE, TWO, NAME = "1" * 40, "2" * 40, "hf://datasets/o/d"
TEXTS = documents(900)
CARD = b"""---
configs:
- config_name: default
  data_files:
  - {split: train, path: data/train-*}
  - {split: test, path: data/test-*}
- config_name: sample
  data_files: sample/*
---
"""


def parquet(texts):
    table = pyarrow.table({"text": texts, "size": list(map(len, texts))})
    pyarrow.parquet.write_table(table, file := io.BytesIO())
    return file.getvalue()


def files(first):
    return {
        "README.md": CARD,
        ".gitattributes": b"*.parquet filter=lfs",
        "data/train-00000-of-00002.parquet": parquet(TEXTS[first:400]),
        "data/train-00001-of-00002.parquet": parquet(TEXTS[400:800]),
        "data/test-00000-of-00001.parquet": parquet(TEXTS[800:]),
        "sample/a b.jsonl": "".join(json.dumps({"text": text}) + "\n" for text in TEXTS[:9]).encode(),
    }


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_GET(self):
        route = re.fullmatch(r"(/api)?/datasets/o/d(?:/(\w+)/(\w+)/?(.*))?", unquote(urlsplit(self.path).path))
        is_api, what, revision, name = route.groups() if route else [None] * 4
        commit = revision if revision in self.server.commits else self.server.main
        contents, status, headers = self.server.commits[commit], 200, {"X-Repo-Commit": commit}
        self.server.api_calls += bool(is_api)
        if not route or (not is_api and name not in contents):
            status, body = 404 if route else 401, b"{}"
        elif what == "tree":
            body = json.dumps(
                [{"type": "file", "path": n, "size": len(x), "oid": n} for n, x in contents.items()]
            ).encode()
        elif is_api:
            body = json.dumps({"id": "o/d", "sha": commit}).encode()
        else:
            body, headers["ETag"] = contents[name], hashlib.sha1(contents[name]).hexdigest()
            if span := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", "")):
                status, body = 206, body[int(span[1]) : int(span[2]) + 1]
        self.send_response(status)
        for key, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(key, str(value))
        self.end_headers()
        self.wfile.write(body if self.command == "GET" else b"")

    do_HEAD = do_GET  # noqa: N815


@pytest.fixture
def server(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.commits, server.main, server.api_calls = {ONE: files(0), TWO: files(100)}, ONE, 0
        server.endpoint = f"http://127.0.0.1:{server.server_port}"
        settings = {"ENDPOINT": server.endpoint, "HF_HUB_OFFLINE": False, "HF_HUB_DISABLE_IMPLICIT_TOKEN": True}
        settings["HUGGINGFACE_CO_URL_TEMPLATE"] = server.endpoint + "/{repo_id}/resolve/{revision}/{filename}"
        for name, value in settings.items():
            monkeypatch.setattr(huggingface_hub.constants, name, value)
        monkeypatch.setattr(hub, "_commit_of", once(hub._commit_of.__wrapped__))
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.mark.slow
def test_the_command_caches_each_split_and_stays_at_its_commit(server):
    def cache(*more):
        prefix = ["env", f"HF_ENDPOINT={server.endpoint}", "HF_HUB_OFFLINE=0", "HF_HUB_DISABLE_IMPLICIT_TOKEN=1"]
        flags = "--vocab", TOKENIZER, "--name=t", "--output_cache_dir=cache", "--min_shards=4", "--workers=2"
        status, output, messages = finish(start(*flags, f"--data={NAME}", *more, prefix=prefix))
        assert status == 0, messages
        return output

    task = add_task({"train": NAME, "test": NAME})
    cache()
    assert server.api_calls == 2
    server.main = TWO
    assert "now with its columns" in cache("--columns=size") and "verified" in cache("--verify")
    assert read(task) == expected_ids(TEXTS[:800]) and read(task, split="test") == expected_ids(TEXTS[800:])
    record = sv.open_dataset("cache/t", {"targets": 8}).record(sv.Origin("t", 401, 0, 0, 0))
    assert record["file"] == f"{NAME}@{ONE}/data/train-00001-of-00002.parquet"
    assert (record["record"], record["size"]) == (2, len(TEXTS[401]))
    cache("--overwrite")
    assert read(task) == expected_ids(TEXTS[100:800])


def test_a_subset_a_revision_and_a_pattern(server):
    def streamed(source, **options):
        examples = add_task(source, **options).get_dataset(None, shuffle=False)
        return [example["targets"].numpy().tolist() for example in examples]

    assert streamed(NAME, subset="sample") == expected_ids(TEXTS[:9])
    assert streamed(f"{NAME}@{TWO}/data/train-00000*") == expected_ids(TEXTS[100:400])


def test_a_dataset_that_the_hub_does_not_give(server, cli):
    flags = f"--vocab={TOKENIZER}", "--name=t", "--output_cache_dir=cache"
    assert "hf auth login" in error_of(cli("cache", *flags, "--data=hf://datasets/o/other"))
    assert "OWNER/NAME" in error_of(cli("cache", *flags, "--data=hf://datasets/squad"))
