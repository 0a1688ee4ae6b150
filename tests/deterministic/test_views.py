"""Views. What they should hold comes from a plain filter in Python, and the ids from sentencepiece."""

import collections
import dataclasses
import functools
import json
import os
import pickle
import random
import shutil
from pathlib import Path

import gin
import numpy as np
import pytest
import seqio

import seqio_vocabs as sv
from seqio_vocabs.deterministic import epochs, state
from seqio_vocabs.trainers import t5x_record, t5x_start
from tests import texts
from tests.deterministic.corpus import BOTH, LM, WORDS, Rotated, segments
from tests.helpers import demo, forget_registrations, ids_of

pytestmark = [pytest.mark.xdist_group("views"), pytest.mark.filterwarnings("ignore::UserWarning")]
LANGUAGES = ["en", "de", "l'autre", None]
# Each is SQL, and the same in Python.
CONDITIONS = {
    None: lambda x: True,
    "score >= 3": lambda x: x["score"] >= 3,
    "language = 'de' or score < 1 -- a comment": lambda x: x["language"] == "de" or x["score"] < 1,
    "language is null": lambda x: x["language"] is None,
    "id not in (select id from 'bad.csv')": lambda x: int(x["id"][5:]) % 3,
    "record % 2 = 0": lambda x: int(x["id"][5:]) % 2,
    "id in (select id from 'bad.csv' where score > 1)": lambda x: not int(x["id"][5:]) % 3 and x["score"] > 1,
}


@functools.cache
def records(week):
    rng = random.Random(week)
    return [
        {
            "id": f"{week}{number}",
            "text": " ".join(rng.choices(WORDS, k=1 + int(rng.expovariate(1 / 25)))),
            "score": rng.randrange(6),
            "language": rng.choice(LANGUAGES),
        }
        for number in range(240 if week == "week1" else 90)
    ]


@functools.cache
def ids(week):
    return ids_of([record["text"] for record in records(week)])


def register():
    return [sv.add_task(week, {"train": f"{week}.jsonl"}, demo(), "lm") for week in ("week1", "week2")]


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    folder, before = tmp_path_factory.mktemp("it's [a] language=xx"), os.getcwd()
    os.chdir(folder)
    for week in "week1", "week2":
        texts.write_jsonl(folder / f"{week}.jsonl", records(week))
    bad = (x["id"] for week in ("week1", "week2") for x in records(week)[::3])
    Path("bad.csv").write_text("\n".join(["id", *bad]))
    sv.build_cache(register(), "cache", columns=["id", "score", "language"], workers=1, min_shards=3)
    forget_registrations()
    os.chdir(before)
    return folder


@pytest.fixture(autouse=True)
def in_the_folder(built, monkeypatch):
    monkeypatch.chdir(built)


def documents_in(rows, task=None):
    return {x.document for row in range(len(rows)) for x in rows.origins(row) if task in (None, x.task)}


def opened(view, **options):
    return sv.open_dataset(view, LM, num_epochs=1, **options)


@pytest.mark.slow_after_first
@pytest.mark.parametrize("seed", range(24))
def test_each_chosen_token_comes_once_in_an_epoch_and_steps_of_finds_it(seed, monkeypatch):
    monkeypatch.setattr(epochs, "_BLOCK_TOKENS", 256)
    rng, views, expected, corpora = random.Random(seed), {}, {}, {}
    for name in rng.sample("abc", rng.randint(1, 3)):
        weeks, where = rng.choice([["week1"], ["week1", "week2"], ["week2", "week1"]]), rng.choice(list(CONDITIONS))
        views[sv.View([f"cache/{week}" for week in weeks], name=name, where=where)] = rng.randint(1, 3)
        corpora[name] = [pair for week in weeks for pair in zip(records(week), ids(week), strict=True)]
        expected[name] = {n: len(x) for n, (record, x) in enumerate(corpora[name]) if CONDITIONS[where](record)}
    objective = rng.choice([None, None, None, "span_corruption", "prefix_lm"])
    lengths = BOTH if objective else {"targets": rng.choice([16, 64])}
    options = {"packing": rng.choice(["best_fit", "sequential", None, *["concat"] * (not objective)]), "start": "bos"}
    options |= {"shuffle": rng.choice([True, False, "blocks"]), "max_segments": rng.choice([None, 3]), "seed": seed}
    stages = [sv.Stage(4, lengths={name: 2 * n for name, n in lengths.items()})] * rng.randrange(2)
    rows = sv.open_dataset(views, lengths, objective=objective, batch_size=4, num_epochs=2, stages=stages, **options)
    rows, given, steps = pickle.loads(pickle.dumps(rows)), collections.Counter(), collections.defaultdict(set)
    for step in range(rows.count_steps()):
        batch = rows.batch(step)
        for place, origins in enumerate(rows.origins_at(step)):
            for x in origins:
                given.update((x.task, x.epoch, x.document, token) for token in range(x.start, x.end))
                steps[x.task, x.document].add(step)
            if origins and options["packing"] and not objective:
                found = segments({name: values[place] for name, values in batch.items()})
                assert found == [corpora[x.task][x.document][1][x.start : x.end] for x in origins]
    due = ((task, e, n, t) for task, x in expected.items() for e in (0, 1) for n in x for t in range(x[n]))
    assert given == collections.Counter(due)
    for task in expected:
        for document in rng.sample(range(len(corpora[task])), 12):
            assert rows.steps_of(task, document, end_step=10**9) == sorted(steps[task, document])
        origin = sv.Origin(task, document, 0, 0, 0)
        assert rows.record(origin)["id"] == corpora[task][document][0]["id"]


def test_steps_of_follows_skips_exclusions_and_an_own_shape():
    stages = [sv.Stage(5, skip_steps=9), sv.Stage(30, exclude={"week1": [7]}, batch_size=6)]
    rows = sv.open_dataset("cache/week1", LM, objective=Rotated(), batch_size=4, stages=stages)
    held = [{x.document for row in rows.origins_at(step) for x in row} for step in range(70)]
    for document in range(0, 240, 7):
        assert rows.steps_of("week1", document, end_step=70) == [n for n, x in enumerate(held) if document in x]
    with pytest.raises(sv.DataError, match="only 240 documents"):
        rows.steps_of("week1", 240, end_step=9)


def test_a_smaller_subset_lies_inside_a_larger_one():
    def subset(tokens, seed=0):
        return documents_in(opened(sv.View("cache/week1", name="some", where="score > 0", tokens=tokens, seed=seed)))

    small, large, lengths = subset(1000), subset(3e3), list(map(len, ids("week1")))
    assert small < large and subset(1000, seed=1) != small and all(records("week1")[n]["score"] for n in large)
    assert 1000 <= sum(lengths[n] for n in small) < 1000 + max(lengths)
    with pytest.raises(sv.DataError, match="asks for 1,000,000 tokens"):
        subset(10**6)


@pytest.mark.parametrize("column", ["language", "score"])
def test_groups(column):
    both = [*records("week1"), *records("week2")]
    groups = sv.group_by(["cache/week1", "cache/week2"], column, where="score != 2 -- not those")
    assert groups.keys() == {x[column] for x in both if x["score"] != 2}
    rows = opened(list(groups.values()))
    for value, view in groups.items():
        expected = {n for n, x in enumerate(both) if x[column] == value and x["score"] != 2}
        anew = sv.View(view.caches, name=view.name, where=view.where)
        assert documents_in(rows, view.name) == documents_in(opened(anew)) == expected


def test_stages_add_a_view_and_exclude_one():
    good, new = (sv.View(f"cache/{week}", name=f"good {week}", where="score >= 3") for week in ("week1", "week2"))
    german = sv.View("cache/week1", name="german", where="language = 'de'")
    stages = [sv.Stage(2, rates=[good, new], exclude={good: german})]
    rows = sv.open_dataset(good, LM, batch_size=4, stages=stages)
    later = [rows.record(x) for step in range(2, 40) for row in rows.origins_at(step) for x in row]
    first = {x["id"] for x in records("week1") if x["score"] >= 3 and x["language"] != "de"}
    assert {x["id"] for x in later} == first | {x["id"] for x in records("week2") if x["score"] >= 3}
    assert rows.progress(2000)[good.name]["epochs"] == pytest.approx(rows.progress(2000)[new.name]["epochs"], rel=0.02)


def test_another_result_is_refused_on_resuming_and_in_a_worker(tmp_path, monkeypatch):
    monkeypatch.setenv("SEQIO_VOCABS_SCRATCH", str(tmp_path / "scratch"))
    (listed := tmp_path / "ids.csv").write_text("id\nweek13\n")
    view = sv.View("cache/week1", name="clean", where=f"id not in (from '{listed}')")
    rows = sv.open_dataset(view, LM, batch_size=4)
    state, pickled = rows.batches(start_step=3).get_state(), pickle.dumps(rows)
    same = sv.View("cache/week1", name="clean", where="id != 'week13'")
    sv.open_dataset(same, LM, batch_size=4).batches().set_state(json.dumps(state))
    listed.write_text("id\nweek14\n")
    with pytest.raises(sv.DataError, match="in Task clean, the data"):
        sv.open_dataset(view, LM, batch_size=4).batches().set_state(state)
    shutil.rmtree(tmp_path / "scratch", ignore_errors=True)
    with pytest.raises(sv.DataError, match="now has other documents"):
        pickle.loads(pickled).batch(0)


@pytest.mark.parametrize(
    ("where", "message"),
    [
        ("score > 99", r"no document.*score \(BIGINT\), language \(VARCHAR\)"),
        ("quality > 1", r"quality.*score \(BIGINT\).*--columns"),
        ("score >", "can't be evaluated.*SQL"),
        ("true; copy (select 1) to 'written.csv'", "can't be evaluated"),
        ("id in (from 'http://127.0.0.1:1/a.csv')", "httpfs.*only local files"),
        ("id in (from LANGUAGES)", "LANGUAGES does not exist"),
        ("id not in ('a', null)", "holds a null"),
        ("score in (select score from 'bad.csv')", r"names a column that it doesn't have.*\"score\""),
        ("score > 1 and id not in (select language from read_csv('bad.csv')) -- x", "names a column that it doesn't"),
        ("random() < 0.1", "every host would choose other"),
    ],
)
def test_a_wrong_condition(where, message):
    with pytest.raises(sv.DataError, match=message):
        opened(sv.View("cache/week1", name="v", where=where))
    assert not Path("written.csv").exists()


def test_wrong_members():
    with pytest.raises(sv.DataError, match="both named week1"):
        opened(["cache/week1", sv.View("cache/week1", name="week1", where="score > 2")])
    with pytest.raises(sv.DataError, match="same documents in two"):
        opened(sv.View(["cache/week1", "cache/week1"], name="twice"))
    with pytest.raises(sv.DataError, match=r"no column 'topic'.*language"):
        sv.group_by("cache/week1", "topic")


GIN = """
include 'seqio_vocabs/configs/mixture.gin'
MIXTURE_NAME = 'mine'
TASKS = [(@good/seqio_vocabs.View(), 3), (@german/seqio_vocabs.View(), 1)]
good/seqio_vocabs.View:
  caches = ['cache/week1', 'cache/week2']
  name = 'good'
  where = 'score >= 3'
german/seqio_vocabs.View:
  caches = 'cache/week1'
  name = 'german'
  where = "language = 'de'"
seqio_vocabs.add_mixture.unit = 'tokens'
"""


def test_a_mixture_in_gin_its_preview_and_t5xs_record(cli, tmp_path):
    (file := tmp_path / "mine.gin").write_text(GIN)
    status, output, messages = cli("preview", f"--gin_file={file}")
    tree = [line.split() for line in output.splitlines()[-2:]]
    german = [len(x) for record, x in zip(records("week1"), ids("week1"), strict=True) if record["language"] == "de"]
    assert status == 0 and "record " in output and "score=" in output, messages
    assert tree[1][:3] == ["german", str(len(german)), f"{sum(german):,}"] and tree[1][4] == "25.0%"
    mixture = seqio.get_mixture_or_task("mine")
    assert mixture.output_features["targets"].vocabulary == demo()
    with pytest.raises(sv.DataError, match="only a deterministic dataset"):
        mixture.get_dataset(LM)
    gin.clear_config()
    rows = sv.DeterministicDataset("mine", LM, sv.LMFeatureConverter(packing="best_fit"), batch_size=4)
    t5x_record.write(str(tmp_path), t5x_start.begin(rows._run, None).starts)
    again = t5x_record.reopen(str(tmp_path), 9, None, {})
    assert np.array_equal(again.batch(9)["decoder_target_tokens"], rows.batch(9)["decoder_target_tokens"])


def test_a_view_of_a_registered_task_has_its_objective():
    seqio.set_global_cache_dirs(["cache"])
    spans = sv.add_task("spans", {"train": "week1.jsonl"}, demo(), "span_corruption", cache_name="week1")
    rows = sv.open_dataset(sv.View(spans, name="v", where="score = 5"), BOTH, num_epochs=1)
    assert documents_in(rows) == {n for n, x in enumerate(records("week1")) if x["score"] == 5}
    by_size = sv.add_mixture("by_size", list(sv.group_by(spans, "score").values()))
    assert sum(by_size.given_rates.values()) == 240


def test_preview_takes_a_condition_and_inspect_lists_the_values(cli):
    status, output, messages = cli("preview", "cache/week1", "--where=language = 'de'", "--batch_size=8")
    assert status == 0 and "language='de'" in output and "language='en'" not in output, messages
    found = json.loads(cli("inspect", "cache/week1", "--json")[1])["cache"]["columns"]["language"]
    counts = collections.Counter(x["language"] for x in records("week1"))
    assert (found["type"], found["nulls"], found["common"]) == ("VARCHAR", counts.pop(None), counts)


@pytest.mark.parametrize("reader", ["python", "t5x"])
def test_the_stage_that_an_error_advises_keeps_a_views_condition(reader):
    old, new = (sv.View(f"cache/{week}", name=week, where="score >= 3") for week in ("week1", "week2"))
    saved = sv.open_dataset(old, LM, batch_size=4).batches(start_step=10).get_state()["settings"]
    run = sv.open_dataset({old: 1, new: 1}, LM, batch_size=4)._run
    now = state.describe(run, 4)
    if reader == "t5x":
        run = dataclasses.replace(run, rows=dataclasses.replace(run.rows, reader="t5x"))
    with pytest.raises(sv.DataError) as error:
        state.check(saved, now, 10, run, "It", "")
    if reader == "t5x":
        gin.parse_config(error.value.hint.partition("Gin file:")[2])
        stage = gin.get_configurable("at_10/seqio_vocabs.Stage")()
    else:
        stage = eval(error.value.hint.partition(", add ")[2].rstrip(". "), {"Stage": sv.Stage, "View": sv.View})
    rows = sv.open_dataset(old, LM, batch_size=4, stages=[stage])
    found = {x.document for step in range(10, 60) for row in rows.origins_at(step) for x in row if x.task == "week2"}
    assert found == {n for n, record in enumerate(records("week2")) if record["score"] >= 3}


@pytest.mark.parametrize(("odd", "keys"), [("", {"1", "2", ""}), (1.5, {1, 1.5, 2})])
def test_a_column_has_one_type_in_a_list_of_caches(odd, keys, tmp_path):
    for name, scores in ("a", [1, 2, 2]), ("b", [2, odd]):
        path = texts.write_jsonl(tmp_path / f"{name}.jsonl", [{"text": name, "score": x} for x in scores])
        sv.build_cache(sv.add_task(name, {"train": path}, demo(), "lm"), tmp_path, columns=["score"], workers=1)
    groups = sv.group_by(caches := [tmp_path / "a", tmp_path / "b"], "score")
    assert groups.keys() == keys
    for views in groups.values(), [sv.View(caches, name=x.name, where=x.where) for x in groups.values()]:
        assert sorted(n for view in views for n in documents_in(opened(view))) == [0, 1, 2, 3, 4]
    if odd == "":
        with pytest.raises(sv.DataError, match=r"try_cast\(NAME as double\)"):
            opened(sv.View(caches, name="v", where="score >= 2"))
    assert documents_in(opened(sv.View(caches, name="v", where="try_cast(score as double) >= 2"))) == {1, 2, 3}


def test_the_command_for_a_renamed_cache_doesnt_lead_into_it(tmp_path):
    shutil.copytree("cache/week1", tmp_path / "old_week1")
    with pytest.raises(sv.DataError, match=f"rename its folder to week1, .* --output_cache_dir {tmp_path} --columns"):
        opened(sv.View(tmp_path / "old_week1", name="v", where="other = 1"))
