"""What the threads of a run in this process share: the workers, a progress bar and the word to stop."""

import contextlib
import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from typing import Protocol

import tqdm

from seqio_vocabs.store.staging import Staging


class ShardWriter(Protocol):
    def write_shard(self, split: str, number: int, report: Callable[[int], None]) -> None: ...


class Writing(Protocol):
    """The work for one cache: to write it, or only its index."""

    @property
    def shards(self) -> dict[str, int]: ...
    def worker(self, staging: Staging) -> ShardWriter: ...


class _Stopped(Exception):  # noqa: N818
    pass


class LocalRun:
    def __init__(self, workers: Mapping[str, ShardWriter], shards: int) -> None:
        self.failure: Exception | None = None
        self._workers = workers
        self._changed = threading.Condition()
        self._is_stopped = False
        self._busy = self._documents = 0
        # A log file gets a line now and then, where a terminal redraws one.
        interval = 0.1 if sys.stderr.isatty() else 30
        self._bar = tqdm.tqdm(desc="Caching", total=shards, unit="shard", mininterval=interval, miniters=0, smoothing=0)

    def write_shard(self, folder: str, split: str, index: int) -> None:
        """Keeps a failure from Beam, which would log it at length and leave the other threads running."""
        with self._counted_as_busy():
            try:
                self._advance(0)
                self._workers[folder].write_shard(split, index, self._advance)
                self._advance(0, shards=1)
            except _Stopped:
                pass
            except Exception as error:
                self.failure = self.failure or error
                self._is_stopped = True

    def close(self) -> None:
        """Returns once no thread writes any more."""
        with self._changed:
            self._is_stopped = True
            self._changed.wait_for(lambda: not self._busy)
        self._bar.close()

    def _advance(self, documents: int, shards: int = 0) -> None:
        with self._changed:
            if self._is_stopped:
                raise _Stopped
            self._documents += documents
            self._bar.set_postfix_str(f"{self._documents:,} documents", refresh=False)
            self._bar.update(shards)

    @contextlib.contextmanager
    def _counted_as_busy(self) -> Iterator[None]:
        with self._changed:
            self._busy += 1
        try:
            yield
        finally:
            with self._changed:
                self._busy -= 1
                self._changed.notify_all()
