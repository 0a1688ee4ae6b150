"""The Gin files, without T5X."""

import sys
import types
from pathlib import Path

import gin
import pytest
import seqio

import seqio_vocabs as sv
from seqio_vocabs import trainers
from seqio_vocabs.seqio_adapters.registering.gin_tasks import macro, register_from_gin
from tests import samples, texts
from tests.cache.helpers import TEXTS
from tests.deterministic.corpus import all_segments
from tests.helpers import DEMO_MODEL, listed
from tests.references import reference

ROOT = Path(__file__).parents[1]
SAMPLES = {
    "t5": "t5",
    "llama": "mistral",
    "molmo": "mistral",
    "gpt2": "gpt2",
    "qwen": "qwen",
    "olmo": "olmo2",
    "bert": "bert",
    "gemma": "gemma",
    "qwen3": "qwen3",
    "llama3": "llama3",
}


def _names(folder):
    return sorted(path.stem for path in (ROOT / "configs" / folder).glob("*.gin"))


def _register(vocabulary, objective, tokenizer, *more, data="text.jsonl"):
    files = [f"seqio_vocabs/configs/vocabularies/{vocabulary}.gin", f"seqio_vocabs/configs/objectives/{objective}.gin"]
    source = {"train": str(ROOT / "tasks" / "data" / data)}
    return register_from_gin(files, [f"TOKENIZER={str(tokenizer)!r}", "TASK_NAME='t'", f"DATA={source}", *more], [])


@pytest.mark.slow_after_first
@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=pytest.mark.xdist_group(SAMPLES[n])) for n in _names("vocabularies")]
)
def test_each_vocabulary_suits_t5x(name):
    more = [f"seqio_vocabs.load.encoding={samples.ENCODINGS.get(SAMPLES[name])!r}"] * (name in samples.ENCODINGS)
    task = seqio.get_mixture_or_task(_register(name, "lm", samples.path(SAMPLES[name]), *more))
    vocabulary = macro("VOCABULARY")
    assert task.output_features["targets"].vocabulary == vocabulary
    sentinels = 0 if name in ("molmo", "gemma", "llama3") else 100
    assert (vocabulary.pad_id, vocabulary.eos_id, vocabulary.extra_ids) == (0, 1, sentinels)
    if name in ("gemma", "llama3"):  # A checkpoint keeps its shape.
        assert vocabulary.vocab_size == {"gemma": 256_000, "llama3": 128_256}[name]
    if name == "molmo":
        assert [vocabulary.token_to_id(token) for token in ("<im_start>", "<|image|>")] == [32000, 32004]


@pytest.mark.slow_after_first
@pytest.mark.parametrize("name", _names("objectives"))
def test_each_objective_gives_batches(name, tmp_path):
    markers = "seqio_vocabs.load.extra_tokens=['<|im_start|>', '<|im_end|>']"
    more = {
        "chat": ["seqio_vocabs.Chat.template='chatml'", markers],
        "prompts": ["seqio_vocabs.Prompts.template='chatml'", markers],
        "text_to_text": ["seqio_vocabs.TextToText.inputs='{question}'", "seqio_vocabs.TextToText.targets='{answer}'"],
    }.get(name, [])
    data = "questions.jsonl" if more else "text.jsonl"
    if name in ("preference", "tokens"):
        record = {"prompt": "Low tide?", "chosen": " Six.", "rejected": " No.", "input_ids": [7, 8, 1]}
        data = texts.write_jsonl(tmp_path / "a.jsonl", [record])
    task = _register("llama", name, DEMO_MODEL, *more, data=data)
    assert task == macro("MIXTURE_OR_TASK_NAME") == "t"
    lengths = macro("TASK_FEATURE_LENGTHS")
    is_pair = name == "preference"
    converter, side = (sv.PreferenceFeatureConverter(), "chosen_") if is_pair else (sv.DecoderFeatureConverter(), "")
    row = next(iter(seqio.get_dataset(task, lengths, converter, num_epochs=None)))
    assert row[f"{side}decoder_target_tokens"].shape == [sum(lengths.values())]
    assert row[f"{side}decoder_loss_weights"].numpy().any()


@pytest.mark.parametrize(
    ("name", "network", "config", "model", "converter"),
    [
        ("encoder_decoder", "t5", "T5Config", "EncoderDecoderModel", sv.EncDecFeatureConverter),
        ("decoder_only", "decoder_only", "TransformerConfig", "DecoderOnlyModel", sv.DecoderFeatureConverter),
    ],
)
def test_model_follows_the_vocabulary(monkeypatch, name, network, config, model, converter):
    make_config, make_model = _stand_ins(monkeypatch, network, config, model)
    _register("llama", "lm", DEMO_MODEL, f"include 'seqio_vocabs/configs/t5x/{name}.gin'")
    assert gin.get_configurable(make_config)() == 1024
    assert isinstance(gin.get_configurable(make_model)()(pack=True), converter)


@pytest.mark.slow_after_first
@samples.each("llama3", "mistral", "qwen")
def test_a_pretrained_model_sees_each_document_as_it_knows_it(monkeypatch, name):
    _, make_model = _stand_ins(monkeypatch, "decoder_only", "TransformerConfig", "DecoderOnlyModel")
    more = (
        "include 'seqio_vocabs/configs/t5x/pretrained.gin'",
        f"seqio_vocabs.load.encoding={samples.ENCODINGS.get(name)!r}",
    )
    task = _register("llama", "lm", samples.path(name), *more)
    rows = listed(seqio.get_dataset(task, {"targets": 1024}, gin.get_configurable(make_model)()(pack=True)))
    found = macro("VOCABULARY").to_source_ids(all_segments(rows, "decoder_input_tokens"))
    bos = {"llama3": [128000], "mistral": [1], "qwen": []}[name]
    assert sorted(found) == sorted(bos + ids for ids in reference(name).encode(TEXTS))


def _stand_ins(monkeypatch, network, config, model):
    """Functions with T5X's names take the bindings. test_t5x.py runs the real ones."""
    # Each test brings its own, under the same names.
    monkeypatch.setattr(gin.config, "_INTERACTIVE_MODE", True)
    stream = types.ModuleType("t5x_stream")
    monkeypatch.setitem(sys.modules, "seqio_vocabs.trainers.t5x_stream", stream)
    monkeypatch.setattr(trainers, "t5x_stream", stream, raising=False)
    paths = ["t5x", "t5x.models", "t5x.examples", f"t5x.examples.{network}", f"t5x.examples.{network}.network"]
    for path in paths:
        monkeypatch.setitem(sys.modules, path, types.ModuleType(path))
        if "." in path:
            setattr(sys.modules[path.rpartition(".")[0]], path.rpartition(".")[2], sys.modules[path])
    exec(f"def {config}(vocab_size): return vocab_size", vars(sys.modules[paths[-1]]))
    exec(f"def {model}(feature_converter_cls): return feature_converter_cls", vars(sys.modules["t5x.models"]))
    return getattr(sys.modules[paths[-1]], config), getattr(sys.modules["t5x.models"], model)
