"""Run the whole job, from a text file through Gin to packed batches, with no network."""

import argparse
import importlib
import tempfile
import time
from pathlib import Path

_MEGABYTES = 8
_CONFIG = """\
include 'seqio_vocabs/configs/vocabularies/t5.gin'
include 'seqio_vocabs/configs/objectives/span_corruption.gin'
TOKENIZER = {tokenizer!r}
TASK_NAME = 'demo'
DATA = {{'train': {data!r}}}
TASK_FEATURE_LENGTHS = {{'inputs': 64, 'targets': 16}}
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    pass


def run(args: argparse.Namespace) -> None:
    import seqio
    import tensorflow as tf

    from seqio_vocabs.cli.batch_report import BatchReport
    from seqio_vocabs.pipeline.converters import EncDecFeatureConverter
    from seqio_vocabs.pipeline.gin_tasks import macro, register_from_gin

    # In a checkout it lies beside the package, where a type checker doesn't look.
    tasks = importlib.import_module("seqio_vocabs.tasks")
    with tempfile.TemporaryDirectory() as folder:
        text, data = Path(tasks.DEMO_TEXT).read_bytes(), Path(folder, "train.jsonl")
        data.write_bytes(text * (_MEGABYTES * 10**6 // len(text)))
        config = _CONFIG.format(tokenizer=tasks.DEMO_TOKENIZER, data=str(data))
        print(f"This Gin config registers a Task:\n\n{config}")
        name = register_from_gin([], config.splitlines(), [])
        task = seqio.get_mixture_or_task(name)
        BatchReport(task, macro("TASK_FEATURE_LENGTHS"), "train", 2, True, False, shuffle=False, seed=0).print_batches(
            1, 2
        )

        batches = seqio.get_dataset(name, {"inputs": 512, "targets": 114}, EncDecFeatureConverter(), shuffle=True)
        start = time.perf_counter()
        tokens = sum(
            int(tf.math.count_nonzero(batch[feature]))
            for batch in batches.batch(128)
            for feature in ("encoder_input_tokens", "decoder_target_tokens")
        )
        rate = tokens / (time.perf_counter() - start)
    print(
        f"{_MEGABYTES} MB of that text, repeated, made {tokens:,} tokens in rows of 512: {rate:,.0f} tokens per second."
    )
