"""The compiled engine beside the sentencepiece library."""

import concurrent.futures
import itertools
import os
import pickle
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import seqio

import seqio_vocabs as sv
from seqio_vocabs.core import ragged
from seqio_vocabs.core.errors import VocabularyError
from seqio_vocabs.seqio_adapters.stream.encoding import engine_of
from seqio_vocabs.tokenizer.compiled.engine import STARTS_AFTER_BYTES, CompiledEngine
from seqio_vocabs.tokenizer.compiled.normalizer import is_utf8
from seqio_vocabs.tokenizer.engines.sentencepiece import SentencePieceEngine
from seqio_vocabs.tokenizer.formats.sentencepiece import ModelProto, Piece, TrainerSpec, cuts_of
from tests import parity, samples, texts, tiny
from tests.helpers import examples, function_source
from tests.parity import compiled
from tests.references import reference
from tests.tokenizer import fuzz

# Where nothing is compiled yet, one worker does it.
pytestmark = pytest.mark.xdist_group("compiled")
ROOT = Path(__file__).parents[2]


def by_library(vocabulary):
    tokenizer = vocabulary.as_tokenizer()
    return tokenizer._running_on(tokenizer._tables.library)


def run(*arguments, cwd=ROOT, **environment):
    result = subprocess.run([sys.executable, *arguments], cwd=cwd, env=os.environ | environment, capture_output=True)
    assert result.returncode == 0, result.stderr.decode()[-3000:]
    return result.stdout.decode().split()


@pytest.mark.slow
def test_random_models_give_the_librarys_ids():
    assert sum(map(fuzz.check, range(25))) > 15


@pytest.mark.slow
def test_no_loop_leaves_its_arrays(tmp_path):
    """Kept code has no checks of bounds, so this process compiles into a folder of its own."""
    checked, damaged = run("-m", "tests.tokenizer.fuzz", "100", "300", NUMBA_BOUNDSCHECK="1", NUMBA_CACHE_DIR=tmp_path)
    assert int(checked) > 200 and int(damaged) > 50


@pytest.mark.parametrize(
    "name",
    [pytest.param(name, marks=[pytest.mark.slow] * (name not in ("t5_model", "mistral"))) for name in samples.MODELS],
)
def test_real_models(name):
    tokenizer, library = compiled(samples.load(name)), reference(name)
    batch = [
        *texts.mixed(),
        *parity.random_texts(500),
        *parity.code_point_texts(101),
        *parity.shuffled_tokens(library, 50),
    ]
    for _ in "new words", "remembered words":
        assert tokenizer.encode_many(batch) == library.encode(batch)


def test_ties_fall_as_the_running_score_rounds():
    tokenizer, library, batch = compiled(samples.load("t5_model")), reference("t5_model"), parity.texts_with_ties()
    expected = library.encode(batch)
    word_by_word = [[id for word in text.split() for id in library.native.encode(word)] for text in batch[:8]]
    assert word_by_word != expected[:8], "These texts have no tie that depends on its place."
    assert tokenizer.encode_many(batch) == expected


@pytest.mark.slow
@pytest.mark.own_process
@pytest.mark.parametrize("name", ["t5_model", "mistral"])
def test_document_of_30_megabytes(name):
    """Far into it float32 is so coarse that most words are ties. Its end is one word of a megabyte."""
    page = "".join([*texts.english(), *texts.LANGUAGES.values()])
    text = page * (29_000_000 // len(page.encode())) + "e" * 1_000_000
    ids, _ = compiled(samples.load(name)).encode_flat([text])
    if name == "t5_model":
        assert np.array_equal(ids, reference(name).encode([text])[0])
    else:
        # The library would take minutes and gigabytes. With BPE a word after a line's end depends on nothing before it.
        library = reference(name).native
        line_end, parts = library.encode("\n"), text.split("\n")
        rows = {part: library.encode("\n" + part)[len(line_end) - 1 :] for part in set(parts[1:])}
        assert np.array_equal(ids, [*library.encode(parts[0]), *itertools.chain(*map(rows.get, parts[1:]))])


@pytest.mark.parametrize("model_type", ["unigram", "bpe"])
@pytest.mark.parametrize("parse", [False, True])
def test_layouts_and_special_tokens(tmp_path, model_type, parse):
    path = tiny.sentencepiece_model(tmp_path, model_type=model_type)
    vocabulary = sv.load(path, extra_ids=4, extra_tokens=["<im_start>", "two words"], t5_start_tokens=True)
    batch = parity.random_texts(300, ["<extra_id_0>", " <extra_id_3>", "<im_start>", "two words", "</s>", "<unk>"])
    assert compiled(vocabulary).encode_many(batch, parse) == by_library(vocabulary).encode_many(batch, parse)


@pytest.mark.parametrize("legacy", ["true", "false"])
def test_tokens_that_a_config_adds(tmp_path, legacy):
    shutil.copy(samples.path("mistral"), tmp_path / "tokenizer.model")
    token = '{"32000": {"content": "<|im_end|>", "special": true, "normalized": false}}'
    config = f'{{"tokenizer_class": "LlamaTokenizer", "legacy": {legacy}, "added_tokens_decoder": {token}}}'
    (tmp_path / "tokenizer_config.json").write_text(config)
    vocabulary, batch = sv.load(tmp_path), parity.random_texts(300, ["<|im_end|>"] * 9)
    assert cuts_of(vocabulary.as_tokenizer()._spec, parse_special_tokens=True)
    assert compiled(vocabulary).encode_many(batch) == by_library(vocabulary).encode_many(batch)
    assert compiled(vocabulary).encode("<|im_end|>") == [32000]


def test_bad_input_is_repaired_or_refused_as_by_the_library():
    vocabulary = samples.load("mistral", max_document_bytes=10)
    # The last two would be valid if they were joined.
    for batch in [], [b""], ["a\ud800b", b"\xff"], [b"ok", b"\xed\xa0\x80"], [b"a\xe6", b"\xb5\xb7b"]:
        assert compiled(vocabulary).encode_many(batch) == by_library(vocabulary).encode_many(batch)
    for batch, message in ([b"a" * 11], "over the limit"), (["海" * 4], "over the limit"), ([b"a", 1], "Expected one"):
        with pytest.raises(VocabularyError, match=message):
            compiled(vocabulary).encode_many(batch)


def test_utf8_is_what_python_takes_for_it():
    edges = [0, 0x7F, 0x80, 0x8F, 0x90, 0x9F, 0xA0, 0xBF, 0xC0, 0xC1, 0xC2, 0xDF, 0xE0, 0xED, 0xEF, 0xF0, 0xF4, 0xF5]
    for size in range(1, 5):
        splits = ragged.offsets(np.array([size]))
        for data in map(bytes, itertools.product(edges, repeat=size)):
            assert is_utf8(np.frombuffer(data, np.uint8), splits) == (data.decode(errors="ignore").encode() == data)


def test_threads_share_an_engine():
    tokenizer, batches = compiled(samples.load("t5_model")), [texts.english()[at::8] for at in range(8)] * 3
    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        assert list(pool.map(tokenizer.encode_many, batches)) == list(map(reference("t5_model").encode, batches))


def test_a_large_batch_goes_in_parts():
    batch = ["", *texts.english() * 8, ""]
    expected = reference("t5_model").encode(texts.english())
    assert compiled(samples.load("t5_model")).encode_many(batch) == [[], *expected * 8, []]


@pytest.mark.parametrize(
    ("change", "refusal"),
    [
        (lambda proto: setattr(proto.trainer_spec, "model_type", TrainerSpec.CHAR), "of characters"),
        (lambda proto: setattr(proto.trainer_spec, "treat_whitespace_as_suffix", True), "space mark"),
        (lambda proto: setattr(proto.normalizer_spec, "escape_whitespaces", False), "space mark"),
        (lambda proto: setattr(proto.pieces[9], "type", Piece.UNUSED), "unused"),
        (lambda proto: setattr(proto.pieces[9], "score", -np.inf), "scores"),
    ],
)
def test_the_library_runs_what_the_engine_cannot(tmp_path, change, refusal):
    path = Path(tiny.sentencepiece_model(tmp_path, model_type="bpe"))
    proto = ModelProto.FromString(path.read_bytes())
    change(proto)
    path.write_bytes(proto.SerializeToString())
    vocabulary = sv.load(path)
    engine = CompiledEngine(vocabulary.as_tokenizer()._tables.library, starts_after=0)
    assert refusal in engine.refusal and vocabulary.engine_in_python == "graph"
    found = vocabulary.as_tokenizer()._running_on(engine).encode_many(texts.mixed())
    assert found == vocabulary.tokenizer.encode(texts.mixed())


@pytest.mark.slow
def test_a_task_over_files_takes_it_and_gives_the_graphs_rows(tmp_path, monkeypatch):
    files = {"train": texts.write_jsonl(tmp_path / "a.jsonl", [*texts.english(), *texts.AWKWARD])}
    assert os.path.getsize(files["train"]) > STARTS_AFTER_BYTES
    auto, graph = (samples.load("t5_model", extra_ids=100, engine=engine) for engine in ("auto", "graph"))
    tasks = [sv.add_task(f"on_{n}", files, v, "span_corruption") for n, v in enumerate((auto, graph))]
    foreign = sv.add_task("foreign", function_source([{"text": "kelp"}]), auto, "lm")
    assert [engine_of(task.recipe) for task in (*tasks, foreign)] == ["compiled", "graph", "graph"]
    monkeypatch.setattr(
        SentencePieceEngine, "encode", lambda _, batch, parse: batch and pytest.fail("The library ran.")
    )
    monkeypatch.setattr(auto.as_tokenizer()._tables.fastest, "_bytes_to_go", 0)
    lengths = {"inputs": 128, "targets": 32}
    rows = [examples(task, lengths, seed=3) for task in tasks]
    assert rows[0] and rows[0] == rows[1]
    assert (auto.engine, seqio.get_mixture_or_task("on_0").output_features["inputs"].vocabulary) == ("graph", graph)
    batch = texts.english()
    assert np.array_equal(pickle.loads(pickle.dumps(auto)).encode_batch(batch)[1], graph.encode_tf(batch).row_lengths())


def test_named_engines_stay():
    for engine in "graph", "python":
        assert samples.load("mistral", engine=engine).engine_in_python == engine
    assert sv.SentencePieceVocabulary(samples.path("t5_model"), use_fast_tokenizer=True).engine_in_python == "graph"


_ENCODE = """
import sys
from seqio_vocabs.tokenizer.tokenizer import Tokenizer
Tokenizer.load(sys.argv[2]).encode("kelp")
tokenizer = Tokenizer.load(sys.argv[1])
print(tokenizer._tables.engine_in_python("auto"), "numba" in sys.modules)
print(len(tokenizer.encode("the " * 100_000)), "tensorflow" in sys.modules)
print(sum(sys.modules["seqio_vocabs.tokenizer.compiled.unigram"]._encode.stats.cache_hits.values()))
"""


@pytest.mark.slow
def test_numba_loads_late_and_its_code_is_kept_for_a_read_only_install(tmp_path):
    """No folder can be made where a file is, even by root."""
    package = shutil.copytree(ROOT / "seqio_vocabs", tmp_path / "seqio_vocabs", ignore=shutil.ignore_patterns("__*e__"))
    (package / "tokenizer" / "compiled" / "__pycache__").touch()
    (tmp_path / "file").touch()
    for home, hits in ("cache", "0"), ("cache", "1"), ("file", "0"):
        arguments = "-c", _ENCODE, samples.path("t5_model"), samples.path("mistral")
        found = run(*arguments, cwd=tmp_path, XDG_CACHE_HOME=tmp_path / home, NUMBA_CACHE_DIR="")
        assert found == ["compiled", "False", "100000", "False", hits]


@pytest.mark.slow
def test_kept_code_that_is_cut_off_or_cant_be_written_is_compiled_again(tmp_path):
    (tmp_path / "loop.py").write_text(
        "import resource, signal, sys\n"
        "from seqio_vocabs.core.compiling import compiled\n"
        "def twice(x):\n    return 2 * x\n"
        "if sys.argv[1:]:\n"
        "    sys.dont_write_bytecode = True\n"
        "    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)\n"
        "    resource.setrlimit(resource.RLIMIT_FSIZE, (0, 0))\n"
        "twice = compiled(twice)\n"
        "print(twice(4), sum(twice.stats.cache_hits.values()))\n"
    )

    def result(*arguments):
        return run(tmp_path / "loop.py", *arguments, NUMBA_CACHE_DIR=tmp_path / "kept")

    assert result("on a full disk") == result() == ["8", "0"]
    for ending in "nbi", "nbc":
        [path] = tmp_path.rglob(f"*.{ending}")
        path.write_bytes(path.read_bytes()[:40])
        assert result() == ["8", "0"]
    assert result() == ["8", "1"]
