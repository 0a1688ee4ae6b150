import pytest
import seqio

import seqio_vocabs as sv
from tests import texts
from tests.deterministic.corpus import MARKERS, segments
from tests.helpers import demo, examples, ids_of, listed
from tests.objectives.chat.conversations import answer, user

SIDES = ("chosen", "rejected")


def task_of(folder, records, **settings):
    source = {"train": texts.write_jsonl(folder / "a.jsonl", records)}
    return sv.add_task("t", source, demo(extra_tokens=MARKERS), sv.Preference(**settings))


def test_texts_are_joined_and_only_the_answers_have_loss(tmp_path):
    (pair,) = examples(task_of(tmp_path, [{"prompt": "The shore", "chosen": " crab", "rejected": " weed is low"}]))
    prompt = len(ids_of(["The shore"])[0]) - 1
    assert [pair[side] for side in SIDES] == ids_of(["The shore crab", "The shore weed is low"])
    assert all(pair[f"{side}_loss_mask"] == [0] * prompt + [1] * (len(pair[side]) - prompt) for side in SIDES)


def test_conversations_in_each_layout(tmp_path):
    prompt, good, bad = [user("a"), answer("kelp"), user("b")], answer("crab"), answer("weed")
    records = [
        {"prompt": prompt, "chosen": [good], "rejected": [bad]},
        {"prompt": prompt, "chosen": "crab", "rejected": "weed"},
        {"chosen": [*prompt, good], "rejected": [*prompt, bad]},
        {"prompt": "b", "chosen": [*prompt, good], "rejected": [*prompt, bad]},
        {"prompt": "a", "chosen": [*prompt, good], "rejected": [*prompt, bad]},
        {"prompt": "b", "chosen": [*prompt, good], "rejected": [bad]},
        {"prompt": prompt, "chosen": [user("b"), good], "rejected": [user("b"), bad]},
        {"chosen": [turn | {"id": 1} for turn in [*prompt, good]], "rejected": [*prompt, bad]},
    ]
    expected = {}
    for side, last in zip(SIDES, (good, bad), strict=True):
        ids, weights = sv.encode_chat(demo(extra_tokens=MARKERS), [*prompt, last], template="chatml", loss_on="last")
        expected |= {side: ids.tolist(), f"{side}_loss_mask": weights.tolist()}
    assert examples(task_of(tmp_path, records, template="chatml")) == [expected] * len(records)


def test_a_greeting_that_opens_both_sides_has_no_loss(tmp_path):
    record = {side: [answer("Hi"), user("a"), answer(side)] for side in SIDES}
    (pair,) = examples(task_of(tmp_path, [record], template="chatml"))
    ids, weights = sv.encode_chat(demo(extra_tokens=MARKERS), record["chosen"], template="chatml", loss_on="last")
    assert (pair["chosen"], pair["chosen_loss_mask"]) == (ids.tolist(), weights.tolist())
    seqio.TaskRegistry.reset()
    with pytest.raises(sv.DataError, match="prompt=None"):
        examples(task_of(tmp_path, [record | {"prompt": "a"}], template="chatml"))
    seqio.TaskRegistry.reset()
    assert examples(task_of(tmp_path, [record | {"prompt": "a"}], prompt=None, template="chatml")) == [pair]


def test_a_prompt_that_contradicts_the_answers_is_refused(tmp_path):
    record = {"prompt": "x", "chosen": [user("a"), answer("b")], "rejected": [user("a"), answer("c")]}
    with pytest.raises(sv.DataError, match=r"line 1: .*differs"):
        examples(task_of(tmp_path, [record], template="chatml"))


@pytest.mark.slow_after_first
@pytest.mark.parametrize("packing", ["sequential", "best_fit"])
def test_a_pair_is_never_parted_and_is_truncated_alike(tmp_path, packing):
    records = [
        {"prompt": f"{n}" + " tide" * (n % 40), "chosen": " crab" * (n % 7 + 1), "rejected": " the" * (n * 5 % 31 + 1)}
        for n in range(300)
    ]
    task = task_of(tmp_path, records)
    whole = [ids_of(record["prompt"] + record[side] for side in SIDES) for record in records]
    prompts = ids_of(record["prompt"] for record in records)
    expected = [(a[:32], b[:32]) for (a, b), prompt in zip(whole, prompts, strict=True) if len(prompt) <= 32]
    rows = listed(seqio.get_dataset("t", {"targets": 32}, sv.PreferenceFeatureConverter(packing=packing)))
    found = [zip(*(segments(row, f"{side}_decoder_target_tokens") for side in SIDES), strict=True) for row in rows]
    assert sorted(pair for row in found for pair in row) == sorted(expected)
    assert task.counts()["dropped_examples"] == len(records) - len(expected) > 0
