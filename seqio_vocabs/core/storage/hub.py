"""The hub's datasets as a file system, and how to wait for the hub.

The hub counts API calls, so a repository is listed once, and its files are then read without any.
"""

import errno
import importlib
import io
import logging
import posixpath
import re
import time
import urllib.parse
from collections.abc import Callable
from typing import IO, Any, TypeVar

from seqio_vocabs.core.once import fill, once
from seqio_vocabs.core.storage.folders import FileSystem
from seqio_vocabs.core.storage.paths import FileInfo

T = TypeVar("T")
PREFIX = "hf://datasets/"
PATIENCE_SECONDS = 600
_PATH = re.compile(rf"{PREFIX}([^/@]+/[^/@]+)(?:@(refs/convert/\w+|refs/pr/\d+|[^/]+))?(/.*)?", re.DOTALL)
_COMMIT = re.compile(r"[0-9a-f]{40}")
_BUFFER_BYTES = 4 << 20
# By repository and commit: each file's size, by its path inside, and the names in each folder.
_listings: dict[tuple[str, str], tuple[dict[str, int], dict[str, set[str]]]] = {}


def patiently(ask: Callable[[], T]) -> T:
    """Asks the hub again while it answers 429, each time after as long as it says."""
    waited = 0.0
    while True:
        try:
            return ask()
        except Exception as error:
            if (seconds := rate_limit_in(error)) is None or (waited := waited + seconds) > PATIENCE_SECONDS:
                raise
        logging.getLogger(__name__).warning("The hub is limiting requests. Waiting %d s.", seconds)
        time.sleep(seconds)


def rate_limit_in(error: BaseException | None) -> float | None:
    """The seconds to wait, if the error or one of its causes is the answer 429."""
    while error:
        if getattr(response := getattr(error, "response", None), "status_code", None) == 429:
            seconds = response.headers.get("Retry-After", "")  # type: ignore[union-attr]
            return max(int(seconds), 1) if seconds.isdecimal() else 30
        error = error.__cause__
    return None


def _asking(path: str, ask: Callable[[Any], T]) -> T:
    """`ask` gets the hub's client, which is slow to import. Every failure becomes an `OSError`."""
    try:
        return patiently(lambda: ask(importlib.import_module("huggingface_hub")))
    except Exception as error:  # The client raises its HTTP library's errors, which differ by version.
        status = getattr(getattr(error, "response", None), "status_code", None)
        if status in (401, 403):
            reason = "the hub has no such dataset, or it needs `hf auth login` and its terms accepted"
            raise OSError(errno.EPERM, reason, path) from None
        code, reason = errno.ENOENT if status == 404 else errno.EAGAIN, str(error).strip().partition("\n")[0]
        raise OSError(code, reason, path) from None


@once
def _commit_of(repository: str, revision: str | None) -> str:
    return _asking(PREFIX + repository, lambda hub: hub.HfApi().dataset_info(repository, revision=revision).sha)


def _parts_of(path: str) -> tuple[str, str, str]:
    """The repository, its commit, and the path inside it. A process resolves each branch once."""
    if not (found := _PATH.fullmatch(path)):
        raise OSError(errno.EINVAL, f"a dataset on the hub is named as in {PREFIX}OWNER/NAME", path)
    revision = found[2] and urllib.parse.unquote(found[2])
    commit = revision if _COMMIT.fullmatch(revision or "") else _commit_of(found[1], revision)
    return found[1], commit, (found[3] or "").strip("/")


def pinned(path: str, like: list[str]) -> str:
    """A path on the hub with its commit. Unless it names one, that is the one that its repository has in `like`."""
    if not (found := _PATH.fullmatch(path)):
        return path
    start = f"{PREFIX}{found[1]}@"
    earlier = next((other for other in like if other.startswith(start)), path)
    return start + _parts_of(path if _COMMIT.fullmatch(found[2] or "") else earlier)[1] + (found[3] or "")


def _listing(path: str) -> tuple[dict[str, int], dict[str, set[str]]]:
    repository, commit, _ = _parts_of(path)

    def ask(hub: Any) -> tuple[dict[str, int], dict[str, set[str]]]:
        tree = hub.HfApi().list_repo_tree(repository, recursive=True, revision=commit, repo_type="dataset")
        sizes, folders = {x.path: x.size for x in tree if hasattr(x, "size")}, dict[str, set[str]]()
        for inner in sizes:
            while inner:
                inner, name = posixpath.split(inner)
                folders.setdefault(inner, set()).add(name)
        return sizes, folders

    return fill(_listings, (repository, commit), lambda: _asking(path, ask))


def _url_of(hub: Any, path: str) -> str:
    repository, commit, inner = _parts_of(path)
    return hub.hf_hub_url(repository, inner, repo_type="dataset", revision=commit)


@once
def _size_of(path: str) -> int:
    """A worker reads only a few files, and so asks for those alone."""
    repository, commit, inner = _parts_of(path)
    if (repository, commit) not in _listings:
        return _asking(path, lambda hub: hub.get_hf_file_metadata(_url_of(hub, path)).size)
    if inner not in (sizes := _listing(path)[0]):
        raise FileNotFoundError(errno.ENOENT, "the dataset has no such file", path)
    return sizes[inner]


class Hub(FileSystem):
    """A file's version is its commit, which never changes."""

    def stat(self, path: str) -> FileInfo:
        return FileInfo(path, _size_of(path), (_parts_of(path)[1],))

    def has_checksum(self, file: FileInfo) -> bool:
        return True

    def _type_of(self, path: str) -> str | None:
        (sizes, folders), inner = _listing(path), _parts_of(path)[2]
        return "file" if inner in sizes else "directory" if inner in folders else None

    def list_names(self, folder: str) -> list[str]:
        return list(_listing(folder)[1].get(_parts_of(folder)[2], ()))

    def open(self, path: str, mode: str = "rb") -> IO[bytes]:
        return io.BufferedReader(_File(path, _size_of(path)), _BUFFER_BYTES)

    def make_folder(self, path: str) -> None:
        raise OSError(errno.EROFS, "datasets on the hub are only read from", path)


class _File(io.RawIOBase):
    def __init__(self, path: str, size: int) -> None:
        self._path, self._size, self._position = path, size, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._size)[whence]
        return self._position

    def readall(self) -> bytes:
        return self.read(max(self._size - self._position, 0)) or b""

    def readinto(self, buffer: Any) -> int:
        start, end = self._position, min(self._position + len(buffer), self._size)

        def ask(hub: Any) -> bytes:
            headers = hub.utils.build_hf_headers() | {"Range": f"bytes={start}-{end - 1}"}
            response = hub.utils.http_backoff("GET", _url_of(hub, self._path), headers=headers, timeout=60)
            hub.utils.hf_raise_for_status(response)
            return response.content if response.status_code == 206 else response.content[start:end]

        data = _asking(self._path, ask) if start < end else b""
        buffer[: len(data)], self._position = data, start + len(data)
        return len(data)
