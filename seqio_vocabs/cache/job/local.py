"""Runs the job on this machine's cores."""

import contextlib
import logging
import sys
import threading
import warnings
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor, as_completed
from typing import Any, NamedTuple

import tqdm

from seqio_vocabs.cache.job import processes
from seqio_vocabs.cache.job.plan import Plan
from seqio_vocabs.cache.job.pooled import Reply, StoppedError
from seqio_vocabs.cache.job.worker import EncodedChunk, Worker
from seqio_vocabs.cache.store.lock import check_leases
from seqio_vocabs.cache.store.staging import Staging
from seqio_vocabs.core.errors import CacheError
from seqio_vocabs.sources.shares import BLOCK_BYTES
from seqio_vocabs.tokenizer.engines.library import use_one_thread

# The launcher reads at most so many large shards at once for the workers. It couldn't keep more cores busy than that.
_LARGE_SHARDS = 16
# The job gives up once so many pools in a row have lost a worker before they finished any shard.
_FRUITLESS_POOLS = 2


class Work(NamedTuple):
    staging_folder: str
    split: str
    shard: int


def list_work(plans: Mapping[Staging, Plan]) -> dict[Work, int | None]:
    """Each shard, with its bytes of text where those are known."""
    return {
        Work(staging.folder, name, number): size
        for staging, plan in plans.items()
        for name, split in plan.splits.items()
        for number, size in enumerate(plan.shard_sizes(name) or [None] * split.shards)
    }


def run(plans: Mapping[Staging, Plan], cores: int) -> None:
    """Writes all the shards. With one core, or next to no data, that happens in this process."""
    in_order = {staging: plan for staging, plan in plans.items() if plan.needs_one_process}
    others = {staging: plan for staging, plan in plans.items() if not plan.needs_one_process}
    for some_plans, usable_cores in (in_order, 1), (others, cores):
        if some_plans:
            with contextlib.closing(_Job(some_plans, usable_cores)) as job:
                job.run()


class _Bar(tqdm.tqdm):
    # Its thread would keep the launcher from being forked.
    monitor_interval = 0


class _Job:
    def __init__(self, plans: Mapping[Staging, Plan], cores: int) -> None:
        self._left = list_work(plans)
        sizes = list(self._left.values())
        is_tiny = len(sizes) == 1 and sizes[0] is not None and sizes[0] <= BLOCK_BYTES
        self._cores = 1 if is_tiny else cores
        self._workers = {x.folder: Worker(plan, x, is_alone=self._cores == 1) for x, plan in plans.items()}
        self._documents, self._said, self._lock = 0, set[str](), threading.Lock()
        _Bar.set_lock(threading.RLock())  # By default it is a semaphore, which a killed job would leave behind.
        # A log file gets a line now and then, where a terminal redraws one.
        timing = {"mininterval": 0.1 if sys.stderr.isatty() else 30, "miniters": 0, "smoothing": 0}
        self._bar = _Bar(desc="Caching", total=len(self._left), unit="shard", **timing)
        if cores == 1:
            use_one_thread()

    def close(self) -> None:
        self._bar.close()

    def run(self) -> None:
        # Other processes can't help with a lone shard of unknown size, but this one's threads can.
        if self._cores == 1 or list(self._left.values()) == [None]:
            for folder, split, number in self._left:
                self._workers[folder].write_shard(split, number, self._advance, self._cores)
                self._advance(0, shards=1)
        else:
            self._in_pool_after_pool(processes.Launcher(self._workers))

    def _in_pool_after_pool(self, launcher: processes.Launcher) -> None:
        fruitless = 0
        while True:
            left = len(self._left)
            # A process takes memory and time to start, so there are no more of them than there is work for.
            count = min(self._cores, sum(max((size or 0) // BLOCK_BYTES, 1) for size in self._left.values()))
            try:
                with ThreadPoolExecutor(_LARGE_SHARDS) as readers, launcher.pool(count) as pool:
                    return self._write(pool, readers)
            except processes.KilledError:
                fruitless = fruitless + 1 if len(self._left) == left else 0
            if fruitless == _FRUITLESS_POOLS:
                raise CacheError(
                    "The worker processes were killed again and again, as when memory runs out or a step crashes.",
                    "Run this again with fewer --workers: finished shards are kept. With --workers 1, a crash shows "
                    "its cause.",
                )
            self._warn("A worker process was killed. New ones are making the shards that weren't finished.")

    def _write(self, pool: processes.Pool, readers: ThreadPoolExecutor) -> None:
        # A worker that had a large shard to itself would still be at it long after the others were done.
        limit = max(sum(filter(None, self._left.values())) / min(2 * self._cores, _LARGE_SHARDS), BLOCK_BYTES)
        large = [work for work, size in self._left.items() if size and size > limit]
        self._wait({readers.submit(self._share_out, work, pool): work for work in large})
        # Where sizes are unknown, so is what a chunk holds. Threads then share a shard if there are too few.
        threads = -(-self._cores // max(len(self._left), 1))
        self._wait({pool.call("write_shard", *x, threads if size is None else 1): x for x, size in self._left.items()})

    def _share_out(self, work: Work, pool: processes.Pool) -> Reply:
        """Reads and writes a large shard here, and has all the workers tokenize its chunks."""

        def submit(*arguments: Any) -> Callable[[], EncodedChunk]:
            future = pool.call("encode", work.staging_folder, *arguments)
            return lambda: self._taken(future)

        def report(documents: int) -> None:
            if pool.is_stopped:
                raise StoppedError
            self._advance(documents)

        self._workers[work.staging_folder].write_shard(work.split, work.shard, report, self._cores, submit)
        return Reply(0)

    def _wait(self, futures: Mapping[Future[Reply], Work]) -> None:
        for future in as_completed(futures):
            self._advance(self._taken(future), shards=1)
            del self._left[futures[future]]

    def _taken(self, future: Future[Reply]) -> Any:
        answer = future.result()
        for record in answer.log:
            logging.getLogger(record.name).handle(record)
        for text in answer.warnings:
            self._warn(text)
        return answer.value

    def _warn(self, text: str) -> None:
        with self._lock:
            if text not in self._said:
                self._said.add(text)
                warnings.warn(text, stacklevel=1)

    def _advance(self, documents: int, shards: int = 0) -> None:
        check_leases()
        with self._lock:
            self._documents += documents
            self._bar.set_postfix_str(f"{self._documents:,} documents", refresh=False)
            self._bar.update(shards)
