"""What the samples in stored/ were made from. It uses only public names, so that it runs on every release.

`write` made the samples with release 0.1.0 (commit b137806). Never write them anew, nor change a case here.
"""

import gzip
import itertools
import json
import os
import pickle
import shutil
from pathlib import Path

import seqio
import tensorflow as tf

import seqio_vocabs as sv
from seqio_vocabs.cli.main import main

STORED = Path(__file__).parents[1] / "stored" / "release_0_1"
# A pickle holds a tokenizer's absolute path, and this one is the same on every machine.
TOKENIZERS = "ram://release"
TEXT = "The otters sleep in the 珊瑚礁 <extra_id_0> <|im_end|>"
LENGTHS = {"inputs": 24, "targets": 24}
_WORDS = "the shore crab hides under weed when tide goes out and kelp sways in cold water"


def documents(count):
    words = _WORDS.split()
    return [" ".join(words[(n * n + 7 * k) % len(words)] for k in range(n % 4)) + f" {n}" for n in range(count)]


def write_files():
    """Writes the data in the current folder. An unread field makes it several blocks, and keeps checkpoints small."""
    texts = documents(2500)
    chats = ([{"role": "user", "content": text}, {"role": "assistant", "content": text[::-1]}] for text in texts)
    lines = [
        json.dumps({"text": text, "messages": chat, "unread": "x" * 2000}) + "\n"
        for text, chat in zip(texts, chats, strict=True)
    ]
    Path("a.jsonl").write_text("".join(lines))
    Path("a.jsonl.gz").write_bytes(gzip.compress("".join(lines[:300]).encode(), mtime=0))
    Path("a.txt").write_text("\n".join(texts[:1500]))
    Path("many").mkdir()
    for index in range(30):
        Path(f"many/{index:02d}.txt").write_text("\n".join(texts[10 * index : 10 * index + 10]))
    shutil.copy(STORED.with_name("caches") / "tokenizer.model", ".")
    tf.io.gfile.makedirs(TOKENIZERS)
    tf.io.gfile.copy("tokenizer.model", f"{TOKENIZERS}/tokenizer.model", overwrite=True)
    for path in STORED.with_name("vocabularies") / "byte_level_v1" / "tokenizer.json", STORED / "bytes.tiktoken":
        tf.io.gfile.copy(path, f"{TOKENIZERS}/{path.name}", overwrite=True)


class Letters:
    vocab_size, pad_id, eos_id = 258, 0, 1

    def encode(self, text):
        return [byte + 2 for byte in text.encode()]

    def decode(self, ids):
        return bytes(id - 2 for id in ids if id > 1).decode(errors="replace")


def vocabularies():
    model = f"{TOKENIZERS}/tokenizer.model"
    ranks = {"pattern": r"\s?\S+|\s+", "special_tokens": {"<|endoftext|>": 257}}
    return {
        "sentencepiece": sv.load(model, extra_ids=3, extra_tokens=["<|im_end|>"]),
        "unread": sv.SentencePieceVocabulary(model, 2, use_fast_tokenizer=True),
        "huggingface": sv.load(f"{TOKENIZERS}/tokenizer.json", engine="python", embedding_size=512),
        "tiktoken": sv.load(f"{TOKENIZERS}/bytes.tiktoken", t5_start_tokens=True, **ranks),
        "extended": sv.extend(sv.load(model), ["珊瑚礁"]),
        "python": sv.PythonVocabulary(Letters(), extra_ids=1),
        "unigram": sv.UnigramVocabulary(["otters", "sleep"], split_on_space=True),
        "pass_through": sv.PassThroughVocabulary(9, 1),
    }


def facts_of(vocabulary):
    ids = [3, 4] if isinstance(vocabulary, sv.PassThroughVocabulary) else TEXT
    sizes = [vocabulary.vocab_size, vocabulary.embedding_size]
    return [type(vocabulary).__name__, vocabulary.fingerprint, vocabulary.engine, sizes, vocabulary.encode(ids)]


def _lines(split, shuffle_files, seed=None):
    return tf.data.Dataset.from_tensor_slices(documents(1500))


def register(**options):
    vocabulary = sv.load(f"{TOKENIZERS}/tokenizer.model", extra_ids=20, extra_tokens=["<|im_start|>", "<|im_end|>"])
    jsonl = {"train": "a.jsonl"}
    for name, source, objective in [
        ("lm", jsonl, "lm"),
        ("span_corruption", jsonl, "span_corruption"),
        ("prefix_lm", jsonl, "prefix_lm"),
        ("text_to_text", jsonl, sv.TextToText("say {text}", "{text}")),
        ("chat", jsonl, sv.Chat(template="chatml")),
        ("compressed", {"train": "a.jsonl.gz"}, "lm"),
        ("many", {"train": "many"}, "lm"),
        ("lines", seqio.TextLineDataSource({"train": "a.txt"}), "lm"),
        ("function", seqio.FunctionDataSource(_lines, ["train"]), "lm"),
    ]:
        sv.add_task(name, source, vocabulary, objective, **options)
    sv.add_task("cached_spans", jsonl, vocabulary, "span_corruption", cache_name="lm", **options)
    sv.add_ul2_mixture("ul2", jsonl, vocabulary, **options)
    seqio.set_global_cache_dirs([str(STORED / "cache")])


_TWO_HOSTS = {"shard_info": seqio.ShardInfo(1, 2)}
# By name: the Task, and how it is read.
RUNS = {
    **{name: (name, {}) for name in ("lm", "span_corruption", "prefix_lm", "text_to_text", "chat", "ul2")},
    **{name: (name, {}) for name in ("compressed", "many", "lines", "function")},
    "in_order": ("lm", {"shuffle": False, "num_epochs": 1}),
    "examples": ("lm", {"converter": None, "num_epochs": 2}),
    "cached": ("lm", {"use_cached": True}),
    "cached_in_order": ("lm", {"use_cached": True, "shuffle": False, "num_epochs": 1}),
    "cached_spans": ("cached_spans", {"use_cached": True}),
    "two_hosts": ("lm", _TWO_HOSTS),
    "cached_two_hosts": ("lm", {"use_cached": True, **_TWO_HOSTS}),
}


def dataset(run):
    name, options = RUNS[run]
    options = {"shuffle": True, "seed": 7, "num_epochs": None, "converter": sv.DecoderFeatureConverter()} | options
    task = seqio.get_mixture_or_task(name)
    lengths = {feature: length for feature, length in LENGTHS.items() if feature in task.output_features}
    if converter := options.pop("converter"):
        return seqio.get_dataset(name, lengths, converter, **options).batch(16)
    return task.get_dataset(lengths, **options).padded_batch(16)


def digests(iterator, count):
    """A short digest of each of the next batches."""
    return [
        int(tf.strings.to_hash_bucket_fast(repr([batch[name].numpy().tolist() for name in sorted(batch)]), 1 << 20))
        for batch in itertools.islice(iterator, count)
    ]


SAVED_AT, READ = 3, 120


def write(work_folder):
    os.chdir(work_folder)
    write_files()
    samples = {"vocabularies": {}, "batches": {}, "first_rows": {}}
    for name, vocabulary in vocabularies().items():
        (STORED / f"{name}.pickle").write_bytes(pickle.dumps(vocabulary))
        samples["vocabularies"][name] = facts_of(vocabulary)
    register()
    try:
        main(["cache", "--tasks=lm", "--min_shards=4", "--output_cache_dir", str(STORED / "cache")])
    except SystemExit as exit:
        assert not exit.code
    # The manifest would name this machine's folder.
    manifest = STORED / "cache" / "lm" / "manifest.json"
    manifest.write_text(manifest.read_text().replace(os.getcwd(), "/data"))
    tf.io.gfile.copy("a.jsonl", f"{TOKENIZERS}/a.jsonl")
    for name in "span_corruption", "text_to_text", "chat":
        recipe = seqio.get_mixture_or_task(name).recipe
        task = sv.add_task(f"p_{name}", {"train": f"{TOKENIZERS}/a.jsonl"}, recipe.vocabulary, recipe.objective)
        (STORED / f"{name}.task.pickle").write_bytes(pickle.dumps(task))
    for run in RUNS:
        first = next(iter(dataset(run)))
        samples["first_rows"][run] = {name: rows[0].numpy().tolist() for name, rows in first.items()}
        iterator = iter(dataset(run))
        samples["batches"][run] = digests(iterator, SAVED_AT)
        tf.train.Checkpoint(data=iterator).write(f"saved/{run}")
        samples["batches"][run] += digests(iterator, READ - SAVED_AT)
    shutil.make_archive(str(STORED / "iterators"), "xztar", "saved", owner="root", group="root")
    lines = (f' "{key}": {json.dumps(value, separators=(",", ":"))}' for key, value in samples.items())
    (STORED / "samples.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
