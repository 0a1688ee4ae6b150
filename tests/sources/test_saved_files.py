"""Files as people save them."""

import bz2
import json
import lzma

import pyarrow
import pytest
import seqio
import tensorflow as tf
from array_record.python.array_record_module import ArrayRecordWriter

import seqio_vocabs as sv
from tests import texts
from tests.helpers import demo, examples, ids_of, targets, write

LINES = ["crab", 'kelp, "weed"', "海藻; tide"]
ERRORS = (sv.DataError, tf.errors.OpError)


def task_of(path, objective="lm", **options):
    seqio.TaskRegistry.reset()
    return sv.add_task("t", {"train": path}, options.pop("vocabulary", demo()), objective, **options)


@pytest.mark.filterwarnings("ignore:.*above the header")
@pytest.mark.parametrize(
    "text",
    [
        'id;text\n1;crab\n2;"kelp, ""weed"""\n3;"海藻; tide"\n',
        'id\ttext\n1\tcrab\n2\t"kelp, ""weed"""\n3\t海藻; tide\n',
        'id, text\n1, crab\n2, "kelp, ""weed"""\n3, 海藻; tide\n',
        'id,Text\n1,crab\n2,"kelp, ""weed"""\n3,海藻; tide\n',
        'Shore words\n\nid,text\n1,crab\n2,"kelp, ""weed"""\n3,海藻; tide\n',
    ],
)
def test_a_table_with_one_reading(tmp_path, text):
    (tmp_path / "a.csv").write_text(text)
    assert targets(task_of(tmp_path / "a.csv")) == ids_of(LINES)


def test_a_table_with_two_readings(tmp_path):
    (tmp_path / "a.csv").write_text("a;text;b\ttext\n1;2;3\t4\n")
    with pytest.raises(sv.DataError, match="semicolons or line 1 with tabs"):
        targets(task_of(tmp_path / "a.csv"))


@pytest.mark.slow_after_first
@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.csv", "inputs,targets\na,b\n\ufeffinputs,targets\nc,d\n", "line 3: the header appears again"),
        (
            "a.jsonl",
            '{"inputs":"a","targets":"b"}\n{"inputs":"x","targets":NaN}\n{"inputs":"c","targets":"d"}',
            "line 2: .*NaN",
        ),
        (
            "a.jsonl",
            '{"inputs":"a","targets":"b"}\n{"inputs":"\\ud83d","targets":"x"}\n{"inputs":"c","targets":"d"}',
            "line 2: .*surrogate",
        ),
        (
            "a.jsonl",
            '{"inputs":"a","targets":"b"}\n{"inputs":"%s","targets":"x"}\n{"inputs":"c","targets":"d"}' % ("x" * 200),
            "line 2: .*over the limit",
        ),
    ],
    ids=["header", "nan", "surrogate", "large"],
)
def test_a_bad_record_is_named_or_skipped(tmp_path, name, text, message):
    (tmp_path / name).write_text(text)
    options = {"objective": "text_to_text", "vocabulary": demo(max_document_bytes=100)}
    with pytest.raises(ERRORS, match=f"{name}, {message}"):
        examples(task_of(tmp_path / name, **options))
    task = task_of(tmp_path / name, skip_bad_records=True, **options)
    assert targets(task) == ids_of("bd") and task.counts()["skipped_records"] == 1


def test_more_formats(tmp_path):
    data, records = write(tmp_path, "a.jsonl", LINES).read_bytes(), [{"text": line} for line in LINES]
    (tmp_path / "a.jsonl.xz").write_bytes(lzma.compress(data))
    (tmp_path / "a.jsonl.bz2").write_bytes(bz2.compress(data))
    (tmp_path / "a.json").write_text(json.dumps(records, indent=1))
    table = pyarrow.Table.from_pylist(records)
    for name, new in ("a.arrow", pyarrow.ipc.new_stream), ("b.arrow", pyarrow.ipc.new_file):
        with new(str(tmp_path / name), table.schema) as writer:
            writer.write_table(table)
    writer = ArrayRecordWriter(str(tmp_path / "a.array_record"), "group_size:1")
    for record in records:
        writer.write(seqio.dict_to_tfexample(record).SerializeToString())
    writer.close()
    for name in "README.md", "dataset_info.json", "state.json", ".gitattributes":
        (tmp_path / name).write_text('{"about": "crabs"}')
    assert targets(task_of(tmp_path)) == ids_of(LINES) * 7


def test_a_license_among_text_files_is_a_document(tmp_path):
    for name, line in zip(("a.txt", "license.txt", "z.txt"), LINES, strict=True):
        (tmp_path / name).write_text(line)
    assert targets(task_of(tmp_path)) == ids_of(LINES)


@pytest.mark.parametrize("pattern", ["**", "**.jsonl", "**/*.jsonl"])
def test_two_stars_reach_subfolders(tmp_path, pattern):
    (tmp_path / "x" / "y").mkdir(parents=True)
    for folder, line in zip((".", "x", "x/y"), LINES, strict=True):
        texts.write_jsonl(tmp_path / folder / "a.jsonl", [line])
    assert targets(task_of(tmp_path / pattern)) == ids_of(LINES)


@pytest.mark.parametrize("name", ["b.parquet", "b.jsonl.gz"])
def test_a_file_without_bytes_was_cut_off(tmp_path, name):
    write(tmp_path, "a.jsonl", LINES)
    (tmp_path / name).touch()
    with pytest.raises(sv.DataError, match=f"{name}.*cut off"):
        targets(task_of(tmp_path))
