"""What runs in the worker processes of a job on this machine."""

import contextlib
import logging
import logging.handlers
import multiprocessing
import os
import pickle
import queue
import signal
import threading
import traceback
import warnings
from collections.abc import Callable, Mapping
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

from seqio_vocabs.cache.job.worker import Worker
from seqio_vocabs.core.silence import closed_stderr
from seqio_vocabs.tokenizer.engines.library import use_one_thread


class StoppedError(Exception):
    """Ends a shard that the launcher is writing, because the job has failed or was interrupted."""


class Reply(NamedTuple):
    value: Any
    # What was warned of and logged meanwhile, in another process.
    warnings: tuple[str, ...] = ()
    log: tuple[logging.LogRecord, ...] = ()


_log: queue.SimpleQueue[logging.LogRecord] = queue.SimpleQueue()


def serve(pipe: Connection, worker_for: Callable[[str], Worker], log_levels: Mapping[str, int]) -> None:
    """Answers the launcher until it is killed. `worker_for` takes a plan's staging folder."""
    use_one_thread()
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The launcher gets it too, and stops the workers.
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    threading.Thread(target=_end_with_launcher, daemon=True).start()
    # The launcher's handlers get the records.
    logging.root.handlers[:] = [logging.handlers.QueueHandler(_log)]
    for name, level in log_levels.items():
        logging.getLogger(name).setLevel(level)
    with contextlib.suppress(EOFError, OSError):
        while True:
            question = pipe.recv()
            try:
                reply: Reply | BaseException = answer(worker_for, *question)
            except BaseException as error:
                reply = _portable(error)
            pipe.send(reply)


def _end_with_launcher() -> None:
    """A worker of a killed launcher mustn't go on writing, since the next run may have begun."""
    multiprocessing.parent_process().join()  # type: ignore[union-attr]
    os._exit(1)


def _portable(error: BaseException) -> BaseException:
    """A copy of the error that the launcher can unpickle, with this process's traceback as a note."""
    try:
        copy = pickle.loads(pickle.dumps(error))
    except Exception:  # An object may refuse in any way.
        copy = RuntimeError(repr(error))
    copy.add_note(f"In a worker process:\n{''.join(traceback.format_exception(error))}")
    return copy


def answer(worker_for: Callable[[str], Worker], method: str, folder: str, *arguments: Any) -> Reply:
    """`method` is "write_shard" or "encode"."""
    with closed_stderr():  # Loading a plan may load TensorFlow, which is noisy.
        worker = worker_for(folder)
    with warnings.catch_warnings(record=True) as caught:
        value = _write_shard(worker, *arguments) if method == "write_shard" else worker.encode_shared(*arguments)
    said = tuple(str(warning.message) for warning in caught)
    return Reply(value, said, tuple(_log.get() for _ in range(_log.qsize())))


def _write_shard(worker: Worker, split: str, number: int, cores: int) -> int:
    """Returns the number of its documents."""
    counts: list[int] = []
    worker.write_shard(split, number, counts.append, cores)
    return sum(counts)
