"""`seqio-vocabs cache` as a whole command: beside a ten-line script and datatrove, and on two cores beside one."""

import gzip
import json
import shutil
import sys
from pathlib import Path

from benchmarks import conversations, corpora, harness
from benchmarks.report import Row

TITLE = "The cache command, MB, start-up included"
# The launcher also prints its own CPU seconds, which are without those of its workers.
_LAUNCH = """
import atexit, time
atexit.register(lambda: print(time.process_time()))
from seqio_vocabs.cli.main import main
main()
"""
_TASK_WITH_A_STEP = """
import seqio_vocabs as sv

def without_repeated_words(record):
    words = record["text"].split(" ")
    return {{"text": " ".join(word for last, word in zip([None, *words], words) if word.lower() != last)}}

vocabulary = sv.load({vocab!r})
sv.add_task("job", {{"train": {data!r}}}, vocabulary, "lm", preprocess=without_repeated_words, allow_id_zero=True)
"""
_MANY_SHARDS = 2000
_TERABYTE, _SHARD_BYTES, _CORES = 1e12, 64 << 20, 100
# Conversations are slower than text, so about this many bytes of them are enough.
_CONVERSATION_BYTES = 150e6


def our_job(run, *flags, cores=None):
    root = run.folder / "cache"
    shutil.rmtree(root, ignore_errors=True)
    result = harness.command(
        sys.executable, "-c", _LAUNCH, "cache", f"--output_cache_dir={root}", *flags, cores=cores, cwd=run.folder
    )
    totals = json.loads((root / "job" / "manifest.json").read_text())["splits"]["train"]["totals"]
    return result | totals | {"launcher": float(result.pop("output").split()[-1])}


def _flags(vocab, data):
    return "--name=job", f"--vocab={vocab}", f"--data={data}"


def _median(run, measure):
    return harness.median_of(run.repeats, lambda: {name: x for name, x in measure().items() if name != "output"})


def _rates(size, result):
    return harness.rates(size, {clock: result[clock] for clock in ("wall", "cpu")})


def _datatrove(run, tokenizer, tokens):
    (folder := run.folder / "halves").mkdir()
    lines = run.large.read_bytes().splitlines(keepends=True)
    for half in 0, 1:
        (folder / f"{half}.jsonl").write_bytes(b"".join(lines[half::2]))
    del lines
    result = harness.command(
        *run.peer("with_datatrove.py"), tokenizer, folder, output := run.folder / "datatrove", cores=2
    )
    if sum(path.stat().st_size for path in output.glob("*.ds")) != 2 * tokens:
        raise RuntimeError("datatrove wrote another number of ids.")
    return result


def _other_jobs(run, gpt2):
    """By their labels, the flags of jobs that one process couldn't spread over cores."""
    from tests import samples

    with run.large.open("rb") as plain, gzip.open(packed := run.folder / "large.jsonl.gz", "wb", 1) as file:
        shutil.copyfileobj(plain, file)
    yield "one gzip file", _flags(gpt2, packed)
    (run.folder / "job_task.py").write_text(_TASK_WITH_A_STEP.format(data=str(run.large), vocab=str(gpt2)))
    yield "a Python step, whose module loads TensorFlow", ["--module_import=job_task"]
    texts = list(filter(None, corpora.read(run.large)))
    texts = texts[: int(len(texts) * _CONVERSATION_BYTES / corpora.size_of(texts))]
    chats = corpora.write(run.folder / "conversations.jsonl", map(conversations.conversation, texts))
    (template := run.folder / "template.jinja").write_text(samples.chat_templates()["qwen3_training"])
    flags = "--objective=chat", f"--chat_template={template}", "--skip_bad_records"
    yield "conversations with Qwen 3", (*_flags(samples.path("qwen3"), chats), *flags)


def _launchers_share(run, gpt2, one_core):
    """What the launcher does alone: a start, and a little for each shard. All else is spread over the cores."""
    small = _flags(gpt2, run.corpora[0].jsonl)
    start = _median(run, lambda: our_job(run, *_flags(gpt2, run.tiny.jsonl)))["wall"]
    few, many = (
        _median(run, lambda n=n: our_job(run, *small, f"--min_shards={n}", cores=2)) for n in (64, _MANY_SHARDS)
    )
    per_shard = (many["launcher"] - few["launcher"]) / (_MANY_SHARDS - 64)
    yield Row("The launcher alone: seconds to start and end", start)
    yield Row("The launcher alone: milliseconds for each shard", 1000 * per_shard)
    yield Row(
        f"The launcher alone: its share of the time on one core, {run.large.name}",
        f"{(start + 64 * per_shard) / one_core['wall']:.0%}",
    )
    spread = (one_core["wall"] - start) * _TERABYTE / one_core["text_bytes"] / _CORES
    alone = start + per_shard * _TERABYTE / _SHARD_BYTES
    yield Row(f"Worked out from these, a terabyte on {_CORES} cores: minutes", (spread + alone) / 60)
    yield Row("Of those, the launcher's", alone / 60)


def measure(run):
    from tests import samples

    gpt2, label = samples.path("gpt2"), f"GPT-2, {run.large.name}"
    tokenizer, ids = gpt2 / "tokenizer.json", run.folder / "ids"
    our_job(run, *_flags(gpt2, run.warm_up.jsonl))  # Compiles.
    # In turns, so that a slow spell of the machine hits all three alike.
    turns = [
        (
            our_job(run, *_flags(gpt2, run.large), cores=2),
            harness.command(sys.executable, Path(__file__).parent / "peers" / "script.py", tokenizer, run.large, ids),
            our_job(run, *_flags(gpt2, run.large), cores=1),
        )
        for _ in range(run.repeats)
    ]
    ours, script, one_core = (_median(run, iter(results).__next__) for results in zip(*turns, strict=True))
    if ids.stat().st_size != 4 * (ours["tokens"] - ours["documents"]):
        raise RuntimeError("The script wrote another number of ids.")
    size = ours["text_bytes"]
    yield Row(label, _rates(size, ours), "a ten-line script, on one core", _rates(size, script))
    yield Row("Our CPU time, as a multiple of the script's", ours["cpu"] / script["cpu"])
    yield Row(label, _rates(size, ours), "datatrove", _rates(size, _datatrove(run, tokenizer, ours["tokens"])))
    yield Row(label, _rates(size, ours), "ours on one core", _rates(size, one_core))
    for kind, flags in _other_jobs(run, gpt2):
        two, one = (our_job(run, *flags, cores=cores) for cores in (2, 1))
        yield Row(
            f"The same, as {kind}", _rates(two["text_bytes"], two), "ours on one core", _rates(one["text_bytes"], one)
        )
        yield Row("Its largest worker's peak GB", two["worker GB"])
    yield from _launchers_share(run, gpt2, one_core)
