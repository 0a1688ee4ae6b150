"""Files of token ids.

Those in stored/token_files/ hold `documents()`. They were written by `IndexedDatasetBuilder` of megatron-core 0.16.1,
`TokenizedFile` of datatrove 0.10.1, `MemmapWriter` of dolma 1.2.1, which writes OLMo's, and `write_datafile` of llm.c.
"""

import random
import shutil
from pathlib import Path

import numpy as np
import pytest

import seqio_vocabs as sv
from seqio_vocabs.sources.readers import ids as reader
from tests.cache.helpers import REFERENCE, TOKENIZER, add_task, error_of, read

STORED = Path(__file__).parents[1] / "stored" / "token_files"
EOS = REFERENCE.eos_id()
FOLDERS = ["megatron", "megatron32", "datatrove", "datatrove32", "dolma", "dolma32", "llm_c", "llm_c32"]


def documents():
    rng = random.Random(0)
    texts = (" ".join(rng.choices(["low", "tide", "kelp", "crab"], k=rng.choice([1, 5, 40]))) for _ in range(30))
    return [[*REFERENCE.encode(text), EOS] for text in texts]


def expected(folder):
    """llm.c puts the EOS before each document."""
    return [[EOS], *documents()[:-1], documents()[-1][:-1]] if folder.startswith("llm_c") else documents()


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("folder", FOLDERS)
def test_a_folder_as_its_tool_wrote_it(folder, monkeypatch):
    monkeypatch.setattr(reader, "_STRETCH_BYTES", 64)
    task = add_task(STORED / folder, objective="tokens")
    for shards in 1, 7, 90:
        sv.build_cache(task, "cache", workers=1, min_shards=shards, overwrite=True)
        rows = sv.open_dataset("cache/t", {"targets": 512}, packing=None, shuffle=False, num_epochs=1)
        origins = [sv.Origin("t", number, 0, 0, 0) for number in range(len(expected(folder)))]
        assert [rows.document(x)["targets"].tolist() for x in origins] == expected(folder)
        assert [rows.record(x)["record"] for x in origins[::9]] == list(range(1, len(origins) + 1, 9))


@pytest.mark.parametrize("folder", ["megatron", "dolma"])
def test_a_stream_and_a_holdout_have_the_same_documents(folder):
    task = add_task(STORED / folder, objective="tokens", holdout=0.3)
    sv.build_cache(task, "cache", workers=1)
    assert sorted(read(task) + read(task, split="validation")) == sorted(documents())
    assert [x["targets"].numpy().tolist() for x in task.get_dataset(None, shuffle=False)] == read(task)


def test_numpys_own_format_and_the_first_document(cli, caplog):
    np.save("a.npy", np.concatenate(documents()))
    status, output, messages = cli(*job("a.npy"))
    assert status == 0 and "bytes per token" not in output, messages
    assert f"a.npy begins: {REFERENCE.decode(documents()[0])}" in caplog.text + messages
    assert read(add_task("a.npy", objective="tokens")) == documents()


def job(data, objective="tokens"):
    flags = f"--vocab={TOKENIZER} --name=t --output_cache_dir=cache --workers=1 --objective={objective}"
    return "cache", *flags.split(), f"--data={data}"


def test_what_is_refused(cli):
    np.array([5, 60000, EOS], np.uint16).tofile("large.bin")
    np.array([5, 600, 7], np.uint16).tofile("endless.bin")
    Path("odd.ds").write_bytes(np.array([500, 600, EOS], np.uint16).tobytes() + b"x")
    for folder in "megatron", "llm_c":
        path = next(Path(shutil.copytree(STORED / folder, folder)).glob("*.bin"))
        path.write_bytes(path.read_bytes()[:-2])
    for data, message in {
        "large.bin": "holds the id 60000",
        "endless.bin": f"has no EOS (id {EOS})",
        "odd.ds": "cut off or damaged",
        "llm_c": "cut off or damaged",
        "megatron": "Copy both files again",
        "megatron/a.idx": "Name the .bin",
    }.items():
        assert message in error_of(cli(*job(data), "--skip_bad_records"))
    assert "--objective tokens" in error_of(cli(*job(STORED / "dolma", "lm")))
