import dataclasses
import gzip
import json
import random

import pytest
import seqio
import tensorflow as tf

import seqio_vocabs as sv
from seqio_vocabs.sources import readers, shares
from seqio_vocabs.sources.readers import lines
from tests import texts
from tests.helpers import FILES, demo, file_source, function_source, ids_of, targets, write

LINES = [f'{number} crabs, "海藻" and\u2028kelp' for number in range(200)]


def read(path, shard=None, shuffle=False, seed=None, format=None, skip=False, **reading):
    source = file_source(path, format, skip, **reading)
    return [record["text"].numpy().decode() for record in source.get_dataset("train", shuffle, seed, shard)]


@pytest.fixture
def small_blocks(monkeypatch):
    monkeypatch.setattr(shares, "BLOCK_BYTES", 300)


@pytest.mark.slow_after_first
@pytest.mark.parametrize("name", FILES)
def test_every_format_streams_shards_and_shuffles(tmp_path, small_blocks, name):
    path = write(tmp_path, name, LINES)
    assert targets(sv.add_task("t", {"train": path}, demo(), "lm")) == ids_of(LINES)
    shards = [read(path, seqio.ShardInfo(index, 3)) for index in range(3)]
    assert sorted(line for shard in shards for line in shard) == sorted(LINES) and min(map(len, shards)) > 50
    assert sorted(read(path, shuffle=True, seed=1)) == sorted(LINES)


@pytest.mark.parametrize("name", ["a.jsonl", "a.txt"])
def test_fast_reader_equals_its_plain_twin(tmp_path, name):
    path = write(tmp_path, name, LINES[:9])
    path.write_bytes(path.read_bytes().replace(b"\n", b"\r\n\n", 2).replace(b"\n", b"\r", 1))
    source = file_source(path)
    (file,) = source.list_parts("train")
    for start in range(file.size):
        part = dataclasses.replace(file, start=start, end=min(start + 70, file.size))
        assert lines.read_columns(part, source.selection) == [[text for (text,) in source.rows(part, source.tally)]]


def test_shards_of_mixed_files_are_disjoint_and_whole(tmp_path):
    for index, name in enumerate(["a.jsonl", "b.jsonl.gz", "c.txt", "d.csv", "e.parquet"]):
        write(tmp_path, name, LINES[index::5])
    for count in 2, 7:
        lines = [line for index in range(count) for line in read(tmp_path, seqio.ShardInfo(index, count))]
        assert sorted(lines) == sorted(LINES)


def test_folders_are_read_to_any_depth(tmp_path):
    for folder, line in (".", "a"), ("x", "b"), ("x/y", "c"), (".hidden", "d"):
        (tmp_path / folder).mkdir(exist_ok=True)
        write(tmp_path / folder, "a.jsonl", [line])
    (tmp_path / "_SUCCESS").touch()
    assert read(tmp_path) == read(tmp_path / "**" / "*.jsonl") == ["a", "b", "c"]


def test_tsv_whose_quotes_may_be_text(tmp_path):
    (tmp_path / "a.tsv").write_text('id\ttext\n1\t"one\n2\ttwo"\n')
    with pytest.raises(sv.DataError, match=r"line 2.*quoted=False.*quoted=True"):
        read(tmp_path / "a.tsv")
    assert read(tmp_path / "a.tsv", quoted=True) == ["one\n2\ttwo"]
    assert read(tmp_path / "a.tsv", quoted=False) == ['"one', 'two"']


def test_document_per_file_and_any_gfile_path(tmp_path):
    for name in "ab":
        (tmp_path / f"{name}.md").write_bytes(b"\xef\xbb\xbfone\r\n\r\n" + name.encode())
    assert read(tmp_path / "*.md", format="text_file") == ["one\n\na", "one\n\nb"]
    for name in "a.jsonl", "a.parquet", "a.csv.gz":
        tf.io.gfile.copy(write(tmp_path, name, LINES), f"ram://{name}", overwrite=True)
        assert read(f"ram://{name}", seqio.ShardInfo(0, 2)) == read(tmp_path / name, seqio.ShardInfo(0, 2))


@pytest.mark.slow_after_first
@pytest.mark.parametrize(
    ("name", "clean"),
    [
        ("a.jsonl", '{"text": "a\\nb", "more": [1]}\n{"text": "c"}\n'),
        ("a.csv", 'text,more\n"a\nb",1\nc,2\n'),
        ("a.tsv", 'more\ttext\n1\t"a\nb"\n2\tc\n'),
    ],
)
def test_files_as_people_save_them(tmp_path, name, clean):
    last = clean.rindex("\n", 0, -1)
    blank_lines = "\n" + clean[:last] + "\n \n" + clean[last:] + "\n"
    for text in (
        clean,
        "\ufeff" + clean,
        clean.replace("\n", "\r\n"),
        clean.replace("\n", "\r"),
        clean[:-1],
        blank_lines,
    ):
        (tmp_path / name).write_bytes(text.encode())
        assert read(tmp_path / name) == ["a\nb", "c"]


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("a.csv", "text\na\n".encode("utf-16"), "UTF-16"),
        ("a.csv", b"text\na\nb, c\n", "line 3: 2 columns, but the header has 1"),
        ("a.csv", b'text\na\n"b\nc\n', "line 3: a quote is out of place"),
        ("a.txt", b"a\n\ncaf\xe9\n", "line 3: not valid UTF-8"),
        ("a.jsonl", b'{"text": "a"}\n\n{"text": "b\n', "line 3: not JSON"),
        ("a.jsonl", b'{"text": "a"}\n{"body": "b", "id": 1}\n', r'line 2: no field "text" \(it has "body", "id"\)'),
        ("a.jsonl", b'{"text": "a"}\n{"text": null}\n', 'line 2: field "text" is null'),
        ("a.jsonl", b'{"text": "a"}\n{"text": "b"}{"text": "c"}\n', "line 2: not JSON"),
        ("a.jsonl", b'[{"text": "a"}]', "line 1: a list"),
        ("a.jsonl", b"\n\n", "holds no record"),
        ("a.jsonl.gz", gzip.compress(b'{"text": "a"}\n' * 9, mtime=0)[:-9], "cut off"),
        ("a.dat", b"a", "Pass format"),
    ],
)
def test_bad_file_names_the_place_and_the_cause(tmp_path, name, data, message):
    (tmp_path / name).write_bytes(data)
    with pytest.raises((sv.DataError, tf.errors.OpError), match=f"{name}.*{message}"):
        read(tmp_path / name)


def test_bad_line_deep_in_a_shard_has_its_number(tmp_path, small_blocks):
    path = texts.write_jsonl(tmp_path / "a.jsonl", [*LINES[:180], {}, *LINES[180:]])
    with pytest.raises(tf.errors.OpError, match=r"a\.jsonl, line 181"):
        read(path, seqio.ShardInfo(1, 2))


def test_bad_line_is_read_once_however_large_the_batch(tmp_path, monkeypatch):
    places = []
    monkeypatch.setattr(readers, "describe_place", lambda path, format, place: places.append(place) or "here")
    task = sv.add_task("t", {"train": texts.write_jsonl(tmp_path / "a.jsonl", ["a", {}])}, demo(), "lm")
    with pytest.raises(tf.errors.OpError, match="here: no field"):
        list(task.get_dataset({"targets": 8}).batch(4))
    assert len(places) == 1


def test_pattern_without_a_file(tmp_path):
    with pytest.raises(sv.DataError, match=r"No file matches .*\*\.jsonl"):
        read(tmp_path / "*.jsonl")


def test_skipping_is_a_choice_and_is_counted(tmp_path):
    (tmp_path / "a.jsonl").write_text('{"text": "a"}\nnot json\n{"id": 1}\n{"text": "b"}\n')
    task = sv.add_task("t", {"train": tmp_path / "a.jsonl"}, demo(), "lm", skip_bad_records=True)
    assert targets(task, num_epochs=2) == ids_of("abab")
    assert task.counts()["skipped_records"] == 2


@pytest.mark.parametrize(
    "name", ["a.jsonl.gz", "a.tfrecord", "a.tfrecord.gz", "a.txt.zst", "a.parquet", "a.csv", "a.jsonl"]
)
def test_damaged_file_is_an_error_of_ours(tmp_path, name):
    path = write(tmp_path, name, LINES[:20])
    source = file_source(path)
    data, dice, refused = path.read_bytes(), random.Random(0), 0
    for _ in range(150):
        at = dice.randrange(1, len(data))
        path.write_bytes(data[:at] + dice.randbytes(1) + data[at + dice.choice([1, 1, 9, len(data)]) :])
        try:
            found = [text.decode() for (text,) in source.rows(source.list_parts("train")[0], source.tally)]
        except sv.DataError:
            refused += 1
        else:
            # Only these formats have a checksum.
            assert found == LINES[:20] or not name.endswith(("gz", "tfrecord"))
    assert refused > 20


@pytest.mark.slow
def test_any_seqio_source(tmp_path):
    by_lines = seqio.TextLineDataSource({"train": str(write(tmp_path, "a.txt", LINES))})
    by_example = seqio.TFExampleDataSource(
        {"train": str(write(tmp_path, "a.tfrecord", LINES))}, {"text": tf.io.FixedLenFeature([], tf.string)}
    )
    for index, source in enumerate([by_lines, by_example, function_source([{"text": line} for line in LINES])]):
        task = sv.add_task(f"t{index}", source, demo(), "lm")
        assert targets(task) == ids_of(LINES)
        halves = [targets(task, shard_info=seqio.ShardInfo(host, 2), shuffle=True, seed=3) for host in range(2)]
        assert sorted(halves[0] + halves[1]) == sorted(ids_of(LINES))
    with pytest.raises(sv.DataError, match='no field "body"'):
        targets(sv.add_task("other", by_example, demo(), "lm", field="body"))


class _Loader:
    def __init__(self, text):
        self.text = text

    def load(self, split, shuffle_files):
        return tf.data.Dataset.from_tensors({"text": self.text})


def test_source_made_anew_is_the_same_and_another_is_not():
    makers = [
        lambda text: seqio.TFExampleDataSource({"train": "a"}, {text: tf.io.FixedLenFeature([], tf.string)}),
        lambda text: seqio.FunctionDataSource(_Loader(text).load, ["train"], caching_permitted=False),
    ]
    for name, make in zip("ab", makers, strict=True):
        assert sv.add_task(name, make("x"), demo(), "lm") is sv.add_task(name, make("x"), demo(), "lm")
        with pytest.raises(sv.DataError, match="another source"):
            sv.add_task(name, make("y"), demo(), "lm")


@pytest.mark.slow
def test_tfds(tmp_path):
    import tensorflow_datasets as tfds

    records = tf.data.Dataset.from_tensor_slices({"text": LINES})
    features = tfds.features.FeaturesDict({"text": tfds.features.Text()})
    tfds.dataset_builders.store_as_tfds_dataset(
        "tide_pools", "1.0.0", features, {"train": records}, data_dir=tmp_path, disable_shuffling=True
    )
    source = seqio.TfdsDataSource("tide_pools:1.0.0", str(tmp_path), splits=["train"])
    assert targets(sv.add_task("t", source, demo(), "lm")) == ids_of(LINES)


def test_json_that_only_python_reads_is_still_read(tmp_path):
    (tmp_path / "a.jsonl").write_text(json.dumps({"score": float("nan"), "big": 10**30, "text": "a"}))
    assert read(tmp_path / "a.jsonl") == ["a"]
