"""Starts the worker processes of a job on this machine.

A worker is a fork of the launcher where that is safe. Otherwise it is a new process, which gets a copy of the plan as
a cluster's workers do.

Each worker has a pipe of its own, and they share no lock. The standard library's pools do share one, and wait for ever
if a worker is killed while it holds that.
"""

import contextlib
import functools
import gc
import logging
import multiprocessing
import multiprocessing.context
import multiprocessing.resource_tracker
import queue
import signal
import sys
import threading
import types
from collections.abc import Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

from seqio_vocabs.cache.job import pooled, shipping
from seqio_vocabs.cache.job.pooled import Reply, StoppedError
from seqio_vocabs.cache.job.worker import Worker
from seqio_vocabs.tokenizer.engines.library import use_one_thread


class KilledError(Exception):
    """A worker process has ended without an answer."""


class _SpawnedWorker(multiprocessing.context.SpawnProcess):
    def start(self) -> None:
        """Python would run the user's script again in the new process. Its code travels in the plan's pickle."""
        script = sys.modules["__main__"]
        sys.modules["__main__"] = types.ModuleType("__main__")
        try:
            super().start()
        finally:
            sys.modules["__main__"] = script


class _Member(NamedTuple):
    process: multiprocessing.process.BaseProcess
    pipe: Connection


class Pool:
    """Worker processes, and for each a thread that waits for its answers."""

    def __init__(self, members: list[_Member]) -> None:
        self.is_stopped = False
        self.threads, self._idle = ThreadPoolExecutor(len(members)), queue.SimpleQueue[_Member]()
        for member in members:
            self._idle.put(member)

    def call(self, *question: Any) -> Future[Reply]:
        """Has some worker run `pooled.answer`."""
        try:
            return self.threads.submit(self._ask, question)
        except RuntimeError:  # The pool has been shut down.
            raise StoppedError from None

    def _ask(self, question: tuple[Any, ...]) -> Reply:
        member = self._idle.get()
        try:
            member.pipe.send(question)
            # A process that the user's step has started may keep a killed worker's end of the pipe open.
            while not member.pipe.poll(1):
                if not member.process.is_alive():
                    raise KilledError
            reply = member.pipe.recv()
        except (EOFError, OSError):
            raise KilledError from None
        finally:
            self._idle.put(member)
        if isinstance(reply, BaseException):
            raise reply
        return reply


class Launcher:
    def __init__(self, workers: Mapping[str, Worker]) -> None:
        """`workers` are this process's own, by their staging folders."""
        use_one_thread()
        if _can_fork():
            # The workers then share one copy of the tokenizer and the compiled code, and needn't load either.
            for worker in workers.values():
                worker.warm_up()
        self._process_class: Any
        if _can_fork():
            gc.freeze()  # A collection in a worker would write to every object, and so copy all the shared pages.
            self._process_class, self._worker_for = multiprocessing.context.ForkProcess, workers.__getitem__
        else:
            checksums = {folder: shipping.send(worker) for folder, worker in workers.items()}
            self._process_class, self._worker_for = _SpawnedWorker, functools.partial(shipping.receive, checksums)
            multiprocessing.resource_tracker.ensure_running()  # Starting it later would unblock Ctrl-C.

    @contextlib.contextmanager
    def pool(self, count: int) -> Iterator[Pool]:
        """At the end the workers are killed. A shard counts only once it is whole, so that is safe at any time."""
        members: list[_Member] = []
        pool = None
        try:
            members.extend(self._start() for _ in range(count))
            yield (pool := Pool(members))
        finally:
            for member in members:
                member.process.kill()
            if pool:
                pool.is_stopped = True
                pool.threads.shutdown(cancel_futures=True)
            for member in members:
                member.process.join()
                member.pipe.close()

    def _start(self) -> _Member:
        loggers = {"": logging.root, **logging.root.manager.loggerDict}
        levels = {name: level for name, logger in loggers.items() if (level := getattr(logger, "level", 0))}
        ours, theirs = multiprocessing.Pipe()
        process = self._process_class(target=pooled.serve, args=(theirs, self._worker_for, levels))
        # The worker inherits the mask, so Ctrl-C can't reach it early.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
        try:
            process.start()
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
            theirs.close()
        return _Member(process, ours)


def _can_fork() -> bool:
    """A copy of a process with other threads could hang. And no worker should hold TensorFlow unless it needs it."""
    return sys.platform == "linux" and "tensorflow" not in sys.modules and threading.active_count() == 1
