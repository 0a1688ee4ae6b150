"""Single requests: faults, versions and ranges."""

import errno
import gzip
import multiprocessing
import os
import random
import sys
import time

import pytest

from seqio_vocabs.core import storage
from seqio_vocabs.core.storage import ahead, buckets
from tests.buckets.proxy import CUT, DROPPED, UNANSWERED

pytestmark = pytest.mark.buckets

DATA = random.Random(0).randbytes(300_000)


def use_every_request(folder):
    storage.write_bytes(f"{folder}/a", DATA)
    with storage.writing_whole(f"{folder}/b", f"{folder}/unused") as file:
        file.write(DATA[::-1])
    storage.rename(f"{folder}/b", f"{folder}/c")
    assert storage.list_names(folder) == ["a", "c"]
    assert storage.read_bytes(f"{folder}/c") == DATA[::-1]
    assert storage.read_ranges([(storage.stat(f"{folder}/a"), 5, 1000)]) == [DATA[5:1000]]
    storage.remove(f"{folder}/a")


@pytest.mark.parametrize("fault", [401, 408, 429, 500, 502, 503, DROPPED, UNANSWERED, CUT])
def test_a_passing_fault_of_any_request_is_retried(bucket, fault):
    seen = set()

    def the_first_time(request, number):
        is_first = (key := (request.method, request.url)) not in seen
        seen.add(key)
        return fault if is_first else None

    bucket.proxy.reset(the_first_time)
    use_every_request(f"{bucket.url}/folder")
    assert bucket.contents("folder") == {"c": DATA[::-1]}


@pytest.mark.parametrize(
    "ask", [storage.exists, storage.is_file, storage.is_folder, storage.list_names, storage.remove]
)
@pytest.mark.parametrize("status", [400, 401, 403, 500])
def test_an_error_is_not_taken_for_absence(bucket, waits, caplog, ask, status):
    bucket.proxy.reset(lambda *_: status)
    with pytest.raises(OSError, match=f"answered {status}.*{bucket.url}/nothing") as caught:
        ask(f"{bucket.url}/nothing")
    assert not isinstance(caught.value, FileNotFoundError) and "Traceback" not in caplog.text
    assert bool(waits) == (status in (401, 500)) and sum(waits) < 90


@pytest.mark.parametrize("status", [429, 503])
@pytest.mark.parametrize("ask", [storage.read_bytes, storage.stat, lambda path: storage.write_bytes(path, b"")])
def test_throttling_is_waited_out_for_minutes_with_one_warning(bucket, settings, waits, caplog, status, ask):
    path = bucket.put("a", b"kelp")
    bucket.proxy.reset(lambda *_: status if sum(waits) < 480 else None)
    ask(path)
    assert waits[:8] == pytest.approx([0.1 * 2**n for n in range(8)], rel=0.25) and max(waits) <= 25
    (warning,) = (record.message for record in caplog.records if record.levelname in ("WARNING", "ERROR"))
    assert "throttling" in warning and path in warning
    bucket.proxy.reset(lambda *_: status)
    with pytest.raises(OSError, match=rf"answered {status}.*, for 6\d\d seconds"):
        ask(path)


def test_retries_end_once_no_one_waits_for_them(bucket, waits, monkeypatch):
    """As after Ctrl-C, which would otherwise take effect only when the throttling ends."""
    monkeypatch.setattr(buckets, "sleep", lambda seconds: (waits.append(seconds), time.sleep(0.05)))
    bucket.proxy.reset(lambda request, number: 403 if "refused" in request.url else 503)
    with pytest.raises(PermissionError):
        storage.stat_all([f"{bucket.url}/refused", f"{bucket.url}/throttled"])
    assert sum(waits) < 300


@pytest.mark.parametrize("name", ["a b+c%20#?&=.txt", "größe/潮.txt"])
def test_any_name(bucket, name):
    storage.write_bytes(f"{bucket.url}/in/{name}", b"kelp")
    storage.rename(f"{bucket.url}/in/{name}", f"{bucket.url}/out/{name}")
    (file,) = storage.list_prefix(f"{bucket.url}/", is_deep=True).files
    assert file == storage.stat(f"{bucket.url}/out/{name}")
    assert bucket.get(f"out/{name}") == storage.open_file(file).read() == b"kelp"


def test_folders_are_prefixes(bucket):
    bucket.put_all("a", {"b/c": b"", "bc": b"1"})
    assert storage.is_folder(bucket.url) and storage.is_folder(f"{bucket.url}/a/b/")
    assert not storage.exists(f"{bucket.url}/a/c") and not storage.exists(f"{bucket.url}-gone/a")
    assert list(storage.walk(f"{bucket.url}/a")) == [(f"{bucket.url}/a", ["bc"]), (f"{bucket.url}/a/b", ["c"])]
    storage.remove(f"{bucket.url}/a/b")
    assert bucket.names() == ["a/bc"]


def test_seeks_and_reads_are_those_of_a_local_file(bucket, monkeypatch):
    for name, value in {"SHORT_BYTES": 20_000, "_FIRST_BYTES": 9000, "_REQUEST_BYTES": 30_000}.items():
        monkeypatch.setattr(ahead, name, value)
    file, rng = storage.stat(bucket.put("a", DATA)), random.Random(1)
    for span in None, (0, 0), (100_000, 110_000), (50_000, 250_000):
        with storage.open_file(file, span) as stream:
            at = 0
            for _ in range(25):
                if rng.random() < 0.4:
                    at = stream.seek(rng.choice([rng.randrange(len(DATA) + 9), at + 9000, max(at - 9000, 0)]))
                size = rng.choice([1, 5000, 70_000])
                assert stream.read(size) == DATA[at : at + size]
                at += len(DATA[at : at + size])
                assert stream.tell() == at


def test_a_long_read_runs_ahead_and_a_look_does_not(bucket):
    file = storage.stat(bucket.put("a", data := DATA * 30))
    with storage.open_file(file) as stream:
        stream.readline()
    assert bucket.proxy.downloaded() < len(data) / 50
    bucket.proxy.reset(delay=0.03)
    with storage.open_file(file) as stream:
        assert b"".join(stream) == data
    assert bucket.proxy.downloaded() <= len(data) and len(bucket.proxy.requests) < 20
    assert max(request.at_once for request in bucket.proxy.requests) >= 3


def test_a_read_is_tied_to_the_version(bucket):
    file = storage.stat(bucket.put("a", DATA * 10))
    with storage.open_file(file) as stream:
        assert stream.read(10) == DATA[:10]
        bucket.put("a", DATA[::-1] * 10)
        with pytest.raises(storage.ChangedError):
            stream.read()
    with pytest.raises(storage.ChangedError):
        storage.read_ranges([(file, 0, 1)])


def test_a_failed_write_leaves_the_object(bucket):
    path = bucket.put("a", b"old")
    with pytest.raises(KeyError), storage.writing_whole(path, f"{path}.partial") as file:
        file.write(DATA)
        raise KeyError
    assert bucket.names() == ["a"] and bucket.get("a") == b"old"


def test_an_encoded_object_is_refused_unless_its_name_says_so(bucket):
    packed = gzip.compress(DATA)
    assert storage.open_file(bucket.put("a.gz", packed, "gzip")).read() == packed
    with pytest.raises(OSError, match="Content-Encoding: gzip"):
        storage.read_bytes(bucket.put("a", packed, "gzip"))


def test_s3_copies_a_large_object_in_parts(make_bucket, monkeypatch):
    bucket = make_bucket("s3")
    monkeypatch.setattr("s3fs.core.MANAGED_COPY_THRESHOLD", 1000)
    storage.rename(bucket.put("a", DATA), f"{bucket.url}/b")
    assert bucket.get("b") == DATA and any("partNumber" in request.url for request in bucket.proxy.requests)


@pytest.mark.filterwarnings("ignore:os.fork")
def test_a_forked_process_has_its_own_connections(bucket):
    path = bucket.put("a", b"kelp")
    assert storage.read_bytes(path) == b"kelp"
    child = multiprocessing.get_context("fork").Process(target=lambda: os._exit(storage.read_bytes(path) != b"kelp"))
    child.start()
    child.join(60)
    child.kill()
    assert child.exitcode == 0 and storage.read_bytes(path) == b"kelp"


def test_missing_credentials_are_named(make_bucket, monkeypatch, tmp_path):
    path = make_bucket("s3").put("a", b"")
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.setenv("HOME", str(tmp_path))
    with pytest.raises(PermissionError, match="Unable to locate credentials"):
        storage.exists(path)


def test_without_gcsfs_tensorflow_reads_and_hides_no_error(google, monkeypatch):
    monkeypatch.setitem(sys.modules, "gcsfs", None)
    google.put_all("a", {"b": DATA, "c/d": b"kelp"})
    assert storage.list_names(f"{google.url}/a") == ["b", "c"] and storage.read_bytes(f"{google.url}/a/b") == DATA
    assert all(request.agent.startswith(("TensorFlow", "TSL")) for request in google.proxy.requests)
    with pytest.raises(OSError, match="Content-Encoding: gzip"):
        storage.read_bytes(google.put("packed", gzip.compress(b"kelp\n" * 1000), "gzip"))
    google.proxy.reset(lambda request, number: None if number else 401)
    with pytest.raises(OSError) as caught:
        storage.is_folder(f"{google.url}/a/c")
    assert caught.value.errno == errno.EACCES


@pytest.mark.parametrize("end", [b"\r", b"\n", b"\r\n", b"\n\r", b"\r\r", b"\n--"])
def test_a_file_may_end_in_any_bytes(bucket, end):
    """One shard in 256 ends in a carriage return, since its last bytes are a checksum."""
    for name, data in ("alone", end), ("after data", DATA + end):
        storage.write_bytes(f"{bucket.url}/{name}", data)
        assert storage.read_bytes(f"{bucket.url}/{name}") == data


@pytest.mark.parametrize("fault", [429, 500, DROPPED, CUT])
def test_many_ranges_come_in_order_though_some_requests_fail(bucket, fault):
    file = storage.stat(bucket.put("a", DATA))
    spans = [(start, start + 700) for start in range(len(DATA), 0, -2000)]
    bucket.proxy.reset(lambda request, number: fault if number in (70, 71, 120) else None)
    assert storage.read_ranges([(file, *span) for span in spans]) == [DATA[start:end] for start, end in spans]


def test_a_lasting_fault_among_many_ranges_is_reported(bucket):
    file = storage.stat(bucket.put("a", DATA))
    ranges = [(file, start, start + 10) for start in range(0, 1000, 100)]
    bucket.proxy.reset(lambda *_: 403)
    with pytest.raises(PermissionError, match="answered 403"):
        storage.read_ranges(ranges)
    bucket.proxy.reset()
    bucket.put("a", DATA[::-1])
    with pytest.raises(storage.ChangedError):
        storage.read_ranges(ranges)
