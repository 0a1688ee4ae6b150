import pytest
import seqio

from tests.deterministic import corpus
from tests.helpers import build_caches, forget_registrations


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    corpus.register(folder := tmp_path_factory.mktemp("deterministic"))
    build_caches(folder / "cache", "--min_shards=5")
    forget_registrations()
    return folder


@pytest.fixture
def cached(folder):
    corpus.register(folder)
    seqio.set_global_cache_dirs([str(folder / "cache")])
