"""What is timed: files to packed batches, and encoding alone."""

import functools
import itertools
import threading
import time

import seqio
import tensorflow as tf

import seqio_vocabs as sv
from benchmarks import contestants, corpora, harness
from tests.data.helpers import t5_preprocessors
from tests.references import Tokenizers, reference

_ROWS = 32
_BATCH_BYTES = 2 << 20
# KerasHub would take minutes over the others' batches and text.
_KERAS_SHARE = 10
_WARM_UP = ["Kelpwrack, 海藻."]


def _stock_task(name, vocabulary, lengths, folder):
    """Stock SeqIO can't parse JSON in the graph, so it gets TFRecords."""
    files = {"train": str(corpora.path_of(folder, name, ".tfrecord"))}
    source = seqio.TFExampleDataSource(files, {"targets": tf.io.FixedLenFeature([], tf.string)})
    steps = [functools.partial(seqio.preprocessors.tokenize, copy_pretokenized=False)]
    if "inputs" in lengths:
        steps.append(t5_preprocessors().span_corruption)
    elif name == "100 kB":  # Elsewhere SeqIO may cut a document off, which is less work.
        steps.append(t5_preprocessors().split_tokens_to_targets_length)
    features = dict.fromkeys(lengths, seqio.Feature(vocabulary))
    seqio.TaskRegistry.add("benchmark", source, features, [*steps, seqio.preprocessors.append_eos_after_trim])


def pipeline(tokenizer, who, folder, names):
    spans = tokenizer.startswith("t5_model")
    lengths = {"inputs": 512, "targets": 114} if spans else {"targets": 1024}
    contestants.file_of(tokenizer)
    start = time.perf_counter()
    vocabulary = contestants.make(tokenizer, who)
    package = sv if isinstance(vocabulary, sv.Vocabulary) else seqio
    converter = package.EncDecFeatureConverter() if spans else package.LMFeatureConverter()
    result = {}
    for name in names:
        texts = corpora.read(corpora.path_of(folder, name))
        if who == "free":
            sample = texts[::10]
            contestants.Free.ids_per_byte = sum(map(len, reference(tokenizer).encode(sample))) / corpora.size_of(sample)
        seqio.TaskRegistry.reset()
        if package is sv:
            source = {"train": corpora.path_of(folder, name)}
            sv.add_task("benchmark", source, vocabulary, "span_corruption" if spans else "lm")
        else:
            _stock_task(name, vocabulary, lengths, folder)
        rows = functools.partial(seqio.get_dataset, "benchmark", lengths, converter, shuffle=True, seed=1)
        epoch = iter(rows().batch(_ROWS))
        first = next(epoch)
        result.setdefault("cold", round(time.perf_counter() - start, 1))
        count = sum(len(batch["decoder_target_tokens"]) for batch in itertools.chain([first], epoch))
        size = corpora.size_of(texts) * _ROWS / count
        result[name] = harness.rates(size for _ in rows(num_epochs=None, batch_size=_ROWS))
    return result | {"memory": harness.peak_gigabytes()}


def encoding(tokenizer, who, folder, names):
    path = contestants.file_of(tokenizer)
    start = time.perf_counter()
    vocabulary = Tokenizers(path.read_bytes()).native if who == "encode_batch" else contestants.make(tokenizer, who)
    result = {}
    for name in names:
        texts = corpora.read(corpora.path_of(folder, name))
        share = _KERAS_SHARE if who == contestants.KERAS else 1
        texts = texts[::share]
        count = min(len(texts) * _BATCH_BYTES // share // corpora.size_of(texts), len(texts))
        if who == "encode_batch":
            steps_of = functools.partial(_library_steps, vocabulary, texts, count)
        else:
            steps_of = functools.partial(_mapped_steps, vocabulary, texts, count, "callback" in who or "example" in who)
        result[name] = {}
        if name in corpora.LANGUAGES:
            steps = steps_of(epochs=1)
            next(steps)
            result.setdefault("cold", round(time.perf_counter() - start, 1))
            result[name]["first"] = harness.cpu_rate(steps)
        result[name] |= harness.rates(steps_of(epochs=None))
    return result | {"memory": harness.peak_gigabytes()}


def _library_steps(tokenizer, texts, count, epochs):
    batches = [_WARM_UP, *(texts[at : at + count] for at in range(0, len(texts), count))]
    sized = [(batch, corpora.size_of(batch)) for batch in batches]
    for batch, size in sized if epochs else itertools.cycle(sized):
        tokenizer.encode_batch(batch, add_special_tokens=False)
        yield size


def _mapped_steps(vocabulary, texts, count, per_example, epochs):
    """The bytes of each step. The first is a warm-up, and nothing is read ahead until the second is asked for."""
    asked, per_step = threading.Event(), count // 20 + 1

    def wait():
        asked.wait()
        yield from ()

    warm_up, dataset = (tf.data.Dataset.from_tensor_slices({"text": part}) for part in (_WARM_UP * per_step, texts))
    if not per_example:
        warm_up, dataset = warm_up.batch(per_step), dataset.batch(count).cache()
    gate = tf.data.Dataset.from_generator(wait, output_signature=dataset.element_spec)
    dataset = warm_up.concatenate(gate).concatenate(dataset.repeat(epochs))
    if per_example:
        dataset = seqio.preprocessors.tokenize(dataset, {"text": seqio.Feature(vocabulary)})
        steps = dataset.map(lambda x: (tf.strings.length(x["text_pretokenized"]), tf.size(x["text"]))).batch(per_step)
    else:
        steps = dataset.map(
            lambda x: (tf.strings.length(x["text"]), tf.size(vocabulary.encode_tf(x["text"]))), tf.data.AUTOTUNE
        )
    for sizes, _ in steps.as_numpy_iterator():
        yield int(sizes.sum())
        asked.set()
