"""The deterministic dataset of hand-written Tasks. What their own streams give is the reference."""

import collections
import pickle
import shlex
import warnings

import numpy as np
import pytest
import seqio
import tensorflow as tf

import seqio_vocabs as sv
from tests import texts
from tests.helpers import DEMO_MODEL, demo, examples, t5_preprocessors
from tests.seqio_adapters.handwritten.tasks import (
    APPEND,
    CACHE,
    LINES,
    TOKENIZE,
    TRIM_AND_APPEND,
    as_pair,
    as_targets,
    register,
)

pytestmark = pytest.mark.filterwarnings("ignore:At the lengths")
LENGTHS, SPANS = {"inputs": 24, "targets": 16}, {"inputs": 32, "targets": 16}


def cache(folder, tasks="mine", **options):
    seqio.set_global_cache_dirs([str(folder / "cache")])
    return sv.build_cache(tasks, folder / "cache", workers=1, **options)


def segments(rows, side="decoder"):
    """The ids of each example in packed rows."""
    name = "decoder_target_tokens" if side == "decoder" else "encoder_input_tokens"
    found = []
    for row in rows:
        ids = row[f"{side}_segment_ids"]
        found += [row[name][ids == number].tolist() for number in range(1, ids.max() + 1)]
    return found


def pairs(rows):
    rows = list(rows)
    return sorted(zip(segments(rows, "encoder"), segments(rows), strict=True))


def streamed(task, lengths):
    return sorted((x["inputs"], x["targets"]) for x in examples(task, lengths))


def all_rows(rows):
    return rows.__getitems__(range(len(rows)))


@pytest.mark.slow_after_first
@pytest.mark.parametrize(
    ("steps", "vocabulary"),
    [
        ([TOKENIZE, CACHE, TRIM_AND_APPEND], demo),
        ([TOKENIZE, CACHE, APPEND], demo),
        ([seqio.preprocessors.tokenize_and_append_eos, CACHE], demo),
        ([sv.preprocessors.tokenize, CACHE, TRIM_AND_APPEND], demo),
        ([TOKENIZE, CACHE, TRIM_AND_APPEND], lambda: seqio.SentencePieceVocabulary(DEMO_MODEL)),
        ([TOKENIZE, CACHE, TRIM_AND_APPEND], seqio.ByteVocabulary),
    ],
    ids=["trim", "append", "none", "ours", "stock", "bytes"],
)
def test_trimming_and_eos_are_done_at_any_length(tmp_path, steps, vocabulary):
    task = register(tmp_path, [as_pair, *steps], vocabulary())
    folder = cache(tmp_path)["mine"]
    for lengths in LENGTHS, {"inputs": 200, "targets": 200}:
        rows = sv.DeterministicDataset(task, lengths, sv.EncDecFeatureConverter(packing="best_fit"), num_epochs=1)
        assert pairs(all_rows(rows)) == streamed(task, lengths)
        assert pairs(all_rows(sv.open_dataset(folder, lengths, num_epochs=1))) == streamed(task, lengths)
    assert rows.document(rows.origins(0)[0])["words"][0] == b"Otter"


@pytest.mark.slow
@pytest.mark.parametrize(
    "steps", [[TOKENIZE, CACHE, TRIM_AND_APPEND], [sv.preprocessors.tokenize, CACHE, sv.preprocessors.split_tokens]]
)
@pytest.mark.parametrize("packing", ["best_fit", "concat"])
def test_a_language_model_gets_every_token_once(tmp_path, steps, packing):
    task = register(tmp_path, [as_targets, *steps], features=["targets"])
    rows = sv.open_dataset(cache(tmp_path)["mine"], {"targets": 16}, packing=packing, start="bos", num_epochs=1)
    expected = collections.Counter(id for example in examples(task, {"targets": 16}) for id in example["targets"])
    assert collections.Counter(id for ids in segments(all_rows(rows)) for id in ids) == expected


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [tf.bool, tf.float32])
def test_a_loss_mask_is_followed_and_a_short_one_is_refused(tmp_path, dtype):
    def rows(missing):
        @seqio.map_over_dataset
        def masked(example):
            mask = tf.range(tf.size(example["targets"]) - missing) >= 2
            return {"targets": example["targets"], "loss_mask": tf.cast(mask, dtype)}

        steps = [as_targets, seqio.preprocessors.tokenize_and_append_eos, masked, CACHE]
        register(tmp_path, steps, features=["targets"])
        return sv.open_dataset(cache(tmp_path, overwrite=True)["mine"], {"targets": 99}, packing=None, start="bos")

    row = rows(0)[0]
    assert row["decoder_loss_weights"].tolist() == [0, 0, *(row["decoder_target_tokens"][2:] > 0)]
    with pytest.raises(sv.DataError, match="loss_mask isn't as long as its targets"):
        rows(1)


def corrupting(folder, placeholder=(CACHE,)):
    return register(folder, [as_targets, TOKENIZE, *placeholder, t5_preprocessors().span_corruption, TRIM_AND_APPEND])


def by_epoch(rows, count):
    found = collections.defaultdict(list)
    for number in range(count):
        found[rows.origins(number)[0].epoch].append(rows[number])
    return [pairs(epoch) for epoch in found.values()]


@pytest.mark.slow
@pytest.mark.parametrize("placeholder", [(CACHE,), ()], ids=["placeholder", "none"])
def test_the_command_in_the_error_makes_draws_that_the_epochs_take_in_turn(tmp_path, cli, placeholder):
    task, converter = corrupting(tmp_path, placeholder), sv.EncDecFeatureConverter()
    seqio.set_global_cache_dirs([str(tmp_path / "cache")])
    with pytest.raises(sv.CacheError, match=r"only tf.data can run") as caught:
        sv.DeterministicDataset(task, SPANS, converter)
    command = caught.value.hint.partition("seqio-vocabs ")[2].partition(" (or")[0]
    words = shlex.split(command.replace("--module_import YOUR_MODULE", "").replace("--draws 1", "--draws 2"))
    assert cli(*words, "--workers=1")[0] == 0 and cli(*words, "--verify")[0] == 0

    with warnings.catch_warnings(action="error"):
        count = len(sv.DeterministicDataset(task, SPANS, converter, num_epochs=2))
    with pytest.warns(UserWarning, match=r"draws for 2 of its epochs.*begins 3 epochs.*--draws 3"):
        rows = sv.DeterministicDataset(task, SPANS, converter, num_epochs=3)
    first, second, third = by_epoch(rows, len(rows))
    assert first == third != second and count == len(first) + len(second)

    # Put together again, an epoch's examples hold all the text.
    is_text = lambda id: 1 < id < demo().sentinel_id(99)  # noqa: E731
    expected = collections.Counter(id for line in LINES for id in demo().encode(line))
    for epoch in first, second:
        assert collections.Counter(id for pair in epoch for ids in pair for id in ids if is_text(id)) == expected
    (origin,) = rows.origins(len(first))
    assert rows.document(origin)["targets"].tolist() == segments([rows[len(first)]])[0]

    with pytest.warns(UserWarning, match="has no end"):
        opened = sv.open_dataset(tmp_path / "cache" / "mine", SPANS, packing="sequential")
    assert by_epoch(pickle.loads(pickle.dumps(opened)), count) == [first, second]
    with pytest.raises(sv.CacheError, match="--lengths inputs=40,targets=16"):
        sv.open_dataset(tmp_path / "cache" / "mine", SPANS | {"inputs": 40})


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:Task mine has a random step")
def test_a_mixture_of_all_kinds_resumes_on_other_hosts_and_takes_stages(tmp_path):
    corrupting(tmp_path)
    register(tmp_path, [as_pair, TOKENIZE, CACHE, TRIM_AND_APPEND], name="pairs")
    records = texts.write_jsonl(tmp_path / "a.jsonl", [{"inputs": line, "targets": "yes"} for line in LINES])
    sv.add_task("ours", {"train": records}, demo(), "text_to_text")
    seqio.MixtureRegistry.add("mixed", ["mine", "pairs", "ours"], default_rate=1)
    assert cache(tmp_path, "mixed", lengths=SPANS, draws=2).keys() == {"mine", "pairs", "ours"}
    assert sorted(path.name for path in (tmp_path / "cache").glob("*.draws")) == ["mine.draws"]

    def dataset(*stages):
        return sv.DeterministicDataset("mixed", SPANS, sv.EncDecFeatureConverter(), batch_size=4, stages=stages)

    state, longer = dataset().batches(start_step=5).get_state(), {"inputs": 48, "targets": 24}
    with pytest.raises(sv.CacheError, match="--lengths inputs=48,targets=24"):
        dataset(sv.Stage(6, lengths=longer, restart=["mine"]))
    cache(tmp_path, "mixed", lengths=longer)
    with pytest.raises(sv.DataError, match=r"restart=\['mine'\]"):
        dataset(sv.Stage(6, lengths=longer))
    with pytest.raises(sv.DataError, match="other numbers in each of its draws"):
        dataset(sv.Stage(6, exclude={"mine": [0]}))

    rows = dataset(sv.Stage(6, lengths=longer, restart=["mine"]))
    hosts = [rows.batches(shard_info=(host, 2)) for host in range(2)]
    for batches in hosts:
        batches.set_state(state)
    for step in 5, 6:
        halves = [next(batches)["encoder_input_tokens"] for batches in hosts]
        assert np.array_equal(np.concatenate(halves), rows.batch(step)["encoder_input_tokens"])
    origins = [(step, x) for step in range(40) for row in rows.origins_at(step) for x in row]
    assert len({(x.task, x.epoch, x.document) for _, x in origins}) == len(origins)
    assert max(len(rows.document(x)["inputs"]) for step, x in origins if x.task == "mine" and step > 5) == 48

    cache(tmp_path, "mixed", lengths=SPANS, draws=3)
    with pytest.raises(sv.DataError, match="the set of draws at inputs=32,targets=16 was 2 in number and is 3"):
        dataset().batches().set_state(state)


@pytest.mark.slow
def test_draws_of_other_steps_are_refused_and_a_step_that_is_not_random_gives_no_warning(tmp_path):
    def task(count):
        @seqio.map_over_dataset
        def shorten(example):
            return example | {"inputs": example["inputs"][count:]}

        return register(tmp_path, [as_pair, TOKENIZE, CACHE, shorten, TRIM_AND_APPEND])

    expected = streamed(task(1), LENGTHS)
    cache(tmp_path, lengths=LENGTHS)
    with warnings.catch_warnings(action="error"):
        rows = sv.DeterministicDataset("mine", LENGTHS, sv.EncDecFeatureConverter(), num_epochs=2)
    assert by_epoch(rows, len(rows)) == [expected] * 2
    with pytest.raises(sv.CacheError, match=r"preprocessors.*--lengths inputs=24,targets=16.*--overwrite"):
        sv.DeterministicDataset(task(2), LENGTHS, sv.EncDecFeatureConverter())
    with pytest.raises(sv.CacheError, match="draws needs lengths"):
        cache(tmp_path, draws=2)


def test_the_job_brings_a_caches_later_steps_up_to_date(tmp_path):
    for later in [APPEND], []:
        seqio.TaskRegistry.remove("mine")
        task = register(tmp_path, [as_pair, TOKENIZE, CACHE, *later])
        rows = sv.open_dataset(cache(tmp_path)["mine"], LENGTHS, num_epochs=1)
        assert pairs(all_rows(rows)) == streamed(task, LENGTHS)


@pytest.mark.parametrize("lengths", [None, LENGTHS])
def test_a_view_chooses_by_a_cached_feature(tmp_path, lengths):
    @seqio.map_over_dataset
    def with_size(example):
        return example | {"size": tf.size(example["targets"])}

    later = [seqio.map_over_dataset(lambda x: x)] if lengths else []
    task = register(tmp_path, [as_pair, TOKENIZE, with_size, CACHE, *later, TRIM_AND_APPEND])
    cache(tmp_path, lengths=lengths)
    cache(tmp_path, lengths=lengths, columns=["size"])
    rows = sv.open_dataset(sv.View(task, name="even", where="size % 2 = 0"), LENGTHS, num_epochs=1)
    expected = sorted((x["inputs"], x["targets"]) for x in examples(task, LENGTHS) if not x["size"] % 2)
    assert pairs(all_rows(rows)) == expected and 0 < len(expected) < len(LINES)


def first_few(dataset):
    return dataset.take(100)


@pytest.mark.slow_after_first
@pytest.mark.parametrize("change", ["vocabulary", "source"])
def test_draws_that_are_older_than_their_tasks_cache_are_refused(tmp_path, change):
    steps, lengths = [as_targets, TOKENIZE, CACHE, first_few], {"targets": 64}
    cache(tmp_path, register(tmp_path, steps, features=["targets"]), lengths=lengths)
    if change == "source":
        (tmp_path / "mine-0.txt").write_text((tmp_path / "mine-0.txt").read_text().replace("kelp", "surf"))
    task = register(tmp_path, steps, demo(extra_ids=7) if change == "vocabulary" else None, features=["targets"])
    folder = cache(tmp_path, overwrite=True)["mine"]
    with pytest.raises(sv.CacheError, match=rf"doesn't fit Task mine: .*{change}.*--lengths targets=64.*--overwrite"):
        sv.open_dataset(folder, lengths)
    cache(tmp_path, lengths=lengths, overwrite=True)
    rows = all_rows(sv.open_dataset(folder, lengths, num_epochs=1, start="bos"))
    assert sorted(segments(rows)) == sorted(x["targets"] for x in examples(task, lengths))


@pytest.mark.slow
def test_an_old_cache_may_not_hide_the_draws(tmp_path):
    cache(tmp_path, register(tmp_path, [as_pair, TOKENIZE, CACHE]))
    with pytest.raises(sv.CacheError, match="in place of the draws"):
        cache(tmp_path, register(tmp_path, [as_pair, TOKENIZE]), lengths=LENGTHS, overwrite=True)


@pytest.mark.slow
def test_a_feature_that_another_step_has_encoded_gets_its_eos(tmp_path):
    encode = seqio.map_over_dataset(lambda x, output_features: x | {"targets": tf.constant([7, 8])})
    task = register(tmp_path, [as_pair, encode, sv.preprocessors.tokenize, CACHE, TRIM_AND_APPEND])
    folder = cache(tmp_path, lengths=LENGTHS)["mine"]
    converter = sv.EncDecFeatureConverter()
    by_task = sv.DeterministicDataset(task, LENGTHS, converter, num_epochs=1)
    assert pairs(all_rows(sv.open_dataset(folder, LENGTHS, num_epochs=1))) == streamed(task, LENGTHS)
    assert pairs(all_rows(by_task)) == streamed(task, LENGTHS)


@pytest.mark.slow
def test_a_random_mask_is_noticed_behind_an_empty_shard(tmp_path):
    @seqio.map_over_dataset(num_seeds=1)
    def mask(example, seed):
        return example | {"loss_mask": tf.random.stateless_uniform(tf.shape(example["targets"]), seed, 0, 2, tf.int32)}

    (tmp_path / "mine-0.txt").write_text("")
    register(tmp_path, [as_targets, TOKENIZE, CACHE, mask], features=["targets"])
    folder = cache(tmp_path, lengths={"targets": 64})["mine"]
    with pytest.warns(UserWarning, match="draw"):
        sv.open_dataset(folder, {"targets": 64}, num_epochs=3)


@pytest.mark.slow
def test_inputs_of_any_vocabulary_are_cached_and_those_of_two_are_not_mixed(tmp_path):
    def task(name, inputs):
        records = tf.data.Dataset.from_tensors({"inputs": [5, 6], "targets": "kelp"})
        source = seqio.FunctionDataSource(lambda split, shuffle_files, seed=None: records, ["train"])
        features = {"inputs": seqio.Feature(inputs), "targets": seqio.Feature(demo())}
        return seqio.TaskRegistry.add(name, source, features, [TOKENIZE, CACHE])

    folders = cache(tmp_path, [task(f"of{size}", seqio.PassThroughVocabulary(size)) for size in (10, 20)])
    assert sv.open_dataset(folders["of10"], LENGTHS)[0]["encoder_input_tokens"][:2].tolist() == [5, 6]
    with pytest.raises(sv.DataError, match="different vocabularies"):
        sv.open_dataset(dict.fromkeys(folders.values(), 1), LENGTHS)
