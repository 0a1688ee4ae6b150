"""Fetches a tokenizer's files from the hub, all of one commit."""

import contextlib
import fnmatch
import json
import os
import posixpath
import re
from typing import NamedTuple

from seqio_vocabs.core.errors import VocabularyError
from seqio_vocabs.core.once import once
from seqio_vocabs.core.storage.hub import PATIENCE_SECONDS, patiently, rate_limit_in

_NAME = re.compile(r"(?P<repository>\w[\w.-]*(?:/[\w.-]+)?)(?P<inner>(?:/\w[\w.-]*)*)(?:@(?P<revision>\S+))?")
_FILE_SUFFIXES = (".json", ".model", ".tiktoken", ".txt", ".spm")


class Snapshot(NamedTuple):
    # The name with its commit, which means the same files on every machine.
    location: str
    # On this machine, the folder or the file that was named.
    path: str
    # Wanted files that aren't on this machine, and that the commit may have.
    unknown: frozenset[str]


def is_name(source: str) -> bool:
    """`owner/name`, then optionally `/subfolder` and `@revision`. A file is the hub's only with a revision."""
    return bool(_NAME.fullmatch(source)) and not source.endswith(_FILE_SUFFIXES)


def commit_of(location: str) -> str | None:
    name = _NAME.fullmatch(location)
    return name["revision"] if name and re.fullmatch(r"[0-9a-f]{40}", name["revision"] or "") else None


@once
def fetch(source: str, wanted: tuple[str, ...]) -> Snapshot:
    """`wanted` are names or patterns in the tokenizer's folder. A process resolves each name once."""
    name = _NAME.fullmatch(source)
    assert name
    repository, inner = name["repository"], name["inner"].lstrip("/")
    is_file = inner.endswith(_FILE_SUFFIXES)
    folder = posixpath.dirname(inner) if is_file else inner
    patterns = [posixpath.join(folder, pattern) for pattern in wanted] + ([inner] if is_file else [])
    # The hub's `*` also matches slashes.
    nested = [posixpath.join(folder, "*", pattern) for pattern in wanted if pattern.startswith("*")]
    try:
        root = patiently(lambda: _download(repository, name["revision"], patterns, nested))
    except Exception as error:  # The hub's client raises its HTTP library's errors, which differ by version.
        raise _refusal(source, repository, error) from None
    commit = os.path.basename(root)
    if (listed := _listed_files(root)) is None:
        possible = [path for path in patterns if "*" not in path and _may_exist(repository, commit, path)]
    else:
        possible = [path for path in listed if _matches(path, patterns) and not _matches(path, nested)]
    unknown = [path for path in possible if not os.path.exists(os.path.join(root, path))]
    if listed is not None and unknown:
        raise incomplete(source, unknown)
    if not os.path.exists(path := os.path.join(root, inner)):
        raise VocabularyError(f"{repository} has no tokenizer at {inner}, in commit {commit}.", "Check the name.")
    location = f"{repository}{name['inner']}@{commit}"
    return Snapshot(location, path.removesuffix(os.sep), frozenset(map(posixpath.basename, unknown)))


def _download(repository: str, revision: str | None, patterns: list[str], ignored: list[str]) -> str:
    import huggingface_hub  # Slow to import, and most runs read local files.

    # Left to itself, the download answers a rate limit with this machine's copy, which may be of an older commit.
    try:
        if not huggingface_hub.is_offline_mode():
            revision = huggingface_hub.HfApi().resolve_revision(repository, revision=revision)
    except Exception as error:
        if rate_limit_in(error) is not None:
            raise
    return huggingface_hub.snapshot_download(
        repository, revision=revision, allow_patterns=patterns, ignore_patterns=ignored
    )


def incomplete(source: str, names: list[str]) -> VocabularyError:
    return VocabularyError(
        f"This machine's copy of {source} is incomplete, and the hub didn't give the rest: {', '.join(names)}.",
        "Load it once where the hub can be reached, or pass a folder that holds the tokenizer.",
    )


def _matches(path: str, patterns: list[str]) -> bool:
    return any(fnmatch.fnmatchcase(path, pattern) for pattern in patterns)


def _listed_files(root: str) -> list[str] | None:
    """All of the commit's files, if the hub's client has kept their list beside the snapshots."""
    snapshots, commit = os.path.split(root)
    try:
        with open(os.path.join(os.path.dirname(snapshots), "trees", f"{commit}.json"), "rb") as file:
            return list(json.load(file)["files"])
    except (FileNotFoundError, ValueError, KeyError):
        return None


def _may_exist(repository: str, commit: str, path: str) -> bool:
    """Asking for a file fetches it or, if the hub says that there is none, leaves a note of that in the cache."""
    import huggingface_hub

    if huggingface_hub.try_to_load_from_cache(repository, path, revision=commit) is None:
        with contextlib.suppress(Exception):  # Without a note, the file counts as unknown.
            huggingface_hub.hf_hub_download(repository, path, revision=commit)
    return isinstance(huggingface_hub.try_to_load_from_cache(repository, path, revision=commit), str | None)


def _refusal(source: str, repository: str, error: BaseException) -> VocabularyError:
    from huggingface_hub.errors import GatedRepoError

    log_in = "run `hf auth login` or set HF_TOKEN, on every host."
    if isinstance(error, GatedRepoError) or isinstance(error.__cause__, GatedRepoError):
        return VocabularyError(
            f"{repository} is a gated repository, and this machine has no access to it.",
            f"Accept its terms at https://huggingface.co/{repository}, and then {log_in}",
        )
    if rate_limit_in(error) is not None:
        return VocabularyError(
            f"The hub is limiting this machine's requests for longer than {PATIENCE_SECONDS // 60} minutes (429).",
            f"Try again later, or save {source} to a folder that all hosts can read, and load that.",
        )
    reason = str(error).strip().partition("\n")[0]
    return VocabularyError(
        f"{source} is no file or folder here, and the hub didn't give it ({reason}).",
        f"Check the name and the network. For a private repository, {log_in}",
    )
