"""Very many documents, Stages and caches. A made-up cache is a few real shards under many names."""

import dataclasses
import json
import os
import random

import seqio_vocabs as sv
from benchmarks import corpora, harness, reader, tasks
from benchmarks.report import Row
from seqio_vocabs.cache.store import cache, index
from seqio_vocabs.cache.store.manifest import COMPLETED, Manifest

TITLE = "Opening large runs"
REAL_DOCUMENTS = 100_000
_MILLIONS = int(os.environ.get("MILLIONS_OF_DOCUMENTS", "100"))
_CACHES = 100


def short_texts(run):
    rng, text = random.Random(0), "".join(corpora.read(run.corpora[0].jsonl)[:1000])
    return [text[(at := rng.randrange(len(text))) : at + rng.randint(20, 600)] for _ in range(REAL_DOCUMENTS)]


def cache_real_shards(path, folder):
    task = sv.add_task("real", {"train": path}, tasks.Sample.named("t5_model").ours(), "lm", format="jsonl")
    sv.build_cache(task, folder, workers=1, max_shards=2)


def make_up_cache(real, name, millions, seed=0):
    """A cache beside `real`, whose shards are links to those of `real`, in an order that depends on the seed."""
    (folder := real.with_name(name)).mkdir()
    manifest, found = Manifest.read(str(real)), index.Index.read(str(real))
    shards, indexed = manifest.splits["train"].shards, found.splits["train"].shards
    copies = list(zip(shards, indexed, strict=True)) * (millions * 10**6 // REAL_DOCUMENTS)
    random.Random(seed).shuffle(copies)
    del shards[:], indexed[:]
    for number, (shard, entry) in enumerate(copies):
        shard_name = cache.shard_name("train", number, len(copies))
        os.link(real / shard.name, folder / shard_name)
        os.link(real / index.name_for(shard.name), folder / index.name_for(shard_name))
        shards.append(dataclasses.replace(shard, name=shard_name))
        indexed.append(dataclasses.replace(entry, name=shard_name))
    for file in "tokenizer.zip", "stats.train.json":
        os.link(real / file, folder / file)
    info = json.loads((real / cache.info_name("train")).read_text())
    (folder / cache.info_name("train")).write_text(json.dumps(info | {"num_shards": len(copies)}))
    manifest.task = name
    manifest.write(str(folder))
    dataclasses.replace(found, stamp=manifest.stamp().decode()).write(str(folder))
    (folder / COMPLETED).write_bytes(manifest.stamp())
    return folder


def _twice(label, run, folders, **stages):
    """Each in a new process, which may have only 256 files open."""
    scratch = {"SEQIO_VOCABS_SCRATCH": str(run.folder / "scratch")}
    first, again = (harness.in_process(reader.opening, folders, stages, timeout=7200, **scratch) for _ in range(2))
    first, again = (f"{x['seconds']:.1f} s, {x['peak GB']:.2f} GB" for x in (first, again))
    yield Row(label, first, "opened again", again)


def table(rows):
    return ("Documents", "First opening", "Again"), [(row.measure, row.ours, row.theirs) for row in rows]


def measure(run):
    real = run.folder / "cache" / "real"
    harness.forked(cache_real_shards, corpora.write(run.folder / "short.jsonl", short_texts(run)), real.parent)
    harness.in_process(
        reader.opening, [real], {"lengths": 2}, SEQIO_VOCABS_SCRATCH=str(run.folder / "warm")
    )  # Compiles.
    small = [make_up_cache(real, f"small{number}", 1, number) for number in range(_CACHES)]
    yield from _twice("A million, 5 Stages of length", run, small[:1], lengths=5)
    yield from _twice("A million, 200 Stages of length", run, small[1:2], lengths=200)
    yield from _twice(f"{_CACHES} caches of a million", run, small)
    large = [make_up_cache(real, "large", _MILLIONS)]
    yield from _twice(f"{_MILLIONS:,} million", run, large)
    if _MILLIONS <= 100:
        yield from _twice("Those, with a Stage of length", run, large, lengths=1)
