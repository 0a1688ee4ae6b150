"""Building a cache in a bucket, and reading it as a stream and as a deterministic dataset."""

import collections
import faulthandler
import subprocess
import sys
import warnings
from pathlib import Path

import numpy as np
import pytest
import seqio
import tensorflow as tf

import seqio_vocabs as sv
from seqio_vocabs.cache.store.lock import locked
from seqio_vocabs.core import storage
from tests.cache.helpers import add_task, contents, documents, error_of, expected_ids, read, write_jsonl

pytestmark = pytest.mark.buckets

CONVERTER = sv.LMFeatureConverter(packing="best_fit")


def shard_bytes(bucket):
    return sum(len(data) for name, data in bucket.contents("cache/t").items() if ".tfrecord" in name)


def test_a_cache_is_that_of_a_disk_and_no_shard_is_downloaded(bucket, texts, build):
    task, root = add_task(), f"{bucket.url}/cache"
    build("--min_shards=12")
    bucket.proxy.reset(delay=0.05)
    build("--min_shards=12", "--output_cache_dir", root)
    assert bucket.contents("cache") == {f"t/{name}": data for name, data in contents("cache/t").items()}
    assert not [r.url for r in bucket.proxy.requests if r.is_download and "/cache/train.tfrecord" in r.url]
    assert max(r.at_once for r in bucket.proxy.requests if "/cache/t/train." in r.url) >= 8
    bucket.proxy.reset()
    assert read(task, root) == expected_ids(texts)
    assert "already cached" in build("--output_cache_dir", root)
    seqio.TaskRegistry.reset()
    assert "t: verified" in build("--output_cache_dir", root, "--verify")


def test_a_source_in_a_bucket_is_listed_once_and_known_by_its_checksum(bucket, texts, cache, build):
    data = Path(write_jsonl("large.jsonl", documents(3000))).read_bytes()
    for name in "tu":
        add_task(bucket.put("data/a.jsonl", data).replace("a.jsonl", "*"), name)
    build("--min_shards=3")
    assert len(bucket.proxy.listings()) == 1 and bucket.proxy.downloaded() <= 2 * 1.2 * len(data)
    bucket.put("data/a.jsonl", data)
    assert "verified" in build("--verify")
    bucket.put("data/a.jsonl", data.replace(b"e", b"a"))
    assert "a.jsonl has changed" in error_of(cache("--tasks=t"))


def test_a_second_job_is_refused(bucket, texts, cache):
    add_task()
    with locked(f"{bucket.url}/t"):
        assert "Another job is writing" in error_of(cache("--output_cache_dir", bucket.url))
    assert bucket.names() == []


def test_a_folder_that_is_refused_is_passed_over_and_one_that_fails_is_not(bucket, texts, build):
    task, roots = add_task(), [f"{bucket.url}/theirs", "cache"]
    build()

    def first(*roots):
        seqio.set_global_cache_dirs(list(roots))
        return next(task.get_dataset({"targets": 999}, use_cached=True, shuffle=False).as_numpy_iterator())["targets"]

    bucket.proxy.reset(lambda *_: 403)
    assert first(*roots).tolist() == expected_ids(texts)[0]
    with pytest.raises(sv.CacheError, match=f"Can't look in {roots[0]}: .*403"):
        first(roots[0])
    bucket.proxy.reset(lambda *_: 503)
    with pytest.raises(sv.CacheError, match=f"can't look in {roots[0]}: .*503"):
        first(*roots)


@pytest.fixture
def long_texts():
    """A few megabytes of tokens."""
    short = documents(14)
    texts = [" ".join(short[: 1 + number % 13] * 2 + [str(number)]) for number in range(1500)]
    write_jsonl("train.jsonl", texts)
    return texts


@pytest.mark.parametrize("reader", ["gs", "s3", "tensorflow"])
def test_each_host_downloads_its_share_of_a_cache(request, make_bucket, long_texts, build, reader):
    bucket = request.getfixturevalue("google") if reader == "tensorflow" else make_bucket(reader)
    task, found, root = add_task(), [], f"{bucket.url}/cache"
    build("--output_cache_dir", root, "--min_shards=8")
    for host in range(2):
        bucket.proxy.reset()
        found += read(task, root, shuffle=True, shard_info=seqio.ShardInfo(host, 2))
        assert bucket.proxy.downloaded() <= 1.2 * shard_bytes(bucket) / 2
    assert sorted(found) == sorted(expected_ids(long_texts))


@pytest.mark.parametrize("shuffle", [True, "blocks"])
def test_a_deterministic_dataset_has_the_rows_that_it_has_on_a_disk(bucket, long_texts, build, shuffle):
    add_task()
    build("--min_shards=4")
    steps = 3 if shuffle is True else None

    def batches(root):
        seqio.set_global_cache_dirs([root])
        rows = sv.DeterministicDataset("t", {"targets": 512}, CONVERTER, shuffle=shuffle, num_epochs=1, batch_size=8)
        found = rows.batches(8, (1, 2))
        return np.stack(
            [batch["decoder_target_tokens"] for _, batch in zip(range(steps or 10**6), found, strict=False)]
        )

    root = bucket.put_all("cache/t", contents("cache/t")).removesuffix("/t")
    with warnings.catch_warnings(record=True, action="always") as caught:
        assert np.array_equal(batches(root), batches("cache"))
    said = [str(warning.message) for warning in caught if "requests for each step" in str(warning.message)]
    assert len(said) == (shuffle is True) and all("shuffle='blocks'" in text for text in said)
    if shuffle == "blocks":
        assert bucket.proxy.downloaded() <= 1.2 * shard_bytes(bucket) / 2 and len(bucket.proxy.requests) < 40


def test_a_cache_that_is_replaced_stops_a_deterministic_dataset(bucket, texts, build):
    add_task()
    build("--output_cache_dir", bucket.url)
    seqio.set_global_cache_dirs([bucket.url])
    rows = sv.DeterministicDataset("t", {"targets": 64}, CONVERTER)
    assert rows[0]["decoder_target_tokens"].any()
    write_jsonl("train.jsonl", texts[::-1])
    build("--output_cache_dir", bucket.url, "--overwrite")
    with pytest.raises(sv.CacheError, match="was replaced while this run read it"):
        rows[1]


WORKER = """
import sys, tensorflow as tf
config = tf.data.experimental.service.WorkerConfig(dispatcher_address=sys.argv[1])
tf.data.experimental.service.WorkerServer(config).join()
"""


def test_a_cached_task_runs_on_tf_data_service(google, texts, build):
    task, service = add_task(), tf.data.experimental.service
    build("--output_cache_dir", google.url, "--min_shards=3")
    seqio.set_global_cache_dirs([google.url])
    dispatcher = service.DispatchServer()
    dataset = task.get_dataset({"targets": 999}, use_cached=True, shuffle=False)
    with subprocess.Popen([sys.executable, "-c", WORKER, dispatcher.target.removeprefix("grpc://")]) as worker:
        # The client would wait for a worker that has died forever, and no signal interrupts it.
        faulthandler.dump_traceback_later(300, exit=True, file=sys.__stderr__)
        try:
            served = list(dataset.apply(service.distribute("parallel_epochs", dispatcher.target)).as_numpy_iterator())
        finally:
            faulthandler.cancel_dump_traceback_later()
            worker.kill()
    assert [example["targets"].tolist() for example in served] == expected_ids(texts)


def test_the_requests_that_each_shard_costs_a_job(bucket, texts, build):
    add_task()
    counts = []
    for shards in 10, 20:
        bucket.proxy.reset()
        build("--output_cache_dir", f"{bucket.url}/{shards}", f"--min_shards={shards}")
        kinds = {"HEAD": "GET", "PUT": "POST"}
        counts.append(collections.Counter(kinds.get(r.method, r.method) for r in bucket.proxy.requests))
    reads = 7 if bucket.scheme == "s3" else 5  # s3fs asks for an object's size before it copies it.
    assert counts[1] - counts[0] == {"GET": 10 * reads, "POST": 10 * 6, "DELETE": 10 * 4}


def test_a_store_that_refuses_to_copy_leaves_the_old_cache(bucket, texts, cache, build):
    add_task()
    build("--output_cache_dir", bucket.url)
    old = bucket.contents("t")
    write_jsonl("train.jsonl", texts[::-1])
    bucket.proxy.reset(lambda r, _: 403 if "/rewriteTo/" in r.url or "x-amz-copy-source" in r.headers else None)
    assert "403" in error_of(cache("--output_cache_dir", bucket.url, "--overwrite"))
    assert bucket.contents("t") == old


@pytest.mark.parametrize(("first", "second"), [(None, 5 << 20), (5_500_000, None)])
def test_a_source_that_is_uploaded_again_in_other_parts_keeps_its_cache(make_bucket, cache, build, first, second):
    bucket = make_bucket("s3")

    def upload(text, part_bytes):
        data = b'{"text": "%b", "unused": "%b"}\n' % (text, b"-" * (6 << 20))
        return bucket.put_in_parts("a.jsonl", data, part_bytes) if part_bytes else bucket.put("a.jsonl", data)

    add_task(upload(b"kelp", first))
    build("--min_shards=1")
    upload(b"kelp", second)
    assert "already cached" in build() and "verified" in build("--verify")
    upload(b"crab", second)
    assert "a.jsonl has changed" in error_of(cache())


def test_a_deterministic_dataset_needs_no_permission_to_list(bucket, texts, build):
    add_task()
    build("--min_shards=10")

    def rows(root):
        seqio.set_global_cache_dirs([root])
        return sv.DeterministicDataset("t", {"targets": 64}, CONVERTER).batch(0, 8)["decoder_target_tokens"]

    root = bucket.put_all("cache/t", contents("cache/t")).removesuffix("/t")
    bucket.proxy.reset(lambda request, number: 403 if request.is_listing else None)
    assert np.array_equal(rows(root), rows("cache"))


def test_a_stream_is_read_by_tensorflow_unless_the_requester_must_pay(google, settings, texts, build):
    task, refusal = add_task(), (400, "Bucket is a requester pays bucket but no user project provided.")
    build()
    for name in "paid", "free":
        google.put_all(f"{name}/t", contents("cache/t"))
    google.proxy.reset(lambda r, _: refusal if "paid" in r.url and "userProject=payer" not in r.url else None)
    with pytest.raises(OSError, match="requester pays") as caught:
        storage.read_bytes(f"{google.url}/paid/t/COMPLETED")
    assert "FSSPEC_GS" in storage.advice(caught.value)
    settings("gs", requester_pays="payer")
    for name in "paid", "free":
        assert read(task, f"{google.url}/{name}") == expected_ids(texts)
        agents = [r.agent for r in google.proxy.requests if name in r.url and ".tfrecord" in r.url]
        assert any(agent.startswith(("TensorFlow", "TSL")) for agent in agents) == (name == "free")


@pytest.mark.parametrize("buffer_bytes", [64 << 20, 1000])
def test_a_sorted_shard_that_tensorflow_could_read_is_mixed(buffer_bytes, google, build, monkeypatch):
    monkeypatch.setattr("seqio_vocabs.seqio_adapters.stream.cached._SHUFFLED_BYTES", buffer_bytes)
    texts = [f"{label} {number}" for label in ("a", "the") for number in range(10_000)]
    task, root = add_task(write_jsonl("train.jsonl", texts)), f"{google.url}/cache"
    build("--output_cache_dir", root, "--max_shards=1")
    google.proxy.reset()
    found = read(task, root, shuffle=True, seed=1)
    assert google.proxy.downloaded() <= 3 * shard_bytes(google)
    assert sorted(found) == sorted(expected := expected_ids(texts))
    for first in range(0, len(found), 2000):
        assert 400 < sum(ids[0] == expected[0][0] for ids in found[first : first + 2000]) < 1600


@pytest.mark.parametrize("shuffle", [True, "blocks"])
def test_a_view_fetches_its_own_documents_and_its_columns_can_come_later(bucket, long_texts, build, shuffle):
    add_task()
    build("--min_shards=4", "--output_cache_dir", root := f"{bucket.url}/cache")
    assert "with its columns" in build("--columns=text", "--output_cache_dir", root)
    view = sv.View(f"{root}/t", name="v", where="regexp_matches(text, ' 7[0-9][0-9]$')")
    rows = sv.open_dataset(view, {"targets": 512}, shuffle=shuffle, num_epochs=1, batch_size=4, start="bos")
    bucket.proxy.reset()
    found = collections.Counter()
    for batch in rows.batches():
        found.update(batch["decoder_target_tokens"][batch["decoder_loss_weights"] > 0].tolist())
    assert found == collections.Counter(id for ids in expected_ids(long_texts[700:800]) for id in ids)
    assert bucket.proxy.downloaded() <= shard_bytes(bucket) / 5
