"""Runs a measurement in a process of its own, and times it."""

import contextlib
import importlib
import json
import multiprocessing
import multiprocessing.util
import os
import pickle
import re
import resource
import select
import statistics
import subprocess
import sys
import tempfile
import time
import traceback
from pathlib import Path

import psutil

_SMALL_PASSES = 3
_CALL = """
import importlib, json, os, sys
module, function, arguments = json.loads(sys.argv[1])
print(json.dumps(getattr(importlib.import_module(module), function)(*arguments)), flush=True)
os._exit(0)  # Python can hang at its exit while an endless iterator is in a callback.
"""


def _log(function, arguments, result, start):
    names = " ".join(Path(str(argument)).name for argument in arguments[:3])[:60]
    print(f"{time.perf_counter() - start:5.1f} s {function.__name__} {names}: {result!s:.200}", file=sys.stderr)


def in_process(function, *arguments, first_on_path=None, timeout=1800, **environment):
    """`function(*arguments)` in a new Python. Both the arguments and the result go through JSON."""
    start, path = time.perf_counter(), os.pathsep.join(map(str, filter(None, [first_on_path, *sys.path])))
    call = json.dumps([sys.modules[function.__module__].__spec__.name, function.__name__, arguments], default=str)
    result = subprocess.run(
        [sys.executable, "-c", _CALL, call],
        env=os.environ | {"PYTHONPATH": path} | environment,
        capture_output=True,
        text=True,
        timeout=timeout,
    )
    if result.returncode:
        raise RuntimeError(f"{function.__name__}{arguments} failed:\n{result.stderr[-3000:]}")
    _log(function, arguments, last := result.stdout.splitlines()[-1], start)
    return json.loads(last)


def command(*words, cores=None, cwd=None):
    """Runs a program on so many cores. Gives its seconds with its children's, its output, and a child's peak memory."""
    start, before, peak = time.perf_counter(), resource.getrusage(resource.RUSAGE_CHILDREN), 0.0
    pinned = ["taskset", "-c", ",".join(map(str, sorted(os.sched_getaffinity(0))[:cores]))]
    with tempfile.TemporaryFile("w+") as output, tempfile.TemporaryFile("w+") as messages:
        process = subprocess.Popen([*pinned, *map(str, words)], stdout=output, stderr=messages, cwd=cwd)
        with open(os.pidfd_open(process.pid)) as ended:
            while not select.select([ended], [], [], 0.5)[0]:
                with contextlib.suppress(psutil.Error, OSError, TypeError):  # A child may just have ended.
                    peak = max([peak, *(gigabytes(process=c.pid) for c in psutil.Process(process.pid).children())])
        status, wall, after = process.wait(), time.perf_counter() - start, resource.getrusage(resource.RUSAGE_CHILDREN)
        output.seek(0), messages.seek(0)
        if status:
            raise RuntimeError(f"{words} failed:\n{messages.read()[-3000:]}")
        cpu = after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime
        print(f"{wall:5.1f} s, {cpu:5.1f} s of CPU time: {' '.join(map(str, words[-3:]))}", file=sys.stderr)
        return {"wall": wall, "cpu": cpu, "worker GB": peak, "output": output.read()}


def forked(function, *arguments, checkout=None):
    """The same in a copy of a process that has imported SeqIO and the tests' tools, and done nothing else.

    That saves most of the time, but its memory isn't comparable. With `checkout`, `seqio_vocabs` is that folder's.
    """
    start, context = time.perf_counter(), multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["seqio", "huggingface_hub", "pytest"])
    with tempfile.TemporaryDirectory() as folder:
        log, answer = Path(folder, "log"), Path(folder, "answer")
        # Unpickling imports `seqio_vocabs`, so it has to wait until the checkout is on the path.
        process = context.Process(target=_answer, args=(pickle.dumps((function, arguments)), checkout, log, answer))
        process.start()
        process.join()
        if not answer.exists():
            raise RuntimeError(f"{function.__name__}{arguments} failed:\n{log.read_text()[-3000:]}")
        _log(function, arguments, result := answer.read_text(), start)
    return json.loads(result)


def _answer(call, checkout, log, answer):
    with log.open("w") as file:
        for stream in 1, 2:
            os.dup2(file.fileno(), stream)
    try:
        if checkout:
            # The checkout has tests too, and these are the ones that are meant.
            importlib.import_module("tests")
            sys.path.insert(0, str(checkout))
            assert Path(importlib.import_module("seqio_vocabs").__file__).is_relative_to(checkout)
        function, arguments = pickle.loads(call)
        answer.write_text(json.dumps(function(*arguments)))
    except BaseException:
        traceback.print_exc()
    sys.stderr.flush()
    multiprocessing.util._exit_function()  # Gives back the semaphore of a progress bar.
    os._exit(0)


def median_of(count, measure):
    """Each figure's median over `count` calls, for what is over too soon to be steady."""
    results = [measure() for _ in range(count)]
    return {name: statistics.median(result[name] for result in results) for name in results[0]}


@contextlib.contextmanager
def timed():
    """Gives a dict, which afterwards holds the seconds by the clock and those of all threads' CPU time."""
    seconds, wall, cpu = {}, time.perf_counter(), time.process_time()
    yield seconds
    seconds.update(wall=time.perf_counter() - wall, cpu=time.process_time() - cpu)


def fixed_cost(time_small_pass):
    """The least of a few passes over next to no data. One that stalls or compiles would flatter the rate."""
    passes = [time_small_pass() for _ in range(_SMALL_PASSES)]
    return {clock: min(seconds[clock] for seconds in passes) for clock in passes[0]}


def rates(amount, seconds, fixed=None):
    """Millions a second by each clock, once the `fixed_cost` is taken off."""
    if fixed and any(seconds[clock] <= fixed[clock] for clock in seconds):
        raise RuntimeError(f"The corpus took {seconds}, and next to no data {fixed}. Measure on a larger corpus.")
    return {clock: round(amount / 1e6 / (seconds[clock] - (fixed[clock] if fixed else 0)), 2) for clock in seconds}


def gigabytes(kind="VmHWM", process="self"):
    """By default this process's peak. `getrusage` would start at the parent's."""
    return round(int(re.search(rf"{kind}:\s+(\d+)", Path(f"/proc/{process}/status").read_text())[1]) * 1024 / 1e9, 2)


def table(header, rows):
    return "\n".join(f"| {' | '.join(map(str, row))} |" for row in [header, ["---"] * len(header), *rows])
