"""Runs a measurement in a process of its own, and times it."""

import itertools
import json
import os
import re
import statistics
import subprocess
import sys
import time
from pathlib import Path

from tests import samples

WINDOWS = 3
WINDOW_SECONDS = 1.0
_CALL = """
import importlib, json, os, sys
module, function, arguments = json.loads(sys.argv[1])
print(json.dumps(getattr(importlib.import_module(module), function)(*arguments)), flush=True)
os._exit(0)  # Python can hang at its exit while an endless iterator is in a callback.
"""


def in_process(function, *arguments, packages=(), timeout=1800):
    """`function(*arguments)` in a new process, in which the pip requirements `packages` come first."""
    path = os.pathsep.join([*map(_installed, packages), *sys.path])
    call = json.dumps([sys.modules[function.__module__].__spec__.name, function.__name__, arguments], default=str)
    result = subprocess.run(
        [sys.executable, "-c", _CALL, call],
        env=os.environ | {"PYTHONPATH": path},
        capture_output=True,
        text=True,
        timeout=timeout,
    )
    if result.returncode:
        raise RuntimeError(f"{function.__name__}{arguments} failed:\n{result.stderr[-3000:]}")
    print(f"{function.__name__}{arguments[:2]}: {result.stdout.splitlines()[-1][:400]}", file=sys.stderr)
    return json.loads(result.stdout.splitlines()[-1])


def _installed(requirement):
    folder = samples.CACHE / f"{requirement}-py{sys.version_info.minor}"
    if not folder.exists():
        subprocess.run(
            [sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--target", folder, requirement], check=True
        )
    return str(folder)


def rates(steps):
    """Median MB per second and per CPU second, of an endless iterator that gives the bytes of each step."""
    for _ in itertools.islice(steps, 2):
        pass
    windows = []
    for _ in range(WINDOWS):
        start, cpu_start, size = time.perf_counter(), time.process_time(), 0
        while time.perf_counter() - start < WINDOW_SECONDS:
            size += next(steps) / 1e6
        windows.append((size / (time.perf_counter() - start), size / (time.process_time() - cpu_start)))
    return dict(zip(("wall", "cpu"), (round(statistics.median(x), 2) for x in zip(*windows, strict=True)), strict=True))


def cpu_rate(steps):
    """MB per CPU second over all of `steps`."""
    start = time.process_time()
    return round(sum(steps) / 1e6 / (time.process_time() - start), 2)


def peak_gigabytes():
    """Of this process alone. `getrusage` would start at the parent's peak."""
    return round(int(re.search(r"VmHWM:\s+(\d+)", Path("/proc/self/status").read_text())[1]) * 1024 / 1e9, 2)


def table(header, rows):
    return "\n".join(f"| {' | '.join(map(str, row))} |" for row in [header, ["---"] * len(header), *rows])
