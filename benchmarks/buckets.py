"""python -m benchmarks.buckets --corpus FILE.jsonl: an epoch from a bucket, with 30 ms added to each request."""

import argparse
import contextlib
import gzip
import itertools
import json
import multiprocessing
import os
import sys
import tempfile
import time
from multiprocessing.managers import BaseManager
from pathlib import Path

import numpy as np

from benchmarks import corpora, harness
from tests.buckets import servers, stores
from tests.buckets.proxy import Proxy

DELAY_SECONDS = 0.03
FILES = 8
LENGTHS = {"targets": 2048}
BATCH_SIZE = 16
HOSTS = 2
PASSES = 3
CASES = ("JSON Lines", "gzip", "Parquet", "Mixture", "cache", "blocks", "full shuffle")


class Meter:
    """A proxy in a process of its own. It keeps the server's answers, since a real store takes none of our cores."""

    def __init__(self, server_port):
        self._proxy = Proxy(server_port)

    def port(self):
        return self._proxy.server_port

    def start(self, delay):
        """A run without delay comes first, and its answers serve the next."""
        self._proxy.answers = self._proxy.answers if delay else {}
        self._proxy.reset(delay=delay)

    def counts(self):
        return len(self._proxy.requests), self._proxy.downloaded()


class Meters(BaseManager):
    pass


Meters.register("Meter", Meter)


def _write_data(paths, folder):
    import pyarrow.parquet

    texts = [text for path in paths for text in corpora.read(path)]
    for number in range(FILES):
        own = texts[number::FILES]
        data = "".join(json.dumps({"text": text}, ensure_ascii=False) + "\n" for text in own).encode()
        (folder / f"{number}.jsonl").write_bytes(data)
        (folder / f"{number}.jsonl.gz").write_bytes(gzip.compress(data, 1))
        pyarrow.parquet.write_table(pyarrow.table({"text": own}), folder / f"{number}.parquet", row_group_size=1000)


def _batches(case, root, vocabulary):
    """One host's share of an epoch."""
    import seqio

    import seqio_vocabs as sv

    suffix = {"gzip": "jsonl.gz", "Parquet": "parquet"}.get(case, "jsonl")
    source = f"{root if case in CASES[:4] else Path.cwd()}/*.{suffix}"
    seqio.TaskRegistry.reset()
    seqio.set_global_cache_dirs([f"{root}/cache"])
    task, shard = sv.add_task("t", {"train": source}, vocabulary, "lm"), seqio.ShardInfo(0, HOSTS)
    if case in ("blocks", "full shuffle"):
        options = {"shuffle": "blocks" if case == "blocks" else True, "num_epochs": 1, "batch_size": BATCH_SIZE}
        rows = sv.DeterministicDataset(task, LENGTHS, sv.LMFeatureConverter(packing="best_fit"), **options)
        return rows.batches(BATCH_SIZE, shard)
    if case == "Mixture":
        seqio.MixtureRegistry.reset()
        halves = [sv.add_task(name, {"train": f"{root}/[{name}].jsonl"}, vocabulary, "lm") for name in ("0246", "1357")]
        task = sv.add_mixture("m", dict.fromkeys(halves, 1))
    examples = task.get_dataset(LENGTHS, use_cached=case == "cache", seed=0, shard_info=shard, num_epochs=1)
    return sv.LMFeatureConverter()(examples, LENGTHS).batch(64)


def _tokens_and_rate(batches):
    start = time.perf_counter()
    tokens = sum(np.count_nonzero(batch["decoder_segment_ids"]) for batch in batches)
    return tokens, tokens / 1e6 / (time.perf_counter() - start)


def _measure(case, vocabulary, meters, buckets, cache_bytes_per_token):
    from seqio_vocabs.core.storage import ahead

    def run(root):
        return _tokens_and_rate(_batches(case, root, vocabulary))

    def run_on(scheme, delay):
        meters[scheme].start(delay)
        ahead._fetch_short.cache_clear()
        return run(buckets[scheme].url)

    run(Path.cwd())
    for scheme in buckets:
        run_on(scheme, 0)
        # The full shuffle takes long enough to be steady.
        passes = 1 if case == "full shuffle" else PASSES
        pairs = [(*run_on(scheme, DELAY_SECONDS), run(Path.cwd())[1]) for _ in range(passes)]
        (tokens, rate, local), (requests, downloaded) = np.median(pairs, 0), meters[scheme].counts()
        pattern = {"JSON Lines": "*.jsonl", "Mixture": "*.jsonl", "gzip": "*.gz", "Parquet": "*.parquet"}.get(case)
        needed = (
            sum(f.stat().st_size for f in Path().glob(pattern)) / HOSTS if pattern else tokens * cache_bytes_per_token
        )
        figures = f"{local:.1f}", f"{rate:.2f}", f"{rate / local:.0%}", f"{downloaded / needed:.2f}"
        yield case, f"{scheme}://", *figures, f"{requests * 1e9 / needed:,.0f}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--corpus", type=Path, action="append", required=True, help='JSON Lines with "text"; repeat it')
    parser.add_argument("--vocab", type=Path, default=Path(__file__).parents[1] / "tasks/data/tokenizer.model")
    parser.add_argument("--stores", nargs="+", default=["gs", "s3"], choices=["gs", "s3"])
    parser.add_argument("--cases", nargs="+", default=CASES, choices=CASES)
    args = parser.parse_args()
    if not servers.has_only_loopback():
        again = [sys.executable, "-m", "benchmarks.buckets", *sys.argv[1:]]
        os.execvp("unshare", ["unshare", "-rn", "sh", "-c", 'ip link set lo up && exec "$@"', "sh", *again])
    paths, vocab = [path.resolve() for path in args.corpus], args.vocab.resolve()
    with contextlib.ExitStack() as stack:
        ports = stack.enter_context(servers.running())
        manager = stack.enter_context(Meters(ctx=multiprocessing.get_context("fork")))
        meters = {scheme: manager.Meter(port) for scheme, port in ports.items()}
        os.environ.update(stores.environment({scheme: meter.port() for scheme, meter in meters.items()}))
        stack.enter_context(contextlib.chdir(folder := Path(stack.enter_context(tempfile.TemporaryDirectory()))))
        _write_data(paths, folder)

        import seqio_vocabs as sv
        from tests.helpers import build_caches

        vocabulary, bytes_per_token = sv.load(vocab, t5_start_tokens=True), 0.0
        if set(args.cases) - set(CASES[:4]):
            sv.add_task("t", {"train": f"{folder}/*.jsonl"}, vocabulary, "lm")
            build_caches("cache")
            split = json.loads(Path("cache/t/manifest.json").read_text())["splits"]["train"]
            bytes_per_token = sum(shard["bytes"] for shard in split["shards"]) / split["totals"]["tokens"]
        buckets = {scheme: stores.Bucket(scheme, ports[scheme], None) for scheme in args.stores}
        for bucket, path in itertools.product(buckets.values(), filter(Path.is_file, Path().rglob("*"))):
            bucket.put(str(path), path.read_bytes())
        header = "Read", "Store", "Disk, M tokens/s", "Bucket, M tokens/s", "Kept", "Bytes / needed", "Requests / GB"
        print(harness.table(header, []))
        for case in args.cases:
            for row in _measure(case, vocabulary, meters, buckets, bytes_per_token):
                print(f"| {' | '.join(row)} |", flush=True)


if __name__ == "__main__":
    main()
