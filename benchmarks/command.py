"""`seqio-vocabs cache` as a whole command: beside a ten-line script and datatrove, and on two cores beside one."""

import gzip
import json
import shlex
import shutil
import sys
from pathlib import Path

from benchmarks import conversations, corpora, harness
from benchmarks.report import Detail, Row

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
sv.add_task("job", {{"train": {data!r}}}, vocabulary, "lm", preprocess=without_repeated_words)
"""
_SHARDS, _MANY_SHARDS = 64, 2000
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
    on_disk = sum(path.stat().st_size for path in (root / "job").iterdir())
    return result | totals | {"launcher": float(result.pop("output").split()[-1]), "cache bytes": on_disk}


def _flags(vocab, data):
    return "--name=job", f"--vocab={vocab}", f"--data={data}"


def _median(run, measure):
    return harness.median_of(run.repeats, lambda: {name: x for name, x in measure().items() if name != "output"})


def _rates(size, result, start=None):
    return harness.rates(size, {clock: result[clock] for clock in ("wall", "cpu")}, start)


def _halves(run):
    """A folder with the corpus as two files."""
    (folder := run.folder / "halves").mkdir()
    lines = run.large.read_bytes().splitlines(keepends=True)
    for half in 0, 1:
        (folder / f"{half}.jsonl").write_bytes(b"".join(lines[half::2]))
    return folder


def _datatrove(run, tokenizer, folder, tokens):
    result = harness.command(
        *run.peer("with_datatrove.py"), tokenizer, folder, output := run.folder / "datatrove", cores=2
    )
    if sum(path.stat().st_size for path in output.glob("*.ds")) != 2 * tokens:
        raise RuntimeError("datatrove wrote another number of ids.")
    return result


def _beside_one_core(label, two, one, start=None):
    """`start` is the same job on next to no data, whose seconds are taken off."""
    return Detail(
        label, _rates(two["text_bytes"], two, start), "ours on one core", _rates(one["text_bytes"], one, start)
    )


def _on_two_cores_and_one(run, *flags):
    return [our_job(run, *flags, cores=cores) for cores in (2, 1)]


def _one_compressed_file(run, gpt2, start):
    with run.large.open("rb") as plain, gzip.open(packed := run.folder / "large.jsonl.gz", "wb", 1) as file:
        shutil.copyfileobj(plain, file)
    two, one = _on_two_cores_and_one(run, *_flags(gpt2, packed))
    yield _beside_one_core("The same, as one gzip file", two, one)
    busy = (two["cpu"] - start["cpu"]) / (two["launcher"] - start["cpu"])
    yield Row("Cores that one gzip file keeps busy", busy)


def _python_step(run, gpt2):
    for name, data in ("large_task", run.large), ("tiny_task", run.tiny.jsonl):
        (run.folder / f"{name}.py").write_text(_TASK_WITH_A_STEP.format(data=str(data), vocab=str(gpt2)))
    two, one = _on_two_cores_and_one(run, "--module_import=large_task")
    yield _beside_one_core("The same, with a Python step", two, one)
    start = _median(run, lambda: our_job(run, "--module_import=tiny_task"))
    yield _beside_one_core(f"That, without the {start['wall']:.0f} s in which its module loads SeqIO", two, one, start)
    yield Detail("Its largest worker's peak GB", two["worker GB"])


def _conversations(run):
    from tests import samples

    texts = list(filter(None, corpora.read(run.large)))
    texts = texts[: int(len(texts) * _CONVERSATION_BYTES / corpora.size_of(texts))]
    chats = corpora.write(run.folder / "conversations.jsonl", map(conversations.conversation, texts))
    (template := run.folder / "template.jinja").write_text(samples.chat_templates()["qwen3_training"])
    flags = *_flags(samples.path("qwen3"), chats), "--objective=chat", f"--chat_template={template}"
    two, one = _on_two_cores_and_one(run, *flags)
    yield _beside_one_core(f"Qwen 3, {two['text_bytes'] / 1e6:.0f} MB of conversations cut from that text", two, one)
    yield Row("Qwen 3, conversations cut from that text", _rates(two["text_bytes"], two))
    yield Detail("Its largest worker's peak GB", two["worker GB"])


def _launchers_share(run, gpt2, one_core, start):
    """The launcher alone does the start, and a little for each shard. All else is spread over the cores."""
    flags = _flags(gpt2, run.corpora[0].jsonl)
    few, many = (_median(run, lambda n=n: our_job(run, *flags, f"--min_shards={n}")) for n in (_SHARDS, _MANY_SHARDS))
    per_shard = (many["launcher"] - few["launcher"]) / (_MANY_SHARDS - _SHARDS)
    yield Detail("The launcher alone: seconds to start and end", start["wall"])
    yield Detail("The launcher alone: milliseconds for each shard", 1000 * per_shard)
    share = (start["wall"] + _SHARDS * per_shard) / one_core["wall"]
    yield Detail("The launcher alone: its share of the first job on one core", f"{share:.0%}")
    spread = (one_core["wall"] - start["wall"]) * _TERABYTE / one_core["text_bytes"] / _CORES
    alone = start["wall"] + per_shard * _TERABYTE / _SHARD_BYTES
    yield Detail(f"Worked out from these, a terabyte on {_CORES} cores: minutes", (spread + alone) / 60)
    yield Detail("Of those, the launcher's", alone / 60)


def measure(run):
    from tests import samples

    gpt2 = samples.path("gpt2")
    tokenizer, ids = gpt2 / "tokenizer.json", run.folder / "ids"
    our_job(run, *_flags(gpt2, run.warm_up.jsonl))  # Compiles.
    start = _median(run, lambda: our_job(run, *_flags(gpt2, run.tiny.jsonl)))
    halves, script_on = _halves(run), (sys.executable, Path(__file__).parent / "peers" / "script.py", tokenizer)
    twice = " & ".join(shlex.join(map(str, (*script_on, halves / f"{n}.jsonl", f"{ids}{n}"))) for n in (0, 1))
    # In turns, so that a slow spell of the machine hits them all alike.
    turns = [
        (
            *_on_two_cores_and_one(run, *_flags(gpt2, run.large)),
            harness.command(*script_on, run.large, ids),
            harness.command("sh", "-c", f"{twice} && wait $!", cores=2),
        )
        for _ in range(run.repeats)
    ]
    ours, one_core, script, scripts = (_median(run, iter(results).__next__) for results in zip(*turns, strict=True))
    if ids.stat().st_size != 2 * (ours["tokens"] - ours["documents"]):
        raise RuntimeError("The script wrote another number of ids.")
    size = ours["text_bytes"]
    label = f"GPT-2, {run.large.name}, {size / 1e6:.0f} MB"
    datatrove = _rates(size, _datatrove(run, tokenizer, halves, ours["tokens"]))
    # Two busy cores can slow each other down, so each side is compared on as many of them.
    yield Detail(label, _rates(size, ours), "a ten-line script, on each half at once", _rates(size, scripts))
    yield Detail("Our CPU time, as a multiple of the script's", ours["cpu"] / scripts["cpu"])
    yield Row(f"{label}, one core", _rates(size, one_core), "a bare script", _rates(size, script))
    yield Detail("Our CPU time, as a multiple of the script's", one_core["cpu"] / script["cpu"])
    yield Row("The same, two cores", _rates(size, ours), "datatrove", datatrove)
    yield _beside_one_core(label, ours, one_core)
    control = _rates(size, scripts), "the script on one core", _rates(size, script)
    yield Detail("For comparison, the script on two cores", *control)
    yield Row("A worker's peak GB", ours["worker GB"])
    # For each document, Megatron's .idx has a length of 4 bytes, and an offset and a boundary of 8.
    megatron = 2 + 20 * ours["documents"] / ours["tokens"]
    yield Row(
        "Bytes on disk per token", f"{ours['cache bytes'] / ours['tokens']:.2f}", "Megatron's format", f"{megatron:.2f}"
    )
    yield from _one_compressed_file(run, gpt2, start)
    yield from _python_step(run, gpt2)
    yield from _conversations(run)
    yield from _launchers_share(run, gpt2, one_core, start)
