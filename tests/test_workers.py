"""`pytest --workers` loses no test and no failure."""

import os
import subprocess
import sys
from pathlib import Path

TESTS = """
import os, warnings, pytest

def note(name):
    with open("ran", "a") as file:
        print(name, os.getpid(), file=file)

@pytest.fixture(scope="session")
def broken():
    yield
    raise OSError("in the teardown")

def test_fails():
    print("its own output")
    assert [1] == [2]

def test_crashes():
    os._exit(3)

def test_after_the_crash(broken):
    warnings.warn("a warning")
    note("after")

@pytest.mark.own_process
@pytest.mark.parametrize("name", [pytest.param(name, marks=pytest.mark.xdist_group(name)) for name in "abab"])
def test_alone(name):
    print("other output")
    note(name)
"""


def test_failures_and_crashes_are_reported_and_marked_groups_get_their_own_process(tmp_path):
    (tmp_path / "test_sample.py").write_text(TESTS)
    command = [sys.executable, "-m", "pytest", "-p", "tests.workers", "-p", "xdist.plugin", "--workers=2"]
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[1]), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    result = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=120)
    assert result.returncode == 1 and "2 failed, 5 passed, 1 warning, 1 error" in result.stdout, result
    for text in "assert [1] == [2]", "its own output", "ended with status 3", "in the teardown", "a warning":
        assert text in result.stdout
    assert "other output" not in result.stdout
    names, processes = zip(*{tuple(line.split()) for line in (tmp_path / "ran").read_text().splitlines()}, strict=True)
    assert sorted(names) == ["a", "after", "b"] and len(set(processes)) == 3
