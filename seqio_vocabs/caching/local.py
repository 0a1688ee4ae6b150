"""Runs the job on this machine's cores, in the standard library's pool of processes."""

import contextlib
import functools
import logging
import multiprocessing.sharedctypes
import sys
import threading
import warnings
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor, as_completed
from concurrent.futures.process import BrokenProcessPool
from typing import Any, Literal, NamedTuple

import tqdm

from seqio_vocabs.caching import processes
from seqio_vocabs.caching.plan import UNREPEATABLE
from seqio_vocabs.caching.pooled import Answer, Jobs, StoppedError
from seqio_vocabs.caching.processes import Call, CantSendError, Way
from seqio_vocabs.caching.rerunning import spread
from seqio_vocabs.caching.worker import Encoded, Writing
from seqio_vocabs.core.errors import CacheError
from seqio_vocabs.sources.shares import BLOCK_BYTES
from seqio_vocabs.store.staging import Staging
from seqio_vocabs.tokenizer.engines.library import use_one_thread

# The launcher reads at most so many large shards at once for the workers. It couldn't keep more cores busy than that.
_LARGE_SHARDS = 16
# The job gives up once so many pools in a row have lost a worker before they finished any shard.
_FRUITLESS_POOLS = 2
# Of a source that isn't files, the launcher makes the starts of only so many shards again, since each is a whole chunk.
_CHECKED_CHUNKS = 4


class Work(NamedTuple):
    staging_folder: str
    split: str
    shard: int


def list_work(plans: Mapping[Staging, Writing]) -> list[Work]:
    return [
        Work(staging.folder, split, number)
        for staging, plan in plans.items()
        for split, count in plan.shards.items()
        for number in range(count)
    ]


def shards_to_check(plans: Mapping[Staging, Writing]) -> Iterator[Work]:
    for staging, plan in plans.items():
        for split, count in plan.shards.items() if plan.runs_users_code else ():
            numbers = spread(count) if plan.sizes(split) else spread(count, _CHECKED_CHUNKS)
            yield from (Work(staging.folder, split, number) for number in numbers)


def compare_start(worker: Any, work: Work) -> Literal["same", "differs", "random"]:
    """Makes the start of a shard that another process has written, and compares the two.

    That finds what no description of the code shows, such as a library that is set up only in the launcher.
    """

    def made_here() -> list[bytes]:
        with warnings.catch_warnings(action="ignore"):
            logging.disable()
            try:
                return worker.make_start(work.split, work.shard)
            finally:
                logging.disable(logging.NOTSET)

    start = made_here()
    if start == worker.read_start(work.split, work.shard, len(start)):
        return "same"
    return "differs" if start == made_here() else "random"


def run(plans: Mapping[Staging, Writing], workers: int, on_threads: bool = False) -> None:
    """Writes all the shards. One worker, or a job that has next to no data, runs in this process."""
    if workers > 1 and (in_order := {staging: plan for staging, plan in plans.items() if plan.needs_one_process}):
        run(in_order, 1)
        plans = {staging: plan for staging, plan in plans.items() if staging not in in_order}
    if not plans:
        return None
    if workers == 1:
        use_one_thread()
    with contextlib.closing(_Run(plans, workers)) as job:
        if workers > 1 and job.is_divisible and not on_threads:
            try:
                return job.in_processes()
            except CantSendError as error:
                warnings.warn(f"{error} So the job runs on threads of one process, which is slower.", stacklevel=1)
        return job.on_threads()


class _OtherResultsError(CantSendError):
    def __init__(self, plan: Writing, folder: str) -> None:
        super().__init__(f"The code of {plan} gives other results in another process.")
        self.folder = folder


class _Bar(tqdm.tqdm):
    # Its thread would keep the launcher from being forked.
    monitor_interval = 0


class _Run:
    def __init__(self, plans: Mapping[Staging, Writing], workers: int) -> None:
        self._plans, self._workers = plans, workers
        sizes = {(s.folder, split): plan.sizes(split) for s, plan in plans.items() for split in plan.shards}
        # Each shard's bytes of text, where those are known.
        self._sizes = {
            work: shard_sizes[work.shard] if (shard_sizes := sizes[work[:2]]) else None for work in list_work(plans)
        }
        self._left = dict(self._sizes)
        is_alone = workers == 1 or (not self.is_divisible and None not in self._sizes.values())
        loaded = {staging.folder: (plan, plan.worker(staging, is_alone)) for staging, plan in plans.items()}
        self._jobs = Jobs(loaded.__getitem__, multiprocessing.sharedctypes.RawValue("b"))
        # The shards whose starts the launcher is yet to make too, to see that the workers' code acts as its own does.
        self._checked: set[Work] = set()
        self._documents, self._said, self._lock = 0, set[str](), threading.Lock()
        _Bar.set_lock(threading.RLock())  # By default it is a semaphore, which a killed job would leave behind.
        # A log file gets a line now and then, where a terminal redraws one.
        timing = {"mininterval": 0.1 if sys.stderr.isatty() else 30, "miniters": 0, "smoothing": 0}
        self._bar = _Bar(desc="Caching", total=len(self._left), unit="shard", **timing)

    @property
    def is_divisible(self) -> bool:
        return len(self._left) > 1 or any(size and size > BLOCK_BYTES for size in self._left.values())

    def close(self) -> None:
        self._bar.close()

    def on_threads(self) -> None:
        self._checked = set()
        pool = ThreadPoolExecutor(self._workers)
        try:
            self._write(functools.partial(pool.submit, lambda name, *given: Answer(getattr(self._jobs, name)(*given))))
        finally:
            pool.shutdown(cancel_futures=True)

    def in_processes(self) -> None:
        *first_ways, last_way = processes.ways(self._plans, self._jobs)
        for way in first_ways:
            with contextlib.suppress(CantSendError):
                return self._in_pools(way)
        return self._in_pools(last_way)

    def _in_pools(self, way: Way) -> None:
        self._checked = set() if way == "fork" else set(shards_to_check(self._plans))
        try:
            self._in_pool_after_pool(way)
        except _OtherResultsError as error:
            # The pool has ended, so no worker adds a receipt after this.
            Staging(error.folder).forget_receipts()
            self._left |= {work: size for work, size in self._sizes.items() if work.staging_folder == error.folder}
            self._bar.n, self._documents = len(self._sizes) - len(self._left), 0
            raise

    def _check(self, work: Work) -> None:
        plan, worker = self._jobs.load(work.staging_folder)
        # The workers have logged and warned of these records already. The lock holds back other threads' warnings.
        with self._lock:
            verdict = compare_start(worker, work)
        if verdict == "differs":
            raise _OtherResultsError(plan, work.staging_folder)
        if verdict == "random":
            self._warn(f"The code of {plan} gives other results each time that it runs. {UNREPEATABLE}")
            self._checked = {other for other in self._checked if other.staging_folder != work.staging_folder}

    def _in_pool_after_pool(self, way: Way) -> None:
        fruitless = 0
        while True:
            left = len(self._left)
            # A process takes memory and time to start, so there are no more of them than there is work for.
            count = min(self._workers, sum(max((size or 0) // BLOCK_BYTES, 1) for size in self._left.values()))
            try:
                with processes.started(self._plans, self._jobs, count, way) as call:
                    return self._write(call)
            except BrokenProcessPool:
                fruitless = fruitless + 1 if len(self._left) == left else 0
            if fruitless == _FRUITLESS_POOLS:
                raise CacheError(
                    "The worker processes were killed again and again, as when memory runs out or a step crashes.",
                    "Run this again with fewer --workers: finished shards are kept. With --workers 1, a crash shows "
                    "its cause.",
                )
            self._warn("A worker process was killed. New ones are making the shards that weren't finished.")

    def _write(self, call: Call) -> None:
        self._jobs.is_stopped.value = False
        # A worker that had such a shard to itself would still be at it long after the others were done.
        limit = max(sum(filter(None, self._left.values())) / min(2 * self._workers, _LARGE_SHARDS), BLOCK_BYTES)
        large = [work for work, size in self._left.items() if size and size > limit and self._workers > 1]
        with ThreadPoolExecutor(_LARGE_SHARDS) as readers, self._stopping_on_failure():
            self._wait({readers.submit(self._share_out, work, call): work for work in large})
            # Where sizes are unknown, so is what a chunk holds. Threads then share a shard if there are too few.
            threads = -(-self._workers // max(len(self._left), 1))
            self._wait({call("write_shard", *w, threads if size is None else 1): w for w, size in self._left.items()})

    @contextlib.contextmanager
    def _stopping_on_failure(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            self._jobs.is_stopped.value = True
            raise

    def _share_out(self, work: Work, call: Call) -> Answer:
        """Reads and writes a large shard here, and has all the workers tokenize its chunks."""

        def submit(*arguments: Any) -> Callable[[], Encoded]:
            future = call("encode", work.staging_folder, *arguments)
            return lambda: self._taken(future)

        def report(documents: int) -> None:
            if self._jobs.is_stopped.value:
                raise StoppedError
            self._advance(documents)

        self._jobs.load(work.staging_folder)[1].write_shard(work.split, work.shard, report, self._workers, submit)
        return Answer(0)

    def _wait(self, futures: Mapping[Future[Answer], Work]) -> None:
        for future in as_completed(futures):
            self._advance(self._taken(future), shards=1)
            del self._left[futures[future]]
            if futures[future] in self._checked:
                self._check(futures[future])

    def _taken(self, future: Future[Answer]) -> Any:
        value, said, log = future.result()
        for record in log:
            logging.getLogger(record.name).handle(record)
        for text in said:
            self._warn(text)
        return value

    def _warn(self, text: str) -> None:
        with self._lock:
            if text not in self._said:
                self._said.add(text)
                warnings.warn(text, stacklevel=1)

    def _advance(self, documents: int, shards: int = 0) -> None:
        with self._lock:
            self._documents += documents
            self._bar.set_postfix_str(f"{self._documents:,} documents", refresh=False)
            self._bar.update(shards)
