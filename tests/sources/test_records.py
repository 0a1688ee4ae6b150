"""With no option set, no record is trained on twice, in part, or without what gives it its meaning."""

import gzip
import json
import shutil

import numpy as np
import pytest
import seqio

import seqio_vocabs as sv
from tests import samples, texts
from tests.helpers import build_caches, demo, examples, ids_of, targets
from tests.references import reference

MARKERS = ["<|im_start|>", "<|im_end|>"]
CHATML = sv.Chat(template="chatml")


def task_of(folder, records, objective, vocabulary=None, **options):
    seqio.TaskRegistry.reset()
    source = {"train": texts.write_jsonl(folder / "a.jsonl", records)}
    return sv.add_task("t", source, vocabulary or demo(extra_tokens=MARKERS), objective, **options)


def paragraphs(record):
    return [{"text": paragraph} for paragraph in record["text"].split("\n")]


def test_all_that_one_record_yields_lies_on_one_side_of_a_holdout(tmp_path):
    records = [{"text": "\n".join(f"{number} part {part}" for part in range(5))} for number in range(200)]
    task = task_of(tmp_path, records, "lm", holdout=0.3, preprocess=paragraphs)
    vocabulary = task.output_features["targets"].vocabulary
    train, held = ([vocabulary.decode(ids).split()[0] for ids in targets(task, split=x)] for x in task.splits)
    assert not set(train) & set(held)
    assert len(train) + len(held) == 1000 and 40 < len(set(held)) < 80


@pytest.mark.filterwarnings("ignore:.*truncated")
@pytest.mark.parametrize("is_cached", [False, True])
def test_ids_with_labels_are_truncated_and_plain_ids_are_split(is_cached, tmp_path):
    ids = list(range(3, 23))
    task = task_of(tmp_path, [{"input_ids": ids, "labels": [-100] * 5 + ids[5:]}], "tokens")
    if is_cached:
        build_caches(tmp_path / "cache")
        rows = sv.open_dataset(tmp_path / "cache" / "t", {"targets": 8}, num_epochs=1)
        assert len(rows) == 1 and rows[0]["decoder_input_tokens"][:7].tolist() == ids[:7]
    found = examples(task, {"targets": 8}, use_cached=is_cached)
    assert found == [{"targets": ids[:8], "loss_mask": [0] * 5 + [1] * 3}]
    assert task.counts()["truncated_examples"] == 1
    assert targets(task_of(tmp_path, [{"input_ids": ids}], "tokens"), {"targets": 8}) == [ids[:8], ids[8:16], ids[16:]]


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.transformers
@pytest.mark.xdist_group("qwen3")
def test_each_answer_is_trained_once_with_its_reasoning(tmp_path):
    transformers = pytest.importorskip("transformers")
    theirs = transformers.PreTrainedTokenizerFast.from_pretrained(samples.path("qwen3").parent)
    messages = [
        message
        for word in ("one", "two", "three")
        for message in (
            {"role": "user", "content": f"Say {word}."},
            {"role": "assistant", "content": f"It is {word}.", "reasoning_content": f"Think {word}."},
        )
    ]
    found = examples(task_of(tmp_path, [{"messages": messages}], "chat", samples.load("qwen3")))
    assert [x["targets"] for x in found] == [
        theirs.apply_chat_template(messages[:end], return_dict=False) for end in (2, 4, 6)
    ]
    assert [theirs.decode(np.compress(x["loss_mask"], x["targets"])) for x in found] == [
        f"<think>\nThink {word}.\n</think>\n\nIt is {word}.<|im_end|>" for word in ("one", "two", "three")
    ]


def conversation(*roles):
    return {"messages": [{"role": role, "content": f"crab {number}"} for number, role in enumerate(roles)]}


def test_roles(tmp_path):
    expected = examples(task_of(tmp_path, [conversation("user", "assistant", "user", "assistant")], CHATML))
    assert examples(task_of(tmp_path, [conversation("user", "bot", "human", "gpt")], CHATML)) == expected
    misspelt = [conversation("user", "asistant", "user", "assistant")]
    with pytest.raises(sv.DataError, match=r"line 1.*'asistant'.*other_roles"):
        examples(task_of(tmp_path, misspelt, CHATML))
    (example,) = examples(task_of(tmp_path, misspelt, sv.Chat(template="chatml", other_roles=["asistant"])))
    assert sum(example["loss_mask"]) * 2 == sum(expected[0]["loss_mask"])


@pytest.mark.filterwarnings("ignore:.*(truncated|dropped)")
@pytest.mark.parametrize("is_cached", [False, True])
def test_a_pair_that_differs_only_after_the_cut_is_dropped(is_cached, tmp_path):
    records = [{"prompt": "Tide?", "chosen": f"{same} yes", "rejected": f"{same} no"} for same in (" so" * 40, "")]
    task = task_of(tmp_path, records, "preference")
    if is_cached:
        build_caches(tmp_path / "cache")
        rows = sv.open_dataset(tmp_path / "cache" / "t", {"targets": 16}, num_epochs=1, packing=None)
        assert len(rows) == 1 and rows.origins(0)[0].document == 1
    (pair,) = examples(task, {"targets": 16}, use_cached=is_cached)
    assert pair["chosen"] != pair["rejected"] and task.counts()["dropped_examples"] == 1


@pytest.mark.filterwarnings("ignore:.*empty")
@pytest.mark.parametrize("name", ["a.jsonl", "a.csv"])
def test_an_empty_text_is_dropped_and_counted(name, tmp_path):
    texts.write_jsonl(tmp_path / "a.jsonl", [{"text": text} for text in ("crab", "", "kelp")])
    (tmp_path / "a.csv").write_text("id,text\n1,crab\n2,\n3,kelp\n")
    task = sv.add_task("t", {"train": tmp_path / name}, demo(), "lm")
    assert targets(task) == ids_of(["crab", "kelp"]) and task.counts()["dropped_records"] == 1
    build_caches(tmp_path / "cache")
    assert targets(task, use_cached=True) == ids_of(["crab", "kelp"])


@pytest.mark.xdist_group("smollm2")
def test_text_that_was_rendered_with_a_template(tmp_path):
    text, vocabulary = "<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\nHo<|im_end|>", samples.load("smollm2")
    task = task_of(tmp_path, [{"text": text}] * 3, "lm", vocabulary)
    with pytest.warns(UserWarning, match="parse_special_tokens") as said:
        targets(task)
    assert len(said) == 1 and task.counts()["spelled_markers"] == 3
    task = task_of(tmp_path, [{"text": text}], "lm", vocabulary, parse_special_tokens=True)
    assert targets(task) == reference("smollm2").encode([text])


def by_hand(path):
    steps = [seqio.map_over_dataset(lambda line: {"targets": line}), seqio.preprocessors.tokenize]
    features = {"targets": seqio.Feature(demo())}
    source = seqio.TextLineDataSource({"train": str(path)})
    return seqio.TaskRegistry.add("t", source, features, [*steps, seqio.CacheDatasetPlaceholder()])


@pytest.mark.slow_after_first
@pytest.mark.parametrize("kind", ["small", "compressed", "by hand"])
def test_a_cache_of_sorted_records_is_mixed_in_a_shuffled_stream(kind, tmp_path):
    words = " of the tide" * 30 * (kind == "compressed")
    lines = "".join(f"{label} {number}{words}\n" for label in ("crab", "water") for number in range(10_000))
    (tmp_path / "a.txt").write_text(lines)
    (tmp_path / "a.txt.gz").write_bytes(gzip.compress(lines.encode()))
    path = tmp_path / ("a.txt.gz" if kind == "compressed" else "a.txt")
    task = by_hand(path) if kind == "by hand" else sv.add_task("t", {"train": path}, demo(), "lm")
    build_caches(tmp_path / "cache")
    dataset = task.get_dataset({"targets": 256}, use_cached=True, shuffle=True, seed=3)
    crab = ids_of(["crab"])[0][:-1]
    starts = next(dataset.map(lambda x: x["targets"][: len(crab)]).batch(30_000).as_numpy_iterator())
    shares = (starts == crab).all(1).reshape(10, 2000).mean(1)
    assert shares.mean() == 0.5 and shares.min() > 0.2 and shares.max() < 0.8


@pytest.mark.xdist_group("mistral")
def test_a_model_whose_config_turns_off_the_prefix_space_is_refused(tmp_path):
    shutil.copy(samples.path("mistral"), tmp_path / "tokenizer.model")
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"add_prefix_space": False}))
    with pytest.raises(sv.Error, match="add_prefix_space"):
        sv.load(tmp_path)
