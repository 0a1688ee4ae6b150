"""What runs in the worker processes of a job on this machine."""

import dataclasses
import logging
import logging.handlers
import multiprocessing
import os
import pickle
import queue
import shutil
import signal
import threading
import uuid
import warnings
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from seqio_vocabs.cache.job.worker import Worker
from seqio_vocabs.core.silence import closed_stderr
from seqio_vocabs.tokenizer.engines.library import use_one_thread

# A pipe takes a message of this size in one piece.
_SMALL_BYTES = 2048


class StoppedError(Exception):
    """Ends a worker's shard, because the job has failed or was interrupted."""


class Reply(NamedTuple):
    value: Any
    # What was warned of and logged meanwhile, in another process.
    warnings: tuple[str, ...] = ()
    log: tuple[logging.LogRecord, ...] = ()


@dataclasses.dataclass
class Parcel:
    """Unpickles as `value`, which travels through a file in `folder` if it is large.

    The pool hangs if a worker is killed while a large message is halfway through its pipe.
    """

    value: Any
    folder: str

    def __reduce__(self) -> tuple[Any, ...]:
        if len(data := pickle.dumps(self.value, pickle.HIGHEST_PROTOCOL)) <= _SMALL_BYTES:
            return pickle.loads, (data,)
        (path := Path(self.folder, uuid.uuid4().hex)).write_bytes(data)
        return _take_file, (str(path),)


def _take_file(path: str) -> Any:
    data = Path(path).read_bytes()
    os.remove(path)
    return pickle.loads(data)


# By a plan's staging folder, its worker.
_worker_for: Callable[[str], Worker]
# A value in shared memory, which the launcher sets to stop all work.
_is_stopped: Any
_messages: str
_log: queue.SimpleQueue[logging.LogRecord] = queue.SimpleQueue()


def start(worker_for: Callable[[str], Worker], is_stopped: Any, messages: str, log_levels: Mapping[str, int]) -> None:
    global _worker_for, _is_stopped, _messages
    _worker_for, _is_stopped, _messages = worker_for, is_stopped, messages
    use_one_thread()
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The launcher gets it too, and stops the workers.
    threading.Thread(target=_end_with_launcher, daemon=True).start()
    # The launcher's handlers get the records.
    logging.root.handlers[:] = [logging.handlers.QueueHandler(_log)]
    for name, level in log_levels.items():
        logging.getLogger(name).setLevel(level)


def _end_with_launcher() -> None:
    """A worker of a killed launcher mustn't go on writing, since the next run may have begun."""
    multiprocessing.parent_process().join()  # type: ignore[union-attr]
    shutil.rmtree(_messages, ignore_errors=True)
    os._exit(1)


def answer(question: tuple[Any, ...]) -> Parcel:
    """`question` is "write_shard" or "encode", a staging folder, and the other arguments."""
    method, folder, *arguments = question
    with closed_stderr():  # Loading a plan may load TensorFlow, which is noisy.
        worker = _worker_for(folder)
    with warnings.catch_warnings(record=True) as caught:
        value = _write_shard(worker, *arguments) if method == "write_shard" else worker.encode_shared(*arguments)
    said = tuple(str(warning.message) for warning in caught)
    return Parcel(Reply(value, said, tuple(_log.get() for _ in range(_log.qsize()))), _messages)


def _write_shard(worker: Worker, split: str, number: int, cores: int) -> int:
    """Returns the number of its documents."""
    counts = []

    def report(documents: int) -> None:
        if _is_stopped.value:
            raise StoppedError
        counts.append(documents)

    report(0)
    worker.write_shard(split, number, report, cores)
    return sum(counts)
