"""Starts the worker processes of a job on this machine.

A worker is a fork of the launcher where that is safe. Otherwise it is a new process, which gets a copy of the plan as
a cluster's workers do.
"""

import contextlib
import functools
import gc
import logging
import multiprocessing
import multiprocessing.context
import multiprocessing.sharedctypes
import signal
import sys
import tempfile
import threading
import types
from collections.abc import Iterator, Mapping
from concurrent.futures import Future, ProcessPoolExecutor
from typing import Any, NamedTuple

from seqio_vocabs.cache.job import pooled, shipping
from seqio_vocabs.cache.job.pooled import Parcel, Reply
from seqio_vocabs.cache.job.worker import Worker
from seqio_vocabs.tokenizer.engines.library import use_one_thread


class _SpawnedWorker(multiprocessing.context.SpawnProcess):
    def start(self) -> None:
        """Python would run the user's script again in the new process. Its code travels in the plan's pickle."""
        script = sys.modules["__main__"]
        sys.modules["__main__"] = types.ModuleType("__main__")
        try:
            super().start()
        finally:
            sys.modules["__main__"] = script


class _Spawning(multiprocessing.context.SpawnContext):
    Process = _SpawnedWorker


class Pool(NamedTuple):
    executor: ProcessPoolExecutor
    is_stopped: Any
    messages: str

    def call(self, *question: Any) -> Future[Reply]:
        """Has some worker run `pooled.answer`. A `Parcel` unpickles as its value."""
        return self.executor.submit(pooled.answer, Parcel(question, self.messages))  # type: ignore[arg-type]


class Launcher:
    def __init__(self, workers: Mapping[str, Worker]) -> None:
        """`workers` are this process's own, by their staging folders."""
        use_one_thread()
        if _can_fork():
            # The workers then share one copy of the tokenizer and the compiled code, and needn't load either.
            for worker in workers.values():
                worker.warm_up()
        self._context: Any
        if _can_fork():
            gc.freeze()  # A collection in a worker would write to every object, and so copy all the shared pages.
            self._context, self._worker_for = multiprocessing.get_context("fork"), workers.__getitem__
        else:
            checksums = {folder: shipping.send(worker) for folder, worker in workers.items()}
            self._context, self._worker_for = _Spawning(), functools.partial(shipping.receive, checksums)

    @contextlib.contextmanager
    def pool(self, count: int) -> Iterator[Pool]:
        loggers = {"": logging.root, **logging.root.manager.loggerDict}
        levels = {name: level for name, logger in loggers.items() if (level := getattr(logger, "level", 0))}
        is_stopped = multiprocessing.sharedctypes.RawValue("b")
        with tempfile.TemporaryDirectory(prefix="seqio_vocabs", ignore_cleanup_errors=True) as messages:
            arguments = self._worker_for, is_stopped, messages, levels
            executor = ProcessPoolExecutor(count, self._context, pooled.start, arguments)
            try:
                _start_all(executor, count)
                yield Pool(executor, is_stopped, messages)
            finally:
                is_stopped.value = True
                _shut_down(executor)


def _can_fork() -> bool:
    """A copy of a process with other threads could hang. And no worker should hold TensorFlow unless it needs it."""
    return sys.platform == "linux" and "tensorflow" not in sys.modules and threading.active_count() == 1


def _start_all(executor: ProcessPoolExecutor, count: int) -> None:
    """A pool starts its processes only when it has work. They inherit the mask, so Ctrl-C can't reach them early."""
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
    try:
        for _ in range(count):
            executor.submit(int)
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def _shut_down(executor: ProcessPoolExecutor) -> None:
    """Waits for each worker to end its chunk, or at a second Ctrl-C kills them."""
    try:
        executor.shutdown(cancel_futures=True)
    except KeyboardInterrupt:
        for process in multiprocessing.active_children():
            process.kill()
        raise
