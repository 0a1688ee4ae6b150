"""`pytest --workers=N` collects once, and runs the tests in forks of that process.

Importing TensorFlow takes over ten seconds, and a process keeps every table and graph that it makes. A fork starts with
the imports done, so a worker that has grown can end and be replaced at no cost. pytest-xdist's workers can't.

Tests are handed out in groups: those with the same `xdist_group`, or else those of one file. A group with a test that
is marked `own_process` gets a new worker, which ends with it.
"""

import atexit
import collections
import gc
import multiprocessing.connection
import os
import signal
import sys
import tempfile
import traceback
import warnings

import psutil
import pytest

# A worker above this size takes no further group. It includes about 1 GB that all workers share.
MAX_WORKER_BYTES = 2000 << 20


def pytest_addoption(parser):
    parser.addoption("--workers", type=int, default=0, help="run the tests in this many forked processes at a time")


def pytest_configure(config):
    config.addinivalue_line("markers", "own_process: with --workers, its group runs in a process that then ends")
    if config.getoption("workers"):
        config.pluginmanager.register(Scheduler(), "scheduler")


def _needs_own_process(group):
    return any(item.get_closest_marker("own_process") for item in group)


def _groups(items):
    """Files come first, then the named groups from large to small, so that the workers finish together."""
    files, named = collections.defaultdict(list), collections.defaultdict(list)
    for item in items:
        mark = item.get_closest_marker("xdist_group")
        (named[mark.args[0]] if mark else files[item.path]).append(item)
    return [*files.values(), *sorted(named.values(), key=lambda group: (_needs_own_process(group), -len(group)))]


def _tensorflow_has_started():
    context = sys.modules.get("tensorflow.python.eager.context")
    return bool(context and context.context_safe() and context.context_safe()._initialized)


class Scheduler:
    """In the first process: starts workers, hands out the groups, and passes the reports on to pytest."""

    def __init__(self):
        self.started_tensorflow = None
        self.running = {}  # By its connection, each worker's process id and the tests that it has yet to finish.

    def pytest_collectreport(self, report):
        if self.started_tensorflow is None and _tensorflow_has_started():
            self.started_tensorflow = report.nodeid

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtestloop(self, session):
        if session.testsfailed or session.config.option.collectonly:
            return None
        if self.started_tensorflow is not None:
            raise pytest.UsageError(
                f"{self.started_tensorflow} runs a TensorFlow op when it is imported, and TensorFlow's threads don't "
                "survive a fork. Make its tensors inside a test or a fixture."
            )
        self.session, self.config = session, session.config
        self.waiting = collections.deque(_groups(session.items))
        self.numbers = {item: number for number, item in enumerate(session.items)}
        self.config._tmp_path_factory.getbasetemp()  # Made now, so that the workers share it.
        gc.freeze()
        try:
            while self.waiting or self.running:
                while self.waiting and len(self.running) < self.config.getoption("workers"):
                    self._start(self.waiting.popleft())
                for connection in multiprocessing.connection.wait(self.running, timeout=1):
                    self._receive(connection)
                self._replace_ended_workers()
                if session.shouldfail or session.shouldstop:
                    raise session.Failed(session.shouldfail or session.shouldstop)
        finally:
            for pid, _ in self.running.values():
                os.kill(pid, signal.SIGKILL)
                os.waitpid(pid, 0)
        return True

    def _start(self, group):
        ours, theirs = multiprocessing.connection.Pipe()
        sys.stdout.flush()
        if pid := os.fork():
            theirs.close()
            self.running[ours] = pid, collections.deque(group)
            return
        try:
            for connection in ours, *self.running:
                connection.close()
            Worker(self.session, theirs).run(group)
            os._exit(0)
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(1)

    def _receive(self, connection):
        """Handles one message. Returns False if the worker has closed its connection."""
        try:
            kind, content = connection.recv()
        except (EOFError, OSError):
            return False
        _, unfinished = self.running[connection]
        if kind == "report":
            report = self.config.hook.pytest_report_from_serializable(config=self.config, data=content)
            self._report(report)
            if report.when == "teardown":
                unfinished.popleft()
        elif kind == "warning":
            text, filename, line, nodeid = content
            message = warnings.WarningMessage(text, Warning, filename, line)
            arguments = {"warning_message": message, "when": "runtest", "nodeid": nodeid, "location": None}
            self.config.hook.pytest_warning_recorded.call_historic(kwargs=arguments)
        else:
            group = self.waiting.popleft() if self.waiting and not _needs_own_process(self.waiting[0]) else []
            unfinished.extend(group)
            connection.send([self.numbers[item] for item in group])
        return True

    def _report(self, report):
        if report.when == "setup":
            self.config.hook.pytest_runtest_logstart(nodeid=report.nodeid, location=report.location)
        self.config.hook.pytest_runtest_logreport(report=report)
        if report.when == "teardown":
            self.config.hook.pytest_runtest_logfinish(nodeid=report.nodeid, location=report.location)

    def _replace_ended_workers(self):
        """Asks for exit statuses, since a worker's own children can keep its connection open."""
        for connection, (pid, unfinished) in list(self.running.items()):
            ended, status = os.waitpid(pid, os.WNOHANG)
            if not ended:
                continue
            while connection.poll() and self._receive(connection):
                pass
            del self.running[connection]
            connection.close()
            why = f"Its worker ended with status {os.waitstatus_to_exitcode(status)}."
            if unfinished:
                item = unfinished.popleft()
                self._report(pytest.TestReport(item.nodeid, item.location, {}, "failed", why, "call"))
                self.waiting.extendleft(_groups(unfinished))
            elif status:
                self.session.shouldfail = f"A group of tests has finished. {why}"


class Worker:
    """In a fork: runs groups until it is too large, and sends each report to the scheduler."""

    def __init__(self, session, connection):
        self.session, self.config, self.connection = session, session.config, connection

    def run(self, group):
        plugins = self.config.pluginmanager
        atexit._clear()
        self._capture_into_own_files()
        plugins.unregister(name="terminalreporter")
        self.is_registered = False  # Registering replays the warnings so far, which the scheduler already has.
        plugins.register(self)
        self.is_registered = True
        items, takes_more = collections.deque(group), not _needs_own_process(group)
        while items:
            item = items.popleft()
            # pytest must know the next test, to tear down only the fixtures that it doesn't use.
            if not items and takes_more and psutil.Process().memory_info().rss < MAX_WORKER_BYTES:
                self.connection.send(("more", None))
                items.extend(self.session.items[number] for number in self.connection.recv())
            self.config.hook.pytest_runtest_protocol(item=item, nextitem=items[0] if items else None)
        atexit._run_exitfuncs()

    def _capture_into_own_files(self):
        """The files that pytest captures into came with the fork, and would hold every worker's output."""
        capture = self.config.pluginmanager.getplugin("capturemanager")._global_capturing
        if self.config.getoption("capture") == "fd":
            for stream in capture.out, capture.err:
                with tempfile.TemporaryFile() as file:
                    os.dup2(file.fileno(), stream.tmpfile.fileno(), inheritable=False)

    def pytest_runtest_logreport(self, report):
        self.connection.send(
            ("report", self.config.hook.pytest_report_to_serializable(config=self.config, report=report))
        )

    def pytest_warning_recorded(self, warning_message, nodeid):
        if self.is_registered:
            text = f"{warning_message.category.__name__}: {warning_message.message}"
            self.connection.send(("warning", (text, warning_message.filename, warning_message.lineno, nodeid)))
