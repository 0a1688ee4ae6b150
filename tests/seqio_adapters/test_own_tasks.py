"""A user's steps, kept fields, paths and objectives, from every source and through a cache."""

import dataclasses
import functools

import gin
import numpy as np
import pytest
import seqio
import tensorflow as tf

import seqio_vocabs as sv
from seqio_vocabs.seqio_adapters.registering.gin_tasks import register_from_gin
from tests import texts
from tests.helpers import DEMO_MODEL, build_caches, demo, examples, function_source, ids_of, listed, targets, write

ERRORS = (sv.DataError, tf.errors.OpError)
RECORDS = [
    {"id": n, "meta": {"body": f"crab {n}"}, "answers": {"text": [f"kelp {n}", "weed"]}, "score": n / 2}
    for n in range(9)
]


def odd_ones_twice(record):
    return [record, record] if record["id"] % 2 else None


def with_image(record):
    return record | {"image": b"\xff\0" * record["id"], "grid": [[record["id"]], [1, 2]]}


@gin.configurable
def prefixed(record, prefix="q: "):
    return record | {"text": prefix + record["text"]}


def nested_source():
    columns = {
        "id": [x["id"] for x in RECORDS],
        "score": [x["score"] for x in RECORDS],
        "meta": {"body": [x["meta"]["body"] for x in RECORDS]},
        "answers": {"text": [x["answers"]["text"] for x in RECORDS]},
    }
    return seqio.FunctionDataSource(lambda split, shuffle_files: tf.data.Dataset.from_tensor_slices(columns), ["train"])


@pytest.mark.slow_after_first
@pytest.mark.parametrize("cached", [False, True])
@pytest.mark.parametrize("kind", ["files", "function"])
def test_steps_paths_and_kept_fields(tmp_path, kind, cached):
    source = {"train": texts.write_jsonl(tmp_path / "a.jsonl", RECORDS)} if kind == "files" else nested_source()
    objective, kept = (
        sv.TextToText("{meta.body}", "{answers.text[0]}"),
        ["id", "score", "answers.text", "image", "grid"],
    )
    task = sv.add_task("t", source, demo(), objective, preprocess=[odd_ones_twice, with_image], keep_fields=kept)
    if cached:
        build_caches(tmp_path / "cache")
    found, numbers = examples(task, {"inputs": 9, "targets": 9}, use_cached=cached), [1, 1, 3, 3, 5, 5, 7, 7]
    assert [x["inputs"] for x in found] == ids_of(f"crab {n}" for n in numbers)
    assert [x["targets"] for x in found] == ids_of(f"kelp {n}" for n in numbers)
    expected = [[n, n / 2, [b"kelp %d" % n, b"weed"], b"\xff\0" * n, [[n], [1, 2]]] for n in numbers]
    assert [[x[name] for name in kept] for x in found] == expected
    assert cached or task.counts()["dropped_records"] == 5


@pytest.mark.parametrize("objective", ["lm", "span_corruption", "prefix_lm"])
def test_kept_fields_follow_a_document_that_is_cut(tmp_path, objective):
    records = [{"text": text, "id": number} for number, text in enumerate(texts.english()[:5])]
    task = sv.add_task(
        "t", {"train": texts.write_jsonl(tmp_path / "a.jsonl", records)}, demo(), objective, keep_fields=["id"]
    )
    ids = [x["id"] for x in examples(task, {"inputs": 64, "targets": 64})]
    assert ids == sorted(ids) and set(ids) == set(range(5)) and len(ids) > 20


def test_a_key_that_is_spelled_like_a_path_wins(tmp_path):
    path = texts.write_jsonl(tmp_path / "a.jsonl", [{"a.b": "crab", "a": {"b": "kelp"}}])
    assert targets(sv.add_task("t", {"train": path}, demo(), "lm", field="a.b")) == ids_of(["crab"])


def test_a_step_that_raises_is_reported_with_its_place(tmp_path):
    path = texts.write_jsonl(tmp_path / "a.jsonl", ["a", "b", {"body": "c"}])
    with pytest.raises(ERRORS, match=r"a\.jsonl, line 3: the step prefixed raised KeyError"):
        targets(sv.add_task("t", {"train": path}, demo(), "lm", preprocess=prefixed))


def test_a_step_may_yield_one_record_and_edit_it_in_between(tmp_path):
    def each_answer(record):
        for answer in record["answers"]["text"]:
            record["meta"]["body"] = answer
            yield record

    source = {"train": texts.write_jsonl(tmp_path / "a.jsonl", RECORDS[:1])}
    task = sv.add_task("t", source, demo(), "lm", field="meta.body", preprocess=each_answer)
    assert targets(task) == ids_of(["kelp 0", "weed"])


def test_a_kept_number_is_never_rounded(tmp_path):
    path = texts.write_jsonl(tmp_path / "a.jsonl", [{"text": "a", "id": 0.5}, {"text": "b", "id": 2**24 + 1}])
    with pytest.raises(ERRORS, match=r"line 2: .*16777217"):
        targets(sv.add_task("t", {"train": path}, demo(), "lm", keep_fields=["id"]))


def test_a_read_warns_of_a_file_that_the_cache_lacks(tmp_path):
    write(tmp_path, "a.jsonl", ["crab"])
    sv.add_task("t", {"train": str(tmp_path / "*.jsonl")}, demo(), "lm")
    build_caches(tmp_path / "cache")
    write(tmp_path, "b.jsonl", ["kelp"])
    seqio.TaskRegistry.reset()
    task = sv.add_task("t", {"train": str(tmp_path / "*.jsonl")}, demo(), "lm")
    with pytest.warns(UserWarning, match=r"b\.jsonl is new"):
        assert targets(task, use_cached=True) == ids_of(["crab"])


def test_steps_from_gin_and_an_edited_prompt(tmp_path):
    def register(prefix):
        seqio.TaskRegistry.reset()
        files = ["seqio_vocabs/configs/vocabularies/t5.gin", "seqio_vocabs/configs/objectives/lm.gin"]
        settings = [f"TOKENIZER={DEMO_MODEL!r}", "TASK_NAME='t'", f"DATA={{'train': {path!r}}}"]
        steps = ["seqio_vocabs.add_task.preprocess=[@prefixed]", f"prefixed.prefix={prefix!r}"]
        return seqio.get_mixture_or_task(register_from_gin(files, settings + steps, []))

    path = texts.write_jsonl(tmp_path / "a.jsonl", ["crab"])
    register("the ")
    build_caches(tmp_path / "cache")
    assert targets(register("the "), use_cached=True) == ids_of(["the crab"])
    with pytest.raises(sv.CacheError, match="prefix has changed"):
        targets(register("a "), use_cached=True)


def test_tokens_with_float_weights_are_split_packed_and_cached(tmp_path):
    record = {"input_ids": [5, 6, 7, 8, 9, 1], "w": [0, 0.5, 1, 0.25, 2, 1]}
    task = sv.add_task(
        "t", {"train": texts.write_jsonl(tmp_path / "a.jsonl", [record])}, demo(), sv.Tokens(loss_weights="w")
    )
    build_caches(tmp_path / "cache")
    for cached in False, True:
        rows = listed(
            sv.LMFeatureConverter()(task.get_dataset({"targets": 4}, use_cached=cached, shuffle=False), {"targets": 4})
        )
        assert [row["decoder_target_tokens"] for row in rows] == [[5, 6, 7, 8], [9, 1, 0, 0]]
        assert [row["decoder_loss_weights"] for row in rows] == [[0, 0.5, 1, 0.25], [2, 1, 0, 0]]


@pytest.mark.parametrize("ids", [[5, 99999], [-100, 5], [1.5], "5 6"])
def test_tokens_refuses_what_isnt_the_vocabularys(tmp_path, ids):
    path = texts.write_jsonl(tmp_path / "a.jsonl", [{"input_ids": [5]}, {"input_ids": ids}])
    with pytest.raises(ERRORS, match='line 2: field "input_ids"'):
        targets(sv.add_task("t", {"train": path}, demo(), "tokens"))


@dataclasses.dataclass(frozen=True)
class Shuffled(sv.Objective):
    wrong: object = None

    def features(self, tokenizer):
        return {"targets": sv.Feature()}

    def encode(self, record, tokenizer):
        return self.wrong or {"targets": tokenizer.encode(record["text"])}

    def shape(self, example, lengths, tokenizer, rng):
        return {"targets": rng.permutation(example["targets"])}


@pytest.mark.slow
def test_an_objective_gets_seeds_hosts_resuming_and_a_cache(tmp_path):
    lines = [f"the shore crab hides under weed {n}" for n in range(50)]
    task = sv.add_task("t", {"train": write(tmp_path, "a.jsonl", lines)}, demo(), Shuffled())
    build_caches(tmp_path / "cache")
    read = functools.partial(targets, task, {"targets": 99}, seed=1)
    twice = read(num_epochs=2)
    assert twice == read(num_epochs=2, use_cached=True) and twice[:50] != twice[50:] and twice[:50] != read(seed=2)
    halves = [ids for host in range(2) for ids in read(shuffle=True, shard_info=seqio.ShardInfo(host, 2))]
    assert sorted(map(sorted, halves)) == sorted(sorted(ids[:-1]) for ids in ids_of(lines))
    one, other = (task.get_dataset({"targets": 99}, seed=1, num_epochs=3).as_numpy_iterator() for _ in range(2))
    next(one)
    other.restore(one.save())
    assert [x["targets"].tolist() for x in one] == [x["targets"].tolist() for x in other]


@pytest.mark.parametrize(
    ("wrong", "message"),
    [({"ids": [5]}, "features are"), ({"targets": [0.5]}, "float64"), ({"targets": np.array([10**6])}, "outside")],
)
def test_an_objectives_mistake_is_named(wrong, message):
    with pytest.raises(ERRORS, match=f"Shuffled.encode returned .*{message}"):
        targets(sv.add_task("t", function_source([{"text": "a"}]), demo(), Shuffled(wrong)))


def test_seqios_helper_gets_the_new_vocabularys_ids(tmp_path):
    sv.add_task("t", {"train": write(tmp_path, "a.jsonl", ["Crab"])}, demo(), "lm")
    task = seqio.helpers.mixture_or_task_with_new_vocab("t", "bytes", new_vocab=seqio.ByteVocabulary())
    assert targets(task, {"targets": 9}) == [[*seqio.ByteVocabulary().encode("Crab"), 1]]


def test_registering_again_with_other_counts_is_an_error():
    sv.add_task("t", {"train": "a.jsonl"}, demo(), "lm", num_input_examples={"train": 1})
    with pytest.raises(sv.DataError, match="another num_input_examples"):
        sv.add_task("t", {"train": "a.jsonl"}, demo(), "lm", num_input_examples={"train": 2})
