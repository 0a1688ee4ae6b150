"""Starts the worker processes of a job on this machine, and holds what runs in each of them."""

import contextlib
import dataclasses
import functools
import gc
import multiprocessing
import os
import signal
import sys
import threading
import warnings
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future, ProcessPoolExecutor
from typing import Any, NamedTuple

from seqio_vocabs.caching.worker import Worker, Writing
from seqio_vocabs.core import storage
from seqio_vocabs.core.errors import CacheError
from seqio_vocabs.core.silence import closed_stderr
from seqio_vocabs.identity import comparing
from seqio_vocabs.identity.comparing import Settings
from seqio_vocabs.store.staging import Staging
from seqio_vocabs.tokenizer.engines.library import use_one_thread


class CantSendError(Exception):
    """A worker process can't be given the same Task as this process has."""


class StoppedError(Exception):
    """Ends a worker's shard, because the job has failed or was interrupted."""


class Answer(NamedTuple):
    value: Any
    # The texts of the warnings that were raised meanwhile in another process.
    warnings: tuple[str, ...] = ()


# Calls a method of `Jobs` in the pool, and gives its Answer.
Call = Callable[..., Future[Answer]]


@dataclasses.dataclass
class Jobs:
    """What a thread or a process of the pool is asked to do."""

    # By staging folder, the plan and its worker.
    load: Callable[[str], tuple[Writing, Any]]
    # A value in shared memory, which the launcher sets to stop all work.
    is_stopped: Any

    def write_shard(self, folder: str, split: str, number: int, cores: int) -> int:
        """Returns the number of its documents."""
        counts = []

        def report(documents: int) -> None:
            if self.is_stopped.value:
                raise StoppedError
            counts.append(documents)

        report(0)
        self.load(folder)[1].write_shard(split, number, report, cores)
        return sum(counts)

    def encode(self, folder: str, *arguments: Any) -> Any:
        return self.load(folder)[1].encode(*arguments)

    def difference(self, folder: str, code: Settings) -> str | None:
        """What keeps this process from making the same shards as the launcher, whose user's code is `code`."""
        try:
            plan = self.load(folder)[0]
            for path in plan.paths():
                storage.stat(path)
        except (CacheError, OSError) as error:
            return str(getattr(error, "cause", error))
        own = plan.code()
        changed = [name for name in code | own if code.get(name) != own.get(name)]
        return f"{plan} isn't the same in another process: {comparing.listed(changed)}." if changed else None


@contextlib.contextmanager
def started(plans: Mapping[Staging, Writing], jobs: Jobs, count: int) -> Iterator[Call]:
    """A pool of `count` processes that have the plans."""
    use_one_thread()
    if _can_fork():
        # The workers then share one copy of the tokenizer and the compiled code, and needn't load either.
        for staging in plans:
            if isinstance(worker := jobs.load(staging.folder)[1], Worker):
                worker.warm_up()
    if is_forked := _can_fork():
        gc.freeze()  # A collection in a worker would write to every object, and so copy all the shared pages.
    else:
        jobs = dataclasses.replace(jobs, load=_sent(plans))
        os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    pool = ProcessPoolExecutor(count, multiprocessing.get_context("fork" if is_forked else "spawn"), _start, (jobs,))

    def call(*arguments: Any) -> Future[Answer]:
        return pool.submit(_answer, *arguments)

    try:
        if is_forked:
            pool.submit(int).result()  # This forks them all, before the launcher starts any thread.
        else:
            _check_workers(plans, call, count)
        yield call
    finally:
        pool.shutdown(cancel_futures=True)


def _can_fork() -> bool:
    """A copy of a process with other threads could hang. And no worker should hold TensorFlow unless it needs it."""
    return sys.platform == "linux" and "tensorflow" not in sys.modules and threading.active_count() == 1


def _check_workers(plans: Mapping[Staging, Writing], call: Call, count: int) -> None:
    questions = [(staging.folder, plan.code()) for staging, plan in plans.items()]
    # The pool starts a process only when none is idle, so all are asked at once.
    asked = [call("difference", *questions[n % len(questions)]) for n in range(max(count, len(questions)))]
    for future in asked:
        if difference := future.result().value:
            raise CantSendError(difference)


def _sent(plans: Mapping[Staging, Writing]) -> Callable[[str], tuple[Writing, Any]]:
    """Writes the plans to their staging folders, and returns the function with which a new process reads one."""
    from seqio_vocabs.caching import shipping

    try:
        checksums = {staging.folder: shipping.send(plan, staging) for staging, plan in plans.items()}
    except shipping.UnpicklableError as error:
        raise CantSendError(error.cause) from None
    gin = sys.modules.get("gin")
    return functools.partial(_receive, checksums, gin.config_str() if gin else "")


def _receive(checksums: Mapping[str, str], gin_config: str, folder: str) -> tuple[Writing, Any]:
    from seqio_vocabs.caching import shipping

    with closed_stderr():
        loaded = shipping.receive(folder, checksums[folder])
    if "gin" in sys.modules:  # The user's code uses a library that reads its own bindings.
        _bind(gin_config, folder)
    return loaded


@functools.cache
def _bind(gin_config: str, folder: str) -> None:
    """Once for each plan, since loading one may make more of the bound names known."""
    try:
        sys.modules["gin"].parse_config(gin_config, skip_unknown=True)
    except Exception as error:  # It imports the user's modules, which can fail in any way.
        raise CacheError(f"A worker can't read the Gin settings ({error}).") from None


# The rest runs in a worker process.

_jobs: Jobs
# By staging folder, the user's code before it first ran here; None once that has been compared.
_code_at_start: dict[str, Settings | None] = {}


def _start(jobs: Jobs) -> None:
    global _jobs
    _jobs = jobs
    use_one_thread()
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The launcher gets it too, and stops the workers.
    threading.Thread(target=_end_with_launcher, daemon=True).start()


def _end_with_launcher() -> None:
    """A worker of a killed launcher mustn't go on writing, since the next run may have begun."""
    multiprocessing.parent_process().join()  # type: ignore[union-attr]
    os._exit(1)


def _answer(method: str, folder: str, *arguments: Any) -> Answer:
    if method == "difference":
        return Answer(_jobs.difference(folder, *arguments))
    plan = _jobs.load(folder)[0]
    before = _code_at_start[folder] if folder in _code_at_start else plan.code()
    _code_at_start[folder] = None
    with warnings.catch_warnings(record=True) as caught:
        value = getattr(_jobs, method)(folder, *arguments)
    said = [str(warning.message) for warning in caught]
    if before and plan.code() != before:
        said.append(
            f"The code of {plan} keeps state between records, such as a counter or a set of what it has seen. Each "
            "worker process has its own copy of that. If one record's result depends on others, pass --workers 1."
        )
    return Answer(value, tuple(said))
