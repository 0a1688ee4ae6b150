"""What a training run relies on: seeds, hosts, checkpoints and worker processes."""

import json
import multiprocessing
import subprocess
import sys

import grain
import pytest
import seqio
import tensorflow as tf

import seqio_vocabs as sv
from seqio_vocabs.sources import pieces, shares
from tests import texts, tiny
from tests.helpers import DEMO_MODEL, FILES, demo, ids_of, listed, run_python, targets, write
from tests.references import Tokenizers

LINES = [line for text in texts.english()[:30] for line in text.splitlines() if line.strip()]
LENGTHS = {"inputs": 32, "targets": 16}


def _batches(name, seed=1, **options):
    converter = sv.EncDecFeatureConverter()
    return seqio.get_dataset(name, LENGTHS, converter, shuffle=True, seed=seed, batch_size=4, **options)


@pytest.mark.slow
def test_seed_gives_the_same_batches_with_either_engine(tmp_path):
    source = {"train": write(tmp_path, "a.jsonl", LINES)}
    for engine in "graph", "python":
        sv.add_task(engine, source, demo(engine=engine), "span_corruption")
    first = listed(_batches("graph", num_epochs=2))
    assert first == listed(_batches("graph", num_epochs=2)) == listed(_batches("python", num_epochs=2))
    assert first[:3] != listed(_batches("graph", seed=2).take(3))
    assert listed(_batches("graph", seed=None).take(3)) != listed(_batches("graph", seed=None).take(3))


@pytest.mark.slow
def test_shuffled_hosts_are_disjoint_and_whole_and_epochs_differ(tmp_path):
    task = sv.add_task("t", {"train": write(tmp_path, "a.jsonl", LINES)}, demo(), "lm")
    hosts = [targets(task, shuffle=True, seed=host, shard_info=seqio.ShardInfo(host, 3)) for host in range(3)]
    assert sorted(ids for host in hosts for ids in host) == sorted(ids_of(LINES))
    twice = targets(task, shuffle=True, seed=1, num_epochs=2)
    assert twice[: len(LINES)] != twice[len(LINES) :] and sorted(twice[: len(LINES)]) == sorted(ids_of(LINES))


def _iterators(folder):
    """Every source, both engines and each kind of model."""
    shares.BLOCK_BYTES, pieces.BLOCKS_PER_BATCH = 2000, 2
    layout = {"eos_token": "</s>", "t5_start_tokens": True, "extra_ids": 20}
    vocabularies = [demo(), demo(engine="python"), sv.load(f"{folder}/tiny.model", **layout)]
    vocabularies += [sv.load(f"{folder}/tokenizer.json", engine=engine, **layout) for engine in ("graph", "python")]
    all_sources = [{"train": f"{folder}/{name}"} for name in FILES[:8]]
    all_sources.append(seqio.TextLineDataSource({"train": f"{folder}/a.txt"}))
    objectives = ["span_corruption", "prefix_lm"] * 4 + [sv.TextToText("{text}", "{text}", ragged=())]
    for index, source in enumerate(all_sources):
        sv.add_task(f"t{index}", source, vocabularies[index % 5], objectives[index])
    seqio.MixtureRegistry.add("mixture", ["t0", "t5"], default_rate=1.0)
    names = [*(f"t{index}" for index in range(len(all_sources))), "mixture"]
    return {name: iter(_batches(name, num_epochs=None)) for name in names}


def _next_batches(iterators):
    return {name: listed(next(iterator) for _ in range(60)) for name, iterator in iterators.items()}


def resume(folder):
    iterators = _iterators(folder)
    tf.train.Checkpoint(**iterators).read(f"{folder}/checkpoint").assert_consumed()
    print(json.dumps(_next_batches(iterators)))


@pytest.mark.slow
def test_saved_iterator_resumes_in_a_new_process(tmp_path, monkeypatch):
    for module, name in (shares, "BLOCK_BYTES"), (pieces, "BLOCKS_PER_BATCH"):
        monkeypatch.setattr(module, name, getattr(module, name))
    for name in FILES[:8]:
        write(tmp_path, name, LINES)
    tiny.tokenizer_json(tmp_path)
    tiny.sentencepiece_model(tmp_path)
    iterators = _iterators(tmp_path)
    _next_batches(iterators)
    tf.train.Checkpoint(**iterators).write(f"{tmp_path}/checkpoint")
    resumed = json.loads(run_python("-c", f"from {__name__} import resume; resume({str(tmp_path)!r})"))
    assert resumed == _next_batches(iterators)


@pytest.mark.slow
def test_python_exits_while_an_iterator_reads_ahead(tmp_path):
    path = str(write(tmp_path, "a.jsonl", LINES * 100))
    script = f"""
import seqio_vocabs as sv
task = sv.add_task("t", {{"train": {path!r}}}, sv.load({DEMO_MODEL!r}, engine="python"), "lm")
examples = iter(task.get_dataset({{"targets": 8}}, num_epochs=None))
print(len(next(examples)))
"""
    assert run_python("-c", script, timeout=200) == "1\n"


_WORKER = """
import sys, tensorflow as tf, tensorflow_text
config = tf.data.experimental.service.WorkerConfig(dispatcher_address=sys.argv[1])
tf.data.experimental.service.WorkerServer(config).join()
"""


def serve(folder):
    dispatcher = tf.data.experimental.service.DispatchServer()
    distribute = tf.data.experimental.service.distribute("parallel_epochs", dispatcher.target)
    source = seqio.TextLineDataSource({"train": f"{folder}/a.txt"})
    sv.add_task("t", source, demo(), "span_corruption")
    mapped = tf.data.Dataset.from_tensor_slices({"text": texts.AWKWARD})
    mapped = mapped.map(lambda record: {"ids": sv.load(f"{folder}/tokenizer.json").encode_tf(record["text"])})
    worker = subprocess.Popen([sys.executable, "-c", _WORKER, dispatcher.target.removeprefix("grpc://")])
    try:
        print(
            json.dumps(
                [listed(mapped.apply(distribute)), listed(_batches("t").apply(distribute)), listed(_batches("t"))]
            )
        )
    finally:
        worker.kill()


@pytest.mark.slow
def test_tf_data_service_worker_in_another_process(tmp_path):
    if subprocess.run("unshare -rn true", shell=True, capture_output=True).returncode:
        pytest.skip("tf.data service listens on every interface, and this machine can't make a network namespace")
    expected = Tokenizers(tiny.tokenizer_json(tmp_path).read_bytes()).encode(texts.AWKWARD)
    write(tmp_path, "a.txt", LINES)
    output = run_python("-c", f"from {__name__} import serve; serve({str(tmp_path)!r})", isolated=True, timeout=200)
    mapped, served, local = json.loads(output)
    assert [row["ids"] for row in mapped] == expected and served == local != []


@pytest.mark.slow
def test_grains_worker_processes():
    loader = grain.DataLoader(
        data_source=LINES[:20],
        sampler=grain.samplers.SequentialSampler(20, grain.sharding.NoSharding()),
        operations=[_Encode(demo())],
        worker_count=1,
    )
    assert [[*ids, 1] for ids in loader] == ids_of(LINES[:20])


class _Encode(grain.transforms.Map):
    def __init__(self, vocabulary):
        self.vocabulary = vocabulary

    def map(self, text):
        return self.vocabulary.encode(text)


@pytest.mark.slow_after_first
@pytest.mark.library
@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_forked_and_spawned_workers(tmp_path, method):
    path = tiny.tokenizer_json(tmp_path)
    cases = [
        (sv.load(path), Tokenizers(path.read_bytes()).encode(LINES)),
        (sv.load(DEMO_MODEL), [i[:-1] for i in ids_of(LINES)]),
    ]
    for vocabulary, _ in cases:
        vocabulary.encode_batch(LINES)
        vocabulary.encode_tf(LINES)
    with multiprocessing.get_context(method).Pool(1) as pool:
        for vocabulary, expected in cases:
            assert pool.map_async(vocabulary.encode, LINES).get(timeout=120) == expected
            assert pool.apply_async(vocabulary.encode_batch, [LINES]).get(timeout=120)[1].tolist() == list(
                map(len, expected)
            )
