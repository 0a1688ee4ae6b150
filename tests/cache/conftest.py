import functools

import pytest

from tests.cache import helpers


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def texts():
    """Those of train.jsonl."""
    texts = helpers.documents(60)
    helpers.write_jsonl("train.jsonl", texts)
    return texts


@pytest.fixture
def runner():
    """The flag that says what runs the job. A file may run its tests on Beam too."""
    return "--workers=1"


@pytest.fixture
def cache(cli, runner):
    return functools.partial(cli, "cache", "--output_cache_dir", "cache", runner)


@pytest.fixture
def build(cache):
    """Runs a job that must succeed, and gives its output."""

    def run(*arguments):
        status, output, messages = cache(*arguments)
        assert status == 0, messages
        return output

    return run
