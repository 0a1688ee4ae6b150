"""Data files in a bucket: the records, the bytes that they cost, and the listings."""

import functools
import gzip
import itertools
import json
import random
import sys

import pyarrow.feather
import pyarrow.parquet
import pytest
import seqio
from array_record.python.array_record_module import ArrayRecordWriter

import seqio_vocabs as sv
from seqio_vocabs.sources import shares
from seqio_vocabs.sources.patterns import expand
from tests.helpers import FILES, demo, file_source, forget_registrations, ids_of, targets, write

pytestmark = pytest.mark.buckets

LINES = [f"kelp {number}" for number in range(400)]


@functools.cache
def pages():
    """8 MB in documents of web-like lengths, which hardly compress."""
    rng = random.Random(0)
    return [rng.randbytes(int(rng.lognormvariate(6.6, 1.1)) + 8).hex() for _ in range(3000)]


def jsonl(texts):
    return "".join(json.dumps({"text": text}) + "\n" for text in texts).encode()


def read(pattern, host=0, hosts=1, shuffle=False, **options):
    dataset = file_source(pattern, **options).get_dataset("train", shuffle, 1, seqio.ShardInfo(host, hosts))
    return [text.decode() for batch in dataset.batch(1024).as_numpy_iterator() for text in batch["text"]]


def test_every_format(bucket, tmp_path):
    for name in FILES:
        assert read(bucket.put(name, write(tmp_path, name, LINES).read_bytes())) == LINES
    pyarrow.feather.write_feather(pyarrow.table({"text": LINES}), tmp_path / "a.arrow")
    (tmp_path / "a.json").write_text(json.dumps([{"text": text} for text in LINES]))
    writer = ArrayRecordWriter(str(tmp_path / "a.array_record"))
    for line in jsonl(LINES).splitlines():
        writer.write(line)
    writer.close()
    for name in "a.arrow", "a.json", "a.array_record":
        assert read(bucket.put(name, (tmp_path / name).read_bytes())) == LINES


@pytest.mark.parametrize(
    ("suffix", "files", "hosts"),
    [("jsonl", 1, 1), ("jsonl", 1, 4), ("jsonl", 50, 3), ("jsonl.gz", 1, 1), ("jsonl.gz", 8, 2), ("csv", 1, 1)],
)
def test_an_epoch_downloads_little_more_than_a_host_needs(bucket, tmp_path, suffix, files, hosts):
    ends = [len(pages()) * number // files for number in range(files + 1)]
    stored = [write(tmp_path, f"a.{suffix}", pages()[a:b]).read_bytes() for a, b in itertools.pairwise(ends)]
    folder = bucket.put_all("data", {f"{number}.{suffix}": data for number, data in enumerate(stored)})
    found, stored_per_letter = [], sum(map(len, stored)) / sum(map(len, pages()))
    for host in range(hosts):
        bucket.proxy.reset()
        found += (own := read(folder, host, hosts, shuffle=True))
        assert bucket.proxy.downloaded() <= 1.2 * stored_per_letter * sum(map(len, own))
        assert sum(map(len, own)) == pytest.approx(sum(map(len, pages())) / hosts, rel=0.04)
    assert sorted(found) == sorted(pages())


def test_each_block_of_a_host_takes_one_request(bucket, monkeypatch):
    data = jsonl(pages())
    path, blocks = bucket.put("a.jsonl", data), 20
    # A host's equal blocks then come out a little shorter than this.
    monkeypatch.setattr(shares, "BLOCK_BYTES", int(len(data) / 2 / (blocks - 0.5)))
    found = read(path, 0, 2)
    assert sum(request.is_download for request in bucket.proxy.requests) < 1.5 * blocks
    assert sorted(found + read(path, 1, 2)) == sorted(pages())


def test_of_parquet_only_the_wanted_column_is_downloaded(bucket, tmp_path):
    table = pyarrow.table({"text": pages(), "html": [page[::-1] for page in pages()]})
    pyarrow.parquet.write_table(table, tmp_path / "a.parquet", row_group_size=500)
    data = (tmp_path / "a.parquet").read_bytes()
    assert read(bucket.put("a.parquet", data)) == pages()
    assert bucket.proxy.downloaded() <= 1.2 * len(data) / 2


def test_pieces_are_fetched_side_by_side(bucket):
    path = bucket.put("a.jsonl", jsonl(pages()))
    bucket.proxy.reset(delay=0.1)
    assert read(path) == pages()
    assert max(request.at_once for request in bucket.proxy.requests) >= 6


def test_a_mixture_reads_ahead_and_gives_the_examples_that_it_gives_on_a_disk(bucket, tmp_path, monkeypatch):
    monkeypatch.setattr(shares, "BLOCK_BYTES", 400)
    bucket.put("a.jsonl", write(tmp_path, "a.jsonl", LINES).read_bytes())

    def examples(root):
        forget_registrations()
        task = sv.add_task("t", {"train": f"{root}/a.jsonl"}, demo(), "lm")
        return targets(sv.add_mixture("m", {task: 1}), {"targets": 16}, shuffle=True, seed=0, num_epochs=2)

    bucket.proxy.reset(delay=0.1)
    assert examples(bucket.url) == examples(tmp_path) != []
    assert max(request.at_once for request in bucket.proxy.requests) > 8


def test_a_task_reads_through_faults(bucket):
    task = sv.add_task("t", {"train": bucket.put("a.jsonl", jsonl(LINES))}, demo(), "lm")
    bucket.proxy.reset(lambda request, number: [503, "cut", None][number % 3])
    assert targets(task) == ids_of(LINES)


def test_a_file_that_is_replaced_stops_the_run(bucket):
    dataset = file_source(bucket.put("a.jsonl", jsonl(pages()))).get_dataset("train", shuffle=False)
    bucket.put("a.jsonl", jsonl(pages()[::-1]))
    with pytest.raises(Exception, match=r"a\.jsonl was changed or removed while it was being read"):
        list(dataset.batch(1024))


def test_content_encoding_gives_all_the_records_or_a_refusal(bucket):
    assert read(bucket.put("a.jsonl.gz", gzip.compress(jsonl(LINES)), "gzip")) == LINES
    with pytest.raises(sv.DataError, match=r"a\.jsonl: it is stored with Content-Encoding: gzip.*\.gz"):
        read(bucket.put("a.jsonl", gzip.compress(jsonl(LINES)), "gzip"))


NAMES = ["a.jsonl", "d/1.jsonl", "d/2.txt", "d/.x.jsonl", "d/_SUCCESS", "d/README.md", "d/e/3.jsonl", "d/e/f/4.jsonl"]
NAMES += ["d/.git/5.jsonl", "d2/6.jsonl", "o[1]/7.jsonl", "o[2].jsonl"]
PATTERNS = ["", "*", "**/*.jsonl", "d", "d/", "d/*", "d/**", "d/**.jsonl", "d*/*.jsonl", "d/?.*", "d/[^1].*", "o[1]"]
PATTERNS += ["d/*/*/*", "d/e/3.jsonl", "o[2].jsonl", r"o\[1\]/*"]


def test_a_pattern_means_what_it_does_on_a_disk(bucket, tmp_path):
    # Consoles and Hadoop write these to stand for a folder.
    bucket.put("d/e/", b"")
    bucket.put("d/e_$folder$", b"")
    for name in NAMES:
        bucket.put(name, b"{}")
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_bytes(b"{}")
    for pattern in PATTERNS:
        here, there = (
            [file.path.removeprefix(root) for file in expand(f"{root}/{pattern}")]
            for root in (str(tmp_path), bucket.url)
        )
        assert there == here, pattern
    for pattern in "e", "d/*.csv":
        with pytest.raises(sv.DataError, match="No file matches"):
            expand(f"{bucket.url}/{pattern}")


@pytest.mark.parametrize(("pattern", "prefix"), [("many/**/*.jsonl", "many/"), ("many/part-*", "many/part-")])
def test_a_listing_costs_one_request_for_the_prefix(bucket, pattern, prefix):
    bucket.put_all("many", {f"part-{number}.jsonl": b"{}" for number in range(20)})
    bucket.put("other/a.jsonl", b"{}")
    assert len(file_source(f"{bucket.url}/{pattern}").list_parts("train")) == 20
    listing, card = bucket.proxy.requests
    assert f"prefix={prefix}&" in listing.url and "README.md" in card.url


@pytest.mark.parametrize("rate", [1, None])
def test_the_tasks_of_a_mixture_share_a_listing(bucket, rate):
    folder = bucket.put_all("data", {f"{number}.jsonl": jsonl(LINES) for number in range(3)})
    patterns = {"a": "*.jsonl", "b": "*.jsonl", "c": "1*"}
    for name, pattern in patterns.items():
        sv.add_task(name, {"train": f"{folder}/{pattern}"}, demo(), "lm")
    mixture = sv.add_mixture("m", dict.fromkeys(patterns, rate) if rate else list(patterns))
    assert len(list(mixture.get_dataset({"targets": 16}, seed=0).take(5))) == 5
    assert len(bucket.proxy.listings()) == 1
    bucket.put("data/3.jsonl", b"{}")
    assert len(expand(f"{folder}/*.jsonl")) == 4


def test_a_named_file_needs_no_permission_to_list(bucket):
    path = bucket.put("data/a.jsonl", jsonl(LINES))
    bucket.proxy.reset(lambda request, number: 403 if request.is_listing else None)
    assert read(path) == LINES
    with pytest.raises(sv.DataError, match=rf"Can't list {bucket.url}/data/\*: .*403 Forbidden \(an injected fault\)"):
        read(f"{bucket.url}/data/*")


def test_without_s3fs_the_error_names_the_extra(make_bucket, monkeypatch):
    path = make_bucket("s3").put("a.jsonl", jsonl(LINES))
    monkeypatch.setitem(sys.modules, "s3fs", None)
    for use in read, sv.load:
        with pytest.raises(ValueError, match=r"a\.jsonl: s3:// needs the extra seqio-vocabs\[s3\]\. Install it"):
            use(path)
