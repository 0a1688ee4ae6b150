"""Fields that say what to train on, markers in templates, and folders and files as they are published."""

import datetime
import json

import pyarrow
import pyarrow.parquet
import pytest
import sentencepiece
import seqio

import seqio_vocabs as sv
from tests import samples, texts
from tests.helpers import DEMO_MODEL, build_caches, demo, examples, ids_of, run_python, targets
from tests.references import reference

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
MARKERS = ["<|im_start|>", "<|im_end|>"]


def task_of(folder, records, objective, vocabulary=None, **options):
    seqio.TaskRegistry.reset()
    source = {"train": texts.write_jsonl(folder / "a.jsonl", records)}
    return sv.add_task("t", source, vocabulary or demo(), objective, **options)


def test_labels_and_attention_masks(tmp_path):
    records = [
        {"input_ids": [5, 6, 7, 0, 0], "labels": [-100, 6, 7, 0, -100], "attention_mask": [1, 1, 1, 0, 0]},
        {"input_ids": [0, 8, 9], "completion_mask": [0, 0, 1], "attention_mask": [0, 1, 1]},
    ]
    expected = [{"targets": [5, 6, 7], "loss_mask": [0, 1, 1]}, {"targets": [8, 9], "loss_mask": [0, 1]}]
    assert examples(task_of(tmp_path, records, "tokens")) == expected
    assert examples(task_of(tmp_path, [{"input_ids": [5, 6], "labels": [5, 6]}], "tokens")) == [{"targets": [5, 6]}]
    with pytest.raises(sv.DataError, match="shifted"):
        examples(task_of(tmp_path, [{"input_ids": [5, 6], "labels": [6, -100]}], "tokens"))
    with pytest.raises(sv.BadRecordError, match="labels=True"):
        sv.Tokens().encode(records[0], demo().as_tokenizer())


def test_a_cache_without_the_labels_is_refused_and_one_with_them_needs_no_source(tmp_path):
    records = [{"input_ids": [5, 6], "labels": [-100, 6]}]
    task_of(tmp_path, records, sv.Tokens(labels=False))
    build_caches(tmp_path / "old")
    task = task_of(tmp_path, records, "tokens")
    with pytest.raises(sv.CacheError, match="labels"):
        examples(task, use_cached=True)
    build_caches(tmp_path / "new", "--ignore_other_caches")
    (tmp_path / "a.jsonl").unlink()
    seqio.TaskRegistry.reset()
    task = sv.add_task("t", {"train": tmp_path / "a.jsonl"}, demo(), "tokens")
    assert examples(task, use_cached=True) == [{"targets": [5, 6], "loss_mask": [0, 1]}]


def test_a_marker_is_a_token_in_a_template_and_text_in_a_field(tmp_path):
    vocabulary, objective = demo(extra_tokens=["fra_Latn"]), sv.TextToText("{q} <extra_id_0>", "fra_Latn {a}")
    task = task_of(
        tmp_path, [{"q": "crab", "a": "kelp"}, {"q": "a <extra_id_0> b", "a": "kelp"}], objective, vocabulary
    )
    with pytest.warns(UserWarning, match="line 2: the data spells <extra_id_0>"):
        found = examples(task)
    encode = sentencepiece.SentencePieceProcessor(model_file=DEMO_MODEL).encode
    sentinel = vocabulary.sentinel_id(0)
    assert [x["inputs"] for x in found] == [[*encode(text), sentinel, 1] for text in ("crab", "a <extra_id_0> b")]
    assert found[0]["targets"] == [vocabulary.as_tokenizer()._spec.find("fra_Latn"), *encode("kelp"), 1]
    assert vocabulary.decode(found[0]["targets"]) == found[0]["targets_pretokenized"].decode()
    assert task.counts()["spelled_markers"] == 1


@pytest.mark.xdist_group("smollm2")
def test_chatml_in_a_template_and_listed_tokens_in_documents(tmp_path):
    vocabulary, encode = samples.load("smollm2", t5_start_tokens=True), reference("smollm2").encode
    objective = sv.TextToText("<|im_start|>user\n{q}<|im_end|>", "{a}", inputs_eos=False)
    (example,) = examples(task_of(tmp_path, [{"q": "Tide?", "a": "Six."}], objective, vocabulary))
    assert [vocabulary.to_source_ids(example["inputs"])] == encode(["<|im_start|>user\nTide?<|im_end|>"])
    records = [{"text": "a<|im_start|>b<repo_name>"}]
    with pytest.warns(UserWarning, match="spells the special token <repo_name>"):
        (ids,) = targets(task_of(tmp_path, records, "lm", vocabulary, parse_special_tokens=["<|im_start|>"]))
    assert vocabulary.to_source_ids(ids[:-1]) == sum(encode(["a<|im_start|>b<repo", "_name>"]), [])  # noqa: RUF017


@pytest.mark.xdist_group("smollm2")
def test_text_may_end_in_another_token_than_chats(tmp_path):
    vocabulary = samples.load("smollm2", t5_start_tokens=True, pad_token="<pad>")
    task = task_of(tmp_path, [{"text": "Tide."}], sv.LM(end_token="<|endoftext|>"), vocabulary)
    expected = reference("smollm2").encode(["Tide.<|endoftext|>"])
    assert vocabulary.id_to_token(vocabulary.eos_id) == "<|im_end|>"
    assert vocabulary.to_source_ids(targets(task, {"targets": 16})) == expected
    build_caches(tmp_path / "cache")
    assert vocabulary.to_source_ids(targets(task, {"targets": 16}, use_cached=True)) == expected
    with pytest.raises(sv.CacheError, match="end_token"):
        targets(task_of(tmp_path, [{"text": "Tide."}], "lm", vocabulary), use_cached=True)


def test_indented_json_objects(tmp_path):
    for count in 1, 2:
        seqio.TaskRegistry.reset()
        (tmp_path / "a.json").write_text(json.dumps({"id": [1], "text": "crab"}, indent=2) * count)
        assert targets(sv.add_task("t", {"train": tmp_path / "a.json"}, demo(), "lm")) == ids_of(["crab"] * count)
    with pytest.raises(sv.DataError, match="format='json'"):
        targets(sv.add_task("u", {"train": (tmp_path / "a.json").rename(tmp_path / "a.jsonl")}, demo(), "lm"))


def test_nanoseconds_without_pandas(tmp_path):
    times = pyarrow.array([1_000_001_001], pyarrow.timestamp("ns"))
    nested = pyarrow.StructArray.from_arrays([pyarrow.ListArray.from_arrays([0, 1], times)], ["seen"])
    pyarrow.parquet.write_table(pyarrow.table({"text": ["a"], "at": times, "meta": nested}), tmp_path / "a.parquet")
    code = f"""
import sys
class NoPandas:
    def find_spec(name, *_):
        if name == "pandas":
            raise ImportError(name)
sys.meta_path.insert(0, NoPandas)
from seqio_vocabs.sources import files, part, selection
source = files.Files({{"train": "{tmp_path}/a.parquet"}}, selection.Selection({{}}, (dict,)), part.ReadOptions())
print(list(source.peek("train")))
"""
    at = datetime.datetime(1970, 1, 1, 0, 0, 1, 1)
    assert run_python("-c", code) == f"{[{'text': 'a', 'at': at, 'meta': {'seen': [at]}}]}\n"
