"""Views of a made-up cache of 20 million documents; what columns cost the job; and converting files of ids."""

import hashlib
import itertools
import json
import sys
import time
from pathlib import Path

import numpy as np

import seqio_vocabs as sv
from benchmarks import corpora, harness, scale, tasks
from benchmarks.report import Row
from seqio_vocabs.cache.store import columns
from seqio_vocabs.cache.store.manifest import Manifest

TITLE = "Views, columns and files of ids"
_MILLIONS, _GROUPS, _STEPS, _ID_BYTES = 20, 100, 500, 800_000_000
_LENGTHS = {"targets": 2048}


def make_up_columns(folder):
    path = folder / columns.name_for("train")
    count = sum(shard.examples for shard in Manifest.read(str(folder)).splits["train"].shards)
    values = f"range as document, (hash(range) % 1000) / 100 as score, hash(range + 0.5) % {_GROUPS} as topic"
    with columns.connection() as database:
        database.execute(f"copy (select {values} from range({count})) to {columns.literal(str(path))}")
    types = {"document": "BIGINT", "score": "DOUBLE", "topic": "UBIGINT"}
    checksums = {"train": hashlib.sha256(path.read_bytes()).hexdigest()}
    columns.Columns((folder / "COMPLETED").read_text(), types, checksums).write(str(folder))


def opening(folder, kind):
    """The seconds to the first batch, and the rate of reading after that."""
    start = time.perf_counter()
    if kind == "groups":
        members = list(sv.group_by(folder, "topic").values())
    else:
        members = folder if kind == "whole" else sv.View(folder, name="some", where=kind)
    batches = sv.open_dataset(members, _LENGTHS, batch_size=32).batches()
    next(batches)
    seconds = time.perf_counter() - start
    with harness.timed() as reading:
        tokens = sum(int(batch["decoder_loss_weights"].sum()) for batch in itertools.islice(batches, _STEPS))
    return {"seconds": seconds} | harness.rates(tokens, reading)


def choosing(folder, where):
    from seqio_vocabs.deterministic import choosing, views

    start, view = time.perf_counter(), sv.View(folder, name="some", where=where)
    choosing.meeting([views._data_of(folder)], view._choice("train"))
    return time.perf_counter() - start


def _job(run, data, *flags):
    command = Path(sys.executable).with_name("seqio-vocabs"), "cache", "--vocab", tasks.Sample.named("gpt2").path
    words = "--data", data, "--name=job", "--output_cache_dir", run.folder / "jobs", "--overwrite", *flags
    return harness.command(*command, *words, cores=1)


def _views(run):
    real, names = run.folder / "cache" / "real", itertools.count()
    harness.forked(
        scale.cache_real_shards, corpora.write(run.folder / "short.jsonl", scale.short_texts(run)), real.parent
    )
    make_up_columns(large := scale.make_up_cache(real, "large", _MILLIONS))

    def first(kind, folder=large):
        return harness.in_process(opening, folder, kind, SEQIO_VOCABS_SCRATCH=str(run.folder / f"scratch{next(names)}"))

    first("record > 9", real)  # Compiles.
    whole, half, tenth, groups = map(first, ("whole", "score < 5", "score < 1", "groups"))
    yield Row("Choosing half of the documents: seconds", harness.in_process(choosing, large, "score < 5"))
    yield Row("A View of half: seconds to open first", half["seconds"], "the whole cache", whole["seconds"])
    yield Row(f"{_GROUPS} groups: seconds to open first", groups["seconds"], "the whole cache", whole["seconds"])
    yield Row("A View of a tenth: million tokens a second", tenth, "the whole cache", whole)


def measure(run):
    yield from _views(run)
    texts = (text for corpus in run.corpora for text in corpora.read(corpus.jsonl))
    records = (
        {"text": x, "id": f"urn:{n:032x}", "score": n % 997 / 200, "language": "en"} for n, x in enumerate(texts)
    )
    (data := run.folder / "fields.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
    seconds = [[_job(run, data, *flags)["cpu"] for flags in ([], ["--columns=id,score,language"])] for _ in range(3)]
    without, with_columns = np.median(seconds, 0).tolist()
    yield Row("The cache job with three columns, GPT-2: CPU seconds", with_columns, "ours, without", without)
    ids = np.minimum(np.random.default_rng(0).zipf(1.1, _ID_BYTES // 2) % 50_000, 50_255).astype(np.uint16)
    ids[699::700] = 50_256
    ids.tofile(flat := run.folder / "ids.npy")
    took = _job(run, flat, "--objective=tokens")
    yield Row(
        "Converting 800 MB of 16-bit ids on one core: MB a second",
        harness.rates(_ID_BYTES, {x: took[x] for x in ("wall", "cpu")}),
    )
