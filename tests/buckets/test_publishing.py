"""An overwrite in which each request fails in turn."""

import itertools

import pytest

from seqio_vocabs.cache.store import staging
from seqio_vocabs.core import storage
from seqio_vocabs.core.storage import buckets
from tests.buckets.proxy import UNANSWERED
from tests.cache.helpers import add_task, contents, error_of, vocabulary

pytestmark = pytest.mark.buckets


@pytest.fixture
def old_and_new(texts, build):
    """Two caches that have some files' names in common, and not all. The new one's Task stays registered."""
    add_task({"train": "train.jsonl", "test": "train.jsonl"}, vocab=vocabulary(t5_start_tokens=True, extra_ids=1))
    build("--min_shards=2")
    old = contents("cache/t")
    add_task(vocab=vocabulary(eos_token="<end>"))
    build("--min_shards=2", "--overwrite")
    new = contents("cache/t")
    assert old["train.tfrecord-00000-of-00002"] != new["train.tfrecord-00000-of-00002"] and old.keys() - new.keys()
    return old, new


@pytest.mark.parametrize("quarter", range(4))
def test_a_job_survives_the_refusal_of_any_one_request(bucket, old_and_new, cache, quarter):
    old, new = old_and_new
    statuses = []
    for failing in itertools.count(quarter, 4):
        bucket.put_all(f"{failing}/t", old)
        bucket.proxy.reset(lambda request, number, failing=failing: 403 if number == failing else None)
        result = cache("--output_cache_dir", f"{bucket.url}/{failing}", "--min_shards=2", "--overwrite")
        if len(bucket.proxy.requests) <= failing:
            break
        statuses.append(result[0])
        assert bucket.contents(f"{failing}/t") == (old if result[0] else new), bucket.proxy.requests[failing]
        assert not result[0] or ("403" in error_of(result) and bucket.url in error_of(result))
        assert not bucket.names(f"{failing}/.t.claims")
    assert set(statuses) == {0, 1}


@pytest.mark.filterwarnings("ignore:Can't remove")
@pytest.mark.parametrize("fault", [403, UNANSWERED])
def test_after_an_outage_at_any_request_the_next_run_finishes(bucket, settings, old_and_new, monkeypatch, fault):
    old, new = old_and_new
    settings("s3", config_kwargs={"retries": {"total_max_attempts": 1}})
    monkeypatch.setattr(buckets, "is_abandoned", lambda: True)
    for failing in itertools.count():
        folder = bucket.put_all(f"{failing}/t", old)
        bucket.put_all(f"{failing}/.t.building/key/cache", new)
        bucket.proxy.reset(lambda request, number, failing=failing: fault if number >= failing else None)
        try:
            staging.publish(staging.staging_for(folder, "key"), folder)
            assert bucket.contents(f"{failing}/t") == new
        except OSError:
            left = bucket.contents(f"{failing}/t")
            assert left in (old, new) or "COMPLETED" not in left
        was_hit = len(bucket.proxy.requests) > failing
        bucket.proxy.reset()
        staging.recover(folder)
        assert bucket.contents(f"{failing}/t") == new
        if not was_hit:
            break
    assert failing > 20 and not storage.exists(staging.beside(folder, "building"))


def test_a_job_that_cannot_finish_says_so_and_the_same_command_does(bucket, old_and_new, cache, build):
    old, new = old_and_new
    arguments = "--output_cache_dir", bucket.put_all("c/t", old).removesuffix("/t"), "--min_shards=2", "--overwrite"
    bucket.proxy.reset(lambda request, number: 403 if "c/t/train.tfrecord-00001" in request.url else None)
    assert "403" in error_of(cache(*arguments))
    assert "COMPLETED" not in bucket.contents("c/t")
    bucket.proxy.reset()
    build(*arguments)
    assert bucket.contents("c") == {f"t/{name}": data for name, data in new.items()}
