import contextlib
import gc
import importlib
import os
import sys
from concurrent.futures import ThreadPoolExecutor

os.environ.update(NO_GCE_CHECK="true", JAX_PLATFORMS="cpu", TF_CPP_MIN_LOG_LEVEL="3")
# PyTorch's threads spin while they wait for each other, and the other worker has the second core.
os.environ.setdefault("OMP_NUM_THREADS", "1")
# Importing and tracing make millions of objects, and by default the collector runs after every 700.
gc.set_threshold(100_000)

import hypothesis
import pytest
from tensorflow.python.util import tf_stack

from seqio_vocabs.cli.main import main
from seqio_vocabs.tokenizer.formats import files
from tests import samples
from tests.helpers import forget_registrations

pytest_plugins = ["tests.workers"]

# A process reads each tokenizer once, however many tests load it.
files._computed = {}

# TensorFlow stores Python's stack with each op, to show in errors. Under pytest that is a sixth of the time of tracing.
if not os.environ.get("TEST_OP_STACKS"):
    with ThreadPoolExecutor(1) as pool:
        _short_stack = pool.submit(tf_stack.extract_stack).result()
    tf_stack.extract_stack = lambda stacklevel=1: _short_stack

hypothesis.settings.register_profile("seeded", deadline=None, derandomize=True, database=None)
hypothesis.settings.load_profile("seeded")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Marks the later cases of a test as slow, before `-m` selects, and groups the tests of each sample tokenizer."""
    seen = set()
    for item in items:
        _group_by_sample(item)
        if item.get_closest_marker("slow_after_first"):
            if item.function in seen:
                item.add_marker("slow")
            seen.add(item.function)


def _group_by_sample(item):
    """A test belongs to the sample that its parameter `name` or its `xdist_group` names."""
    name = item.callspec.params.get("name") if hasattr(item, "callspec") else None
    if isinstance(name, str) and name in samples.NAMES:
        item.add_marker(pytest.mark.xdist_group(name), append=False)
    if (group := item.get_closest_marker("xdist_group")) and group.args[0] in samples.LARGE:
        item.add_marker("own_process")
        item.add_marker("slow")


def pytest_collection_finish(session):
    """Leaves the process as each worker should find it: nothing registered, and the slow imports done."""
    forget_registrations()
    if session.config.getoption("workers"):
        if any(item.get_closest_marker("beam") for item in session.items):
            with contextlib.suppress(ImportError):  # Then those tests fail, and say what is missing.
                importlib.import_module("apache_beam")
        if any(item.get_closest_marker("transformers") for item in session.items):
            with contextlib.suppress(ImportError):  # Then those tests skip.
                importlib.import_module("transformers.models.auto.tokenization_auto")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    """Under CI, a test that can't run fails."""
    report = yield
    if report.skipped and os.environ.get("CI"):
        report.outcome, report.longrepr = "failed", f"Skipped under CI: {report.longrepr}"
    return report


@pytest.fixture(autouse=True, scope="session")
def own_scratch(tmp_path_factory):
    os.environ["SEQIO_VOCABS_SCRATCH"] = str(tmp_path_factory.mktemp("scratch"))


@pytest.fixture(autouse=True)
def clean_registries():
    yield
    forget_registrations()
    # Loaded tokenizers stay for good, and the collector would walk through them all again and again.
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def own_modules(tmp_path_factory):
    """Forgets the modules that a test has written and imported, since a later one may use the same name."""
    before, folder = set(sys.modules), str(tmp_path_factory.getbasetemp())
    yield
    for name in sys.modules.keys() - before:
        if str(getattr(sys.modules[name], "__dict__", {}).get("__file__")).startswith(folder):
            del sys.modules[name]


@pytest.fixture
def cli(capsys):
    """Runs a command in this process, and gives its exit status, its output and its messages."""

    def run(*arguments):
        with pytest.raises(SystemExit) as exit:
            main(list(map(str, arguments)))
        return (exit.value.code, *capsys.readouterr())

    return run
