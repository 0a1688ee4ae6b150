"""Tasks that use nothing of this package but a vocabulary."""

import seqio
import tensorflow as tf

from tests.helpers import demo

LINES = [f"Otter {n} sleeps in the kelp" + " and wakes" * (n % 9) for n in range(60)]
TOKENIZE, CACHE = seqio.preprocessors.tokenize, seqio.CacheDatasetPlaceholder()
APPEND, TRIM_AND_APPEND = seqio.preprocessors.append_eos, seqio.preprocessors.append_eos_after_trim


@seqio.map_over_dataset
def as_targets(line):
    return {"targets": line}


@seqio.map_over_dataset
def as_pair(line):
    others = {"words": tf.strings.split(line), "box": tf.ones([2, 2], tf.int32)}
    return {"inputs": "repeat: " + line, "targets": line, **others}


def register(folder, steps, vocabulary=None, name="mine", features=("inputs", "targets"), lines=LINES):
    """In place of any Task of that name."""
    for index in range(2):
        if not (path := folder / f"{name}-{index}.txt").exists():
            path.write_text("\n".join(lines[index::2]))
    seqio.TaskRegistry.remove(name)
    source = seqio.TextLineDataSource({"train": f"{folder}/{name}-*.txt"})
    return seqio.TaskRegistry.add(name, source, dict.fromkeys(features, seqio.Feature(vocabulary or demo())), steps)
