"""Finds a tokenizer's files in a folder, on the hub or at a URL, and holds their bytes."""

import contextlib
import contextvars
import errno
import hashlib
import json
import os
import re
import warnings
import weakref
from collections.abc import Iterator, Mapping, MutableMapping
from typing import Any

from seqio_vocabs.core import storage
from seqio_vocabs.core.errors import VocabularyError
from seqio_vocabs.core.storage import absolute
from seqio_vocabs.tokenizer.formats import hub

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
# Its name, and a version of either byte order.
GGUF = re.compile(rb"GGUF(.\0\0\0|\0\0\0.)", re.DOTALL)

_FROM_THE_HUB = (*MAIN_FILES, *CONFIG_FILES, "merges.txt", f"{TEMPLATES_FOLDER}/*.jinja")
_pickle_contents = contextvars.ContextVar("pickle_contents", default=False)


class _Computed(dict[Any, Any]):
    """All that has been made of some files, such as their Spec. Unlike a plain dict, it can be held weakly."""


# By the files' digest. Equal files share it, and it is freed with the last vocabulary that has them.
_computed: MutableMapping[str, _Computed] = weakref.WeakValueDictionary()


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
        self._computed = _computed.setdefault(self.digest, _Computed())  # For `once_per_owner`.

    @property
    def main(self) -> bytes:
        return self.contents[self.name]

    @property
    def commit(self) -> str | None:
        """The hub commit that the files came from, if they came from the hub."""
        return hub.commit_of(self.location or "")

    @property
    def is_named_itself(self) -> bool:
        """Whether the user named the main file, and not a folder or a model that holds it."""
        return os.path.basename((self.location or self.path).partition("@")[0]) == self.name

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


_opened: MutableMapping[tuple[str, str], TokenizerFiles] = weakref.WeakValueDictionary()


def _reopen(location: str, name: str, digest: str) -> TokenizerFiles:
    files = _opened.get((location, digest)) or open_files(location, (name,))
    # A stored digest may be of the files without the additional templates.
    without_templates = {
        key: data for key, data in files.contents.items() if not key.startswith(f"{TEMPLATES_FOLDER}/")
    }
    if digest != files.digest and digest != TokenizerFiles(location, files.path, without_templates).digest:
        raise VocabularyError(
            f"{location} has changed since this vocabulary was pickled.",
            "Restore the file, or load the vocabulary again.",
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


TokenizerSource = str | os.PathLike[str] | TokenizerFiles


def open_files(source: TokenizerSource, preferred: tuple[str, ...] = ()) -> TokenizerFiles:
    """Reads the tokenizer at a file, a folder or a hub name (`owner/name`, or `owner/name/subfolder@revision`).

    Among a folder's files, the `preferred` names come before MAIN_FILES.
    """
    if isinstance(source, TokenizerFiles):
        return source
    if not isinstance(source, str | os.PathLike) or not source:
        raise VocabularyError(f"{source!r} names no tokenizer.", "Pass a file, a folder or a hub name.")
    source = os.fspath(source)
    location = path = absolute(source)
    unknown: frozenset[str] = frozenset()
    try:
        if not storage.exists(path):
            if not hub.is_name(source):
                raise VocabularyError(
                    f"{source}: no such file or folder.", "Check the path, or pass a hub name (owner/name)."
                )
            location, path, unknown = hub.fetch(source, _FROM_THE_HUB)
        files = _read(location, path if storage.is_file(path) else _main_file(path, source, preferred))
    except OSError as error:
        raise VocabularyError(f"Can't read {source}: {storage.reason(error)}.", storage.advice(error)) from None
    # transformers asks the hub for all of these, so a copy that it has made shows whether each exists.
    needed = {*CONFIG_FILES, *(["tokenizer.json"] if not preferred else [])} - {LAYOUT_FILE}
    if lacking := unknown & needed:
        raise hub.incomplete(source, sorted(lacking))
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
    if models := [name for name in names if name.lower().endswith(".gguf")]:
        raise gguf_error(os.path.join(folder, models[0]))
    raise VocabularyError(f"{source} holds no tokenizer (none of {', '.join(MAIN_FILES)}).", "Name the file itself.")


def gguf_error(path: str) -> VocabularyError:
    return VocabularyError(
        f"{path} is a GGUF model, whose copy of the tokenizer leaves out the rules that the ids depend on.",
        "Pass the hub name of the model that it was made from, which its model card gives as base_model, or that "
        "model's tokenizer.json.",
    )


def _read(location: str, path: str) -> TokenizerFiles:
    folder, name = os.path.split(path)
    if name == "merges.txt":
        return _read(location, os.path.join(folder, "vocab.json"))
    contents = {name: _read_bytes(path)}
    companions = CONFIG_FILES + (() if name in ("tokenizer.json", "tekken.json") else ("merges.txt",))
    found = _present(folder, companions)
    if LAYOUT_FILE in found and storage.is_file(os.path.join(folder, "tokenizer.json")):
        found.append("tokenizer.json")
    found = [other for other in found if other != name]
    read = storage.side_by_side(lambda other: _read_bytes(os.path.join(folder, other)), found, folder)
    return TokenizerFiles(location, path, contents | dict(zip(found, read, strict=True)))


def _present(folder: str, names: tuple[str, ...]) -> list[str]:
    """Those of `names` that the folder has, and its additional templates."""
    try:
        listed = storage.list_names(os.path.join(folder, TEMPLATES_FOLDER))
        can_list = True
    except PermissionError as error:
        if error.errno != errno.EACCES or not storage.is_remote(folder):
            raise
        listed, can_list = [], False

    def is_there(name: str) -> bool | None:
        try:
            return storage.is_file(os.path.join(folder, name))
        except PermissionError as error:
            # To whoever may not list it, a bucket gives this answer for a file that it doesn't have.
            if can_list or error.errno != errno.EACCES:
                raise
            return None

    answers = dict(zip(names, storage.side_by_side(is_there, names, folder), strict=True))
    if not can_list:
        hidden = [*(name for name, answer in answers.items() if answer is None), f"{TEMPLATES_FOLDER}/"]
        warnings.warn(
            f"Listing {folder} isn't permitted, so the tokenizer is read without any {', '.join(hidden)} that the "
            "folder has.",
            stacklevel=1,
        )
    templates = [f"{TEMPLATES_FOLDER}/{name}" for name in listed if name.endswith(".jinja")]
    return [name for name in names if answers[name]] + templates


def _read_bytes(path: str) -> bytes:
    if storage.stat(path).size > MAX_FILE_BYTES:
        with storage.open_file(path) as stream:
            if GGUF.match(stream.read(8)):
                raise gguf_error(path)
        raise VocabularyError(
            f"{path} is over {MAX_FILE_BYTES >> 20} MiB, too large for a tokenizer.", "Check the path."
        )
    return storage.read_bytes(path)
