"""The columns beside a cache's shards."""

import datetime
import gzip
import json
import shutil
from pathlib import Path

import pyarrow
import pyarrow.parquet
import pytest

import seqio_vocabs as sv
from seqio_vocabs.sources import shares
from tests.cache.helpers import add_task, contents, documents, error_of, expected_ids, vocabulary, write_jsonl
from tests.migrations import cases_0_3

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def table(name="t", split="train"):
    return pyarrow.parquet.read_table(f"cache/{name}/{split}.columns.parquet").to_pylist()


def write(path, records):
    """Returns each record's line or row."""
    if path.endswith(".parquet"):
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), path, row_group_size=70)
        return list(range(1, len(records) + 1))
    end = "\r\n" if "windows" in path else "\n"
    lines = [line for n, record in enumerate(records) for line in (*[" "] * (n % 50 == 7), json.dumps(record))]
    data = ("\ufeff" * ("windows" in path) + end.join(lines)).encode()
    Path(path).write_bytes(gzip.compress(data) if path.endswith(".gz") else data)
    return [number for number, line in enumerate(lines, 1) if line.strip()]


@pytest.mark.parametrize("later", [False, True], ids=["at once", "later"])
@pytest.mark.parametrize("name", ["a.jsonl", "windows.jsonl", "a.jsonl.gz", "a.parquet"])
def test_each_document_has_its_records_place_and_values(name, later, monkeypatch):
    monkeypatch.setattr(shares, "BLOCK_BYTES", 4000)
    texts = ["" if number % 97 == 5 else text for number, text in enumerate(documents(400))]
    records = [{"text": text, "id": number, "meta": {"even": number % 2 == 0}} for number, text in enumerate(texts)]
    places = [
        (str(Path(x).absolute()), n)
        for x, some in ((name, records[:300]), (f"b{name}", records[300:]))
        for n in write(x, some)
    ]
    task, options = add_task({"train": [name, f"b{name}"]}), {"workers": 1, "min_shards": 5}
    if later:
        sv.build_cache(task, "cache", **options, columns=["id"])
        before, encode = contents("cache/t"), sv.Tokenizer.encode_flat
        monkeypatch.setattr(sv.Tokenizer, "encode_flat", lambda self, x: 1 / (not any(x)) and encode(self, x))
    sv.build_cache(task, "cache", **options, columns=["meta.even"] if later else ["id", "meta.even"])
    if later:
        assert {x for x, data in contents("cache/t").items() if data != before[x]} == {
            "columns.json",
            "train.columns.parquet",
        }
    rows, found, ids = sv.open_dataset("cache/t", {"targets": 8}), table(), expected_ids(texts)
    assert sorted(row["id"] for row in found) == [number for number, text in enumerate(texts) if text]
    for number, row in enumerate(found):
        id = row["id"]
        assert (row["document"], row["tokens"], row["meta.even"]) == (number, len(ids[id]), id % 2 == 0)
        assert (row["file"], row["record"]) == places[id]
        assert rows.document(sv.Origin("t", number, 0, 0, 0))["targets"].tolist() == ids[id]


def halves(record):
    return [{"text": half, "half": half[:9]} for half in (record["text"][:20], record["text"][20:]) if "7" not in half]


@pytest.mark.parametrize("later", [False, True])
def test_a_step_makes_the_fields_and_a_holdout_parts_them(later):
    texts = documents(200)
    task = add_task(write_jsonl("train.jsonl", texts), preprocess=halves, holdout=0.3)
    for columns in [[]] * later + [["half"]]:
        sv.build_cache(task, "cache", workers=1, min_shards=3, columns=columns)
    found = sorted((row["record"], row["half"]) for split in ("train", "validation") for row in table(split=split))
    assert found == sorted((n, x["half"]) for n, text in enumerate(texts, 1) for x in halves({"text": text}))


def test_conversations_that_are_dropped_or_skipped():
    def chat(number):
        turns = [
            {"role": "user", "content": "low"},
            {"role": ["assistant", "user", "nobody"][number % 3], "content": "tide"},
        ]
        return {"messages": turns, "id": number}

    vocab, source = (
        vocabulary(extra_tokens=["<|im_start|>", "<|im_end|>"]),
        write_jsonl("a.jsonl", map(chat, range(30))),
    )
    task = add_task(source, objective=sv.Chat(template="chatml"), vocab=vocab, skip_bad_records=True)
    for columns in [], ["id"]:
        sv.build_cache(task, "cache", workers=1, columns=columns)
    assert [(row["record"], row["id"]) for row in table()] == [(n + 1, n) for n in range(0, 30, 3)]


@pytest.mark.parametrize(
    ("first", "last", "kind", "stored"),
    [
        (1, 0.5, "DOUBLE", [1.0, 0.5]),
        (None, 2**62 + 1, "BIGINT", [None, 2**62 + 1]),
        (7, "x'7", "VARCHAR", ["7", "x'7"]),
        (1, 2**63 + 1, "VARCHAR", ["1", str(2**63 + 1)]),
        ("2020-01-01", "2021-02-03", "VARCHAR", ["2020-01-01", "2021-02-03"]),
        ([], [1, 2.5], "DOUBLE[]", [[], [1.0, 2.5]]),
        (None, {"a": 1}, "VARCHAR", [None, '{"a":1}']),
        ("a", "\ud83d", "VARCHAR", ["a", "\\ud83d"]),
    ],
)
def test_a_type_comes_from_all_the_values(first, last, kind, stored):
    name = """it's "odd" $1"""
    records = [{"text": "kelp", name: first}] * 1500 + [{"text": "crab", name: last}]
    sv.build_cache(add_task(write_jsonl("a.jsonl", records)), "cache", workers=1, min_shards=2, columns=[name])
    assert json.loads(Path("cache/t/columns.json").read_text())["types"][name] == kind
    assert [row[name] for row in table()[-2:]] == stored


def test_dates_and_times_stay_such():
    record = {"text": "kelp", "day": datetime.date(2020, 1, 2), "time": datetime.datetime(2020, 1, 2, 3, 4, 5, 6)}
    write("a.parquet", [record])
    sv.build_cache(add_task("a.parquet"), "cache", workers=1, columns=["day", "time"])
    assert [table()[0][name] for name in ("day", "time")] == [record["day"], record["time"]]


def test_wrong_names_and_damage(texts, cache, build):
    add_task()
    assert "can't be named 'Tokens'" in error_of(cache("--columns=Tokens"))
    assert "has a field 'scor'" in error_of(cache("--columns=scor")) and "already cached in" in build()
    Path("cache/t/train.columns.parquet").write_bytes(b"PAR1")
    with pytest.raises(sv.CacheError, match=r"missing or altered.*--columns record"):
        sv.open_dataset(sv.View("cache/t", name="v", where="tokens > 0"), {"targets": 8})
    assert "--columns record" in error_of(cache("--verify"))
    assert "now with its columns" in build("--columns=record") and "verified" in build("--verify")


def test_a_cache_of_an_earlier_release_gets_its_columns():
    shutil.unpack_archive(cases_0_3.STORED / "files.tar.xz", ".")
    cases_0_3.register()
    view = sv.View("cache/lm", name="odd", where="record % 2 = 1")
    with pytest.raises(sv.CacheError, match=r"has no columns.*--columns"):
        sv.open_dataset(view, {"targets": 8})
    before = contents("cache/lm")
    sv.build_cache("lm", "cache", columns=["text"])
    assert contents("cache/lm").items() > before.items()
    lines = Path("a.jsonl").read_text().splitlines()
    assert [row["text"] for row in table("lm")] == [json.loads(lines[row["record"] - 1])["text"] for row in table("lm")]
    assert sv.open_dataset(view, {"targets": 8}).counts()["odd"]["rows"]


def test_float32_scores_and_infinities_compare_as_in_the_source():
    scores = pyarrow.array([0.1, 0.7, 0.9, float("inf"), float("nan"), None], pyarrow.float32())
    pyarrow.parquet.write_table(pyarrow.table({"text": ["kelp"] * 6, "score": scores}), "a.parquet")
    sv.build_cache(sv.add_task("t", {"train": "a.parquet"}, vocabulary(), "lm"), "cache", columns=["score"], workers=1)
    for where, expected in {"score >= 0.7": [1, 2, 3], "score <= 0.1": [0], "score is null": [4, 5]}.items():
        rows = sv.open_dataset(sv.View("cache/t", name="v", where=where), {"targets": 64}, num_epochs=1)
        assert sorted(origin.document for origin in rows.origins(0)) == expected


def test_a_rebuilt_cache_keeps_its_columns_and_a_built_in_name_is_refused():
    write("a.jsonl", [{"text": "kelp", "id": 7, "tokens": 900}])
    task = sv.add_task("t", {"train": "a.jsonl"}, vocabulary(), "lm")
    with pytest.raises(sv.DataError, match="a column 'tokens' of its own"):
        sv.build_cache(task, "cache", columns=["tokens"])
    sv.build_cache(task, "cache", columns=["id"], workers=1)
    sv.build_cache(task, "cache", overwrite=True, workers=1)
    assert table()[0]["id"] == 7


def test_a_csv_row_that_lacks_only_a_stored_column_is_still_a_document():
    Path("a.csv").write_text("Text,Score\nkelp,1\ncrab\notter,3\n")
    sv.build_cache(add_task({"train": "a.csv"}, skip_bad_records=True), "cache", columns=["score"], workers=1)
    assert [(row["record"], row["score"]) for row in table()] == [(2, "1"), (3, None), (4, "3")]


def test_an_id_of_over_64_bits_is_stored_whole():
    ids = [2**100 + 1, 2**100 + 2]
    Path("a.jsonl").write_text("".join(json.dumps({"text": "kelp", "id": id}) + "\n" for id in ids))
    sv.build_cache(add_task({"train": "a.jsonl"}), "cache", columns=["id"], workers=1)
    assert [row["id"] for row in table()] == list(map(str, ids))


def test_a_documents_file_is_known_where_records_were_dropped():
    for name in "a", "b":
        write_jsonl(f"{name}.jsonl", ["", name, "", name])
    sv.build_cache(add_task({"train": "?.jsonl"}), "cache", workers=1, max_shards=1)
    rows = sv.open_dataset("cache/t", {"targets": 8}, packing=None, shuffle=False)
    files = [Path(rows.source_file(rows.origins(row)[0])).name for row in range(4)]
    assert files == ["a.jsonl", "a.jsonl", "b.jsonl", "b.jsonl"]


def test_without_columns_an_earlier_manifest_tells_a_documents_file():
    shutil.unpack_archive(cases_0_3.STORED / "files.tar.xz", ".")
    split = json.loads(Path("cache/folder/manifest.json").read_text())["splits"]["train"]
    assert split["shards"][0]["sources"] == [[0, 12], [1, 36]]
    rows = sv.open_dataset("cache/folder", {"targets": 8})
    files = [rows.source_file(sv.Origin("folder", document, 0, 1, 0)) for document in (11, 12)]
    assert files == [file["path"] for file in split["files"]]
