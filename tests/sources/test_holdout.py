"""A validation split that is held out of the train records."""

import json

import pytest
import seqio

import seqio_vocabs as sv
from tests import texts
from tests.deterministic.corpus import MARKERS
from tests.helpers import build_caches, demo, forget_registrations, function_source, ids_of, targets, write

TEXTS = [f"tide {number % 900}" for number in range(1000)]


def splits(source, objective="lm", **options):
    forget_registrations()
    task = sv.add_task("t", {"train": source}, demo(extra_tokens=MARKERS), objective, holdout=0.1, **options)
    return targets(task), targets(task, split="validation")


def test_equal_records_fall_on_one_side_in_any_format_and_adding_files_moves_none(tmp_path):
    train, validation = splits(path := str(write(tmp_path, "a.jsonl", TEXTS)))
    assert sorted(train + validation) == sorted(ids_of(TEXTS)) and 60 < len(validation) < 140
    assert not {*map(tuple, train)} & {*map(tuple, validation)}
    assert splits(str(write(tmp_path, "a.csv.gz", TEXTS)), keep_fields=["id"]) == (train, validation)
    more = splits([path, str(write(tmp_path, "b.txt", [f"kelp {number}" for number in range(99)]))])
    assert (more[0][: len(train)], more[1][: len(validation)]) == (train, validation)

    splits(path)
    build_caches(tmp_path / "cache", "--min_shards=3")
    task = seqio.TaskRegistry.get("t")
    assert (targets(task, use_cached=True), targets(task, split="validation", use_cached=True)) == (train, validation)
    other = sv.add_task("other", {"train": path}, demo(extra_tokens=MARKERS), "lm", holdout=0.2, cache_name="t")
    with pytest.raises(sv.CacheError, match=r"holdout was 0\.1 and is 0\.2"):
        other.get_dataset(use_cached=True)


def test_the_order_of_a_messages_keys_doesnt_count(tmp_path):
    chats = [{"messages": [{"role": "assistant", "content": text}]} for text in TEXTS[:200]]
    texts.write_jsonl(tmp_path / "a.jsonl", chats)
    (tmp_path / "b.jsonl").write_text("\n".join(json.dumps(chat, sort_keys=True) for chat in chats))
    one, other = (splits(str(tmp_path / name), sv.Chat(template="chatml")) for name in ("a.jsonl", "b.jsonl"))
    assert one == other and all(one)


@pytest.mark.parametrize(
    ("source", "share", "message"),
    [
        ({"train": "a"}, 1.0, "between 0 and 1"),
        ({"train": "a", "validation": "b"}, 0.1, "no 'validation' split"),
        (function_source([{"text": "a"}]), 0.1, "for file patterns"),
    ],
)
def test_wrong_use_is_refused(source, share, message):
    with pytest.raises(sv.DataError, match=message):
        sv.add_task("t", source, demo(), "lm", holdout=share)
