import contextlib
import csv
import functools
import gzip
import importlib.util
import io
import os
import subprocess
import sys
from pathlib import Path

import gin
import pyarrow
import pyarrow.parquet
import pytest
import sentencepiece
import seqio
import tensorflow as tf

import seqio_vocabs as sv
from seqio_vocabs.cli.main import main
from seqio_vocabs.seqio_adapters.stream.file_source import FileSource
from seqio_vocabs.sources.part import ReadOptions
from seqio_vocabs.sources.selection import Selection
from seqio_vocabs.sources.streams import zstd
from tests import samples, texts

ROOT = Path(__file__).parents[1]
DEMO_MODEL = str(ROOT / "tasks" / "data" / "tokenizer.model")
EOS = 1
FILES = ["a.jsonl", "a.txt", "a.csv", "a.tsv", "a.parquet", "a.tfrecord"]
FILES += ["a.jsonl.gz", "a.txt.zst", "a.csv.gz", "a.tfrecord.gz", "a.tfrecord.zst"]


def forget_registrations():
    seqio.TaskRegistry.reset()
    seqio.MixtureRegistry.reset()
    seqio.set_global_cache_dirs([])
    gin.clear_config()


def build_caches(root, *flags):
    """Caches every registered Task, and makes SeqIO look there."""
    with pytest.raises(SystemExit) as exit, contextlib.redirect_stdout(io.StringIO()):
        main(["cache", f"--output_cache_dir={root}", "--workers=1", *flags])
    assert exit.value.code == 0
    seqio.set_global_cache_dirs([str(root)])


def demo(**options):
    return sv.load(DEMO_MODEL, **{"extra_ids": 100} | options)


def ids_of(documents):
    """Each document as sentencepiece encodes it with the demo's model, and EOS."""
    return [[*ids, EOS] for ids in sentencepiece.SentencePieceProcessor(model_file=DEMO_MODEL).encode(list(documents))]


def listed(dataset):
    def plain(value):
        return value.to_list() if isinstance(value, tf.RaggedTensor) else value.numpy().tolist()

    return [
        {k: v.numpy() if v.dtype == tf.string and not v.shape.rank else plain(v) for k, v in x.items()} for x in dataset
    ]


def examples(task, lengths=None, **options):
    return listed(task.get_dataset(lengths, **{"shuffle": False} | options))


def targets(task, lengths=None, **options):
    return [example["targets"] for example in examples(task, lengths, **options)]


def write(folder, name, documents):
    path, (_, format, *compression) = folder / name, name.split(".")
    if format == "jsonl":
        texts.write_jsonl(path, [{"id": 7, "text": text} for text in documents])
    elif format == "txt":
        path.write_text("\n".join(documents))
    elif format == "parquet":
        pyarrow.parquet.write_table(pyarrow.table({"text": documents}), path, row_group_size=64)
    elif format == "tfrecord":
        with tf.io.TFRecordWriter(str(path)) as writer:
            for text in documents:
                writer.write(seqio.dict_to_tfexample({"text": text}).SerializeToString())
    else:
        with path.open("w", newline="") as file:
            rows = [("id", "text"), *enumerate(documents)]
            csv.writer(file, delimiter="," if format == "csv" else "\t").writerows(rows)
    if compression:
        path.write_bytes({"gz": gzip, "zst": zstd}[compression[0]].compress(path.read_bytes()))
    return path


def file_source(path, format=None, skip=False, **options):
    return FileSource(
        {"train": path}, Selection({"text": "text"}), ReadOptions(format, skip_bad_records=skip, **options)
    )


def function_source(records):
    """Any seqio.DataSource, which isn't one of ours."""
    columns = {name: [record[name] for record in records] for name in records[0]}
    return seqio.FunctionDataSource(
        lambda split, shuffle_files, seed=None: tf.data.Dataset.from_tensor_slices(columns), ["train"]
    )


@functools.cache
def t5_preprocessors():
    """The `t5` package's own. Installed, it would put seqio-nightly over seqio, so only its wheel is fetched."""
    path = samples.from_package("t5==0.9.4", "t5/data/preprocessors.py")
    spec = importlib.util.spec_from_file_location("t5_preprocessors", path)
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def run_python(*arguments, isolated=False, **options):
    """Runs Python in a new process; with `isolated`, in a network namespace that has only loopback."""
    command = [sys.executable, *map(str, arguments)]
    if isolated:
        command = ["unshare", "-rn", sys.executable, "-c", _LOOPBACK_UP, *command]
    env = os.environ | {"PYTHONPATH": os.pathsep.join([str(ROOT), *sys.path])}
    result = subprocess.run(command, capture_output=True, text=True, env=env | options.pop("env", {}), **options)
    assert result.returncode == 0, result.stderr[-3000:]
    return result.stdout


# `ip link set lo up`, which not every machine has.
_LOOPBACK_UP = """
import fcntl, os, socket, struct, sys
fcntl.ioctl(socket.socket(), 0x8914, struct.pack("16sH22x", b"lo", 0x41))
os.execv(sys.argv[1], sys.argv[1:])
"""
