"""A run that release 0.3.0 started goes on with the same rows, with no new argument. A new run gets corrected ones."""

import itertools
import json
import re
import shutil

import pytest
import tensorflow as tf

import seqio_vocabs as sv
from seqio_vocabs.trainers import t5x_start
from tests.helpers import forget_registrations
from tests.migrations import cases_0_3 as cases
from tests.migrations.cases_0_2 import digest

pytestmark = [pytest.mark.xdist_group("release_0_3"), pytest.mark.filterwarnings("ignore::UserWarning")]
SAMPLES = json.loads((cases.STORED / "samples.json").read_text())
RUNS = [name for name in SAMPLES if name.startswith(("opened/", "converted/"))]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    shutil.unpack_archive(cases.STORED / "files.tar.xz", folder := tmp_path_factory.mktemp("release_0_3"))
    return folder


@pytest.fixture(autouse=True)
def registered(folder, monkeypatch):
    monkeypatch.chdir(folder)
    cases.register()


def dataset(name):
    kind, _, name = name.partition("/")
    return cases.opened(name) if kind == "opened" else cases.converted(name)


def check_resuming(name, make):
    sample = SAMPLES[name]
    batches = make().batches()
    batches.set_state(sample["state"])
    # A state that this release saves of the old run resumes it too.
    again = make().batches()
    again.set_state(json.loads(json.dumps(batches.get_state())))
    assert digest(batches) == digest(again) == sample["rest"]

    checkpoint = t5x_start.Restored(f"runs/{name}", cases.SAVED_AT, is_own=True)
    assert digest(t5x_start.begin(make()._run, checkpoint).rows.batches(start_step=cases.SAVED_AT)) == sample["rest"]

    loader = cases.grain_loader(make())
    loader.set_state(sample["grain"].encode())
    assert digest(loader) == sample["rest"]


@pytest.mark.parametrize("name", RUNS)
def test_a_state_a_t5x_record_and_grains_state_resume(name):
    check_resuming(name, lambda: dataset(name))


def test_a_run_that_pretrained_gin_set_up_resumes():
    """That file bound `start` and `bos_id`, and now leaves them unset."""
    run = cases.converted("qwen_chat", {"packing": "best_fit"})._run
    rows = t5x_start.begin(run, t5x_start.Restored("runs/pretrained", cases.SAVED_AT, is_own=True)).rows
    assert digest(rows.batches(start_step=cases.SAVED_AT)) == SAMPLES["pretrained"]["rest"]


@pytest.mark.slow
@pytest.mark.own_process
@pytest.mark.xdist_group("qwen3")
def test_a_run_on_qwen3_as_published_resumes():
    vocabulary = cases.register_qwen3()
    check_resuming("qwen3", lambda: cases.opened_qwen3(vocabulary))
    assert 151643 not in cases.opened_qwen3(vocabulary).batch(0)["decoder_input_tokens"][:, 0]


@pytest.mark.slow
def test_grains_workers_resume():
    state = json.loads(SAMPLES["opened/qwen_text"]["grain"])
    state |= {"worker_count": 1}
    loader = cases.grain_loader(cases.opened("qwen_text"), worker_count=1)
    loader.set_state(json.dumps(state).encode())
    assert digest(loader) == SAMPLES["opened/qwen_text"]["rest"]


@pytest.mark.transformers
@pytest.mark.parametrize("name", RUNS)
def test_torchdatas_state_resumes(name):
    torch = pytest.importorskip("torch")
    loader = cases.torch_loader(dataset(name))
    loader.load_state_dict(torch.load(f"runs/{name}/loader.pt"))
    assert digest(loader) == SAMPLES[name]["rest"]


@pytest.mark.parametrize("name", RUNS)
def test_the_changelogs_arguments_give_the_old_rows(name):
    kind, _, case = name.partition("/")
    if kind == "opened":
        rows = cases.opened(case, rows_version=1)
    else:
        rows = cases.converted(case, rows_version=1, order_version=1)
    assert digest(rows.batches()) == SAMPLES[name]["all"]


@pytest.mark.parametrize("name", ["opened/qwen_text", "opened/bart", "opened/joined", "converted/lm", "opened/tokens"])
def test_a_new_run_gets_other_rows(name):
    assert digest(dataset(name).batches()) != SAMPLES[name]["all"]


@pytest.mark.slow_after_first
@pytest.mark.parametrize("name", cases.STREAMS)
def test_a_saved_iterator_resumes_or_names_the_arguments_with_which_it_does(name):
    def restored(**settings):
        iterator = cases.stream(name, **settings)
        tf.train.Checkpoint(data=iterator).read(f"iterators/{name}").assert_consumed()
        return iterator

    try:
        iterator = restored()
    except sv.Error as error:
        given = {"add_task": {}, "the converter": {}}
        for options, owner in re.findall(r"((?:\w+=[\w']+(?:, )?)+) to (add_task|the converter)", str(error)):
            given[owner] |= eval(f"dict({options})")
        forget_registrations()
        cases.register(**given["add_task"])
        iterator = restored(**given["the converter"])
    assert digest(itertools.islice(iterator, 100)) == SAMPLES[f"stream/{name}"]


@pytest.mark.parametrize(
    ("name", "doubt"),
    [("folder", "files of several splits"), ("held", "both sides of the holdout"), ("qwen_chat", "reasoning of")],
)
def test_a_cache_that_may_hold_wrong_records_says_so(name, doubt):
    with pytest.warns(UserWarning, match=doubt):
        sv.open_dataset(f"cache/{name}", cases.LM)


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("name", ["lm", "chat", "qwen_text", "bart"])
def test_any_other_cache_opens_without_a_word(name):
    assert cases.opened(name).batch(0)["decoder_target_tokens"].any()
