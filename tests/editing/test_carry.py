"""`seqio-vocabs carry`. The checkpoints are written and read back by their own libraries."""

import hashlib
import json
import os
import shutil

import fsspec
import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy

import seqio_vocabs as sv
from tests import samples, tiny

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def random(*shape, dtype=np.float32):
    return np.random.default_rng(shape).random(shape).astype(dtype)


def digests(folder):
    return {path: hashlib.sha256(path.read_bytes()).digest() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture
def model(tmp_path):
    """A folder in two shards. Its EOS, which is its pad too, is the last id."""
    folder = tmp_path / "model"
    folder.mkdir()
    tiny.tokenizer_json(folder, added_tokens=[tiny.added("<turn>"), tiny.added("<end>")])
    size = sv.Tokenizer.load(folder).vocab_size
    shards = {
        "a.safetensors": {"model.embed_tokens.weight": random(size, 8, dtype=ml_dtypes.bfloat16), "mlp": random(8, 3)},
        "b.safetensors": {"lm_head.weight": random(size, 8), "lm_head.bias": random(size), "steps": np.arange(3)},
    }
    for name, arrays in shards.items():
        safetensors.numpy.save_file(arrays, folder / name, {"format": "pt"})
    files = {
        "model.safetensors.index": {
            "metadata": {"total_size": 1},
            "weight_map": {array: name for name, arrays in shards.items() for array in arrays},
        },
        "config": {"text_config": {"vocab_size": size, "pad_token_id": size - 1, "eos_token_id": size - 1}},
        "generation_config": {"eos_token_id": [size - 2, size - 1], "bad_words_ids": [[0, 7]], "top_k": 1},
        "tokenizer_config": {"eos_token": "<end>", "model_max_length": 77, "chat_template": "{{ 1 }}"},
        "special_tokens_map": {"eos_token": "<end>"},
    }
    for name, document in files.items():
        (folder / f"{name}.json").write_text(json.dumps(document))
    (folder / "README.md").write_text("A model.")
    (folder / "pytorch_model.bin").write_text("old rows")
    return folder


def arrays_in(folder):
    return {k: v for path in folder.glob("*.safetensors") for k, v in safetensors.numpy.load_file(path).items()}


def test_a_safetensors_folder_moves_with_its_configs_and_tokenizer(cli, model, tmp_path):
    before, out = digests(model), tmp_path / "out"
    status, output, _ = cli("carry", model, "--t5_start_tokens", "--extra_ids=200", "--output", out)
    assert status == 0 and digests(model) == before
    old, new = sv.Tokenizer.load(model), sv.Tokenizer.load(out)
    assert new == sv.Tokenizer.load(model, t5_start_tokens=True, extra_ids=200) and new._spec.chat_template == "{{ 1 }}"
    source, carried, moved = arrays_in(model), arrays_in(out), new.from_source_ids(np.arange(old.vocab_size))
    for name, array in source.items():
        is_over_ids = len(array) == old.vocab_size
        assert (name in output) == is_over_ids and carried[name].dtype == array.dtype
        assert len(carried[name]) == (640 if is_over_ids else len(array))
        np.testing.assert_array_equal(carried[name][moved] if is_over_ids else carried[name], array)

    def read(name):
        return json.loads((out / f"{name}.json").read_text())

    assert read("config") == {"text_config": {"vocab_size": 640, "pad_token_id": 0, "eos_token_id": 1}}
    turn, first = new.token_to_id("<turn>"), int(moved[0])
    assert read("generation_config") == {"eos_token_id": [turn, 1], "bad_words_ids": [[first, 7]], "top_k": 1}
    assert read("model.safetensors.index")["metadata"] == {"total_size": sum(a.nbytes for a in carried.values())}
    assert read("tokenizer_config")["model_max_length"] == 77 and (out / "README.md").exists()
    assert "old ids: pytorch_model.bin." in output and not (out / "pytorch_model.bin").exists()


def test_an_empty_folder_stays_the_one_that_it_was(cli, model, tmp_path, monkeypatch):
    """It may be a link, a mount or the working directory."""
    for name in "here", "linked":
        (tmp_path / name).mkdir()
    (tmp_path / "link").symlink_to("linked")
    monkeypatch.chdir(tmp_path / "here")
    for output in ".", tmp_path / "link", tmp_path / "new":
        assert cli("carry", model, "--t5_start_tokens", "--output", output)[0] == 0
    assert sorted(os.listdir(".")) == sorted(os.listdir(tmp_path / "linked")) == sorted(os.listdir(tmp_path / "new"))


def test_rows_of_sentinels_arent_lost_without_a_word(cli, tmp_path):
    folder = tmp_path / "t5"
    folder.mkdir()
    tiny.sentencepiece_model(folder)
    (folder / "config.json").write_text('{"vocab_size": 640}')
    safetensors.numpy.save_file({"shared.weight": random(640, 8)}, folder / "model.safetensors")
    sv.extend(sv.Tokenizer.load(folder), ["潮汐"]).save(tmp_path / "words")

    def carry(output, *flags):
        return cli("carry", folder, "--new", tmp_path / "words", "--output", tmp_path / output, *flags)

    assert "140 rows unused" in carry("out", "--extra_ids=100")[2]
    status, _, message = carry("out", "--old_options=--extra_ids=100")
    assert status == 1 and "lacks 100 of the old tokens" in message and "Pass --extra_ids=100" in message
    assert "500 kept" in carry("dropped", "--old_options=--extra_ids=100", "--drop_tokens")[1]
    assert "600 kept" in carry("out", "--old_options=--extra_ids=100", "--extra_ids=100")[1]
    sentinels = list(sv.Tokenizer.load(tmp_path / "out").sentinel_ids)
    np.testing.assert_array_equal(arrays_in(tmp_path / "out")["shared.weight"][sentinels], random(640, 8)[599:499:-1])


def test_from_and_to_a_url(cli, model, tmp_path):
    memory, url = fsspec.filesystem("memory"), f"memory://{tmp_path.name}"
    memory.put(str(model), f"{url}/in", recursive=True)
    assert cli("carry", f"{url}/in", "--t5_start_tokens", "--output", f"{url}/out")[0] == 0
    assert cli("carry", model, "--t5_start_tokens", "--output", tmp_path / "out")[0] == 0
    there = {path.rpartition("/")[2]: data for path, data in memory.cat(f"{url}/out/*").items()}
    assert there == {path.name: path.read_bytes() for path in (tmp_path / "out").iterdir()}


def test_an_array_that_only_has_the_size_is_refused_until_it_is_named(cli, model, tmp_path):
    size = sv.Tokenizer.load(model).vocab_size
    safetensors.numpy.save_file({"prior": random(2, size), "gate": random(size, 2)}, model / "c.safetensors")
    command = "carry", model, "--t5_start_tokens", "--output", tmp_path / "out"
    status, _, message = cli(*command, "--carry", "prior:1")
    assert status == 1 and f"gate [{size}, 2]" in message and "--leave" in message
    assert "without the old" in cli(*command, "--carry", "prior:0")[2]
    assert "no array gait" in cli(*command, "--leave", "gait")[2] and not (tmp_path / "out").exists()
    assert cli(*command, "--carry", "prior:1", "--leave", "gate")[0] == 0
    assert [arrays_in(tmp_path / "out")[name].shape for name in ("prior", "gate")] == [(2, 512), (size, 2)]


def _cut_off(model):
    (model / "a.safetensors").write_bytes((model / "a.safetensors").read_bytes()[:-9])


def _quantize(model):
    safetensors.numpy.save_file({k: v.astype(np.int8) for k, v in arrays_in(model).items()}, model / "b.safetensors")


def _as_roberta(model):
    config = json.loads((model / "config.json").read_text())["text_config"]
    (model / "config.json").write_text(json.dumps(config | {"model_type": "xlm-roberta"}))


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (_cut_off, "a.safetensors is cut off"),
        (lambda model: (model / "a.safetensors").write_text("version https://git-lfs"), "git lfs pull"),
        (lambda model: (model / "b.safetensors").unlink(), "lacks b.safetensors"),
        (lambda model: [path.unlink() for path in model.glob("*.safetensors")], "neither a T5X checkpoint"),
        (lambda model: shutil.copytree(model, model.parent / "out"), "exists already"),
        (lambda model: (model.parent / "out").symlink_to(model), "would change the checkpoint"),
        (_quantize, "before it is quantized"),
        (lambda model: (model / "adapter_config.json").write_text("{}"), "holds a PEFT adapter"),
        (_as_roberta, "counts its positions from pad_token_id"),
    ],
)
def test_refusals_leave_nothing_behind(cli, model, tmp_path, spoil, message):
    spoil(model)
    before = digests(tmp_path)
    status, _, error = cli("carry", model, "--t5_start_tokens", "--output", tmp_path / "out")
    assert status == 1 and message in error and digests(tmp_path) == before


def train_state():
    """As T5X has it for 500 pieces and 100 sentinels, with Adafactor's state and Adam's."""
    factored = {"v_row": random(8), "v_col": random(640), "v": random(1), "m": random(1)}
    params = {"token_embedder": {"embedding": random(640, 8)}, "decoder": {"logits_dense": {"kernel": random(8, 640)}}}
    states = {"token_embedder": {"embedding": factored}, "adam": {"nu": params}}
    return {"target": params | {"mlp": random(8, 3)}, "state": {"step": np.array(7), "param_states": states}}


@pytest.mark.slow
@pytest.mark.parametrize("options", [{"use_ocdbt": True}, {"use_ocdbt": False}, {"use_zarr3": True}], ids=str)
def test_orbax_checkpoint_with_its_optimizers_state(cli, tmp_path, options):
    import jax
    import orbax.checkpoint as orbax

    path, source, out = tiny.sentencepiece_model(tmp_path), tmp_path / "checkpoint_7", tmp_path / "out"
    checkpointer = orbax.Checkpointer(orbax.PyTreeCheckpointHandler(**options))
    checkpointer.save(source / "state", jax.tree.map(jax.numpy.asarray, train_state()))
    (source / "dataset").mkdir()
    before, command = digests(source), ("carry", source, "--output", out, "--extra_tokens", ",".join("αβγδ"))
    assert "vocabulary with --old" in cli(*command)[2] and "checkpoint_7." in cli("carry", tmp_path, "--output", out)[2]
    # Without the sentinels, their rows would be taken for padding and be lost.
    assert "500 ids in 512 rows, which doesn't fit" in cli(*command, "--old", path)[2]
    status, output, _ = cli(*command, "--old", path, "--old_options=--extra_ids=100", "--embedding_size=768")
    assert status == 0 and "iterator" in output and digests(source) == before
    assert not (out / "checkpoint_7" / "dataset").exists()

    def check(key, old, new):
        if 640 not in old.shape:
            return np.testing.assert_array_equal(new, old)
        old, new = (np.moveaxis(np.asarray(array), old.shape.index(640), 0) for array in (old, new))
        assert len(new) == 768 and ".".join(part.key for part in key) in output
        np.testing.assert_allclose(new[500], old[:600].mean(0), rtol=1e-5)
        return np.testing.assert_array_equal(new[np.r_[:500, 504:604]], old[:600])

    jax.tree.map_with_path(check, train_state(), checkpointer.restore(out / "checkpoint_7" / "state"))


def test_a_new_pad_doesnt_get_the_row_of_eos(model):
    old, new = (sv.Tokenizer.load(model, pad_token="<end>", t5_start_tokens=moved) for moved in (False, True))
    matrix = random(old.vocab_size, 4)
    np.testing.assert_allclose(sv.carry_embedding(matrix, old, new)[:2], [matrix.mean(0), matrix[-1]], rtol=1e-5)


@pytest.mark.transformers
@pytest.mark.parametrize("name", ["bert", "roberta", "xlmr", "t5", "t5_model", "mistral", "qwen3"])
def test_transformers_prepares_a_text_as_before(cli, tmp_path, name):
    import transformers

    folder, path = tmp_path / "model", samples.path(name)
    if name == "mistral":
        folder.mkdir()
        shutil.copy(path, folder / "tokenizer.model")
        (folder / "tokenizer_config.json").write_text('{"tokenizer_class": "LlamaTokenizer", "add_bos_token": true}')
    else:
        shutil.copytree(path if path.is_dir() else path.parent, folder)
    if name == "qwen3":
        (folder / "config.json").write_text('{"model_type": "qwen3", "bos_token_id": 151643}')
    source = folder / path.name if name == "t5_model" else folder
    options = {"extra_ids": 100} if name == "t5_model" else {}
    rows = sv.Tokenizer.load(source, **options).embedding_size
    safetensors.numpy.save_file({"shared.weight": random(rows, 2)}, folder / "model.safetensors")
    flags = "--old", source, *[f"--old_options=--extra_ids={count}" for count in options.values()]
    status, output, messages = cli("carry", folder, *flags, "--extra_tokens=<kelp>", "--output", tmp_path / "out")
    assert status == 0 and ".partial" not in output + messages

    def prepared(path):
        tokenizer = transformers.AutoTokenizer.from_pretrained(path)
        roles = {role: getattr(tokenizer, f"{role}_token") for role in ("bos", "eos", "unk", "cls", "sep", "mask")}
        return dict(tokenizer("The tide is out.")), dict(tokenizer("Is it out?", "Yes")), roles

    assert prepared(tmp_path / "out") == prepared(folder)


@pytest.mark.transformers
def test_smollm2_gives_the_same_answers_and_stops(cli, tmp_path):
    import transformers

    folder = samples.from_hub(samples.HUB["smollm2"], "*.json", "merges.txt", "model.safetensors")

    def answer(path):
        tokenizer = transformers.AutoTokenizer.from_pretrained(path)
        model = transformers.AutoModelForCausalLM.from_pretrained(path, dtype="float32")
        messages = [{"role": "user", "content": 'Say "hello!" to me.'}]
        prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
        ids = model.generate(**prompt, max_new_tokens=60, do_sample=False)[0].tolist()
        assert ids[-1] == tokenizer.eos_token_id
        return tokenizer.decode(ids), ids

    text, ids = answer(folder)
    assert cli("carry", folder, "--t5_start_tokens", "--output", tmp_path / "t5")[0] == 0
    moved_text, moved_ids = answer(tmp_path / "t5")
    assert moved_text == text and moved_ids[-1] == 1 != ids[-1]
    sv.extend(sv.Tokenizer.load(folder), ["bladderwrack", "珊瑚礁"]).save(tmp_path / "words")
    assert cli("carry", folder, "--new", tmp_path / "words", "--output", tmp_path / "extended")[0] == 0
    assert answer(tmp_path / "extended") == (text, ids)
