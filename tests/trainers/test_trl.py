"""TRL's trainers have the same losses from a cache as from the raw records."""

import pytest

import seqio_vocabs as sv
from seqio_vocabs.trainers import trl as adapter
from tests import samples, texts
from tests.deterministic.corpus import LM


def said(role, content):
    return {"role": role, "content": content}


def pairs():
    for text in texts.english()[:6]:
        answers = {"chosen": [said("assistant", text[30:90].strip())], "rejected": [said("assistant", "No.")]}
        yield {"prompt": [said("user", text[:30])], **answers}


def cached(folder, records, objective):
    task = sv.add_task(
        "t", {"train": texts.write_jsonl(folder / "a.jsonl", records)}, samples.load("smollm2"), objective
    )
    cache = sv.build_cache(task, folder, workers=1)["t"]
    return sv.open_dataset(cache, {"targets": 256}, num_epochs=1, shuffle=False, packing="sequential")


@pytest.mark.transformers
def test_a_pair_has_the_ids_of_transformers(tmp_path):
    import transformers

    library = transformers.AutoTokenizer.from_pretrained(samples.HUB["smollm2"])
    for found, pair in zip(adapter._examples(cached(tmp_path, pairs(), "preference")), pairs(), strict=True):
        assert found["prompt_ids"] == library.apply_chat_template(pair["prompt"], add_generation_prompt=True).input_ids
        for side in "chosen", "rejected":
            whole = library.apply_chat_template(pair["prompt"] + pair[side]).input_ids
            assert found["prompt_ids"] + found[f"{side}_ids"] == whole


@pytest.mark.transformers
@pytest.mark.parametrize("kind", ["SFT", "DPO"])
def test_the_losses_are_those_of_the_raw_records(tmp_path, kind):
    import datasets
    import transformers
    import trl

    records = [x if kind == "DPO" else {"messages": x["prompt"] + x["chosen"]} for x in pairs()]
    library, plain = transformers.AutoTokenizer.from_pretrained(samples.HUB["smollm2"]), getattr(trl, f"{kind}Trainer")
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=len(library), **sizes)).save_pretrained(
        tmp_path / "m"
    )

    class FromCache(trl.DPOTrainer):
        def _prepare_dataset(self, dataset, *_):
            return dataset

    def losses(trainer_class, dataset):
        settings = {"per_device_train_batch_size": 2, "logging_steps": 1, "learning_rate": 0.01, "max_length": None}
        config = getattr(trl, f"{kind}Config")(tmp_path / "out", use_cpu=True, bf16=False, report_to=[], **settings)
        (
            trainer := trainer_class(str(tmp_path / "m"), args=config, train_dataset=dataset, processing_class=library)
        ).train()
        return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]

    expected = losses(plain, datasets.Dataset.from_list(records))
    rows = cached(tmp_path, records, "preference" if kind == "DPO" else sv.Chat(loss_on="all"))
    assert losses(FromCache if kind == "DPO" else plain, sv.as_trl(rows)) == pytest.approx(expected)
    assert len(set(expected)) > 5


def test_rows_that_trl_cannot_take(folder):
    for options, message in ({}, "finite"), ({"num_epochs": 1, "packing": "concat"}, "whole, packed"):
        with pytest.raises(sv.DataError, match=message):
            sv.as_trl(sv.open_dataset(folder / "cache" / "lm", LM, **options))
    with pytest.raises(sv.DataError, match="other than 0 and 1"):
        sv.as_trl(sv.open_dataset(folder / "cache" / "chat", LM, num_epochs=1))
