"""Four kinds of text, cut from one JSON Lines file."""

import json
import re
from pathlib import Path

LANGUAGES = ("English", "Chinese")
NAMES = (*LANGUAGES, "100 B", "100 kB")
_MAX_BYTES = 8_000_000
_HAN = re.compile("[\u4e00-\u9fff]")


def read(path):
    with open(path, encoding="utf-8") as lines:
        return [json.loads(line)["text"] for line in lines if line.strip()]


def size_of(texts):
    return sum(len(text.encode()) for text in texts)


def path_of(folder, name, suffix=".jsonl"):
    return Path(folder, name.replace(" ", "") + suffix)


def _spread(texts):
    return texts[:: -(-size_of(texts) // _MAX_BYTES) or 1]


def write_all(corpus, folder):
    """Writes each kind that the corpus has, as JSON Lines and as TFRecord, and returns their names."""
    import seqio
    import tensorflow as tf

    texts = read(corpus)
    english = _spread([text for text in texts if len(text.encode()) < 1.02 * len(text)])
    chinese = _spread([text for text in texts if len(_HAN.findall(text)) > 0.3 * len(text)])
    joined = "\n".join(english)
    short, long = ([joined[at : at + size] for at in range(0, len(joined), size)] for size in (100, 100_000))
    kinds = {name: texts for name, texts in zip(NAMES, (english, chinese, short[::2], long), strict=True) if texts}
    for name, texts in kinds.items():
        path_of(folder, name).write_text("".join(json.dumps({"text": t}, ensure_ascii=False) + "\n" for t in texts))
        with tf.io.TFRecordWriter(str(path_of(folder, name, ".tfrecord"))) as writer:
            for text in texts:
                writer.write(seqio.dict_to_tfexample({"targets": text}).SerializeToString())
    return list(kinds)
