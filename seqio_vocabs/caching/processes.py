"""Starts the worker processes of a job on this machine."""

import contextlib
import dataclasses
import gc
import logging
import multiprocessing
import multiprocessing.context
import signal
import sys
import tempfile
import threading
import types
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future, ProcessPoolExecutor
from typing import Any, Literal

from seqio_vocabs.caching import pooled
from seqio_vocabs.caching.pooled import Answer, Jobs, Message, Sent
from seqio_vocabs.caching.worker import Worker, Writing
from seqio_vocabs.store.staging import Staging
from seqio_vocabs.tokenizer.engines.library import use_one_thread

# How workers get a Task: as forks of the launcher, by a copy of the user's code, or by importing the user's modules.
# A module that registers Tasks loads TensorFlow, so the copy is tried first.
Way = Literal["fork", "copy", "import"]
# Calls a method of `Jobs` in the pool.
Call = Callable[..., Future[Answer]]


class CantSendError(Exception):
    """In this way, a worker process doesn't get the same Task as the launcher has."""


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


def ways(plans: Mapping[Staging, Writing], jobs: Jobs) -> list[Way]:
    """Those to try, in order."""
    use_one_thread()
    if _can_fork():
        # The workers then share one copy of the tokenizer and the compiled code, and needn't load either.
        for staging in plans:
            if isinstance(worker := jobs.load(staging.folder)[1], Worker):
                worker.warm_up()
    return ["fork"] if _can_fork() else ["copy", "import"]


def _can_fork() -> bool:
    """A copy of a process with other threads could hang. And no worker should hold TensorFlow unless it needs it."""
    return sys.platform == "linux" and "tensorflow" not in sys.modules and threading.active_count() == 1


@contextlib.contextmanager
def started(plans: Mapping[Staging, Writing], jobs: Jobs, count: int, way: Way) -> Iterator[Call]:
    """A pool of `count` processes that have the plans."""
    if way == "fork":
        gc.freeze()  # A collection in a worker would write to every object, and so copy all the shared pages.
    else:
        jobs = dataclasses.replace(jobs, load=_sent(plans, way))
    loggers = {"": logging.root, **logging.root.manager.loggerDict}
    levels = {name: level for name, logger in loggers.items() if (level := getattr(logger, "level", 0))}
    context = multiprocessing.get_context("fork") if way == "fork" else _Spawning()
    with tempfile.TemporaryDirectory(prefix="seqio_vocabs", ignore_cleanup_errors=True) as messages:
        pool: Any = ProcessPoolExecutor(count, context, pooled.start, (jobs, messages, levels))

        def call(*question: Any) -> Future[Answer]:
            return pool.submit(pooled.answer, Message(question, messages))

        try:
            if way == "fork":
                pool.submit(int).result()  # This forks them all, before the launcher starts any thread.
            else:
                _check_workers(plans, call, count)
            yield call
        finally:
            _shut_down(pool)


def _shut_down(pool: ProcessPoolExecutor) -> None:
    """Waits for each worker to end its chunk, or at a second Ctrl-C kills them."""
    try:
        pool.shutdown(cancel_futures=True)
    except KeyboardInterrupt:
        for process in multiprocessing.active_children():
            process.kill()
        raise


def _check_workers(plans: Mapping[Staging, Writing], call: Call, count: int) -> None:
    questions = [(staging.folder, plan.code()) for staging, plan in plans.items()]
    # The new processes inherit this mask, so Ctrl-C doesn't reach them while they start.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
    try:
        # The pool starts a process only when none is idle, so all are asked at once.
        asked = [call("difference", *questions[n % len(questions)]) for n in range(max(count, len(questions)))]
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    for future in asked:
        if difference := future.result().value:
            raise CantSendError(difference)


def _sent(plans: Mapping[Staging, Writing], way: Way) -> Sent:
    """Writes the plans to their staging folders."""
    from seqio_vocabs.caching import shipping

    sent = {}
    for staging, plan in plans.items():
        try:
            data, modules, doubt = shipping.pickled(plan, copies_code=way == "copy")
        except shipping.UnpicklableError as error:
            raise CantSendError(error.cause) from None
        if way == "copy" and doubt:
            raise CantSendError(doubt)
        sent[staging.folder] = shipping.send(data, staging), modules - {"__main__"} if way == "import" else set()
    gin = sys.modules.get("gin")
    return Sent(sent, gin.config_str() if gin else "")
