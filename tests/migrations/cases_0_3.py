"""What the samples in stored/release_0_3/ were made from. `write` made them with release 0.3.0 (commit 06f7cd2).
It made those in stored/release_0_4/ from the same cases, with release 0.4.0.

Never write them anew, nor change a case here. The tokenizers are tiny ones in the shape of published models. The caches
of the real Qwen 3 are stored without their copy of its tokenizer.
"""

import itertools
import json
import os
import shutil
from pathlib import Path

import seqio
import tensorflow as tf

import seqio_vocabs as sv
from seqio_vocabs.cli.main import main
from seqio_vocabs.trainers import t5x_record, t5x_start
from tests import samples, tiny
from tests.migrations import cases
from tests.migrations.cases_0_2 import BOTH, LM, digest

STORED = Path(__file__).parents[1] / "stored" / "release_0_3"
SAVED_AT, STEPS = 8, 30
_TURNS = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{% if m.reasoning_content and loop.last %}<think>{{ m.reasoning_content }}</think>{% endif %}"
    "{{ m.content }}<|im_end|>\n{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
_MARKERS = ["<|im_start|>", "<|im_end|>"]


def _write_json(path, **values):
    Path(path).write_text(json.dumps(values))


def write_tokenizers():
    for name in "qwen_like", "llama_like", "bart_like":
        Path(name).mkdir()
    added = [tiny.added(token) for token in ("<|endoftext|>", *_MARKERS)]
    first = json.loads(tiny.tokenizer_json(Path("qwen_like"), added_tokens=added).read_text())["added_tokens"][0]["id"]
    roles = {"bos_token": None, "eos_token": "<|im_end|>", "pad_token": "<|endoftext|>"}
    _write_json("qwen_like/tokenizer_config.json", **roles, chat_template=_TURNS)
    _write_json("qwen_like/config.json", bos_token_id=first, eos_token_id=first + 2)
    tiny.sentencepiece_model(Path("llama_like"), unk_id=0, bos_id=1, eos_id=2, pad_id=-1, byte_fallback=True)
    special = ["<s>", "<pad>", "</s>"]
    model = tiny.byte_bpe()
    model["vocab"] = tiny.numbered([*special, *model["vocab"]])
    parts = {"pre_tokenizer": tiny.BYTE_LEVEL, "decoder": tiny.BYTE_LEVEL}
    ends = {"type": "RobertaProcessing", "cls": ["<s>", 0], "sep": ["</s>", 2]}
    tiny.tokenizer_json(Path("bart_like"), model, list(map(tiny.added, special)), post_processor=ends, **parts)
    _write_json("bart_like/config.json", bos_token_id=0, pad_token_id=1, eos_token_id=2, decoder_start_token_id=2)


def _records():
    for number, text in enumerate(cases.documents(48)):
        ids = [3 + (number * place) % 200 for place in range(4 + number * 2)]
        question = {"role": "user", "content": text}
        answer = {"role": "assistant", "content": "ok", **({"reasoning_content": "hm"} if number % 3 else {})}
        yield {
            "text": "" if number == 7 else "\n\n".join([text, *cases.documents(number % 5)] * (1 + number % 3)),
            "messages": [question, answer] * (1 + number % 2),
            "prompt": text,
            "chosen": " so" * (number % 4 * 20) + " yes",
            "rejected": " so" * (number % 4 * 20) + " no",
            "inputs": text,
            "targets": str(number),
            "input_ids": ids,
            "labels": [-100] * 3 + ids[3:],
        }


def write_data():
    lines = [json.dumps(record) + "\n" for record in _records()]
    Path("a.jsonl").write_text("".join(lines))
    Path("a.txt").write_text("\n".join(cases.documents(48)))
    Path("many.txt").write_text("\n".join(cases.documents(2500)))
    Path("published/data").mkdir(parents=True)
    Path("published/data/train-00000-of-00001.jsonl").write_text("".join(lines[:36]))
    Path("published/data/test-00000-of-00001.jsonl").write_text("".join(lines[36:]))


def paragraphs(record):
    return [{"text": paragraph} for paragraph in record["text"].split("\n\n") if paragraph]


def _as_targets(dataset):
    return dataset.map(lambda line: {"targets": line})


def register(**options):
    """`options` are for every `add_task`."""
    llama = sv.load("llama_like", extra_ids=20, extra_tokens=_MARKERS)
    qwen, bart = sv.load("qwen_like"), sv.load("bart_like")

    def add(name, vocabulary, objective, source="a.jsonl", **more):
        sv.add_task(name, {"train": source}, vocabulary, objective, **options | more)

    for objective in "lm", "span_corruption", "prefix_lm", "text_to_text", "preference", "tokens":
        add(objective, llama, objective)
    add("chat", llama, sv.Chat(template="chatml"))
    add("prompts", llama, sv.Prompts(template="chatml", too_long="drop"))
    add("held", llama, "lm", holdout=0.3, preprocess=paragraphs)
    add("folder", llama, "lm", "published")
    add("many", llama, "lm", "many.txt")
    add("qwen_text", qwen, "lm", allow_id_zero=True)
    add("qwen_chat", qwen, "chat", allow_id_zero=True)
    add("bart", bart, "text_to_text")
    sv.add_mixture("mixed", {"lm": 1, "chat": 1})
    steps = [_as_targets, seqio.preprocessors.tokenize, seqio.CacheDatasetPlaceholder()]
    seqio.TaskRegistry.add(
        "by_hand",
        seqio.TextLineDataSource({"train": "a.txt"}),
        {"targets": seqio.Feature(llama)},
        [*steps, seqio.preprocessors.append_eos_after_trim],
    )
    seqio.set_global_cache_dirs(["cache"])


def register_qwen3():
    """In a folder as it is published, where config.json has an id for a BOS that the tokenizer doesn't name."""
    shutil.copytree(samples.path("qwen3").parent, "qwen3")
    _write_json("qwen3/config.json", bos_token_id=151643, eos_token_id=151645, vocab_size=151936)
    vocabulary = sv.load("qwen3")
    for name, objective in ("qwen3_text", "lm"), ("qwen3_chat", "chat"):
        sv.add_task(name, {"train": "a.jsonl"}, vocabulary, objective, allow_id_zero=True)
    return vocabulary


def _stages(lengths, **rates):
    longer = sv.Stage(6, batch_size=6, lengths={name: length + 16 for name, length in lengths.items()})
    return [*([sv.Stage(3, rates=rates)] if rates else []), longer, sv.Stage(12, skip_steps=2)]


# By name: the cache, its lengths, and the other options of `open_dataset`.
OPENED = {
    **{name: (name, LM, {}) for name in ("lm", "chat", "preference", "tokens", "held", "folder", "qwen_text")},
    **{name: (name, BOTH, {}) for name in ("span_corruption", "prefix_lm", "text_to_text", "bart")},
    "joined": ("text_to_text", BOTH, {"decoder_only": True}),
    "prompts": ("prompts", BOTH, {"decoder_only": True}),
    "stages": ("lm", LM, {"stages": _stages(LM, **{"lm": 1, "cache/chat": 1})}),
    "qwen_stages": ("qwen_chat", LM, {"stages": _stages(LM, **{"qwen_chat": 1, "cache/qwen_text": 1})}),
}
# By name: the Task, its lengths and its converter, which gets no option.
CONVERTED = {
    "lm": ("lm", LM, sv.LMFeatureConverter),
    "chat": ("chat", LM, sv.DecoderFeatureConverter),
    "mixed": ("mixed", LM, sv.LMFeatureConverter),
    "spans": ("span_corruption", BOTH, sv.EncDecFeatureConverter),
    "joined": ("text_to_text", BOTH, sv.DecoderFeatureConverter),
    "preference": ("preference", LM, sv.PreferenceFeatureConverter),
    "qwen_chat": ("qwen_chat", LM, sv.LMFeatureConverter),
    "bart": ("bart", BOTH, sv.EncDecFeatureConverter),
}
# The same for streams, and whether each reads a cache.
STREAMS = {
    **{name: (*own, False) for name, own in CONVERTED.items()},
    **{name: (name, LM, sv.LMFeatureConverter, False) for name in ("tokens", "held", "folder")},
    **{name: (name, LM, sv.LMFeatureConverter, True) for name in ("many", "by_hand")},
}


def opened(name, **more):
    cache, lengths, options = OPENED[name]
    return sv.open_dataset(f"cache/{cache}", lengths, **{"batch_size": 4, "steps": STEPS} | options | more)


def opened_qwen3(vocabulary, **more):
    caches, options = {"cache/qwen3_chat": 1, "cache/qwen3_text": 1}, {"batch_size": 4, "steps": STEPS}
    return sv.open_dataset(caches, LM, tokenizer=vocabulary, stages=_stages(LM), **options | more)


def converted(name, settings=None, **more):
    task, lengths, converter = CONVERTED[name]
    return sv.DeterministicDataset(task, lengths, converter(**settings or {}), batch_size=4, steps=STEPS, **more)


def stream(name, **settings):
    task, lengths, converter, is_cached = STREAMS[name]
    options = {"use_cached": is_cached, "shuffle": True, "seed": 1, "num_epochs": None}
    return iter(seqio.get_dataset(task, lengths, converter(**settings), **options))


def grain_loader(rows, worker_count=0):
    import grain

    sampler = grain.samplers.IndexSampler(STEPS, grain.sharding.NoSharding(), num_epochs=1)
    return iter(grain.DataLoader(data_source=rows.by_step(), sampler=sampler, worker_count=worker_count))


def torch_loader(rows, num_workers=0):
    from torchdata.stateful_dataloader import StatefulDataLoader

    steps = rows.by_step()
    return StatefulDataLoader(steps, None, sampler=steps.sampler(), num_workers=num_workers)


def _sample_of(rows, model_dir):
    import torch

    Path(model_dir).mkdir(parents=True)
    t5x_record.write(model_dir, t5x_start.begin(rows._run, None).starts)
    digest(itertools.islice(from_grain := grain_loader(rows), SAVED_AT))
    digest(itertools.islice(from_torch := torch_loader(rows), SAVED_AT))
    torch.save(from_torch.state_dict(), f"{model_dir}/loader.pt")
    return {
        "all": digest(rows.batches()),
        "rest": digest(rows.batches(start_step=SAVED_AT)),
        "state": rows.batches(start_step=SAVED_AT).get_state(),
        "grain": from_grain.get_state().decode(),
    }


def write(work_folder, stored=STORED):
    os.chdir(work_folder)
    write_tokenizers()
    write_data()
    register()
    qwen3 = register_qwen3()
    try:
        main(["cache", "--workers=1", "--output_cache_dir=cache"])
    except SystemExit as exit:
        assert not exit.code
    found = {f"opened/{name}": _sample_of(opened(name), f"runs/opened/{name}") for name in OPENED}
    found["qwen3"] = _sample_of(opened_qwen3(qwen3), "runs/qwen3")
    for name in CONVERTED:
        found[f"converted/{name}"] = _sample_of(converted(name), f"runs/converted/{name}")
    # As configs/t5x/pretrained.gin and deterministic.gin set it up.
    vocabulary = sv.load("qwen_like")
    settings = {"bos_id": sv.bos_id_of(vocabulary), "start": sv.start_of(vocabulary), "packing": "best_fit"}
    found["pretrained"] = _sample_of(converted("qwen_chat", settings, order_version=2), "runs/pretrained")
    for name in STREAMS:
        digest(itertools.islice(iterator := stream(name), SAVED_AT))
        tf.train.Checkpoint(data=iterator).write(f"iterators/{name}")
        found[f"stream/{name}"] = digest(itertools.islice(iterator, 100))
    shutil.rmtree("qwen3")
    for copy in Path("cache").glob("qwen3_*/tokenizer.zip"):
        copy.unlink()

    # These would name this machine's folder.
    for file in [*Path("cache").glob("*/*.json"), *Path("runs").rglob("*.json")]:
        file.write_text(file.read_text().replace(os.getcwd(), "/data"))
    stored.mkdir()
    shutil.make_archive(str(stored / "files"), "xztar", ".", owner="root", group="root")
    lines = (f' "{key}": {json.dumps(value, separators=(",", ":"))}' for key, value in found.items())
    (stored / "samples.json").write_text("{\n" + ",\n".join(lines).replace(os.getcwd(), "/data") + "\n}\n")
