"""Tiny random models of many families: each token has the loss that it has when its document is run alone."""

import pickle
import sys
import types

import numpy as np
import pytest

import seqio_vocabs as sv

pytestmark = pytest.mark.transformers
SIZES = {"vocab_size": 96, "hidden_size": 32, "num_hidden_layers": 2, "pad_token_id": 0, "eos_token_id": 1}
ATTENTION = {"num_attention_heads": 4, "num_key_value_heads": 2, "intermediate_size": 48, "head_dim": 8}
EXPERTS = {"num_local_experts": 4, "num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
MAMBA = {"mamba_n_heads": 8, "mamba_d_head": 8, "mamba_d_state": 4, "mamba_chunk_size": 4, "mamba_n_groups": 1}
LINEAR = {f"linear_{x}_head_dim": 8 for x in ("key", "value")} | {f"linear_num_{x}_heads": 2 for x in ("key", "value")}
PACKS = "llama mistral qwen2 qwen3 gemma gemma2 gemma3_text phi phi3 olmo2 granite starcoder2 stablelm cohere"
FAMILIES = {
    **dict.fromkeys(PACKS.split(), ATTENTION),
    **{name: {"num_attention_heads": 4} for name in ("gpt2", "gpt_neox", "falcon", "bloom", "mpt")},
    "opt": {"num_attention_heads": 4, "ffn_dim": 32, "word_embed_proj_dim": 32},
    "gptj": {"num_attention_heads": 4, "rotary_dim": 4},
    "mixtral": ATTENTION | EXPERTS,
    "qwen3_moe": ATTENTION | EXPERTS,
    "lfm2": ATTENTION | {"layer_types": ["conv", "full_attention"]},
    "mamba": {"state_size": 4},
    "mamba2": {"state_size": 4, "num_heads": 8, "head_dim": 8, "n_groups": 1, "chunk_size": 4},
    "jamba": ATTENTION | EXPERTS | {"attn_layer_period": 2, "attn_layer_offset": 1, "use_mamba_kernels": False},
    "falcon_h1": ATTENTION | MAMBA | {"mamba_d_ssm": 64},
    "granitemoehybrid": ATTENTION | EXPERTS | MAMBA | {"layer_types": ["mamba", "attention"]},
    "nemotron_h": ATTENTION
    | {"hybrid_override_pattern": "M*", "mamba_num_heads": 8, "mamba_head_dim": 8, "ssm_state_size": 4, "n_groups": 1},
    "qwen3_5_text": ATTENTION | LINEAR | {"layer_types": ["linear_attention", "full_attention"]},
    "bart": {"d_model": 32, "decoder_layers": 1, "decoder_attention_heads": 4, "decoder_ffn_dim": 32},
}
LENGTHS = [[6, 3, 7], [2, 9], [16]]
WIDTH = 16


def tiny(family, kind="CausalLM", **settings):
    import torch
    import transformers

    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **SIZES | FAMILIES.get(family, {}) | settings)
    model = getattr(transformers, f"AutoModelFor{kind}").from_config(config).eval().requires_grad_(False)
    for weights in (x for x in model.parameters() if x.ndim > 1):
        weights.add_(0.1 * torch.randn_like(weights))
    return model


def packed(lengths=LENGTHS, seed=0):
    """Some documents, and a batch of them. Each has one token more than it takes in a row."""
    rng, shape = np.random.default_rng(seed), (len(lengths), WIDTH)
    inputs, targets, segments = np.zeros((3, *shape), np.int32)
    documents = []
    for row, sizes in enumerate(lengths):
        for number, (end, size) in enumerate(zip(np.cumsum(sizes), sizes, strict=True), 1):
            documents.append(ids := rng.integers(3, 96, size + 1))
            place = row, slice(end - size, end)
            inputs[place], targets[place], segments[place] = ids[:-1], ids[1:], number
    names = "input_tokens", "target_tokens", "segment_ids", "loss_weights"
    values = inputs, targets, segments, np.int32(segments > 0)
    return documents, {f"decoder_{name}": value for name, value in zip(names, values, strict=True)}


def token_losses(logits, targets):
    import torch

    losses = torch.nn.functional.cross_entropy(logits.flatten(0, 1), targets.flatten(), reduction="none")
    return losses[targets.flatten() != -100].numpy()


def losses_alone(model, documents):
    import torch

    rows = [torch.tensor(ids)[None] for ids in documents]
    return np.concatenate([token_losses(model(ids[:, :-1], use_cache=False).logits, ids[:, 1:]) for ids in rows])


@pytest.mark.parametrize("family", FAMILIES)
def test_each_token_has_its_loss_alone(family):
    model, (documents, batch) = tiny(family), packed()
    expected = losses_alone(model, documents)
    arguments = pickle.loads(pickle.dumps(sv.collator(model.train())))(batch)
    assert model.training
    output = model.eval()(**arguments)
    assert token_losses(output.logits, arguments["shift_labels"]) == pytest.approx(expected, abs=2e-4)
    assert output.loss.item() == pytest.approx(expected.mean(), abs=1e-4)
    assert family not in PACKS.split() or len(arguments["input_ids"]) == len(LENGTHS)

    with pytest.warns(UserWarning, match="pass the model too"):
        arguments = sv.as_transformers(batch)
    assert token_losses(model(**arguments).logits, arguments["shift_labels"]) == pytest.approx(expected, abs=2e-4)


@pytest.mark.parametrize("family", ["llama", "mamba"])
def test_half_precision_neither_hides_a_leak_nor_prevents_packing(family):
    import torch

    rows = sv.as_transformers(packed()[1], tiny(family).to(torch.bfloat16))["input_ids"]
    assert len(rows) == (3 if family == "llama" else 6)


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_a_model_that_reads_its_padding_is_refused(precision):
    import torch

    model = tiny("cpmant", num_attention_heads=4, dim_head=8, dim_ff=32).to(getattr(torch, precision))
    with pytest.raises(sv.DataError, match="when its row is padded"):
        sv.collator(model)


def test_a_model_that_keeps_documents_apart_only_in_one_row_gets_a_flat_one():
    model, (documents, batch) = tiny("llama"), packed()

    def as_with_flash_attention(module, args, kwargs):
        return args, kwargs | ({"position_ids": None} if len(kwargs.get("input_ids", ())) > 1 else {})

    model.register_forward_pre_hook(as_with_flash_attention, with_kwargs=True)
    arguments = sv.as_transformers(batch, model)
    assert arguments["cu_seq_lens_q"].tolist() == [0, 6, 9, 16, 18, 27, 43, 44]
    assert model(**arguments).loss.item() == pytest.approx(losses_alone(model, documents).mean(), abs=1e-4)


@pytest.mark.parametrize("family", ["llama", "bloom"])
def test_label_smoothing_gets_every_target(family):
    from transformers.trainer_pt_utils import LabelSmoother

    model, (documents, batch) = tiny(family), packed()
    arguments = sv.as_transformers(batch, model)
    loss = LabelSmoother(epsilon=0)(model(**arguments), arguments["labels"], shift_labels=True)
    assert loss.item() == pytest.approx(losses_alone(model, documents).mean(), abs=1e-4)


@pytest.mark.parametrize("family", ["gpt2", "gptj", "opt", "gpt_neo", "llama4_text"])
def test_rows_as_long_as_the_model_takes(family):
    more = {"num_attention_heads": 4, "attention_types": [[["global"], 2]]} if family == "gpt_neo" else {}
    more |= ATTENTION | {"attention_chunk_size": 14, "intermediate_size_mlp": 32} if family == "llama4_text" else {}
    model, (documents, batch) = tiny(family, max_position_embeddings=WIDTH, **more), packed()
    loss = model(**sv.as_transformers(batch, model)).loss
    assert loss.item() == pytest.approx(losses_alone(model, documents).mean(), abs=1e-4)


def test_padding_has_no_part_in_the_loss_of_the_experts():
    model, (_, batch) = tiny("mixtral", output_router_logits=True), packed()
    wider = {name: np.pad(values, [(0, 1), (0, 9)]) for name, values in batch.items()}
    first, second = (model(**sv.as_transformers(x, model)).aux_loss.item() for x in (batch, wider))
    assert first == pytest.approx(second)


def test_a_batch_of_filler_has_the_loss_0():
    model, filler = tiny("llama"), {name: np.zeros_like(values) for name, values in packed()[1].items()}
    assert model(**sv.as_transformers(filler, model)).loss == model(**sv.as_transformers(filler)).loss == 0


@pytest.mark.parametrize("family", ["t5", "bart"])
@pytest.mark.parametrize("lengths", [LENGTHS, [[5], [16]]], ids=["packed", "not packed"])
def test_an_encoder_decoder_has_its_own_loss(family, lengths):
    import torch

    model = tiny(
        family, "Seq2SeqLM", **({"encoder_layers": 1, "encoder_attention_heads": 4} if family == "bart" else {})
    )
    (documents, batch), (sources, encoded) = packed(lengths), packed([row[::-1] for row in lengths], seed=1)
    with pytest.raises(sv.DataError, match="without decoder_only=True"):
        sv.as_transformers(batch, model)
    batch |= {f"encoder_{name}": encoded[f"decoder_{name}"] for name in ("input_tokens", "segment_ids")}
    batch = {name: x for name, x in batch.items() if lengths is LENGTHS or "segment" not in name}
    pairs = ((torch.tensor(a[:-1])[None], torch.tensor(b)[None]) for a, b in zip(sources, documents, strict=True))
    expected = np.concatenate([token_losses(model(a, decoder_input_ids=b[:, :-1]).logits, b[:, 1:]) for a, b in pairs])
    assert model(**sv.as_transformers(batch, model)).loss.item() == pytest.approx(expected.mean(), abs=1e-4)
    with pytest.raises(sv.DataError, match="Open the dataset with decoder_only=True"):
        sv.as_transformers(batch, tiny("llama"))


def test_context_parallelism_refuses_shared_rows(monkeypatch):
    collate = sv.collator(tiny("llama"))
    state = types.SimpleNamespace(_shared_state={"parallelism_config": types.SimpleNamespace(cp_enabled=True)})
    monkeypatch.setitem(sys.modules, "accelerate.state", types.SimpleNamespace(AcceleratorState=state))
    assert collate(packed([[5], [16]])[1])["input_ids"].shape == (2, WIDTH)
    with pytest.raises(sv.DataError, match="packing=None"):
        collate(packed()[1])


@pytest.mark.parametrize(("family", "kind"), [("t5", "Seq2SeqLM"), ("bart", "CausalLM"), ("mamba", "CausalLM")])
def test_filler_adds_nothing_in_a_model_with_its_own_loss_function(family, kind):
    model, batch = tiny(family, kind).requires_grad_(), packed()[1]
    if family == "t5":
        batch |= {f"encoder_{name}": batch[f"decoder_{name}"] for name in ("input_tokens", "segment_ids")}
    output = model(**sv.as_transformers({name: np.zeros_like(values) for name, values in batch.items()}, model))
    output["loss"].backward()
    assert output.loss == 0 and not any(x.grad is not None and x.grad.any() for x in model.parameters())
    assert model(**sv.as_transformers(batch, model)).loss > 1


def test_padding_does_not_switch_long_rope_on():
    factors = {"short_factor": [1.0] * 4, "long_factor": [9.0] * 4, "original_max_position_embeddings": 10}
    rope = {"rope_type": "longrope", "rope_theta": 1e4, **factors}
    model = tiny("phi3", max_position_embeddings=64, original_max_position_embeddings=10, rope_parameters=rope)
    documents, batch = packed([[9, 7], [3]])
    arguments = sv.as_transformers(batch, model)
    found = token_losses(model(**arguments).logits, arguments["shift_labels"])
    assert found == pytest.approx(losses_alone(model, documents), abs=2e-4)


def test_a_batch_that_grows_a_lot_is_said():
    with pytest.warns(UserWarning, match="max_segments"):
        sv.as_transformers(packed([[16], [1] * 16])[1], tiny("mamba"))
