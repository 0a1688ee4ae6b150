"""`open_dataset`: caches by their folders, the defaults for a tokenizer's own model, and tags."""

import dataclasses
import json
import pickle
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import seqio

import seqio_vocabs as sv
from tests import references, samples, texts
from tests.deterministic.corpus import BOTH, LM, MARKERS, Rotated, all_segments, documents
from tests.helpers import DEMO_MODEL, build_caches, demo, ids_of, run_python
from tests.migrations import cases_0_2, test_stored_cache

pytestmark = pytest.mark.filterwarnings("ignore:At the lengths")
TARGETS = "decoder_target_tokens"
TEXTS = ["Plain words.", "naïve Ёж, 潮汐 🦀", "  two spaces\nand a line"]


def plain(rows, size=6):
    return [{name: (x.dtype, x.tolist()) for name, x in rows.batch(step, size).items()} for step in (0, 5, 10**6)]


def lm_converter(kind=sv.LMFeatureConverter):
    """The demo's tokenizer has no BOS."""
    return kind(packing="best_fit", start="first_token")


@pytest.mark.parametrize(
    ("cache", "objective", "lengths", "converter"),
    [
        ("lm", None, LM, lm_converter()),
        ("lm", "span_corruption", BOTH, sv.EncDecFeatureConverter(packing="best_fit")),
        ("lm", sv.PrefixLM(prefix="[S2S] go on"), BOTH, sv.EncDecFeatureConverter(packing="best_fit")),
        ("lm", Rotated(), LM, lm_converter()),
        ("pairs", None, BOTH, sv.EncDecFeatureConverter(packing="best_fit")),
        ("pairs", "text_to_text", BOTH, sv.EncDecFeatureConverter(packing="best_fit")),
        ("chat", None, LM, lm_converter()),
        ("chat", sv.Chat(template="chatml", too_long="drop"), {"targets": 64}, lm_converter()),
        ("preference", None, LM, lm_converter(sv.PreferenceFeatureConverter)),
        ("tokens", None, LM, lm_converter()),
    ],
)
def test_it_gives_the_rows_of_a_deterministic_dataset(cached, folder, cache, objective, lengths, converter):
    recipe = seqio.TaskRegistry.get(cache).recipe
    seqio.TaskRegistry.remove(cache)
    own = recipe.objective if objective in (None, "text_to_text") else objective
    sv.add_task(
        cache, recipe.source.given_patterns, recipe.vocabulary, own, keep_fields=recipe.source.selection.keep_fields
    )
    options = {"objective": objective, "seed": 3}
    rows = sv.open_dataset(folder / "cache" / cache, lengths, **options)
    registered = sv.DeterministicDataset(cache, lengths, converter, seed=3, order_version=2)
    assert plain(rows) == plain(registered) == plain(pickle.loads(pickle.dumps(rows)))
    rows.batches(6).set_state(registered.batches(6, start_step=4).get_state())


@pytest.mark.parametrize("rates", [{"tokens": 1, "chat": 3}, ["tokens", "lm"]])
def test_a_mixture_is_in_shares_of_tokens(cached, folder, monkeypatch, rates):
    monkeypatch.chdir(folder / "cache")
    mixture = sv.add_mixture("both", rates, unit="tokens")
    assert plain(sv.open_dataset(rates, LM)) == plain(
        sv.DeterministicDataset(mixture, LM, lm_converter(), order_version=2)
    )


def test_ul2_from_flags(cli, tmp_path):
    data = texts.write_jsonl(tmp_path / "a.jsonl", documents()[:50])
    flags = "--vocab", DEMO_MODEL, "--extra_ids=100", "--data", data, "--objective=ul2", "--name=web"
    assert cli("cache", *flags, "--output_cache_dir", tmp_path)[0] == 0
    seqio.set_global_cache_dirs([str(tmp_path)])
    sv.add_ul2_mixture("web", {"train": data}, sv.load(DEMO_MODEL, extra_ids=100))
    registered = sv.DeterministicDataset("web", BOTH, sv.EncDecFeatureConverter(packing="best_fit"), order_version=2)
    rows = sv.open_dataset(tmp_path / "web", BOTH)
    assert len(rows.task_names) == 7 and plain(rows) == plain(registered)


def test_one_command_caches_a_folder_and_a_process_reads_it_alone(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("text").mkdir()
    for name, lines in ("a", documents()[:30]), ("b", documents()[30:50]):
        Path(f"text/{name}.txt").write_text("\n".join(lines))
    command = "cache", "--vocab", shutil.copy(DEMO_MODEL, "."), "--data=text", "--output_cache_dir=cache"
    assert "needs one name" in cli(*command)[2]
    assert cli(*command, "--name=web")[0] == 0
    # The command that an error suggests is one that works.
    seqio.TaskRegistry.reset()
    flags = json.loads(Path("cache/web/manifest.json").read_text())["flags"]
    assert "already cached" in cli("cache", *flags, "--tasks", "web", "--output_cache_dir=cache")[1]
    shutil.rmtree("text")
    Path("tokenizer.model").unlink()

    code = f"""
import json, sys, seqio_vocabs as sv
batch = next(sv.open_dataset("cache/web", {{"targets": 9999}}, start="bos", shuffle=False, batch_size=1).batches())
heavy = {{"tensorflow", "seqio", "gin", "jax", "jinja2", "huggingface_hub"}}
print(json.dumps([batch[{TARGETS!r}][0].tolist(), sorted(heavy & set(sys.modules))]))
"""
    ids, modules = json.loads(run_python("-c", code))
    assert np.trim_zeros(ids) == [id for own in ids_of(documents()[:50]) for id in own] and not modules
    status, output, _ = cli("preview", "cache/web", "--lengths=targets=999", "--noshuffle")
    assert status == 0 and "▁tide" in output and "text/a.txt" in output and "text/b.txt" in output
    assert "epochs" in cli("preview", "cache/web", "--steps=100", "--batch_size=8")[1]
    inspected = json.loads(cli("inspect", "cache/web", "kelp", "--json")[1])
    assert inspected["cache"]["splits"]["train"]["documents"] == 50 and inspected["ids"] == ids_of(["kelp"])[0][:-1]


@samples.each("gpt2", "mistral", "qwen3")
@pytest.mark.slow_after_first
def test_the_defaults_are_the_models_own_and_tags_count_the_texts_bytes(name, tmp_path):
    texts.write_jsonl(tmp_path / "a.jsonl", TEXTS)
    sv.add_task("t", {"train": str(tmp_path / "a.jsonl")}, vocabulary := samples.load(name), "lm", allow_id_zero=True)
    build_caches(tmp_path)
    ids = references.reference(name).encode(TEXTS)
    # From each model's config: its BOS, its EOS, and what it pads with.
    bos, eos, pad = {"gpt2": ([50256], 50256, 50256), "mistral": ([1], 2, 0), "qwen3": ([], 151645, 151643)}[name]
    rows = sv.open_dataset(tmp_path / "t", {"targets": 40}, packing=None, shuffle=False, tags=True)
    for number, own in enumerate(ids):
        row, whole = rows[number], [*bos, *own, eos]
        assert row["decoder_input_tokens"][: len(whole) - 1].tolist() == whole[:-1]
        assert row[TARGETS].tolist() == whole[1:] + [pad] * (41 - len(whole))
        unscored = b"" if bos else vocabulary.decode(own[:1]).encode()
        assert (row["task_index"], row["target_bytes"]) == (0, len(TEXTS[number].encode()) - len(unscored))
    cut = sv.open_dataset(tmp_path / "t", {"targets": 3}, packing="concat", start="bos", num_epochs=1, tags=True)
    assert cut.batch(0, len(cut))["target_bytes"].sum() == len("".join(TEXTS).encode())


@pytest.mark.parametrize("version", ["v1", "v2"])
def test_the_caches_of_earlier_releases_open(version):
    folder = test_stored_cache.FOLDER
    options = {"extra_tokens": MARKERS, "extra_ids": 20 * (version == "v2")}
    tokenizer = sv.Tokenizer.load(folder / "tokenizer.model", **options)
    with pytest.raises(sv.CacheError, match="tokenizer="):
        sv.open_dataset(folder / version / "lm", LM)
    with pytest.raises(sv.CacheError, match="whose ids differ"):
        sv.open_dataset(folder / version / "lm", LM, tokenizer=demo())

    def read(name, lengths):
        rows = sv.open_dataset(
            folder / version / name,
            lengths,
            tokenizer=tokenizer,
            start="bos",
            packing="sequential",
            shuffle=False,
            num_epochs=1,
        )
        return all_segments(rows[number] for number in range(len(rows)))

    assert read("lm", {"targets": 4096}) == test_stored_cache.expected("text.jsonl", "{text}")
    assert read("text_to_text", {"inputs": 99, "targets": 99}) == test_stored_cache.expected(
        "questions.jsonl", "{answer}"
    )
    assert len(read("chat", {"targets": 4096})) == 8


def test_a_state_of_release_0_2_goes_on_in_its_order(tmp_path, monkeypatch):
    shutil.unpack_archive(cases_0_2.STORED / "files.tar.xz", tmp_path)
    monkeypatch.chdir(tmp_path)
    cases_0_2.write_files()
    cases_0_2.register()
    state = json.loads((cases_0_2.STORED / "samples.json").read_text())["states"]["concat"]
    tokenizer = seqio.TaskRegistry.get("lm").recipe.vocabulary
    options = {"packing": "concat", "batch_size": 4, "tokenizer": tokenizer}
    batches = sv.open_dataset("cache/steps", cases_0_2.LM, **options, stages=[sv.Stage(7, batch_size=2)]).batches()
    batches.set_state(state)
    released = cases_0_2.dataset("concat", order_version=1)
    assert cases_0_2.digest([next(batches), next(batches)]) == cases_0_2.digest(released.read_steps(5, 2, 4))
    assert len(next(batches)[TARGETS]) == 2 and batches.get_state()["settings"]["order_version"] == 1
    with pytest.raises(sv.DataError, match=r"lengths and converter have changed.*from step 5 on, add a Stage"):
        sv.open_dataset("cache/steps", {"targets": 64}, **options).batches().set_state(state)


def test_wrong_use_names_the_fix(folder, tmp_path):
    cache = folder / "cache"
    shutil.copytree(cache / "lm", tmp_path / "copy")
    for caches, options, message in [
        (cache, {}, "folder of a single cache"),
        (cache / "lm", {"split": "test"}, "no split 'test'"),
        (cache / "lm", {"objective": sv.LM(field="other")}, "field was 'text' and is 'other'"),
        (cache / "lm", {"objective": "tokens"}, "objective was 'documents' and is 'tokens'"),
        (cache / "lm", {"objective": "span_corruption"}, "length for its inputs"),
        ([cache / "lm", cache / "pairs"], {}, "same features"),
        ([cache / "lm", tmp_path / "copy"], {}, "both named lm"),
        (cache / "lm", {"steps": 5}, "no batch_size"),
        (cache / "lm", {"max_segments": 0}, "max_segments is 0"),
    ]:
        with pytest.raises(sv.Error, match=message):
            sv.open_dataset(caches, LM, **options)


def test_an_own_shape_must_be_passed(tmp_path):
    @dataclasses.dataclass(frozen=True)
    class Backwards(sv.LM):
        def shape(self, example, lengths, tokenizer, rng):
            return {"targets": np.array(tokenizer.encode(tokenizer.decode(example["targets"])[::-1]))}

    texts.write_jsonl(tmp_path / "a.jsonl", ["low tide"])
    sv.add_task("t", {"train": str(tmp_path / "a.jsonl")}, demo(), Backwards())
    build_caches(tmp_path)
    with pytest.raises(sv.DataError, match=r"objective=Backwards\(\)"):
        sv.open_dataset(tmp_path / "t", LM)
    rows = sv.open_dataset(tmp_path / "t", LM, objective=Backwards(), start="bos")
    assert all_segments([rows[0]]) == [ids_of(["edit wol"])[0][:-1]]


def test_more_epochs_go_on_only_where_no_row_is_passed_over(folder):
    def batches(num_epochs, **options):
        return sv.open_dataset(folder / "cache" / "lm", LM, batch_size=size, num_epochs=num_epochs).batches(**options)

    size = len(sv.open_dataset(folder / "cache" / "lm", LM, num_epochs=1)) - 1
    batches(2).set_state(batches(1, start_step=1).get_state())
    with pytest.raises(sv.DataError, match=r"filled up with padding.*start_step=1"):
        batches(2).set_state(batches(1, start_step=2).get_state())
    with pytest.raises(sv.DataError, match="ends at step 2"):
        batches(1).set_state(batches(None, start_step=9).get_state())


def test_a_stage_that_cant_come_or_cant_work_shows_at_the_opening(folder):
    def opened(name, stage, **options):
        return sv.open_dataset(folder / "cache" / name, LM, batch_size=8, stages=[stage], **options)

    with pytest.warns(UserWarning, match="ends before the Stage at that step"):
        opened("lm", sv.Stage(9999, rates={folder / "cache" / "tokens": 1}), num_epochs=1)
    with pytest.raises(sv.DataError, match="From step 3000 on, every document of Task lm is excluded"):
        opened("lm", sv.Stage(3000, exclude={"lm": range(len(documents()))}))
    with pytest.raises(sv.DataError, match="From step 3000 on, every example of Task chat is too long"):
        opened("chat", sv.Stage(3000, lengths={"targets": 2}), objective=sv.Chat(template="chatml", too_long="drop"))


def test_the_stage_that_a_refusal_prints_can_be_pasted(folder):
    first, second = folder / "cache" / "lm", folder / "cache" / "tokens"
    state = sv.open_dataset(first, LM, batch_size=4).batches(start_step=10).get_state()
    wanted = sv.open_dataset({first: 3, second: 1}, LM, batch_size=4, stages=[sv.Stage(5, lengths={"targets": 64})])
    with pytest.raises(sv.DataError) as error:
        wanted.batches().set_state(state)
    stage = eval(re.search(r"Stage\(10, .*?\)", str(error.value))[0], {"Stage": sv.Stage})
    rows = sv.open_dataset(first, LM, batch_size=4, stages=[stage])
    rows.batches().set_state(state)
    assert rows.task_names == ["lm", "tokens"] and rows.batch(10)[TARGETS].shape == (4, 64)
