import collections
import itertools

import gin
import pytest
import seqio
import tensorflow as tf

import seqio_vocabs as sv
from seqio_vocabs.seqio_adapters.registering.gin_tasks import macro, register_from_gin
from tests import texts
from tests.deterministic.corpus import MARKERS
from tests.helpers import DEMO_MODEL, build_caches, demo, function_source, ids_of, listed
from tests.objectives.chat.conversations import answer, user

LENGTHS = {"targets": 64}
DATA = {"short": [f"crab {n}" for n in range(900)], "long": [f"kelp {n}" + " weed" * 20 for n in range(100)]}
FIRST = {ids_of([lines[0]])[0][0]: name for name, lines in DATA.items()}


@pytest.fixture(autouse=True)
def registered(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    vocabulary, chats = demo(extra_tokens=MARKERS), [{"messages": [user("a"), answer("b", weight=0.5)]}] * 99
    for name, records in (DATA | {"chat": chats}).items():
        source = {"train": texts.write_jsonl(tmp_path / f"{name}.jsonl", records)}
        sv.add_task(name, source, vocabulary, sv.Chat(template="chatml") if name == "chat" else "lm")


def draw(mixture, count=4000, **options):
    examples = mixture.get_dataset(LENGTHS, **{"seed": 0} | options).ragged_batch(count)
    return next(iter(examples))["targets"].to_list()


def share_of_short(examples, weigh=lambda ids: 1):
    return sum(weigh(ids) for ids in examples if FIRST.get(ids[0]) == "short") / sum(map(weigh, examples))


@pytest.mark.slow
@pytest.mark.parametrize("cached", [False, True])
def test_rates_by_examples_tokens_and_sizes(cached):
    if cached:
        build_caches("cache")
    for name, tasks, options, weigh, share in [
        ("a", {"short": 1, "long": 3}, {}, lambda _: 1, 0.25),
        ("b", {"short": 1, "long": 3}, {"unit": "tokens"}, len, 0.25),
        ("c", ["short", "long"], {}, lambda _: 1, 0.9),
        ("d", ["short", "long"], {"temperature": 2}, lambda _: 1, 0.75),
        ("e", {"a": 1, "short": 1}, {}, lambda _: 1, 0.625),
    ]:
        examples = draw(sv.add_mixture(name, tasks, **options), use_cached=cached)
        assert share_of_short(examples, weigh) == pytest.approx(share, abs=0.025), name
    assert {task.name for task in seqio.get_subtasks(seqio.get_mixture_or_task("e"))} == set(DATA)


def test_each_task_goes_through_whole_epochs_on_disjoint_hosts():
    mixture, seen = sv.add_mixture("m", {"short": 1, "long": 1}), collections.Counter()
    for host in range(2):
        own = [tuple(ids) for ids in draw(mixture, shard_info=seqio.ShardInfo(host, 2)) if FIRST[ids[0]] == "short"]
        assert own[:450] != own[450:900]
        seen.update(own[:900])
    assert seen == dict.fromkeys(map(tuple, ids_of(DATA["short"])), 2)


def test_conversations_beside_plain_text_and_a_seqio_source():
    sv.add_task("other", function_source([{"text": "tide"}]), demo(extra_tokens=MARKERS), "lm")
    examples = listed(sv.add_mixture("m", {"chat": 1, "short": 1, "other": 1}).get_dataset(LENGTHS, seed=0).take(300))
    kinds = collections.Counter(x["targets"][0] for x in examples)
    assert sorted(kinds.values()) == pytest.approx([100] * 3, abs=30)
    assert {tuple(sorted(set(x["loss_mask"]))) for x in examples} == {(1,), (0, 0.5)}


@pytest.mark.slow
def test_a_seed_decides_and_an_iterator_resumes(tmp_path):
    def rows(seed=1, name="m"):
        converter = sv.LMFeatureConverter(packing="best_fit")
        return iter(seqio.get_dataset(name, LENGTHS, converter, shuffle=True, seed=seed, num_epochs=None))

    sv.add_mixture("m", {"short": 2, "long": 1, "chat": 1})
    first = listed(itertools.islice(one := rows(), 50))
    assert first == listed(itertools.islice(rows(), 50)) != listed(itertools.islice(rows(2), 50))
    tf.train.Checkpoint(data=one).write("saved")
    tf.train.Checkpoint(data=(other := rows())).read("saved").assert_consumed()
    assert listed(itertools.islice(one, 900)) == listed(itertools.islice(other, 900))
    sv.add_mixture("n", {"short": 1, "long": 1, "chat": 1})
    with pytest.raises(sv.DataError, match="the rate of short was"):
        tf.train.Checkpoint(data=rows(name="n")).read("saved")


def test_many_tasks_build_no_graph_each():
    vocabulary = demo()
    tasks = [
        sv.add_task(f"t{n}", {"train": "long.jsonl"}, vocabulary, sv.TextToText(f"{n} {{text}}", "{text}"))
        for n in range(200)
    ]
    examples = sv.add_mixture("m", dict.fromkeys(tasks, 1)).get_dataset(
        {"inputs": 9, "targets": 9}, seed=0, copy_pretokenized=True
    )
    drawn = next(iter(examples.ragged_batch(4000)))["inputs_pretokenized"].numpy()
    assert {int(text.split()[0]) for text in drawn} == set(range(200))
    assert len(examples._as_serialized_graph().numpy()) < 100_000


def test_from_gin_and_registering_again():
    seqio.TaskRegistry.reset()
    settings = [f"TOKENIZER = {DEMO_MODEL!r}", "MIXTURE_NAME = 'mine'", "seqio_vocabs.add_task.objective = 'lm'"]
    settings.append("TASKS = [(@short/seqio_vocabs.add_task(), 3), (@long/seqio_vocabs.add_task(), 1)]")
    for name in DATA:
        settings += (
            f"{name}/seqio_vocabs.add_task.name = {name!r}",
            f"{name}/seqio_vocabs.add_task.source = {{'train': '{name}.jsonl'}}",
        )
    files = ["seqio_vocabs/configs/vocabularies/t5.gin", "seqio_vocabs/configs/mixture.gin"]
    assert register_from_gin(files, settings, []) == macro("MIXTURE_OR_TASK_NAME") == "mine"
    assert share_of_short(draw(seqio.get_mixture_or_task("mine"))) == pytest.approx(0.75, abs=0.025)
    gin.clear_config()
    with pytest.raises(sv.DataError, match="already registered"):
        sv.add_mixture("mine", {"short": 1, "long": 1})


def test_seqios_rate_by_examples_counts_the_records():
    mixture = seqio.MixtureRegistry.add("stock", list(DATA), default_rate=seqio.mixing_rate_num_examples)
    assert [mixture.get_rate(seqio.get_mixture_or_task(name)) for name in DATA] == [900, 100]


@pytest.mark.parametrize(
    ("tasks", "options", "message"),
    [
        ({"short": -1}, {}, "rates"),
        (["none"], {}, "Register it first"),
        ({"short": 1}, {"temperature": 2}, "both rates and a temperature"),
        (["short"], {"unit": "bytes"}, "'tokens'"),
    ],
)
def test_wrong_settings(tasks, options, message):
    with pytest.raises(sv.DataError, match=message):
        sv.add_mixture("m", tasks, **options)


def test_tasks_with_other_vocabularies_are_refused():
    sv.add_task("other", {"train": "short.jsonl"}, demo(extra_ids=1), "lm")
    with pytest.raises(sv.DataError, match="the same vocabulary"):
        sv.add_mixture("m", {"short": 1, "other": 1}).get_dataset(LENGTHS)
