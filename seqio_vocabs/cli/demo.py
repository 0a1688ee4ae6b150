"""Run the whole job, from a text file through Gin and a cache to any step's batch, with no network."""

import argparse
import contextlib
import importlib
import io
import tempfile
import time

_FAR_STEP = 1_000_000_000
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

    from seqio_vocabs.cli.batch_report import BatchReport
    from seqio_vocabs.cli.dataset_report import print_step
    from seqio_vocabs.cli.rows import PADDING
    from seqio_vocabs.seqio_adapters.caching.building import build_cache
    from seqio_vocabs.seqio_adapters.converters.classes import EncDecFeatureConverter
    from seqio_vocabs.seqio_adapters.registering.deterministic import DeterministicDataset
    from seqio_vocabs.seqio_adapters.registering.gin_tasks import macro, register_from_gin

    # In a checkout it lies beside the package, where a type checker doesn't look.
    tasks = importlib.import_module("seqio_vocabs.tasks")
    config = _CONFIG.format(tokenizer=tasks.DEMO_TOKENIZER, data=tasks.DEMO_TEXT)
    print(f"This Gin config registers a Task:\n\n{config}")
    task = seqio.get_mixture_or_task(register_from_gin([], config.splitlines(), []))
    lengths, converter = macro("TASK_FEATURE_LENGTHS"), EncDecFeatureConverter(pad_id=PADDING)
    print("Its stream needs no preparation, and starts on the file.\n")
    BatchReport(task, lengths, "train", 2, converter, shuffle=False, seed=0).print_batches(1, 2)

    with tempfile.TemporaryDirectory() as folder:
        with contextlib.redirect_stderr(io.StringIO()):  # The progress bar would be all that it shows.
            build_cache(task, folder, workers=1)
        seqio.add_global_cache_dirs([folder])
        dataset = DeterministicDataset(task, lengths, converter, batch_size=2)
        dataset.batch(0)
        start = time.perf_counter()
        dataset.batch(_FAR_STEP)
        seconds = time.perf_counter() - start
        print("From its cache, the deterministic dataset gives any step.\n")
        print_step(dataset, _FAR_STEP, task.output_features["targets"].vocabulary)
    print(f"The jump from step 0 to step {_FAR_STEP:,} took {1000 * seconds:.1f} ms.")
