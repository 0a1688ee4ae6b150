"""What runs in the threads or the processes of a job on this machine."""

import dataclasses
import functools
import importlib
import logging
import logging.handlers
import multiprocessing
import os
import pickle
import queue
import shutil
import signal
import sys
import threading
import uuid
import warnings
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from seqio_vocabs.caching.worker import Writing
from seqio_vocabs.core import storage
from seqio_vocabs.core.errors import CacheError
from seqio_vocabs.core.silence import closed_stderr
from seqio_vocabs.identity import comparing
from seqio_vocabs.identity.comparing import Settings
from seqio_vocabs.tokenizer.engines.library import use_one_thread

# A pipe takes a message of this size in one piece.
_SMALL_BYTES = 2048


class StoppedError(Exception):
    """Ends a worker's shard, because the job has failed or was interrupted."""


class Answer(NamedTuple):
    value: Any
    # What was warned of and logged meanwhile, in another process.
    warnings: tuple[str, ...] = ()
    log: tuple[logging.LogRecord, ...] = ()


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
        return self.load(folder)[1].encode_shared(*arguments)

    def difference(self, folder: str, code: Settings) -> str | None:
        """What keeps this process from making the same shards as the launcher, whose user's code is `code`."""
        try:
            plan = self.load(folder)[0]
            for path in plan.paths():
                storage.stat(path)
        except (CacheError, OSError) as error:
            return str(getattr(error, "cause", error))
        # A description may name more than the code uses, and a copy of the code leaves that out.
        changed = [name for name, value in plan.code().items() if code.get(name, value) != value]
        return f"{plan} isn't the same in another process: {comparing.listed(changed)}." if changed else None


@dataclasses.dataclass
class Message:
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


@dataclasses.dataclass
class Sent:
    """The plans as a new process gets them. Calling this with a staging folder loads one."""

    # By staging folder: the checksum of the plan's pickle, and the user's modules to import first.
    plans: Mapping[str, tuple[str, Collection[str]]]
    gin_config: str

    def __call__(self, folder: str) -> tuple[Writing, Any]:
        checksum, modules = self.plans[folder]
        return _load(folder, checksum, tuple(sorted(modules)), self.gin_config)


@functools.lru_cache(8)
def _load(folder: str, checksum: str, modules: tuple[str, ...], gin_config: str) -> tuple[Writing, Any]:
    from seqio_vocabs.caching import shipping

    try:
        with closed_stderr():
            for name in modules:
                importlib.import_module(name)
            loaded = shipping.receive(folder, checksum)
            if "gin" in sys.modules:  # The user's code, or a library that it uses, reads its own bindings.
                sys.modules["gin"].parse_config(gin_config, skip_unknown=True)
    except CacheError:
        raise
    except Exception as error:  # The user's modules can fail in any way.
        raise CacheError(f"A worker can't load the modules and the Gin settings ({error}).") from None
    return loaded


# The rest runs in a worker process.

_jobs: Jobs
_messages: str
_log: queue.SimpleQueue[logging.LogRecord] = queue.SimpleQueue()


def start(jobs: Jobs, messages: str, log_levels: Mapping[str, int]) -> None:
    global _jobs, _messages
    _jobs, _messages = jobs, messages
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


def answer(question: tuple[Any, ...]) -> Message:
    """Calls a method of `Jobs`. `question` is its name, a staging folder, and the other arguments."""
    method, *arguments = question
    if method == "difference":
        return Message(Answer(_jobs.difference(*arguments)), _messages)
    with warnings.catch_warnings(record=True) as caught:
        value = getattr(_jobs, method)(*arguments)
    said = tuple(str(warning.message) for warning in caught)
    return Message(Answer(value, said, tuple(_log.get() for _ in range(_log.qsize()))), _messages)
