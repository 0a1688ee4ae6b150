"""Every way by which a record reaches a model, and sample tokenizers in folders as their makers publish them."""

import json
import shutil
from unittest import mock

import numpy as np
import seqio

import seqio_vocabs as sv
from seqio_vocabs.cli import rows as shown_rows
from tests import samples, texts

LENGTHS = {"targets": 512}
_END = "<|endoftext|>"
_DEEPSEEK_BOS, _DEEPSEEK_EOS = "<｜begin▁of▁sentence｜>", "<｜end▁of▁sentence｜>"
_LLAMA = {"add_bos_token": True, "bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
_GEMMA = {"add_bos_token": True, "bos_token": "<bos>", "eos_token": "<eos>", "pad_token": "<pad>"}
# For the samples that come without them: what the published tokenizer_config.json and config.json say of the roles.
_CONFIGS = {
    "qwen3": (None, {"bos_token_id": 151643, "eos_token_id": 151645}),
    "olmo1": ({"add_bos_token": False, "bos_token": None, "eos_token": _END}, {"bos_token_id": None}),
    "olmo2": ({"bos_token": _END, "eos_token": _END, "pad_token": "<|pad|>"}, {"eos_token_id": 100257}),
    "deepseek": (
        {"add_bos_token": True, "bos_token": _DEEPSEEK_BOS, "eos_token": _DEEPSEEK_EOS, "pad_token": _DEEPSEEK_EOS},
        {"bos_token_id": 0, "eos_token_id": 1},
    ),
    **dict.fromkeys(("llama2", "mistral"), (_LLAMA, {"bos_token_id": 1, "eos_token_id": 2})),
    **dict.fromkeys(("gemma", "gemma3", "gemma4"), (_GEMMA, {"bos_token_id": 2, "eos_token_id": 1})),
}


def published(name, parent):
    """The sample as `sv.load` and `--vocab` take it."""
    path = samples.path(name)
    if name not in _CONFIGS:
        return f"{path}:{samples.ENCODINGS[name]}" if name in samples.ENCODINGS else str(path)
    (folder := parent / name).mkdir()
    shutil.copy(path, folder / ("tokenizer.model" if name in samples.MODELS else "tokenizer.json"))
    tokenizer_config, model_config = _CONFIGS[name]
    if tokenizer_config is None:
        shutil.copy(path.with_name("tokenizer_config.json"), folder)
    else:
        (folder / "tokenizer_config.json").write_text(json.dumps(tokenizer_config))
    (folder / "config.json").write_text(json.dumps(model_config))
    return str(folder)


def load(source, **options):
    path, _, encoding = source.partition(":")
    return sv.load(path, encoding=encoding or None, **options)


def sequence_of(row):
    """All that a decoder reads and predicts of the row's first example."""
    count = np.count_nonzero(row["decoder_segment_ids"] == 1)
    inputs, targets = (np.asarray(row[f"decoder_{name}_tokens"])[:count].tolist() for name in ("input", "target"))
    assert inputs[1:] == targets[:-1]
    return [inputs[0], *targets]


def first_rows(cli, folder, source, record, objective, converter, lengths=LENGTHS, flags=(), roles=None, **opening):
    """By route, the row of one record, with no option set. `flags` name the objective, and `roles` any EOS."""
    roles = roles or {}
    data = texts.write_jsonl(folder / "records.jsonl", [record])
    flags = "--vocab", source, "--data", data, *flags, *(f"--{role}={token}" for role, token in roles.items())
    status, _, messages = cli("cache", *flags, "--name=t", "--workers=1", "--output_cache_dir", folder / "cache")
    assert status == 0, messages
    found = {"open_dataset": sv.open_dataset(folder / "cache" / "t", lengths, num_epochs=1, **opening)[0]}

    shown = "--lengths", ",".join(f"{name}={length}" for name, length in lengths.items()), *(f"--{x}" for x in opening)
    for route, arguments in ("preview", flags), ("preview of the cache", [folder / "cache" / "t"]):
        with mock.patch.object(shown_rows, "print_row", wraps=shown_rows.print_row) as printed:
            status, _, messages = cli("preview", *arguments, *shown)
        assert status == 0, messages
        found[route] = printed.call_args_list[0].args[1]

    seqio.TaskRegistry.reset()
    seqio.set_global_cache_dirs([str(folder / "cache")])
    task = sv.add_task("t", {"train": data}, load(source, **roles), objective)
    found["stream"] = next(seqio.get_dataset("t", lengths, converter).as_numpy_iterator())
    found["DeterministicDataset"] = sv.DeterministicDataset(task, lengths, converter, num_epochs=1)[0]
    return found
