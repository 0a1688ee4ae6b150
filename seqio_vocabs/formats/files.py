"""Finds a tokenizer's files in a folder, on the hub or at a URL, and holds their bytes."""

import contextlib
import contextvars
import hashlib
import json
import os
import re
from collections.abc import Iterator, Mapping
from typing import Any

from seqio_vocabs.core import storage
from seqio_vocabs.core.errors import VocabularyError
from seqio_vocabs.core.once import once
from seqio_vocabs.core.storage import absolute, read_bytes

LAYOUT_FILE = "seqio_vocabs.json"
# In order of preference: a model's ids are those of its tokenizer.json.
MAIN_FILES = ("tokenizer.json", "tekken.json", "tokenizer.model", "*.model", "*.tiktoken", "vocab.json", "vocab.txt")
CONFIG_FILES = (
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "config.json",
    "chat_template.jinja",
    LAYOUT_FILE,
)
# Holds a model's other chat templates, each as NAME.jinja. In `contents` their keys start with this folder.
TEMPLATES_FOLDER = "additional_chat_templates"
MAX_FILE_BYTES = 256 << 20

_HUB_NAME = re.compile(r"(\w[\w.-]*(?:/[\w.-]+)?)(?:@(\S+))?")
_FILE_SUFFIXES = (".json", ".model", ".tiktoken", ".txt", ".spm")
_pickle_contents = contextvars.ContextVar("pickle_contents", default=False)


class TokenizerFiles:
    """The main file of a tokenizer and the config files beside it.

    A pickle holds the location and a digest, so it is small, and a file that changed meanwhile is noticed.
    """

    def __init__(self, location: str | None, path: str, contents: Mapping[str, bytes]) -> None:
        self.location = location
        self.path = path
        self.name = os.path.basename(path)
        self.contents = contents
        parts = [(name, hashlib.sha256(data).hexdigest()) for name, data in sorted(contents.items())]
        self.digest = hashlib.sha256(repr((self.name, parts)).encode()).hexdigest()

    @property
    def main(self) -> bytes:
        return self.contents[self.name]

    def path_of(self, name: str) -> str:
        return os.path.join(os.path.dirname(self.path), name)

    def json(self, name: str) -> dict[str, Any]:
        """The object in file `name`; empty if there is no such file."""
        return parse_json(self.contents[name], self.path_of(name)) if name in self.contents else {}

    def __eq__(self, other: object) -> bool:
        return isinstance(other, TokenizerFiles) and self.digest == other.digest

    def __hash__(self) -> int:
        return hash(self.digest)

    def __reduce__(self) -> tuple[Any, ...]:
        if self.location is None or _pickle_contents.get():
            return TokenizerFiles, (self.location, self.path, self.contents)
        return _reopen, (self.location, self.name, self.digest)


@contextlib.contextmanager
def pickling_contents() -> Iterator[None]:
    """Makes pickles carry the files themselves, for workers that can't reach them."""
    token = _pickle_contents.set(True)
    try:
        yield
    finally:
        _pickle_contents.reset(token)


_opened: dict[tuple[str, str], TokenizerFiles] = {}


def _reopen(location: str, name: str, digest: str) -> TokenizerFiles:
    files = _opened.get((location, digest)) or open_files(location, (name,))
    if files.digest != digest:
        raise VocabularyError(
            f"{location} has changed since this vocabulary was pickled.", "Restore it, or load it anew."
        )
    return files


def parse_json(data: bytes, path: str) -> dict[str, Any]:
    try:
        document = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise VocabularyError(f"{path} is cut off or damaged: it isn't JSON ({error}).", "Download it again.") from None
    if not isinstance(document, dict):
        raise VocabularyError(f"{path} holds a JSON {type(document).__name__}, not an object.", "Download it again.")
    return document


Source = str | os.PathLike[str] | TokenizerFiles


def open_files(source: Source, preferred: tuple[str, ...] = ()) -> TokenizerFiles:
    """Reads the tokenizer at a file, a folder or a hub name (`owner/name`, or `owner/name@revision`).

    Among a folder's files, the `preferred` names come before MAIN_FILES.
    """
    if isinstance(source, TokenizerFiles):
        return source
    if not isinstance(source, str | os.PathLike) or not source:
        raise VocabularyError(f"{source!r} names no tokenizer.", "Pass a file, a folder or a hub name.")
    source = os.fspath(source)
    location = path = absolute(source)
    try:
        if not storage.exists(path):
            location, path = source, _download(source)
        files = _read(location, _main_file(path, source, preferred) if storage.is_folder(path) else path)
    except OSError as error:
        raise VocabularyError(
            f"Can't read {source}: {storage.reason(error)}.", "Check the path and its permissions."
        ) from None
    return _opened.setdefault((location, files.digest), files)


def _main_file(folder: str, source: str, preferred: tuple[str, ...]) -> str:
    layout_file = os.path.join(folder, LAYOUT_FILE)
    names = storage.list_names(folder)
    if LAYOUT_FILE in names:
        saved_name = parse_json(_read_bytes(layout_file), layout_file).get("file")
        if saved_name not in names:
            raise VocabularyError(
                f"{source} lacks {saved_name}, which its {LAYOUT_FILE} names.", "Copy the whole folder."
            )
        return os.path.join(folder, str(saved_name))
    for wanted in preferred + MAIN_FILES:
        found = [name for name in names if name == wanted or (wanted[0] == "*" and name.endswith(wanted[1:]))]
        if len(found) > 1:
            raise VocabularyError(f"{source} holds several tokenizers ({', '.join(found)}).", "Name one of the files.")
        if found:
            return os.path.join(folder, found[0])
    raise VocabularyError(f"{source} holds no tokenizer (none of {', '.join(MAIN_FILES)}).", "Name the file itself.")


def _read(location: str, path: str) -> TokenizerFiles:
    folder, name = os.path.split(path)
    if name == "merges.txt":
        return _read(location, os.path.join(folder, "vocab.json"))
    contents = {name: _read_bytes(path)}
    for companion in CONFIG_FILES + (() if name in ("tokenizer.json", "tekken.json") else ("merges.txt",)):
        if storage.exists(os.path.join(folder, companion)):
            contents[companion] = _read_bytes(os.path.join(folder, companion))
    for template in storage.list_names(os.path.join(folder, TEMPLATES_FOLDER)):
        if template.endswith(".jinja"):
            contents[f"{TEMPLATES_FOLDER}/{template}"] = _read_bytes(os.path.join(folder, TEMPLATES_FOLDER, template))
    if LAYOUT_FILE in contents and storage.exists(twin := os.path.join(folder, "tokenizer.json")):
        contents["tokenizer.json"] = _read_bytes(twin)
    return TokenizerFiles(location, path, contents)


def _read_bytes(path: str) -> bytes:
    if storage.stat(path).size > MAX_FILE_BYTES:
        raise VocabularyError(
            f"{path} is over {MAX_FILE_BYTES >> 20} MiB, too large for a tokenizer.", "Check the path."
        )
    return read_bytes(path)


@once
def _download(source: str) -> str:
    name = _HUB_NAME.fullmatch(source)
    if not name or source.endswith(_FILE_SUFFIXES):
        raise VocabularyError(f"{source}: no such file or folder.", "Check the path, or pass a hub name (owner/name).")
    import huggingface_hub  # Slow to import, and most runs read local files.

    try:
        wanted = [*MAIN_FILES, *CONFIG_FILES, "merges.txt", f"{TEMPLATES_FOLDER}/*.jinja"]
        nested = ["*/*.model", "*/*.tiktoken"]
        return huggingface_hub.snapshot_download(
            name[1], revision=name[2], allow_patterns=wanted, ignore_patterns=nested
        )
    except Exception as error:  # The hub's client raises its HTTP library's errors, which differ by version.
        reason = str(error).strip().partition("\n")[0]
        raise VocabularyError(
            f"{source} is no file or folder here, and the hub didn't give it ({reason}).",
            "Check the name and the network; for a gated model, run `hf auth login`.",
        ) from None
