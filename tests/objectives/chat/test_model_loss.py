"""A real model's loss on our packed rows."""

import numpy as np
import pytest
import seqio

import seqio_vocabs as sv
from tests import samples, texts
from tests.objectives.chat.conversations import CASES

pytestmark = [pytest.mark.transformers, pytest.mark.xdist_group("smollm2")]


def test_packed_rows_give_the_loss_of_the_unpacked_conversations(tmp_path):
    import torch
    import transformers

    folder = samples.from_hub(samples.HUB["smollm2"], "*.json", "*.safetensors")
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float64).requires_grad_(False)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    chats = [CASES[case][0] for case in ("one turn", "several turns", "the same words twice", "reasoning")]

    total = count = 0
    for chat in chats:
        ids = torch.tensor([tokenizer.apply_chat_template(chat, return_dict=False)])
        labels = torch.full_like(ids, -100)
        for index in (index for index, message in enumerate(chat) if message["role"] == "assistant"):
            start = len(tokenizer.apply_chat_template(chat[:index], add_generation_prompt=True, return_dict=False))
            # A line break follows the stop.
            end = len(tokenizer.apply_chat_template(chat[: index + 1], return_dict=False)) - 1
            labels[0, start:end] = ids[0, start:end]
        learned = int((labels >= 0).sum())
        total, count = total + float(model(ids, labels=labels).loss) * learned, count + learned

    source = {"train": texts.write_jsonl(tmp_path / "a.jsonl", [{"messages": chat} for chat in chats])}
    sv.add_task("t", source, sv.load(folder), "chat", allow_id_zero=True)
    converter = sv.LMFeatureConverter(packing="best_fit", start="first_token")
    batch = next(seqio.get_dataset("t", {"targets": 160}, converter).batch(9).as_numpy_iterator())
    rows = {name.removeprefix("decoder_"): torch.tensor(x.astype(np.int64)) for name, x in batch.items()}
    sees = (rows["segment_ids"][:, :, None] == rows["segment_ids"][:, None, :]).tril()[:, None]
    logits = model(rows["input_tokens"], position_ids=rows["positions"], attention_mask=sees).logits
    losses = torch.nn.functional.cross_entropy(logits.transpose(1, 2), rows["target_tokens"], reduction="none")
    assert len(losses) < len(chats) and rows["loss_weights"].sum() == count
    assert float((losses * rows["loss_weights"]).sum()) / count == pytest.approx(total / count, abs=1e-4)
