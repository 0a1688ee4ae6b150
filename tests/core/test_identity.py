"""What is stored is declared: adding an option refuses nothing, and an edit of a step is noticed."""

import dataclasses
import json
import shutil
import warnings
from pathlib import Path

import pytest
import seqio
import tensorflow as tf

import seqio_vocabs as sv
from seqio_vocabs.core.identity import declared
from seqio_vocabs.objectives import named
from seqio_vocabs.objectives.packing.format import RowFormat
from seqio_vocabs.seqio_adapters.stream import saved_iterators
from seqio_vocabs.sources.part import ReadOptions
from tests import texts
from tests.deterministic.corpus import LM, documents
from tests.helpers import build_caches, demo, forget_registrations, ids_of, listed, run_python, targets
from tests.migrations import cases_0_2, test_release_0_2

BUILT_IN = [type(named.objective_of(name)) for name in named.OBJECTIVES]


@pytest.mark.parametrize("kind", [*BUILT_IN, RowFormat, ReadOptions])
def test_every_option_is_declared(kind):
    assert {field.name for field in dataclasses.fields(kind)} == declared.options_of(kind).keys()


def add_option(monkeypatch, kind, name):
    """Gives a dataclass another field, with the default 7."""
    field = dataclasses.fields(dataclasses.make_dataclass("New", [(name, int, 7)]))[0]
    kinds = [kind]
    for own in kinds:
        kinds += own.__subclasses__()
        monkeypatch.setattr(own, "__dataclass_fields__", {**own.__dataclass_fields__, name: field})
    monkeypatch.setattr(kind, name, 7, raising=False)
    set_up = kind.__init__

    def initialize(self, *args, **kwargs):
        value = kwargs.pop(name, 7)
        set_up(self, *args, **kwargs)
        vars(self)[name] = value

    monkeypatch.setattr(kind, "__init__", initialize)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_the_stored_samples_open_after_each_objective_has_got_an_option(tmp_path, monkeypatch):
    for kind in *BUILT_IN, RowFormat, ReadOptions:
        for option in declared.TOKENS, declared.EXAMPLES:
            name = f"new_{option.decides}_of_{kind.__name__}"
            add_option(monkeypatch, kind, name)
            own = declared.OPTIONS.get(kind.__name__, {})
            monkeypatch.setitem(declared.OPTIONS, kind.__name__, {**own, name: declared.later(option)})
    shutil.unpack_archive(cases_0_2.STORED / "files.tar.xz", tmp_path)
    monkeypatch.chdir(tmp_path)
    cases_0_2.write_files()
    cases_0_2.register()
    for name in cases_0_2.DATASETS:
        test_release_0_2.check_dataset(name)
    for name in cases_0_2.STREAMS:
        test_release_0_2.check_stream(name)

    # Off its default, the option counts.
    recipe = seqio.TaskRegistry.get("lm").recipe
    task = sv.add_task("new", {"train": "a.jsonl"}, recipe.vocabulary, sv.LM(new_tokens_of_LM=8), cache_name="lm")
    with pytest.raises(sv.CacheError, match=r"new_tokens_of_LM is new \(8\)"):
        task.get_dataset(LM, use_cached=True)


@pytest.fixture
def data(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    texts.write_jsonl(tmp_path / "a.jsonl", documents()[:300])
    return {"train": "a.jsonl"}


def test_a_new_field_of_a_users_objective_or_of_seqios_source_refuses_nothing(data):
    def register(*fields):
        forget_registrations()
        kind = dataclasses.make_dataclass(
            "Own", fields, bases=(cases_0_2.Rolled,), frozen=True, namespace={"__module__": __name__}
        )
        source = seqio.TextLineDataSource(data)
        vars(source).update({f"_{name}": default for name, _, default in fields if name == "new"})
        seqio.set_global_cache_dirs(["cache"])
        return sv.add_task("t", source, demo(), kind())

    def batches():
        return sv.DeterministicDataset("t", LM, sv.LMFeatureConverter()).batches(2, start_step=3)

    register()
    build_caches("cache")
    state = batches().get_state()
    register(("new", int, 1))
    batches().set_state(state)
    register(("most", int, 6))
    with pytest.raises(sv.DataError, match="in Task t, most was 5 and is 6"):
        batches().set_state(state)


API_KEY = "sk-a-secret"
PIN = 123456789012


def test_no_value_of_the_users_code_is_stored_or_printed(data, monkeypatch):
    def step(record, table={"a-secret-key": "a-secret-value"}, limit=500):  # noqa: B006
        return record if API_KEY and PIN and table and limit else None

    sv.add_task("t", data, demo(), "lm", preprocess=step)
    build_caches("cache")
    text = Path("cache/t/manifest.json").read_text()
    assert "a-secret" not in text and str(PIN) not in text and json.loads(text)["settings"]["preprocess.0.limit"] == 500
    seqio.TaskRegistry.reset()
    monkeypatch.setitem(globals(), "API_KEY", "sk-another-secret")
    with pytest.raises(sv.CacheError, match=r"Task t: preprocess\.0\.API_KEY has changed\. ") as error:
        sv.add_task("t", data, demo(), "lm", preprocess=step).get_dataset(LM, use_cached=True)
    assert "-secret" not in str(error.value)


def test_a_value_that_release_0_2_stored_isnt_printed(tmp_path, monkeypatch):
    shutil.unpack_archive(cases_0_2.STORED / "files.tar.xz", tmp_path)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(cases_0_2, "GREETING", "avast")
    cases_0_2.write_files()
    cases_0_2.register()
    with pytest.raises(sv.CacheError, match=r"steps: preprocess\.0\._greeted\.GREETING has changed\. "):
        seqio.TaskRegistry.get("steps").get_dataset(LM, use_cached=True)


def test_the_job_says_once_what_it_cant_see_and_finds_the_change_by_running_the_step(data, cli):
    with open("ending.txt", "w+") as file:

        def step(record):
            file.seek(0)
            return {"text": record["text"] + file.read() * record["text"].startswith("290 ")}

        def cache(*flags):
            forget_registrations()
            sv.add_task("t", data, demo(), "lm", preprocess=step)
            return cli("cache", "--output_cache_dir=cache", "--min_shards=1", *flags)

        status, _, messages = cache()
        assert (
            status == 0
            and messages.count("preprocess.0.file is a closed TextIOWrapper") == 1
            and "fingerprint" in messages
        )
        assert cache()[0] == cache("--verify")[0] == 0
        print("kelp", file=file, flush=True)
        for flags in (), ("--verify",):
            status, _, messages = cache(*flags)
            assert status == 1 and "other tokens for document 290 of 'train'" in messages
    assert not any(b"290 " in file.read_bytes() for file in Path("cache/t").glob("*.json"))


def test_a_step_with_a_counter_isnt_refused_for_it(data, cli):
    def cache(*flags):
        def step(record):
            seen.append(1)
            return {"text": f"{len(seen)} {record['text']}"}

        forget_registrations()
        seen = []
        sv.add_task("t", data, demo(), "lm", preprocess=step)
        return cli("cache", "--output_cache_dir=cache", "--min_shards=3", *flags)

    assert cache()[0] == cache()[0] == cache("--verify")[0] == 0


def test_new_source_files_come_with_the_stage_that_adds_them(data, cli):
    sv.add_task("t", {"train": "*.jsonl"}, demo(), "lm")
    build_caches("cache")
    shutil.copy("a.jsonl", "b.jsonl")
    assert "Stage(STEP, rates=['DIR/t', 'DIR/t_new'])" in cli("cache", "--output_cache_dir=cache")[2]
    with pytest.warns(UserWarning, match=r"b\.jsonl is new.*a Task of their own"):
        sv.DeterministicDataset("t", LM, sv.LMFeatureConverter())


def test_a_skipped_record_shows_its_files_name_escaped(tmp_path, caplog):
    (path := tmp_path / "a\033[31mRED.jsonl").write_text('{"text": "kelp"}\nbroken\n')
    assert len(targets(sv.add_task("t", {"train": str(tmp_path)}, demo(), "lm", skip_bad_records=True))) == 1
    assert path.name not in caplog.text and r"a\x1b[31mRED" in caplog.text


def test_the_name_of_an_unused_column_doesnt_change_the_rows():
    ids, lengths = ids_of(documents()[:700] * 3), {"targets": 16}

    def rows(name):
        dataset = tf.data.Dataset.from_tensor_slices({"targets": tf.ragged.constant(ids)[:, :16], name: [1] * len(ids)})
        return listed(sv.LMFeatureConverter(packing="best_fit")(dataset.map(dict), lengths).batch(9999))

    assert rows("period") == rows("timeframe")


def test_only_saving_fails_when_tensorflows_private_methods_have_moved(data, monkeypatch, tmp_path):
    kind = saved_iterators._iterator_class()
    for name in *saved_iterators._SAVING, "_next_internal", "_trackable_children":
        monkeypatch.setattr(kind, name, getattr(kind, name))
    monkeypatch.delattr(kind, "_save")
    monkeypatch.setattr(saved_iterators, "_wrap_iterator", saved_iterators._wrap_iterator.__wrapped__)
    with warnings.catch_warnings(action="error", category=UserWarning):
        iterator = iter(sv.add_task("t", data, demo(), "lm").get_dataset(LM, shuffle=False))
    assert next(iterator)["targets"].numpy().tolist() == ids_of(documents()[:1])[0]
    with pytest.raises(sv.DataError, match=r"has no _save.*Install TensorFlow 2"):
        tf.train.Checkpoint(data=iterator).write(str(tmp_path / "ours"))
    tf.train.Checkpoint(data=iter(tf.data.Dataset.range(3))).write(str(tmp_path / "others"))


def test_kept_machine_code_is_renewed_when_a_kernel_in_another_file_is_edited(tmp_path):
    head = "from seqio_vocabs.core.compiling import compiled\n"
    (tmp_path / "outer.py").write_text(f"{head}from inner import inner\n@compiled\ndef outer(x): return inner(x)")
    for number in "12":
        (tmp_path / "inner.py").write_text(f"{head}@compiled\ndef inner(x): return x + {number}")
        assert run_python("-B", "-c", "from outer import outer; print(outer(0))", cwd=tmp_path) == f"{number}\n"
