"""Hub names, with the real client and a small hub on loopback."""

import hashlib
import json
import pickle
import re
import shutil
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote, urlsplit

import huggingface_hub.constants
import huggingface_hub.errors
import pytest

import seqio_vocabs as sv
from seqio_vocabs.core.once import once
from seqio_vocabs.tokenizer.formats import files, hub
from tests import tiny
from tests.helpers import DEMO_MODEL, build_caches

ONE, TWO = "1" * 40, "2" * 40
MODEL = Path(DEMO_MODEL).read_bytes()


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_GET(self):
        route = r"(?:/api/models)?/o/m(?:/(revision|tree|resolve)/(\w+)/?(.*))?"
        what, revision, name = re.fullmatch(route, unquote(urlsplit(self.path).path)).groups()
        commit = revision if revision in self.server.commits else self.server.main
        contents, headers = self.server.commits[commit], {"X-Repo-Commit": commit, "Retry-After": 7}
        status, code = self.server.fault(what, name) or (200, None)
        if code or status != 200:
            body = b"{}"
        elif what == "tree":
            entries = [{"type": "file", "path": n, "size": len(x), "oid": _oid(x)} for n, x in contents.items()]
            body = json.dumps(entries).encode()
        elif what != "resolve":
            body = json.dumps({"id": "o/m", "sha": commit, "siblings": [{"rfilename": n} for n in contents]}).encode()
        elif name in contents:
            body, headers["ETag"] = contents[name], f'"{_oid(contents[name])}"'
        else:
            status, code, body = 404, "EntryNotFound", b""
        self.send_response(status)
        for key, value in {**headers, "Content-Length": len(body), "X-Error-Code": code or ""}.items():
            self.send_header(key, str(value))
        self.end_headers()
        self.wfile.write(body * (self.command == "GET"))

    do_HEAD = do_GET  # noqa: N815


def _oid(data):
    return hashlib.sha1(data).hexdigest()


@pytest.fixture
def new_process(monkeypatch):
    def forget():
        monkeypatch.setattr(hub, "fetch", once(hub.fetch.__wrapped__))
        monkeypatch.setattr(files, "_opened", {})

    forget()
    return forget


@pytest.fixture
def server(tmp_path, monkeypatch, new_process):
    """Has the repository o/m, whose two commits differ in their EOS."""
    tokenizer = tiny.tokenizer_json(tmp_path, added_tokens=[tiny.added("<a>"), tiny.added("<b>")]).read_bytes()
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.commits = {
            commit: {
                "tokenizer.json": tokenizer,
                "tokenizer_config.json": json.dumps({"eos_token": eos}).encode(),
                "additional_chat_templates/tool_use.jinja": b"tools",
                "weights.bin": b"large",
                "text/spiece.model": MODEL,
                "text/config.json": json.dumps({"vocab_size": rows}).encode(),
            }
            for commit, eos, rows in ((ONE, "<a>", 4096), (TWO, "<b>", 8192))
        }
        server.main, server.fault, server.cache = ONE, lambda what, name: None, tmp_path / "hub" / "models--o--m"
        endpoint = f"http://127.0.0.1:{server.server_port}"
        template = endpoint + "/{repo_id}/resolve/{revision}/{filename}"
        settings = {"ENDPOINT": endpoint, "HUGGINGFACE_CO_URL_TEMPLATE": template, "HF_HUB_OFFLINE": False}
        settings |= {"HF_HUB_CACHE": str(tmp_path / "hub"), "HF_HUB_DISABLE_IMPLICIT_TOKEN": True}
        for name, value in settings.items():
            monkeypatch.setattr(huggingface_hub.constants, name, value)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def go_offline(monkeypatch, new_process):
    def go():
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
        new_process()

    return go


def eos_of(vocabulary):
    return vocabulary.id_to_token(vocabulary.eos_id)


def test_only_the_tokenizers_files_are_fetched(server):
    expected = {"tokenizer.json", "tokenizer_config.json", "additional_chat_templates/tool_use.jinja"}
    assert files.open_files("o/m").contents.keys() == expected
    snapshot = server.cache / "snapshots" / ONE
    assert {str(path.relative_to(snapshot)) for path in snapshot.rglob("*") if path.is_file()} == expected


def test_a_pickle_keeps_its_commit_when_main_moves(server, new_process):
    pickled = pickle.dumps([sv.load("o/m"), sv.SentencePieceVocabulary("o/m/text")])
    server.main = TWO
    shutil.rmtree(server.cache)
    new_process()
    loaded, unread = pickle.loads(pickled)
    assert (eos_of(loaded), unread.embedding_size) == ("<a>", 4096)
    assert eos_of(sv.load("o/m")) == "<b>" and eos_of(sv.load(f"o/m@{ONE}")) == "<a>"


@pytest.mark.parametrize(("make", "name"), [(sv.load, "o/m"), (sv.SentencePieceVocabulary, "o/m/text")])
def test_the_manifest_and_inspect_carry_the_commit(server, cli, tmp_path, make, name):
    assert json.loads(cli("inspect", name, "--json")[1])["commit"] == ONE and ONE in cli("inspect", name)[1]
    (tmp_path / "a.txt").write_text("kelp\n")
    sv.add_task("t", {"train": str(tmp_path / "a.txt")}, make(name, t5_start_tokens=True), "lm")
    build_caches(tmp_path / "cache")
    assert f"'{name}@{ONE}'" in json.loads((tmp_path / "cache/t/manifest.json").read_text())["vocabulary"]


def test_a_subfolder_or_a_file(server):
    for name in "o/m/text", "o/m/text@main", "o/m/text/spiece.model@main":
        assert sv.load(name) == sv.load(DEMO_MODEL) and sv.load(name).embedding_size == 4096
    with pytest.raises(sv.VocabularyError, match="o/m has no tokenizer at other"):
        sv.load("o/m/other")


def test_a_snapshot_that_lacks_a_file_is_refused(server, go_offline, new_process):
    whole = sv.load("o/m")
    config = server.cache / "snapshots" / ONE / "tokenizer_config.json"
    server.fault = lambda what, name: (403, None)
    new_process()
    assert sv.load("o/m") == whole
    config.resolve().unlink()
    config.unlink()
    for start in new_process, go_offline:
        start()
        with pytest.raises(sv.VocabularyError, match="incomplete"):
            sv.load("o/m")


def test_a_snapshot_without_a_list_of_files_must_show_what_is_absent(server, go_offline, monkeypatch):
    """As transformers makes one, file by file."""

    def download(*names):
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
        for name in names:
            try:
                huggingface_hub.hf_hub_download("o/m", name)
            except huggingface_hub.errors.EntryNotFoundError:
                assert name not in server.commits[ONE]
        go_offline()

    download("tokenizer.json")
    with pytest.raises(sv.VocabularyError, match=r"copy of o/m is incomplete.*tokenizer_config\.json"):
        sv.load("o/m")
    download(*set(files.CONFIG_FILES) - {files.LAYOUT_FILE})
    assert eos_of(sv.load("o/m")) == "<a>"


def test_a_gated_repository_says_how_to_log_in(server):
    server.fault = lambda what, name: (401, "GatedRepo") if what == "resolve" else None
    with pytest.raises(sv.VocabularyError, match=r"o/m is a gated repository.*Accept its terms.*hf auth login"):
        sv.load("o/m")


def test_a_pickle_from_before_additional_templates_were_read(tmp_path, new_process):
    tiny.tokenizer_json(tmp_path)
    pickled = pickle.dumps(files.open_files(tmp_path))
    (tmp_path / files.TEMPLATES_FOLDER).mkdir()
    (tmp_path / files.TEMPLATES_FOLDER / "tool_use.jinja").write_text("tools")
    new_process()
    assert pickle.loads(pickled).name == "tokenizer.json"


@pytest.mark.parametrize("limited", ["revision", "tree"])
def test_a_rate_limit_is_waited_out_and_does_not_give_the_old_copy(server, new_process, monkeypatch, limited):
    assert eos_of(sv.load("o/m")) == "<a>"
    new_process()
    waits, refusals = [], [(429, None)] * 2
    monkeypatch.setattr(time, "sleep", waits.append)
    is_limited = lambda what: (what or "revision") == limited  # noqa: E731
    server.main, server.fault = TWO, lambda what, name: refusals.pop() if refusals and is_limited(what) else None
    assert eos_of(sv.load("o/m")) == "<b>"
    assert len(waits) == 2 and all(7 <= seconds <= 8 for seconds in waits)


def test_a_lasting_rate_limit_is_named(server, monkeypatch):
    monkeypatch.setattr(time, "sleep", lambda seconds: None)
    server.fault = lambda what, name: (429, None)
    with pytest.raises(sv.VocabularyError, match=r"limiting this machine's requests.*Try again later"):
        sv.load("o/m")
