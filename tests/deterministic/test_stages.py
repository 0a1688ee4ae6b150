"""Runs that change. The expected tokens come from sentencepiece, and from the rules, never from the dataset."""

import collections
import functools
import json
import os
import pickle
import random

import gin
import numpy as np
import pytest
import seqio

import seqio_vocabs as sv
from tests import texts
from tests.deterministic.corpus import MARKERS, WORDS, Rotated, segments
from tests.helpers import EOS, build_caches, demo, forget_registrations, ids_of

pytestmark = [pytest.mark.xdist_group("stages"), pytest.mark.filterwarnings("ignore::UserWarning")]
TARGETS = "decoder_target_tokens"
# By name, how many documents a cache has and about how many words each has.
CACHES = {"tiny": (3, 30), "short": (150, 3), "mixed": (60, 15), "long": (9, 200), "chat": (50, 8)}
PLAIN = [name for name in CACHES if name != "chat"]


def documents(name):
    rng, (count, words) = random.Random(name), CACHES[name]
    return [" ".join(rng.choices(WORDS, k=1 + int(rng.expovariate(1 / words)))) for _ in range(count)]


IDS = {name: ids_of(documents(name)) for name in PLAIN}


@functools.cache
def vocabulary():
    return demo(extra_tokens=MARKERS)


def register(folder):
    for name in CACHES:
        objective = sv.Chat(template="chatml", loss_on="all") if name == "chat" else "lm"
        sv.add_task(name, {"train": str(folder / f"{name}.jsonl")}, vocabulary(), objective)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("stages")
    for name in CACHES:
        records = ({"text": text, "messages": [{"role": "user", "content": text}]} for text in documents(name))
        texts.write_jsonl(folder / f"{name}.jsonl", records)
    register(folder)
    build_caches(folder, "--min_shards=2")
    forget_registrations()
    return folder


@pytest.fixture(autouse=True)
def in_the_folder(folder, monkeypatch):
    monkeypatch.chdir(folder)


@functools.cache
def ids_by_document(name):
    if name in IDS:
        return IDS[name]
    conversations = ([{"role": "user", "content": text}] for text in documents(name))
    return [sv.encode_chat(vocabulary(), x, template="chatml", loss_on="all")[0].tolist() for x in conversations]


def plain(batch):
    return {name: values.tolist() for name, values in batch.items()}


def random_run(rng):
    """The arguments of `open_dataset`, and its stages."""
    objective = rng.choice([None, None, None, None, "span_corruption", "prefix_lm", Rotated()])
    names = PLAIN + ["chat"] * (objective is None)
    has_inputs = objective in ("span_corruption", "prefix_lm")

    def lengths():
        # A conversation is never cut off at these, so that every token is due.
        length = rng.choice([17, 24, 64] if "chat" not in names else [400, 450, 600])
        return {"inputs": length, "targets": length} if has_inputs else {"targets": length}

    names = names if rng.random() < 0.4 else PLAIN

    def rates():
        return {name: rng.choice([1, 1, 2, 7]) for name in rng.sample(names, rng.randint(1, 3))}

    packing = rng.choice(["best_fit", "sequential", None, *["concat"] * 2 * (not has_inputs)])
    options = {"caches": rates(), "lengths": lengths(), "objective": objective, "packing": packing, "batch_size": 6}
    options |= {"shuffle": rng.choice([True, True, False, "blocks"]), "seed": rng.randrange(9)}
    options |= {
        "start": "bos" if has_inputs else rng.choice(["bos", "first_token"]),
        "max_segments": rng.choice([None, 3]),
    }
    known, stages = set(options["caches"]), []
    for step in sorted(rng.sample(range(30), rng.randint(1, 8))):
        changes = {
            "rates": rates(),
            "batch_size": rng.choice([6, 12, 18]),
            "lengths": lengths(),
            "skip_steps": rng.randint(1, 3),
        }
        changes = {name: value for name, value in changes.items() if rng.random() < 0.35}
        known |= set(changes.get("rates", ()))
        if rng.random() < 0.3 and (name := rng.choice(sorted(known))) != "tiny":
            changes["exclude"] = {name: [rng.randrange(CACHES[name][0] - 1) for _ in range(2)]}
        if isinstance(objective, Rotated) and "lengths" in changes:
            changes["restart"] = sorted(known)
        elif rng.random() < 0.15:
            changes["restart"] = [rng.choice(sorted(known))]
        stages.append(sv.Stage(step, **changes))
    return options, stages


def without_skips(stages):
    """The stages of a run that gives the skipped batches too, and where each step of the other run lies in it."""
    moved, steps, later = [], list(range(40)), 0
    for stage in stages:
        settings = {name: getattr(stage, name) for name in ("rates", "batch_size", "lengths", "exclude", "restart")}
        moved.append(sv.Stage(stage.step + later, **settings))
        later += stage.skip_steps
        steps[stage.step :] = range(stage.step + later, 40 + later)
    return moved, steps


def check_rows_hold_their_origins(rows, step, options):
    batch = rows.batch(step)
    for place, origins in enumerate(rows.origins_at(step)):
        row = {name: values[place] for name, values in batch.items()}
        if options["packing"] and options["max_segments"]:
            assert row["decoder_segment_ids"].max() <= options["max_segments"]
        parts = [ids_by_document(x.task)[x.document][x.start : x.end] for x in origins]
        if options["objective"] is None and options["packing"]:
            # A part's first token is either its first target or the input before that.
            inputs, targets = segments(row, "decoder_input_tokens"), segments(row)
            found = [
                own if len(own) == len(part) else [given[0], *own]
                for given, own, part in zip(inputs, targets, parts, strict=True)
            ]
            assert found == parts
        elif options["objective"] in ("span_corruption", "prefix_lm"):
            both = np.concatenate([row["encoder_input_tokens"], row[TARGETS]])
            words = both[(both > EOS) & (both < vocabulary().sentinel_id(99))]
            assert sorted(words) == sorted(id for part in parts for id in part if id != EOS)


def check_each_token_comes_once(rows, stages, steps, options):
    given, excluded, restarted, by_step = collections.defaultdict(list), set(), set(), {x.step: x for x in stages}
    last_epochs = {}
    for step in range(steps):
        if stage := by_step.get(step):
            excluded |= {(name, document) for name, own in (stage.exclude or {}).items() for document in own}
            restarted |= {(name, last_epochs.get(name)) for name in stage.restart}
        origins = [origin for row in rows.origins_at(step) for origin in row]
        assert not excluded & {(x.task, x.document) for x in origins}
        for origin in origins:
            given[origin.task, origin.epoch].append(origin)
            last_epochs[origin.task] = max(last_epochs.get(origin.task, 0), origin.epoch)
    for (name, epoch), origins in given.items():
        if isinstance(options["objective"], Rotated):
            continue  # Its origins are whole documents.
        tokens = collections.Counter((x.document, place) for x in origins for place in range(x.start, x.end))
        assert max(tokens.values()) == 1, (name, epoch)
        if epoch < last_epochs[name] and (name, epoch) not in restarted:
            lengths = map(len, ids_by_document(name))
            due = {
                (n, place) for n, length in enumerate(lengths) if (name, n) not in excluded for place in range(length)
            }
            missing = due - tokens.keys()
            # Under "first_token", a piece of one token has no target, and so no row.
            is_lone = options["start"] == "first_token" and options["packing"] != "concat"
            assert not [x for x in missing if not is_lone or {(x[0], x[1] - 1), (x[0], x[1] + 1)} <= missing], (
                name,
                epoch,
            )
            assert len(missing) < len(due) / 10
    assert all({(name, epoch) for epoch in range(last + 1)} <= given.keys() for name, last in last_epochs.items())


@pytest.mark.parametrize("seed", [*range(4), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(4, 24))])
def test_any_stages(seed, monkeypatch):
    # Otherwise each reader would read 300 steps ahead of the 40 that are checked.
    monkeypatch.setattr("seqio_vocabs.deterministic.dataset._MOST_STEPS_AT_ONCE", 16)
    rng = random.Random(seed)
    options, stages = random_run(rng)
    rows = sv.open_dataset(**options, stages=stages, tags=True)
    moved, steps = without_skips(stages)
    whole = sv.open_dataset(**options, stages=moved, tags=True)
    check_each_token_comes_once(whole, moved, steps[-1], options)

    batches, tokens = [plain(rows.batch(step)) for step in range(40)], collections.Counter()
    assert batches == [plain(whole.batch(step)) for step in steps]
    for step in rng.sample(range(40), 4):
        check_rows_hold_their_origins(rows, step, options)
    if options["packing"]:
        for batch in batches:
            filled = sum(np.count_nonzero(x, axis=1) for name, x in batch.items() if name.endswith("segment_ids"))
            tokens.update(
                {name: int(filled[np.equal(batch["task_index"], at)].sum()) for at, name in enumerate(rows.task_names)}
            )
        assert {name: own["tokens"] for name, own in rows.progress(40).items()} == tokens

    # A run that knew only the stages so far is resumed on other hosts, from a pickle, with all of them.
    at, hosts = rng.randrange(35), rng.choice([1, 2, 3, 6])
    before = sv.open_dataset(**options, stages=[stage for stage in stages if stage.step < at], tags=True).batches()
    assert [plain(next(before)) for _ in range(at)] == batches[:at]
    readers = [pickle.loads(pickle.dumps(rows)).batches(shard_info=(host, hosts)) for host in range(hosts)]
    for reader in readers:
        reader.set_state(json.dumps(before.get_state()))
    for step in range(at, 40):
        parts = [next(reader) for reader in readers]
        assert {name: np.concatenate([part[name] for part in parts]).tolist() for name in parts[0]} == batches[step]


def task_counts(rows, steps):
    return np.cumsum(
        [np.bincount(rows.batch(step)["task_index"], minlength=len(rows.task_names)) for step in range(steps)], 0
    )


@pytest.mark.parametrize(("rates", "size", "expected"), [((95, 5), 8, 400), ((99, 1), 32, 320)])
def test_rates_that_are_said_again_at_every_step(folder, rates, size, expected):
    register(folder)

    seqio.set_global_cache_dirs([str(folder)])
    sv.add_mixture("both", own := dict(zip(("mixed", "short"), rates, strict=True)))
    options = {"batch_size": size, "tags": True, "stages": [sv.Stage(step, rates=own) for step in range(1, 1000)]}
    arguments = "both", {"targets": 2048}, sv.LMFeatureConverter(pack=False)
    rows = sv.DeterministicDataset(*arguments, **options, order_version=2)
    assert abs(sum(row[0].task == "short" for step in range(1000) for row in rows.origins_at(step)) - expected) <= 1


def test_each_task_stays_near_its_share_with_new_rates_at_every_step():
    rng, size = random.Random(0), 4
    rates = [{name: rng.choice([0, 0.01, 1, 30]) for name in PLAIN} | {"tiny": 0.2} for _ in range(500)]
    stages = [sv.Stage(step, rates=own) for step, own in enumerate(rates)]
    rows = sv.open_dataset(PLAIN, {"targets": 32}, batch_size=size, stages=stages, tags=True)
    rows_per_token = np.array([own["rows"] / own["tokens"] for own in rows.counts().values()])
    shares = np.array([[own[name] for name in rows.task_names] for own in rates]) * rows_per_token
    due = np.cumsum(size * shares / shares.sum(1, keepdims=True), 0)
    assert np.abs(task_counts(rows, 500) - due).max() < 2


def test_a_larger_batch_or_a_skip_leaves_the_rows_as_they_are():
    def rows_of(*stages):
        rows = sv.open_dataset({"mixed": 3, "short": 1}, {"targets": 32}, batch_size=4, stages=stages)
        return [row[TARGETS].tolist() for row in rows.__getitems__(range(100))]

    assert rows_of(sv.Stage(3, batch_size=7)) == rows_of()
    assert rows_of(sv.Stage(3, skip_steps=2))[:92] == rows_of()[:12] + rows_of()[20:]


def test_unseen_pieces_of_a_document_are_joined_at_a_longer_length():
    rows = sv.open_dataset(
        "long",
        {"targets": 8},
        shuffle=False,
        start="bos",
        batch_size=1,
        stages=[sv.Stage(1, lengths={"targets": 9999})],
    )
    ((first,),), (later,) = rows.origins_at(0), rows.origins_at(1)
    length = len(IDS["long"][first.document])
    assert [(x.start, x.end) for x in later if x.document == first.document] == [
        x for x in [(0, first.start), (first.end, length)] if x[0] < x[1]
    ]


@pytest.mark.parametrize(
    ("change", "said", "stage"),
    [
        ({"lengths": {"targets": 64}}, "lengths was {'targets': 32} and is {'targets': 64}", "lengths={'targets': 64}"),
        ({"batch_size": 8}, "batch_size was 4 and is 8", "batch_size=8"),
        ({"caches": {"mixed": 1, "long": 2}}, "rates was {'mixed': 1.0} and is", "rates={'mixed': 1.0, LONG: 2.0}"),
        ({"stages": [sv.Stage(9, skip_steps=2)]}, "at step 9, skip_steps was None and is 2", "skip_steps=2"),
        ({"stages": [sv.Stage(2, exclude={"mixed": [5]})]}, "at step 2, exclude", "exclude={'mixed': [5]}"),
    ],
)
def test_a_refusal_prints_the_stage_that_makes_the_change(change, said, stage):
    options = {"caches": {"mixed": 1}, "lengths": {"targets": 32}, "batch_size": 4}
    stage = stage.replace("LONG", repr(os.path.abspath("long")))  # A new cache is named by its folder.
    state = sv.open_dataset(**options).batches(start_step=10).get_state()
    with pytest.raises(sv.DataError) as error:
        sv.open_dataset(**options | change).batches().set_state(state)
    assert said in error.value.cause and f"Stage(10, {stage})" in error.value.hint
    sv.open_dataset(**options, stages=[eval(f"sv.Stage(10, {stage})")]).batches().set_state(state)


def test_a_later_batch_size_that_the_hosts_cannot_share_is_said_at_the_first_read():
    rows = sv.open_dataset("mixed", {"targets": 32}, batch_size=4, stages=[sv.Stage(1000, batch_size=6)])
    with pytest.warns(UserWarning, match="From step 1000 on, a batch has 6 rows, which 4 hosts"):
        rows.batch(0, shard_info=(1, 4))


def test_a_refusal_names_the_task_and_the_one_setting():
    def batches(density):
        objective = sv.SpanCorruption(noise_density=density)
        return sv.open_dataset("mixed", {"inputs": 32, "targets": 32}, objective=objective).batches(2, start_step=1)

    with pytest.raises(sv.DataError, match=r"settings: in Task mixed, noise_density was 0.15 and is 0.2\. "):
        batches(0.2).set_state(batches(0.15).get_state())


def test_an_own_shape_needs_a_restart_at_new_lengths():
    with pytest.raises(sv.DataError, match=r"restart=\['long'\]"):
        sv.open_dataset(
            "long", {"targets": 16}, objective=Rotated(), batch_size=2, stages=[sv.Stage(3, lengths={"targets": 32})]
        )


def test_a_finite_run_ends_after_its_epochs_across_stages():
    stages = [sv.Stage(2, lengths={"targets": 40}), sv.Stage(5, batch_size=3)]
    rows = sv.open_dataset("mixed", {"targets": 24}, start="bos", batch_size=2, num_epochs=2, stages=stages)
    batches = list(rows.batches())
    assert sum(batch["decoder_loss_weights"].sum() for batch in batches) == 2 * sum(map(len, IDS["mixed"]))
    assert rows.progress(len(batches)) == {"mixed": {"tokens": 2 * sum(map(len, IDS["mixed"])), "epochs": 2}}


def test_progress_counts_epochs_by_their_tokens():
    stages = [sv.Stage(3, lengths={"targets": 40}), sv.Stage(9, exclude={"mixed": []})]
    rows = sv.open_dataset("mixed", {"targets": 24}, start="bos", batch_size=2, stages=stages)
    for step in 0, 2, 3, 7, 1000, 10**9:
        (own,) = rows.progress(step).values()
        assert own["epochs"] == pytest.approx(own["tokens"] / sum(map(len, IDS["mixed"])))


def test_stages_in_gin():
    gin.parse_config(
        """
        seqio_vocabs.open_dataset.stages = [@longer/seqio_vocabs.Stage()]
        longer/seqio_vocabs.Stage.step = 2
        longer/seqio_vocabs.Stage.lengths = {'targets': 48}
        """
    )
    rows = sv.open_dataset("mixed", {"targets": 24}, batch_size=2)
    assert [rows.batch(step)[TARGETS].shape for step in (1, 2)] == [(2, 24), (2, 48)]


@pytest.mark.parametrize(
    ("stage", "options", "message"),
    [
        ({"exclude": {"long": [1]}}, {}, "doesn't have by then"),
        ({"exclude": {"mixed": [60]}}, {}, "document 60 of Task mixed, which has 60"),
        ({"exclude": {"mixed": 3}}, {}, "list of document numbers"),
        ({"rates": {"mixed": 0}}, {}, "at least one must be above 0"),
        ({"rates": {"nowhere": 1}}, {}, "no complete cache"),
        ({"lengths": {"inputs": 9}}, {}, "lengths for targets"),
        ({"skip_steps": -1}, {}, "0 or more"),
        ({"skip_steps": 1}, {"batch_size": None}, "no batch_size"),
    ],
)
def test_a_wrong_stage_is_refused_at_once(stage, options, message):
    with pytest.raises(sv.Error, match=message):
        sv.open_dataset("mixed", {"targets": 24}, **{"batch_size": 2} | options, stages=[sv.Stage(500, **stage)])
