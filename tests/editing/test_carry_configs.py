"""A carried folder's config.json fits its weights, or `carry` refuses."""

import json

import pytest
import safetensors.numpy

import seqio_vocabs as sv
from tests import tiny
from tests.cache.helpers import error_of
from tests.editing.test_carry import random

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.fixture
def folder(tmp_path):
    """Its tokenizer has between 256 and 384 ids."""
    (folder := tmp_path / "model").mkdir()
    tiny.tokenizer_json(folder, added_tokens=[tiny.added("<end>")])
    (folder / "tokenizer_config.json").write_text('{"eos_token": "<end>"}')
    return folder


@pytest.mark.parametrize(
    ("config", "heads", "flags", "message"),
    [
        ({"n_vocab": 7}, 0, [], "config.json has n_vocab 7"),
        ({"image_token_id": "spare"}, 0, [], "has image_token_id"),
        ({}, 0, ["--leave=lm_head.weight"], "Remove --leave lm_head.weight"),
        ({}, 8, ["--carry=lm_head.weight:0"], "differ in their rows"),
    ],
)
def test_refusals(cli, folder, tmp_path, config, heads, flags, message):
    old = sv.Tokenizer.load(folder)
    arrays = {"wte.weight": random(old.embedding_size, 2), "lm_head.weight": random(old.embedding_size + heads, 2)}
    safetensors.numpy.save_file(arrays, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config).replace('"spare"', str(old.vocab_size)))
    assert message in error_of(cli("carry", folder, "--extra_ids=200", *flags, "--output", tmp_path / "out"))
    assert not (tmp_path / "out").exists()


@pytest.mark.transformers
@pytest.mark.parametrize("family", ["Gemma3", "Gemma4"])
def test_transformers_loads_a_model_whose_config_left_its_sizes_to_defaults(cli, folder, tmp_path, family):
    import torch
    import transformers

    old = sv.Tokenizer.load(folder)
    sizes = {"hidden_size": 16, "intermediate_size": 8, "num_hidden_layers": 2, "num_attention_heads": 2}
    text = sizes | {"vocab_size": old.embedding_size, "num_key_value_heads": 1, "head_dim": 8}
    text |= {"eos_token_id": old.eos_id, "pad_token_id": None, "bos_token_id": None}
    if family == "Gemma3":
        marks = {"boi_token_index": 5, "eoi_token_index": 6, "image_token_index": 7, "mm_tokens_per_image": 4}
        config = transformers.Gemma3Config(text_config=text, vision_config=sizes | {"image_size": 32}, **marks)
        model = transformers.Gemma3ForConditionalGeneration(config)
    else:
        text |= {"vocab_size_per_layer_input": old.embedding_size, "hidden_size_per_layer_input": 4}
        text |= {"global_head_dim": 8, "layer_types": ["sliding_attention", "full_attention"]}
        model = transformers.Gemma4ForCausalLM(transformers.Gemma4TextConfig(**text))
    model.eval().save_pretrained(folder)
    config = json.loads((folder / "config.json").read_text())
    if family == "Gemma3":  # As in Gemma 3 4B.
        del config["text_config"]["vocab_size"], config["text_config"]["eos_token_id"]
    (folder / "config.json").write_text(json.dumps(config))

    status, _, messages = cli("carry", folder, "--t5_start_tokens", "--extra_ids=200", "--output", tmp_path / "out")
    assert status == 0, messages
    new, carried = sv.Tokenizer.load(tmp_path / "out"), type(model).from_pretrained(tmp_path / "out")
    assert carried.config.get_text_config().eos_token_id == 1 and new.embedding_size > old.embedding_size
    ids, moved = old.encode("The tide is out."), [new.token_to_id(old.id_to_token(id)) for id in range(old.vocab_size)]
    before, after = model(torch.tensor([ids])).logits, carried(torch.tensor([[moved[id] for id in ids]])).logits
    torch.testing.assert_close(after[..., moved], before[..., : old.vocab_size])
