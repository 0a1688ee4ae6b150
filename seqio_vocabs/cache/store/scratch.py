"""Keeps computed arrays on this machine's disk, and maps them, so that its processes share them.

A result is computed in pieces, which go straight to the disk. So it can be larger than the memory.
"""

import collections
import contextlib
import fcntl
import itertools
import json
import os
import uuid
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import IO, Any

import google_crc32c
import numpy as np

from seqio_vocabs.cache.store import mapping, scratch_folder
from seqio_vocabs.cache.store.scratch_folder import ARRAY, PARTIAL
from seqio_vocabs.core import storage
from seqio_vocabs.core.once import fill

Arrays = Mapping[str, np.ndarray]
# Gives a result piece by piece. The pieces' arrays of one name are joined.
Compute = Callable[[], Iterable[Arrays]]

# From this many documents on, every result is kept, and only one of several processes computes it.
_MANY_DOCUMENTS = 1 << 16
# Of fewer documents, a result that is smaller than this stays in memory.
_SMALL_BYTES = 64 << 10
# By an array's name: its "dtype" and "shape", and its file's "checksum" or, if it is this short, its "values".
_RECORD, _SHORT = "record.json", 8
_OPEN_RESULTS = 12


class Shelf:
    """One reader's results for one cache. Only the last few stay mapped, so those of past Stages take no memory."""

    def __init__(self, group: str, documents: int) -> None:
        self.group, self.has_many_documents = group, documents >= _MANY_DOCUMENTS
        self.open_results = collections.deque[dict[str, np.ndarray]]()

    def keep(self, key: object, compute: Compute, after: Arrays | None = None) -> "Kept":
        """Returns the arrays of `compute()`. They are read from the disk, or computed, when they are first used.

        Args:
            key: All that the result depends on.
            after: A result that `compute` needs, and that may in turn need a long chain of others.
        """
        return Kept(self, scratch_folder.path_for(self.group, key), compute, after if isinstance(after, Kept) else None)


class Kept(Mapping[str, np.ndarray]):
    """Each array is mapped, and its checksum checked, when it is first used. If that fails, all are computed again."""

    def __init__(self, shelf: Shelf, folder: str, compute: Compute, after: "Kept | None") -> None:
        self._shelf, self._folder, self._compute, self._after = shelf, folder, compute, after
        self._record: dict[str, Any] = {}
        self._in_memory: dict[str, np.ndarray] = {}
        self._mapped: dict[str, np.ndarray] = {}
        self._checked: set[str] = set()
        self._renewals: dict[int, None] = {}

    def __iter__(self) -> Iterator[str]:
        if not (self._in_memory or self._read_record()):
            self._renew(len(self._renewals))
        return iter(self._in_memory or self._record)

    def __len__(self) -> int:
        return len(list(iter(self)))

    def __getitem__(self, name: str) -> np.ndarray:
        while True:
            renewals = len(self._renewals)
            if self._in_memory:
                return self._in_memory[name]
            if (array := self._mapped.get(name)) is not None or (array := self._load(name)) is not None:
                return array
            self._renew(renewals)

    def _read_record(self) -> dict[str, Any]:
        if not self._record:
            with contextlib.suppress(OSError, ValueError, TypeError):  # It isn't there, or a crash has left it empty.
                self._record = dict(json.loads(storage.read_bytes(os.path.join(self._folder, _RECORD))))
        return self._record

    def _path(self, name: str) -> str:
        return os.path.join(self._folder, f"{list(self._record).index(name)}{ARRAY}")

    def _is_present(self) -> bool:
        names = (name for name, entry in self._read_record().items() if "checksum" in entry)
        return bool(self._in_memory) or (bool(self._record) and all(os.path.exists(self._path(x)) for x in names))

    def _load(self, name: str) -> np.ndarray | None:
        if not self._read_record():
            return None
        entry = self._record[name]
        if "values" in entry:
            return _read_only(np.array(entry["values"], entry["dtype"]).reshape(entry["shape"]))
        try:
            with open(path := self._path(name), "rb", buffering=0) as file:
                mapping.hold(file)
                if name not in self._checked and _checksum(file) != entry["checksum"]:
                    warnings.warn(f"{path} is damaged, so it is computed again.", stacklevel=1)
                    return None
                return self._note_mapped(name, mapping.mapped(file, entry["dtype"], entry["shape"]))
        except OSError:
            return None

    def _note_mapped(self, name: str, array: np.ndarray) -> np.ndarray:
        open_results = self._shelf.open_results
        if not self._mapped:
            open_results.append(self._mapped)
            with contextlib.suppress(OSError):  # That time says which entries were used least recently.
                os.utime(os.path.join(self._folder, _RECORD))
        self._mapped[name] = array
        self._checked.add(name)
        if len(open_results) > _OPEN_RESULTS:
            open_results.popleft().clear()
        return array

    def _renew(self, renewals: int) -> None:
        """Computes the arrays, unless another thread has done so since there were so many `renewals`."""
        missing = [self]
        while (earlier := missing[-1]._after) is not None and not earlier._is_present():
            missing.append(earlier)
        for earlier in missing[:0:-1]:  # The oldest comes first, so that none has to recurse.
            fill(earlier._renewals, len(earlier._renewals), earlier._compute_alone)
        fill(self._renewals, renewals, self._compute_alone)

    def _compute_alone(self) -> None:
        was_present = self._is_present()
        with contextlib.ExitStack() as stack:
            if self._shelf.has_many_documents:
                with contextlib.suppress(OSError):  # Saving reports it.
                    os.makedirs(self._folder, exist_ok=True)
                    fcntl.flock(stack.enter_context(open(os.path.join(self._folder, "lock"), "ab")), fcntl.LOCK_EX)
                # Another process may have done the work while this one waited.
                if not was_present and self._is_present():
                    return
            pieces, first, size = iter(self._compute()), [], 0
            for piece in pieces:
                first.append(piece)
                size += sum(array.nbytes for array in piece.values())
                if size >= _SMALL_BYTES or self._shelf.has_many_documents:
                    break
            else:
                self._in_memory = _joined(first)
                return
            try:
                self._save(itertools.chain(first, pieces))
            except OSError as error:
                self._in_memory = _joined(self._compute())
                if self._shelf.has_many_documents:
                    _warn_of_failure(error)

    def _save(self, pieces: Iterable[Arrays]) -> None:
        os.makedirs(self._folder, exist_ok=True)
        with contextlib.ExitStack() as stack:

            def new_file() -> IO[bytes]:
                path = os.path.join(self._folder, uuid.uuid4().hex + PARTIAL)
                stack.callback(storage.remove, path)
                mapping.hold(file := stack.enter_context(open(path, "w+b")))
                return file

            record: dict[str, Any] = {}
            files = collections.defaultdict[str, IO[bytes]](new_file)
            for name, array in itertools.chain.from_iterable(piece.items() for piece in pieces):
                entry = record.setdefault(name, {"dtype": array.dtype.str, "shape": [0, *array.shape[1:]]})
                entry["shape"][0] += len(array)
                files[name].write(np.ascontiguousarray(array, entry["dtype"]).reshape(-1).data)
            written, arrays = sum(file.tell() for file in files.values()), {}
            for number, (name, entry) in enumerate(record.items()):
                files[name].seek(0)
                if np.prod(entry["shape"]) <= _SHORT:
                    entry["values"] = np.frombuffer(files[name].read(), entry["dtype"]).tolist()
                else:
                    entry["checksum"] = _checksum(files[name])
                    arrays[name] = mapping.mapped(files[name], entry["dtype"], entry["shape"])
                    os.replace(files[name].name, os.path.join(self._folder, f"{number}{ARRAY}"))
            (file := new_file()).write(json.dumps(record).encode())
            file.flush()
            os.replace(file.name, os.path.join(self._folder, _RECORD))
        self._record = record
        for name, array in arrays.items():
            self._note_mapped(name, array)
        scratch_folder.trim(written)


def _joined(pieces: Iterable[Arrays]) -> dict[str, np.ndarray]:
    by_name = collections.defaultdict(list)
    for name, array in itertools.chain.from_iterable(piece.items() for piece in pieces):
        by_name[name].append(array)
    return {name: _read_only(np.concatenate(arrays)) for name, arrays in by_name.items()}


def _read_only(array: np.ndarray) -> np.ndarray:
    """As a mapped array is. Each compiled loop is then compiled for one kind of array, and not for two."""
    array.flags.writeable = False
    return array


def _warn_of_failure(error: OSError) -> None:
    warnings.warn(
        f"Can't write in {scratch_folder.folder()} ({storage.reason(error)}), so the order of the data is held in "
        "memory, and computed again at every start. Set SEQIO_VOCABS_SCRATCH to a folder on a local disk.",
        stacklevel=1,
    )


def _checksum(file: IO[bytes]) -> int:
    checksum = 0
    while data := file.read(1 << 18):
        checksum = google_crc32c.extend(checksum, data)
    return checksum
